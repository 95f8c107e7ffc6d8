"""The link block's names: finding them, masking them, and `single_source`."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModel

from relit_hf import ReLITConfig, pack_dataset
from relit_hf.autotrain.preset_selection import needs_links
from relit_hf.blocks.links.single_source import find_receive_only_words
from relit_hf.problems.families import NAMES
from relit_hf.rows import to_rows
from relit_hf.text.names import find_names
from relit_hf.text.prompt_words import compute_mask_rates
from relit_hf.text.words import hash_words
from tests.blocks.test_links import find_words, predict_probabilities
from tests.tiny import assert_close, create_tiny_model, make_copy_rows

MANY_NAMES = NAMES[0].split()[:24]


def make_relation_rows(names, leaks_answers=False):
    rng, rows = random.Random(0), []
    for _ in range(300):
        index = rng.randrange(len(names))
        first, second, third = names[index], rng.choice(names), names[index - 1]
        answer = str((index if leaks_answers else rng.randrange(2)) % 2 == 0)
        context = f"{first} sees {second}. {second} is near {third}."
        rows.append({"context": context, "question": f"Is {first} near {third}?", "answer": answer})
    return rows


def create_fitted_model(rows, **options):
    model = create_tiny_model("links", **options)
    pack_dataset(model, rows)
    return model


def get_mask_rates(model, text):
    return compute_mask_rates(np.array(hash_words(text, model.config.stemmer)), model.config).tolist()


def test_names_are_capitalized_words_that_question_and_context_share():
    rows = to_rows(make_relation_rows(MANY_NAMES[:4]))
    assert find_names(rows, None, False) == set(hash_words(" ".join(MANY_NAMES[:4]), None))  # not "Is" or "near"


def test_sentence_initial_and_uppercase_words_are_not_names():
    rows = to_rows([{"context": "All Ann go LEFT of Bob.", "question": "All Ann go LEFT? All Bob?", "answer": "1"}])
    assert find_names(rows, None, False) == set(hash_words("Ann Bob", None))
    assert find_names(rows, None, False, is_strict=False) == set(hash_words("All Ann LEFT Bob", None))


def test_answer_is_name_only_if_copied():
    rows = to_rows([{"context": "Ann is red. Bob is not.", "question": "Is Ann or Bob red?", "answer": "Ann here"}])
    assert find_names(rows, None, includes_copied_answers=False) == set(hash_words("Bob", None))
    assert find_names(rows, None, includes_copied_answers=True) == set(hash_words("Ann Bob", None))


@pytest.mark.parametrize(
    ("name_count", "leaks_answers", "name_dropout", "is_masked"),
    [
        (24, True, None, True),
        (24, False, None, False),
        (6, True, None, False),
        (24, True, 0, False),
        (24, True, 0.9, False),
        (6, False, 1, True),
    ],
)
def test_masked_names_are_interchangeable_in_inference(name_count, leaks_answers, name_dropout, is_masked):
    model = create_fitted_model(make_relation_rows(MANY_NAMES[:name_count], leaks_answers), name_dropout=name_dropout)
    rows = [{"context": f"{name} sees it.", "question": f"Is {name} near?"} for name in MANY_NAMES[:2]]
    first, second = predict_probabilities(model, rows, thinking_steps=4).log()
    assert torch.allclose(first, second, atol=1e-5) == is_masked


def test_copied_answers_are_masked_only_with_pointer():
    rows = make_copy_rows(200)
    assert get_mask_rates(create_fitted_model(rows, name_dropout=0.6, pointer=True), "red blue") == [0.6, 0.6]
    assert max(get_mask_rates(create_fitted_model(rows, name_dropout=0.6), "red blue")) < 0.3


def test_further_training_keeps_earlier_names():
    model = create_fitted_model(make_relation_rows(MANY_NAMES[:4]), name_dropout=1)
    pack_dataset(model, make_relation_rows(MANY_NAMES[4:8]), train=True)
    assert get_mask_rates(model, " ".join(MANY_NAMES[:8])) == [1] * 8
    pack_dataset(
        model, [{**row, "answer": MANY_NAMES[index % 2]} for index, row in enumerate(make_copy_rows(9))], train=True
    )
    assert max(get_mask_rates(model, " ".join(MANY_NAMES[:2]))) < 1  # without a pointer, an answer must be visible


@pytest.mark.parametrize("option", [{"name_dropout": 0.5}, {"single_source": True}], ids=str)
def test_name_option_without_names_warns(option, caplog):
    create_fitted_model(make_relation_rows([name.lower() for name in MANY_NAMES[:8]]), **option)
    assert "has no effect" in caplog.text


def test_zero_name_dropout_selects_link_block():
    assert needs_links([], {"name_dropout": 0}, {})


@pytest.mark.parametrize("option", [{"name_dropout": 0.5}, {"single_source": True}], ids=str)
def test_name_options_need_word_mask(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* needs hide_rare_words=True"):
        ReLITConfig("links", hide_rare_words=False, **option)


@pytest.mark.parametrize("name_dropout", [None, 0.5])
def test_single_source_is_last_name_that_context_mentions(name_dropout):
    model = create_fitted_model(make_relation_rows(MANY_NAMES[:4]), single_source=True, name_dropout=name_dropout)
    prompts = [find_words(model, question, "Xu sees Anna.") for question in ("Is Xu near Anna today?", "Is Zo near?")]
    is_receive_only = find_receive_only_words(prompts, model.config)
    # The context, "Is Xu near", "Anna", "today ?" and the end of the prompt. The second question has no source.
    assert is_receive_only.tolist() == [False] * 3 + [True] * 3 + [False] + [True] * 3 + [False] * len(prompts[1])


def test_single_source_changes_logits_and_survives_batching_and_saving():
    rows = make_relation_rows(MANY_NAMES)
    model, unrestricted = (create_fitted_model(rows, single_source=value) for value in (True, False))
    expected = predict_probabilities(model, rows[:4], thinking_steps=4)
    assert not torch.allclose(predict_probabilities(unrestricted, rows[:4], thinking_steps=4), expected, atol=1e-3)
    assert_close(torch.cat([predict_probabilities(model, [row], thinking_steps=4) for row in rows[:4]]), expected)
    model.save_pretrained("saved")
    loaded = AutoModel.from_pretrained("saved", backbone=model.backbone)
    assert_close(predict_probabilities(loaded, rows[:4], thinking_steps=4), expected)
