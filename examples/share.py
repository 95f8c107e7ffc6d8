"""Train an adapter, push it to the Hub and load it again. Log in first with `hf auth login`."""

import argparse

from transformers import AutoModel, pipeline

from relit_hf import ReLITConfig, ReLITTrainer, ReLITTrainingArguments, get_relit_model
from relit_hf.problems import generate_problems

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("repository", help="such as your-name/logic; it is created as private")
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--output", default="out")
args = parser.parse_args()

model = get_relit_model(args.backbone, ReLITConfig(preset="deduction"))
arguments = ReLITTrainingArguments(args.output, max_steps=args.steps)
ReLITTrainer(model, arguments, train_dataset=generate_problems(3 * args.steps)).train()
model.push_to_hub(args.repository, private=True)

model = AutoModel.from_pretrained(args.repository)
prompt = model.format_prompt("Bob is kind.", "Bob is red. If someone is red then they are kind.")
print(pipeline("text-generation", model, tokenizer=model.tokenizer)(prompt)[0]["generated_text"])
