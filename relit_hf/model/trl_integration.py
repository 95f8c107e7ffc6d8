"""Adapts TRL's trainers to a ReLIT model, which they would otherwise treat as a fully fine-tuned model.

They load the reference policy and the default tokenizer from `config.name_or_path`. That names the backbone or an
earlier save, and TRL has no extension point for it, so the constructors are wrapped. Other models are not affected.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from wrapt import register_post_import_hook, wrap_function_wrapper

from ..backbone.lora import get_backbone_without_lora
from ..hub.saving import write_model_files
from ..text.labels import normalize_label
from ..text.prompts import SLOT, build_plain_template
from .loading import override_backbone
from .pretrained_model import ReLITPreTrainedModel

TRAINER_NAMES = ("SFT", "DPO", "GRPO", "KTO", "RLOO")


def register_trl_hooks() -> None:
    """Wrap each trainer's constructor now if its module is imported, and otherwise on import."""
    for name in TRAINER_NAMES:
        wrap_constructor = partial(wrap_function_wrapper, name=f"{name}Trainer.__init__", wrapper=_initialize_trainer)
        register_post_import_hook(wrap_constructor, f"trl.trainer.{name.lower()}_trainer")


def _initialize_trainer(constructor: Callable[..., None], trainer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    arguments = inspect.signature(constructor).bind_partial(*args, **kwargs).arguments
    if not isinstance(model := arguments.get("model"), ReLITPreTrainedModel):
        return constructor(*args, **kwargs)
    _validate_completions(model, arguments.get("train_dataset"))
    # `sync_ref_model` updates every parameter of the reference in place, so it needs a copy of the backbone.
    with _expose_snapshot(model, copies_backbone=getattr(arguments.get("args"), "sync_ref_model", False)):
        constructor(*args, **kwargs)
    # `generate` applies no dropout, so an online trainer would optimize another policy than the one it samples.
    if hasattr(trainer, "reward_funcs") or getattr(trainer.args, "disable_dropout", False):
        model.config.dropout = 0.0
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if model.tokenizer is None or model.tokenizer.chat_template != tokenizer.chat_template:
        model.tokenizer = tokenizer
    if model.config.prompt_template is None and (dataset := arguments.get("train_dataset")) is not None:
        first_row: dict[str, Any] = next(iter(dataset), {})
        prompt = first_row.get("prompt")
        if isinstance(prompt, str) and not _has_default_format(prompt, model.config.answer_cue):
            # TRL trains on such prompts verbatim. A question is stripped, so the template keeps trailing whitespace.
            model.config.prompt_template = "{question}" + prompt[len(prompt.rstrip()) :]


def _validate_completions(model: ReLITPreTrainedModel, dataset: Any) -> None:
    """An adapter with labels generates nothing else, so training it on other text would have no effect."""
    if not (labels := model.config.answer_labels) or not isinstance(dataset, Sized):
        return
    label_keys = set(map(normalize_label, labels))
    for row in cast(Iterable[dict[str, Any]], dataset):
        completion = row.get("completion", row.get("chosen"))
        if isinstance(completion, str) and normalize_label(completion.strip()) not in label_keys:
            raise ValueError(
                f"This adapter generates only its {len(labels)} labels, and the completion {completion!r} is none of "
                'them. Train a new adapter, or use ReLITTrainer with answers="text".'
            )


@contextmanager
def _expose_snapshot(model: ReLITPreTrainedModel, copies_backbone: bool) -> Iterator[None]:
    """Point `config.name_or_path` at a temporary save of the adapter, which loads on the backbone in memory."""
    lm, original_name = get_backbone_without_lora(model.backbone), model.config.name_or_path
    snapshot = model.build_saved_adapter()
    snapshot.config.halt_threshold = None  # the policy runs every step in training, so the reference must too
    with TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path, Path(original_name).name or "relit")  # TRL derives `output_dir` from it
        directory.mkdir(exist_ok=True)
        write_model_files(snapshot, directory)
        model.config.name_or_path = str(directory)
        try:
            with override_backbone(copy.deepcopy(lm) if copies_backbone else lm, directory):
                yield
        finally:
            model.config.name_or_path = original_name


def _has_default_format(prompt: str, answer_cue: str) -> bool:
    """Whether `format_prompt` of an adapter without a `prompt_template` could have produced `prompt`."""
    templates = (build_plain_template(with_context, answer_cue) for with_context in (False, True))
    patterns = (".*".join(map(re.escape, SLOT.split(template)[::2])) for template in templates)
    return any(re.fullmatch(pattern, prompt.rstrip(), re.DOTALL) for pattern in patterns)
