import copy
import random

import pytest
import torch
from transformers import AutoModel

from relit_hf import ReLITConfig, ReLITTrainer, get_relit_model
from relit_hf.nn.attention_layout import AttentionLayout
from relit_hf.readouts.head.contrast import GAIN, compute_contrast
from tests.tiny import (
    COLORS,
    NAMES,
    assert_close,
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_config,
    make_lookup_rows,
)

ROWS = make_lookup_rows(4)


def compute_token_weights(context, question, template=()):
    ids = torch.tensor([[*context, *question]])
    layout = AttentionLayout.from_mask(ids >= 0, [len(context)], ids.shape[1])
    return compute_contrast(torch.eye(ids.shape[1])[None], ids, template, layout, None)[0] / GAIN


@pytest.mark.parametrize("chunk_size", [2, 256])
def test_contrast_is_added_tokens_minus_omitted_tokens(chunk_size, monkeypatch):
    monkeypatch.setattr("relit_hf.readouts.head.contrast.OUTPUT_CHUNK_SIZE", chunk_size)
    weights = compute_token_weights([9, 1, 2, 1], [1, 3, 9], template=[9])
    assert_close(weights[4], torch.tensor([0, 0, -1.0, 0, 0, 0, 0]))
    assert_close(weights[6], torch.tensor([0, 0, -1.0, 0, 0, 1, 0]))
    assert not compute_token_weights([0, 1, 2], [2, 1, 0])[-1].any()


def test_contrast_shrinks_with_difference_count():
    assert_close(compute_token_weights([1, 2], [3, 4])[-1], torch.tensor([-1.0, -1, 1, 1]) / 4)


def test_template_token_ids_exclude_sample_text():
    model = create_model_for_rows(ROWS, "inference")
    assert set(model.tokenizer.decode(model.config.template_token_ids)) <= set(model.config.prompt_template + ".")
    assert create_model_for_rows(ROWS, "inference", bidirectional_context=False).config.template_token_ids is None


@torch.no_grad()
def test_contrast_reuses_cached_context_and_rejects_embeddings():
    model, cache = create_model_for_rows(ROWS, "inference"), None
    for question in ("Bob is very red", "Ann is not blue"):
        ids = model.tokenizer(model.format_prompt(question, "Ann is very blue."), return_tensors="pt").input_ids
        prefix_length = len(model.tokenizer.encode('Text: "Ann is very blue."\nIn other words,'))
        cache = cache or model(ids[:, :prefix_length]).cache
        assert_close(
            model(ids[:, prefix_length:], cache=copy.deepcopy(cache)).logits, model(ids).logits[:, prefix_length:]
        )
    with pytest.raises(ValueError, match="cannot take inputs_embeds"):
        model(inputs_embeds=model.get_input_embeddings()(ids[:, prefix_length:]), cache=cache)


def make_edit_rows(count):
    """One word changes, and the answer says whether it became a color. Neither text alone determines the answer."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        old_word, new_word = rng.sample([rng.choice(NAMES), rng.choice(COLORS)], 2)
        shared_words = rng.sample(
            [word for word in NAMES + COLORS if word not in (old_word, new_word)], rng.randint(2, 5)
        )
        context, question = (
            " ".join(["is", *rng.sample([*shared_words, word], len(shared_words) + 1)]) for word in (old_word, new_word)
        )
        rows.append({"context": context, "question": question, "answer": str(new_word in COLORS)})
    return rows


def test_contrast_learns_changed_word_in_few_updates_and_reloads(backbone_directory, tmp_path):
    accuracy = {}
    for has_contrast in (False, True):
        torch.manual_seed(0)
        model = get_relit_model(
            backbone_directory, create_tiny_config("inference", taps=[0], dropout=0.0, contrast=has_contrast)
        )
        arguments = create_quick_arguments(
            tmp_path, max_steps=25, per_device_train_batch_size=16, validation_share=0.25
        )
        ReLITTrainer(model, arguments, train_dataset=make_edit_rows(600)).train()
        accuracy[has_contrast] = model.config.evaluation["accuracy"]
    assert accuracy[False] < 0.8 and accuracy[True] > 0.95
    model.save_pretrained("saved")
    inputs = model.tokenizer(model.format_prompt("Bob is red", "Bob is blue"), return_tensors="pt")
    assert_close(AutoModel.from_pretrained("saved")(**inputs).logits, model(**inputs).logits)
    with pytest.raises(ValueError, match="built with contrast=True"):
        AutoModel.from_pretrained("saved", contrast=False)


def test_format_3_migration_disables_contrast():
    saved = {name: value for name, value in ReLITConfig("inference").to_dict().items() if name != "contrast"}
    assert not ReLITConfig.from_dict({**saved, "format_version": 3}).contrast
