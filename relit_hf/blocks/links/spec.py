"""The link block's specification."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...pretrained.abstention import UNSURE
from ...text.prompt_words import count_common_words, uses_inflection
from ...text.words import BY_SCRIPT, LEMMAS
from ..base import BlockSpec, GraphLoader, GraphSpec, Runner
from . import schedule
from .distance_labels import add_distance_labels
from .name_masking import select_name_words
from .onnx_runner import LinkRunner
from .single_source import validate_sources

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ...config_fields import ConfigFields
    from ...rows import Row
    from ...text.text_format import TextFormat
    from ..module import Block
    from ..sampler import EpochSampler

MAX_HINT_LABELS = 256
LINK_TOKENS_PER_BATCH = 2000
MAX_SAMPLED_CHARACTERS = 20_000  # of a row, to choose the stemmer; this precedes the check of its length


class LinkSpec(BlockSpec):
    required_values = {  # noqa: RUF012
        "sentences": True,
        "bidirectional_context": True,
        "members": 1,
        "contrast": False,
        "round_steps": None,
    }
    exclusive_fields = (
        "sentence_order",
        "previous_sentence",
        "compare_numbers",
        "single_source",
        "decode_first_token",
        "reading_width",
        "reading_layers",
        "name_dropout",
        "says_unsure",
    )
    encodes_words = True
    has_halting_head = False
    # With more momentum the encoder learns slowly, and training can regress.
    optimizer_defaults = {"weight_decay": 0.05, "muon_momentum": 0.8}  # noqa: RUF012

    build_inference_schedule = staticmethod(schedule.build_inference_schedule)
    build_training_schedule = staticmethod(schedule.build_training_schedule)

    def build_block(self, config: ConfigFields, width: int) -> Block:
        from .block import LinkBlock

        return LinkBlock(config, width, MAX_HINT_LABELS)

    def validate_config(self, config: ConfigFields) -> None:
        if config.compare_numbers and config.stemmer != LEMMAS:
            raise ValueError(f"compare_numbers needs stemmer={LEMMAS!r} to parse numbers, not {config.stemmer!r}.")
        for name in ("name_dropout", "single_source"):
            if getattr(config, name) and not config.hide_rare_words:
                raise ValueError(f"{name}={getattr(config, name)} needs hide_rare_words=True, whose mask it uses.")
        if config.decode_first_token and not config.pointer:
            raise ValueError("decode_first_token needs pointer=True, which trains the block to mark the answer's word.")
        if config.says_unsure and not (config.hint_labels and UNSURE in (config.answer_labels or ())):
            raise ValueError(f"says_unsure needs hint_labels and the label {UNSURE}, not {config.answer_labels}.")

    def fit_text_format(self, config: Any, text_format: TextFormat, rows: Sequence[Row]) -> TextFormat:
        """Add the end of the prompt, the stemmer and the auxiliary labels."""
        row_labels = {label for row in rows for _, label in row.hints}.union(*(row.word_labels for row in rows))
        labels, stemmer = list(dict.fromkeys([*(config.hint_labels or []), *sorted(row_labels)])), config.stemmer
        if len(labels) > MAX_HINT_LABELS:
            raise ValueError(
                f"The hints have {len(labels)} different labels, and at most {MAX_HINT_LABELS} can be learned."
            )
        if stemmer == BY_SCRIPT and not config.has_seen_rows:
            sampled_rows = rows[:: max(1, len(rows) // 500)]
            sample = [f"{row.context} {row.question}"[-MAX_SAMPLED_CHARACTERS:] for row in sampled_rows]
            stemmer = stemmer if uses_inflection(sample, stemmer) else None
        prompt_end_ids = text_format.find_prompt_end_ids()
        return replace(text_format, prompt_end_ids=prompt_end_ids, stemmer=stemmer, hint_labels=labels or None)

    def fit_dataset(self, config: ConfigFields, dataset: Any) -> None:
        prompts = [tree.words for tree in dataset.trees]
        config.trained_length = max(config.trained_length or 0, *map(len, dataset.trees))
        if config.hide_rare_words:
            keys = (np.concatenate([prompts[index]["key"] for index in group]) for group in dataset.group_by_context())
            config.common_words = count_common_words(keys, config.common_words or {})
            config.name_words = select_name_words(config, [*dataset.rows, *dataset.primer_rows])
        validate_sources(prompts, config)
        if not config.hint_labels:
            add_distance_labels(prompts, from_last_name=config.single_source)

    def choose_batch_size(self, lengths: Sequence[int], question_count: int) -> int:
        return min(max(round(LINK_TOKENS_PER_BATCH * len(lengths) / sum(lengths)), 4), 64)

    def create_sampler(
        self, dataset: Any, rows_per_update: int, seed: int, shuffle: bool, curriculum_steps: int
    ) -> EpochSampler:
        from .sampler import SameContextSampler

        return SameContextSampler(dataset, rows_per_update, seed, shuffle, curriculum_steps)

    def build_onnx_graphs(self, model: Any, label_head: nn.Module, x: Tensor) -> Iterator[GraphSpec]:
        from .onnx_graphs import build_graphs

        return build_graphs(model, label_head, x)

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader, embed: Callable[..., Any]) -> Runner:
        return LinkRunner(config, load_graph, embed)
