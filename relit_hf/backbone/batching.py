"""Running the backbone on padded, cached and packed rows, so that each sequence gets what it would get alone.

Not every backbone handles masks, position ids or a cache correctly. A short probe tests that, once. Those that fail it
get rows padded on the right, which is slower and is correct for any causal model.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, StaticCache

from ..nn.functional import gather_positions
from ..nn.tree_batch import TreeShapes, batch_trees, build_ancestor_mask, pad_right, to_additive_mask
from ..text.text_format import TextFormat
from ..text.trees import IGNORE_INDEX, Branch, build_tree, iter_sequences
from .cache import append_token_history
from .decoder import Backbone, HiddenStates
from .intervention import Intervention, LayerRecorder, decompress_states

logger = logging.getLogger(__name__)

MIN_CACHED_PREFIX_LENGTH = 512  # a longer shared prefix runs on its own, so that no mask grows with its square
MAX_TOKENS_PER_CALL = 2048  # tokens in one call, where each sequence runs separately

Probe = Callable[[Backbone, list[int]], float]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The validated inputs of one call. Exactly one of `input_ids` and `inputs_embeds` is set."""

    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    attention_mask: Tensor | None
    position_ids: Tensor | None
    cache: Cache | None
    output_positions: Tensor | None  # (batch, outputs); None for every position
    backbone_options: dict[str, Any]
    get_text_format: Callable[[], TextFormat] | None  # set if unpacked prompts begin with a bidirectional context
    # From `ReLITCollator`:
    packing: TreeShapes | None
    is_padding: Tensor | None  # (batch, outputs): the outputs that only fill the batch
    features: Tensor | None  # from the feature cache
    head_input: Tensor | None  # from the feature cache, at the output positions

    @property
    def tokens(self) -> Tensor:
        tokens = self.inputs_embeds if self.input_ids is None else self.input_ids
        assert tokens is not None
        return tokens

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def has_prepared_mask(self) -> bool:
        """For a static cache, `generate` expands the mask to 4D, or to a dict with one mask for each layer type."""
        mask = self.attention_mask
        return isinstance(self.cache, StaticCache) and mask is not None and getattr(mask, "ndim", None) != 2


def validate_cached_batch(backbone: Backbone, batch: Batch, past_length: int) -> None:
    """Check the length of `batch`, and that the backbone supports its type of cache."""
    if isinstance(batch.cache, StaticCache):
        has_4d_mask = getattr(batch.attention_mask, "ndim", None) == 4
        if probe_cache_limit(backbone) <= 1 or (has_4d_mask and not probe_mask_limit(backbone)):
            raise ValueError(f"A {backbone.config.model_type} backbone needs a DynamicCache, not a StaticCache.")
    if not batch.has_prepared_mask:
        backbone.validate_length(past_length + batch.length, batch.attention_mask, batch.packing)
    elif batch.position_ids is not None:
        backbone.validate_length(int(batch.position_ids.max()) + 1, None)


def run_batch(
    backbone: Backbone, batch: Batch, past_length: int | None, intervention: Intervention | None = None
) -> HiddenStates:
    """Run the backbone on `batch`, less what is in the feature cache.

    `past_length` is the number of tokens in the key-value cache, or None if compiled code cannot read it.
    """
    if batch.packing is None:
        inputs = {
            "input_ids": batch.input_ids,
            "inputs_embeds": batch.inputs_embeds,
            "position_ids": batch.position_ids,
        }
        options: dict[str, Any] = inputs | batch.backbone_options
        if past_length is None or batch.has_prepared_mask:
            return backbone.compute_hidden_states(
                intervention, attention_mask=batch.attention_mask, cache=batch.cache, use_cache=True, **options
            )
        return run_rows(backbone, past_length, batch.cache, batch.attention_mask, intervention, **options)
    features = None if backbone.trains_lora else batch.features
    if features is not None and intervention is None:
        return HiddenStates(features, None)
    assert batch.position_ids is not None
    position_ids = batch.position_ids.expand_as(batch.tokens)
    cached_states = None if features is None else decompress_states(features)
    return run_trees(backbone, batch.tokens, position_ids, batch.packing, intervention, cached_states)


