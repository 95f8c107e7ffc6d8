"""The files of an exported adapter."""

from pathlib import Path

CONFIG, TOKENIZER = "relit_onnx.json", "tokenizer.json"
EXPORT_VERSION = 2  # 2 added the decoder graph and chat templates


def is_exported(directory: str | Path | None) -> bool:
    return directory is not None and Path(directory, CONFIG).is_file()
