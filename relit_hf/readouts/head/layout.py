"""From a batch to the `AttentionLayout` of the block."""

from dataclasses import replace

import torch

from ...backbone.batching import Batch
from ...nn.attention_layout import AttentionLayout
from ...nn.tree_batch import AFTER_CONTEXT
from ...text.text_format import TextFormat


def build_attention_layout(batch: Batch, past_length: int, pools_sentences: bool) -> AttentionLayout:
    if (packing := batch.packing) is not None:
        layout = AttentionLayout(batch.length, 0, packing, sentence_ids=packing.sentence_ids, words=packing.words)
    elif batch.get_text_format is not None and not past_length:
        layout = _find_contexts(batch, batch.get_text_format())
    elif batch.attention_mask is not None:
        layout = AttentionLayout.from_mask(batch.attention_mask.bool(), [0] * len(batch.tokens), batch.length)
    else:
        layout = AttentionLayout(batch.length, past_length)
    if pools_sentences and layout.sentence_ids is None:  # there is no context among these tokens
        sentence_ids = torch.full(batch.tokens.shape[:2], AFTER_CONTEXT, device=batch.tokens.device)
        layout = replace(layout, sentence_ids=sentence_ids)
    return replace(layout, output_positions=batch.output_positions)


def _find_contexts(batch: Batch, text_format: TextFormat) -> AttentionLayout:
    """The layout of unpacked prompts that begin with a bidirectional context."""
    if (input_ids := batch.input_ids) is None:
        raise ValueError("This adapter finds the end of the context in input_ids, so it cannot take inputs_embeds.")
    mask = torch.ones_like(input_ids, dtype=torch.bool) if batch.attention_mask is None else batch.attention_mask.bool()
    context_lengths, prompts, sentence_ids = [], [], torch.full(input_ids.shape, AFTER_CONTEXT)
    for row, (padded_ids, is_token) in enumerate(zip(input_ids.cpu().numpy(), mask.cpu().numpy(), strict=True)):
        token_ids = padded_ids[is_token].tolist()
        positions = is_token.nonzero()[0][: text_format.get_context_length(token_ids)]
        context_lengths.append(int(positions[-1]) + 1)
        if (row_sentence_ids := text_format.get_sentence_ids(token_ids[: len(positions)])) is not None:
            sentence_ids.numpy()[row, positions] = row_sentence_ids
        if (words := text_format.find_prompt_words(token_ids[: len(positions)])) is not None:
            words["first_token"], words["last_token"] = positions[words["first_token"]], positions[words["last_token"]]
            prompts.append(words)
    layout = replace(AttentionLayout.from_mask(mask, context_lengths, batch.length), words=prompts or None)
    return replace(layout, sentence_ids=sentence_ids) if text_format.reads_sentences and not prompts else layout
