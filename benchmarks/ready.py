"""The pretrained adapter and baselines on tasks that none was trained on, and the table of docs/ready.md.

python -m benchmarks.ready [--data DIRECTORY] [--only MODEL] [--max-rows N]

Each finished model is a line of the results file and is not run again. For a new adapter, delete its line.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from relit_hf import READY_ADAPTER, ReLITForCausalLM, answer
from relit_hf.nn.hardware import has_fast_bfloat16
from relit_hf.pretrained import abstention
from relit_hf.pretrained.verification import Verification
from relit_hf.reading import stream_split
from relit_hf.rows import Row, to_rows

from .evidence import configure_benchmark_process
from .records import Record
from .tables import table

BENCHMARK_DIRECTORY = Path(__file__).parent
RESULTS_PATH, POLICIES_PATH = (
    BENCHMARK_DIRECTORY / "results" / "ready.jsonl",
    BENCHMARK_DIRECTORY / "data" / "policies_{}.jsonl",
)
TASKS = (
    "everyday",
    "policies",
    "proofwriter",
    "prontoqa",
    "prosqa",
    "chains",
    "proofwriter_d5",
    "misleading",
    "informal",
    "folio",
    "or_sharc",
    "pararules",
    "taxinli",
)
LOCAL_TASKS = ("policies", "misleading", "informal")
ADAPTER_NAME, BASELINE_ROWS, PROMPT_ROWS, TIMED_ROWS = "pretrained adapter", 50, 40, 20
RATE_TITLES = {
    "right": "Right",
    "unsure": "Unsure",
    "wrong_verdict": "Wrong True or False",
    "wrong_unknown": "Wrong Unknown",
    "supplied": "From the verifier alone",
}
NLI_LABELS = {"entailment": "True", "contradiction": "False", "neutral": "Unknown"}
# Each prompt has its words for True, False and Unknown.
PROMPTS = [
    ("{context}\n\nQuestion: {question}\nAnswer true, false or unknown.", ("true", "false", "unknown")),
    ("{context}\n\nBased on this, can we conclude: {question}\nAnswer yes, no or maybe.", ("yes", "no", "maybe")),
    (
        "Premise: {context}\nHypothesis: {question}\nIs this entailment, contradiction or neutral?",
        tuple(NLI_LABELS),
    ),
]
# From a row and a prompt's number to the scores of True, False and Unknown.
Scorer = Callable[[Row, int], list[float]]


def convert_to_open_world(task: str, row: Row) -> Row:
    """The row with the pretrained adapter's labels. ParaRules states no denials, so what it cannot prove is unknown."""
    if task == "pararules" and (row.answer == "True") == (" not " in row.question):
        return replace(row, answer="Unknown")
    return replace(row, answer=NLI_LABELS.get(row.answer or "", row.answer))


def load_rows(data_directory: Path, task: str) -> list[Row]:
    source = str(BENCHMARK_DIRECTORY / "data" / f"{task}_test.jsonl" if task in LOCAL_TASKS else data_directory / task)
    return [convert_to_open_world(task, row) for row in to_rows(list(stream_split(source, None)))]


