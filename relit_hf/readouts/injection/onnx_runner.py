"""An exported injection adapter: one decoder graph with a key-value cache, for scoring and for generation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...blocks.base import GraphLoader, RunnerOutput
from ...blocks.schedule import StepSchedule
from ...options import DEFAULT_THINKING
from ...text.trees import TokenTree, batch_by_length, iter_sequences

DECODER_FILE, CACHE_PREFIX = "decoder.onnx", "past_"
PREFILL_CHUNK_SIZE = 512  # the attention scores of a chunk grow with its length times the total length
MAX_BATCH_TOKENS = 4096  # cached and new tokens

Cache = list[np.ndarray]  # each layer's keys, then its values: (batch, heads, tokens, head size)


class DecoderRunner:
    def __init__(self, config: Any, load_graph: GraphLoader) -> None:
        self.schedule = config.block_spec.build_inference_schedule(config, DEFAULT_THINKING)
        graph: Any = load_graph(DECODER_FILE)
        self.graph = graph
        self.cache_shapes = {name: shape for name, shape in graph.input_shapes.items() if name.startswith(CACHE_PREFIX)}

    def validate_schedule(self, schedule: StepSchedule) -> None:
        """The graph unrolls the thinking steps and their halting rule."""
        expected, actual = ((plan.num_steps, plan.halt_threshold) for plan in (self.schedule, schedule))
        if actual != expected and max(actual[0], expected[0]) > 1:
            raise ValueError(
                "This export is fixed to thinking_steps={} and halt_threshold={}, and got {} and {}. "
                "Export the adapter again with those values.".format(*expected, *actual)
            )

    def create_cache(self, batch_size: int) -> Cache:
        return [np.zeros((batch_size, heads, 0, size), np.float32) for _, heads, _, size in self.cache_shapes.values()]

    def run_decoder(
        self, input_ids: np.ndarray, attention_mask: np.ndarray, output_mask: np.ndarray, cache: Cache
    ) -> tuple[np.ndarray, np.ndarray, Cache]:
        """The logits and the steps of the new tokens that `output_mask` selects, and the extended cache."""
        past_length, outputs = cache[0].shape[2], []
        position_ids = (attention_mask.cumsum(1) - 1).clip(min=0)[:, past_length:]
        for start in range(0, input_ids.shape[1], PREFILL_CHUNK_SIZE):
            chunk = slice(start, start + PREFILL_CHUNK_SIZE)
            logits, steps, *cache = self.graph(
                input_ids=input_ids[:, chunk],
                attention_mask=attention_mask[:, : past_length + chunk.stop],
                position_ids=position_ids[:, chunk],
                output_indices=np.flatnonzero(output_mask[:, chunk]),
                **dict(zip(self.cache_shapes, cache, strict=True)),
            )
            outputs.append((output_mask[:, chunk].nonzero()[0], logits, steps))
        row_indices, logits, steps = map(np.concatenate, zip(*outputs, strict=True))
        order = row_indices.argsort(kind="stable")
        return logits[order], steps[order], cache

    def __call__(self, trees: Sequence[TokenTree], schedule: StepSchedule) -> RunnerOutput:
        self.validate_schedule(schedule)
        offsets = np.cumsum([0, *map(len, trees)])[:-1]
        token_ids = np.concatenate([tree.tokens for tree in trees], dtype=np.int64)
        output_indices = np.concatenate([tree.output_positions + offsets[index] for index, tree in enumerate(trees)])
        is_output = np.isin(np.arange(len(token_ids) + 1), output_indices)  # the last entry is for padding
        outputs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for prefix, paths in _split_shared_prefixes(trees, offsets):
            prefix_ids, prefix_cache = token_ids[None, prefix], self.create_cache(1)
            if len(prefix):
                masks = np.ones_like(prefix_ids), np.zeros_like(prefix_ids)
                *_, prefix_cache = self.run_decoder(prefix_ids, *masks, prefix_cache)
            for batch in batch_by_length([len(prefix) + len(path) for path in paths], MAX_BATCH_TOKENS):
                indices = np.full((len(batch), len(paths[batch[0]])), -1)
                for row, index in zip(indices, batch, strict=True):
                    row[: len(paths[index])] = paths[index]
                # Attention is causal, so padding on the right needs no mask.
                attention_mask = np.ones((len(batch), len(prefix) + indices.shape[1]), np.int64)
                cache = [states.repeat(len(batch), axis=0) for states in prefix_cache]
                logits, steps, _ = self.run_decoder(token_ids[indices], attention_mask, is_output[indices], cache)
                outputs |= dict(zip(indices[is_output[indices]], zip(logits, steps, strict=True), strict=True))
        logits, steps = map(np.stack, zip(*(outputs[index] for index in output_indices), strict=True))
        return RunnerOutput(logits, steps)


def _split_shared_prefixes(
    trees: Sequence[TokenTree], offsets: np.ndarray
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield the token indices of a prefix without outputs, and of the paths that continue it.

    Trees without branches have nothing to share, and are batched after one empty prefix.
    """
    unbranched_paths = []
    for tree, offset in zip(trees, offsets, strict=True):
        paths = [offset + np.array(path) for path in iter_sequences(tree.positions)]
        if len(paths) == 1:
            unbranched_paths += paths
            continue
        length = min(tree.output_positions.min(), tree.positions[len(paths[0]) :].min())
        yield paths[0][:length], [path[length:] for path in paths]
    yield np.arange(0), unbranched_paths
