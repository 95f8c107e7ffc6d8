"""A `tokenizers.Tokenizer` with the subset of Transformers' tokenizer interface that `TextFormat` calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .config import ExportConfig


class PlainTokenizer:
    def __init__(self, path: Path, config: ExportConfig) -> None:
        self.backend = Tokenizer.from_file(str(path))
        self.backend.no_padding()
        self.backend.no_truncation()
        self.all_special_tokens, self.unk_token_id = config.special_tokens, config.unk_token_id
        self.added_tokens_decoder = self.backend.get_added_tokens_decoder()
        self.chat_template, self.special_tokens_map = None, config.special_tokens_map or {}
        if config.chat_template is not None:
            from .chat_template import compile_chat_template  # imported lazily, as only chat adapters need Jinja

            self.chat_template = compile_chat_template(config.chat_template)

    def apply_chat_template(self, messages: Sequence[Any], add_generation_prompt: bool = False, **_: Any) -> str:
        assert self.chat_template is not None
        variables = {"tools": None, "documents": None, **self.special_tokens_map}
        return self.chat_template.render(messages=messages, add_generation_prompt=add_generation_prompt, **variables)

    def __call__(self, text: str | list[str], add_special_tokens: bool = True, **_: Any) -> dict[str, Any]:
        if isinstance(text, str):
            encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
            return {"input_ids": encoding.ids, "offset_mapping": encoding.offsets}
        if len(text) == 1:  # the thread pool's overhead exceeds the time to encode one text
            return {"input_ids": [self.encode(text[0], add_special_tokens)]}
        encodings = self.backend.encode_batch_fast(text, add_special_tokens=add_special_tokens)
        return {"input_ids": [encoding.ids for encoding in encodings]}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Sequence[Sequence[int]], **_: Any) -> list[str]:
        return [self.decode(token_ids) for token_ids in sequences]
