"""`ClassificationAdapter`: mean pooling, the block on the pooled vector, and a linear head on both."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbone.batching import Batch, run_batch
from ...backbone.decoder import Backbone, BackboneDimensions
from ...blocks.module import LoopInputs
from ...blocks.schedule import StepSchedule
from ...nn.attention_layout import AttentionLayout
from ...nn.functional import ByteDropout, create_orthogonal_linear, rms_norm
from ...nn.tree_batch import TreeShapes, build_ancestor_mask
from ..adapter import ALL_POSITIONS, MAX_STANDARD_SCORE, Adapter, AdapterOutput, compute_channel_statistics
from .discriminant import fit_discriminant
from .trigrams import BUCKET_COUNT, TrigramCounter

if TYPE_CHECKING:
    from ...config_fields import ConfigFields

FEATURE_NORM = 32.0  # at the head, where it sets how far an update moves the logits
TRIGRAM_SHARE = 0.3  # of the squared length of the features
MAX_SVD_OPERATIONS = 2e11  # rows * width * min(rows, width)


@dataclass(kw_only=True)
class ClassificationOutput(AdapterOutput):
    features: Tensor  # (batch, outputs, width): pooled and normalized


def build_tree_mask(shapes: TreeShapes, output_positions: Tensor | None) -> Tensor:
    """(batch, outputs, length): each output of a packed row pools its own position and its ancestors."""
    if output_positions is None:
        raise ValueError("A classifier takes one text in each row, so position_ids cannot restart.")
    return build_ancestor_mask(output_positions, shapes.ends)


class ClassHead(nn.Module):
    """The linear layer that replaces the backbone's head. It stays in float32."""

    head_dtype = torch.float32

    def __init__(self, input_width: int, label_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(label_count, input_width))
        self.bias = nn.Parameter(torch.zeros(label_count))

    def forward(self, head_input: Tensor) -> Tensor:
        with torch.autocast(head_input.device.type, enabled=False):
            return F.linear(head_input, self.weight, self.bias)

    def compute_logits(self, head_input: Tensor, class_indices: Tensor | None) -> Tensor:
        if class_indices is None:
            raise ValueError("A classifier has no token logits. Load it with AutoModelForSequenceClassification.")
        return self(head_input)[..., class_indices.to(head_input.device)]

    def resize(self, label_count: int) -> None:
        """Keep the first `label_count` labels, or append labels whose logits start at zero."""
        added_count = label_count - len(self.bias)
        self.weight.data = F.pad(self.weight.data, (0, 0, 0, added_count))
        self.bias.data = F.pad(self.bias.data, (0, added_count))


class ClassificationAdapter(Adapter):
    mean: Tensor
    scale: Tensor

    def __init__(self, config: ConfigFields, dimensions: BackboneDimensions, token_count: int = 0) -> None:
        super().__init__(config, dimensions)
        self.feature_width = dimensions.feature_width + BUCKET_COUNT
        self.register_buffer("mean", torch.zeros(dimensions.feature_width))
        self.register_buffer("scale", torch.ones(dimensions.feature_width))
        self.trigrams = TrigramCounter(token_count)
        self.dropout = ByteDropout(config.dropout)
        self.project = create_orthogonal_linear(self.feature_width, self.width)
        self.z0 = nn.Parameter(0.1 * torch.randn(self.width))
        self.block = config.block_spec.build_block(config, self.width)
        self.head = ClassHead(self.feature_width + self.width, len(config.answer_labels or ()))

    def forward(
        self, backbone: Backbone, batch: Batch, schedule: StepSchedule, update: int | None
    ) -> ClassificationOutput:
        if batch.cache is not None or batch.input_ids is None:
            raise ValueError("A classifier reads all input_ids in one call, so it takes no cache and no inputs_embeds.")
        backbone.validate_length(batch.length, batch.attention_mask, batch.packing)
        hidden = run_batch(backbone, batch, 0)
        if batch.packing is not None:
            mask = build_tree_mask(batch.packing, batch.output_positions)
        else:
            mask = (torch.ones_like(batch.input_ids) if batch.attention_mask is None else batch.attention_mask)[:, None]
        output = self.run_block(self.pool_tokens(hidden.features, batch.input_ids, mask.bool()), schedule)
        output.backbone_output = hidden.output
        return output

    def pool_tokens(self, hidden_states: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Average the hidden states and the trigram counts over the tokens in `mask` (batch, outputs, length)."""
        mask = mask.to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            hidden_states = torch.where(mask.any(1)[..., None], hidden_states.to(self.mean), 0)  # padding may be NaN
            weights = mask / mask.sum(-1, keepdim=True).clamp(min=1)
            return torch.cat([weights @ hidden_states, weights @ self.trigrams(input_ids)], dim=-1)

    def run_block(self, pooled_features: Tensor, schedule: StepSchedule) -> ClassificationOutput:
        features = self.dropout(self._normalize_features(pooled_features))
        x = rms_norm(self.project(features))
        inputs = LoopInputs(self.config, x, self.z0, AttentionLayout(x.shape[1]), schedule, checkpoint=self.checkpoint)
        return ClassificationOutput(schedule=schedule, loop=self.block.run_loop(inputs), features=features)

    def _normalize_features(self, pooled_features: Tensor) -> Tensor:
        """Standardize the channels, and return unit vectors. A mean's length would shrink with the token count."""
        hidden_states, counts = pooled_features.split([len(self.mean), BUCKET_COUNT], dim=-1)
        scores = ((hidden_states - self.mean) * self.scale).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        parts = (scores, 1 - TRIGRAM_SHARE), (counts, TRIGRAM_SHARE)
        return torch.cat([F.normalize(part, dim=-1) * share**0.5 for part, share in parts], dim=-1)

    def compute_head_input(
        self, state: Tensor, output: ClassificationOutput, keep: Tensor | slice = ALL_POSITIONS
    ) -> Tensor:
        return torch.cat([FEATURE_NORM * output.features[keep], state[keep].float()], dim=-1)

    def get_head(self, backbone: Backbone) -> ClassHead:
        return self.head

    @torch.no_grad()
    def fit_statistics(self, backbone: Backbone, samples: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        self.mean[:], self.scale[:] = compute_channel_statistics(
            backbone.compute_hidden_states(input_ids=input_ids[None].to(backbone.device)).features[0]
            if features is None
            else features
            for input_ids, features in samples
        )

    @property
    def max_fit_rows(self) -> int:
        """The most rows that `fit_head` should get."""
        width = self.feature_width
        return int(max(MAX_SVD_OPERATIONS / width**2, (MAX_SVD_OPERATIONS / width) ** 0.5))

    @torch.no_grad()
    def fit_head(self, pooled_features: Tensor, targets: Sequence[int]) -> None:
        """Set the channel statistics and the head's weights on the features in closed form. `y` has no effect yet."""
        self.mean[:], self.scale[:] = compute_channel_statistics(pooled_features[:, : len(self.mean)].split(1024))
        features = self._normalize_features(pooled_features)
        weight, bias = fit_discriminant(features, torch.tensor(targets, device=self.device), len(self.head.bias))
        self.head.weight.copy_(F.pad(weight / FEATURE_NORM, (0, self.width)))
        self.head.bias.copy_(bias)

    def get_output_weights(self) -> list[Tensor]:
        return [self.head.weight]

    def get_input_projections(self) -> nn.Module:
        return self.project
