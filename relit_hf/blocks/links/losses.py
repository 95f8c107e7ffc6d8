"""The link block's auxiliary losses: on the words' labels, and on states that have not converged."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..module import LoopInputs
from .distance_labels import UNREACHED
from .loop import EncodedPrompts, StepState

if TYPE_CHECKING:
    from .block import LinkBlock

HINT_WEIGHT, CONVERGENCE_WEIGHT = 2.0, 0.3
# Distance labels apply in the first updates. The convergence loss starts only once the block passes messages.
DISTANCE_LABEL_UPDATES, CONVERGENCE_DELAY_UPDATES = 100, 300
DELTA_TOLERANCE, DELTA_SCALE = 0.01, 0.05  # a delta under the first is free; past the second its cost is logarithmic


def compute_auxiliary_loss(
    block: LinkBlock, inputs: LoopInputs, prompts: EncodedPrompts, state: StepState, update: int
) -> Tensor:
    config, loss = inputs.config, torch.zeros((), device=state.z.device)
    labeled_words = np.flatnonzero(prompts.words["hint"] >= 0)
    if labeled_words.size and (config.hint_labels or update < DISTANCE_LABEL_UPDATES):
        logits = block.compute_hint_logits(state.z.flatten(0, 1)[prompts.word_indices[labeled_words]])
        labels = torch.as_tensor(prompts.words["hint"][labeled_words], device=loss.device).long()
        label_count = len(config.hint_labels) if config.hint_labels else UNREACHED + 1
        loss = loss + HINT_WEIGHT * F.cross_entropy(logits[:, :label_count].float(), labels)
    # After few steps, or with a large delta, a message is still propagating, which must not be penalized.
    has_enough_steps = inputs.schedule.num_steps >= config.thinking_steps - 1
    if update > CONVERGENCE_DELAY_UPDATES and has_enough_steps and state.state_deltas.shape == prompts.graph.row.shape:
        excess = (state.state_deltas.flatten()[prompts.word_indices] - DELTA_TOLERANCE).relu()
        loss = loss + CONVERGENCE_WEIGHT * DELTA_SCALE * (excess / DELTA_SCALE).log1p().mean()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # Distributed training waits for every weight's gradient, and a batch may have no hint or no long answer.
        loss = loss + 0 * sum(weight.sum() for weight in (inputs.z0, *block.parameters()))
    return loss
