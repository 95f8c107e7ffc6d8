"""An ensemble of blocks that acts as one block. Each member has its own slice of the channels."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.attention_layout import AttentionLayout
from ..nn.state_cache import StateCache
from .token_block import TokenBlock


class Ensemble(TokenBlock, nn.ModuleList):
    def prepare(self, x: Tensor) -> Tensor:
        pairs = zip(self, x.chunk(len(self), -1), strict=True)
        return torch.cat([block.prepare(member_x) for block, member_x in pairs], dim=-1)  # type: ignore[operator]

    def forward(
        self, prepared: Tensor, y: Tensor, z: Tensor, layout: AttentionLayout, cache: StateCache, is_last: bool = False
    ) -> tuple[Tensor, Tensor]:
        members = zip(self, *(state.chunk(len(self), -1) for state in (prepared, y, z)), strict=True)
        new_states = [
            block(*states, layout, cache.get_scope(f"member {index}"), is_last)
            for index, (block, *states) in enumerate(members)
        ]
        y, z = (torch.cat(states, dim=-1) for states in zip(*new_states, strict=True))
        return y, z


def select_member(ensemble_size: int, update: int) -> int:
    """The member that `update` trains. The order changes in each round, so all get some updates with extra steps."""
    round_index, offset = divmod(update - 1, ensemble_size)
    return random.Random(round_index).sample(range(ensemble_size), ensemble_size)[offset]


def expand_member_state(state: Tensor, member_index: int, ensemble_size: int) -> Tensor:
    """One member's state as the whole ensemble's, such that the ensemble's mean is this member's answer."""
    width = state.shape[-1]
    return F.pad(state * ensemble_size, (member_index * width, (ensemble_size - 1 - member_index) * width))


def get_readout_scale(ensemble_size: int) -> float:
    """Divide by N to average the N members.

    Divide by √N too: a member gets a gradient in one update out of N, and AdamW then moves its weights √N times as far
    for each gradient.
    """
    return ensemble_size**-1.5
