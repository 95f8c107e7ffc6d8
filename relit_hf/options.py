"""Validation of options, and the thinking options of one call. It does not import PyTorch."""

import difflib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

DEFAULT_BACKBONE = "HuggingFaceTB/SmolLM2-135M"
PRETRAINED_NAME = "logic"
READY_ADAPTER = str(Path(__file__).parent / "pretrained" / PRETRAINED_NAME)  # the pretrained adapter's directory


def resolve_adapter_path(name: str | Path) -> str:
    """The pretrained adapter's directory for its name, unless a local directory has that name; otherwise `name`."""
    return READY_ADAPTER if str(name) == PRETRAINED_NAME and not Path(name).is_dir() else str(name)


def validate_names(names: Iterable[Any], valid_names: Collection[str], description: str) -> None:
    """Raise `ValueError` for the first of `names` that is not in `valid_names`, and suggest the closest match."""
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(str(name), list(valid_names), n=1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(sorted(valid_names))}."
            raise ValueError(f"Unknown {description} {name!r}. {hint}")


@dataclass(frozen=True)
class Range:
    """The closed interval of valid values of a numeric option."""

    kind: type
    low: float
    high: float = math.inf

    def validate_value(self, name: str, value: Any) -> None:
        is_number = isinstance(value, int | self.kind) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high and value < math.inf):
            expected_type = "a whole number" if self.kind is int else "a number"
            bounds = f"of at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"
            raise ValueError(f"{name} must be {expected_type} {bounds}, not {value!r}.")


STEPS = Range(int, 1, 1024)
PROBABILITY = Range(float, 0, 1)
NON_NEGATIVE = Range(float, 0)


@dataclass(frozen=True)
class ThinkingOptions:
    """The thinking options of one call. An option left at None takes its value from the config."""

    thinking_steps: int | None = None
    """Run exactly this many steps, or at most this many if `halt_threshold` is given too."""
    halt_threshold: float | None = None
    """A token stops thinking once its halting score reaches this. With 1 it never stops early."""
    noise: float | None = None
    """The standard deviation of the noise added to the initial `z`."""

    def __post_init__(self) -> None:
        for name, valid_range in (("thinking_steps", STEPS), ("halt_threshold", PROBABILITY), ("noise", NON_NEGATIVE)):
            if getattr(self, name) is not None:
                valid_range.validate_value(name, getattr(self, name))

    @classmethod
    def pop_from(cls, kwargs: dict[str, Any]) -> "ThinkingOptions":
        """Remove the thinking options from a call's keyword arguments."""
        return cls(**{name: kwargs.pop(name, None) for name in THINKING_OPTION_NAMES})


THINKING_OPTION_NAMES = tuple(option.name for option in fields(ThinkingOptions))
DEFAULT_THINKING = ThinkingOptions()
