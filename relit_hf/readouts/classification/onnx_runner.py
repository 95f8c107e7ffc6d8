"""Running an exported classifier. This module does not import PyTorch."""

from collections.abc import Callable, Sequence

import numpy as np

from ...blocks.base import RunnerOutput
from ...blocks.schedule import StepSchedule
from ...text.trees import TokenTree, iter_sequences

CLASSIFIER_FILE = "classifier.onnx"


def classify_trees(
    graph: Callable[..., list[np.ndarray]], exported_steps: int, trees: Sequence[TokenTree], schedule: StepSchedule
) -> RunnerOutput:
    if schedule.num_steps != exported_steps:
        raise ValueError(f"The classifier was exported with thinking_steps={exported_steps}, not {schedule.num_steps}.")
    logits = []
    for tree in trees:
        paths = list(iter_sequences(tree.positions))
        for output_index in tree.output_positions:
            path = next(path for path in paths if output_index in path)[: tree.positions[output_index] + 1]
            logits.append(graph(input_ids=tree.tokens[None, path].astype(np.int64))[0][0])
    return RunnerOutput(np.stack(logits), np.full(len(logits), exported_steps))