def run_rows(
    backbone: Backbone,
    past_length: int,
    cache: Cache | None,
    attention_mask: Tensor | None,
    intervention: Intervention | None = None,
    **inputs: Any,
) -> HiddenStates:
    """Run on rows of one sequence each, after `past` cached tokens."""
    if backbone.uses_embedding_lookup and inputs.get("input_ids") is not None:
        if any(inputs.get(name) for name in ("output_hidden_states", "output_attentions")):
            raise ValueError("This adapter runs none of the backbone's layers. Call model.backbone for their states.")
        if cache is not None:
            append_token_history(cache, inputs["input_ids"])  # so that the cache knows its length
        return _look_up_embeddings(backbone, inputs["input_ids"])
    is_plain = cache is None and attention_mask is None and inputs.get("position_ids") is None
    if is_plain or probe_cache_limit(backbone) > 1:
        return _run_directly(backbone, past_length, cache, attention_mask, intervention=intervention, **inputs)
    if probe_cache_limit(backbone):
        return _run_token_by_token(backbone, past_length, cache, attention_mask, intervention, **inputs)
    new_ids, _ = inputs.pop("input_ids"), inputs.pop("position_ids", None)
    argument_names = [name for name, value in inputs.items() if value is not None]
    if new_ids is None or (argument_names and (past_length or attention_mask is not None)):
        raise ValueError(
            f"A {backbone.config.model_type} backbone cannot take {argument_names[0]} with padding or a cache."
        )
    token_ids = new_ids if cache is None else append_token_history(cache, new_ids)
    if attention_mask is None:
        states = backbone.compute_hidden_states(intervention, input_ids=token_ids, **inputs)
        return states.map(lambda part: part[:, past_length:]) if past_length else states
    order = (attention_mask == 0).int().argsort(dim=1, stable=True)  # the padding last
    states = backbone.compute_hidden_states(
        intervention, input_ids=token_ids.gather(1, order)[:, : int(attention_mask.sum(1).max())]
    )
    indices = order.argsort(dim=1)[:, past_length:].clamp(max=states.features.shape[1] - 1)
    return states.map(lambda part: gather_positions(part, indices.to(part.device)))


def _look_up_embeddings(backbone: Backbone, input_ids: Tensor) -> HiddenStates:
    """The embedding of each distinct token. No layer runs and no position counts, so the window does not apply."""
    tokens, index = input_ids.unique(return_inverse=True)
    return HiddenStates(
        backbone.compute_hidden_states(input_ids=tokens[:, None]).features.transpose(0, 1), None, index=index
    )


def _run_directly(
    backbone: Backbone, past_length: int, cache: Cache | None, attention_mask: Tensor | None, **inputs: Any
) -> HiddenStates:
    if inputs.get("position_ids") is None and attention_mask is not None:  # so that padding moves no token
        inputs["position_ids"] = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, past_length:]
    elif inputs.get("position_ids") is None and past_length:  # not every model counts on from its cache
        tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        inputs["position_ids"] = torch.arange(past_length, past_length + tokens.shape[1], device=tokens.device)[None]
    if attention_mask is not None and past_length and backbone.is_recurrent:
        attention_mask = attention_mask[:, past_length:]
    return backbone.compute_hidden_states(
        attention_mask=attention_mask, cache=cache, use_cache=cache is not None, **inputs
    )


