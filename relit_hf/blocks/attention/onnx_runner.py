"""An exported attention block. Its graph takes one sequence, and returns the logits after every step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...text.trees import TokenTree, iter_sequences
from ..base import GraphLoader, RunnerOutput
from ..halting import find_halting_steps
from ..schedule import StepSchedule

LOOP_FILE = "think.onnx"


class AttentionRunner:
    def __init__(self, config: Any, load_graph: GraphLoader, embed: Callable[..., Any]) -> None:
        self.max_steps, self.embed, self.run_loop = config.thinking_steps, embed, load_graph(LOOP_FILE)

    def __call__(self, trees: Sequence[TokenTree], schedule: StepSchedule) -> RunnerOutput:
        if schedule.num_steps > self.max_steps:
            raise ValueError(
                f"This export holds {self.max_steps} thinking steps, and thinking_steps is {schedule.num_steps}. "
                "Export it again with --thinking-steps."
            )
        outputs = [self._run_sequence(tree, path) for tree in trees for path in _find_output_paths(tree)]
        logits, halt_probabilities = (np.stack(part, axis=1) for part in zip(*outputs, strict=True))
        steps = find_halting_steps(halt_probabilities, schedule.answer_steps, schedule.halt_threshold)
        return RunnerOutput(logits[steps - 1, np.arange(len(steps))], steps)

    def _run_sequence(self, tree: TokenTree, path: list[int]) -> list[np.ndarray]:
        input_ids, sentence_ids = tree.tokens[path][None].astype(np.int64), np.full((1, len(path)), -1, np.int64)
        if tree.sentence_ids is not None:
            sentence_ids[0, : len(tree.sentence_ids)] = tree.sentence_ids
        x, head_input = self.embed(input_ids=input_ids)
        context_length = np.array([tree.context_length], np.int64)
        inputs = {"input_ids": input_ids, "context_length": context_length, "sentence_ids": sentence_ids}
        return self.run_loop(x=x, head_input=head_input, **inputs)


def _find_output_paths(tree: TokenTree) -> list[list[int]]:
    """For each output position, the indices of the tokens from the root up to it."""
    paths = {
        path[depth]: path[: depth + 1]
        for path in iter_sequences(tree.positions)
        for depth in np.flatnonzero(np.isin(path, tree.output_positions)).tolist()
    }
    return [paths[position] for position in tree.output_positions.tolist()]
