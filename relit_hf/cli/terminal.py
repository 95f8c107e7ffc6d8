"""Terminal output."""

import os
import re
import sys


def escape_control_characters(line: str) -> str:
    """Replace line breaks and escape codes in `line`, which the terminal would interpret, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+ *", " ", line)


def supports_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