def _run_token_by_token(
    backbone: Backbone,
    past_length: int,
    cache: Cache | None,
    attention_mask: Tensor | None,
    intervention: Intervention | None,
    **inputs: Any,
) -> HiddenStates:
    sequence_inputs = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    length = next(iter(sequence_inputs.values())).shape[1]
    if not past_length or length == 1:
        return _run_directly(backbone, past_length, cache, attention_mask, intervention=intervention, **inputs)
    parts = []
    for index in range(length):
        token_inputs = {name: value[:, index : index + 1] for name, value in sequence_inputs.items()}
        parts.append(
            _run_directly(
                backbone,
                past_length + index,
                cache,
                None if attention_mask is None else attention_mask[:, : past_length + index + 1],
                intervention=intervention,
                **token_inputs,
            )
        )
    return HiddenStates.join(parts, partial(torch.cat, dim=1))


def run_trees(
    backbone: Backbone,
    input_ids: Tensor,
    position_ids: Tensor,
    shapes: TreeShapes,
    intervention: Intervention | None = None,
    cached_states: Tensor | None = None,
) -> HiddenStates:
    """Run on packed rows: in one call where a mask can describe them, and else on each sequence separately."""
    if backbone.uses_embedding_lookup:
        return _look_up_embeddings(backbone, input_ids)
    if shapes.words and shapes.max_branch_count == 1 and not backbone.training:
        return _run_sharing_contexts(backbone, input_ids, shapes)
    if shapes.max_branch_count == 1:
        cached_states = None if cached_states is None else cached_states[:, : shapes.longest_sequence]
        states = backbone.compute_hidden_states(
            intervention, cached_states, input_ids=input_ids[:, : shapes.longest_sequence]
        )
        return states.map(lambda part: F.pad(part, (0, 0, 0, input_ids.shape[1] - shapes.longest_sequence)))
    if input_ids.shape[1] <= probe_mask_limit(backbone):
        return _run_with_tree_mask(backbone, input_ids, position_ids, shapes, intervention, cached_states)
    return _run_each_sequence(backbone, input_ids, position_ids, shapes, intervention, cached_states)


def _run_sharing_contexts(backbone: Backbone, input_ids: Tensor, shapes: TreeShapes) -> HiddenStates:
    """The link block has a row for each question. The backbone is causal, so it can still read each context once."""
    groups: dict[tuple[int, ...], dict[int, Branch]] = defaultdict(dict)
    for row, (token_ids, words) in enumerate(zip(input_ids.tolist(), shapes.words or (), strict=True)):
        length = int(shapes.ends[row, 0])
        context = tuple(token_ids[: words["first_token"][words["asks"]][0]])
        groups[context][row] = Branch(
            tuple(token_ids[:length]), tuple((index, IGNORE_INDEX) for index in range(length))
        )
    trees = [build_tree((), list(group.values())) for group in groups.values()]
    batch = batch_trees(trees, input_ids.device)
    index = np.zeros(input_ids.shape, dtype=np.int64)  # of each token among the flattened trees
    for tree_index, (tree, group) in enumerate(zip(trees, groups.values(), strict=True)):
        ends = np.cumsum([len(branch.tokens) for branch in group.values()])
        for row, indices in zip(group, np.split(tree.output_positions, ends[:-1]), strict=True):
            index[row, : len(indices)] = indices + tree_index * batch["input_ids"].shape[1]
    states = run_trees(backbone, batch["input_ids"], batch["position_ids"], batch["packing"])
    return states.map(lambda part: part.flatten(0, 1)[torch.from_numpy(index).to(part.device)])


