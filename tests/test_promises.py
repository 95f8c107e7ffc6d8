"""The contract suite: the seven promises of docs/design.md, for every registered block, readout and preset."""

import os
import subprocess
import sys
from contextlib import suppress
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, pipeline

from relit_hf import ReLITCollator, ReLITConfig, ReLITTrainer, answer, get_relit_model, pack_dataset, predict
from relit_hf.blocks.registry import BLOCKS
from relit_hf.data.collator import PackedRow
from relit_hf.presets import PRESETS
from relit_hf.readouts.registry import READOUTS
from tests.tiny import (
    assert_close,
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    make_copy_rows,
    make_lookup_rows,
    make_random_ids,
    randomize_readout,
)

# A block with random weights need not converge.
pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")

ROWS = make_lookup_rows(6)
# A readout with a class head gives no token logits, and has its own tests.
TOKEN_READOUTS = {name: spec for name, spec in READOUTS.items() if not getattr(spec, "has_class_head", False)}


def find_variants():
    """The config options of each pair of a readout and a block that `ReLITConfig` accepts, and of each preset."""
    variants = {}
    for (readout, readout_spec), (block_type, block_spec) in product(TOKEN_READOUTS.items(), BLOCKS.items()):
        options = {"preset": "general", "readout": readout, "block_type": block_type, "thinking_steps": 3}
        options |= {**readout_spec.required_values, **block_spec.required_values}
        with suppress(ValueError):
            create_tiny_config(**options)
            variants[f"{readout}-{block_type}"] = options
    return variants | {preset: {"preset": preset} for preset in [*PRESETS, "ensemble"]}


VARIANTS = find_variants()


@pytest.fixture(params=VARIANTS)
def options(request):
    return VARIANTS[request.param]


def encode_rows(model, rows):
    prompts = [model.format_prompt(row["question"], row["context"]) for row in rows]
    return model.tokenizer(prompts, padding=True, return_tensors="pt")


def get_backbone_plan(model):
    return model.config.readout_spec.plan_backbone(model.config)


def assert_entry_points_agree(model, rows):
    """Compare `answer`, `generate` and `pipeline`, and return their answers."""
    inputs = encode_rows(model, rows)
    new_ids = model.generate(**inputs, max_new_tokens=8)[:, inputs.input_ids.shape[1] :]
    generated = [text.strip() for text in model.tokenizer.batch_decode(new_ids, skip_special_tokens=True)]
    prompts = [model.format_prompt(row["question"], row["context"]) for row in rows]
    generator = pipeline("text-generation", model, tokenizer=model.tokenizer)
    outputs = generator(prompts, max_new_tokens=8, return_full_text=False)
    assert answer(model, rows, max_new_tokens=8) == generated
    assert [output[0]["generated_text"].strip() for output in outputs] == generated
    return generated


def test_variants_cover_every_registered_block_and_readout():
    assert {options.get("block_type") for options in VARIANTS.values()} >= set(BLOCKS)
    assert {options.get("readout") for options in VARIANTS.values()} >= set(TOKEN_READOUTS)


# Promise 1


def test_training_preserves_backbone_and_saves_only_adapter(options, tmp_path):
    backbone = create_tiny_backbone()
    backbone_weights = {name: weight.clone() for name, weight in backbone.state_dict().items()}
    model = create_tiny_model(backbone=backbone, **options)
    block_weight = next(model.adapter.block.parameters())
    initial_weight = block_weight.clone()
    trainer = ReLITTrainer(model, create_quick_arguments(tmp_path), train_dataset=make_lookup_rows(20))
    trainer.train()
    trainer.save_model()
    assert not torch.equal(block_weight, initial_weight)
    assert all(torch.equal(weight, backbone_weights[name]) for name, weight in backbone.state_dict().items())
    expected_keys = {f"model.adapter.{name}" for name in model.adapter.state_dict()}
    assert set(load_file(tmp_path / "model.safetensors")) == expected_keys


# Promise 2


def test_untrained_adapter_gives_backbone_logits_unless_readout_replaces_head_input(options):
    input_ids = make_random_ids(2, 12)
    expected = create_tiny_backbone()(input_ids, labels=input_ids)
    model = get_relit_model(create_tiny_backbone(), create_tiny_config(**options))
    output = model(input_ids, labels=input_ids)
    assert model.adapter.is_untrained
    if get_backbone_plan(model).needs_head_input:
        assert torch.equal(output.logits, expected.logits)
        assert_close(output.loss, expected.loss)
    else:
        assert not output.logits.any()


# Promise 3


