"""`single_source`: of the question's words, only its last name sends messages along links.

The context then cannot tell which other name is asked about. So every name has to compute its own relation to the
source, and a longer chain consists of states that shorter ones have trained.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...text.prompt_words import compute_mask_rates

if TYPE_CHECKING:
    from ...config_fields import ConfigFields

logger = logging.getLogger(__name__)

MAX_SAMPLED_PROMPTS = 500


def find_receive_only_words(prompts: Sequence[np.ndarray], config: ConfigFields) -> np.ndarray | None:
    """For the concatenated `WORD` records of `prompts`, whether each sends no message. None without `single_source`.

    A source is a name or a rare word that occurs in the context. A question without one is not restricted.
    """
    if not config.single_source:
        return None
    words = np.concatenate(prompts)
    boundaries = np.cumsum([len(prompt) for prompt in prompts])[:-1]
    name_keys = [int(word_hash) for word_hash in config.name_words or ()]
    is_masked = (compute_mask_rates(words["key"], config) >= 1) | np.isin(words["key"], name_keys)
    is_receive_only = words["asks"].copy()
    for prompt, masked, receive_only in zip(
        prompts, np.split(is_masked, boundaries), np.split(is_receive_only, boundaries), strict=True
    ):
        context_keys = set(prompt["key"][masked & ~prompt["asks"]].tolist())
        names = [index for index in np.flatnonzero(masked & prompt["asks"]) if prompt["key"][index] in context_keys]
        receive_only[names[-1] if names else slice(None)] = False
    return is_receive_only


def validate_sources(prompts: Sequence[np.ndarray], config: ConfigFields) -> None:
    """Warn if `single_source` restricts none of a sample of `prompts`."""
    is_receive_only = find_receive_only_words(prompts[:: -(-len(prompts) // MAX_SAMPLED_PROMPTS)], config)
    if is_receive_only is not None and not is_receive_only.any():
        logger.warning("single_source has no effect, as no question shares a name or a rare word with its context.")
