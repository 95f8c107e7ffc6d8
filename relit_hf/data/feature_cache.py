"""The feature cache: the frozen backbone's hidden states, computed once and saved on disk.

A shard is one file of float16 values for some trees. Its name is a hash of everything that they depend on, so a stale
shard is never read. It is renamed atomically, so a killed or concurrent process never leaves a partial one.
"""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from accelerate import PartialState
from huggingface_hub import constants
from torch import Tensor
from tqdm.auto import tqdm

from ..backbone.batching import probe_layer_skipping, run_trees
from ..backbone.decoder import Backbone
from ..backbone.intervention import LayerRecorder, compress_states
from ..backbone.layers import count_required_layers, find_decoder_layers
from ..nn.functional import gather_positions
from ..nn.tree_batch import batch_trees
from ..text.trees import TokenTree, batch_by_length

logger = logging.getLogger(__name__)

CACHE_VERSION = 1
EXPIRY_DAYS = 7  # the text can be recovered from its features, so they are not kept for long
SHARD_BATCHES = 16
MIN_FREE_BYTES = 2**30
IGNORED_SUFFIXES = ("_name_or_path", "use_cache", "_token_id")  # of config keys that do not affect the features

Features = tuple[Tensor, Tensor | None]  # the hidden states at every token, and the head's input at the outputs


def get_cache_directory() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "relit-hf", "features", "default")


def get_cache_size() -> int:
    return sum(path.stat().st_size for path in get_cache_directory().glob("*"))


def clear_cache(unused_days: float | None = EXPIRY_DAYS) -> None:
    """Delete the files that no run has used for `unused_days`, or all for None. A run computes what it misses again."""
    for path in get_cache_directory().glob("*"):
        with suppress(OSError):  # another process has deleted it or, on Windows, has it open
            if unused_days is None or time.time() - path.stat().st_mtime > unused_days * 86400:
                path.unlink()