def test_logits_are_causal(options):
    model, input_ids = create_tiny_model(**options), make_random_ids(1, 12)
    changed_ids = input_ids.clone()
    changed_ids[0, 8] += 1
    logits, changed_logits = model(input_ids).logits, model(changed_ids).logits
    assert_close(logits[:, :8], changed_logits[:, :8], 1e-6)
    assert not torch.allclose(logits[:, 8], changed_logits[:, 8])


def test_bidirectional_context_ends_at_first_marker():
    model = create_model_for_rows(ROWS)

    def compute_logits(color, suffix):
        text = model.format_prompt("Bob is red", f"Ann Bob is {color}") + suffix
        return model(**model.tokenizer(text, return_tensors="pt")).logits[0]

    prompt_logits = compute_logits("red", "")
    assert not torch.allclose(prompt_logits[1], compute_logits("blue", "")[1])
    assert_close(prompt_logits, compute_logits("red", " True\nQuestion: Ann")[: len(prompt_logits)])


def test_labels_inside_bidirectional_context_are_rejected():
    model = create_model_for_rows(ROWS)
    input_ids = model.tokenizer(model.format_prompt("Bob", "Ann"), return_tensors="pt").input_ids
    context_length = len(model.tokenizer("Context: Ann\nQuestion:").input_ids)
    labels = input_ids.clone()
    labels[:, :context_length] = -100
    assert model(input_ids, labels=labels).loss.isfinite()
    labels[:, context_length - 1] = input_ids[:, context_length - 1]
    with pytest.raises(ValueError, match="inside the context"):
        model(input_ids, labels=labels)


# Promise 4


@pytest.mark.parametrize("threshold", [None, 0.5])
@torch.no_grad()
def test_logits_are_invariant_to_padding_and_batching(options, threshold):
    model = create_model_for_rows(ROWS, halt_threshold=threshold, **options)
    expected = torch.cat([model(**encode_rows(model, [row])).logits[0] for row in ROWS])
    for padding_side in ("left", "right"):
        model.tokenizer.padding_side = padding_side
        batch = encode_rows(model, ROWS)
        assert not batch.attention_mask.all()
        assert_close(model(**batch, use_cache=False).logits[batch.attention_mask.bool()], expected)


@pytest.mark.parametrize("layers", [1, 2])
@torch.no_grad()
def test_logits_are_invariant_to_packing_and_feature_cache(options, layers):
    model = create_tiny_model(layers=layers, **options)
    dataset, collate = pack_dataset(model, ROWS), ReLITCollator(model)
    cached_batch = collate([dataset[index] for index in range(len(dataset))])
    uncached_batch = collate([PackedRow(tree, dataset.packed_for) for tree in dataset.trees])
    assert ("features" in cached_batch) == any(get_backbone_plan(model).feature_layers)
    assert (len(dataset) == len(ROWS)) == model.config.block_spec.encodes_words
    ordered_rows = [ROWS[index] for pack in dataset.packs for index in pack.row_indices]
    expected = model(**encode_rows(model, ordered_rows)).logits[:, -1, model.config.answer_token_ids]
    has_target = cached_batch["labels"] != -100
    assert_close(model(**uncached_batch).logits[has_target], expected)
    assert_close(model(**cached_batch).logits[has_target], expected, 3e-2)


