"""Linear discriminant analysis with shrinkage, in closed form.

scikit-learn's estimator decomposes a covariance matrix of all features even if there are far fewer rows, and gives
neither the shrinkage nor the scale of the logits by cross-validation. Here one SVD gives both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # added to the within-class scatter of rows of unit length
LOGIT_SCALES = tuple(2 ** (exponent / 2) for exponent in range(-12, 21))
# Added to each label's row count for the prior. The noise in the mean of a few rows counts against that label already.
PRIOR_ROWS = 50
MAX_SELECTION_LOGITS = 200_000  # rows times labels


def fit_discriminant(features: Tensor, targets: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    """Return the weight (labels, width) and the bias for `features` (rows, width), whose rows have unit length.

    LDA is a linear map of the ridge regression onto one-hot targets, whose leave-one-out predictions have a closed
    form. Their cross-entropy selects the penalty and the scale of the logits.
    """
    one_hot, feature_mean = F.one_hot(targets, label_count).to(features), features.mean(0)
    row_count, class_sizes = len(features), one_hot.sum(0)
    centered_targets, log_prior = one_hot - one_hot.mean(0), (class_sizes + PRIOR_ROWS).log()
    u, singular_values, v_transposed = torch.linalg.svd(features - feature_mean, full_matrices=False)
    projected_targets, sample = u.T @ centered_targets, slice(max(1, MAX_SELECTION_LOGITS // label_count))
    candidates = []
    for penalty in PENALTIES:
        gains = singular_values.square() / (singular_values.square() + penalty)
        leverages = u[sample].square() @ gains + 1 / row_count
        residuals = centered_targets[sample] - u[sample] @ (gains[:, None] * projected_targets)
        held_out_scores = centered_targets[sample] - residuals / (1 - leverages[:, None])
        # By the Woodbury identity, `transform` replaces the total scatter with the within-class scatter.
        score_sums, sizes = projected_targets.T @ (gains[:, None] * projected_targets), class_sizes.clamp(min=1)
        transform = torch.linalg.inv(sizes.diag() - score_sums)
        offsets = -0.5 * (score_sums / sizes[:, None] @ transform).diag()
        offsets = torch.where(class_sizes > 0, offsets, offsets.min())  # a label without rows must not win by default
        loss, scale = _select_scale(held_out_scores @ transform + offsets, log_prior, targets[sample], row_count)
        candidates.append((loss, penalty, scale * transform, scale * offsets))
    _, penalty, transform, offsets = min(candidates, key=lambda candidate: candidate[0])
    ridge_gains = singular_values / (singular_values.square() + penalty)
    weight = (ridge_gains[:, None] * projected_targets @ transform).T @ v_transposed
    return weight, offsets + log_prior - weight @ feature_mean


def _select_scale(scores: Tensor, log_prior: Tensor, targets: Tensor, row_count: int) -> tuple[float, float]:
    """Return the least loss and its scale. The targets are smoothed, so that a few rows cannot claim certainty."""
    smoothing = 2 / (row_count + 2)
    return min(
        (F.cross_entropy(scale * scores + log_prior, targets, label_smoothing=smoothing).item(), scale)
        for scale in LOGIT_SCALES
    )
