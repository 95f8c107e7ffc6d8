"""From the arguments of `forward` to a validated `Batch`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from ..backbone.batching import Batch
from ..configuration_relit import ReLITConfig
from ..nn.attention_layout import AttentionLayout
from ..nn.tree_batch import TreeShapes
from ..options import THINKING_OPTION_NAMES, validate_names
from ..text.text_format import TextFormat
from ..text.trees import IGNORE_INDEX

BACKBONE_ARGUMENTS = ("output_hidden_states", "output_attentions", "token_type_ids")
# Other libraries and `generate` pass these, and they have no effect here.
IGNORED_ARGUMENTS: tuple[str, ...] = (
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
    "output_router_logits",
)
IGNORED_ARGUMENTS += ("return_dict", "tokenizer", "assistant_tokenizer")


def build_batch(
    config: ReLITConfig,
    get_text_format: Callable[[], TextFormat],
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    packing: TreeShapes | None = None,
    features: Tensor | None = None,
    head_input: Tensor | None = None,
    **options: Any,
) -> Batch:
    """`packing`, `features` and `head_input` come from `ReLITCollator`."""
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    validate_names(options, (*BACKBONE_ARGUMENTS, *IGNORED_ARGUMENTS, *THINKING_OPTION_NAMES), "argument")
    backbone_options = {name: options[name] for name in BACKBONE_ARGUMENTS if name in options}
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is None or (input_ids is not None and inputs_embeds is not None) or not tokens.shape[1]:
        raise ValueError("Pass either input_ids or inputs_embeds, with at least one token.")
    is_padding = logits_to_keep < 0 if packing is not None and isinstance(logits_to_keep, Tensor) else None
    if packing is None and attention_mask is None and cache is None and position_ids is not None:
        packing = get_flattened_shapes(position_ids, len(tokens))
        if packing is not None and config.context_marker_ids:
            raise ValueError("This adapter reads one context in each row, so it cannot take rows joined end to end.")
    if packing is not None:
        if input_ids is None or position_ids is None or cache is not None or backbone_options:
            raise ValueError("Packed rows need input_ids and position_ids, and give no cache or hidden states.")
        if packing.packed_for not in (None, (config.packing_key, config.answer_token_ids)):
            raise ValueError(
                "These rows were packed for a model with another prompt, other labels or another backbone. Call "
                "pack_dataset(model, rows) with this model; with Trainer's model_init, call it inside that function."
            )
    return Batch(
        input_ids=input_ids,
        inputs_embeds=inputs_embeds,
        attention_mask=attention_mask,
        position_ids=position_ids,
        cache=cache,
        output_positions=get_output_positions(logits_to_keep, tokens),
        backbone_options=backbone_options,
        get_text_format=get_text_format if config.context_marker_ids else None,
        packing=packing,
        is_padding=is_padding,
        features=features,
        head_input=head_input,
    )


def get_output_positions(logits_to_keep: int | Tensor, tokens: Tensor) -> Tensor | None:
    """(batch, outputs), or None for every position."""
    batch_size, length = tokens.shape[:2]
    if isinstance(logits_to_keep, int):
        if not 0 < logits_to_keep < length:
            return None
        logits_to_keep = torch.arange(length - logits_to_keep, length, device=tokens.device)
    if logits_to_keep.dtype == torch.bool:
        raise ValueError("logits_to_keep must be a number or a tensor of positions, not a boolean mask.")
    return (logits_to_keep.to(tokens.device) % length).expand(batch_size, -1)


def get_flattened_shapes(position_ids: Tensor, batch_size: int) -> TreeShapes | None:
    """The shapes of rows that hold several concatenated sequences, as padding-free collators make them."""
    is_restart = position_ids.diff() != 1
    if not is_restart.any():
        return None
    if position_ids[:, 1:][is_restart].any() or position_ids[:, 0].any():
        raise ValueError("Without an attention_mask, position_ids must count up, and may only restart from 0.")
    rows = list(position_ids.expand(batch_size, -1).cpu().numpy())
    return TreeShapes.from_positions(rows, [0] * batch_size, position_ids.shape[1]).to(position_ids.device)


def shift_targets(labels: Tensor) -> Tensor:
    """Position i is scored against label i + 1."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def validate_label_positions(targets: Tensor, layout: AttentionLayout | None) -> None:
    if layout is None or layout.shapes is None or not layout.shapes.longest_context:
        return
    in_context = layout.get_output_indices(targets.device) < layout.shapes.context_lengths[:, None] - 1
    if ((targets != IGNORE_INDEX) & in_context).any():
        raise ValueError(
            "Some labels lie inside the context, which this adapter reads in both directions, so it would see "
            f"them. Set the labels to {IGNORE_INDEX} up to the end of the marker."
        )
