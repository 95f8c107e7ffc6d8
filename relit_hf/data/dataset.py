"""`PackedDataset`: packed rows with their cached features. Any `Trainer` can use it, with `ReLITCollator`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from ..modeling_relit import ReLITForCausalLM
from ..rows import Row
from ..text.text_format import TextFormat
from ..text.tokenize_rows import Pack, pack_with_answers, pack_without_answers
from ..text.trees import TokenTree
from .collator import PackedRow
from .feature_cache import FeatureCache


class PackedDataset(torch.utils.data.Dataset[PackedRow]):
    """Each item is a context with its questions and their answers."""

    def __init__(
        self,
        model: ReLITForCausalLM,
        rows: Sequence[Row],
        text_format: TextFormat | None = None,
        primer: Sequence[Row] = (),
    ) -> None:
        """`text_format` defaults to the model's. `primer` has further training rows, with auxiliary labels."""
        # An adapter without a prompt_template has one plain template for rows with a context, and one for the rest.
        contextless_format = text_format or model.get_text_format(with_context=False)
        text_format = text_format or model.get_text_format(with_context=True)
        labels = text_format.labels
        if model.config.readout_spec.has_class_head:
            if not labels:
                raise ValueError("The classifier has no labels yet. Pass num_labels or id2label, or train it first.")
            rows = resolve_class_indices(rows, labels)
        self.all_rows = [_normalize_label_spelling(row, text_format) for row in rows] if labels else list(rows)
        self.has_choices = any(row.choices for row in rows)
        # A row whose answer is none of the labels cannot be packed. It counts as wrong in a score.
        self.skipped = [row for row in self.all_rows if labels and row.answer not in labels]
        self.rows = [row for row in self.all_rows if not labels or row.answer in labels]
        if not self.rows:
            raise ValueError(
                f"No answer is one of the adapter's labels {labels}: row {rows[0].number} has {rows[0].answer!r}. "
                "To score such rows, rename their answers with --label-map or label_map."
            )
        self.packs = list(_pack_by_template(self.rows, text_format, contextless_format))
        self.primer_rows = primer
        labeled_packs = pack_with_answers(text_format, [row for row in primer if row.answer in (labels or ())])
        unlabeled_packs = pack_without_answers(text_format, [row for row in primer if row.answer not in (labels or ())])
        self.trees = [pack.tree for pack in (*self.packs, *labeled_packs, *unlabeled_packs)]
        self.lengths = [len(tree) for tree in self.trees]
        self.packed_for = model.config.packing_key
        self.store: FeatureCache | None = None
        self.augment: Callable[[TokenTree, int], TokenTree] | None = None  # changes a tree, given the epoch

    def cache_features(self, model: ReLITForCausalLM, bfloat16: bool, progress: bool) -> None:
        if self.augment is None:
            self.store = FeatureCache.build(model.model.backbone, self.trees, bfloat16, progress)

    def group_by_context(self) -> list[list[int]]:
        groups = defaultdict(list)
        for index, pack in enumerate(self.packs):
            groups[self.rows[pack.row_indices[0]].context].append(index)
        return [*groups.values(), *([index] for index in range(len(self.packs), len(self)))]

    def __len__(self) -> int:
        return len(self.trees)

    def __getitem__(self, key: int | tuple[int, int]) -> PackedRow:
        """`EpochSampler` sends the epoch with the index, as a data loader's workers share no state."""
        if isinstance(key, tuple) and self.augment is not None:
            return PackedRow(self.augment(self.trees[key[0]], key[1]), self.packed_for, index=key[0])
        index = key[0] if isinstance(key, tuple) else key
        features, head_input = self.store[index] if self.store else (None, None)
        return PackedRow(self.trees[index], self.packed_for, features, head_input, index)


def resolve_class_indices(rows: Sequence[Row], labels: Sequence[str]) -> list[Row]:
    """Read integer answers as indices into a classifier's `labels`, unless some labels are integers themselves."""
    if any(label.isdecimal() for label in labels):
        return list(rows)
    label_by_index = {str(index): label for index, label in enumerate(labels)}
    return [replace(row, answer=label_by_index.get(row.answer or "", row.answer)) for row in rows]


def _pack_by_template(rows: Sequence[Row], text_format: TextFormat, contextless_format: TextFormat) -> Iterator[Pack]:
    """Pack each row with the template that `predict` uses for it, whatever the other rows are."""
    text_formats = {contextless_format.template: contextless_format, text_format.template: text_format}
    indices_by_template = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_template[(text_format if row.context else contextless_format).template].append(index)
    for template, indices in indices_by_template.items():
        for pack in pack_with_answers(text_formats[template], [rows[index] for index in indices]):
            yield replace(pack, row_indices=tuple(indices[index] for index in pack.row_indices))


def _normalize_label_spelling(row: Row, text_format: TextFormat) -> Row:
    if row.choices:  # a prediction has the spelling of its row's choices
        row = replace(row, choices=tuple(text_format.find_label(text) or text for text in row.choices))
    label = text_format.find_label(row.answer or "")
    return row if label in (None, row.answer) else replace(row, answer=label)
