"""What happens at each injection layer while the backbone runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backbone.intervention import Intervention
from ...blocks.halting import should_halt
from ...blocks.module import expand_initial_z
from ...blocks.schedule import StepSchedule
from ...blocks.token_block import apply_damping
from ...nn.attention_layout import AttentionLayout
from ...nn.functional import rms_norm
from ...nn.state_cache import NO_CACHE
from ..adapter import standardize_features
from .weights import InjectionWeights

if TYPE_CHECKING:
    from .adapter import InjectionAdapter


class InjectionLoop(Intervention):
    """The state of one call. The block is position-wise, so padding, packing and the cache do not affect it."""

    y: Tensor
    z: Tensor
    steps: Tensor  # (batch, length, 1): each token's maximum step count over the injection layers

    def __init__(
        self,
        adapter: InjectionAdapter,
        schedule: StepSchedule,
        is_traced: bool,
        weights: InjectionWeights | None = None,
    ) -> None:
        self.adapter, self.schedule, self.is_traced, self.checkpoint = adapter, schedule, is_traced, adapter.checkpoint
        self.weights = weights or InjectionWeights(adapter)
        self.block: Any = adapter.block
        self.carries_state, self.dropout = adapter.config.carry_state, adapter.dropout

    def update_layer_output(self, index: int, states: Tensor) -> Tensor:
        """x = Norm(R h); y, z = block(x, y, z); h = h + scale · W y."""
        weights = self.weights.layers[index]
        scores = standardize_features(rms_norm(states.to(weights.mean)), weights.mean, weights.scale)
        x = rms_norm(F.linear(self.dropout.forward(scores), weights.projection))
        if index == 0 or not self.carries_state:
            self.y, self.z = x, expand_initial_z(self.adapter.z0, x, self.schedule.noise)
        if index == 0:
            self.steps = x.new_full((*x.shape[:2], 1), self.schedule.num_steps, dtype=torch.float32)
        self.initial_states = self.y, self.z
        self._run_steps(self.block.prepare(x + weights.embedding.to(x.dtype)), index)
        return states + (F.linear(self.y, weights.readout) * weights.output_scale).to(states)

    def _run_steps(self, step_input: Tensor, index: int) -> None:
        schedule, layout = self.schedule, AttentionLayout(step_input.shape[1])
        active_mask: Any = True
        steps: Any = 0
        for step in range(1, schedule.num_steps + 1):
            y, z = self.block(step_input, self.y, self.z, layout, NO_CACHE)
            if schedule.damp_after is not None and (extra_step := step - schedule.damp_after) > 0:
                y, z = apply_damping(self.y, y, extra_step), apply_damping(self.z, z, extra_step)
            if schedule.halt_threshold is None:
                self.y, self.z = y, z
                continue
            if step > 1:
                y, z = torch.where(active_mask, y, self.y), torch.where(active_mask, z, self.z)
            convergence_scores = 1 - (y - self.y).float().square().mean(-1, keepdim=True).sqrt()
            self.y, self.z, steps = y, z, steps + active_mask * torch.ones_like(convergence_scores)
            has_converged = should_halt(convergence_scores, schedule.halt_threshold) & (step in schedule.answer_steps)
            active_mask = ~has_converged & active_mask
            if not torch.compiler.is_compiling() and not active_mask.any():  # a graph cannot branch on data
                break
        if schedule.halt_threshold is not None:
            self.steps = torch.maximum(self.steps, steps) if index else steps

    def update_linear_output(self, index: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        return self.weights.apply_low_rank_update(index, inputs, outputs)

    def get_features(self) -> Tensor:
        """The steps and, for a trace, `y` and `z` before and after the last injection layer."""
        return torch.cat([self.steps, *self.initial_states, self.y, self.z], dim=-1) if self.is_traced else self.steps
