from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relit_hf import ReLITConfig
from relit_hf.blocks.attention.layers import AttentionBlock
from relit_hf.blocks.sampler import EpochSampler
from relit_hf.nn.attention_layout import AttentionLayout
from relit_hf.nn.state_cache import NO_CACHE
from relit_hf.nn.tree_batch import AFTER_CONTEXT, batch_trees, pad_right
from relit_hf.text.trees import Branch, batch_by_length, build_tree
from tests.tiny import assert_close

token_strategy = st.lists(st.integers(0, 2), min_size=1, max_size=10).map(tuple)
tree_strategy = st.tuples(
    st.lists(st.integers(0, 2), max_size=10), st.lists(token_strategy, min_size=1, max_size=5), st.booleans()
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(tree_strategy, min_size=1, max_size=3), st.booleans())
def test_attention_block_on_packed_trees_matches_unpacked_sequences(tree_specs, sentences):
    torch.manual_seed(0)
    config = ReLITConfig(readout="residual", heads=2, conv_size=4, sentences=sentences)
    block, embeddings = AttentionBlock(config, 8), torch.randn(3, 8)

    def run_two_steps(ids, layout):
        y = z = embeddings[ids]
        for is_last in (False, True):
            y, z = block(block.prepare(embeddings[ids]), y, z, layout, NO_CACHE, is_last=is_last)
        return y

    def get_sentence_ids(context):
        """Token 0 ends a sentence."""
        return np.cumsum([0, *(token == 0 for token in context)])[:-1] if sentences else None

    token_trees = [
        build_tree(
            prefix,
            [Branch(suffix, ((len(suffix) - 1, 0),)) for suffix in suffixes],
            len(prefix) * is_bidirectional,
            get_sentence_ids(prefix * is_bidirectional),
        )
        for prefix, suffixes, is_bidirectional in tree_specs
    ]
    batch = batch_trees(token_trees)
    ids, shapes = batch["input_ids"], batch["packing"]
    packed_states = run_two_steps(
        ids, AttentionLayout(ids.shape[1], 0, shapes, batch["logits_to_keep"].clamp(min=0), shapes.sentence_ids)
    )
    for row, (prefix, suffixes, is_bidirectional) in zip(packed_states, tree_specs, strict=True):
        for actual, suffix in zip(row, suffixes, strict=False):
            unpacked_ids, length = torch.tensor([[*prefix, *suffix]]), len(prefix) + len(suffix)
            layout = (
                AttentionLayout.from_mask(unpacked_ids >= 0, [len(prefix)], length)
                if is_bidirectional
                else AttentionLayout(length)
            )
            if sentences:
                layout = replace(
                    layout, sentence_ids=pad_right([get_sentence_ids(prefix * is_bidirectional)], AFTER_CONTEXT, length)
                )
            assert_close(actual, run_two_steps(unpacked_ids, layout)[0, -1])


def test_sampler_yields_each_row_once_in_batches_of_similar_length():
    lengths = np.random.default_rng(0).integers(10, 200, 2003)
    sampler = EpochSampler(lengths, 8, seed=0)
    first_epoch = [index for index, _ in sampler]
    sampler.set_epoch(1)
    assert sorted(first_epoch) == list(range(2003)) and [index for index, _ in sampler] != first_epoch
    assert np.ptp(lengths[first_epoch[:2000]].reshape(-1, 8), axis=1).mean() < 20


def test_sampler_varies_batches_between_epochs_on_small_dataset():
    sampler, batches = EpochSampler(range(128), 8, seed=0), set()
    for epoch in range(4):
        sampler.set_epoch(epoch)
        batches |= {frozenset(batch) for batch in np.reshape([index for index, _ in sampler], (-1, 8))}
    assert len(batches) == 4 * 16


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(1, 200), max_size=60))
def test_batches_hold_each_row_once_within_token_and_padding_limits(lengths):
    batches = list(batch_by_length(lengths, max_tokens=160))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        padded_count = len(batch) * max(lengths[index] for index in batch)
        assert padded_count <= 160 or len(batch) == 1
        assert padded_count - sum(lengths[index] for index in batch) <= 10


def test_long_row_is_batched_apart_from_short_rows():
    lengths = [8] * 3 + [200]
    assert list(batch_by_length(lengths)) == [[3], [0, 1, 2]]
    assert list(batch_by_length(lengths, limits_padding=False)) == [[3, 0, 1, 2]]
