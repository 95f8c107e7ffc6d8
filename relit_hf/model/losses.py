"""The loss: cross-entropy at every step that may give the answer, plus the halting and auxiliary losses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..readouts.adapter import ALL_POSITIONS, AdapterOutput
from ..text.trees import IGNORE_INDEX
from .base_model import ReLITModel

HALTING_WEIGHT = 0.1


@dataclass(frozen=True)
class LossOptions:
    """What trainers add to a batch."""

    num_items_in_batch: Tensor | int | None = None
    vocabulary: Tensor | None = None  # compute the logits of these tokens only; labels are then indices into it
    logit_offsets: Tensor | None = None  # added to those logits in the loss, where the vocabulary is a sample
    consistency: float = 0.0  # the weight of the divergence between the batch's halves, which hold the same rows


def compute_losses(
    model: ReLITModel, output: AdapterOutput, logits: Tensor, targets: Tensor, options: LossOptions
) -> dict[str, Tensor]:
    """`logits` are those of the last step."""
    targets, device = targets.to(logits.device), logits.device
    if options.consistency and not torch.equal(*targets.tensor_split(2)):
        raise ValueError(f"With consistency={options.consistency}, both halves of the batch must hold the same rows.")
    has_target = targets != IGNORE_INDEX
    target_count = has_target.sum() if options.num_items_in_batch is None else options.num_items_in_batch
    target_count = torch.as_tensor(target_count, device=device).clamp(min=1)
    if output.update is None:
        return {"loss": _sum_cross_entropy(logits, targets, 0.0) / target_count}

    # The whole head costs more than the block, so in earlier steps it runs only where there is a target. Selecting
    # those positions copies the logits and synchronizes a GPU, which is not worth it for one step or few tokens.
    steps = output.schedule.answer_steps
    target_positions = has_target if options.vocabulary is None and len(steps) > 1 else ALL_POSITIONS
    targets, has_target = targets[target_positions], has_target[target_positions]
    task_loss = halting_loss = torch.zeros((), device=device)
    # Later steps weigh more, or the block would learn no more than the first can do. The paper's rounds weigh the same.
    step_weights = [1] * len(steps) if model.config.round_steps else range(1, len(steps) + 1)
    for step, weight in zip(steps, step_weights, strict=True):
        is_last = step == output.schedule.num_steps
        if is_last:
            step_logits = logits[target_positions]
        else:
            step_logits = model.compute_logits(
                output.get_answer_state(step), output, options.vocabulary, target_positions
            )
        corrected_logits = (
            step_logits if options.logit_offsets is None else step_logits + options.logit_offsets.to(device)
        )
        cross_entropy = _sum_cross_entropy(corrected_logits, targets, model.config.label_smoothing)
        task_loss = task_loss + weight / sum(step_weights) * cross_entropy
        if options.consistency and is_last:
            task_loss = task_loss + options.consistency * _sum_symmetric_kl(corrected_logits, has_target)
        if (halting_logits := model.adapter.compute_halting_logits(output, step, target_positions)) is not None:
            is_correct = (step_logits.argmax(-1) == targets).float()
            halting_loss = halting_loss + F.binary_cross_entropy_with_logits(
                halting_logits, is_correct, has_target.float(), reduction="sum"
            )
    if output.loop.auxiliary_loss is not None:
        auxiliary_weight = has_target.sum().clamp(min=1)  # a batch may have auxiliary labels and no answer
        task_loss = task_loss + auxiliary_weight * output.loop.auxiliary_loss(output.update).to(device)
    task_loss, halting_loss = task_loss / target_count, halting_loss / (target_count * len(steps))
    loss = task_loss + HALTING_WEIGHT * halting_loss
    return {"loss": loss, "task_loss": task_loss.detach(), "halting_loss": halting_loss.detach()}


def _sum_symmetric_kl(logits: Tensor, has_target: Tensor) -> Tensor:
    """The KL divergence between the two halves of the batch, summed over both directions."""
    log_p, log_q = logits.float().log_softmax(-1).chunk(2)
    return (((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) * has_target.chunk(2)[0]).sum()


def _sum_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum", label_smoothing=smoothing)
