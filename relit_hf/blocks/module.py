"""`Block`: the PyTorch module that runs the thinking steps, with its inputs and its result.

States have the paper's names: `x` is the input state, `y` the answer so far, and `z` a scratchpad.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..nn.attention_layout import AttentionLayout
from ..nn.state_cache import NO_CACHE, StateCache
from .base import WordPredictions
from .schedule import StepSchedule

if TYPE_CHECKING:
    from ..config_fields import ConfigFields
    from ..text.text_format import TextFormat


@dataclass(frozen=True)
class LoopInputs:
    """The arguments of one thinking loop."""

    config: ConfigFields
    x: Tensor  # (batch, length, width)
    z0: Tensor  # (width,)
    layout: AttentionLayout
    schedule: StepSchedule
    cache: StateCache = NO_CACHE
    is_padding: Tensor | None = None  # (batch, outputs): the outputs that only fill the batch
    halting_head: Callable[[Tensor, Tensor], Tensor] | None = None  # from `y` and `z` to the logit of halting
    checkpoint: Callable[..., Any] | None = None  # set under activation checkpointing

    def get_initial_z(self, like: Tensor) -> Tensor:
        return expand_initial_z(self.z0, like, self.schedule.noise)

    def run_step(self, block: nn.Module, step: int, *arguments: Any) -> Any:
        """Call `block`, without gradients or with checkpointing where the schedule and the trainer require it."""
        if step not in self.schedule.no_grad_steps:
            return self.checkpoint(block, *arguments) if self.checkpoint else block(*arguments)
        with torch.no_grad():
            state = block(*arguments)
        # Autocast would reuse the weights that it cast without gradients, and later steps would learn nothing.
        torch.clear_autocast_cache()
        return state


def expand_initial_z(z0: Tensor, like: Tensor, noise: float = 0.0) -> Tensor:
    z = z0.to(like.dtype).expand_as(like)
    return z + noise * torch.randn_like(like) if noise else z


@dataclass
class LoopResult:
    """The result at each output position."""

    answer: Tensor  # (batch, outputs, width): `y` at the step where the token halted
    steps: Tensor  # (batch, outputs): that step
    states: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # `y` and `z` at each recorded step
    converged: Tensor | None = None  # (batch, outputs), from a block that iterates until it converges
    convergence_scores: dict[int, Tensor] = field(default_factory=dict)  # (batch, outputs) at each recorded step
    token_states: Tensor | None = None  # (batch, length, width): the pointer's keys, if they are not `x`
    auxiliary_loss: Callable[[int], Tensor] | None = None  # from the index of the update to a mean loss
    word_predictions: Callable[[], tuple[WordPredictions, Tensor]] | None = None  # with `y` at the prompts' ends


@dataclass(frozen=True)
class Dynamics:
    """A block as a map on one state tensor, for `fixed_point_report`."""

    initial_state: Tensor
    run_step: Callable[[Tensor], Tensor]
    get_outputs: Callable[[Tensor], Tensor]  # `y` and `z` at the output positions: (2, outputs, width)
    z_mask: Tensor | bool
    token_mask: Tensor  # False at padding


class Block(nn.Module):
    """Subclass `TokenBlock` unless the state is not one vector for each token."""

    def run_loop(self, inputs: LoopInputs) -> LoopResult:
        """Run the thinking steps of `inputs.schedule`."""
        raise NotImplementedError

    def build_dynamics(self, inputs: LoopInputs, token_count: int, output_positions: list[int]) -> Dynamics:
        """The step function for a batch of one row, whose first `token_count` tokens are not padding."""
        raise NotImplementedError

    def trace_words(self, inputs: LoopInputs, text_format: TextFormat, token_ids: list[int], steps: int) -> Any:
        """A `WordTrace` of one prompt, or None for a block that has no state for words."""
        return None
