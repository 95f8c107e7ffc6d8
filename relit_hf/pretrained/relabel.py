"""The conversion of the pretrained adapter for fine-tuning: it takes the user's labels and stops abstaining."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..options import DEFAULT_THINKING
from ..rows import Row
from ..text.labels import normalize_label
from ..text.text_format import TextFormat
from ..text.tokenize_rows import pack_rows
from ..text.trees import batch_by_length
from .abstention import UNSURE
from .postprocessor import AbstentionPostprocessor
from .word_roles import QUESTION

if TYPE_CHECKING:
    from ..config_fields import ConfigFields
    from ..modeling_relit import ReLITForCausalLM

MAX_SAMPLE_ROWS, MAX_SAMPLE_CHARACTERS = 256, 200_000


def needs_conversion(config: ConfigFields) -> bool:
    """Whether training rows replace the adapter's labels instead of adding to them."""
    return config.says_unsure


def find_retained_labels(config: ConfigFields, answers: Iterable[str], validation_answers: Iterable[str]) -> list[str]:
    """The adapter's labels that only the validation rows use, in their spelling. A few training rows may lack one."""
    unused_keys = set(map(normalize_label, config.answer_labels or ())) - set(map(normalize_label, answers))
    labels = {normalize_label(answer): answer for answer in sorted(validation_answers)}
    return [label for key, label in labels.items() if key in unused_keys]


def convert_for_fine_tuning(model: ReLITForCausalLM, text_format: TextFormat, rows: Sequence[Row]) -> None:
    """Transfer the readout to the labels of `text_format`, and remove the abstention postprocessor."""
    if text_format.labels:
        _transfer_labels(model, text_format, rows)
    model.config.says_unsure = False
    model.config.reset_validation()


def count_agreement(model: ReLITForCausalLM, rows: Sequence[Row], labels: Sequence[str]) -> np.ndarray:
    """On a sample of `rows`: how often each of `labels` coincides with each answer of the pretrained adapter.

    Here Unsure stands only for a question that the adapter could not parse.
    """
    max_rows = len(rows) * MAX_SAMPLE_CHARACTERS // (1 + sum(len(row.context) for row in rows))
    sample = random.Random(0).sample(rows, min(len(rows), MAX_SAMPLE_ROWS, 1 + max_rows))
    sample = [Row(row.number, row.question, row.context, row.answer) for row in sample]
    adapter_labels, was_training = model.config.answer_labels or [], model.training
    choices = model.eval().get_choices([label for label in adapter_labels if label != UNSURE])
    assert choices is not None
    packs = pack_rows(model.get_text_format(), sample, lambda prompt: choices.build_scoring_branches(prompt.question))
    label_indices = {normalize_label(label): index for index, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(adapter_labels)))
    for batch in batch_by_length([len(pack.tree) for pack in packs]):
        scores = model.score_choices([packs[index].tree for index in batch], choices, DEFAULT_THINKING)
        for index, choice, (roles, _) in zip(batch, scores.probabilities.argmax(1), scores.readings, strict=True):
            prediction = UNSURE if roles and QUESTION in roles.unread else choices.texts[choice]
            answer = sample[packs[index].row_indices[0]].answer or ""
            counts[label_indices[normalize_label(answer)], adapter_labels.index(prediction)] += 1
    model.train(was_training)
    return counts


@torch.no_grad()
def _transfer_labels(model: ReLITForCausalLM, text_format: TextFormat, rows: Sequence[Row]) -> None:
    """Change the readout so that each new label gets the logits of the earlier answers that it coincides with."""
    new_labels, old_labels = text_format.labels or [], model.config.answer_labels or []
    counts = count_agreement(model, [row for row in rows if row.context], new_labels) + 0.01
    # An answer maps to the label with its name, or else to the one that it coincides with most.
    has_same_name = np.equal.outer([*map(normalize_label, new_labels)], [*map(normalize_label, old_labels)])
    counts = np.where(has_same_name.any(0), has_same_name, counts)
    mapping = np.where(counts == counts.max(0), counts / counts.sum(0), 0)
    head = model.model.backbone.head.weight.float()
    is_answer = torch.tensor([label != UNSURE for label in old_labels], device=head.device)
    old_vectors = head[AbstentionPostprocessor(model.config).label_token_ids][is_answer]
    target_vectors = torch.from_numpy(mapping).to(head)[:, is_answer] @ (old_vectors - old_vectors.mean(0))
    choices = text_format.label_choices
    assert choices is not None
    deciding_token_ids = [token_ids[len(choices.forks[0])] for token_ids in choices.sequences]
    transform = torch.linalg.pinv(head[deciding_token_ids]) @ target_vectors
    for weight in model.adapter.get_submodule("readout").parameters():
        weight.copy_(transform.to(weight) @ weight)
