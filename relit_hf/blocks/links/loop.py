"""The link block's loop: pool tokens into words, encode them, and iterate until each row converges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...text.prompt_words import compute_mask_rates
from ..halting import find_stopping_rows
from ..module import LoopInputs
from .layers import StepConditioning
from .schedule import get_max_steps
from .single_source import find_receive_only_words
from .word_graph import WordGraph, build_graph
from .word_layout import map_words_to_tokens

if TYPE_CHECKING:
    from .block import LinkBlock

COMPACTION_RATIO = 0.9  # halted rows leave the batch once fewer chunks than this are active


@dataclass(frozen=True)
class EncodedPrompts:
    graph: WordGraph
    conditioning: StepConditioning
    words: np.ndarray  # the concatenated `WORD` records of all rows
    word_indices: Tensor  # each word's index in the flattened chunks
    token_word_indices: Tensor  # (batch, length): that index for each token's word, or -1
    sentence_counts: Tensor  # (batch,)

    def gather_token_states(self, z: Tensor, positions: Tensor | None) -> Tensor:
        """The state of the word at each of the token `positions` (batch, n), or at every token; 0 outside words."""
        index = self.token_word_indices if positions is None else self.token_word_indices.gather(1, positions)
        states = z.flatten(0, 1).index_select(0, index.clamp(min=0).flatten()).unflatten(0, index.shape)
        return states * (index >= 0)[..., None]


@dataclass(frozen=True)
class StepState:
    """The state of all rows after a step. A row that has halted keeps its final state."""

    step: int
    z: Tensor
    steps: Tensor  # (batch,): the step at which each row halted, or else this step
    convergence_scores: Tensor  # (batch,): 1 less the largest state delta of the row's words; 1 once it has halted
    converged: Tensor  # (batch,): False for a row that reached its step limit
    state_deltas: Tensor  # the change in this step of each word that is still in the batch


def encode_prompts(block: LinkBlock, inputs: LoopInputs, prompts: Sequence[np.ndarray]) -> EncodedPrompts:
    """Encode the `WORD` records `prompts`, from the input states of their tokens."""
    x, words = inputs.x, np.concatenate(prompts)
    graph, word_indices = build_graph(prompts, block.link_kinds, find_receive_only_words(prompts, inputs.config))
    is_masked = np.zeros(graph.row.numel(), dtype=bool)
    if inputs.config.common_words is not None:
        mask_rates = compute_mask_rates(words["key"], inputs.config)
        is_masked[word_indices] = mask_rates >= 1
        if block.training and torch.is_grad_enabled():
            # All mentions of a word in a row read one slot, and so share a random draw.
            draws = torch.rand(graph.slots)[graph.reads[..., 0].flatten()].numpy()
            is_masked[word_indices] = draws[word_indices] < mask_rates

    pair_words, pair_tokens, pair_weights = map_words_to_tokens(prompts, x.shape[1] * np.arange(len(prompts)))
    pair_words, token_word_indices = word_indices[pair_words], np.full(x.shape[:2], -1)
    token_word_indices.flat[pair_tokens] = pair_words

    def to_tensor(values: object) -> Tensor:
        return torch.as_tensor(values, device=x.device)

    weighted = x.flatten(0, 1).index_select(0, to_tensor(pair_tokens)) * to_tensor(pair_weights)[:, None]
    word_states = weighted.new_zeros(len(is_masked), x.shape[2]).index_add(0, to_tensor(pair_words), weighted)
    graph = graph.to(x.device)
    conditioning = block.encode_words(
        word_states.view(*graph.row.shape, -1), to_tensor(is_masked).view_as(graph.row), graph
    )
    sentence_counts = to_tensor([int(prompt["sentence"][-1]) for prompt in prompts])
    indices = to_tensor(word_indices), to_tensor(token_word_indices)
    return EncodedPrompts(graph, conditioning, words, *indices, sentence_counts)


def iterate_steps(block: LinkBlock, inputs: LoopInputs, prompts: EncodedPrompts) -> Iterator[StepState]:
    """Yield the initial state, the state after each recorded step, and the final state."""
    schedule, graph, conditioning = inputs.schedule, prompts.graph, prompts.conditioning
    z = final_z = inputs.get_initial_z(conditioning.scale)
    max_steps = get_max_steps(schedule, prompts.sentence_counts)
    active_mask = converged = torch.ones_like(max_steps, dtype=torch.bool)
    steps, chunk_indices = torch.zeros_like(max_steps), torch.arange(len(z), device=z.device)
    yield StepState(0, z, steps, steps.float(), converged, z[..., 0])

    for step in range(1, schedule.num_steps + 1):
        previous_z, z = z, inputs.run_step(block, step, conditioning, z, graph, step)
        is_recorded = step in schedule.recorded_steps
        is_below_limits = step < (schedule.min_step_limit or schedule.num_steps)
        if schedule.halt_threshold is None and not is_recorded and is_below_limits:
            continue
        deltas = torch.linalg.vector_norm(z - previous_z, dim=-1, dtype=torch.float32) * z.shape[-1] ** -0.5
        row_deltas = deltas.new_zeros(len(steps) + 1)  # the last row is the padding's
        scores = 1 - row_deltas.scatter_reduce(0, graph.row.flatten(), deltas.detach().flatten(), "amax")[:-1]
        stops, is_converged = find_stopping_rows(schedule, step, scores, max_steps)
        stops = stops & active_mask
        if not (is_recorded or stops.any()):
            continue
        converged = converged & (is_converged | ~stops)
        is_active_word = F.pad(active_mask, (0, 1))[graph.row, None]
        final_z = final_z.index_put((chunk_indices,), torch.where(is_active_word, z, final_z[chunk_indices]))
        steps, active_mask = steps.masked_fill(active_mask, step), active_mask & ~stops
        active_chunks = F.pad(active_mask, (0, 1))[graph.row].any(1).nonzero()[:, 0]
        if is_recorded or not len(active_chunks):
            yield StepState(step, final_z, steps, scores.clamp(min=0).masked_fill(~active_mask, 1), converged, deltas)
        if not len(active_chunks):
            return
        if len(active_chunks) < COMPACTION_RATIO * len(chunk_indices):
            chunk_indices, z, graph = chunk_indices[active_chunks], z[active_chunks], graph.select(active_chunks)
            conditioning = StepConditioning(*(tensor[active_chunks] for tensor in conditioning))
