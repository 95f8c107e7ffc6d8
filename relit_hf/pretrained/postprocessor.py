"""The abstention postprocessor, which `says_unsure` selects. PyTorch and the ONNX runtime share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .abstention import UNSURE, VERIFIER_PROBABILITY, Abstention, analyze_rows
from .word_roles import WordRolePredictions

if TYPE_CHECKING:
    from ..blocks.base import WordPredictions
    from ..config_fields import ConfigFields
    from ..text.text_format import TextFormat

Reading = tuple[WordRolePredictions, Abstention | None]


class AbstentionPostprocessor:
    """Raises the logit of Unsure for each prompt where it abstains, and that of a proved answer the network missed."""

    def __init__(self, config: ConfigFields) -> None:
        self.config = config
        self.label_token_ids = [token_ids[0] for token_ids in config.answer_label_ids or ()]

    def analyze_prompts(
        self,
        text_format: TextFormat,
        token_ids: Sequence[Sequence[int]],
        prompts: Sequence[np.ndarray],
        word_predictions: WordPredictions,
        label_logits: np.ndarray,
        converged: Sequence[bool],
    ) -> list[Reading]:
        """`prompts` hold each row's `WORD` records, which index its `token_ids`. `label_logits` is (rows, labels)."""
        word_probabilities = _apply_softmax(word_predictions.logits[:, : len(self.config.hint_labels or ())])
        label_probabilities = _apply_softmax(label_logits).tolist()
        token_texts = [text_format.decode_tokens(row_ids) for row_ids in token_ids]
        state_deltas = word_predictions.state_deltas
        return analyze_rows(
            self.config, prompts, word_probabilities, label_probabilities, converged, state_deltas, token_texts
        )

    def compute_raised_logits(self, label_logits: np.ndarray, readings: Sequence[Reading]) -> dict[int, np.ndarray]:
        """From (rows, outputs, labels) to the logits, (rows, outputs), of each token id that some row raises.

        A row raises one label to its probability. The other logits do not change, so `choices` can still rank them.
        """
        labels = self.config.answer_labels or []
        probabilities = np.zeros((len(labels), len(readings), 1))
        for row_index, (roles, abstention) in enumerate(readings):
            if label := UNSURE if abstention else roles.supplied_answer:
                probability = abstention.probability if abstention else VERIFIER_PROBABILITY
                probabilities[labels.index(label), row_index] = probability
        with np.errstate(divide="ignore"):
            log_odds = np.log(probabilities / (1 - probabilities))
        raised_logits = {}
        for index in np.flatnonzero(probabilities.any(axis=(1, 2))):
            other_logits = np.logaddexp.reduce(np.delete(label_logits, index, axis=-1), axis=-1)
            logits = np.maximum(label_logits[..., index], other_logits + log_odds[index])
            raised_logits[self.label_token_ids[index]] = logits.astype(np.float32)
        return raised_logits


def has_raised_logits(readings: Sequence[Reading]) -> bool:
    return any(abstention or roles.supplied_answer for roles, abstention in readings)


def create_postprocessor(config: ConfigFields) -> AbstentionPostprocessor | None:
    return AbstentionPostprocessor(config) if config.says_unsure else None


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
