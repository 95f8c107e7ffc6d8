"""`ReLITModel`: the backbone with the adapter, up to the input of the frozen head, and from there to the logits."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from ..backbone.batching import Batch
from ..backbone.cache import validate_cache_owner
from ..backbone.decoder import Backbone
from ..backbone.layers import get_execution_device
from ..backbone.thread_local import ThreadLocalVariable
from ..blocks.halting import describe_unconverged
from ..configuration_relit import ReLITConfig
from ..options import DEFAULT_THINKING, ThinkingOptions
from ..pretrained.postprocessor import AbstentionPostprocessor, create_postprocessor, has_raised_logits
from ..readouts.adapter import ALL_POSITIONS, AdapterOutput
from ..text.text_format import TextFormat
from .inputs import build_batch
from .outputs import ReLITModelOutput
from .training_state import TrainingState

disabled_adapters: ThreadLocalVariable[frozenset[nn.Module]] = ThreadLocalVariable(frozenset())


class ReLITModel(nn.Module):
    def __init__(self, config: ReLITConfig, backbone: Backbone, tokenizer: Any) -> None:
        super().__init__()
        self.config, self.backbone, self.tokenizer = config, backbone, tokenizer
        self.adapter = config.readout_spec.build_adapter(config, backbone)
        self.adapter.to(get_execution_device(backbone.head), torch.float32)
        # The id of `backbone` does not identify an adapter: several may share it, and loading more layers changes it.
        self._cache_owner_id = uuid4().hex
        self.training_state = TrainingState(config, self.adapter)

    @property
    def is_training(self) -> bool:
        """Trainers leave a model in training mode, so a call without gradients counts as evaluation too."""
        return self.training and torch.is_grad_enabled()

    def get_text_format(self, with_context: bool = False, end_ids: Sequence[int] = ()) -> TextFormat:
        """The format that the adapter was trained on. Until it has seen rows, that is the plain one."""
        limits = self.backbone.window, self.backbone.embedding_count
        return TextFormat.from_config(self.config, self.tokenizer, with_context, end_ids, *limits)

    def forward(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        """The input of the head, for trainers such as TRL's that apply the head and the loss themselves."""
        if self in disabled_adapters.get():
            return self.backbone.model.base_model(input_ids=input_ids, attention_mask=attention_mask, **inputs)
        if self.is_training and self.config.context_marker_ids:
            raise ValueError(
                "This adapter reads its context in both directions, and a trainer that hides the labels from the "
                "model could score what it sees. Train it with ReLITTrainer or Trainer."
            )
        if self.is_training and self.config.round_steps:
            raise ValueError(
                "This trainer scores one step, so it cannot supervise each round. Use ReLITTrainer or Trainer."
            )
        if create_postprocessor(self.config):
            raise ValueError("This adapter's Unsure acts on the logits, so call the whole model and not its base.")
        if self.config.pointer:
            raise ValueError(
                "This adapter's pointer acts on the logits, so the head's input is not all of its answer. "
                "Call the whole model, and train it with ReLITTrainer or Trainer."
            )
        output, output_fields = self.run_adapter(
            input_ids, attention_mask, thinking=ThinkingOptions.pop_from(inputs), **inputs
        )
        return ReLITModelOutput(last_hidden_state=self.compute_head_input(output.loop.answer, output), **output_fields)

    def run_adapter(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        thinking: ThinkingOptions = DEFAULT_THINKING,
        has_labels: bool = False,
        record_all_steps: bool = False,
        use_cache: bool | None = None,
        **inputs: Any,
    ) -> tuple[AdapterOutput, dict[str, Any]]:
        """Run the backbone and the block. `inputs` are the other arguments of `build_batch`.

        Returns the adapter's output, and the `cache`, `hidden_states` and `attentions` for a model output.
        """
        config = self.config
        update = self._begin_training_batch(record_all_steps) if self.is_training else None
        if update is None:
            schedule = config.block_spec.build_inference_schedule(config, thinking, record_all_steps)
        else:
            schedule = config.block_spec.build_training_schedule(config, thinking, update if has_labels else None)
        batch = build_batch(config, self.get_text_format, input_ids, attention_mask, **inputs)
        if batch.cache is None and batch.packing is None and (update is None if use_cache is None else use_cache):
            batch = replace(batch, cache=self.backbone.create_cache())
        if not torch.compiler.is_compiling():
            validate_cache_owner(batch.cache, self._cache_owner_id)
        # Trainers leave a joint LoRA in training mode, whose dropout must not apply in inference.
        with self.backbone.use_eval_mode() if update is None and self.backbone.training else nullcontext():
            output = self.adapter(self.backbone, batch, schedule, update)
        output.update, output.trained_steps = update, thinking.thinking_steps or config.thinking_steps
        if update is None and output.loop.word_predictions and (postprocessor := create_postprocessor(config)):
            output.readings = self._find_abstentions(postprocessor, batch, output)
        output_fields = {name: getattr(output.backbone_output, name, None) for name in ("hidden_states", "attentions")}
        return output, {"cache": batch.cache, **output_fields}

    def _begin_training_batch(self, record_all_steps: bool) -> int:
        """Raise for what cannot be trained, and return the index of the update."""
        if record_all_steps:
            raise ValueError("output_thoughts works in evaluation. Call model.eval(), or use torch.no_grad().")
        if not self.backbone.training and hasattr(self.backbone.model.get_input_embeddings(), "neftune_noise_alpha"):
            raise ValueError("NEFTune has no effect on a frozen backbone. Use ReLITConfig(dropout=...) instead.")
        self.backbone.validate_frozen()
        if isinstance(dropout := getattr(self.adapter, "dropout", None), nn.Dropout):
            dropout.p = self.config.dropout  # the field is adjustable at any time
        return self.training_state.get_current_update()

    def compute_head_input(
        self, state: Tensor, output: AdapterOutput, positions: Tensor | slice = ALL_POSITIONS
    ) -> Tensor:
        """The input of the frozen head for an answer `state`, at the output `positions`."""
        head_input = self.adapter.compute_head_input(state, output, positions)
        if output.update is not None:
            self.training_state.record_on_backward(head_input, output.update, output.trained_steps)
        return head_input.to(self.adapter.get_head(self.backbone).head_dtype)

    def compute_logits(
        self, state: Tensor, output: AdapterOutput, vocabulary: Tensor | None, positions: Tensor | slice = ALL_POSITIONS
    ) -> Tensor:
        """The logits for an answer `state`: of the tokens in `vocabulary`, or of all."""
        logits = self._compute_raw_logits(state, output, vocabulary, positions)
        readings = output.readings or []
        if not has_raised_logits(readings) or (postprocessor := create_postprocessor(self.config)) is None:
            return logits
        label_logits = self._compute_label_logits(postprocessor, state, output)
        token_ids = (torch.arange(logits.shape[-1]) if vocabulary is None else vocabulary).to(logits.device)
        for token_id, raised_array in postprocessor.compute_raised_logits(label_logits, readings).items():
            raised_logits = torch.from_numpy(raised_array).to(state.device)[positions].to(logits)
            logits = torch.where(token_ids == token_id, raised_logits[..., None], logits)
        return logits

    def _compute_raw_logits(
        self, state: Tensor, output: AdapterOutput, vocabulary: Tensor | None, positions: Tensor | slice
    ) -> Tensor:
        head = self.adapter.get_head(self.backbone)
        logits = head.compute_logits(self.compute_head_input(state, output, positions), vocabulary)
        logits = self.adapter.adjust_logits(logits, state, output, vocabulary, positions)
        temperature = self.config.label_temperature if output.update is None else None
        return logits if temperature is None else logits / temperature

    @torch.no_grad()
    def _compute_label_logits(
        self, postprocessor: AbstentionPostprocessor, state: Tensor, output: AdapterOutput
    ) -> Any:
        token_ids = torch.tensor(postprocessor.label_token_ids, device=state.device)
        return self._compute_raw_logits(state, output, token_ids, ALL_POSITIONS).float().cpu().numpy()

    def _find_abstentions(self, postprocessor: AbstentionPostprocessor, batch: Batch, output: AdapterOutput) -> Any:
        loop, layout = output.loop, output.layout
        assert loop.word_predictions and loop.converged is not None and layout and layout.words
        word_predictions, last_states = loop.word_predictions()
        label_logits = self._compute_label_logits(postprocessor, last_states, output)[:, 0]
        converged, token_ids = loop.converged[:, 0].tolist(), batch.tokens.tolist()
        return postprocessor.analyze_prompts(
            self.get_text_format(), token_ids, layout.words, word_predictions, label_logits, converged
        )


def warn_if_unconverged(output: AdapterOutput) -> None:
    """Warn once for each prompt. The abstention postprocessor answers Unsure instead."""
    loop = output.loop
    if loop.converged is None or output.update is not None or output.readings is not None:
        return
    converged = (loop.converged | (loop.steps == 0)).all(1)
    if not (output.layout and output.layout.past) and not converged.all():
        warnings.warn(describe_unconverged(converged, loop.steps, output.schedule.halt_threshold), stacklevel=3)
