"""The scores after each thinking step, from one teacher-forced pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..blocks.halting import find_halting_steps
from ..data.collator import ReLITCollator
from ..data.dataset import PackedDataset
from ..modeling_relit import ReLITForCausalLM
from ..options import DEFAULT_THINKING, ThinkingOptions
from ..text.trees import IGNORE_INDEX, batch_by_length
from .metrics import compute_majority_rate


@dataclass
class StepScores:
    """Scores for each step and answer token. Greedy decoding reproduces an answer if all its tokens are correct."""

    predicted: Tensor  # (steps, tokens): the top token's index among those that the adapter may generate
    correct: Tensor  # (steps, tokens)
    losses: Tensor  # (steps, tokens): NaN for a token that the adapter may not generate
    halt_probabilities: Tensor  # (steps, tokens)
    row_of_token: Tensor  # (tokens,)
    answers: Sequence[str]  # of all rows, including those outside the labels, which are never correct
    answer_steps: Sequence[int]
    threshold: float | None  # the halting threshold of this pass
    settled: Tensor  # (tokens,): False where the link block did not converge
    logits: Tensor | None = None  # (steps, tokens, answer vocabulary), with `keep_logits`
    targets: Tensor | None = None  # (tokens,): indices into the answer vocabulary

    def get_halting_steps(self, threshold: float | None) -> Tensor:
        """The step at which each token halts under `threshold`."""
        return torch.from_numpy(find_halting_steps(self.halt_probabilities.numpy(), self.answer_steps, threshold))

    def get_correct_tokens(self, steps: Tensor | int) -> Tensor:
        """Whether each token is correct at `steps`: one step for each token, or one for all."""
        return self.correct[steps - 1, torch.arange(len(self.row_of_token))]

    def get_correct_rows(self, steps: Tensor | int) -> Tensor:
        rows, tokens = torch.zeros(len(self.answers)), self.get_correct_tokens(steps).float()
        return rows.scatter_reduce(0, self.row_of_token, tokens, "amin", include_self=False).bool()

    def compute_accuracy(self, steps: Tensor | int) -> float:
        return int(self.get_correct_rows(steps).sum()) / len(self.answers)

    @property
    def loss(self) -> float:
        """The mean cross-entropy of the answer tokens at the last step, whether or not they halt earlier."""
        return self.losses[-1].nanmean().item()

    def compute_accuracy_by_steps(self) -> dict[int, float]:
        return {step: self.compute_accuracy(step) for step in range(1, len(self.correct) + 1)}

    def summarize(self, threshold: float | None = None) -> dict[str, float]:
        """The scores with halting at `threshold`, or by default at the threshold of this pass."""
        steps = self.get_halting_steps(self.threshold if threshold is None else threshold)
        return {
            "loss": self.loss,
            "accuracy": self.compute_accuracy(steps),
            "majority": compute_majority_rate(self.answers),
            "examples": len(self.answers),
            "mean_steps": steps.float().mean().item(),
        }


@torch.no_grad()
def score_steps(
    model: ReLITForCausalLM,
    dataset: PackedDataset,
    thinking: ThinkingOptions = DEFAULT_THINKING,
    progress: bool = False,
    keep_logits: bool = False,
) -> StepScores:
    """Run `dataset` with teacher forcing, and record the scores after every step."""
    base_model, collate = model.model, ReLITCollator(model)
    batch_results, row_of_token, converged, all_targets = [], [], [], []
    for indices in tqdm(list(batch_by_length(dataset.lengths)), "Scoring", unit="batch", disable=not progress):
        batch = {name: value.to(model.device) for name, value in collate([dataset[index] for index in indices]).items()}
        targets, vocabulary = batch.pop("labels"), batch.pop("vocabulary", None)
        del batch["shift_labels"]
        output, _ = base_model.run_adapter(**batch, thinking=thinking, record_all_steps=True)
        is_output = batch["logits_to_keep"].to(output.loop.steps.device) >= 0
        targets = targets.to(is_output.device)[is_output]
        step_results = []
        for step in range(1, len(output.loop.states)):
            logits = base_model.compute_logits(output.get_answer_state(step), output, vocabulary, is_output)
            halt_logit = model.adapter.compute_halting_logits(output, step, is_output)
            loss = F.cross_entropy(logits.float(), targets, reduction="none")
            loss = loss.masked_fill(targets == IGNORE_INDEX, torch.nan)
            halt_probability = torch.zeros_like(loss) if halt_logit is None else halt_logit.sigmoid()
            predicted = logits.argmax(-1)
            results = torch.stack([predicted, predicted == targets, loss, halt_probability])
            step_results.append(torch.cat([results, logits.T.float()]) if keep_logits else results)
        batch_results.append(torch.stack(step_results, dim=1).cpu())
        all_targets.append(targets.cpu())
        converged.append((is_output if output.loop.converged is None else output.loop.converged)[is_output].cpu())
        for pack in (dataset.packs[index] for index in indices):
            row_of_token += np.repeat(pack.row_indices, pack.output_counts).tolist()
    # A batch that converged earlier repeats its last scores.
    max_steps = max(results.shape[1] for results in batch_results)
    predicted, correct, losses, halt_probabilities, *label_logits = torch.cat(
        [results[:, torch.arange(max_steps).clamp(max=results.shape[1] - 1)] for results in batch_results], 2
    )
    answers = [row.answer or "" for row in dataset.all_rows]
    steps = [*(step for step in output.schedule.answer_steps if step < max_steps), max_steps]
    token_scores = predicted.long(), correct.bool(), losses, halt_probabilities, torch.tensor(row_of_token)
    logits_and_targets = (torch.stack(label_logits, dim=-1), torch.cat(all_targets)) if keep_logits else (None, None)
    threshold = output.schedule.halt_threshold
    return StepScores(*token_scores, answers, steps, threshold, torch.cat(converged), *logits_and_targets)
