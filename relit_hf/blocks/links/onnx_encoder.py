"""The exported sentence encoder, with a cache. A sentence's encoding does not depend on the other sentences."""

from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from .word_layout import WordLayout, pack_sentences

MAX_CACHED_WORDS = 16384  # about 45 MB for the pretrained adapter; `build_word_layout` splits a longer sentence
WORD_OUTPUT_NAMES = ("message", "scale", "shift", "z")


class SentenceEncoding(NamedTuple):
    word_outputs: list[np.ndarray]  # for each of `WORD_OUTPUT_NAMES`: (words, channels)
    routes: np.ndarray  # (heads, words, words)


class CachedEncoder:
    """Encodes only the sentences that are not among the most recently used ones."""

    def __init__(self, run_graph: Callable[..., list[np.ndarray]]) -> None:
        self.run_graph, self.lock = run_graph, Lock()
        self.cache: LRUCache[bytes, SentenceEncoding] = LRUCache(MAX_CACHED_WORDS, _count_words)

    def __call__(self, x: np.ndarray, is_masked: np.ndarray, layout: WordLayout) -> dict[str, np.ndarray]:
        """The step conditioning and the initial `z` in the chunks of `layout`. The arguments have a row per word."""
        inputs = {"x": x, "is_hidden": is_masked}
        for name in ("sentence", "places", "asks"):
            values = getattr(layout, name)
            inputs[name] = values.reshape(-1, *values.shape[2:])[layout.positions]
        starts = np.flatnonzero(np.diff(inputs["sentence"], prepend=-1)).tolist()
        spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(x)], strict=True)]
        key_rows = np.column_stack([x, is_masked, inputs["asks"]])
        keys = [key_rows[span].tobytes() for span in spans]
        with self.lock:
            encodings = {key: self.cache[key] for key in keys if key in self.cache}
        if missing_spans := {key: span for key, span in zip(keys, spans, strict=True) if key not in encodings}:
            encodings |= zip(missing_spans, self._encode_sentences(inputs, list(missing_spans.values())), strict=True)
            with self.lock:
                self.cache.update({key: encodings[key] for key in missing_spans})
        return _assemble_chunks([encodings[key] for key in keys], layout)

    def _encode_sentences(self, inputs: Mapping[str, np.ndarray], spans: Sequence[slice]) -> list[SentenceEncoding]:
        lengths = [span.stop - span.start for span in spans]
        offsets, (chunk_count, chunk_size) = pack_sentences(np.array(lengths))
        chunk_size = min(chunk_size, sum(lengths))
        word_indices = np.full((chunk_count, chunk_size), -1)
        for offset, span, length in zip(offsets.tolist(), spans, lengths, strict=True):
            word_indices.ravel()[offset : offset + length] = range(span.start, span.stop)
        chunks = {name: values[word_indices] for name, values in inputs.items()}
        chunks["sentence"][word_indices < 0] = -1
        message, scale, shift, routes, z = self.run_graph(**chunks)
        encodings = []
        for offset, length in zip(offsets.tolist(), lengths, strict=True):
            chunk_index, start = divmod(offset, chunk_size)
            span = slice(start, start + length)
            # Views would keep the whole batch in memory.
            word_outputs = [output[chunk_index, span].copy() for output in (message, scale, shift, z)]
            encodings.append(SentenceEncoding(word_outputs, routes[chunk_index, :, span, span].copy()))
        return encodings


def _count_words(encoding: SentenceEncoding) -> int:
    return encoding.routes.shape[1]


def _assemble_chunks(encodings: Sequence[SentenceEncoding], layout: WordLayout) -> dict[str, np.ndarray]:
    """Padding gets zeros."""
    (chunk_count, chunk_size), first_encoding = layout.row.shape, encodings[0]
    outputs = [
        np.zeros((chunk_count, chunk_size, output.shape[1]), np.float32) for output in first_encoding.word_outputs
    ]
    routes, word_index = np.zeros((chunk_count, len(first_encoding.routes), chunk_size, chunk_size), np.float32), 0
    for encoding in encodings:
        chunk_index, start = divmod(int(layout.positions[word_index]), chunk_size)
        span = slice(start, start + _count_words(encoding))
        for output, word_output in zip(outputs, encoding.word_outputs, strict=True):
            output[chunk_index, span] = word_output
        routes[chunk_index, :, span, span] = encoding.routes
        word_index += _count_words(encoding)
    return dict(zip(WORD_OUTPUT_NAMES, outputs, strict=True), routes=routes)
