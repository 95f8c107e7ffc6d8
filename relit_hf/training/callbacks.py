"""The `TrainerCallback` classes of `ReLITTrainer`."""

import logging
import sys
import time
from typing import Any

from accelerate import Accelerator
from transformers import ProgressCallback, TrainerCallback

from ..data.dataset import PackedDataset
from ..evaluation.calibration import record_validation
from ..evaluation.metrics import compute_confidence_interval
from ..modeling_relit import ReLITForCausalLM

logger = logging.getLogger(__name__)

GRACE_FRACTION = 0.1  # of the time limit; without it, a slow first update would change a run that ends in time


class TimeLimit(TrainerCallback):
    """Advances the learning rate schedule if training would exceed `seconds`, so that the rate still decays.

    The time counts from construction, so it includes feature caching. The updates get at least `seconds / 4`.
    `reached` tells whether the run stopped early, in which case `config.training_run` records the update counts.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reached = False
        self._start_time = 0.0
        self._deadline = time.perf_counter() + seconds

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        self.reached = False
        self._deadline = max(self._deadline, now + self.seconds / 4)
        self._start_time = now + GRACE_FRACTION * (self._deadline - now)

    def on_step_end(
        self, args: Any, state: Any, control: Any, model: Any = None, lr_scheduler: Any = None, **_: Any
    ) -> None:
        now = time.perf_counter()
        elapsed_fraction = (now - self._start_time) / (self._deadline - self._start_time) if now < self._deadline else 1
        lr_scheduler.last_epoch = max(lr_scheduler.last_epoch, int(elapsed_fraction * state.max_steps))
        if lr_scheduler.last_epoch >= state.max_steps > state.global_step:
            self.reached = control.should_training_stop = True
            update_counts = {"completed_updates": state.global_step, "planned_updates": state.max_steps}
            model.config.training_run = {**model.config.training_run, "time_limit": update_counts}


def restore_inference_mode(model: ReLITForCausalLM, accelerator: Accelerator) -> None:
    """Disable dropout and mixed precision, which would make `model` differ from its saved copy."""
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    model._is_accelerate_prepared = False  # otherwise Accelerate would not enable mixed precision in a later run
    model.eval()


class Finalization(TrainerCallback):
    """Switches the model to inference and validates its weights. It must precede the callbacks that score the model."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator

    def on_train_end(self, args: Any, *_: Any, model: Any = None, **__: Any) -> None:
        restore_inference_mode(model, self.accelerator)
        if not all(weight.isfinite().all() for weight in model.adapter.parameters()):
            raise ValueError(
                f"Training diverged: some weights are not finite. Lower learning_rate from {args.learning_rate:g}."
            )
        if (untrained_count := model.config.members - model.adapter.updates) > 0:
            logger.warning(
                "Each update trains one of members=%d, and %d had no turn. Raise max_steps or num_train_epochs.",
                *(model.config.members, untrained_count),
            )


class Calibration(TrainerCallback):
    """Calibrates the label temperature and, unless the user set one, `halt_threshold`. Records the scores."""

    def __init__(self, validation: PackedDataset) -> None:
        self.validation = validation

    def on_train_end(self, *_: Any, model: Any = None, **__: Any) -> None:
        config = model.config
        # A threshold that suits shallow validation rows would halt the link block too early on deeper ones.
        calibrates_halting = model.adapter.has_halting_head and config.halt_threshold is None
        record_validation(model, self.validation, calibrate=calibrates_halting)


class WeakAdapterWarning(TrainerCallback):
    """Warns if the validation accuracy is not significantly above the majority baseline."""

    def __init__(self, time_limit: TimeLimit | None) -> None:
        self.time_limit = time_limit

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        scores = model.config.evaluation
        accuracy, majority_rate, row_count = scores["accuracy"], scores["majority"], int(scores["examples"])
        if compute_confidence_interval(accuracy, row_count)[0] > majority_rate:
            return
        advice = "It may need more rows, more epochs or another preset."
        if self.time_limit and self.time_limit.reached:
            advice = (
                f"The time limit stopped training after {state.global_step:,} of {state.max_steps:,} updates. "
                "Raise the time limit."
            )
        elif sample_size := (model.config.training_run or {}).get("time_limited_rows"):
            advice = f"The time limit reduced the training rows to {sample_size:,}. Raise the time limit."
        logger.warning(
            "The adapter is no better than always giving the most common answer, within sampling error: %.1f%% "
            "against %.1f%% on %d validation rows. %s",
            *(100 * accuracy, 100 * majority_rate, row_count, advice),
        )


class ProgressBar(ProgressCallback):
    """Shows the loss in the progress bar. `ProgressCallback` prints every log entry to standard output."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
        elif self.training_bar is not None and "eval_accuracy" in logs:
            self.training_bar.write(f"Step {state.global_step}: {logs['eval_accuracy']:.1%} on validation", sys.stderr)
