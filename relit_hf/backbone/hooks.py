"""The hooks that read and change a backbone's hidden states.

They stay registered, and act only during their owner's call in the current thread. So threads and adapters can share
one backbone.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .intervention import Intervention
from .thread_local import ThreadLocalVariable


@dataclass
class RunState:
    """What the hooks must do during one run of the backbone, and what they collect."""

    owner_id: str
    stops_early: bool  # after the last layer that is needed
    stops_at_embeddings: bool = False
    intervention: Intervention | None = None
    cached_states: Tensor | None = None  # replace the output of the first intervention layer
    streams_first: bool = False  # whether hidden states are (streams, batch, length, width)
    head_output: Tensor | None = None  # replaces the head's output
    # Set by the hooks:
    head_input: Tensor | None = None
    last_output: Any = None  # of the last layer that is needed
    layer_states: dict[int, Tensor] = field(default_factory=dict)  # by feature layer
    intervention_outputs: dict[int, Any] = field(default_factory=dict)  # by index, in a run without an intervention
    output_length: int | None = None  # of the tuple that a layer returns; None for a tensor


class EarlyExit(Exception):
    """Ends the backbone's run after the last layer that is needed."""


active_run: ThreadLocalVariable[RunState | None] = ThreadLocalVariable(None)


def register_hooks(
    owner_id: str,
    layers: nn.ModuleList,
    head: nn.Module,
    feature_layers: Sequence[int],
    intervention_layers: Sequence[int],
    required_count: int,
) -> list[Any]:
    """Layer numbers count from 1, and 0 is the embeddings. Only the first `required_count` layers have to run."""

    def create_hook(action: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        return partial(_dispatch_hook, owner_id, partial(action, *arguments))

    handles = [layers[0].register_forward_pre_hook(create_hook(_record_embeddings), with_kwargs=True)]
    for layer in filter(None, feature_layers):
        handles.append(layers[layer - 1].register_forward_hook(create_hook(_record_layer_output, layer)))
    if required_count < len(layers):
        handles.append(layers[required_count - 1].register_forward_hook(create_hook(_record_last_output)))
        handles.append(layers[required_count].register_forward_pre_hook(create_hook(_stop_run)))
    for index, layer in enumerate(intervention_layers):
        handles.append(layers[layer - 1].register_forward_hook(create_hook(_update_layer_output, index)))
    handles.append(head.register_forward_pre_hook(create_hook(_record_head_input)))
    handles.append(head.register_forward_hook(create_hook(_replace_head_output)))
    return handles


class LinearHook:
    """All adapters share one hook on a linear layer, so that inactive ones add nothing to a decoding step."""

    handle: RemovableHandle

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}  # of this linear layer, by owner

    def __call__(self, _module: nn.Module, args: tuple, output: Tensor) -> Tensor | None:
        run = active_run.get()
        if run is None or run.intervention is None or (index := self.indices.get(run.owner_id)) is None:
            return None
        return run.intervention.update_linear_output(index, args[0], output)


@dataclass
class LinearHookHandle:
    hook: LinearHook
    owner_id: str

    def remove(self) -> None:
        if self.hook.indices.pop(self.owner_id, None) is not None and not self.hook.indices:
            self.hook.handle.remove()


def register_linear_hook(owner_id: str, index: int, module: nn.Module) -> LinearHookHandle:
    registered_hooks = list(module._forward_hooks.values())
    hook = next((hook for hook in registered_hooks if isinstance(hook, LinearHook)), None) or LinearHook()
    hook.indices[owner_id] = index
    if hook not in list(module._forward_hooks.values()):  # it is new, or its last owner was just garbage-collected
        hook.handle = module.register_forward_hook(hook)
    return LinearHookHandle(hook, owner_id)


def unregister_hooks(handles: list[RemovableHandle | LinearHookHandle]) -> None:
    for handle in handles:
        handle.remove()


def _dispatch_hook(owner_id: str, action: Callable[..., Any], _module: nn.Module, *arguments: Any) -> Any:
    run = active_run.get()
    return action(run, *arguments) if run is not None and run.owner_id == owner_id else None


def _update_layer_output(index: int, run: RunState, _args: tuple, output: Any) -> Any:
    if run.intervention is None:
        run.intervention_outputs[index] = output
        return None
    is_tensor = isinstance(output, Tensor)
    states = output if is_tensor else output[0]
    states = states.movedim(0, 2) if run.streams_first else states
    inputs = states.flatten(2) if index or run.cached_states is None else run.cached_states.to(states)
    updated_states = run.intervention.update_layer_output(index, inputs)
    if run.intervention.stops_at_first_layer:
        raise EarlyExit
    if states.ndim > 3:  # some models have several residual streams for each token
        updated_states = updated_states.reshape(states.shape).movedim(2, 0 if run.streams_first else 2)
    return updated_states if is_tensor else (updated_states, *output[1:])


def _record_embeddings(run: RunState, args: tuple, kwargs: dict[str, Any]) -> None:
    run.layer_states.setdefault(0, args[0] if args else kwargs["hidden_states"])
    if run.stops_at_embeddings:
        raise EarlyExit


def _record_layer_output(layer: int, run: RunState, _args: tuple, output: Any) -> None:
    run.output_length = None if isinstance(output, Tensor) else len(output)
    run.layer_states[layer] = output if isinstance(output, Tensor) else output[0]


def _record_last_output(run: RunState, _args: tuple, output: Any) -> None:
    run.last_output = output


def _stop_run(run: RunState, _args: tuple) -> None:
    if run.stops_early:
        raise EarlyExit


def _record_head_input(run: RunState, args: tuple) -> tuple:
    """The head runs on no positions here. It runs later, on the output positions only."""
    run.head_input = args[0]
    return (args[0][..., :0, :], *args[1:])


def _replace_head_output(run: RunState, _args: tuple, _output: Tensor) -> Tensor | None:
    return run.head_output


def run_unloaded_layer(*_args: Any, **_kwargs: Any) -> Any:
    """The `forward` of a layer that was not loaded. Only the probe reaches it, on its way to the head."""
    if (run := active_run.get()) is None:
        raise RuntimeError("This backbone lacks its later layers. Use model.backbone, which loads them.")
    return run.last_output


def run_cached_layer(output_length: int | None, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a layer whose output comes from the feature cache."""
    states = args[0] if args else kwargs["hidden_states"]
    return states if output_length is None else (states, *[None] * (output_length - 1))


def run_checkpointed_layer(
    run: RunState, layer: nn.Module, checkpoint: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The hooks inside `layer` must act in the recomputation too, which runs after the call and in any thread."""
    plain_layer = copy.copy(layer)
    vars(plain_layer)["gradient_checkpointing"] = False

    def run_layer(*args: Any) -> Any:
        previous_run = active_run.set(run)
        try:
            return plain_layer.forward(*args, **kwargs)
        finally:
            active_run.reset(previous_run)

    return checkpoint(run_layer, *args)