def hash_backbone(backbone: Backbone, bfloat16: bool) -> str | None:
    """Return a hash of every weight and setting that features depend on; None if some weights are offloaded."""
    model = backbone.model
    settings = {key: value for key, value in backbone.config.to_dict().items() if not key.endswith(IGNORED_SUFFIXES)}
    key_parts = [
        CACHE_VERSION,
        transformers.__version__,
        settings,
        backbone.feature_layers,
        backbone.needs_head_input,
        bfloat16,
    ]
    key_parts += [*backbone.intervention_layers[:1], model.device.type]
    digest = xxhash.xxh3_128(json.dumps(key_parts, sort_keys=True, default=str).encode())
    unused_layers: Any = (
        []
        if backbone.needs_head_input
        else find_decoder_layers(model)[count_required_layers(backbone.config, backbone.feature_layers[-1]) :]
    )
    excluded_ids = {id(weight) for layer in unused_layers for weight in layer.parameters()}
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_meta:
            return None
        if id(weight) not in excluded_ids:
            excluded_ids.add(id(weight))  # tied weights are hashed once
            digest.update(f"{name} {weight.dtype}".encode())
            digest.update(weight.data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def compute_features(backbone: Backbone, trees: Sequence[TokenTree], bfloat16: bool) -> list[Features]:
    device = backbone.device
    batch = batch_trees(trees, device)
    with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
        recorder = LayerRecorder(stops_at_first_layer=True) if backbone.intervention_layers else None
        states = run_trees(backbone, batch["input_ids"], batch["position_ids"], batch["packing"], recorder)
    features = states.features if states.index is None else states.features[0, states.index]
    features = (compress_states(features) if recorder else features.half()).cpu()
    if (head_inputs := states.head_input) is not None:
        output_positions = batch["logits_to_keep"].clamp(min=0).to(head_inputs.device)
        head_inputs = gather_positions(head_inputs, output_positions).half().cpu()
    return [
        (features[row, : len(tree)], None if head_inputs is None else head_inputs[row, : len(tree.output_positions)])
        for row, tree in enumerate(trees)
    ]


class FeatureCache:
    """The features of a list of trees. Each is read on demand, so memory use does not grow with their number."""

    def __init__(self, backbone: Backbone, trees: Sequence[TokenTree], backbone_hash: str, bfloat16: bool) -> None:
        self.backbone, self.trees, self.bfloat16 = backbone, trees, bfloat16
        self.head_width = backbone.head_width if backbone.needs_head_input and not backbone.intervention_layers else 0
        self.feature_width = backbone.feature_width + bool(backbone.intervention_layers)  # with the exponent
        batches = list(batch_by_length([len(tree) for tree in trees]))
        self.shards = [batches[start : start + SHARD_BATCHES] for start in range(0, len(batches), SHARD_BATCHES)]
        self.locations = np.zeros((len(trees), 2), dtype=np.int64)  # each tree's shard index and byte offset
        self.files: list[tuple[Path, int]] = []  # each shard's path and size
        for shard_index, shard in enumerate(self.shards):
            digest, byte_count = xxhash.xxh3_128(backbone_hash.encode()), 0
            for index in chain.from_iterable(shard):
                tree = trees[index]
                lengths = [len(tree), len(tree.output_positions)]
                digest.update(np.concatenate([lengths, tree.tokens, tree.positions, tree.output_positions]).data)
                self.locations[index] = shard_index, byte_count
                byte_count += 2 * sum(self._count_values(tree))
            self.files.append((get_cache_directory() / f"{digest.hexdigest()}.f16", byte_count))

    @classmethod
    def build(
        cls, backbone: Backbone, trees: Sequence[TokenTree], bfloat16: bool, progress: bool
    ) -> "FeatureCache | None":
        """Write the missing shards. Return None if the features change, are only embeddings, or exceed the disk."""
        clear_cache()
        backbone_hash = None if backbone.trains_lora or backbone.embeddings_only else hash_backbone(backbone, bfloat16)
        if backbone_hash is None or (backbone.intervention_layers and not probe_layer_skipping(backbone)):
            return None
        try:
            get_cache_directory().mkdir(parents=True, exist_ok=True)
            get_cache_directory().chmod(0o700)  # owner only, like the files
            with _synchronize_on_exit() as (rank, process_count):
                cache = cls(backbone, trees, backbone_hash, bfloat16)
                cache._validate_disk_space()
                cache._write_shards(range(rank, len(cache.shards), process_count), progress)
            cache._write_shards(range(len(cache.shards)), progress)  # those of processes with other disks
        except OSError as error:
            logger.warning("Features cannot be cached (%s), so each epoch computes them again.", error)
            return None
        return cache

    def _count_values(self, tree: TokenTree) -> tuple[int, int]:
        return len(tree) * self.feature_width, len(tree.output_positions) * self.head_width

    def _has_shard(self, shard_index: int) -> bool:
        path, size = self.files[shard_index]
        if is_complete := path.is_file() and path.stat().st_size == size:
            path.touch()  # a shard in use must not expire
        return is_complete

    def _validate_disk_space(self) -> None:
        required_bytes = sum(size for index, (_, size) in enumerate(self.files) if not self._has_shard(index))
        free_bytes = shutil.disk_usage(get_cache_directory()).free
        if required_bytes and required_bytes + MIN_FREE_BYTES > free_bytes:
            raise OSError(f"they need {required_bytes / 1e9:.1f} GB, and the disk has {free_bytes / 1e9:.1f} GB free")

    def _write_shards(self, shard_indices: Sequence[int], progress: bool) -> None:
        missing_indices = [index for index in shard_indices if not self._has_shard(index)]
        batch_count = sum(len(self.shards[index]) for index in missing_indices)
        with tqdm(total=batch_count, desc="Encoding", unit="batch", disable=not (progress and batch_count)) as bar:
            for shard_index in missing_indices:
                descriptor, temporary_path = tempfile.mkstemp(dir=get_cache_directory(), suffix=".part")
                try:
                    with open(descriptor, "wb") as file:  # noqa: PTH123
                        for batch in self.shards[shard_index]:
                            trees = [self.trees[index] for index in batch]
                            tensors = chain.from_iterable(compute_features(self.backbone, trees, self.bfloat16))
                            file.writelines(tensor.numpy().data for tensor in tensors if tensor is not None)
                            bar.update()
                    Path(temporary_path).replace(self.files[shard_index][0])
                finally:
                    Path(temporary_path).unlink(missing_ok=True)  # after closing, as Windows cannot delete an open file

    def __getitem__(self, index: int) -> Features:
        tree, (shard_index, offset) = self.trees[index], self.locations[index]
        value_counts = self._count_values(tree)
        try:
            values = np.fromfile(self.files[shard_index][0], np.float16, sum(value_counts), offset=offset)
        except FileNotFoundError:  # another process has cleared the cache
            return compute_features(self.backbone, [tree], self.bfloat16)[0]
        features, head_inputs = torch.from_numpy(values).split(value_counts)
        features = features.view(len(tree), -1)
        return features, head_inputs.view(len(tree.output_positions), -1) if self.head_width else None


@contextmanager
def _synchronize_on_exit() -> Iterator[tuple[int, int]]:
    """Yield this process's rank and the process count, and then wait for all processes."""
    state = PartialState() if torch.distributed.is_initialized() else None
    try:
        yield (state.process_index, state.num_processes) if state else (0, 1)
    finally:
        if state:
            state.wait_for_everyone()
