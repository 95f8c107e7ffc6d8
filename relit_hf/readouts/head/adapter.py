"""`HeadAdapter`: the projection from the backbone's features, the block, the readout and the halting head."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbone.batching import Batch, run_batch
from ...backbone.cache import get_past_length, get_state_cache
from ...backbone.decoder import Backbone, BackboneDimensions
from ...blocks.ensemble import Ensemble, expand_member_state, get_readout_scale, select_member
from ...blocks.module import Dynamics, LoopInputs
from ...blocks.schedule import StepSchedule, get_no_grad_steps
from ...nn.attention_layout import AttentionLayout
from ...nn.functional import ByteDropout, create_orthogonal_linear, create_zero_linear, gather_positions, rms_norm
from ...nn.state_cache import NO_CACHE, StateCache
from ..adapter import ALL_POSITIONS, Adapter, AdapterOutput, compute_channel_statistics, standardize_features
from .contrast import compute_contrast
from .layout import build_attention_layout
from .pointer import Pointer, PointerKeys

if TYPE_CHECKING:
    from ...config_fields import ConfigFields

GATE_SCALE = 0.1


@dataclass(kw_only=True)
class HeadOutput(AdapterOutput):
    loop_inputs: LoopInputs
    head_input: Tensor | None  # the backbone's own, at the output positions
    contrast: Tensor | None  # at the output positions
    pointer_keys: PointerKeys | None


class HeadAdapter(Adapter):
    mean: Tensor
    scale: Tensor

    def __init__(self, config: ConfigFields, dimensions: BackboneDimensions) -> None:
        super().__init__(config, dimensions)
        ensemble_size, total_width = config.members, config.members * self.width
        self.register_buffer("mean", torch.zeros(dimensions.feature_width))
        self.register_buffer("scale", torch.ones(dimensions.feature_width))
        self.dropout = ByteDropout(config.dropout)
        projections = [create_orthogonal_linear(dimensions.feature_width, self.width) for _ in range(ensemble_size)]
        self.project: Any = nn.ModuleList(projections) if ensemble_size > 1 else projections[0]
        self.z0 = nn.Parameter(
            0.1 * torch.randn(total_width), 1 not in get_no_grad_steps(config, config.thinking_steps)
        )
        blocks = [config.block_spec.build_block(config, self.width) for _ in range(ensemble_size)]
        self.block: Any = Ensemble(blocks) if ensemble_size > 1 else blocks[0]
        self.readout = create_zero_linear(total_width, dimensions.head_width)
        self.gate = create_zero_linear(total_width, dimensions.head_width) if config.gate else None
        self.halt = None
        if config.halting and config.block_spec.has_halting_head:
            self.halt = nn.Sequential(nn.Linear(2 * total_width, 32), nn.SiLU(), nn.Linear(32, 1))
        self.pointer = Pointer(total_width) if config.pointer else None
        self.adds_to_head_input = config.readout_spec.plan_backbone(config).needs_head_input

    def forward(self, backbone: Backbone, batch: Batch, schedule: StepSchedule, update: int | None) -> HeadOutput:
        past_length, device = get_past_length(batch.cache, schedule.num_steps), self.device
        backbone.validate_length(past_length + batch.length, batch.attention_mask, batch.packing)
        layout = build_attention_layout(batch, past_length, self.config.sentences).to(device)
        backbone_states, head_input = run_batch(backbone, batch, past_length), batch.head_input
        if backbone_states.head_input is not None:
            head_input = gather_positions(backbone_states.head_input.to(device), layout.output_positions)
        # In training, an ensemble runs only the member that this update trains.
        member = None if update is None or self.config.members == 1 else select_member(self.config.members, update)
        x = self.compute_input_state(backbone_states.features.to(device), member)
        if backbone_states.index is not None:
            x = F.embedding(backbone_states.index.to(device), x[0])
        is_padding = None if batch.is_padding is None else batch.is_padding.to(device)
        cache = get_state_cache(batch.cache, past_length)
        output = self.run_block(x, batch.input_ids, head_input, layout, schedule, cache, is_padding, member)
        append_to_cache = cache.get_scope(schedule.num_steps).get_appender("length")
        if append_to_cache and self.config.block_spec.is_positionwise:
            append_to_cache(x[..., :1])  # the block caches nothing, and `get_past_length` reads the last slot
        output.backbone_output = backbone_states.output
        return output

    def compute_input_state(self, features: Tensor, member: int | None = None) -> Tensor:
        """The paper's `x`, from the backbone's hidden states (batch, length, features)."""
        scores = self.dropout(standardize_features(features, self.mean, self.scale))
        if self.config.members == 1 or member is not None:
            return rms_norm((self.project if member is None else self.project[member])(scores))
        return torch.cat([rms_norm(project(scores)) for project in self.project], dim=-1)

    def run_block(
        self,
        x: Tensor,
        input_ids: Tensor | None,
        head_input: Tensor | None,
        layout: AttentionLayout,
        schedule: StepSchedule,
        cache: StateCache = NO_CACHE,
        is_padding: Tensor | None = None,
        member: int | None = None,
    ) -> HeadOutput:
        """Run the thinking loop on `x`, with the whole ensemble or one `member` of it."""
        config, contrast, pointer_keys = self.config, None, None
        if config.template_token_ids is not None:
            tokens = _require_input_ids(input_ids).to(x.device)
            contrast = compute_contrast(x, tokens, config.template_token_ids, layout, cache.get_appender("contrast"))
        z0 = self.z0 if member is None else self.z0.chunk(config.members)[member]
        checkpoint = None if cache else self.checkpoint
        inputs = LoopInputs(config, x, z0, layout, schedule, cache, is_padding, self.run_halting_head, checkpoint)
        loop = (self.block if member is None else self.block[member]).run_loop(inputs)
        if member is not None:
            expand = partial(expand_member_state, member_index=member, ensemble_size=config.members)
            loop.answer, contrast = expand(loop.answer), None if contrast is None else expand(contrast)
            loop.states = {step: (expand(y), expand(z)) for step, (y, z) in loop.states.items()}
        if self.pointer is not None:
            tokens = _require_input_ids(input_ids).to(x.device)
            states = x if loop.token_states is None else loop.token_states
            append_to_cache = cache.get_scope(schedule.num_steps).get_appender("pointer")
            pointer_keys = self.pointer.compute_keys(states, tokens, layout, append_to_cache, config.trained_length)
        return HeadOutput(
            schedule=schedule,
            loop=loop,
            layout=layout,
            loop_inputs=inputs,
            head_input=head_input if self.adds_to_head_input else None,
            contrast=contrast,
            pointer_keys=pointer_keys,
        )

    def compute_head_input(
        self, state: Tensor, output: HeadOutput | None, keep: Tensor | slice = ALL_POSITIONS
    ) -> Tensor:
        """The readout of `y` and of any contrast, added to the backbone's own head input."""
        parts = (output.head_input, output.contrast) if output else (None, None)
        head_input, contrast = (None if part is None else part[keep] for part in parts)
        member_scale = get_readout_scale(self.config.members)
        y = state[keep] if member_scale == 1 else state[keep] * member_scale
        # The head sums hundreds of these values, so without a scale the logits would jump at each update.
        scale = 4 / self.readout.out_features**0.5
        delta = self.readout(y) * scale
        if contrast is not None:
            projected = F.linear(contrast, self.readout.weight) * (scale * member_scale)
            head_input = projected if head_input is None else head_input + projected
        if head_input is None:
            return delta
        if self.gate is not None:
            delta = delta + GATE_SCALE * self.gate(y) * head_input
        return head_input + delta

    def adjust_logits(
        self, logits: Tensor, state: Tensor, output: HeadOutput, vocabulary: Tensor | None, keep: Tensor | slice
    ) -> Tensor:
        return logits if self.pointer is None else self.pointer(logits, state, output.pointer_keys, vocabulary, keep)

    def run_halting_head(self, y: Tensor, z: Tensor) -> Tensor:
        """The log-odds that the answer is already right. No gradient flows from here into the state."""
        assert self.halt is not None
        return self.halt(torch.cat([y, z], dim=-1).detach()).squeeze(-1).float()

    def compute_halting_logits(self, output: AdapterOutput, step: int, keep: Tensor | slice) -> Tensor | None:
        if self.halt is None:
            return super().compute_halting_logits(output, step, keep)
        y, z = output.loop.states[step]
        return self.run_halting_head(y[keep], z[keep])

    @torch.no_grad()
    def fit_statistics(self, backbone: Backbone, samples: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        sequences = (
            backbone.compute_hidden_states(input_ids=input_ids[None].to(backbone.device)).features[0]
            if features is None
            else features
            for input_ids, features in samples
        )
        # Position 0 is excluded, as its hidden state is unlike any other's.
        mean, inverse_deviation = compute_channel_statistics(features[1:] for features in sequences)
        self.mean.copy_(mean)
        self.scale.copy_(inverse_deviation)

    def get_output_weights(self) -> list[Tensor]:
        return [self.readout.weight]

    def get_input_projections(self) -> nn.Module:
        return self.project

    def build_dynamics(self, output: HeadOutput, token_count: int, output_positions: list[int]) -> Dynamics:
        return self.block.build_dynamics(output.loop_inputs, token_count, output_positions)

    def trace_words(self, output: HeadOutput, text_format: Any, token_ids: list[int], steps: int) -> Any:
        return self.block.trace_words(output.loop_inputs, text_format, token_ids, steps)

    @property
    def has_halting_head(self) -> bool:
        return self.halt is not None


def _require_input_ids(input_ids: Tensor | None) -> Tensor:
    if input_ids is None:
        raise ValueError("This adapter reads the token ids of its prompt, so it cannot take inputs_embeds.")
    return input_ids
