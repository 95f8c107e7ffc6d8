"""Rolls back further training that lowers an adapter's validation accuracy."""

import copy
import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import TrainerCallback

from ..configuration_relit import Role
from ..data.dataset import PackedDataset
from ..evaluation.calibration import record_validation
from ..evaluation.scores import compute_validation_scores
from ..evaluation.step_scores import score_steps
from ..inference.predict import predict
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row

logger = logging.getLogger(__name__)


class ModelSnapshot:
    """A copy of everything that `ReLITTrainer` changes in a trained model."""

    def __init__(self, model: ReLITForCausalLM) -> None:
        self.model = model
        self.weights = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]
        self.update_count = model.adapter.updates
        self.config_values = copy.deepcopy(model.config.values(Role.PROMPT, Role.LEARNED, Role.ADJUSTABLE))
        self.generation_config = copy.deepcopy(model.generation_config)
        self.tokenizer = model.tokenizer

    @torch.no_grad()
    def restore(self) -> None:
        for weight, saved_weight in self.weights:
            weight.data = saved_weight.to(weight, copy=True)  # a classifier's head may have grown
        self.model.adapter.updates = self.update_count
        self.model.config.update(copy.deepcopy(self.config_values))
        self.model.generation_config = copy.deepcopy(self.generation_config)
        self.model.tokenizer = self.tokenizer


class InitialFitRollback(TrainerCallback):
    """Restores a classifier's closed-form weights unless the updates improve on them. It must precede calibration.

    An improvement is a gain in validation accuracy of more than one standard error, so noise does not count.
    """

    def __init__(self, model: ReLITForCausalLM, validation: PackedDataset) -> None:
        self.initial_weights = [
            (weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad
        ]
        self.validation, self.initial_correct = validation, self._score_rows(model.eval(), validation)

    @torch.no_grad()
    def on_train_end(self, *_: Any, model: Any = None, **__: Any) -> None:
        gains = self._score_rows(model, self.validation) - self.initial_correct
        if gains.sum() <= gains.norm():
            logger.info("The updates did not improve the validation accuracy, so the closed-form weights are kept.")
            for weight, initial_weight in self.initial_weights:
                weight.copy_(initial_weight)

    @staticmethod
    def _score_rows(model: ReLITForCausalLM, validation: PackedDataset) -> torch.Tensor:
        return score_steps(model, validation).get_correct_rows(model.config.thinking_steps).float()


def _is_better(scores: dict[str, float], other_scores: dict[str, float], has_labels: bool) -> bool:
    """Exact matches of free text can be rare and noisy, so the loss must be lower too."""
    return scores["accuracy"] > other_scores["accuracy"] and (has_labels or scores["loss"] < other_scores["loss"])


class Rollback(TrainerCallback):
    """After calibration, restores an earlier state of the model if its validation accuracy is higher.

    The candidates are `original`, from before the trainer was constructed, and `prepared`, which has the prompt format
    and the labels of the training rows. `original` wins a tie, and `prepared` is excluded if it has an untrained label.
    """

    def __init__(self, original: ModelSnapshot, prepared: ModelSnapshot, validation_rows: list[Row]) -> None:
        self.original, self.prepared = original, prepared
        self.validation_rows = [replace(row, hints=()) for row in validation_rows]
        self.restored_original = False

    def on_train_end(self, *_: Any, model: Any = None, **__: Any) -> None:
        trained, trained_scores = ModelSnapshot(model), model.config.evaluation
        best, best_scores, has_labels = trained, trained_scores, bool(model.config.answer_labels)
        try:
            for snapshot in dict.fromkeys([self.original, self.prepared]):
                snapshot.restore()
                scores = self._score_model(model)
                if scores and _is_better(scores, best_scores, has_labels) and not self._has_untrained_label(model):
                    best, best_scores = snapshot, scores
        finally:
            best.restore()
        if best is trained:
            return
        logger.warning(
            "Training lowered the validation accuracy from %.1f%% to %.1f%%, so the adapter keeps its earlier weights.",
            *(100 * best_scores["accuracy"], 100 * trained_scores["accuracy"]),
        )
        model.config.evaluation = best_scores
        self.restored_original = best is self.original
        if not self.restored_original:  # its labels may be new, and then have no temperature
            record_validation(model, PackedDataset(model, self.validation_rows), calibrate=False)

    def _score_model(self, model: ReLITForCausalLM) -> dict[str, float] | None:
        """Return the validation scores, or None if the model's prompt format or labels reject the rows."""
        try:
            dataset = PackedDataset(model, self.validation_rows)
        except ValueError:
            return None
        return compute_validation_scores(model, dataset, score_steps(model, dataset))

    def _has_untrained_label(self, model: ReLITForCausalLM) -> bool:
        """Whether `model` has a new label to which no answer of the pretrained adapter was transferred."""
        labels, original_values = set(model.config.answer_labels or ()), self.original.config_values
        new_labels = labels - set(original_values["answer_labels"] or ())
        if not new_labels or not original_values["says_unsure"]:
            return bool(new_labels)
        if new_labels == labels:  # all are renamed, so `original` cannot answer any row
            return False
        return not new_labels <= {prediction.text for prediction in predict(model, self.validation_rows)}
