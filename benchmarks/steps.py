"""Time the training steps of one method. Each method runs in its own process, so that its peak memory can be read.

python -m benchmarks.steps METHOD DATA BACKBONE
"""

import argparse
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

from relit_hf import ReLITTrainer
from relit_hf.autotrain.baselines import Baselines
from relit_hf.autotrain.recipes import Recipe
from relit_hf.nn.hardware import configure_allocator
from relit_hf.reading import read_split
from relit_hf.rows import Row, to_rows

ROW_COUNT = 1600  # about 100 contexts of ProofWriter
TRAINING_SETTINGS = {"per_device_train_batch_size": 8, "validation_share": 0, "disable_tqdm": True}
ADAPTER_SETTINGS: dict[str, dict[str, Any]] = {
    "general": {"preset": "general"},
    "residual": {"preset": "general", "readout": "residual", "block_type": "attention"},
    "deduction": {"preset": "deduction"},
}


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.timestamps.append(time.perf_counter())


def measure_step_seconds(trainer: Trainer) -> float:
    timer = StepTimer()
    trainer.add_callback(timer)
    trainer.train()
    return median(end - start for start, end in pairwise(timer.timestamps))


def create_unpacked_trainer(lora_trainer: ReLITTrainer, rows: list[Row]) -> Trainer:
    """The usual LoRA set-up: one question in each sequence, and full-vocabulary logits at every position."""
    model, examples = lora_trainer.model, []
    for row in rows[::17]:
        prompt_ids = model.tokenizer.encode(model.format_prompt(row.question, row.context))
        answer_ids = [*model.tokenizer.encode(f" {row.answer}"), model.tokenizer.eos_token_id]
        examples.append({"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids})
    shared_names = ("output_dir", "per_device_train_batch_size", "max_steps", "bf16", "use_cpu", "disable_tqdm")
    args = TrainingArguments(**{name: getattr(lora_trainer.args, name) for name in shared_names}, save_strategy="no")
    return Trainer(model.unload(), args, DataCollatorForSeq2Seq(model.tokenizer), examples)


def create_trainer(method: str, rows: list[Row], backbone: str, output_directory: Path) -> Trainer:
    if method in ADAPTER_SETTINGS:
        settings = {**ADAPTER_SETTINGS[method], **TRAINING_SETTINGS, "backbone": backbone, "num_train_epochs": 5}
        return Recipe.from_settings(settings).create_trainer(rows, None, output_directory)
    baselines = Baselines(Recipe.from_settings({"preset": "deduction", "backbone": backbone}), rows, None, [])
    max_steps = 30 if torch.cuda.is_available() else 6
    trainer = baselines.create_lora_trainer(output_directory, max_steps=max_steps, **TRAINING_SETTINGS)
    return trainer if method == "lora" else create_unpacked_trainer(trainer, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=[*ADAPTER_SETTINGS, "lora", "lora-unpacked"])
    parser.add_argument("data", help="a directory with a train split")
    parser.add_argument("backbone")
    args = parser.parse_args()
    configure_allocator()
    rows = to_rows(read_split(args.data, "train"))[:ROW_COUNT]
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = create_trainer(args.method, rows, args.backbone, Path(output_directory))
        costs = {"step_seconds": measure_step_seconds(trainer)}
    if torch.cuda.is_available():
        costs["peak_gigabytes"] = torch.cuda.max_memory_allocated() / 1e9
    print(json.dumps(costs))


if __name__ == "__main__":
    main()