def test_logits_are_invariant_to_key_value_cache(options):
    model = create_model_for_rows(ROWS, layers=2, **options)
    model.config.answer_labels = model.config.answer_token_ids = None
    arguments = {"max_new_tokens": 10, "min_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    arguments |= encode_rows(model, ROWS[:4])
    for thinking_steps, halt_threshold in ((1, 1), (3, 1), (9, 0.5)):
        arguments |= {"thinking_steps": thinking_steps, "halt_threshold": halt_threshold}
        cached, uncached = (model.generate(**arguments, use_cache=use_cache) for use_cache in (True, False))
        assert_close(torch.stack(cached.logits), torch.stack(uncached.logits))


def test_entry_points_agree_on_labels(options):
    assert_entry_points_agree(create_model_for_rows(ROWS, **options), ROWS[:4])


@pytest.mark.parametrize(
    "rows",
    [
        make_lookup_rows(12),
        [*make_lookup_rows(6, 1, ("very likely", "not likely")), *make_lookup_rows(6, 2, ("very", "very very likely"))],
        make_copy_rows(12),
    ],
    ids=["labels", "long labels", "text"],
)
def test_entry_points_agree_after_training(rows, tmp_path):
    model = create_tiny_model("deduction")
    answers = "text" if rows[0]["question"] == "What colour?" else "labels"
    ReLITTrainer(model, create_quick_arguments(tmp_path, answers=answers, max_steps=60), train_dataset=rows).train()
    assert len(set(assert_entry_points_agree(model, rows))) > 1


# Promise 5


def test_evaluation_is_deterministic_without_noise(options):
    model = create_model_for_rows(ROWS, **options)
    inputs = {**encode_rows(model, ROWS[:1]), "thinking_steps": 3}
    expected = model(**inputs).logits
    assert torch.equal(model(**inputs).logits, expected)
    assert not torch.equal(model(**inputs, noise=0.5).logits, expected)
    with torch.no_grad():  # a Trainer leaves the model in training mode
        assert_close(model.train()(**inputs).logits, expected, 1e-5)


# Promise 6

LOADING_SCRIPT = """
import sys, torch
from transformers import AutoModel

logits = {}
for directory in sys.argv[1:]:
    model = AutoModel.from_pretrained(directory, trust_remote_code=True)
    logits[directory] = model(torch.arange(9)[None]).logits
torch.save(logits, "logits.pt")
model.save_pretrained("resaved")
assert not {"datasets", "matplotlib"} & set(sys.modules)
"""


def test_new_process_reproduces_logits_without_importing_package(backbone_directory, tmp_path):
    expected = {}
    for name, options in VARIANTS.items():
        model = randomize_readout(get_relit_model(backbone_directory, create_tiny_config(**options)))
        model.save_pretrained(name)
        expected[name] = model(torch.arange(9)[None]).logits
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", LOADING_SCRIPT, *VARIANTS], check=True, env=environment)
    assert_close(torch.load("logits.pt"), expected, 1e-6)
    assert [path.name for path in (tmp_path / "resaved").glob("*.py")] == ["relit_entry.py"]


def test_loading_rejects_different_backbone_but_accepts_other_dtype(options):
    create_tiny_model(**options).save_pretrained("saved")
    for dtype in (torch.bfloat16, torch.float16):
        assert AutoModel.from_pretrained("saved", backbone=create_tiny_backbone().to(dtype)).dtype == dtype
    with pytest.raises(ValueError, match=r"not the backbone.*the embeddings"):
        AutoModel.from_pretrained("saved", backbone=create_tiny_backbone(seed=1))


@pytest.mark.parametrize("preset", ["general", "residual"])
def test_loading_rejects_backbone_with_merged_lora(preset):
    create_tiny_model(preset).save_pretrained("saved")
    lora_model = get_peft_model(create_tiny_backbone(), LoraConfig(r=2, target_modules=["q_proj"]))
    for name, weight in lora_model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    with pytest.raises(ValueError, match=r"not the backbone.*layer"):
        AutoModel.from_pretrained("saved", backbone=lora_model.merge_and_unload())


# Promise 7


def test_invalid_rows_are_rejected(options, tmp_path):
    model, arguments = create_tiny_model(**options), create_quick_arguments(tmp_path)
    cases = [
        ({"context": "Bob " * 10**6}, "Row 13 has .* characters"),
        ({"answer": " "}, "Row 13: the answer is empty"),
    ]
    # A block that encodes words from the embeddings alone has no window.
    if any(get_backbone_plan(model).feature_layers) or not model.config.block_spec.encodes_words:
        cases.append(({"context": "Bob " * 300}, r"Row 13 has \d+ tokens"))
        with pytest.raises(ValueError, match="window holds 256"):
            model(make_random_ids(1, 257))
    for changes, message in cases:
        with pytest.raises(ValueError, match=message):
            ReLITTrainer(model, arguments, train_dataset=[*ROWS, {**ROWS[0], **changes}])


def test_misspelled_option_is_rejected(options):
    model, input_ids = create_tiny_model(**options), make_random_ids(1, 4)
    model.save_pretrained("saved")
    for call in (
        lambda: ReLITConfig(thinking_step=2),
        lambda: model(input_ids, thinking_step=2),
        lambda: model.generate(input_ids, thinking_step=2),
        lambda: predict(model, ["Why?"], thinking_step=2),
        lambda: get_relit_model("anything", thinking_step=2),
        lambda: AutoModel.from_pretrained("saved", thinking_step=2),
    ):
        with pytest.raises(ValueError, match="thinking_step'"):
            call()


def test_truncated_answer_is_reported(options):
    with pytest.warns(UserWarning, match="reached their limit"):
        assert not predict(create_tiny_model(**options), ROWS[:1], max_new_tokens=2)[0].finished
