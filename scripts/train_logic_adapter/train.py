"""Train the pretrained adapter on rounds of newly generated rows, then calibrate it on held-out templates."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, set_seed

from relit_hf.configuration_relit import ReLITConfig
from relit_hf.data.dataset import PackedDataset
from relit_hf.evaluation.calibration import record_validation
from relit_hf.factory import get_relit_model
from relit_hf.modeling_relit import ReLITForCausalLM
from relit_hf.pretrained.word_roles import OPEN, UNREAD
from relit_hf.rows import Row
from relit_hf.text.english import LEMMAS
from relit_hf.training.arguments import ReLITTrainingArguments
from relit_hf.training.trainer import ReLITTrainer

from .generator import generate_rows
from .lexicon import Lexicon

CONFIG: dict[str, Any] = {
    "preset": "links",
    "stemmer": LEMMAS,
    "compare_numbers": True,
    "previous_sentence": True,
    "hide_rare_words": False,
    "width": 64,
    "reading_width": 96,
    "reading_layers": 3,
    "thinking_steps": 8,
    "min_thinking_steps": 6,
    "overthink_rate": 0.1,
    "halt_threshold": 0.9,  # as accurate as the default, in an eighth fewer steps
}
TRAINING: dict[str, Any] = {"per_device_train_batch_size": 32, "weight_decay": 0.05, "warmup_steps": 20}
TRAINING |= {"lr_scheduler_type": "constant_with_warmup", "num_train_epochs": 1, "validation_share": 0}
LEARNING_RATE, DECAY_SHARE = 3e-3, 0.6
ROUNDS, ROWS_PER_ROUND, VALIDATION_ROWS = 16, 16_000, 2000
# Model-written distractor sentences. Their words are labeled as unread.
PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").splitlines()
HELD_OUT_RATE = 0.15  # of the validation rows' sentences


def get_word_vocabulary(tokenizer: Any) -> tuple[str, ...]:
    """The words that are one token each, in the order of their ids, which is about that of their frequency."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return tuple(text[1:] for text in texts if text[:1] == " " and text[1:].isalpha())


_get_lexicon = cache(Lexicon)


def make_rows(
    vocabulary: tuple[str, ...], prose: list[str], row_count: int, held_out_rate: float, seed: int
) -> list[Row]:
    return list(islice(generate_rows(_get_lexicon(vocabulary), prose, seed, held_out_rate), row_count))


def train_round(model: ReLITForCausalLM, rows: list[Row], round_index: int, round_count: int) -> float:
    """One pass over `rows`. Returns the loss."""
    learning_rate = LEARNING_RATE * min(1, (1 - (round_index + 0.5) / round_count) / DECAY_SHARE)
    with tempfile.TemporaryDirectory() as output_directory:
        args = ReLITTrainingArguments(
            output_dir=output_directory, learning_rate=learning_rate, disable_tqdm=True, **TRAINING
        )
        trainer = ReLITTrainer(model, args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        return trainer.train().training_loss


def calibrate_adapter(model: ReLITForCausalLM, validation_rows: list[Row]) -> None:
    """Fit the temperature, enable abstention, and record the scores, which count Unsure as an error."""
    if len({ids[0] for ids in model.config.answer_label_ids or ()}) < 4:
        raise ValueError("This tokenizer does not begin True, False, Unknown and Unsure with four different tokens.")
    model.config.training_run = None  # it would describe the last round alone
    readable_rows = [
        replace(row, word_labels=()) for row in validation_rows if not {UNREAD, OPEN} & set(row.word_labels)
    ]
    for says_unsure in (False, True):
        model.config.says_unsure = says_unsure
        record_validation(model, PackedDataset(model, readable_rows), calibrate=False)


def train_logic_adapter(backbone: str, output: Path, round_count: int = ROUNDS) -> None:
    """The adapter is saved after each round. A second process generates the next round's rows meanwhile."""
    set_seed(0)
    model = get_relit_model(backbone, ReLITConfig(**CONFIG))
    vocabulary = get_word_vocabulary(model.tokenizer)
    held_out_prose, prose = PROSE[::10], [sentence for index, sentence in enumerate(PROSE) if index % 10]
    make_round_rows = partial(make_rows, vocabulary, prose, ROWS_PER_ROUND, 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        next_rows_future = worker.submit(make_round_rows, 1)
        for round_index in range(1, round_count + 1):
            rows = next_rows_future.result()
            next_rows_future = (
                worker.submit(make_round_rows, round_index + 1) if round_index < round_count else next_rows_future
            )
            loss = train_round(model, rows, round_index - 1, round_count)
            print(f"Round {round_index} of {round_count}: loss {loss:.3f}", file=sys.stderr)
            model.save_pretrained(output)
    calibrate_adapter(model, make_rows(vocabulary, held_out_prose, VALIDATION_ROWS, HELD_OUT_RATE, seed=0))
    model.save_pretrained(output)
