"""Random samples of rows that keep contexts together and cover every label."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..rows import Row
from ..text.labels import normalize_label
from ..text.tokenize_rows import MAX_QUESTIONS_PER_PACK

MIN_GROUPS_PER_STRATUM = 10


def group_rows(rows: Sequence[Row]) -> list[list[int]]:
    """Return the indices of the rows that share a context, at most one pack in each group, in a seeded random order."""
    indices_by_context = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_context[row.context or index].append(index)
    groups = [
        indices[start : start + MAX_QUESTIONS_PER_PACK]
        for indices in indices_by_context.values()
        for start in range(0, len(indices), MAX_QUESTIONS_PER_PACK)
    ]
    random.Random(0).shuffle(groups)  # a file may be sorted by label
    return groups


def get_row_labels(row: Row) -> set[str]:
    return {normalize_label(label) for label in (row.answer or "", *row.choices)}


def sample_rows(rows: Sequence[Row], row_count: int, keep_labels: bool) -> list[Row]:
    """Return about `row_count` of `rows`, in their order, and more if that is needed to cover every stratum.

    The strata are the rows with a context, the rows without one and, with `keep_labels`, the rows of each label.
    """
    if row_count >= len(rows):
        return list(rows)
    group_counts: Counter[str | bool] = Counter()
    ranked_groups = []
    for group in group_rows(rows):
        strata: set[str | bool] = {bool(rows[group[0]].context)}
        if keep_labels:
            strata.update(*(get_row_labels(rows[index]) for index in group))
        # Rank 0 marks the first group of a stratum. Past the minimum, the order stays random.
        ranked_groups.append((min(MIN_GROUPS_PER_STRATUM, *(group_counts[stratum] for stratum in strata)), group))
        group_counts.update(strata)
    indices: list[int] = []
    for rank, group in sorted(ranked_groups, key=lambda ranked_group: ranked_group[0]):
        if rank and len(indices) >= row_count:
            break
        indices += group
    return [rows[index] for index in sorted(indices)]
