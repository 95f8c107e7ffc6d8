"""The types of readout that `ReLITConfig(readout=...)` can select."""

from .base import ReadoutSpec
from .classification.spec import ClassificationSpec
from .head.spec import DirectSpec, ResidualSpec
from .injection.spec import InjectionSpec

READOUTS: dict[str, ReadoutSpec] = {
    "injection": InjectionSpec(),
    "residual": ResidualSpec(),
    "direct": DirectSpec(),
    "classification": ClassificationSpec(),
}


def register_readout(name: str, spec: ReadoutSpec) -> None:
    """Make a type of readout available as `ReLITConfig(readout=name)`.

    A process that loads a saved adapter must register the readout first.

    Args:
        name: a name that is not registered yet.
        spec: the readout's specification.
    """
    if name in READOUTS:
        raise ValueError(f"readout={name!r} is registered already.")
    READOUTS[name] = spec
