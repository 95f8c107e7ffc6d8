"""An exported link block: the loop around one graph that encodes and one that runs a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...text.prompt_words import compute_mask_rates
from ...text.trees import TokenTree
from ..base import GraphLoader, RunnerOutput, WordPredictions
from ..halting import find_stopping_rows
from ..schedule import StepSchedule
from .onnx_encoder import CachedEncoder
from .schedule import get_max_steps
from .single_source import find_receive_only_words
from .word_layout import WordLayout, build_word_layout, get_link_kinds, map_words_to_tokens

ENCODER_FILE, STEP_FILE, HEADS_FILE = "read.onnx", "step.onnx", "heads.onnx"


class LinkRunner:
    def __init__(self, config: Any, load_graph: GraphLoader, embed: Callable[..., Any]) -> None:
        self.config, self.embed = config, embed
        self.link_kinds = get_link_kinds(config.sentence_order, config.previous_sentence, config.compare_numbers)
        self.encoder = CachedEncoder(load_graph(ENCODER_FILE))
        self.run_step, self.run_heads = load_graph(STEP_FILE), load_graph(HEADS_FILE)

    def __call__(self, trees: Sequence[TokenTree], schedule: StepSchedule) -> RunnerOutput:
        """Each tree holds one question."""
        prompts = [tree.words for tree in trees if tree.words is not None]
        layout = build_word_layout(prompts, self.link_kinds, find_receive_only_words(prompts, self.config))
        token_ends = np.cumsum([tree.context_length for tree in trees])
        token_ids = [tree.tokens[None, : tree.context_length].astype(np.int64) for tree in trees]
        batches = [np.concatenate(token_ids, axis=1)] if self.config.reads_tokens_alone else token_ids
        x = np.concatenate([self.embed(input_ids=input_ids)[0][0] for input_ids in batches])
        step_inputs, z = self._encode_prompts(prompts, layout, x, np.append(0, token_ends[:-1]))
        z, steps, converged = self._run_loop(step_inputs, z, layout, schedule, prompts)

        word_states = z.reshape(-1, z.shape[-1])[layout.positions]
        last_words = np.cumsum([len(words) for words in prompts]) - 1
        logits, word_logits = self.run_heads(x=x[token_ends - 1], z=word_states[last_words], states=word_states)

        def predict_words() -> WordPredictions:
            if converged.all():
                return WordPredictions(word_logits, None)
            _, deltas = self.run_step(z=z, slots=np.zeros(layout.slots, np.int8), **step_inputs)
            return WordPredictions(word_logits, deltas.ravel()[layout.positions])

        return RunnerOutput(logits, steps, converged, predict_words)

    def _encode_prompts(
        self, prompts: Sequence[np.ndarray], layout: WordLayout, x: np.ndarray, token_starts: np.ndarray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The inputs of every step that have an entry for each chunk, and the initial `z`."""
        pair_words, pair_tokens, pair_weights = map_words_to_tokens(prompts, token_starts)
        first_pairs = np.flatnonzero(np.diff(pair_words, prepend=-1))
        word_states = np.add.reduceat(x[pair_tokens] * pair_weights[:, None], first_pairs)
        is_masked = np.zeros(len(word_states), bool)
        if self.config.common_words is not None:
            keys = np.concatenate([words["key"] for words in prompts])
            is_masked = compute_mask_rates(keys, self.config) >= 1
        step_inputs = self.encoder(word_states, is_masked, layout) | {"writes": layout.writes, "reads": layout.reads}
        return step_inputs, step_inputs.pop("z")

    def _run_loop(
        self,
        step_inputs: dict[str, np.ndarray],
        z: np.ndarray,
        layout: WordLayout,
        schedule: StepSchedule,
        prompts: Sequence[np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's final state, its steps, and whether it converged. A chunk is dropped once all its rows stop."""
        max_steps = get_max_steps(schedule, np.array([words["sentence"][-1] for words in prompts]))
        first_words = np.append(0, np.cumsum([len(words) for words in prompts])[:-1])
        final_z, steps, converged = np.zeros_like(z), np.zeros_like(max_steps), np.ones(len(prompts), bool)
        chunk_indices, chunk_rows, deltas = np.arange(len(z)), layout.row, np.zeros(layout.row.shape, np.float32)
        slots, first_stopping_step = np.zeros(layout.slots, np.int8), min(schedule.answer_steps[0], max_steps.min())
        for step in range(1, schedule.num_steps + 1):
            z, deltas[chunk_indices] = self.run_step(z=z, slots=slots, **step_inputs)
            if step < first_stopping_step:
                continue
            scores = 1 - np.maximum.reduceat(deltas.ravel()[layout.positions], first_words)
            stops, is_converged = find_stopping_rows(schedule, step, scores, max_steps)
            if not (stops := stops & (steps == 0)).any():
                continue
            steps[stops], converged[stops] = step, is_converged[stops]
            stopping_chunks, stopping_words = np.append(stops, False)[chunk_rows].nonzero()
            final_z[chunk_indices[stopping_chunks], stopping_words] = z[stopping_chunks, stopping_words]
            if steps.all():
                break
            active_mask = np.append(steps == 0, False)[chunk_rows].any(1)
            z, chunk_indices, chunk_rows = z[active_mask], chunk_indices[active_mask], chunk_rows[active_mask]
            step_inputs = {name: values[active_mask] for name, values in step_inputs.items()}
        return final_z, steps, converged
