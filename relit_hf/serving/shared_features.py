"""Sharing the frozen layers' output between adapters that score the same tokens, such as several classifiers."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachetools import LRUCache
from wrapt import ObjectProxy

from ..backbone.batching import probe_layer_skipping
from ..data.collator import pad_features
from ..data.feature_cache import Features, compute_features
from ..modeling_relit import ReLITForCausalLM
from ..nn.tree_batch import batch_trees
from ..options import ThinkingOptions
from ..text.choices import Choices, ChoiceScores
from ..text.trees import TokenTree

MAX_CACHED_BYTES = 2**27  # about 19,000 tokens for classifiers on SmolLM2-135M


class SharedFeatureModel(ObjectProxy):
    """A model whose `score_choices` reuses the features of recent rows. Only one thread may call those of a cache."""

    def __init__(self, model: ReLITForCausalLM, cache: LRUCache, feature_key: Hashable) -> None:
        super().__init__(model)
        self._self_cache, self._self_feature_key = cache, feature_key

    def score_choices(self, trees: Sequence[TokenTree], choices: Choices, thinking: ThinkingOptions) -> ChoiceScores:
        batch = batch_trees(trees, self.device)
        batch |= pad_features(self._get_features(trees), batch)
        return self.score_batch(batch, choices, thinking)

    def _get_features(self, trees: Sequence[TokenTree]) -> list[Features]:
        cache = self._self_cache
        keys = [
            (
                self._self_feature_key,
                *(array.tobytes() for array in (tree.tokens, tree.positions, tree.output_positions)),
            )
            for tree in trees
        ]
        features = {key: cache[key] for key in keys if key in cache}
        if missing_trees := {key: tree for key, tree in zip(keys, trees, strict=True) if key not in features}:
            new_features = compute_features(self.model.backbone, list(missing_trees.values()), bfloat16=False)
            for key, (states, head_input) in zip(missing_trees, new_features, strict=True):
                # Views would keep the whole batch in memory.
                features[key] = states.clone(), None if head_input is None else head_input.clone()
                if _count_bytes(features[key]) <= cache.maxsize:
                    cache[key] = features[key]
        return [features[key] for key in keys]


def get_feature_key(model: Any) -> Hashable:
    """A value that is equal for models that compute the same features from the same tokens; None if there are none."""
    if not isinstance(model, ReLITForCausalLM) or not model.config.answer_labels:
        return None
    backbone = model.model.backbone
    has_joint_lora = backbone.lm is not backbone.model
    if has_joint_lora or backbone.embeddings_only:
        return None
    if backbone.intervention_layers:
        return (id(backbone.lm), backbone.intervention_layers[0]) if probe_layer_skipping(backbone) else None
    return id(backbone.lm), tuple(backbone.feature_layers), backbone.needs_head_input


def share_features(models: Mapping[str, Any]) -> dict[str, Any]:
    """Return `models`, with a `SharedFeatureModel` for each one that reads the same features as another."""
    keys = {name: get_feature_key(model) for name, model in models.items()}
    key_counts = Counter(key for key in keys.values() if key is not None)
    cache: LRUCache = LRUCache(MAX_CACHED_BYTES, getsizeof=_count_bytes)
    return {
        name: SharedFeatureModel(model, cache, keys[name]) if key_counts[keys[name]] > 1 else model
        for name, model in models.items()
    }


def _count_bytes(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features if tensor is not None)
