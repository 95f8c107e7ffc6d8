"""The choice of the first injection layer, which sets both the cost of an update and what the adapter can learn."""

from collections.abc import Sequence
from statistics import fmean

from ..presets import PRESETS
from ..rows import Row

MAX_SHORT_ROW_CHARACTERS = 160
# In tenths of the depth:
FIRST_LAYER = round(10 * PRESETS["general"]["injection_layers"][0])
FIRST_LAYER_WITHOUT_TIME_LIMIT, FIRST_LAYER_FOR_SHORT_ROWS = 3, 6


def choose_injection_layers(rows: Sequence[Row], has_time_limit: bool) -> list[float]:
    """The injection layers of the preset `general` for `rows`, as fractions of the depth.

    For a fixed number of updates, a lower first layer is more accurate. Under a time limit, cheaper updates cover more
    rows, but to select and copy from a context the adapter must still change the attention of the middle layers.
    """
    first_layer = FIRST_LAYER_WITHOUT_TIME_LIMIT
    if has_time_limit:
        first_layer = FIRST_LAYER_FOR_SHORT_ROWS if _are_short(rows) else FIRST_LAYER
    return [tenths / 10 for tenths in range(first_layer, 11)]


def _are_short(rows: Sequence[Row]) -> bool:
    if any(row.context or row.messages for row in rows):
        return False
    return fmean(len(row.question) + len(row.answer or "") for row in rows) <= MAX_SHORT_ROW_CHARACTERS
