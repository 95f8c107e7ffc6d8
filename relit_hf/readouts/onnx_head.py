"""The part of the backbone's head that an export of an adapter with labels needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def select_head_rows(backbone: Any, token_ids: Sequence[int]) -> nn.Linear:
    """A linear layer that gives the head's outputs for `token_ids`. The head may be any affine module."""
    width, columns = backbone.head_width, list(token_ids)
    bias = backbone.head(torch.zeros(1, width))[0, columns]
    weight = torch.cat([backbone.head(basis)[:, columns] for basis in torch.eye(width).split(256)]) - bias
    head = nn.Linear(width, len(columns))
    head.load_state_dict({"weight": weight.T, "bias": bias})
    return head
