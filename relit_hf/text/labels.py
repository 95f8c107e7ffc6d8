"""Detect whether answers are class labels or free text, and merge alternative spellings of a label."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

logger = logging.getLogger(__name__)

SMALL_LABEL_COUNT, MAX_LABEL_COUNT = 64, 1000
PERSONAL_DATA = re.compile(r"\S@\S+\.\w|://|(\d[ ()-]*){7}")  # an email address, a URL or a long number


def normalize_label(answer: str) -> str:
    """Return a key that ignores case, whitespace, Unicode form and a final period."""
    return " ".join(unicodedata.normalize("NFC", answer).casefold().split()).removesuffix(".") or answer


def is_categorical(answers: Sequence[str]) -> bool:
    """Whether `answers` are class labels rather than free text."""
    counts = Counter(map(normalize_label, answers))
    # The fraction of singletons is the Good-Turing estimate of the probability of an unseen answer.
    max_singletons = max(0.02 * len(answers), 2 if 3 * len(counts) <= len(answers) else 0)
    if sum(count == 1 for count in counts.values()) > max_singletons:
        return False
    # Free text also repeats in duplicated rows, so a large label set needs short labels with several rows each.
    are_short = sum(len(key.split()) for key in counts) <= 6 * len(counts)
    return len(counts) <= SMALL_LABEL_COUNT or (len(counts) <= min(MAX_LABEL_COUNT, len(answers) / 4) and are_short)


def collect_labels(answers: Iterable[str], existing_labels: Sequence[str] = ()) -> list[str]:
    """Return `existing_labels` and the most common spelling of each new answer, sorted."""
    labels = {normalize_label(label): label for label in existing_labels}
    merges = []
    for answer, _ in Counter(answers).most_common():
        if answer not in existing_labels and (label := labels.setdefault(normalize_label(answer), answer)) != answer:
            merges.append(f"{answer!r} as {label!r}")
    if merges:
        logger.warning(
            "Reading %s. They differ only in case, whitespace or a final period; answers='text' keeps them distinct.",
            ", ".join(merges[:5]),
        )
    if private_label := next(filter(PERSONAL_DATA.search, labels.values()), None):
        logger.warning(
            "Labels such as %r look private. They are saved in config.json and shared with it.", private_label
        )
    return sorted({*existing_labels, *labels.values()})
