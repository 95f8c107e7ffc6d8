"""Speed and memory of ReLIT beside a baseline, on a GPU if there is one.

python -m benchmarks --data DATA/proofwriter [SECTION ...]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, LogitsProcessor, pipeline
from transformers.utils import logging

from relit_hf import ReLITCollator, ReLITConfig, answer, get_relit_model, predict
from relit_hf.autotrain.baselines import IDENTITY_ADAPTER_SETTINGS
from relit_hf.data.dataset import PackedDataset
from relit_hf.data.prepare import apply_text_format, fit_text_format
from relit_hf.data.writers import write_records
from relit_hf.nn.hardware import configure_allocator, get_default_device
from relit_hf.options import DEFAULT_BACKBONE
from relit_hf.problems import generate_problems
from relit_hf.reading import read_split
from relit_hf.rows import Row, to_rows
from relit_hf.text.trees import batch_by_length

from .experiments import RECIPE_DIRECTORY
from .steps import ADAPTER_SETTINGS
from .timing import ProcessResult, measure_interleaved, run_python, time_call

SECTIONS = ("training", "steps", "decoding", "answering", "loading", "growth")
BULK_ROW_COUNT = 400
SAMPLE_ROW_COUNT = 32
TableRows = Iterator[tuple[str, str, str, str]]  # the measure, ReLIT's value, the baseline's value and their ratio


class TokenTimer(LogitsProcessor):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.timestamps.append(time.perf_counter())
        return scores


@dataclass
class SpeedBenchmark:
    """Has a method `measure_SECTION` for each of `SECTIONS`."""

    data_path: str
    backbone_name: str
    output_directory: Path
    adapter_option: str | None

    def run_without_cache(self, *arguments: object) -> ProcessResult:
        """Run Python with an empty feature cache."""
        with tempfile.TemporaryDirectory(dir=self.output_directory) as cache_directory:
            return run_python(*arguments, HF_ASSETS_CACHE=cache_directory)

    def train_adapter(self, data_path: object, name: str, *options: object) -> ProcessResult:
        flags = "--backbone", self.backbone_name, "--data", data_path, "--output", self.output_directory / name
        return self.run_without_cache("-m", "relit_hf", "train", "--preset", "deduction", *flags, *options)

    @cached_property
    def training_result(self) -> ProcessResult:
        return self.train_adapter(self.data_path, "deduction")

    @cached_property
    def adapter_path(self) -> str:
        """A trained `deduction` adapter: the one from `--adapter`, or else that of `training_result`."""
        return self.adapter_option or (self.training_result and str(self.output_directory / "deduction"))

    @cached_property
    def backbone(self) -> Any:
        """A merged LoRA has the backbone's shapes, and so its speed."""
        return AutoModelForCausalLM.from_pretrained(self.backbone_name, dtype=torch.float32).to(get_default_device())

    def measure_training(self) -> TableRows:
        """The whole `relit train` command."""
        quick_result = self.train_adapter(self.data_path, "quick", "--config", RECIPE_DIRECTORY / "quick.yaml")
        for name, result in (("quick", quick_result), ("deduction", self.training_result)):
            scores = json.loads((self.output_directory / name / "config.json").read_text())["evaluation"]
            yield f"`relit train`, {name}", f"{format_cost(result)}, to {scores['accuracy']:.1%}", "", ""

    def measure_steps(self) -> TableRows:
        costs = {}
        for method in (*ADAPTER_SETTINGS, "lora"):
            result = self.run_without_cache("-m", "benchmarks.steps", method, self.data_path, self.backbone_name)
            costs[method] = {"peak_gigabytes": result.peak_gigabytes, **json.loads(result.stdout.splitlines()[-1])}
        for name in ADAPTER_SETTINGS:
            for key, title, unit in (("step_seconds", "One step", "s"), ("peak_gigabytes", "Peak memory", "GB")):
                yield format_row(f"{title} of `{name}`, against LoRA", costs[name][key], costs["lora"][key], unit)

    @torch.no_grad()
    def measure_decoding(self) -> TableRows:
        """Tokens per second after the prompt. A batch repeats one prompt's cache, which saves 15 prefills."""
        configs = [ReLITConfig(**settings) for settings in ADAPTER_SETTINGS.values()]
        models = [self.backbone, *(get_relit_model(self.backbone, config) for config in configs)]
        for prompt_length in (100, 2000):
            input_ids = torch.randint(100, 10_000, (1, prompt_length), generator=torch.Generator().manual_seed(0))
            input_ids = input_ids.to(get_default_device())
            caches = [model(input_ids[:, :-1], logits_to_keep=1).cache for model in models]
            for batch_size in (1, 16):
                for cache in caches:
                    cache.batch_repeat_interleave(batch_size)
                token_count = 4 if batch_size * prompt_length > 10_000 else 8
                measurements = [
                    partial(measure_token_rate, model, cache, input_ids.repeat(batch_size, 1), token_count)
                    for model, cache in zip(models, caches, strict=True)
                ]
                backbone_rate, *adapter_rates = measure_interleaved(measurements, 9, max)
                for name, rate in zip(ADAPTER_SETTINGS, adapter_rates, strict=True):
                    title = f"Decoding `{name}`, batch {batch_size}, after {prompt_length} tokens"
                    yield format_row(title, rate, backbone_rate, "tokens/s")

    @torch.no_grad()
    def measure_answering(self) -> TableRows:
        """In float32. ReLIT's times include tokenization, and the backbone's do not."""
        rows, device = to_rows(read_split(self.data_path, "test")), get_default_device()
        bulk_rows, sample_rows = rows[:BULK_ROW_COUNT], rows[:: len(rows) // SAMPLE_ROW_COUNT][:SAMPLE_ROW_COUNT]
        deduction = AutoModel.from_pretrained(self.adapter_path, dtype="float32").to(device)
        rate = len(rows) / time_call(lambda: predict(deduction, rows))
        backbone_rate = measure_packed_rate(self.backbone, deduction, bulk_rows)
        yield format_row("`predict` with `deduction`, against the packed backbone", rate, backbone_rate, "rows/s")

        residual = get_relit_model(self.backbone, ReLITConfig(**ADAPTER_SETTINGS["residual"]))
        apply_text_format(residual, fit_text_format(residual, rows))
        prompts = [residual.format_prompt(row.question, row.context) for row in sample_rows]
        batch = residual.tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        rate = len(bulk_rows) / time_call(lambda: predict(residual, bulk_rows))
        backbone_rate = len(prompts) / time_call(
            lambda: self.backbone.generate(**batch, max_new_tokens=1, pad_token_id=0)
        )
        yield format_row("`predict` with `residual`, against the unpacked backbone", rate, backbone_rate, "rows/s")

        single_rows = [[row] for row in sample_rows]
        measurements = [
            partial(measure_latency, partial(answer, deduction, halt_threshold=threshold), single_rows)
            for threshold in (None, 1)
        ]
        yield format_row("`answer` with halting, against the full depth", *measure_interleaved(measurements, 7), "ms")

        prompts = [deduction.format_prompt(row.question, row.context) for row in sample_rows]
        latencies = [
            measure_latency(
                pipeline("text-generation", model, tokenizer=deduction.tokenizer, max_new_tokens=1), prompts
            )
            for model in (deduction, self.backbone)
        ]
        yield format_row("`pipeline` with `deduction`, against the backbone", *latencies, "ms")

    def measure_loading(self) -> TableRows:
        """A new process that imports and loads. An adapter includes its tokenizer, so the baseline loads one too."""
        adapter_paths = {"residual": str(self.output_directory / "residual"), "deduction": self.adapter_path}
        model = get_relit_model(self.backbone_name, ReLITConfig(**ADAPTER_SETTINGS["residual"]))
        model.save_pretrained(adapter_paths["residual"])
        backbone_script = (
            f"Model.from_pretrained({self.backbone_name!r}, dtype='float32'); "
            f"AutoTokenizer.from_pretrained({self.backbone_name!r})"
        )
        adapter_scripts = [f"import relit_hf; Model.from_pretrained({path!r})" for path in adapter_paths.values()]

        def time_script(script: str) -> float:
            imports = "from transformers import AutoModelForCausalLM as Model, AutoTokenizer"
            return run_python("-c", f"{imports}; {script}", HF_HUB_OFFLINE="1").seconds

        measurements = [partial(time_script, script) for script in (backbone_script, *adapter_scripts)]
        backbone_seconds, *adapter_seconds = measure_interleaved(measurements, 3)
        for name, seconds in zip(adapter_paths, adapter_seconds, strict=True):
            yield format_row(f"Import and load `{name}`, against the backbone", seconds, backbone_seconds, "s")

    def measure_growth(self) -> TableRows:
        """One epoch of `relit train` on copies of the data, and on generated contexts. The baseline is a tenth."""
        problems = generate_problems(600)
        contexts = list(dict.fromkeys(row["context"] for row in problems))
        rows = read_split(self.data_path, "train").to_list()
        # A numbered first sentence makes each copy's contexts distinct.
        copied_rows = [{**row, "context": f"Copy {index}. {row['context']}"} for index in range(10) for row in rows]

        def make_long_rows(context_count: int) -> list[dict[str, Any]]:
            long_contexts = [" ".join(contexts[start : start + context_count]) for start in range(4)]
            return [{**row, "context": context} for context in long_contexts for row in problems[:12]]

        def train_epoch(records: list[dict[str, Any]]) -> ProcessResult:
            write_records(records, self.output_directory / "rows.jsonl")
            return self.train_adapter(self.output_directory / "rows.jsonl", "growth", "--epochs", 1, "--overwrite")

        workloads = {
            "rows": (copied_rows[: len(rows)], copied_rows),
            "context": (make_long_rows(6), make_long_rows(60)),
        }
        for name, datasets in workloads.items():
            small_run, large_run = map(train_epoch, datasets)
            ratios = large_run.seconds / small_run.seconds, large_run.peak_gigabytes / small_run.peak_gigabytes
            yield (
                f"Ten times the {name}",
                format_cost(large_run),
                format_cost(small_run),
                "{:.1f}, {:.2f}".format(*ratios),
            )


def format_cost(result: ProcessResult) -> str:
    return f"{result.seconds:.0f} s and {result.peak_gigabytes:.2f} GB"


def format_row(title: str, value: float, baseline_value: float, unit: str) -> tuple[str, str, str, str]:
    return title, f"{value:.4g} {unit}", f"{baseline_value:.4g} {unit}", f"{value / baseline_value:.3g}"


def measure_latency(function: Callable[[Any], object], inputs: list[Any]) -> float:
    """Return the mean milliseconds of `function` for one of `inputs`."""
    return 1000 * time_call(lambda: list(map(function, inputs))) / len(inputs)


def measure_packed_rate(backbone: Any, adapter_model: Any, rows: list[Row]) -> float:
    """Return the rows per second of `backbone` on the batches that are packed for `adapter_model`."""
    dataset, collator = PackedDataset(adapter_model, rows), ReLITCollator(adapter_model)
    batches = []
    for indices in batch_by_length(dataset.lengths):
        batch = {
            name: value.to(backbone.device) for name, value in collator([dataset[index] for index in indices]).items()
        }
        batches.append({**batch, "packing": replace(batch["packing"], packed_for=None, sentence_ids=None)})
    model = get_relit_model(backbone, ReLITConfig(**IDENTITY_ADAPTER_SETTINGS))
    return len(rows) / time_call(lambda: [model(**batch) for batch in batches])


def measure_token_rate(model: Any, cache: Any, input_ids: torch.Tensor, token_count: int) -> float:
    timer = TokenTimer()
    options = {"max_new_tokens": token_count, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
    model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), cache=cache, logits_processor=[timer], **options
    )
    cache.crop(-token_count)
    # Other load on the machine only adds time, so the minimum is the most stable statistic.
    return len(input_ids) / min(end - start for start, end in pairwise(timer.timestamps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--data", required=True, help="a directory with train, validation and test splits")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--adapter", help="a `deduction` adapter trained on the data (default: train one)")
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown_sections)!r}, expected one of {', '.join(SECTIONS)}")
    logging.set_verbosity_error()
    configure_allocator()
    with tempfile.TemporaryDirectory() as output_directory:
        benchmark = SpeedBenchmark(args.data, args.backbone, Path(output_directory), args.adapter)
        print("| Measure | ReLIT | Baseline | Ratio |\n|---|---|---|---|")
        for section in args.sections or SECTIONS:
            for cells in getattr(benchmark, f"measure_{section}")():
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
