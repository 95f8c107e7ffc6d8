"""What `generate` adds to Transformers' decoding: choices, step counts, the trace, and checks on its options."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList

from .backbone.cache import validate_cache_owner
from .configuration_relit import ReLITConfig
from .model.base_model import ReLITModel
from .model.outputs import ReLITGenerateOutput, ThinkingTrace
from .nn.tree_batch import batch_trees
from .options import DEFAULT_THINKING, THINKING_OPTION_NAMES, ThinkingOptions
from .text.choices import Choices, ChoiceScores
from .text.text_format import TextFormat
from .text.trees import TokenTree, build_tree


@dataclass(frozen=True)
class _GenerateCall:
    """The state of one call. It is not passed in `model_kwargs`, which Transformers gives to an assistant model too."""

    thinking: ThinkingOptions
    step_counts: list[tuple[Tensor, Tensor | None]] | None  # for each new token: `steps` and `settled`


_active_call: ContextVar[_GenerateCall | None] = ContextVar("relit_generate_call", default=None)


class ChoiceLogitsProcessor(LogitsProcessor):
    """Allows only tokens that continue a choice or, given `selected_indices`, each prompt's selected choice."""

    def __init__(self, choices: Choices, prompt_length: int, selected_indices: Sequence[int] | None) -> None:
        self.choices, self.prompt_length, self.selected_indices = choices, prompt_length, selected_indices

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        masked_scores = torch.full_like(scores, -torch.inf)
        for row, generated_ids in enumerate(input_ids[:, self.prompt_length :].tolist()):
            allowed_ids = self.choices.get_allowed_tokens(generated_ids)
            if self.selected_indices is not None and len(allowed_ids) > 1:
                sequence = self.choices.sequences[
                    self.selected_indices[row * len(self.selected_indices) // len(scores)]
                ]
                allowed_ids = [sequence[min(len(generated_ids), len(sequence) - 1)]]
            # Beam search sums log-probabilities, so a forced token must add 0.
            masked_scores[row, allowed_ids] = scores[row, allowed_ids].log_softmax(-1) if len(allowed_ids) > 1 else 0.0
        return masked_scores


class VocabularyLogitsProcessor(LogitsProcessor):
    def __init__(self, vocabulary: Tensor) -> None:
        self.vocabulary = vocabulary

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = self.vocabulary.to(scores.device)
        return torch.full_like(scores, -torch.inf).index_copy_(1, tokens, scores[:, tokens].log_softmax(-1))


class _GenerationSettings:
    """A call's generation settings. Keywords override its generation config, which overrides the model's."""

    def __init__(
        self, kwargs: dict[str, Any], call_config: GenerationConfig | None, model_config: GenerationConfig
    ) -> None:
        self.kwargs, self.call_config, self.model_config = kwargs, call_config, model_config

    def __getitem__(self, name: str) -> Any:
        values = self.kwargs.get(name), getattr(self.call_config, name, None), getattr(self.model_config, name, None)
        return next((value for value in values if value is not None), None)

    def update(self, **values: Any) -> None:
        if self.call_config is None:
            self.kwargs.update(values)
            return
        self.call_config = GenerationConfig.from_dict({**self.call_config.to_dict(), **values})
        for name in values:  # Transformers deprecates giving a setting in both ways
            self.kwargs.pop(name, None)


def _validate_beams(first_token_ids: Tensor, choices: Choices) -> None:
    """Beam search fills up with empty sequences where other logits processors have ruled choices out."""
    allowed_ids = choices.get_allowed_tokens([])
    if empty_count := sum(token_id not in allowed_ids for token_id in first_token_ids.tolist()):
        raise ValueError(
            f"{empty_count} of {len(first_token_ids)} beams hold no choice, as options such as bad_words_ids exclude "
            "too many. Lower num_return_sequences, or remove those options."
        )


class ReLITGenerationMixin(GenerationMixin):
    """The `generate` method of `ReLITForCausalLM`, which provides the attributes that are declared here."""

    config: ReLITConfig
    model: ReLITModel
    generation_config: GenerationConfig
    device: torch.device
    __call__: Callable[..., Any]

    if TYPE_CHECKING:

        @property
        def adapter_enabled(self) -> bool: ...
        @property
        def backbone(self) -> Any: ...
        @property
        def answer_vocabulary(self) -> Tensor | None: ...
        @property
        def end_token_ids(self) -> list[int]: ...
        def choices(self, texts: list[str] | None = None) -> Choices | None: ...
        def text_format(self, with_context: bool = False) -> TextFormat: ...

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *args: Any,
        choices: list[str] | None = None,
        output_steps: bool = False,
        output_thoughts: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Generate token ids as Transformers' `generate` does, running the adapter for each token.

        Args:
            inputs: the prompts' token ids, of shape (batch, length) and padded on the left.
            generation_config: overrides the model's generation config.
            logits_processor: further processors, which run after the restriction to `choices`.
            *args: the other positional arguments of Transformers' `generate`.
            choices: generate one of these texts; by default the adapter's labels, if it has any. With
                `return_dict_in_generate`, the output has `choice_probabilities`.
            output_steps: whether to return `steps`, the number of thinking steps for each new token.
            output_thoughts: whether to return `thoughts`, the `ThinkingTrace` of the new tokens.
            **kwargs: `thinking_steps`, `halt_threshold` and `noise` as in `forward`, and any argument of
                Transformers' `generate`.

        Returns:
            A `ReLITGenerateOutput` if one of its additional fields is requested. Otherwise what Transformers returns:
            by default a tensor of shape (sequences, length) that holds the prompts and the new tokens.

        Example:
            ```python
            inputs = model.tokenizer(model.format_prompt(question, context), return_tensors="pt")
            output_ids = model.generate(**inputs, max_new_tokens=32)
            ```
        """
        thinking = kwargs.pop("thinking", None) or ThinkingOptions.pop_from(kwargs)
        if not self.adapter_enabled:
            if choices or output_steps or output_thoughts or thinking != DEFAULT_THINKING:
                raise ValueError("choices, output_steps, output_thoughts and thinking options need an enabled adapter.")
            validate_cache_owner(kwargs.get("cache"), None)
            return self.backbone.generate(inputs, generation_config, logits_processor, *args, **kwargs)

        settings = _GenerationSettings(kwargs, generation_config, self.generation_config)
        prompt: Any = kwargs.get("input_ids") if inputs is None else inputs
        attention_mask, choice_trie = kwargs.get("attention_mask"), self.get_choices(choices)
        is_search = (
            (settings["num_beams"] or 1) > 1 or settings["assistant_model"] or settings["prompt_lookup_num_tokens"]
        )
        self._validate_settings(settings, attention_mask)
        if prompt is None and (choice_trie or output_steps or output_thoughts or self.config.context_marker_ids):
            raise ValueError(
                "Choices, labels, contexts, output_steps and output_thoughts need the prompt as input_ids."
            )
        if thinking.noise and (output_thoughts or (choice_trie and len(choice_trie.forks) > 1)):
            raise ValueError("output_thoughts and choices of several tokens need noise=0, as they run a second pass.")
        if thinking != DEFAULT_THINKING and settings["guidance_scale"] not in (None, 1):
            raise ValueError("guidance_scale calls the model without thinking options. Set them in model.config.")
        if output_steps and is_search:
            raise ValueError("output_steps works with greedy decoding and sampling. Use output_thoughts instead.")

        processors = LogitsProcessorList()
        extra_fields: dict[str, Any] = {}  # added to Transformers' output
        if choice_trie is not None:
            processor, probabilities = self._create_choice_processor(
                prompt, attention_mask, choice_trie, thinking, settings, output_thoughts
            )
            processors.append(processor)
            if settings["return_dict_in_generate"] or output_thoughts:
                extra_fields["choice_probabilities"] = probabilities
        elif self.answer_vocabulary is not None:
            processors.append(VocabularyLogitsProcessor(self.answer_vocabulary))
        processors.extend(logits_processor or [])
        cache_option_names = (
            "cache",
            "cache_implementation",
            "past_key_values",
            "assistant_model",
            "prompt_lookup_num_tokens",
            "prefill_chunk_size",
        )
        needs_cache = settings["return_dict_in_generate"] or any(
            settings[name] is not None for name in cache_option_names
        )
        if settings["max_new_tokens"] == 1 and not needs_cache:
            settings.update(use_cache=False)  # no later token needs the keys, so halting may end the loop early

        token = _active_call.set(call := _GenerateCall(thinking, [] if output_steps else None))
        try:
            result = super().generate(inputs, settings.call_config, processors, *args, **kwargs)
        finally:
            _active_call.reset(token)
        output_fields: dict[str, Any] = {"sequences": result} if isinstance(result, Tensor) else dict(result)
        if choice_trie is not None and (settings["num_beams"] or 1) > 1:
            _validate_beams(output_fields["sequences"][:, prompt.shape[1]], choice_trie)
        if call.step_counts is not None:
            steps, settled = zip(
                *call.step_counts[: output_fields["sequences"].shape[1] - prompt.shape[1]], strict=True
            )
            extra_fields["steps"], extra_fields["settled"] = torch.stack(steps, dim=1), settled[0]
        if output_thoughts:
            extra_fields["thoughts"] = self._trace_new_tokens(
                output_fields["sequences"], prompt, attention_mask, choice_trie, thinking
            )
        return ReLITGenerateOutput(**output_fields, **extra_fields) if extra_fields else result

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: continuous batching needs a paged cache."""
        raise NotImplementedError(
            "ReLIT supports neither continuous batching nor a paged cache. Pass a batch to generate or answer, or "
            "use `relit serve`, which batches requests."
        )

    init_continuous_batching = continuous_batching_context_manager = generate_batch

    @property
    def greedy_options(self) -> dict[str, Any]:
        """The arguments of `generate` that select greedy decoding, regardless of the generation config."""
        end_token_ids = self.end_token_ids
        settings = {"do_sample": False, "num_beams": 1, "prompt_lookup_num_tokens": None}
        return {**settings, "eos_token_id": end_token_ids, "pad_token_id": end_token_ids[0]}

    @wraps(GenerationMixin.prepare_inputs_for_generation)  # `generate` inspects the signature
    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        call = _active_call.get()
        return super().prepare_inputs_for_generation(*args, **kwargs) | (vars(call.thinking) if call else {})

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        """Transformers calls this with the output for each new token."""
        if (call := _active_call.get()) and call.step_counts is not None:
            # A compiled step may overwrite its previous outputs, as CUDA graphs do.
            settled = None if outputs.settled is None else outputs.settled[:, -1].clone()
            call.step_counts.append((outputs.steps[:, -1].clone(), settled))
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        """Compiling needs a static cache, and a backbone whose devices and quantization allow it."""
        backbone = self.model.backbone.model
        return self.config.readout_spec.supports_static_cache and backbone._valid_auto_compile_criteria(*args, **kwargs)

    def _validate_settings(self, settings: _GenerationSettings, attention_mask: Tensor | None) -> None:
        if (
            settings["cache_implementation"] not in (None, "dynamic", "hybrid")
            and not self.config.readout_spec.supports_static_cache
        ):
            raise ValueError(
                f"The {self.config.readout} readout needs the dynamic cache, not {settings['cache_implementation']!r}."
            )
        for name in (*THINKING_OPTION_NAMES, "choices"):
            if hasattr(settings.model_config, name) or hasattr(settings.call_config, name):
                raise ValueError(f"Pass {name} to generate itself. On a generation config it never reaches the model.")
        for name in ("assistant_early_exit", "token_healing"):
            if settings[name]:
                raise ValueError(f"ReLIT does not support {name}.")
        if attention_mask is not None and attention_mask.ndim == 2 and not attention_mask[:, -1].all():
            raise ValueError("A prompt ends in padding. Pad on the left: tokenizer.padding_side = 'left'.")
        if self.config.context_marker_ids and settings["prefill_chunk_size"]:
            raise ValueError("prefill_chunk_size would split the context, which this adapter reads as a whole.")

    def _create_choice_processor(
        self,
        prompt: Tensor,
        attention_mask: Tensor | None,
        choices: Choices,
        thinking: ThinkingOptions,
        settings: _GenerationSettings,
        output_thoughts: bool,
    ) -> tuple[ChoiceLogitsProcessor, Tensor | None]:
        """The logits processor, and the choices' probabilities if they are needed. It also sets the length."""
        if (settings["num_beams"] or 1) > 1 and (count := settings["num_return_sequences"] or 1) > len(choices.texts):
            raise ValueError(f"num_return_sequences={count} exceeds the {len(choices.texts)} choices or labels.")
        max_new_tokens = 1 if choices.longest == 1 else choices.longest + 1
        if (settings["max_new_tokens"] or max_new_tokens) < choices.longest:
            raise ValueError(
                f"max_new_tokens={settings['max_new_tokens']} is below the longest choice's {choices.longest} tokens."
            )
        max_new_tokens = min(max_new_tokens, settings["max_new_tokens"] or max_new_tokens)
        settings.update(max_new_tokens=max_new_tokens, max_length=None, eos_token_id=self.end_token_ids)
        # The most probable choice may not begin with the most probable token, so it is selected first.
        selects_choice_first = (
            len(choices.forks) > 1 and not settings["do_sample"] and (settings["num_beams"] or 1) == 1
        )
        if not (selects_choice_first or settings["return_dict_in_generate"] or output_thoughts):
            return ChoiceLogitsProcessor(choices, prompt.shape[1], None), None
        text_format, trees = self.get_text_format(), []
        for row, token_ids in enumerate(prompt):
            *prefix, last_token_id = (
                token_ids if attention_mask is None else token_ids[attention_mask[row].bool()]
            ).tolist()
            context = [*prefix, last_token_id][: text_format.get_context_length([*prefix, last_token_id])]
            layout = len(context), text_format.get_sentence_ids(context), text_format.find_prompt_words(context)
            trees.append(build_tree(prefix, choices.build_scoring_branches((last_token_id,)), *layout))
        probabilities = self.score_choices(trees, choices, thinking).probabilities
        selected_indices = probabilities.argmax(-1).tolist() if selects_choice_first else None
        return ChoiceLogitsProcessor(choices, prompt.shape[1], selected_indices), torch.from_numpy(probabilities).to(
            prompt.device
        )

    def score_choices(self, trees: Sequence[TokenTree], choices: Choices, thinking: ThinkingOptions) -> ChoiceScores:
        """The probabilities of `choices`. `trees` hold each question's `build_scoring_branches`."""
        return self.score_batch(batch_trees(trees, self.device), choices, thinking)

    @torch.no_grad()
    def score_batch(self, batch: dict[str, Any], choices: Choices, thinking: ThinkingOptions) -> ChoiceScores:
        """As `score_choices`, for the result of `batch_trees`, which may have cached features added."""
        vocabulary = torch.tensor(choices.vocabulary, device=self.model.adapter.device)
        output = self(**batch, vocabulary=vocabulary, **vars(thinking))
        is_output, shape = batch["logits_to_keep"].cpu() >= 0, (-1, len(choices.forks))
        tensors = output.logits, output.steps, output.steps > 0 if output.settled is None else output.settled
        logits, steps, settled = (part.float().cpu()[is_output].unflatten(0, shape).numpy() for part in tensors)
        readings = output.readings or [(None, None)] * len(logits)
        return ChoiceScores(choices.compute_probabilities(logits), steps.mean(1), settled.all(1), readings)

    def _trace_new_tokens(
        self,
        sequences: Tensor,
        prompt: Tensor,
        attention_mask: Tensor | None,
        choices: Choices | None,
        thinking: ThinkingOptions,
    ) -> ThinkingTrace:
        """One more pass over the finished sequences, which works for beams and assistants as for greedy search."""
        new_token_count, vocabulary = sequences.shape[1] - prompt.shape[1], self.answer_vocabulary
        if attention_mask is not None:
            attention_mask = F.pad(
                attention_mask.repeat_interleave(len(sequences) // len(attention_mask), 0),
                (0, new_token_count - 1),
                value=1,
            )
        if choices is not None and vocabulary is None:
            tokens = sorted({token for sequence in choices.sequences for token in sequence[:new_token_count]})
            vocabulary = torch.tensor(tokens, device=self.device)
        inputs = {
            "attention_mask": attention_mask,
            "logits_to_keep": new_token_count,
            "use_cache": False,
            "vocabulary": vocabulary,
        }
        return self(sequences[:, :-1], **inputs, **vars(thinking), output_thoughts=True).thoughts
