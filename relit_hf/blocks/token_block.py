"""`TokenBlock`: a block with one state for each token, and the loop around it."""

import torch
from torch import Tensor

from ..nn.attention_layout import AttentionLayout
from ..nn.functional import gather_positions, rms_norm
from ..nn.state_cache import NO_CACHE, StateCache
from .halting import should_halt
from .module import Block, Dynamics, LoopInputs, LoopResult


class TokenBlock(Block):
    """A subclass implements `forward`, which is one thinking step. All states are (batch, length, width)."""

    def prepare(self, x: Tensor) -> Tensor:
        """Compute from `x` whatever is the same at every step."""
        return x

    def forward(
        self, prepared: Tensor, y: Tensor, z: Tensor, layout: AttentionLayout, cache: StateCache, is_last: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Run one thinking step.

        Args:
            prepared: the result of `prepare`.
            y: the answer so far.
            z: the scratchpad.
            layout: the only way in which tokens may exchange information. Padding and packing depend on it.
            cache: where states that later tokens need are appended.
            is_last: whether this is the last step, which returns only what `layout.gather_outputs` selects.

        Returns:
            The new `y` and `z`: at every position or, in the last step, at the output positions only.
        """
        raise NotImplementedError

    def run_loop(self, inputs: LoopInputs) -> LoopResult:
        x, layout, schedule = inputs.x, inputs.layout, inputs.schedule
        y, z, prepared = x, inputs.get_initial_z(x), self.prepare(x)
        answer = layout.gather_outputs(y)
        states = {0: (answer, layout.gather_outputs(z))} if 0 in schedule.recorded_steps else {}
        steps = torch.full(answer.shape[:2], schedule.num_steps, device=x.device)
        row_indices = torch.arange(len(x), device=x.device)  # of the rows that are still in the batch
        active_mask = torch.ones_like(steps, dtype=torch.bool) if inputs.is_padding is None else ~inputs.is_padding

        for step in range(1, schedule.num_steps + 1):
            is_last = step == schedule.num_steps
            y, z = self._run_step(inputs, step, prepared, y, z, layout)
            may_halt = schedule.halt_threshold is not None and step in schedule.answer_steps
            if may_halt or step in schedule.recorded_steps:
                positions = None if is_last else layout.output_positions
                output_y, output_z = gather_positions(y, positions), gather_positions(z, positions)
            if step in schedule.recorded_steps:
                states[step] = output_y, output_z
            if step in schedule.detach_after:
                y, z = y.detach(), z.detach()
            if not may_halt:
                continue

            assert inputs.halting_head is not None
            stops = active_mask
            if not is_last:
                stops = stops & should_halt(inputs.halting_head(output_y, output_z).sigmoid(), schedule.halt_threshold)
            active_mask = active_mask & ~stops
            new_answers = torch.where(stops[..., None], output_y.to(answer.dtype), answer[row_indices])
            answer = answer.index_put((row_indices,), new_answers)
            steps[row_indices] = steps[row_indices].masked_fill(stops, step)
            # A later token needs every step's keys, and a trace every step's state. Otherwise halted rows leave.
            if is_last or inputs.cache or schedule.recorded_steps:
                continue
            active_indices = active_mask.any(1).nonzero()[:, 0]
            if len(active_indices) == 0:
                break
            if len(active_indices) < len(row_indices):
                tensors = row_indices, active_mask, prepared, y, z
                row_indices, active_mask, prepared, y, z = (tensor[active_indices] for tensor in tensors)
                layout = layout.select(active_indices)

        return LoopResult(y if schedule.halt_threshold is None else answer, steps, states)

    def _run_step(
        self, inputs: LoopInputs, step: int, prepared: Tensor, y: Tensor, z: Tensor, layout: AttentionLayout
    ) -> tuple[Tensor, Tensor]:
        schedule, is_last = inputs.schedule, step == inputs.schedule.num_steps
        new_y, new_z = inputs.run_step(self, step, prepared, y, z, layout, inputs.cache.get_scope(step), is_last)
        if step in schedule.no_grad_steps and step + 1 not in schedule.no_grad_steps:
            new_z = new_z + 0 * inputs.z0.to(new_z.dtype)  # distributed training waits for every weight's gradient
        if schedule.damp_after is None or step <= schedule.damp_after:
            return new_y, new_z
        positions = layout.output_positions if is_last else None
        y, z = gather_positions(y, positions), gather_positions(z, positions)
        return apply_damping(y, new_y, step - schedule.damp_after), apply_damping(z, new_z, step - schedule.damp_after)

    def build_dynamics(self, inputs: LoopInputs, token_count: int, output_positions: list[int]) -> Dynamics:
        x, prepared = inputs.x, self.prepare(inputs.x)
        return Dynamics(
            torch.stack([x, inputs.get_initial_z(x)]),
            lambda state: torch.stack(self(prepared, state[0], state[1], inputs.layout, NO_CACHE)),
            lambda state: state[:, 0, output_positions],
            torch.tensor([False, True], device=x.device).view(2, 1, 1, 1),
            torch.arange(x.shape[1], device=x.device)[:, None] < token_count,
        )


def apply_damping(state: Tensor, new_state: Tensor, extra_step: int) -> Tensor:
    """The k-th step past the trained steps applies 1/(k+1) of its update."""
    return rms_norm(state.lerp(new_state.to(state.dtype), 1 / (extra_step + 1)))
