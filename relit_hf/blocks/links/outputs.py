"""From the words' states to `y` at the output positions: in the prefill of a prompt, and in cached decoding."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.functional import gather_positions
from ...nn.state_cache import NO_CACHE, StateCache
from ..base import WordPredictions
from ..module import LoopInputs, LoopResult
from .loop import EncodedPrompts, StepState, encode_prompts, iterate_steps
from .losses import compute_auxiliary_loss

if TYPE_CHECKING:
    from ...config_fields import ConfigFields
    from .block import LinkBlock


def run_prefill(block: LinkBlock, inputs: LoopInputs) -> LoopResult:
    """Run the loop on the prompts among the tokens, which any answer tokens follow."""
    layout, schedule, cache = inputs.layout, inputs.schedule, inputs.cache.get_scope(inputs.schedule.num_steps)
    assert layout.shapes is not None and layout.words is not None
    prompts, prompt_lengths = encode_prompts(block, inputs, layout.words), layout.shapes.context_lengths[:, None]
    compute_outputs = partial(_compute_output_states, block, inputs, prompts, prompt_lengths)
    states, scores = {}, {}
    for state in iterate_steps(block, inputs, prompts):
        if state.step in schedule.recorded_steps:
            y = compute_outputs(state.z, NO_CACHE)[0]
            states[state.step] = y, prompts.gather_token_states(state.z, layout.output_positions)
            scores[state.step] = state.convergence_scores[:, None].expand(y.shape[:2])
    answer, token_states = compute_outputs(state.z, cache)
    states.setdefault(state.step, (answer, answer))
    is_prompt_end = torch.arange(layout.length, device=answer.device) == prompt_lengths - 1
    status = torch.stack([state.steps, state.converged], dim=-1)[:, None] * is_prompt_end[..., None]
    steps, converged = _cache_status(status.float(), answer, cache)
    auxiliary_loss = partial(compute_auxiliary_loss, block, inputs, prompts, state)
    word_predictions = partial(_predict_words, block, inputs.x, prompts, state, prompt_lengths - 1)
    return LoopResult(answer, steps, states, converged, scores, token_states, auxiliary_loss, word_predictions)


def run_decoding(block: LinkBlock, inputs: LoopInputs) -> LoopResult:
    """Compute `y` for answer tokens whose prompt is in the cache. No thinking step runs."""
    x, layout, cache = inputs.x, inputs.layout, inputs.cache.get_scope(inputs.schedule.num_steps)
    if _is_single_decision(inputs.config):
        answer = _cache_answer(torch.zeros_like(x), cache).expand_as(gather_positions(x, layout.output_positions))
        token_states = None
    else:
        answer, token_states = _run_decoder(block, inputs, x + block.decoder.in_answer, cache)
    steps, converged = _cache_status(x.new_zeros(*x.shape[:2], 2, dtype=torch.float32), answer, cache)
    if layout.past and inputs.config.prompt_end_ids and not steps.all():
        raise ValueError("The link block reads a prompt as a whole, so the cache must hold all of it. Use a new cache.")
    states = dict.fromkeys(inputs.schedule.recorded_steps[:2], (answer, torch.zeros_like(answer)))
    scores = dict.fromkeys(states, torch.ones_like(steps, dtype=torch.float32))
    return LoopResult(answer, steps, states, converged, scores, token_states)


def _is_single_decision(config: ConfigFields) -> bool:
    """Whether one token distinguishes all labels, perhaps after a common prefix, as in " 0" and " 1".

    Every answer token then gets the prompt's last `y`, and the decoder does not have to learn to retrieve it.
    """
    labels = config.answer_label_ids or []
    deciding_tokens = next((tokens for tokens in zip_longest(*labels) if len(set(tokens)) > 1), ())
    return not config.pointer and len(set(deciding_tokens)) == len(labels) > 0


def _compute_output_states(
    block: LinkBlock, inputs: LoopInputs, prompts: EncodedPrompts, prompt_lengths: Tensor, z: Tensor, cache: StateCache
) -> tuple[Tensor, Tensor | None]:
    """`y` at the output positions and, if the decoder runs, its state of every token."""
    x, layout, positions = inputs.x, inputs.layout, inputs.layout.output_positions
    first_decoded_indices = prompt_lengths - 1 if inputs.config.decode_first_token else prompt_lengths
    is_answer = (layout.get_output_indices(x.device) >= first_decoded_indices)[..., None]
    if not (cache or inputs.config.pointer or is_answer.any()):
        y = block.compute_answer_state(gather_positions(x, positions), prompts.gather_token_states(z, positions))
        return y, None
    index = torch.arange(layout.length, device=x.device)
    prompt_y, token_states = block.compute_answer_state(x, prompts.gather_token_states(z, None)), None
    if _is_single_decision(inputs.config):
        answer_y = _cache_answer(prompt_y * (index == prompt_lengths - 1)[..., None], cache)
    else:
        decoder_inputs = torch.where((index >= prompt_lengths)[..., None], x + block.decoder.in_answer, prompt_y)
        answer_y, token_states = _run_decoder(block, inputs, decoder_inputs, cache)
    return torch.where(is_answer, answer_y, gather_positions(prompt_y, positions)), token_states


def _run_decoder(block: LinkBlock, inputs: LoopInputs, states: Tensor, cache: StateCache) -> tuple[Tensor, Tensor]:
    """The decoder's `y` at the output positions, and its state of every token."""
    layout = inputs.layout
    states, skipped_count = block.decoder.apply_convolution(states, layout, cache), 0
    if layout.output_positions is None and layout.words is not None and layout.shapes is not None:
        skipped_count = layout.shapes.shortest_context - 1  # prompt tokens in every row, with a quadratic cost
        positions = torch.arange(skipped_count, layout.length, device=states.device).expand(len(states), -1)
        layout = replace(layout, output_positions=positions)
    y = block.decoder(states, layout, cache, inputs.config.trained_length)
    return F.pad(y, (0, 0, skipped_count, 0)), states


@torch.no_grad()
def _predict_words(
    block: LinkBlock, x: Tensor, prompts: EncodedPrompts, state: StepState, last_positions: Tensor
) -> tuple[WordPredictions, Tensor]:
    logits = block.compute_hint_logits(state.z.flatten(0, 1)[prompts.word_indices]).float().cpu().numpy()
    deltas = None
    if not state.converged.all():
        next_z = block(prompts.conditioning, state.z, prompts.graph, state.step + 1)
        deltas = (next_z - state.z).float().norm(dim=-1).flatten()[prompts.word_indices].cpu().numpy()
    last_states = gather_positions(x, last_positions), prompts.gather_token_states(state.z, last_positions)
    return WordPredictions(logits, deltas), block.compute_answer_state(*last_states)


def _cache_answer(y: Tensor, cache: StateCache) -> Tensor:
    """(batch, 1, width), from a `y` that is zero except at each prompt's last token, in this call or in the cache."""
    append_to_cache = cache.get_appender("answer")
    return (append_to_cache(y) if append_to_cache else y).sum(1, keepdim=True)


def _cache_status(status: Tensor, answer: Tensor, cache: StateCache) -> tuple[Tensor, Tensor]:
    """Each output's steps and convergence. They are stored at the prompt's last token, where later calls find them."""
    if append_to_cache := cache.get_appender("status"):
        status = append_to_cache(status)
    steps, converged = status.amax(1, keepdim=True).long().expand(*answer.shape[:2], 2).unbind(-1)
    return steps, converged.bool()
