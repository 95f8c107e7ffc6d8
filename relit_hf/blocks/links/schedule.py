"""The link block's schedules: a random number of steps in training, and iteration until convergence in inference."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...options import STEPS, ThinkingOptions
from .. import schedule as default_schedule
from ..schedule import StepSchedule, get_no_grad_steps

if TYPE_CHECKING:
    from ...config_fields import ConfigFields

BASE_STEP_LIMIT, STEPS_PER_SENTENCE = 16, 2  # enough for a message to pass through every sentence and back
DEFAULT_THRESHOLD = 0.95  # no word's state changes by more than 0.05


def get_max_steps(schedule: StepSchedule, sentence_counts: Any) -> Any:
    """The step limit of each row. `sentence_counts` is an array or a tensor."""
    min_limit = schedule.min_step_limit or schedule.num_steps
    return (BASE_STEP_LIMIT + STEPS_PER_SENTENCE * sentence_counts).clip(min_limit, schedule.num_steps)


def build_inference_schedule(config: ConfigFields, options: ThinkingOptions, record_all: bool = False) -> StepSchedule:
    # An adapter that was trained with one step has not learned to continue from its own state.
    if not config.halting or options.thinking_steps is not None or config.thinking_steps == 1:
        return default_schedule.build_inference_schedule(config, options, record_all)
    thresholds = options.halt_threshold, config.halt_threshold, DEFAULT_THRESHOLD
    threshold = next(threshold for threshold in thresholds if threshold is not None)
    unbounded = ThinkingOptions(int(STEPS.high), threshold, options.noise)
    schedule = default_schedule.build_inference_schedule(config, unbounded, record_all)
    return replace(schedule, min_step_limit=config.thinking_steps)


def build_training_schedule(config: ConfigFields, options: ThinkingOptions, update: int | None) -> StepSchedule:
    """The number of steps varies and only the last has a loss, so the block cannot learn to count them."""
    generator, max_steps, extra_steps = random.Random(update or 0), config.thinking_steps, 0
    num_steps = options.thinking_steps or generator.randint(min(config.min_thinking_steps, max_steps), max_steps)
    if update and max_steps > 1 and not options.thinking_steps and generator.random() < config.overthink_rate:
        extra_steps = generator.randint(1, 2 * max_steps)
    num_steps += extra_steps
    no_grad_steps = get_no_grad_steps(config, num_steps) | frozenset(range(1, extra_steps + 1))
    noise = config.noise if options.noise is None else options.noise
    return StepSchedule(num_steps, (num_steps,), no_grad_steps=no_grad_steps, noise=noise)
