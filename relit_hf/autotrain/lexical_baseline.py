"""The TF-IDF baseline: a linear classifier on word and character n-grams."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from ..rows import Row
from ..text.labels import normalize_label
from .sampling import sample_rows

WORD_NGRAMS = {"token_pattern": r"\w+|[^\w\s]", "ngram_range": (1, 2)}
CHARACTER_NGRAMS = {"analyzer": "char_wb", "ngram_range": (2, 5)}
# These limits bound the time and the memory. Character n-grams cost several times as much as word n-grams.
MAX_CHARACTERS = 8_000_000
MAX_CHARACTERS_FOR_CHARACTER_NGRAMS = 1_500_000
MAX_CHARACTERS_TIMES_LABELS = 150_000_000  # one classifier is fitted for each label
MAX_FEATURES_TIMES_LABELS = 20_000_000


def score_lexical_baseline(train_rows: Sequence[Row], test_rows: Sequence[Row]) -> dict[str, float]:
    """Fit on `train_rows`, or on a sample if they are large. Return the `accuracy` on `test_rows`, and the `rows` used.

    The context and the question have separate features. A row with choices gets one of its choices.
    """
    labels = sorted({normalize_label(row.answer or "") for row in train_rows})
    max_characters = min(MAX_CHARACTERS, MAX_CHARACTERS_TIMES_LABELS / len(labels))
    row_count = math.ceil(len(train_rows) * max_characters / _count_characters(train_rows))
    train_rows = sample_rows(train_rows, row_count, keep_labels=True)
    scores = np.zeros((len(test_rows), len(labels)))
    if len(labels) > 1:
        train_features, test_features = _extract_features(train_rows, test_rows, len(labels))
        classifier = LinearSVC(C=0.5, tol=1e-2, random_state=0)
        classifier.fit(train_features, [normalize_label(row.answer or "") for row in train_rows])
        labels, scores = list(classifier.classes_), classifier.decision_function(test_features)
        scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
    correct_count = 0
    for row, row_scores in zip(test_rows, scores, strict=True):
        if row.choices:
            row_scores[~np.isin(labels, [normalize_label(choice) for choice in row.choices])] = -np.inf
        correct_count += bool(labels[row_scores.argmax()] == normalize_label(row.answer or ""))
    return {"accuracy": correct_count / len(test_rows), "rows": len(train_rows)}


def _extract_features(
    train_rows: Sequence[Row], test_rows: Sequence[Row], label_count: int
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    is_small = _count_characters(train_rows) <= MAX_CHARACTERS_FOR_CHARACTER_NGRAMS
    max_features = MAX_FEATURES_TIMES_LABELS // max(label_count, 100)
    train_blocks, test_blocks = [], []
    for column in ("context", "question"):
        train_texts = [getattr(row, column) for row in train_rows]
        if not any(text.strip() for text in train_texts):
            continue
        for ngram_options in (WORD_NGRAMS, CHARACTER_NGRAMS) if is_small else (WORD_NGRAMS,):
            vectorizer = TfidfVectorizer(sublinear_tf=True, max_features=max_features, **ngram_options)
            train_blocks.append(vectorizer.fit_transform(train_texts))
            test_blocks.append(vectorizer.transform([getattr(row, column) for row in test_rows]))
    return sparse.hstack(train_blocks, format="csr"), sparse.hstack(test_blocks, format="csr")


def _count_characters(rows: Sequence[Row]) -> int:
    return sum(len(row.context) + len(row.question) for row in rows)
