"""Train, save, load and answer on real checkpoints. It downloads them, so it is no part of the test suite.

python -m tests.real_checkpoints
"""

import tempfile

import torch
from transformers import AutoModel, pipeline

from relit_hf import ReLITTrainer, ReLITTrainingArguments, answer, get_relit_model
from relit_hf.backbone.batching import probe_cache_limit, probe_mask_limit
from tests.tiny import make_lookup_rows

ROWS = make_lookup_rows(4)
CHATS = [
    {"messages": [{"role": "user", "content": row["context"]}, {"role": "assistant", "content": row["answer"]}]}
    for row in ROWS[:4]
]
CASES = [
    ("HuggingFaceTB/SmolLM2-135M", torch.bfloat16, ROWS),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", torch.float32, CHATS),
    ("openai-community/gpt2", torch.float32, ROWS),
]


def check_checkpoint(backbone_name, dtype, rows, output_directory):
    model = get_relit_model(backbone_name, dtype=dtype)
    inputs = model.tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    assert torch.equal(model(**inputs).logits, model.backbone(**inputs).logits), "untrained"
    assert probe_cache_limit(model.model.backbone) > 1 and probe_mask_limit(model.model.backbone), (
        "a probe failed, so a fallback is in use"
    )
    trainer = ReLITTrainer(
        model, ReLITTrainingArguments(output_directory, max_steps=12, disable_tqdm=True), train_dataset=rows
    )
    trainer.train()
    trainer.save_model()
    row = rows[0]
    prompt = row["messages"][:1] if "messages" in row else model.format_prompt(row["question"], row["context"])
    (pipeline_output,) = pipeline("text-generation", output_directory)(prompt, max_new_tokens=4, return_full_text=False)
    answers = [
        answer(candidate, [row], max_new_tokens=4)[0]
        for candidate in (model, AutoModel.from_pretrained(output_directory))
    ]
    assert answers == [pipeline_output["generated_text"].strip()] * 2, f"{answers} and {pipeline_output} differ"
    return answers[0]


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            print(f"{case[0]} passes, and answers {check_checkpoint(*case, directory)!r}")
