"""The result types of inference."""

from dataclasses import dataclass

from ..pretrained.abstention import Abstention, WordRolePredictions


@dataclass(frozen=True)
class Prediction:
    """The result for one row.

    Args:
        text: The answer.
        steps: The number of thinking steps, averaged over the answer's tokens.
        probabilities: The probability of each label or choice, or None for free text.
        finished: False if free text reached `max_new_tokens` before an end token.
        settled: False if the link block did not converge within its maximum number of steps.
        reason: Why the pretrained adapter abstained, even if `choices` exclude `Unsure`.
        evidence: With `explain=True`, the sentences of the context that support the answer.
    """

    text: str
    steps: float
    probabilities: dict[str, float] | None = None
    finished: bool = True
    settled: bool = True
    reason: str | None = None
    evidence: list[str] | None = None


# A row's index, its prediction and, from the pretrained adapter only, its word roles and any abstention.
RowResult = tuple[int, Prediction, WordRolePredictions | None, Abstention | None]
