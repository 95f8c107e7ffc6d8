"""The feed-forward block's specification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..base import BlockSpec

if TYPE_CHECKING:
    from ...config_fields import ConfigFields
    from ..module import Block

QUESTIONS_PER_BATCH = 8


class FeedForwardSpec(BlockSpec):
    required_values = {"sentences": False, "bidirectional_context": False}  # noqa: RUF012
    is_positionwise = True
    optimizer_defaults = {"weight_decay": 0.0, "muon_momentum": 0.9}  # noqa: RUF012

    def build_block(self, config: ConfigFields, width: int) -> Block:
        from .layers import FeedForwardBlock

        return FeedForwardBlock(width, config.layers)

    def choose_batch_size(self, lengths: Sequence[int], question_count: int) -> int:
        return max(2, round(QUESTIONS_PER_BATCH * len(lengths) / question_count))
