"""`relit serve`: serve predictions over HTTP."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..onnx.runtime.files import is_exported
from ..options import PRETRAINED_NAME
from .arguments import add_answer_arguments, get_answer_options, parse_positive_int, select_options
from .loading import load_model, require_extra

TOKEN_VARIABLE = "RELIT_API_TOKEN"
SHUTDOWN_TIMEOUT = 30  # seconds for accepted requests to finish after SIGTERM


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "adapters",
        nargs="*",
        metavar="[NAME=]DIR",
        help=f"directories or Hub names of adapters of one backbone (default: {PRETRAINED_NAME}, the pretrained one)",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="ADDRESS", help="the address to bind (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000")
    parser.add_argument(
        "--max-queue", type=parse_positive_int, dest="max_queued_rows", metavar="ROWS", help="default: 4096"
    )
    add_answer_arguments(parser)


def parse_adapter_paths(arguments: list[str]) -> dict[str, str]:
    """Map each adapter's name to its path or Hub name. Without `NAME=`, the name is the argument itself."""
    paths: dict[str, str] = {}
    for argument in arguments:
        name, path = argument.split("=", 1) if "=" in argument and not Path(argument).is_dir() else (argument, argument)
        if not (name and path) or name in paths:
            raise ValueError(f"Expected DIR or NAME=DIR with a unique name, got {argument!r}.")
        paths[name] = path
    return paths


def load_models(args: Namespace) -> dict[str, Any]:
    """Load the adapters by name. All share one backbone, except for exports, which have theirs built in."""
    if not args.adapters:
        return {PRETRAINED_NAME: load_model(args, None)}
    paths = parse_adapter_paths(args.adapters)
    pytorch_paths = {name: path for name, path in paths.items() if not is_exported(path)}
    models = _load_on_shared_backbone(args, pytorch_paths) if pytorch_paths else {}
    export_args = Namespace() if models else args  # --backbone and --dtype are errors unless an adapter has used them
    return {name: models[name] if name in models else load_model(export_args, path) for name, path in paths.items()}


def _load_on_shared_backbone(args: Namespace, paths: dict[str, str]) -> dict[str, Any]:
    """The first adapter selects the backbone."""
    (first_name, first_path), *other_paths = paths.items()
    models = {first_name: load_model(args, first_path)}
    if not other_paths:
        return models
    # Imported lazily, as exports run without PyTorch.
    from ..backbone.lora import get_backbone_without_lora
    from ..modeling_relit import ReLITForCausalLM
    from ..serving.shared_features import share_features

    lm = get_backbone_without_lora(models[first_name].backbone)  # once, as only adapters of one `lm` share features
    for name, path in other_paths:
        try:
            models[name] = ReLITForCausalLM.from_pretrained(path, backbone=lm)
        except ValueError as error:
            raise ValueError(f"Cannot load {path} on the backbone of the first adapter. {error}") from error
    return share_features(models)


def run_command(args: Namespace) -> None:
    with require_extra("serve"):
        import uvicorn

        from ..serving.app import create_app

    if (token := os.environ.get(TOKEN_VARIABLE)) is not None and not token.strip():
        raise ValueError(f"{TOKEN_VARIABLE} is set but empty. Set it to a token, or unset it to serve without one.")
    models, options = load_models(args), get_answer_options(args)
    uvicorn.run(
        create_app(models, options, token and token.strip(), **select_options(args, "max_queued_rows")),
        host=args.host,
        port=args.port,
        workers=1,  # one process owns the model; uvicorn would otherwise read WEB_CONCURRENCY
        access_log=False,  # a client may put its text in the URL
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
    )
