"""The linear probe baseline: logistic regression on the input of the backbone's head."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from ..data.dataset import PackedDataset
from ..data.feature_cache import compute_features
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row
from ..text.labels import normalize_label
from ..text.trees import batch_by_length

L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)  # the weight of the squared norm, relative to the mean loss


def score_linear_probe(model: ReLITForCausalLM, bfloat16: bool, *splits: Sequence[Row]) -> float:
    """Fit on the first of three `splits`, select the penalty on the second, and return the accuracy on the third.

    `model` must have labels and a residual readout.
    """
    features = [_compute_head_inputs(model, rows, bfloat16) for rows in splits]
    scaler = StandardScaler().fit(features[0])
    train, validation, test = (
        (scaler.transform(split_features), [normalize_label(row.answer or "") for row in rows])
        for split_features, rows in zip(features, splits, strict=True)
    )
    classifier, accuracies = LogisticRegression(warm_start=True), []
    for penalty in L2_PENALTIES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the iteration limit bounds the time
            classifier.set_params(C=1 / (2 * penalty * len(splits[0]))).fit(*train)
        accuracies.append((classifier.score(*validation), classifier.score(*test)))
    return float(max(accuracies, key=lambda pair: pair[0])[1])


def _compute_head_inputs(model: ReLITForCausalLM, rows: Sequence[Row], bfloat16: bool) -> np.ndarray:
    """Return the head's input at the end of each prompt, with shape (rows, head_width)."""
    backbone, placeholder_label = model.model.backbone, (model.config.answer_labels or [])[0]
    dataset = PackedDataset(model, [Row(row.number, row.question, row.context, placeholder_label) for row in rows])
    head_inputs = np.zeros((len(rows), backbone.head_width), np.float32)
    for indices in batch_by_length(dataset.lengths):
        packs = [dataset.packs[index] for index in indices]
        features = compute_features(backbone, [pack.tree for pack in packs], bfloat16)
        for pack, (_, pack_head_inputs) in zip(packs, features, strict=True):
            assert pack_head_inputs is not None
            head_inputs[list(pack.row_indices)] = pack_head_inputs[:: pack.output_counts[0]].float().numpy()
    return head_inputs
