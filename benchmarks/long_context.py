"""Time and memory of the link block on long contexts, at a fixed number of steps.

python -m benchmarks.long_context ADAPTER

The adapter is one that `relit demo --output ADAPTER` has trained.
"""

import argparse
import random
import resource
from functools import partial

from transformers import AutoModel

from relit_hf import predict
from relit_hf.problems import generate_chains

from .tables import table
from .timing import time_call

THINKING_STEPS = 16
ROUTE_DEPTH = 8


def make_padded_rows(sentence_count: int) -> list[dict[str, str]]:
    """Return a Yes row and a No row about one route, padded with distractor roads."""
    rows = generate_chains(1, depths=[ROUTE_DEPTH])
    roads = rows[0]["context"][:-1].split(". ")
    roads += [f"Town{index} leads to Town{index + 1}" for index in range(sentence_count - len(roads))]
    random.Random(0).shuffle(roads)
    return [{**row, "context": ". ".join(roads) + "."} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("adapter")
    model, table_rows = AutoModel.from_pretrained(parser.parse_args().adapter), []
    for sentence_count in (100, 1000, 10_000):
        rows = make_padded_rows(sentence_count)
        seconds = min(time_call(partial(predict, model, rows[:1], thinking_steps=THINKING_STEPS)) for _ in range(3))
        yes_probabilities = [
            f"{prediction.probabilities['Yes']:.4f}"
            for prediction in predict(model, rows, thinking_steps=THINKING_STEPS)
        ]
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
        table_rows.append([f"{sentence_count:,}", f"{seconds:.2f}", f"{peak_gigabytes:.2f}", *yes_probabilities])
    print(table(["Sentences", "Seconds", "Peak GB", "P(Yes) with a route", "P(Yes) without"], table_rows))


if __name__ == "__main__":
    main()
