"""The peer of the benchmarks: PEFT's LoRA of rank 16 on all linear layers."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, set_seed

from relit_hf import ReLITConfig, ReLITTrainer, ReLITTrainingArguments, get_relit_model
from relit_hf.rows import Row

TUNING_UPDATES = 50
# The peer trains inside a frozen, minimal adapter that adds zero, and so has our packing and sampled softmax.
IDLE_ADAPTER = {"readout": "residual", "block_type": "feedforward", "taps": [0], "width": 8, "halting": False}
IDLE_ADAPTER |= {"thinking_steps": 1, "dropout": 0.0}


def create_lora_trainer(
    backbone: str, train_rows: list[Row], output_directory: Path, training: dict[str, Any]
) -> ReLITTrainer:
    """`training` has fields of `ReLITTrainingArguments`, including `seed`."""
    set_seed(training["seed"])
    lora_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    lm = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    model = get_relit_model(get_peft_model(lm, lora_config), ReLITConfig(**IDLE_ADAPTER))
    model.adapter.requires_grad_(False)
    model.adapter.fit_statistics = lambda *_: None  # the idle adapter must not add to the peer's time
    arguments = ReLITTrainingArguments(
        str(output_directory), optim="adamw_torch", weight_decay=0.0, validation_share=0, **training
    )
    trainer = ReLITTrainer(model, arguments, train_dataset=train_rows)
    trainer.remove_callback(PrinterCallback)
    return trainer
