"""What training changes besides the weights, under a trainer that does not announce it or a hand-written loop."""

import torch
from torch import Tensor

from ..configuration_relit import ReLITConfig
from ..readouts.adapter import Adapter


class TrainingState:
    """Counts the updates, and calls `begin_training` on the config. A forward pass alone changes nothing."""

    def __init__(self, config: ReLITConfig, adapter: Adapter) -> None:
        self.config, self.adapter = config, adapter
        self._previous_weights = torch.zeros(0)

    def get_current_update(self) -> int:
        """The index, from 1, of the update that the next batch belongs to.

        Trainers do not tell a model, so it is inferred: a new update has begun if the gradients were cleared or the
        weights have changed since the last backward pass.
        """
        weight = self.adapter.get_output_weights()[-1]
        is_new = weight.grad is None or not torch.equal(weight[0], self._previous_weights.to(weight.device))
        return self.adapter.updates + is_new

    @torch.compiler.disable
    def record_on_backward(self, output: Tensor, update: int, thinking_steps: int) -> None:
        """Record `update` once a gradient flows back through `output`."""

        def record_update(_gradient: Tensor) -> None:
            self.adapter.updates = update
            self._previous_weights = self.adapter.get_output_weights()[-1][0].detach().clone()
            self.config.begin_training(thinking_steps)

        if output.requires_grad:
            output.register_hook(record_update)
