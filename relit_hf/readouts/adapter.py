"""`Adapter`: the base class of the module that holds all trainable weights. Each readout has a subclass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..backbone.batching import Batch
from ..backbone.decoder import Backbone, BackboneDimensions
from ..blocks.module import Block, Dynamics, LoopResult
from ..blocks.schedule import StepSchedule
from ..nn.attention_layout import AttentionLayout

if TYPE_CHECKING:
    from ..config_fields import ConfigFields

ALL_POSITIONS = slice(None)
MAX_STANDARD_SCORE = 8.0


@dataclass(kw_only=True)
class AdapterOutput:
    """The result of one run of the backbone and the block."""

    schedule: StepSchedule
    loop: LoopResult
    backbone_output: Any = None  # None if the backbone stopped early
    layout: AttentionLayout | None = None  # from a block in which tokens exchange information
    update: int | None = None  # in training, the index of the update that this batch belongs to
    trained_steps: int = 0
    readings: list[Any] | None = None  # for each row, from the abstention postprocessor

    def get_answer_state(self, step: int) -> Tensor:
        """The state that `Adapter.compute_head_input` takes, after a recorded `step`."""
        return self.loop.states[step][0]


class Adapter(nn.Module):
    """A subclass creates its weights in `__init__`, which takes the same arguments."""

    block: Block
    z0: nn.Parameter

    def __init__(self, config: ConfigFields, dimensions: BackboneDimensions) -> None:
        super().__init__()
        self.config, self.dimensions, self.width = config, dimensions, config.width or dimensions.head_width
        if self.width % config.heads and not config.block_spec.is_positionwise:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({config.heads}).")
        self.updates = 0  # `TrainingState` counts them
        # Transformers enables activation checkpointing through these two names.
        self.gradient_checkpointing = False
        self._gradient_checkpointing_func: Callable[..., Any]

    def forward(self, backbone: Backbone, batch: Batch, schedule: StepSchedule, update: int | None) -> AdapterOutput:
        """Run the backbone and the block. `update` is the index of the training update, or None in inference."""
        raise NotImplementedError

    def compute_head_input(self, state: Tensor, output: Any, keep: Tensor | slice = ALL_POSITIONS) -> Tensor:
        """The input of the frozen head at the output positions `keep`, from an answer `state` of `output`."""
        raise NotImplementedError

    def get_head(self, backbone: Backbone) -> Any:
        """The object whose `logits` method takes the head input, in its `head_dtype`."""
        return backbone

    def fit_statistics(self, backbone: Backbone, samples: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Fit the standardization of hidden states to `samples`: a sequence's token ids, and any cached features."""
        raise NotImplementedError

    def get_output_weights(self) -> list[Tensor]:
        """The zero-initialized matrices through which the adapter acts."""
        raise NotImplementedError

    def get_input_projections(self) -> nn.Module:
        """The layers from the backbone's hidden states to `x`. Muon trains them and the block's linear layers."""
        raise NotImplementedError

    def get_extra_muon_modules(self) -> list[nn.Module]:
        """Further modules whose linear layers Muon trains."""
        return []

    def adjust_logits(
        self, logits: Tensor, state: Tensor, output: Any, vocabulary: Tensor | None, keep: Tensor | slice
    ) -> Tensor:
        """Change the head's `logits`, which are those of `vocabulary` at the output positions `keep`."""
        return logits

    def compute_halting_logits(self, output: AdapterOutput, step: int, keep: Tensor | slice) -> Tensor | None:
        """The logit of halting at a recorded `step`; None for an adapter that cannot halt."""
        scores = output.loop.convergence_scores.get(step)
        return None if scores is None else scores[keep].logit()

    def build_dynamics(self, output: Any, token_count: int, output_positions: list[int]) -> Dynamics:
        """The block's step function on the one row of `output`."""
        raise ValueError(f"readout={self.config.readout!r} has no single loop whose fixed point could be measured.")

    def trace_words(self, output: Any, text_format: Any, token_ids: list[int], steps: int) -> Any:
        """A `WordTrace` of the one prompt of `output`, or None if the block has no state for words."""
        return None

    @property
    def has_halting_head(self) -> bool:
        return False

    @property
    def is_untrained(self) -> bool:
        return not any(weight.any() for weight in self.get_output_weights())

    @property
    def device(self) -> torch.device:
        return self.z0.device

    @property
    def checkpoint(self) -> Callable[..., Any] | None:
        """The checkpointing function, if activation checkpointing applies to this call."""
        is_enabled = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        return self._gradient_checkpointing_func if is_enabled else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new initial weights from PyTorch's random generator."""
        initialized = type(self)(self.config, self.dimensions)
        for weight, initial_weight in zip(self.parameters(), initialized.parameters(), strict=True):
            weight.copy_(initial_weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Adapter:
        """The adapter stays in float32 when the model is cast, because small updates vanish in half precision."""

        def keep_float32(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype in (tensor.dtype, torch.float32) else tensor.to(converted.device)

        return super()._apply(keep_float32, recurse)

    def get_extra_state(self) -> Tensor:
        """The update count is saved with the weights, so that a resumed run equals an uninterrupted one."""
        return torch.tensor(float(self.updates))

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


def compute_channel_statistics(samples: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and inverse standard deviation over `samples` of shape (tokens, channels)."""
    count, total, square_total = 0, torch.zeros(()).double(), torch.zeros(()).double()
    for sample in samples:
        values = sample.cpu().double()
        count, total, square_total = count + len(values), total + values.sum(0), square_total + values.square().sum(0)
    mean = total / count
    deviation = (square_total / count - mean.square()).clamp(min=0).sqrt()
    return mean.float(), (1 / deviation.clamp(min=1e-3)).float()


def standardize_features(features: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    """A few channels of a decoder are far larger than the rest, so the block reads clamped standard scores."""
    scores = features.to(mean.dtype, copy=True).sub_(mean).mul_(inverse_deviation)
    scores = scores.clamp_(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    device_type = scores.device.type
    return scores.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else scores
