"""`BlockSpec`: all that the rest of the package knows about a type of block. It does not import PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from .schedule import StepSchedule, build_inference_schedule, build_training_schedule

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ..config_fields import ConfigFields
    from ..options import ThinkingOptions
    from ..rows import Row
    from ..text.text_format import TextFormat
    from ..text.trees import TokenTree
    from .module import Block
    from .sampler import EpochSampler

QUESTIONS_PER_BATCH = 128
MAX_AUTO_BATCH_SIZE = 32  # packed rows, with the attention block

GraphLoader = Callable[[str], Callable[..., list[np.ndarray]]]  # from a file name to an ONNX session


class GraphSpec(NamedTuple):
    """One ONNX file of an export."""

    file: str
    module: nn.Module
    inputs: Mapping[str, tuple[Tensor, tuple[int, ...]]]  # by name: an example, and the dynamic axes
    has_backbone_layers: bool = False


class RunnerOutput(NamedTuple):
    """What an exported adapter computes at the output positions of some trees."""

    logits: np.ndarray  # (outputs, label tokens)
    steps: np.ndarray  # (outputs,)
    converged: np.ndarray | None = None  # (outputs,)
    word_predictions: Callable[[], WordPredictions] | None = None


class WordPredictions(NamedTuple):
    """The auxiliary head's result for the concatenated words of a batch."""

    logits: np.ndarray  # (words, auxiliary labels)
    state_deltas: np.ndarray | None  # (words,): the change in one more step; None if every row converged


class Runner(Protocol):
    def __call__(self, trees: Sequence[TokenTree], schedule: StepSchedule) -> RunnerOutput: ...


class BlockSpec(ABC):
    """A type of block. Subclass it, and pass an instance to `register_block`.

    Only `build_block` is required. The defaults suit a `TokenBlock`, which keeps one state for each token.
    """

    required_values: Mapping[str, Any] = {}
    """The config fields that must have a certain value, which is then their default."""
    exclusive_fields: Sequence[str] = ()
    """The config fields that are an error with other blocks."""
    is_positionwise = False
    """Whether tokens exchange no information in the block, as the injection readout requires."""
    encodes_words = False
    """Whether the block encodes the words of a whole prompt, without positions. Each question is then packed alone."""
    has_halting_head = True
    """Whether a trained head decides when to halt. Otherwise the block halts when its state converges."""
    optimizer_defaults: Mapping[str, float] = {"weight_decay": 0.3, "muon_momentum": 0.95}
    """The values of the training arguments that are left at -1."""

    @abstractmethod
    def build_block(self, config: ConfigFields, width: int) -> Block:
        """Create the block's weights.

        Args:
            config: the adapter's config.
            width: the hidden size of `x`, `y` and `z`.

        Returns:
            The module that runs the thinking steps.
        """

    def validate_config(self, config: ConfigFields) -> None:  # noqa: B027
        """Raise `ValueError` for a combination of fields that the block does not support."""

    def build_inference_schedule(
        self, config: ConfigFields, options: ThinkingOptions, record_all: bool = False
    ) -> StepSchedule:
        """The steps of one call in inference. With `record_all`, the state after each step is returned."""
        return build_inference_schedule(config, options, record_all)

    def build_training_schedule(
        self, config: ConfigFields, options: ThinkingOptions, update: int | None
    ) -> StepSchedule:
        """The steps of the batches of `update`, which is None if the trainer computes the loss itself."""
        return build_training_schedule(config, options, update)

    def fit_text_format(self, config: ConfigFields, text_format: TextFormat, rows: Sequence[Row]) -> TextFormat:
        """Add what the block needs to the prompt format of the training `rows`."""
        return text_format

    def fit_dataset(self, config: ConfigFields, dataset: Any) -> None:  # noqa: B027
        """Record in `config` what the block derives from the `PackedDataset` of the training rows."""

    def choose_batch_size(self, lengths: Sequence[int], question_count: int) -> int:
        """The default number of packed rows in an update, given the `lengths` of all packed rows."""
        return min(max(round(QUESTIONS_PER_BATCH * len(lengths) / question_count), 8), MAX_AUTO_BATCH_SIZE)

    def create_sampler(
        self, dataset: Any, rows_per_update: int, seed: int, shuffle: bool, curriculum_steps: int
    ) -> EpochSampler:
        """The order in which training visits a `PackedDataset`."""
        from .sampler import EpochSampler

        return EpochSampler(dataset.lengths, rows_per_update, seed, shuffle)

    def build_onnx_graphs(self, model: Any, label_head: nn.Module, x: Tensor) -> Iterator[GraphSpec]:
        """The graphs from the input state, of which `x` is an example, to the logits of `label_head`."""
        raise ValueError(f"This adapter cannot be exported: block_type={model.config.block_type!r} has no ONNX graphs.")

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader, embed: Callable[..., Any]) -> Runner:
        """The loop around the exported graphs. `embed` is the graph from `input_ids` to `x` and the head's input."""
        raise NotImplementedError
