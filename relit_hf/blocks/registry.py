"""The types of block that `ReLITConfig(block_type=...)` can select."""

from .attention.spec import AttentionSpec
from .base import BlockSpec
from .feedforward.spec import FeedForwardSpec
from .links.spec import LinkSpec

BLOCKS: dict[str, BlockSpec] = {"attention": AttentionSpec(), "feedforward": FeedForwardSpec(), "links": LinkSpec()}


def register_block(name: str, spec: BlockSpec) -> None:
    """Make a type of block available as `ReLITConfig(block_type=name)`.

    A process that loads a saved adapter must register the block first.

    Args:
        name: a name that is not registered yet.
        spec: the block's specification.
    """
    if name in BLOCKS:
        raise ValueError(f"block_type={name!r} is registered already.")
    BLOCKS[name] = spec
