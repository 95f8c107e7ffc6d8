"""`ReLITOnnxModel`: an exported adapter, which `answer`, `predict` and `explain` take like any other."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...blocks.base import RunnerOutput
from ...blocks.halting import describe_unconverged
from ...inference.predictor import Generation
from ...options import ThinkingOptions
from ...pretrained.postprocessor import create_postprocessor
from ...text.choices import Choices, ChoiceScores
from ...text.text_format import TextFormat
from ...text.trees import TokenTree
from . import files
from .config import ExportConfig
from .generation import collect_generations, iterate_greedy_steps
from .graph import Graph
from .tokenizer import PlainTokenizer


class ReLITOnnxModel:
    """An exported adapter, which runs on ONNX Runtime without PyTorch.

    Args:
        directory: the output directory of `relit export` or `export_adapter`.
    """

    adapter_enabled = True

    def __init__(self, directory: Path) -> None:
        self.config = config = ExportConfig.from_directory(directory)
        self.tokenizer = PlainTokenizer(directory / files.TOKENIZER, config)
        self._format = self._build_text_format(with_context=False)
        self._context_format = self._format if config.prompt_template else self._build_text_format(with_context=True)
        self.runner: Any = config.readout_spec.load_onnx_runner(config, lambda name: Graph(directory / name))
        self._columns = {token_id: column for column, token_id in enumerate(config.answer_token_ids or ())}

    def _build_text_format(self, with_context: bool) -> TextFormat:
        config = self.config
        limits = config.window, config.token_count
        return TextFormat.from_config(config, self.tokenizer, with_context, config.end_ids, *limits)

    def _select_logits(self, output: RunnerOutput, token_ids: Sequence[int]) -> np.ndarray:
        """A graph returns the logits of `answer_token_ids` or, without those, of the whole vocabulary."""
        return output.logits[:, [self._columns[token_id] for token_id in token_ids] if self._columns else token_ids]

    @classmethod
    def from_pretrained(cls, directory: str | Path) -> "ReLITOnnxModel":
        """Load an export.

        Args:
            directory: the output directory of `relit export` or `export_adapter`.

        Returns:
            A model for `answer`, `predict` and `explain`.
        """
        return cls(Path(directory))

    def get_text_format(self, with_context: bool = False) -> TextFormat:
        """`with_context` selects the plain template of an adapter without a `prompt_template`."""
        return self._context_format if with_context else self._format

    def get_choices(self, texts: list[str] | None = None) -> Choices | None:
        return self._format.get_choices(texts, self.config.answer_token_ids)

    def score_choices(self, trees: Sequence[TokenTree], choices: Choices, thinking: ThinkingOptions) -> ChoiceScores:
        """As `ReLITForCausalLM.score_choices`."""
        schedule = self.config.block_spec.build_inference_schedule(self.config, thinking)
        output = self.runner(trees, schedule)
        readings = self._apply_abstentions(trees, output)
        logits = self._select_logits(output, choices.vocabulary)
        probabilities = choices.compute_probabilities(logits.reshape(-1, len(choices.forks), logits.shape[-1]))
        converged = np.ones(len(probabilities), bool) if output.converged is None else output.converged
        if readings is None and not converged.all():
            warnings.warn(describe_unconverged(converged, output.steps, schedule.halt_threshold), stacklevel=2)
        steps = output.steps.reshape(len(probabilities), -1).mean(1)
        return ChoiceScores(probabilities, steps, converged, readings or [(None, None)] * len(probabilities))

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, thinking: ThinkingOptions
    ) -> list[Generation]:
        """The greedy continuation of each of `prompts`, which hold token ids."""
        self.runner.validate_schedule(self.config.block_spec.build_inference_schedule(self.config, thinking))
        return collect_generations(
            iterate_greedy_steps(self.runner, self.config, prompts, max_new_tokens), len(prompts)
        )

    def _apply_abstentions(self, trees: Sequence[TokenTree], output: RunnerOutput) -> list[Any] | None:
        """Raise the logits in `output` that the postprocessor selects, and return its analyses."""
        if (postprocessor := create_postprocessor(self.config)) is None:
            return None
        assert output.word_predictions is not None and output.converged is not None
        label_logits = self._select_logits(output, postprocessor.label_token_ids)
        token_ids = [tree.tokens.tolist() for tree in trees]
        prompts = [tree.words for tree in trees if tree.words is not None]
        readings = postprocessor.analyze_prompts(
            self._format, token_ids, prompts, output.word_predictions(), label_logits, output.converged.tolist()
        )
        for token_id, logits in postprocessor.compute_raised_logits(label_logits[:, None], readings).items():
            output.logits[:, self._columns[token_id]] = logits[:, 0]
        return readings
