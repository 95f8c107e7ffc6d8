"""The calls that users make, with the default adapter and with PEFT's LoRA, on short and long inputs.

python -m benchmarks.interfaces [--backbone ID] [--long-tokens N]

Each method runs in its own process, in float32 on one CPU thread. The times are CPU seconds.
"""

import argparse
import gc
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, pipeline

from relit_hf import get_relit_model
from relit_hf.options import DEFAULT_BACKBONE

from .tables import table

SHORT_TOKENS, NEW_TOKENS = 32, 8
GENERATION_OPTIONS = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}


@contextmanager
def record_time(results: dict[str, float], name: str) -> Iterator[None]:
    start_time = time.process_time()
    yield
    results[name] = time.process_time() - start_time


def create_model(method: str, backbone: str) -> Any:
    if method == "relit":
        return get_relit_model(backbone, dtype=torch.float32)
    lora_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32), lora_config)


def train_one_step(model: Any, token_ids: list[int], output_directory: str) -> None:
    args = TrainingArguments(output_directory, max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    trainer = Trainer(model, args, train_dataset=[{"input_ids": token_ids, "labels": token_ids}])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def measure_method(method: str, backbone: str, long_token_count: int) -> dict[str, float]:
    torch.set_num_threads(1)
    results: dict[str, float] = {}
    tokenizer, generator = AutoTokenizer.from_pretrained(backbone), torch.Generator().manual_seed(0)
    inputs = [torch.randint(100, 10_000, (1, count), generator=generator) for count in (SHORT_TOKENS, long_token_count)]
    with tempfile.TemporaryDirectory() as directory:
        with record_time(results, "Load and wrap the backbone, s"):
            model = create_model(method, backbone)
        train_one_step(model, inputs[0][0, :2].tolist(), directory)  # imports and one-time probes
        for input_ids in inputs:
            with record_time(results, f"A `Trainer` step on {input_ids.numel():,} tokens, s"):
                train_one_step(model, input_ids[0].tolist(), directory)
        results["Peak memory until then, GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        with record_time(results, "`save_pretrained`, s"):
            model.save_pretrained(directory)
        del model
        gc.collect()
        with record_time(results, "`from_pretrained`, s"):
            auto_class = AutoModelForCausalLM if method == "relit" else AutoPeftModelForCausalLM
            model = auto_class.from_pretrained(directory, dtype=torch.float32)
    for input_ids in inputs:
        with record_time(results, f"`generate` {NEW_TOKENS} tokens after {input_ids.numel():,}, s"):
            model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **GENERATION_OPTIONS)
    generate_text = pipeline("text-generation", model, tokenizer=tokenizer)
    with record_time(results, f"`pipeline`, {NEW_TOKENS} tokens after a short question, s"):
        generate_text("What is a latent space?", **GENERATION_OPTIONS)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--long-tokens", type=int, default=1024)
    args = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as worker:
        results, lora_results = (
            worker.submit(measure_method, method, args.backbone, args.long_tokens).result()
            for method in ("relit", "lora")
        )
    rows = [
        [name, f"{value:.3g}", f"{lora_results[name]:.3g}", f"{value / lora_results[name]:.2f}"]
        for name, value in results.items()
    ]
    print(table(["Call", "`general`", "LoRA", "Ratio"], rows))


if __name__ == "__main__":
    main()
