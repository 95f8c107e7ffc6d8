"""Creating an untrained adapter on a loaded backbone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ..backbone.decoder import Backbone
from ..backbone.layers import unwrap_peft
from ..backbone.loading import BackboneSource
from ..backbone.lora import has_lora
from ..configuration_relit import ReLITConfig, Role

# Hidden states are standardized on this text until there are training rows. Any varied text would do.
SAMPLE_TEXT = """Context: The ferry leaves the harbour at 7:45 every morning, unless the wind is too strong. Maria \
missed it on Tuesday, so she bought a coffee for $3.50, sat on a green bench and read about the history of maps.
Question: Why did she wait?
Answer: Because the boat had already gone.
All cats are animals, and no animal is a stone. If someone is tired and cold then they are not happy. Tom is young. \
Anna is kind, quiet and smart. Is Tom happy? True, False or Unknown? Nobody can tell from these facts alone.
A farmer has 12 hens, and each lays 5 eggs a week. She sells half of them: 12 * 5 / 2 = 30 eggs.
"I don't think that's right," he said, "but let's check it again tomorrow." They never did.
def mean(values): return sum(values) / len(values)
The committee's report (published in March 1998) found that prices rose faster in small towns than in cities, \
although wages there had barely changed. Water boils at a lower temperature on a mountain, where the air is thin."""


def copy_config_for_new_adapter(config: ReLITConfig) -> ReLITConfig:
    """Copy `config` without the fields that describe trained weights."""
    config = ReLITConfig.from_dict(config.to_dict())
    if config.trained_steps is not None:
        config.reset_validation()
        config.update({**ReLITConfig.defaults(Role.LEARNED), "keep_line_breaks": False})
    return config


def create_untrained_model(
    model_class: Any, config: ReLITConfig, lm: nn.Module, tokenizer: Any, source: BackboneSource | None
) -> Any:
    """Build the model, record the backbone's identity in `config`, and fit the initial channel statistics."""
    config.joint_lora = has_lora(lm)
    model = model_class(config, lm, tokenizer, source)
    config.backbone_name, config.backbone_revision = source.hub_reference if source else (None, None)
    config.backbone_fingerprint = model.compute_fingerprint(lm)
    config.name_or_path = model.name_or_path = source.name if source else ""
    model.generation_config = copy.deepcopy(getattr(unwrap_peft(lm), "generation_config", None) or GenerationConfig())
    model.generation_config.cache_implementation = None
    backbone = model.model.backbone
    model.adapter.fit_statistics(backbone, [(_tokenize_sample(backbone, tokenizer), None)])
    return model


def _tokenize_sample(backbone: Backbone, tokenizer: Any) -> Tensor:
    if tokenizer is None:
        token_ids = torch.randint(backbone.vocab_size, (256,), generator=torch.Generator().manual_seed(0))
    else:
        token_ids = torch.tensor(tokenizer.encode(SAMPLE_TEXT, verbose=False)) % backbone.vocab_size
    max_length = backbone.max_positions and backbone.max_positions - 2  # some models count positions from 2
    return token_ids[:max_length].to(backbone.device)
