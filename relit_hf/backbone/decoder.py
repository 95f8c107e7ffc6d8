"""`Backbone`: the frozen decoder as one adapter sees it.

It knows no model family. One short run, the probe, measures what it needs and rejects an unsupported model.
"""

import copy
import inspect
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from . import hooks
from .cache import validate_cache_owner
from .hooks import EarlyExit, RunState, active_run
from .intervention import Intervention, find_linear_layers, replace_forwards
from .layers import (
    UnsupportedBackboneError,
    count_required_layers,
    find_decoder_layers,
    get_execution_device,
    get_max_positions,
    unwrap_peft,
)

MAX_LOOKUP_TOKENS = 250_000  # in a row of which only the embeddings are read; the loop then takes about 2 GB


@dataclass(frozen=True)
class BackboneDimensions:
    feature_width: int  # of all feature layers together
    head_width: int
    linear_shapes: tuple[tuple[int, int], ...] = ()  # the input and output widths of the hooked linear layers


@dataclass
class HiddenStates:
    """The result of one run of the backbone."""

    features: Tensor  # (batch, length, total width): the feature layers, each normalized
    head_input: Tensor | None  # (batch, length, width); None if the readout does not need it
    output: Any = None  # the backbone's own, unless it was stopped early
    index: Tensor | None = None  # (batch, length): if set, it indexes `features` (1, distinct tokens, width)

    @staticmethod
    def join(parts: list["HiddenStates"], combine: Callable[..., Tensor]) -> "HiddenStates":
        """Apply `combine` to the list of all features, and to the list of all head inputs."""
        head_inputs = [part.head_input for part in parts if part.head_input is not None]
        return HiddenStates(combine([part.features for part in parts]), combine(head_inputs) if head_inputs else None)

    def map(self, transform: Callable[[Tensor], Tensor]) -> "HiddenStates":
        return HiddenStates.join([self], lambda tensors: transform(tensors[0]))


def _normalize_states(states: Tensor) -> Tensor:
    flat_states = states.flatten(2).float()  # some models have several residual streams for each token
    return F.rms_norm(flat_states, flat_states.shape[-1:], eps=1e-12)