def _run_with_tree_mask(
    backbone: Backbone,
    input_ids: Tensor,
    position_ids: Tensor,
    shapes: TreeShapes,
    intervention: Intervention | None = None,
    cached_states: Tensor | None = None,
) -> HiddenStates:
    if backbone.embeddings_only:  # no layer will see the mask, which only keeps the backbone from building one
        dummy_mask = input_ids.new_zeros((), dtype=backbone.model.dtype).expand(
            len(input_ids), 1, *input_ids.shape[1:] * 2
        )
        return backbone.compute_hidden_states(input_ids=input_ids, position_ids=position_ids, attention_mask=dummy_mask)
    # Recomputing a layer for its gradient would add to the cache a second time.
    is_frozen = not (backbone.training or (intervention and torch.is_grad_enabled())) and cached_states is None
    splits_prefix = shapes.shared_prefix >= MIN_CACHED_PREFIX_LENGTH and is_frozen and probe_cache_limit(backbone) > 1
    prefix = min(shapes.shared_prefix, input_ids.shape[1] - 1) if splits_prefix else 0
    queries = torch.arange(prefix, input_ids.shape[1], device=input_ids.device)[None]
    attention_mask = to_additive_mask(build_ancestor_mask(queries, shapes.ends), backbone.model.dtype)
    suffix_inputs: dict[str, Any] = {
        "input_ids": input_ids[:, prefix:],
        "position_ids": position_ids[:, prefix:],
        "attention_mask": attention_mask,
    }
    if not prefix:
        return backbone.compute_hidden_states(intervention, cached_states, **suffix_inputs)
    shared_inputs: dict[str, Any] = {"intervention": intervention, "cache": backbone.create_cache(), "use_cache": True}
    parts = [
        backbone.compute_hidden_states(input_ids=input_ids[:, :prefix], **shared_inputs),
        backbone.compute_hidden_states(**suffix_inputs, **shared_inputs),
    ]
    return HiddenStates.join(parts, partial(torch.cat, dim=1))


