"""Tiny random models and small tasks."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from relit_hf import ReLITConfig, get_relit_model
from relit_hf.rows import to_rows

NAMES = ["Ann", "Bob", "Cat", "Dan"]
COLORS = ["red", "blue", "green", "pink"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 384


def set_torch_seed(seed=0):
    torch.manual_seed(seed)


def create_tiny_tokenizer():
    """Byte-level, so it encodes any text. The words of the tasks below are single tokens."""
    words = " ".join([*NAMES, *COLORS, "is True False Unknown very likely not What colour ="])
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"Context: {words}.\nQuestion: {words}?\nAnswer:"], trainer)
    special_tokens = {"eos_token": "<|end|>", "pad_token": "<|end|>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, padding_side="left", **special_tokens
    )


def create_tiny_backbone(model_type="llama", seed=0, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.15}
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    set_torch_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**sizes, **tokens, **options})).eval()


def create_tiny_config(preset="residual", **options):
    """`residual` stands for `general` with that readout, and `ensemble` for two members with every cache slot."""
    if preset == "residual":
        preset, options = "general", {"readout": "residual", **options}
    if preset == "ensemble":
        preset, options = "inference", {"members": 2, "conv_size": 3, "sentences": True, **options}
    options = {"preset": preset, "width": 32, "heads": 2, **options}
    return ReLITConfig(**{"lora_rank": min(8, ReLITConfig(**options).lora_rank), **options})


def randomize_readout(model):
    """Randomize the zero-initialized output weights, so that the logits depend on the block."""
    for weight in model.adapter.get_output_weights():
        torch.nn.init.normal_(weight, std=0.2)
    if model.config.pointer:
        torch.nn.init.normal_(model.adapter.pointer.gain.weight)
    return model


def create_tiny_model(preset="residual", backbone=None, **options):
    """A model whose adapter has random weights."""
    backbone = create_tiny_backbone() if backbone is None else backbone
    set_torch_seed(1)
    return randomize_readout(
        get_relit_model(backbone, create_tiny_config(preset, **options), tokenizer=create_tiny_tokenizer())
    )


def create_model_for_rows(rows, preset="residual", backbone=None, **options):
    """`create_tiny_model` with the prompt format and labels of `rows`."""
    from relit_hf.data.prepare import apply_text_format, fit_text_format

    model = create_tiny_model(preset, backbone, **options)
    apply_text_format(model, fit_text_format(model, to_rows(rows)))
    return model


def make_lookup_rows(context_count, seed=0, answers=("True", "False")):
    """Two rows for each context, which ask whether a color is the one in the context."""
    rng, rows = random.Random(seed), []
    for _ in range(context_count):
        name, (color, *other_colors) = rng.choice(NAMES), rng.sample(COLORS, len(COLORS))
        context = f"{' '.join(rng.choices(NAMES, k=rng.randint(1, 4)))} {name} is {color}."
        for asked_color in (color, rng.choice(other_colors)):
            rows.append(
                {"context": context, "question": f"{name} is {asked_color}", "answer": answers[asked_color != color]}
            )
    return rows


def make_copy_rows(context_count, seed=0):
    """Free-text answers of several tokens."""
    return [
        {"context": row["context"], "question": "What colour?", "answer": f"very {row['context'].split()[-1]}"}
        for row in make_lookup_rows(context_count, seed)[::2]
    ]


def make_open_text_rows(make_answer, sentence_count=1, sentence_length=20):
    """`make_answer` gets the row's index and the words of its context."""
    rng, rows = random.Random(0), []
    for index in range(300):
        sentences = [[f"W{rng.randrange(5000)}" for _ in range(sentence_length)] for _ in range(sentence_count)]
        context = " ".join(f"{' '.join(words)}." for words in sentences)
        rows.append({"context": context, "question": "So?", "answer": make_answer(index, sentences[0])})
    return to_rows(rows)


def create_quick_arguments(output_directory, **options):
    from relit_hf import ReLITTrainingArguments

    settings = {"bf16": False, "disable_tqdm": True, "per_device_train_batch_size": 8, "max_steps": 4, "use_cpu": True}
    return ReLITTrainingArguments(output_dir=str(output_directory), **{**settings, **options})


def make_random_ids(row_count, length, seed=0):
    return torch.randint(2, 256, (row_count, length), generator=torch.Generator().manual_seed(seed))


def create_lora_backbone(**options):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return get_peft_model(create_tiny_backbone(), lora)


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