class Backbone(nn.Module):
    """A causal language model, or a PEFT model around one, as one adapter sees it."""

    dimensions: BackboneDimensions

    def __init__(
        self,
        lm: nn.Module,
        feature_layers: list[int],
        needs_head_input: bool,
        allows_lookup: bool = False,
        intervention_layers: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.intervention_layers = list(intervention_layers)
        self.lm, self.feature_layers, self.needs_head_input = lm, feature_layers, needs_head_input
        # Each token is then embedded without its position.
        self.uses_embedding_lookup = allows_lookup and self.embeddings_only
        model = unwrap_peft(lm)
        self.config = model.config
        if not isinstance(model.get_output_embeddings(), nn.Module):
            raise UnsupportedBackboneError(self.config, "it has no output head; load it with AutoModelForCausalLM")
        if self.config.is_encoder_decoder:
            raise UnsupportedBackboneError(self.config, "it is an encoder-decoder")
        self._argument_names = set(inspect.signature(model.forward).parameters)
        self.probe_results: dict[str, float] = {}  # of the probes in `batching`
        layers = find_decoder_layers(model)
        self.has_all_layers = layers[-1].forward is not hooks.run_unloaded_layer
        self._layers_path = next(name for name, module in model.named_modules() if module is layers)
        self._streams_first: bool | None = None  # whether hidden states are (streams, batch, length, width)
        # Traversing all modules takes a millisecond, which is too long for every training step.
        self._weights_by_module = {
            name: module._parameters for name, module in lm.named_modules() if module._parameters
        }
        self._owner_id = uuid.uuid4().hex
        required_count = len(layers) if needs_head_input else count_required_layers(self.config, feature_layers[-1])
        self._handles = hooks.register_hooks(
            self._owner_id, layers, self.head, feature_layers, intervention_layers, required_count
        )
        weakref.finalize(self, hooks.unregister_hooks, self._handles)
        self.eval()
        self._run_probe()

    @property
    def model(self) -> PreTrainedModel:
        return unwrap_peft(self.lm)

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def _list_trainable_modules(self) -> list[str]:
        return [
            name
            for name, weights in self._weights_by_module.items()
            if any(weight is not None and weight.requires_grad for weight in weights.values())
        ]

    @property
    def trains_lora(self) -> bool:
        return self.lm is not self.model and bool(self._list_trainable_modules())

    def validate_frozen(self) -> None:
        """Only the adapter and a joint LoRA are saved, so any other weight that trained would be lost."""
        if name := next((name for name in self._list_trainable_modules() if "lora_" not in name), None):
            raise ValueError(
                f"The backbone's {name} has requires_grad=True, but ReLIT neither trains nor saves the "
                "backbone. Freeze it, or train a joint LoRA: get_relit_model(get_peft_model(backbone, ...))."
            )

    @property
    def embeddings_only(self) -> bool:
        return self.feature_layers == [0] and not self.needs_head_input

    @property
    def window(self) -> int | None:
        """The maximum number of tokens in a row."""
        return MAX_LOOKUP_TOKENS if self.uses_embedding_lookup else self.max_positions

    @cached_property
    def max_positions(self) -> int | None:
        """The maximum sequence length of the backbone itself."""
        return get_max_positions(self.config)

    @property
    def attention_spans(self) -> list[int]:
        """Every limit that the config sets on how far attention reaches."""
        settings = self.config.get_text_config(decoder=True).to_dict().items()
        sizes = [size for name, size in settings if name.endswith(("window", "window_size", "attention_chunk_size"))]
        return [size for size in (*sizes, self.max_positions) if type(size) is int and size > 0]

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether it has no attention at all, and so takes a padding mask for the new tokens only."""
        return all(self.create_cache().is_linear or [False])

    @property
    def embedding_count(self) -> int:
        return getattr(self.model.get_input_embeddings(), "num_embeddings", None) or self.vocab_size

    @property
    def device(self) -> torch.device:
        """The device of its inputs."""
        return get_execution_device(self.model.get_input_embeddings())

    def has_positionless_features(self) -> bool:
        """Whether a token's features are the same at any position, so that a table can hold them."""
        if self.uses_embedding_lookup or not self.embeddings_only:
            return self.uses_embedding_lookup
        features = self.compute_hidden_states(input_ids=torch.tensor([[7, 3, 7]], device=self.device)).features[0]
        return torch.equal(features[0], features[2])

    def validate_length(self, length: int, attention_mask: Tensor | None, packing: object = None) -> None:
        """Check unpacked rows of `length` tokens, the cached ones included. Packing has checked its own."""
        if attention_mask is not None and getattr(attention_mask, "shape", (0,))[1:] != (length,):
            raise ValueError(
                f"attention_mask must be 2D and cover the {length} cached and new tokens; "
                f"got {tuple(getattr(attention_mask, 'shape', ()))}."
            )
        if packing is None and self.window is not None and length > self.window:
            if attention_mask is not None:
                length = int(attention_mask.sum(1).max())
            if length > self.window:
                raise ValueError(f"A row has {length} tokens, and the backbone's window holds {self.window}.")

    def train(self, mode: bool = True) -> "Backbone":
        """A frozen backbone never uses dropout, so its features are the same in training and evaluation."""
        mode = mode and self.trains_lora
        if mode != self.training or mode != self.lm.training:
            super().train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Backbone":
        """A backbone that is quantized or dispatched to several devices is unchanged when the wrapper is moved."""
        if getattr(self.model, "is_quantized", False) or hasattr(self.model, "_hf_hook"):
            return self
        return super()._apply(fn, recurse)

    @property
    def head_dtype(self) -> torch.dtype:
        weight = getattr(self.head, "weight", None)
        return weight.dtype if weight is not None and weight.dtype.itemsize > 1 else self.model.dtype

    def is_equivalent(self, other: "Backbone") -> bool:
        """Whether `other` reads and changes the same layers of the same model, so that an adapter can use either."""
        names = "feature_layers", "needs_head_input", "uses_embedding_lookup", "intervention_layers", "dimensions"
        return self.lm is other.lm and all(getattr(self, name) == getattr(other, name) for name in names)

    def remove_hooks(self) -> None:
        hooks.unregister_hooks(self._handles)

    def hook_linear_layers(self) -> None:
        """Let an intervention change the linear layers above the first intervention layer."""
        shapes = find_linear_layers(find_decoder_layers(self.model)[self.intervention_layers[0] :])
        self._handles += [
            hooks.register_linear_hook(self._owner_id, index, module) for index, module in enumerate(shapes)
        ]
        self.dimensions = replace(self.dimensions, linear_shapes=tuple(shapes.values()))

    def create_shallow_view(self) -> "Backbone | None":
        """A view that runs only the first two layers of each structure, so that a probe takes a fraction of the time.

        None if that saves nothing, or if rounding could hide an error of so few layers.
        """
        layer_types = getattr(self.config.get_text_config(decoder=True), "layer_types", None) or ()
        counts, forwards = Counter[tuple[str, ...]](), {}
        for index, layer in enumerate(self.model.get_submodule(self._layers_path).children()):
            structure = repr(layer), *layer_types[index : index + 1]
            counts[structure] += 1
            if counts[structure] > 2:
                forwards[index] = partial(hooks.run_cached_layer, self._output_length)
        if not forwards or not self._is_exact or self.lm is not self.model:
            return None
        view = copy.copy(self)
        view._modules = {"lm": replace_forwards(self.model, self._layers_path.split("."), forwards)}
        return view

    def _select_model(self, run: RunState, has_cache: bool) -> nn.Module:
        """The model, or a view of it that skips the cached layers and checkpoints the others."""
        if run.intervention is None or (run.cached_states is None and not torch.is_grad_enabled()):
            return self.model
        forwards: dict[int, Callable[..., Any]] = {}
        for index, layer in enumerate(self.model.get_submodule(self._layers_path).children()):
            if index < self.intervention_layers[0]:
                if run.cached_states is not None:
                    forwards[index] = partial(hooks.run_cached_layer, self._output_length)
            elif checkpoint := _select_checkpoint_function(layer, None if has_cache else run.intervention.checkpoint):
                forwards[index] = partial(hooks.run_checkpointed_layer, run, layer, checkpoint)
        return replace_forwards(self.model, self._layers_path.split("."), forwards) if forwards else self.model

    def _run_model(self, run: RunState, inputs: dict[str, Any]) -> HiddenStates:
        if "position_ids" not in self._argument_names:
            inputs.pop("position_ids", None)
        inputs = {name: value for name, value in inputs.items() if value is not None}
        previous_run, output = active_run.set(run), None
        try:
            output = self._select_model(run, "cache" in inputs)(**{"use_cache": False, **inputs}, return_dict=True)
        except EarlyExit:
            pass
        except IndexError:
            if "input_ids" in inputs and (max_token_id := int(inputs["input_ids"].max())) >= self.embedding_count:
                raise ValueError(
                    f"The frozen backbone has no embedding for the token id {max_token_id}. Leave added tokens out, or "
                    "resize the backbone, save it and wrap that."
                ) from None
            raise
        finally:
            active_run.reset(previous_run)
        if run.intervention is not None:
            return HiddenStates(run.intervention.get_features(), run.head_input, output)
        if self._streams_first is None:  # in the probe, whose sizes are unambiguous
            self._streams_first = 0 in run.layer_states and run.layer_states[0].shape[1:-1] == (2, 3)
        shape = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[:2]
        layer_states = [run.layer_states[layer] for layer in self.feature_layers if layer in run.layer_states]
        layer_states = [states.movedim(0, 2) for states in layer_states] if self._streams_first else layer_states
        if len(layer_states) < len(self.feature_layers) or any(states.shape[:2] != shape for states in layer_states):
            raise UnsupportedBackboneError(self.config, "its layers do not give one state for each token")
        features = torch.cat([_normalize_states(states).to(layer_states[-1].device) for states in layer_states], dim=-1)
        return HiddenStates(features, run.head_input if self.needs_head_input else None, output)

    def compute_hidden_states(
        self, intervention: Intervention | None = None, cached_states: Tensor | None = None, **inputs: Any
    ) -> HiddenStates:
        """Run on ordinary inputs, up to the last layer that the adapter needs.

        `cached_states` are the output of the first intervention layer, so the layers up to it are skipped.
        """
        if hasattr(self.lm, "peft_config") and self.lm is self.model:
            raise ValueError("A LoRA was put into this adapter's backbone. Give the LoRA a copy of the backbone.")
        needs_all_layers = inputs.get("output_hidden_states") or inputs.get("output_attentions")
        # The exporter cannot trace an early exit, and removes unused layers itself.
        stops_early = not (needs_all_layers or torch.compiler.is_exporting())
        # A cache takes its length from a layer, so with one a layer runs even if it is not read.
        stops_at_embeddings = stops_early and self.embeddings_only and inputs.get("cache") is None
        run = RunState(
            self._owner_id, stops_early, stops_at_embeddings, intervention, cached_states, bool(self._streams_first)
        )
        return self._run_model(run, inputs)

    def run_without_adapter(self, inputs: dict[str, Any], return_dict: bool) -> Any:
        """The backbone's own output."""
        validate_cache_owner(inputs.get("cache"), None)
        unsupported_names = {"position_ids", "logits_to_keep"} - self._argument_names
        inputs = {name: value for name, value in inputs.items() if value is not None and name not in unsupported_names}
        return self.model(**inputs, return_dict=return_dict)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        was_training = self.training
        try:
            self.eval()
            yield
        finally:
            self.train(was_training)

    def create_cache(self) -> DynamicCache:
        return DynamicCache(config=self.config)

    def compute_logits(self, head_input: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        """The frozen head, with the backbone's own scaling and capping, on the tokens of `vocabulary` or on all."""
        head = self.head
        if vocabulary is None:
            logits = head(head_input)[..., : self.vocab_size]
        elif type(head) is nn.Linear and not hasattr(head, "_hf_hook"):
            logits = F.linear(head_input, head.weight[vocabulary], None if head.bias is None else head.bias[vocabulary])
        else:
            logits = head(head_input)[..., vocabulary]
        return self.scale_and_cap(logits)

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits = logits * self._scale
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    @torch.no_grad()
    def _run_probe(self) -> None:
        """Measure the widths, check causality, and measure how the backbone transforms its head's output."""
        head = self.head
        size = getattr(head, "out_features", None) or len(head.weight)
        # These replace the head's output: a small value shows a scale, a large one a cap, and a ramp checks both.
        small_value, large_value = 2.0**-20, 2.0**40
        ramp = torch.linspace(-40, 40, size)
        head_output = torch.stack([torch.full_like(ramp, small_value), torch.full_like(ramp, large_value), ramp])
        run = RunState(self._owner_id, False, head_output=head_output.repeat(2, 1, 1).to(get_execution_device(head)))
        input_ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=self.device) % size
        result = self._run_model(run, {"input_ids": input_ids})
        if run.head_input is None or run.head_input.shape[:-1] != input_ids.shape:
            raise UnsupportedBackboneError(self.config, "its head does not take one state for each token")
        self._validate_intervention_layers(run.intervention_outputs)
        for states in (result.features, run.head_input):
            if not self._is_close(states[0, :2], states[1, :2]):
                raise UnsupportedBackboneError(self.config, "it is not causal")
        self.feature_width, self.head_width = result.features.shape[-1], run.head_input.shape[-1]
        self._output_length = run.output_length
        self.dimensions = BackboneDimensions(self.feature_width, self.head_width)

        small_logits, large_logits, ramp_logits = result.output.logits[0].float().cpu()
        self.vocab_size = len(ramp_logits)
        self._scale = small_logits.median().item() / small_value
        self._cap = large_logits.median().item() if large_logits.median() < self._scale * large_value / 2 else None
        if not self._is_close(self.scale_and_cap(ramp[: self.vocab_size]), ramp_logits):
            raise UnsupportedBackboneError(self.config, "it changes its logits by more than a scale and a cap")

    def _validate_intervention_layers(self, outputs: dict[int, Any]) -> None:
        if skipped_layers := [layer for index, layer in enumerate(self.intervention_layers) if index not in outputs]:
            reason = f"it skips the layers {skipped_layers}; choose other injection_layers"
            raise UnsupportedBackboneError(self.config, reason)
        if any(not isinstance(output, Tensor) and type(output) not in (tuple, list) for output in outputs.values()):
            raise UnsupportedBackboneError(self.config, "its layers do not return one residual stream")

    def outputs_match(self, actual: HiddenStates, expected: HiddenStates) -> bool:
        """Whether two runs differ by rounding alone."""
        pairs = (actual.features, expected.features), (actual.head_input, expected.head_input)
        return all(first is None or second is None or self._is_close(first, second) for first, second in pairs)

    @property
    def _is_exact(self) -> bool:
        """Whether it computes in full float32, which an accelerator may not."""
        is_full_precision = self.model.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)
        return is_full_precision and self.device.type == "cpu"

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        tolerance = 1e-4 if self._is_exact else 5e-2
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _select_checkpoint_function(layer: Any, requested: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A layer may checkpoint itself, as after PEFT's `prepare_model_for_kbit_training` with a joint LoRA."""
    if requested is None and layer.training and getattr(layer, "gradient_checkpointing", False):
        return layer._gradient_checkpointing_func
    return requested
