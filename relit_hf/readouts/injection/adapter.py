"""`InjectionAdapter`: one shared block, with a projection from and to the residual stream at each injection layer."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...backbone.batching import Batch, run_batch, validate_cached_batch
from ...backbone.cache import claim_cache
from ...backbone.decoder import Backbone, BackboneDimensions
from ...backbone.intervention import LayerRecorder
from ...blocks.module import LoopResult
from ...blocks.schedule import StepSchedule
from ...nn.functional import ByteDropout, create_orthogonal_linear, gather_positions, rms_norm
from ..adapter import ALL_POSITIONS, Adapter, AdapterOutput, compute_channel_statistics
from .loop import InjectionLoop
from .weights import prepare_weights

if TYPE_CHECKING:
    from ...config_fields import ConfigFields

STATISTICS_TOKENS = 1024
LORA_SCALE = 2.0  # PEFT's alpha / rank


@dataclass(kw_only=True)
class InjectionOutput(AdapterOutput):
    """The answer state is the head's input, which the frozen layers have computed from the injections."""

    head_inputs: dict[int, Tensor]  # for each recorded step

    def get_answer_state(self, step: int) -> Tensor:
        return self.head_inputs[step]


class LowRankUpdate(nn.Module):
    """LoRA for one linear layer. PEFT would change the backbone in place, which other adapters and threads share."""

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(in_features, rank, bias=False), nn.Linear(rank, out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        down, up = self.down.weight.to(inputs), self.up.weight.to(inputs)
        low_rank_states = inputs.reshape(-1, inputs.shape[-1]) @ down.T
        return outputs.reshape(-1, outputs.shape[-1]).addmm(low_rank_states, up.T, alpha=LORA_SCALE).view_as(outputs)

    def expand_factors(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The two matrices of the update, scale included, for `torch.bmm` with `inputs` (batch, length, width)."""
        down, up = self.down.weight.T.to(inputs), (LORA_SCALE * self.up.weight).T.to(inputs).contiguous()
        return down.expand(len(inputs), -1, -1), up.expand(len(inputs), -1, -1)


class InjectionAdapter(Adapter):
    mean: Tensor
    scale: Tensor
    output_scale: Tensor

    def __init__(self, config: ConfigFields, dimensions: BackboneDimensions) -> None:
        super().__init__(config, dimensions)
        layer_count, stream_width = len(config.injection_layers or ()), dimensions.feature_width
        self.register_buffer("mean", torch.zeros(layer_count, stream_width))
        self.register_buffer("scale", torch.ones(layer_count, stream_width))
        self.register_buffer("output_scale", torch.ones(layer_count))
        self.dropout = ByteDropout(config.dropout)
        self.project = nn.ModuleList(create_orthogonal_linear(stream_width, self.width) for _ in range(layer_count))
        self.z0 = nn.Parameter(0.1 * torch.randn(self.width))
        self.layer_embeddings = nn.Parameter(torch.zeros(layer_count, self.width))
        self.block = config.block_spec.build_block(config, self.width)
        self.readout = nn.ModuleList(nn.Linear(self.width, stream_width, bias=False) for _ in range(layer_count))
        for weight in self.readout.parameters():
            nn.init.zeros_(weight)
        self.low_rank = nn.ModuleList(LowRankUpdate(*shape, config.lora_rank) for shape in dimensions.linear_shapes)

    def forward(self, backbone: Backbone, batch: Batch, schedule: StepSchedule, update: int | None) -> InjectionOutput:
        past_length, last_step = claim_cache(batch.cache, schedule.num_steps), schedule.num_steps
        if past_length is not None:
            validate_cached_batch(backbone, batch, past_length)
        is_traced = update is None and bool(schedule.recorded_steps)

        def run_backbone(num_steps: int, batch: Batch) -> tuple[Tensor, Tensor, object]:
            weights = prepare_weights(self, batch, past_length)
            loop = InjectionLoop(self, replace(schedule, num_steps=num_steps), is_traced, weights)
            if weights.allows_inference_mode:
                with torch.inference_mode():
                    result = run_batch(backbone, batch, past_length, loop)
                result = result.map(torch.clone)  # ordinary tensors, which the caller may change in place
            else:
                result = run_batch(backbone, batch, past_length, loop)
            assert result.head_input is not None
            positions = None if batch.output_positions is None else batch.output_positions.to(self.device)
            parts = (gather_positions(part.to(self.device), positions) for part in (result.head_input, result.features))
            return *parts, result.output  # type: ignore[return-value]

        # Step s of a trace is the whole model with at most s steps at each injection layer.
        earlier_runs = {
            step: run_backbone(step, replace(batch, cache=copy.deepcopy(batch.cache)))[:2]
            for step in (range(1, last_step) if is_traced else ())
        }
        head_input, features, backbone_output = run_backbone(last_step, batch)
        loop, head_inputs = LoopResult(head_input, features[..., 0].long()), {}
        for step, (step_head_input, step_features) in {**earlier_runs, last_step: (head_input, features)}.items():
            if is_traced:
                has_halted = (loop.steps <= step)[..., None]
                head_inputs[step] = torch.where(has_halted, head_input, step_head_input)
                y0, z0, y, z = torch.where(has_halted, features, step_features)[..., 1:].chunk(4, dim=-1)
                loop.states |= {0: loop.states.get(0, (y0, z0)), step: (y, z)}
                if schedule.halt_threshold is not None:
                    loop.convergence_scores[step] = has_halted[..., 0].float()
        if update is not None:
            schedule = replace(schedule, answer_steps=(last_step,))
        return InjectionOutput(schedule=schedule, loop=loop, backbone_output=backbone_output, head_inputs=head_inputs)

    def compute_head_input(self, state: Tensor, output: AdapterOutput, keep: Tensor | slice = ALL_POSITIONS) -> Tensor:
        return state[keep]

    @torch.no_grad()
    def fit_statistics(self, backbone: Backbone, samples: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        sequences, token_count = [], 0
        for input_ids, _ in samples:
            input_ids = input_ids[None, :STATISTICS_TOKENS].to(backbone.device)
            # Position 0 is excluded, as its hidden state is unlike any other's.
            sequences.append(backbone.compute_hidden_states(LayerRecorder(), input_ids=input_ids).features[0, 1:])
            if (token_count := token_count + input_ids.shape[1]) >= STATISTICS_TOKENS:
                break
        for index, states in enumerate(torch.cat(sequences).chunk(len(self.project), dim=-1)):
            self.mean[index], self.scale[index] = compute_channel_statistics([rms_norm(states)])
            self.output_scale[index] = states.std(0, correction=0).median().clamp(min=1e-3)

    def get_output_weights(self) -> list[Tensor]:
        return [*(update.get_parameter("up.weight") for update in self.low_rank), *self.readout.parameters()]

    def get_input_projections(self) -> nn.Module:
        return self.project

    def get_extra_muon_modules(self) -> list[nn.Module]:
        return [self.readout, self.low_rank]
