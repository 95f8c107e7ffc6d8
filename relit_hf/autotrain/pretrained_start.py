"""Whether `relit train` should start from the pretrained adapter."""

from collections.abc import Sequence
from enum import IntEnum

from ..configuration_relit import ReLITConfig
from ..modeling_relit import ReLITForCausalLM
from ..options import READY_ADAPTER
from ..pretrained.abstention import UNSURE
from ..pretrained.relabel import count_agreement
from ..rows import Row
from ..text.labels import normalize_label
from .recipes import Recipe

MAX_LABELS = 6
MIN_COVERAGE = 0.8  # the fraction of questions on which it does not abstain
MIN_GAIN = 0.05  # in accuracy, over the majority baseline
MIN_DECIDED_ROWS, MIN_AGREEMENT = 4, 0.85


class Fit(IntEnum):
    """How well the pretrained adapter suits a data set."""

    NONE = 0
    READS = 1  # it rarely abstains, so it is worth a trial if a new adapter fails
    HELPS = 2  # its answers already correlate with the labels


def assess_pretrained_adapter(recipe: Recipe, rows: Sequence[Row]) -> Fit:
    """Compare the pretrained adapter's answers on a sample of `rows` with their labels."""
    labels = sorted({normalize_label(row.answer or "") for row in rows})
    if not 1 < len(labels) <= min(MAX_LABELS, len(rows) / 2) or not all(row.context for row in rows):
        return Fit.NONE
    config = ReLITConfig.from_pretrained(READY_ADAPTER)
    if recipe.backbone != config.backbone_name or recipe.revision not in (None, config.backbone_revision):
        return Fit.NONE
    try:
        counts = count_agreement(ReLITForCausalLM.from_pretrained(READY_ADAPTER), rows, labels)
    except ValueError:  # training reports a bad row itself
        return Fit.NONE
    counts_by_answer = dict(zip(config.answer_labels or (), counts.T, strict=True))
    if counts_by_answer[UNSURE].sum() > (1 - MIN_COVERAGE) * counts.sum():
        return Fit.NONE
    # On unfamiliar phrasing it answers True or False for few rows, but those answers correlate with the labels.
    true_counts, false_counts = counts_by_answer["True"], counts_by_answer["False"]
    decided_count = true_counts.sum() + false_counts.sum()
    agreeing_count = true_counts.max() + false_counts.max()
    has_agreement = decided_count >= MIN_DECIDED_ROWS and agreeing_count >= MIN_AGREEMENT * decided_count
    has_gain = counts.max(0).sum() - counts.sum(1).max() >= MIN_GAIN * counts.sum()
    return Fit.HELPS if has_agreement or has_gain else Fit.READS
