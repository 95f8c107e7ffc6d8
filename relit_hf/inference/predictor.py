"""`Predictor`: what text-level inference needs from a model, whether it runs on PyTorch or on ONNX Runtime."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ..config_fields import ConfigFields
from ..options import ThinkingOptions
from ..text.choices import Choices, ChoiceScores
from ..text.text_format import TextFormat
from ..text.trees import TokenTree


class Generation(NamedTuple):
    """The greedy continuation of one prompt."""

    token_ids: list[int]  # up to and including the first end token, if there is one
    steps: list[float]  # the thinking steps of each token
    converged: bool = True


class Predictor(Protocol):
    """`ReLITForCausalLM` and `ReLITOnnxModel` implement it."""

    @property
    def config(self) -> ConfigFields: ...

    @property
    def adapter_enabled(self) -> bool: ...

    def get_text_format(self, with_context: bool = False) -> TextFormat:
        """The prompt format. `with_context` selects the plain template of an adapter that has seen no rows."""

    def get_choices(self, texts: list[str] | None = None) -> Choices | None:
        """The choices `texts` or, without them, the adapter's labels if it has any."""

    def score_choices(self, trees: Sequence[TokenTree], choices: Choices, thinking: ThinkingOptions) -> ChoiceScores:
        """The probabilities of `choices` for each question, whose scoring branches `trees` hold."""


@runtime_checkable
class TokenGenerator(Protocol):
    """A `Predictor` that decodes free text without Transformers' `generate`."""

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, thinking: ThinkingOptions
    ) -> list[Generation]:
        """The greedy continuation of each of `prompts`, which hold token ids."""
