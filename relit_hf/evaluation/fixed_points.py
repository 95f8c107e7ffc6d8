"""`fixed_point_report`: measures whether the loop converges to a fixed point, as the paper assumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..modeling_relit import ReLITForCausalLM
from ..nn.tree_batch import batch_trees
from ..options import ThinkingOptions
from ..rows import to_rows
from ..text.tokenize_rows import pack_without_answers


@dataclass(frozen=True)
class FixedPointReport:
    """y and z have a root mean square of 1, so a change of 0 is a fixed point and about 1.4 an unrelated state."""

    y_change: list[float]  # for each step, the mean over questions at the answer position
    z_change: list[float]
    spectral_radii: list[float]  # for each context; below 1, nearby states converge
    same_answer: float  # the fraction of perturbed initial states that give the same first token
    start_distance: float  # the mean distance of their final y from the unperturbed one


def fixed_point_report(
    model: ReLITForCausalLM,
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    thinking_steps: int | None = None,
    starts: int = 4,
    noise: float = 1.0,
    iterations: int = 30,
    seed: int = 0,
) -> FixedPointReport:
    """Run the block on the questions in `data` without halting or damping, and analyze the final state.

    Args:
        model: an adapter with a head readout. The injection readout has no single loop, and raises `ValueError`.
        data: rows with questions. Answers are not needed.
        columns: maps `context` and `question` to the column names of `data`.
        thinking_steps: the number of steps; by default `config.thinking_steps`.
        starts: the number of perturbed initial states.
        noise: the standard deviation of the Gaussian noise that perturbs the initial `z`.
        iterations: of the power method, which estimates the spectral radius of one step's Jacobian.
        seed: for the noise.

    Returns:
        A `FixedPointReport`.
    """
    if starts < 1 or iterations < 2:
        raise ValueError(f"starts must be at least 1 and iterations at least 2, not {starts} and {iterations}.")
    num_steps = ThinkingOptions(thinking_steps, noise=noise).thinking_steps or model.config.thinking_steps
    rows, base_model = to_rows(data, columns, need_answers=False), model.model
    text_format, generator = (
        model.get_text_format(any(row.context for row in rows)),
        torch.Generator().manual_seed(seed),
    )
    changes, radii, agreements, distances = [], [], [], []
    for pack in pack_without_answers(text_format, rows):
        with torch.no_grad():
            batch = batch_trees([pack.tree], model.device)
            output, _ = base_model.run_adapter(**batch, thinking=ThinkingOptions(thinking_steps=1))
            dynamics = model.adapter.build_dynamics(output, len(pack.tree), pack.tree.output_positions.tolist())
            initial_state, run_step, get_outputs = dynamics.initial_state, dynamics.run_step, dynamics.get_outputs
            trajectory = _compute_trajectory(run_step, initial_state, num_steps)
            outputs = torch.stack([get_outputs(state) for state in trajectory])
            changes.append(outputs.diff(dim=0).square().mean(-1).sqrt())
            final_states = [trajectory[-1]]
            for _ in range(starts):
                offset = noise * dynamics.z_mask * torch.randn(initial_state.shape, generator=generator).to(outputs)
                final_states.append(_compute_trajectory(run_step, initial_state + offset, num_steps)[-1])
            y = torch.stack([get_outputs(state)[0] for state in final_states])
            logits = [base_model.compute_logits(state, output, model.answer_vocabulary) for state in y.split(1)]
            tokens = torch.cat(logits).argmax(-1)
            agreements.append((tokens[1:] == tokens[0]).float().flatten())
            distances.append((y[1:] - y[0]).square().mean(-1).sqrt().flatten())
        direction = dynamics.token_mask * torch.randn(initial_state.shape, generator=generator).to(initial_state)
        radii.append(estimate_spectral_radius(run_step, trajectory[-1], direction, iterations))
    y_change, z_change = torch.cat(changes, dim=2).mean(2).T.tolist()
    agreement, distance = torch.cat(agreements).mean().item(), torch.cat(distances).mean().item()
    return FixedPointReport(y_change, z_change, radii, agreement, distance)


def _compute_trajectory(run_step: Callable[[Tensor], Tensor], initial_state: Tensor, num_steps: int) -> Tensor:
    trajectory = [initial_state]
    for _ in range(num_steps):
        trajectory.append(run_step(trajectory[-1]))
    return torch.stack(trajectory)


def estimate_spectral_radius(
    run_step: Callable[[Tensor], Tensor], state: Tensor, direction: Tensor, iterations: int
) -> float:
    """The mean growth over the later iterations, which is correct for a pair of complex eigenvalues too."""
    with torch.enable_grad():
        state = state.detach().requires_grad_()
        next_state = run_step(state)
    growth_rates = []
    for _ in range(iterations):
        unit_direction = direction / direction.norm().clamp(min=1e-30)
        (direction,) = torch.autograd.grad(next_state, state, unit_direction, retain_graph=True)
        growth_rates.append(direction.norm())
    return torch.stack(growth_rates[iterations // 2 :]).log().mean().exp().item()
