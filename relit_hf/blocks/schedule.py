"""From the config and a call's options to the schedule of its thinking steps."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..config_fields import ConfigFields
    from ..options import ThinkingOptions


@dataclass(frozen=True)
class StepSchedule:
    """What happens at each thinking step of one call. Steps count from 1."""

    num_steps: int
    answer_steps: tuple[int, ...]  # the steps that may give the answer, in order; the last is `num_steps`
    recorded_steps: tuple[int, ...] = ()  # the steps whose state is returned; step 0 is the initial state
    no_grad_steps: frozenset[int] = frozenset()
    detach_after: frozenset[int] = frozenset()  # the steps after which the state is detached
    halt_threshold: float | None = None
    noise: float = 0.0
    damp_after: int | None = None  # later steps apply a decreasing fraction of their update
    min_step_limit: int | None = None  # if set, each row's step limit lies from this to `num_steps`, by its size


def get_answer_steps(config: ConfigFields, num_steps: int) -> tuple[int, ...]:
    """The steps at which a token may halt. Training computes its loss at these same steps."""
    if config.round_steps:
        return (*range(config.round_steps, num_steps, config.round_steps), num_steps)
    first_step = config.min_thinking_steps
    if config.gradient_steps:
        first_step = max(first_step, config.thinking_steps - config.gradient_steps + 1)
    return (*range(first_step, num_steps), num_steps)


def get_no_grad_steps(config: ConfigFields, num_steps: int) -> frozenset[int]:
    """Recall-Then-Learn: in each round, all but the last `gradient_steps` run without gradients."""
    if not config.gradient_steps:
        return frozenset()
    round_ends = get_answer_steps(config, num_steps) if config.round_steps else (num_steps,)
    gradient_steps = {end - offset for end in round_ends for offset in range(config.gradient_steps)}
    return frozenset(range(1, num_steps + 1)) - gradient_steps


def build_inference_schedule(config: ConfigFields, options: ThinkingOptions, record_all: bool = False) -> StepSchedule:
    """A number of steps given with the call is exact, unless the call gives a threshold too."""
    num_steps, threshold = options.thinking_steps or config.thinking_steps, options.halt_threshold
    if threshold is None and options.thinking_steps is None:
        threshold = config.halt_threshold
    if threshold not in (None, 1) and not config.halting:
        raise ValueError(f"halt_threshold={threshold} needs halting=True, and this adapter has halting=False.")
    return StepSchedule(
        num_steps,
        get_answer_steps(config, num_steps),
        recorded_steps=tuple(range(num_steps + 1)) if record_all else (),
        halt_threshold=None if threshold == 1 else threshold,
        noise=options.noise or 0.0,
        damp_after=config.trained_steps if config.damping else None,
    )


def build_training_schedule(config: ConfigFields, options: ThinkingOptions, update: int | None) -> StepSchedule:
    """Some updates run extra steps. The index `update` selects them, so all batches and processes agree."""
    num_steps, rate = options.thinking_steps or config.thinking_steps, config.overthink_rate
    no_grad_steps = get_no_grad_steps(config, num_steps)
    if update and num_steps > 1 and not options.thinking_steps and int(update * rate) > int((update - 1) * rate):
        # Starting from a late state teaches the block to keep an answer that it has found.
        extra_steps = random.Random(update).randint(2, num_steps + num_steps // 2)
        num_steps = extra_steps + min(2, config.gradient_steps or 2)
        no_grad_steps = frozenset(range(1, extra_steps + 1))
    loss_steps = tuple(step for step in get_answer_steps(config, num_steps) if step not in no_grad_steps)
    return StepSchedule(
        num_steps,
        loss_steps,
        recorded_steps=loss_steps,
        no_grad_steps=no_grad_steps,
        detach_after=frozenset(loss_steps[:-1] if config.round_steps else ()),
        noise=config.noise if options.noise is None else options.noise,
    )
