"""Loading optional dependencies, and the adapter that a command names."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..onnx.runtime.files import is_exported
from ..options import READY_ADAPTER
from .arguments import select_options


def set_up_pytorch() -> None:
    try:
        from transformers.utils import logging

        from ..nn.hardware import configure_allocator
    except ImportError as error:
        raise ValueError(
            f"This needs {error.name}. The light install runs only what `relit export` has written."
        ) from None
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    configure_allocator()


@contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Report a failed import in the block as a missing extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(f"This needs {error.name}. Install the extra: pip install '.[{extra_name}]'") from None


def load_model(args: Namespace, adapter: str | None) -> Any:
    """Load `adapter` in ONNX Runtime if it is an export, and otherwise in PyTorch."""
    if not is_exported(adapter):
        return load_pytorch_model(args, adapter)
    if backbone_options := select_options(args, "backbone", "dtype"):
        raise ValueError(
            f"An exported adapter has its backbone built in, so it takes no --{next(iter(backbone_options))}."
        )
    with require_extra("export"):
        from ..onnx.runtime.model import ReLITOnnxModel
    return ReLITOnnxModel.from_pretrained(str(adapter))


def load_pytorch_model(args: Namespace, adapter: str | None, device: str | None = None, **options: Any) -> Any:
    if is_exported(adapter):
        raise ValueError(f"{adapter} is exported, so only ask, predict and serve take it. Give the original adapter.")
    set_up_pytorch()
    from ..modeling_relit import ReLITForCausalLM
    from ..nn.hardware import get_default_device

    options |= select_options(args, "backbone", "dtype")
    model = ReLITForCausalLM.from_pretrained(READY_ADAPTER if adapter is None else adapter, **options)
    return model.to(device or get_default_device())
