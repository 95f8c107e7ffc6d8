"""Train a LoRA and the adapter together. Both are saved and reloaded."""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from relit_hf import ReLITConfig, ReLITTrainer, ReLITTrainingArguments, answer, get_relit_model
from relit_hf.problems import generate_problems

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--output", default="out")
args = parser.parse_args()

backbone = AutoModelForCausalLM.from_pretrained(args.backbone, dtype="float32")
# The adapter reads layer 2, so a LoRA on later layers would get no gradient.
lora_config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], layers_to_transform=[0, 1], task_type="CAUSAL_LM")
model = get_relit_model(get_peft_model(backbone, lora_config), ReLITConfig(preset="deduction", taps=[0, 2]))
model.print_trainable_parameters()

arguments = ReLITTrainingArguments(args.output, max_steps=args.steps)
trainer = ReLITTrainer(model, arguments, train_dataset=generate_problems(3 * args.steps))
trainer.train()
trainer.save_model()

model = AutoModel.from_pretrained(args.output)
print(*answer(model, "Bob is kind.", context="Bob is red. If someone is red then they are kind."))
