"""What the model and `generate` return."""

from dataclasses import dataclass, fields

from torch import Tensor
from transformers import Cache
from transformers.utils import ModelOutput

from ..pretrained.abstention import Abstention, WordRolePredictions


@dataclass
class ThinkingTrace:
    """The state and the prediction after each thinking step, those after halting included. Step `s` has index `s - 1`.

    Args:
        steps: (batch, tokens): the step that gave each token.
        top_tokens: (batch, tokens, steps, up to 5): the most probable token ids.
        top_probabilities: their probabilities, in the same shape.
        answer_probabilities: (batch, tokens, steps): the probability of the token that is the most probable at `steps`.
        halt_probabilities: (batch, tokens, steps), trained only where a token may halt. None if nothing can halt.
        y_change: (batch, tokens, steps): the root mean square of each step's change in `y`.
        z_change: the same for `z`.
        y: (batch, tokens, 1 + steps, width): the answer state, starting with the initial one.
        z: the scratchpad state, in the same shape.
    """

    steps: Tensor
    top_tokens: Tensor
    top_probabilities: Tensor
    answer_probabilities: Tensor
    halt_probabilities: Tensor | None
    y_change: Tensor
    z_change: Tensor
    y: Tensor
    z: Tensor

    def __getitem__(self, index: object) -> "ThinkingTrace":
        """Index the batch, or the batch and the tokens."""
        values = [getattr(self, field.name) for field in fields(self)]
        return ThinkingTrace(*(None if value is None else value[index] for value in values))  # type: ignore[arg-type]


@dataclass
class ReLITModelOutput(ModelOutput):
    """The output of `model.base_model`.

    Args:
        last_hidden_state: (batch, length, width): the input of the frozen head.
        cache: the key-value cache, if one is used.
        hidden_states: the backbone's, with `output_hidden_states=True`.
        attentions: the backbone's, with `output_attentions=True`.
        router_logits: always None. TRL reads it for a mixture of experts, but a frozen router needs no balancing.
    """

    last_hidden_state: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    router_logits: None = None


@dataclass
class ReLITCausalLMOutput(ModelOutput):
    """The output of `ReLITForCausalLM.forward`.

    Args:
        loss: with `labels`, the cross-entropy of `logits`. In training, `task_loss` plus the weighted `halting_loss`.
        logits: (batch, output positions, vocabulary).
        cache: the key-value cache, if one is used.
        hidden_states: the backbone's, with `output_hidden_states=True`.
        attentions: the backbone's, with `output_attentions=True`.
        steps: (batch, output positions): the number of thinking steps.
        settled: with the link block, in the same shape: whether the state converged within the step limit.
        thoughts: the trace, with `output_thoughts=True`.
        readings: with an adapter that abstains, each row's word role predictions and any reason for `Unsure`.
        task_loss: in training, the weighted mean cross-entropy over the steps, with any auxiliary loss.
        halting_loss: in training, the loss of the halting head.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    steps: Tensor | None = None
    settled: Tensor | None = None
    thoughts: ThinkingTrace | None = None
    readings: list[tuple[WordRolePredictions, Abstention | None]] | None = None
    task_loss: Tensor | None = None
    halting_loss: Tensor | None = None


@dataclass
class ReLITGenerateOutput(ModelOutput):
    """The output of `generate` with `choices`, `output_steps` or `output_thoughts`.

    Args:
        sequences: (sequences, length): the prompts and the new tokens.
        sequences_scores: the final beam scores, as in Transformers.
        scores: the processed logits of each new token, as in Transformers.
        logits: the unprocessed logits of each new token, as in Transformers.
        beam_indices: the beam of each new token, as in Transformers.
        attentions: the backbone's, for each new token.
        hidden_states: the backbone's, for each new token.
        cache: the key-value cache.
        choice_probabilities: (prompts, choices): the probability of each choice.
        steps: (sequences, new tokens): the number of thinking steps, with `output_steps=True`.
        settled: (sequences,): with `output_steps=True` and the link block, whether the state converged.
        thoughts: the trace of the new tokens, with `output_thoughts=True`.
    """

    sequences: Tensor | None = None
    sequences_scores: Tensor | None = None
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    beam_indices: Tensor | None = None
    attentions: tuple[tuple[Tensor, ...], ...] | None = None
    hidden_states: tuple[tuple[Tensor, ...], ...] | None = None
    cache: Cache | None = None
    choice_probabilities: Tensor | None = None
    steps: Tensor | None = None
    settled: Tensor | None = None
    thoughts: ThinkingTrace | None = None
