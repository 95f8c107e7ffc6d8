"""Collecting what `output_thoughts=True` returns."""

import torch
from torch import Tensor

from ..readouts.adapter import ALL_POSITIONS, AdapterOutput
from .base_model import ReLITModel
from .outputs import ThinkingTrace

TOP_TOKEN_COUNT = 5


@torch.no_grad()
def collect_thoughts(model: ReLITModel, output: AdapterOutput, vocabulary: Tensor | None) -> ThinkingTrace:
    """`output` must have recorded every step."""
    answer_ids = model.compute_logits(output.loop.answer, output, vocabulary).argmax(-1, keepdim=True)
    step_results, halting_logits = [], []
    for step in range(1, len(output.loop.states)):
        probabilities = model.compute_logits(output.get_answer_state(step), output, vocabulary).float().softmax(-1)
        top_k = probabilities.topk(min(TOP_TOKEN_COUNT, probabilities.shape[-1]))
        step_results.append((*top_k, probabilities.gather(2, answer_ids)[..., 0]))
        if (logits := model.adapter.compute_halting_logits(output, step, ALL_POSITIONS)) is not None:
            halting_logits.append(logits)
    top_probabilities, top_tokens, answer_probabilities = (
        torch.stack(part, dim=2) for part in zip(*step_results, strict=True)
    )
    y, z = (torch.stack(path, dim=2) for path in zip(*output.loop.states.values(), strict=True))
    y_change, z_change = (path.float().diff(dim=2).square().mean(-1).sqrt() for path in (y, z))
    return ThinkingTrace(
        steps=output.loop.steps,
        top_tokens=top_tokens if vocabulary is None else vocabulary[top_tokens],
        top_probabilities=top_probabilities,
        answer_probabilities=answer_probabilities,
        halt_probabilities=torch.stack(halting_logits, dim=2).sigmoid() if halting_logits else None,
        y_change=y_change,
        z_change=z_change,
        y=y,
        z=z,
    )
