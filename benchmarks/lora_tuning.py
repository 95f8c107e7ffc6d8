"""Training the LoRA peer at the best of three rates, until validation stops improving or its time budget ends."""

import math
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from transformers import TrainerCallback

from relit_hf import ReLITTrainer
from relit_hf.autotrain.sampling import sample_rows
from relit_hf.data.dataset import PackedDataset
from relit_hf.evaluation.metrics import compute_confidence_interval, compute_majority_rate
from relit_hf.evaluation.step_scores import score_steps
from relit_hf.rows import Row

from .lora_peer import TUNING_UPDATES, create_lora_trainer
from .timing import time_call

LEARNING_RATES = (3e-4, 1e-3, 3e-3)
TOKENS_PER_UPDATE = 320  # a CPU is as efficient on this batch as on a larger one, which would leave fewer updates
VALIDATION_ROWS, EVALUATION_COUNT, EARLY_STOPPING_EVALUATIONS = 250, 6, 3


class EarlyStopping(TrainerCallback):
    """Records the validation scores, and restores the weights with the best accuracy, or among those the best loss."""

    def __init__(self, validation: PackedDataset) -> None:
        self.validation, self.evaluation_seconds = validation, 0.0
        self.curve: list[dict[str, float]] = []
        self.best_weights: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def best_index(self) -> int:
        scores = [(point["accuracy"], -point["loss"]) for point in self.curve]
        return scores.index(max(scores))

    @property
    def has_converged(self) -> bool:
        """Whether the accuracy is 1, or neither score has improved in `EARLY_STOPPING_EVALUATIONS` evaluations.

        A plateau at the majority baseline does not count, as training often leaves it much later.
        """
        losses = [point["loss"] for point in self.curve]
        stale_count = len(self.curve) - 1 - max(self.best_index, losses.index(min(losses)))
        accuracy, answers = self.curve[self.best_index]["accuracy"], [row.answer or "" for row in self.validation.rows]
        beats_majority = compute_confidence_interval(accuracy, len(answers))[0] > compute_majority_rate(answers)
        return accuracy == 1 or (beats_majority and stale_count >= EARLY_STOPPING_EVALUATIONS)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % math.ceil(state.max_steps / EVALUATION_COUNT) and state.global_step < state.max_steps:
            return
        start_time, scores = time.process_time(), score_steps(model.eval(), self.validation).summarize()
        self.curve.append({"updates": state.global_step, "accuracy": scores["accuracy"], "loss": scores["loss"]})
        print(self.curve[-1], flush=True)
        if self.best_index == len(self.curve) - 1:
            self.best_weights = [(weight, weight.clone()) for weight in model.parameters() if weight.requires_grad]
        control.should_training_stop |= self.has_converged
        self.evaluation_seconds += time.process_time() - start_time

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for weight, best_weight in self.best_weights:
            weight.data.copy_(best_weight)


def train_until_converged(
    backbone: str, train_rows: list[Row], validation_rows: list[Row], max_minutes: float
) -> tuple[Any, dict[str, Any]]:
    """Select the learning rate, and train for at most `max_minutes`. Returns the model and the record of the run."""
    validation_rows = sample_rows(validation_rows, VALIDATION_ROWS, keep_labels=False)

    def create_trainer(**training: Any) -> ReLITTrainer:
        training |= {"seed": 0, "bf16": False, "disable_tqdm": True}
        return create_lora_trainer(backbone, train_rows, Path(output_directory), training)

    with tempfile.TemporaryDirectory() as output_directory:
        batch_size = max(1, round(TOKENS_PER_UPDATE / fmean(create_trainer().train_dataset.lengths)))
        losses, update_seconds = {}, []
        for rate in LEARNING_RATES:
            trainer = create_trainer(
                per_device_train_batch_size=batch_size, learning_rate=rate, max_steps=TUNING_UPDATES
            )
            update_seconds.append(time_call(trainer.train) / TUNING_UPDATES)
            losses[rate] = score_steps(trainer.model, PackedDataset(trainer.model, validation_rows)).loss
            print({"learning_rate": rate, "loss": losses[rate]}, flush=True)
        rate, max_steps = min(losses, key=losses.__getitem__), math.ceil(60 * max_minutes / median(update_seconds))
        start_time = time.process_time()
        trainer = create_trainer(per_device_train_batch_size=batch_size, learning_rate=rate, max_steps=max_steps)
        trainer.add_callback(stopping := EarlyStopping(PackedDataset(trainer.model, validation_rows)))
        trainer.train()
    return trainer.model, {
        "updates": trainer.state.global_step,
        "training_seconds": round(time.process_time() - start_time - stopping.evaluation_seconds, 1),
        "is_lower_bound": not stopping.has_converged,
        "learning_rate": rate,
        "tuning_losses": losses,
        "validation_curve": stopping.curve,
    }
