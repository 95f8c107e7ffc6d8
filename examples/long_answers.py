"""Multi-token answers: the adapter thinks before each token, and the trace shows for how many steps."""

import argparse
import random

from transformers import TextStreamer

from relit_hf import ReLITConfig, ReLITTrainer, ReLITTrainingArguments, get_relit_model, trace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--output", default="out")
args = parser.parse_args()

TOWNS = ["Paris", "Rome", "London", "Berlin", "Madrid", "Vienna", "Boston", "Tokyo", "Delhi", "Cairo"]


def generate_routes(context_count, rng):
    """Yield rows with shuffled roads as the context, and the route from a town to the last one as the answer."""
    for _ in range(context_count):
        towns = rng.sample(TOWNS, 5)
        roads = rng.sample([f"{towns[index]} leads to {towns[index + 1]}." for index in range(4)], 4)
        for index in range(4):
            route = ", then ".join(towns[index + 1 :])
            yield {"context": " ".join(roads), "question": f"Where next from {towns[index]}?", "answer": f"{route}."}


*rows, _, _, _, example = reversed(list(generate_routes(2 * args.steps + 4, random.Random(0))))
model = get_relit_model(args.backbone, ReLITConfig(preset="deduction"))
trainer = ReLITTrainer(model, ReLITTrainingArguments(args.output, max_steps=args.steps), train_dataset=rows)
trainer.train()
trainer.save_model()

inputs = model.tokenizer(model.format_prompt(example["question"], example["context"]), return_tensors="pt")
model.generate(**inputs.to(model.device), max_new_tokens=16, streamer=TextStreamer(model.tokenizer))
thinking_trace = trace(model, example["question"], example["context"], max_new_tokens=16)
print(thinking_trace)
thinking_trace.figure().savefig(f"{args.output}/trace.png")
