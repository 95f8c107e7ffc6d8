"""The choice of the link block's feature layers.

It is a rule, because held-out rows repeat the training paraphrases, and so understate the gain of a deeper layer.
"""

from collections.abc import Sequence
from typing import Any

from ..backbone.layers import get_layer_count, get_max_positions
from ..backbone.loading import BackboneSource
from ..readouts.base import to_layer_numbers
from ..rows import Row
from ..text.names import do_names_reveal_answers, find_names
from .preset_selection import has_long_varied_sentences
from .recipes import Recipe

FEATURE_LAYERS = [0, 0.2]  # the embeddings, and a fraction of the depth
DEEP_LAYER_SETTINGS = {"taps": FEATURE_LAYERS, "width": 64, "reading_width": 96, "dropout": 0.2}
MAX_ROW_BYTES = 2000  # on longer rows, caching the layer would take most of the time limit
MAX_TEMPLATE_TOKENS = 64


def choose_link_layers(recipe: Recipe, rows: Sequence[Row], validation_rows: Sequence[Row]) -> dict[str, Any]:
    """Return the settings with which the link block also reads a deeper layer, or none for the embeddings alone."""
    if not has_long_varied_sentences(rows):
        return {}
    if do_names_reveal_answers(rows, find_names(rows, None, includes_copied_answers=False), None):
        return {}  # the layer would pass masked names on to the words after them
    config = BackboneSource.resolve(recipe.backbone, recipe.revision, {}).load_config()
    max_bytes = MAX_ROW_BYTES
    if max_positions := get_max_positions(config):
        max_bytes = min(max_bytes, max_positions - MAX_TEMPLATE_TOKENS)  # a token has at least one byte
    row_sizes = (len(f"{row.context}{row.question}{row.answer}".encode()) for row in (*rows, *validation_rows))
    has_deeper_layer = any(to_layer_numbers(FEATURE_LAYERS, get_layer_count(config)))
    return DEEP_LAYER_SETTINGS if has_deeper_layer and max(row_sizes) <= max_bytes else {}
