"""The config of an exported adapter."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

from ...config_fields import ConfigFields
from .files import CONFIG, EXPORT_VERSION


@dataclass(kw_only=True)
class ExportConfig(ConfigFields):
    """The adapter's fields, and what the runtime would otherwise get from the backbone and the tokenizer."""

    export_version: int = EXPORT_VERSION
    reads_tokens_alone: bool  # whether a token's input state is the same at any position
    window: int | None
    token_count: int
    end_ids: list[int]
    special_tokens: list[str]
    unk_token_id: int | None
    chat_template: str | None = None
    special_tokens_map: dict[str, str] | None = None  # the variables of the chat template, such as `bos_token`
    repetition_penalty: float = 1.0

    @classmethod
    def from_directory(cls, directory: Path) -> "ExportConfig":
        if not (directory / CONFIG).is_file():
            raise FileNotFoundError(f"{directory} holds no exported adapter: it has no {CONFIG}.")
        saved = json.loads((directory / CONFIG).read_bytes())
        if (version := saved.get("export_version")) not in range(1, EXPORT_VERSION + 1):
            raise ValueError(
                f"{directory} has export_version={version!r}, and this relit-hf reads up to {EXPORT_VERSION}. "
                "Upgrade relit-hf."
            )
        return cls(**{option.name: saved[option.name] for option in fields(cls) if option.name in saved})
