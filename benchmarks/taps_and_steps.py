"""An ablation of feature layers (embeddings, or also a deeper layer) and thinking steps (one or eight).

python -m benchmarks.taps_and_steps --data DIRECTORY/pararules

Each cell trains a new block with the pretrained adapter's config: on that data set, and on generated rows, of
which the test rows have held-out templates. Rows with unreadable sentences are left out.
"""

import argparse
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from relit_hf import answer
from relit_hf.autotrain.recipes import Recipe
from relit_hf.options import DEFAULT_BACKBONE
from relit_hf.pretrained.word_roles import UNREAD
from relit_hf.reading import stream_split
from relit_hf.rows import Row, to_rows
from scripts.train_logic_adapter.train import CONFIG, get_word_vocabulary, make_rows

from .evidence import configure_benchmark_process
from .tables import table

UPDATE_COUNT, BATCH_SIZE, GENERATED_ROW_COUNT, TEST_ROW_COUNT = 600, 16, 4800, 1000


def measure_accuracy(train_rows: list[Row], test_rows: Sequence[Row], taps: list[int], steps: int) -> str:
    settings = {
        "taps": taps,
        "thinking_steps": steps,
        "max_steps": UPDATE_COUNT,
        "per_device_train_batch_size": BATCH_SIZE,
    }
    recipe = Recipe.from_settings(CONFIG | settings | {"validation_share": 0, "disable_tqdm": True})
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = recipe.create_trainer(train_rows, None, Path(output_directory))
        trainer.train()
    predictions = answer(trainer.model, test_rows, thinking_steps=steps)
    correct_count = sum(text == row.answer for text, row in zip(predictions, test_rows, strict=True))
    return f"{100 * correct_count / len(test_rows):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--layer", type=int, default=6)
    data_directory, layer = (args := parser.parse_args()).data, args.layer
    configure_benchmark_process()
    vocabulary = get_word_vocabulary(AutoTokenizer.from_pretrained(DEFAULT_BACKBONE))
    prose = ["Not a rule at all"]

    def generate_readable_rows(row_count: int, held_out_rate: float, seed: int) -> list[Row]:
        rows = make_rows(vocabulary, prose, 2 * row_count, held_out_rate, seed)
        return [row for row in rows if UNREAD not in row.word_labels][:row_count]

    train_rows, test_rows = (to_rows(list(stream_split(data_directory, split))) for split in ("train", "test"))
    held_out_rows = [replace(row, word_labels=()) for row in generate_readable_rows(TEST_ROW_COUNT, 1, seed=0)]
    tasks = {
        f"`{Path(data_directory).name}`": (train_rows, random.Random(0).sample(test_rows, TEST_ROW_COUNT)),
        "Held-out wordings": (generate_readable_rows(GENERATED_ROW_COUNT, 0, 1), held_out_rows),
    }
    table_rows: list[list[object]] = []
    for name, rows in tasks.items():
        for title, taps in (("Embeddings", [0]), (f"Embeddings and layer {layer}", [0, layer])):
            table_rows.append([name, title, *(measure_accuracy(*rows, taps, steps) for steps in (1, 8))])
            print(table(["Rows", "Taps", "1 step", "8 steps"], table_rows), flush=True)


if __name__ == "__main__":
    main()
