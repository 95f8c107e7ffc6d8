"""A block and a readout that are defined outside the package, with public names only."""

import pytest
import torch
from torch import nn
from transformers import AutoModel

import relit_hf
from relit_hf import (
    BackbonePlan,
    BlockSpec,
    HeadAdapter,
    ReadoutSpec,
    ReLITConfig,
    ReLITTrainer,
    TokenBlock,
    get_relit_model,
    register_block,
    register_readout,
)
from tests.tiny import COLORS, NAMES, assert_close, create_quick_arguments, set_torch_seed

# Each token determines the next, so a position-wise block can learn the answers.
ROWS = [{"question": f"What is {color}", "answer": f"{name} likely"} for color, name in zip(COLORS, NAMES, strict=True)]


class GRUBlock(TokenBlock):
    def __init__(self, width):
        super().__init__()
        self.cell, self.answer = nn.GRUCell(2 * width, width), nn.Linear(width, width)

    def forward(self, x, y, z, layout, cache, is_last=False):
        if is_last:
            x, y, z = map(layout.gather_outputs, (x, y, z))
        z = self.cell(torch.cat([x, y], dim=-1).flatten(0, 1), z.flatten(0, 1)).view_as(y)
        return y + self.answer(z), z


class GRUSpec(BlockSpec):
    required_values = {"bidirectional_context": False}  # noqa: RUF012
    is_positionwise = True

    def build_block(self, config, width):
        return GRUBlock(width)


class ScalingAdapter(HeadAdapter):
    """Multiplies each channel of the head's input."""

    def compute_head_input(self, state, output, keep=slice(None)):
        return output.head_input[keep] * (1 + self.readout(state[keep]))


class ScalingSpec(ReadoutSpec):
    def resolve_layers(self, config, layer_count):
        config.extra_options = {"layer": layer_count // 2, **(config.extra_options or {})}

    def plan_backbone(self, config):
        return BackbonePlan([config.extra_options["layer"]], needs_head_input=True)

    def build_adapter(self, config, backbone):
        return ScalingAdapter(config, backbone.dimensions)


@pytest.fixture(autouse=True)
def plugins():
    register_block("gru", GRUSpec())
    register_readout("scaling", ScalingSpec())
    yield
    relit_hf.blocks.registry.BLOCKS.pop("gru", None)
    del relit_hf.readouts.registry.READOUTS["scaling"]


@pytest.mark.parametrize(
    ("block_type", "readout"), [("gru", "injection"), ("gru", "residual"), ("gru", "scaling"), ("attention", "scaling")]
)
def test_plugin_trains_saves_loads_and_generates(block_type, readout, backbone_directory):
    set_torch_seed()
    options = {"width": 32, "thinking_steps": 2, "dropout": 0.0, "prompt_template": "{question}"}
    model = get_relit_model(backbone_directory, ReLITConfig(block_type=block_type, readout=readout, **options))
    arguments = create_quick_arguments("out", max_steps=20, learning_rate=2e-2, answers="text", validation_share=0)
    trainer = ReLITTrainer(model, arguments, train_dataset=ROWS * 2)
    trainer.train()
    trainer.save_model()

    loaded = AutoModel.from_pretrained("out")
    assert isinstance(loaded.adapter.block, GRUBlock) == (block_type == "gru")
    assert isinstance(loaded.adapter, ScalingAdapter) == (readout == "scaling")
    inputs = loaded.tokenizer(
        [loaded.format_prompt(row["question"]) for row in ROWS], padding=True, return_tensors="pt"
    )
    assert_close(loaded(**inputs).logits, model.eval()(**inputs).logits)
    new_ids = loaded.generate(**inputs, max_new_tokens=5)[:, inputs.input_ids.shape[1] :]
    texts = loaded.tokenizer.batch_decode(new_ids, skip_special_tokens=True)
    assert [text.strip() for text in texts] == [row["answer"] for row in ROWS]


def test_loading_rejects_unregistered_block(backbone_directory):
    get_relit_model(backbone_directory, ReLITConfig(block_type="gru")).save_pretrained("saved")
    del relit_hf.blocks.registry.BLOCKS["gru"]
    with pytest.raises(ValueError, match="Unknown block_type 'gru'"):
        AutoModel.from_pretrained("saved")


def test_registration_rejects_duplicate_name():
    with pytest.raises(ValueError, match="block_type='attention' is registered"):
        register_block("attention", GRUSpec())
    with pytest.raises(ValueError, match="readout='direct' is registered"):
        register_readout("direct", ScalingSpec())


def test_config_rejects_conflict_with_required_values():
    with pytest.raises(ValueError, match="block_type='gru' needs bidirectional_context=False, not True"):
        ReLITConfig(block_type="gru", bidirectional_context=True)
