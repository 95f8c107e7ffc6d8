"""A LoRA script with one line changed: the stock Trainer, AdamW and a stock collator.

With --packed it uses ReLIT's collator instead, which packs shared contexts and caches the backbone's features.
"""

import argparse

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from relit_hf import ReLITCollator, ReLITConfig, evaluate_model, get_relit_model, pack_dataset
from relit_hf.problems import generate_problems
from relit_hf.reading import read_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", help="a directory with train and validation splits; by default, generated problems")
parser.add_argument("--packed", action="store_true")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--output", default="out")
args = parser.parse_args()

if args.data:
    train_rows, validation_rows = read_split(args.data, "train"), read_split(args.data, "validation")
else:
    split_sizes = args.steps, args.steps // 20 + 1
    train_rows, validation_rows = (Dataset.from_list(generate_problems(size, seed=size)) for size in split_sizes)

tokenizer = AutoTokenizer.from_pretrained(args.backbone)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.backbone, dtype="float32")
model = get_relit_model(model, ReLITConfig(preset="deduction" if args.packed else "general"))  # not get_peft_model
model.print_trainable_parameters()


def tokenize_row(row):
    prompt_ids = tokenizer(model.format_prompt(row["question"], row["context"])).input_ids
    answer_ids = [*tokenizer(f" {row['answer']}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids}


if args.packed:
    dataset, collator = pack_dataset(model, train_rows), ReLITCollator(model)
else:
    dataset = train_rows.map(tokenize_row, remove_columns=train_rows.column_names)
    collator = DataCollatorForSeq2Seq(tokenizer)

arguments = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.learning_rate,
    warmup_steps=0.05,
    save_strategy="no",
    bf16=args.bf16,
    use_cpu=not torch.accelerator.is_available(),
)
trainer = Trainer(model, arguments, collator, dataset)
trainer.train()
trainer.save_model()
print(f"Validation accuracy: {evaluate_model(model, validation_rows)['accuracy']:.1%}")