def _run_each_sequence(
    backbone: Backbone,
    input_ids: Tensor,
    position_ids: Tensor,
    shapes: TreeShapes,
    intervention: Intervention | None,
    cached_states: Tensor | None,
) -> HiddenStates:
    row_count, length = input_ids.shape
    sizes = shapes.ends.amax(1).tolist()
    sequences = [
        np.array(path) + row * length
        for row, (positions, size) in enumerate(zip(position_ids.cpu().numpy(), sizes, strict=True))
        for path in iter_sequences(positions[:size])
    ]
    sequences_per_call = max(1, MAX_TOKENS_PER_CALL // shapes.longest_sequence)
    is_computed = np.zeros(row_count * length, dtype=bool)
    parts, indices = [], []
    for start in range(0, len(sequences), sequences_per_call):
        index = pad_right(sequences[start : start + sequences_per_call], -1, shapes.longest_sequence)
        tokens, first = np.unique(index.numpy(), return_index=True)
        is_new = (tokens >= 0) & ~is_computed[tokens]
        is_computed[tokens[is_new]] = True
        selected_states = None if cached_states is None else cached_states.flatten(0, 1)[index.clamp(min=0)]
        states = backbone.compute_hidden_states(
            intervention, selected_states, input_ids=input_ids.flatten()[index.clamp(min=0)]
        )
        parts.append(states.map(partial(_select_tokens, first[is_new])))
        indices.append(tokens[is_new])
    source_indices = np.zeros(row_count * length, dtype=np.int64)
    source_indices[np.concatenate(indices)] = np.arange(is_computed.sum())
    return HiddenStates.join(
        parts, lambda tensors: torch.cat(tensors)[source_indices].unflatten(0, (row_count, length))
    )


def _select_tokens(indices: np.ndarray, states: Tensor) -> Tensor:
    return states.flatten(0, 1)[indices]


def _try_probe(run: Probe, backbone: Backbone) -> float:
    """Run on some fixed tokens. A backbone that raises has failed the probe."""
    tokens = torch.randint(3, backbone.vocab_size, (24,), generator=torch.Generator().manual_seed(0))
    try:
        with _use_evaluation_mode(backbone):
            return run(backbone, tokens.tolist())
    except torch.OutOfMemoryError:
        raise
    except Exception:
        logger.debug("The probe %s raised.", run.__name__, exc_info=True)
        return 0


def _cache_probe_result(run: Probe, allows_shallow_view: bool = True) -> Callable[[Backbone], float]:
    """Run once for each backbone."""

    @torch.compiler.disable  # the first call of a compiled model would otherwise compile every run of the probe
    def run_probe(backbone: Backbone) -> float:
        # A shallow view can only show that there is no restriction, as skipping layers may itself cause a failure.
        view = backbone.create_shallow_view() if allows_shallow_view else None
        if view is None or (result := _try_probe(run, view)) <= 1:
            result = _try_probe(run, backbone)
        if not result:
            logger.info("This %s backbone fails %s.", backbone.config.model_type, run.__name__)
        return result

    @wraps(run)
    def get_result(backbone: Backbone) -> float:
        if run.__name__ not in backbone.probe_results:
            backbone.probe_results[run.__name__] = run_probe(backbone)
        return backbone.probe_results[run.__name__]

    return get_result


@contextmanager
def _use_evaluation_mode(backbone: Backbone) -> Iterator[None]:
    with backbone.use_eval_mode(), torch.no_grad(), torch.autocast(backbone.device.type, enabled=False):
        yield


@_cache_probe_result
def probe_cache_limit(backbone: Backbone, tokens: list[int]) -> float:
    """How many tokens one call may add to a cache; 0 if the backbone mishandles a cache, padding or positions.

    Some recurrent layers reset their state when they are given several tokens.
    """
    expected = backbone.compute_hidden_states(input_ids=torch.tensor([tokens[3:10]], device=backbone.device))
    token_ids = torch.tensor([tokens[:10], tokens[10:20]], device=backbone.device)
    attention_mask, cache = torch.ones_like(token_ids), backbone.create_cache()
    attention_mask[0, :3] = 0
    parts = [
        _run_directly(backbone, start, cache, attention_mask[:, :stop], input_ids=token_ids[:, start:stop])
        for start, stop in ((0, 7), (7, 8), (8, 10))
    ]
    cached = HiddenStates.join(parts, lambda tensors: torch.cat(tensors, dim=1)[:1, 3:])
    first_tokens = (states.map(lambda part: part[:, :5]) for states in (cached, expected))
    if cache.get_seq_length() != 10 or not backbone.outputs_match(*first_tokens):
        return 0
    return float("inf") if backbone.outputs_match(cached, expected) else 1


@_cache_probe_result
def probe_mask_limit(backbone: Backbone, tokens: list[int]) -> float:
    """The longest packed row that a mask describes correctly. Recurrent layers and ALiBi ignore or reject one."""
    prefix, first, second = tokens[:4], (1, *tokens[4:18]), (2, *tokens[18:22])
    batch = batch_trees([build_tree(prefix, [Branch(first, ((0, 0),)), Branch(second, ((0, 0),))])], backbone.device)
    packed = _run_with_tree_mask(backbone, batch["input_ids"], batch["position_ids"], batch["packing"])
    expected = backbone.compute_hidden_states(input_ids=torch.tensor([[*prefix, *second]], device=backbone.device))
    if not backbone.outputs_match(*(states.map(lambda part: part[:, -len(second) :]) for states in (packed, expected))):
        return 0
    # A tree mask overrides the backbone's sliding window, which a short probe cannot detect.
    return min(backbone.attention_spans, default=float("inf"))


@partial(_cache_probe_result, allows_shallow_view=False)
def probe_layer_skipping(backbone: Backbone, tokens: list[int]) -> float:
    """Whether the first intervention layer's output determines the rest. Some layers share other states too."""
    input_ids = torch.tensor([tokens[:4]], device=backbone.device)
    states = backbone.compute_hidden_states(LayerRecorder(stops_at_first_layer=True), input_ids=input_ids).features
    resumed = backbone.compute_hidden_states(LayerRecorder(), states, input_ids=input_ids)
    return backbone.outputs_match(resumed, backbone.compute_hidden_states(LayerRecorder(), input_ids=input_ids))
