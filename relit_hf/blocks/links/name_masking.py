"""Selecting the names to which `name_dropout` applies."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...text.names import do_names_reveal_answers, find_names
from ...text.words import hash_words

if TYPE_CHECKING:
    from ...config_fields import ConfigFields
    from ...rows import Row

logger = logging.getLogger(__name__)

MIN_NAMES_TO_MASK = 20  # fewer capitalized words may be terms with a meaning, such as months or tiers


def select_name_words(config: ConfigFields, rows: Sequence[Row]) -> list[str] | None:
    """The value of `config.name_words` after training on `rows`."""
    if config.name_dropout == 0:
        return None
    is_explicit, common_words = config.name_dropout is not None, config.common_words or {}
    includes_copied_answers = config.pointer and is_explicit  # only the pointer can answer with a masked word
    is_strict = config.name_dropout in (None, 1)  # inference would lose a word that is mistaken for a name
    keys = find_names(rows, config.stemmer, includes_copied_answers, is_strict)
    keys = {key for key in keys if str(key) in common_words}
    if is_explicit and not keys:
        logger.warning("name_dropout=%s has no effect, as these rows have no common name.", config.name_dropout)
    elif not (is_explicit or config.single_source):
        if len(keys) >= MIN_NAMES_TO_MASK and do_names_reveal_answers(rows, keys, config.stemmer):
            message = "The names in a question reveal its answer, so %d names are masked. name_dropout=0 keeps them."
            logger.warning(message, len(keys))
        else:
            keys = set()
    earlier_names = set(config.name_words or ())
    if earlier_names and not config.pointer:
        earlier_names -= {str(key) for row in rows for key in hash_words(row.answer or "", config.stemmer)}
    return sorted(earlier_names.union(map(str, keys))) or None