def load_baseline(name: str) -> tuple[Scorer, int]:
    """The model's scorer, and the number of prompts that it can take."""
    tokenizer, dtype = AutoTokenizer.from_pretrained(name), torch.bfloat16 if has_fast_bfloat16() else torch.float32
    if "mnli" in name:
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)

        def score_classes(row: Row, prompt: int) -> list[float]:
            question = ("{}", "It is true that {}")[prompt].format(row.question)
            logits = model(**tokenizer(row.context, question, truncation="only_first", return_tensors="pt")).logits
            return [logits[0, model.config.label2id[label]].item() for label in NLI_LABELS]

        return score_classes, 2
    is_chat = bool(tokenizer.chat_template)
    model = (AutoModelForCausalLM if is_chat else AutoModelForSeq2SeqLM).from_pretrained(name, dtype=dtype)

    def score_completions(row: Row, prompt: int) -> list[float]:
        template, words = PROMPTS[prompt]
        text = template.format(context=row.context, question=row.question)
        if is_chat:
            turn = [{"role": "user", "content": text}]
            inputs = {**tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")}
            inputs["logits_to_keep"] = 1
        else:
            inputs = {**tokenizer(text, return_tensors="pt"), "decoder_input_ids": torch.zeros(1, 1, dtype=torch.long)}
        logits = model(**inputs).logits[0, -1]
        first_token_ids = [
            [tokenizer.encode(text, add_special_tokens=False)[0] for text in (word, word.title())] for word in words
        ]
        return [logits[tokens].max().item() for tokens in first_token_ids]

    return score_completions, len(PROMPTS)


@torch.no_grad()
def run_baseline(name: str, data_directory: Path) -> Record:
    """A baseline may give only the labels that a task has. Its prompt is the best on the policies' validation rows."""
    scorer, prompt_count = load_baseline(name)

    def predict_labels(rows: Sequence[Row], prompt: int) -> list[str]:
        labels = {row.answer for row in rows}
        scores = [dict(zip(NLI_LABELS.values(), scorer(row, prompt), strict=True)) for row in rows]
        return [max((label for label in score if label in labels), key=score.__getitem__) for score in scores]

    validation = to_rows(list(stream_split(str(POLICIES_PATH).format("validation"), None)))[:PROMPT_ROWS]
    best_prompt = max(
        range(prompt_count), key=lambda prompt: compute_rates(validation, predict_labels(validation, prompt))["right"]
    )
    scores = {}
    for task in TASKS[: TASKS.index("misleading")]:
        rows = load_rows(data_directory, task)
        rows = random.Random(0).sample(rows, BASELINE_ROWS) if len(rows) > 100 else rows
        scores[task] = compute_rates(rows, predict_labels(rows, best_prompt))
    return {
        "prompt": best_prompt,
        "scores": scores,
        "seconds": measure_latency(lambda row: scorer(row, best_prompt), data_directory),
    }


@contextmanager
def record_supplied_answers() -> Iterator[list[bool]]:
    """Yield a list that gets, for each row, whether the verifier's answer replaces the network's."""
    supplied_flags, find_proved_answer = list[bool](), abstention.find_proved_answer

    def record_answer(verification: Verification, proposed_answer: str) -> str | None:
        proved_answer = find_proved_answer(verification, proposed_answer)
        supplied_flags.append(proved_answer not in (None, proposed_answer))
        return proved_answer

    with patch.object(abstention, "find_proved_answer", record_answer):
        yield supplied_flags


def run_adapter(data_directory: Path, max_rows: int | None) -> Record:
    model = ReLITForCausalLM.from_pretrained(READY_ADAPTER)
    scores = {}
    for task in TASKS:
        rows = load_rows(data_directory, task)
        rows = random.Random(0).sample(rows, max_rows) if max_rows and len(rows) > max_rows else rows
        with record_supplied_answers() as supplied_flags:
            scores[task] = compute_rates(rows, answer(model, rows))
        scores[task]["supplied"] = fmean(supplied_flags)
    return {"scores": scores, "seconds": measure_latency(lambda row: answer(model, [row]), data_directory)}


def compute_rates(rows: Sequence[Row], answers: Sequence[str]) -> dict[str, float]:
    right = fmean(text == row.answer for text, row in zip(answers, rows, strict=True))
    unsure = fmean(text == "Unsure" for text in answers)
    wrong_verdict = fmean(
        text in ("True", "False") and text != row.answer for text, row in zip(answers, rows, strict=True)
    )
    wrong_unknown = max(0, 1 - right - unsure - wrong_verdict)
    rates = {"right": right, "unsure": unsure, "wrong_verdict": wrong_verdict, "wrong_unknown": wrong_unknown}
    return {"rows": len(rows), **rates}


def measure_latency(answer_one: Callable[[Row], object], data_directory: Path) -> float:
    """The median time for one row of the policies on its own."""
    times = []
    for row in load_rows(data_directory, "policies")[:: 100 // TIMED_ROWS]:
        start = time.perf_counter()
        answer_one(row)
        times.append(time.perf_counter() - start)
    return median(times)


def read_records() -> dict[str, Record]:
    lines = RESULTS_PATH.read_text(encoding="utf-8").splitlines() if RESULTS_PATH.exists() else []
    return {record["model"]: record for record in map(json.loads, lines)}


def format_table(records: dict[str, Record]) -> str:
    adapter_record, baseline_records = (
        records[ADAPTER_NAME],
        [record for name, record in records.items() if name != ADAPTER_NAME],
    )
    rows: list[list[object]] = [
        [
            f"`{task}`",
            f"{rates['rows']:,}",
            *(f"{100 * rates[name]:.1f}" for name in RATE_TITLES),
            *(
                f"{100 * baseline['scores'][task]['right']:.0f}" if task in baseline["scores"] else ""
                for baseline in baseline_records
            ),
        ]
        for task, rates in adapter_record["scores"].items()
    ]
    if "seconds" in adapter_record:  # a record from a loaded machine has no latency
        times = [f"{1000 * record['seconds']:,.0f}" for record in (adapter_record, *baseline_records)]
        rows.append(["One answer, ms", "", times[0], *[""] * (len(RATE_TITLES) - 1), *times[1:]])
    return table(
        [
            "Task",
            "Rows",
            *RATE_TITLES.values(),
            *(record["model"].split("/")[1] for record in baseline_records),
        ],
        rows,
    )


def main() -> None:
    models = (ADAPTER_NAME, "google/flan-t5-base", "facebook/bart-large-mnli", "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="has a directory for each task; without it nothing is run")
    parser.add_argument("--only", nargs="+", choices=models, default=models, metavar="MODEL")
    parser.add_argument("--max-rows", type=int, help="the size of the random sample of each task for the adapter")
    args = parser.parse_args()
    configure_benchmark_process()
    for name in [model for model in args.only if model not in read_records()] if args.data else ():
        record = run_adapter(args.data, args.max_rows) if name == ADAPTER_NAME else run_baseline(name, args.data)
        with RESULTS_PATH.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"model": name, "threads": torch.get_num_threads(), **record}) + "\n")
    if ADAPTER_NAME in read_records():
        print(format_table(read_records()))


if __name__ == "__main__":
    main()
