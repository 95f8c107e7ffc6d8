"""Built-in metrics over answer texts."""

import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

ARTICLES = ("a", "an", "the")
DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def compute_exact_match(predictions: Sequence[str], references: Sequence[str]) -> float:
    return fmean(prediction == reference for prediction, reference in zip(predictions, references, strict=True))


def compute_token_f1(predictions: Sequence[str], references: Sequence[str]) -> float:
    """Return the mean of SQuAD's token F1, which ignores case, punctuation and English articles."""
    return fmean(_compute_row_f1(*pair) for pair in zip(predictions, references, strict=True))


def _compute_row_f1(prediction: str, reference: str) -> float:
    predicted_tokens, reference_tokens = _count_tokens(prediction), _count_tokens(reference)
    if not reference_tokens:  # such as "+" or "A"
        return float(prediction == reference)
    return 2 * (predicted_tokens & reference_tokens).total() / (predicted_tokens.total() + reference_tokens.total())


def _count_tokens(text: str) -> Counter[str]:
    tokens = text.lower().translate(DELETE_PUNCTUATION).split()
    return Counter(token for token in tokens if token not in ARTICLES)


def compute_majority_rate(answers: Sequence[str]) -> float:
    return max(Counter(answers).values()) / len(answers)


def compute_confidence_interval(accuracy: float, row_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval. It assumes independent rows, so it is too narrow where rows share contexts."""
    from scipy.stats import binomtest  # slow to import

    interval = binomtest(round(accuracy * row_count), row_count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)
