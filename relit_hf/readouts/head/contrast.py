"""The contrast: the tokens that a question adds to its context, less those that it leaves out.

Where two texts differ in a word or two, those words decide the answer. Attention needs many rows to learn them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...nn.attention_layout import OUTPUT_CHUNK_SIZE, AttentionLayout
from ...nn.state_cache import CacheAppender
from ...nn.tree_batch import build_ancestor_mask

GAIN = 3.0
CONTEXT, NEITHER, QUESTION = -1, 0, 1


def compute_contrast(
    x: Tensor,
    tokens: Tensor,
    template_ids: Sequence[int],
    layout: AttentionLayout,
    append_to_cache: CacheAppender | None,
) -> Tensor:
    """At each output: the mean of `x` over the tokens added so far, less its mean over the tokens left out.

    The result shrinks as more tokens differ, because it would then overfit. Template tokens are excluded.
    """
    shapes, past = layout.shapes, layout.past
    roles = torch.full_like(tokens, QUESTION)
    if shapes is not None:
        in_context = torch.arange(past, past + layout.length, device=x.device) < shapes.context_lengths[:, None]
        roles = roles.masked_fill(in_context, CONTEXT) * (shapes.ends[:, past:] > 0)
    # Only CUDA may copy from a temporary tensor without waiting.
    template = torch.tensor(template_ids).to(tokens.device, non_blocking=tokens.is_cuda)
    roles = roles.masked_fill((tokens[..., None] == template).any(-1), NEITHER)
    if append_to_cache is not None:  # float32 holds a token id exactly
        history = append_to_cache(torch.cat([x.float(), torch.stack([tokens, roles], dim=-1).float()], dim=-1))
        x, (tokens, roles) = history[..., :-2].to(x.dtype), history[..., -2:].long().unbind(-1)
    ends = torch.full_like(tokens, tokens.shape[1]) if shapes is None else shapes.ends
    context_mask, question_mask = roles == CONTEXT, roles == QUESTION
    sorted_indices, is_in_context = _look_up_in_context(tokens.contiguous(), context_mask)
    chunks = [
        _compute_weights(
            sorted_indices, is_in_context, context_mask, build_ancestor_mask(outputs, ends) & question_mask[:, None]
        ).to(x.dtype)
        @ x
        for outputs in layout.get_output_indices(x.device).split(OUTPUT_CHUNK_SIZE, 1)
    ]
    return torch.cat(chunks, dim=1)


def _look_up_in_context(tokens: Tensor, context_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's index among the sorted tokens of the context, and whether the context holds it."""
    sorted_tokens = tokens.masked_fill(~context_mask, -1).sort().values
    sorted_indices = torch.searchsorted(sorted_tokens, tokens).clamp(max=sorted_tokens.shape[1] - 1)
    return sorted_indices, sorted_tokens.gather(1, sorted_indices) == tokens


def _compute_weights(
    sorted_indices: Tensor, is_in_context: Tensor, context_mask: Tensor, question_mask: Tensor
) -> Tensor:
    """The weight of each token (batch, outputs, length), given the `question_mask` up to each output."""
    sorted_indices, is_in_context = sorted_indices[:, None].expand_as(question_mask), is_in_context[:, None]
    repeat_counts = torch.zeros_like(question_mask, dtype=torch.int32).scatter_add_(
        2, sorted_indices, (question_mask & is_in_context).int()
    )
    added, omitted = (
        question_mask & ~is_in_context,
        context_mask[:, None] & (repeat_counts.gather(2, sorted_indices) == 0),
    )
    counts = [mask.sum(-1, keepdim=True) for mask in (added, omitted)]
    means = added / counts[0].clamp(min=1) - omitted / counts[1].clamp(min=1)
    return means * (GAIN * 2 / (counts[0] + counts[1]).clamp(min=2))
