import copy
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import torch

from relit_hf import ReLITCollator, pack_dataset
from relit_hf.nn import attention_layout
from relit_hf.nn.attention_layout import AttentionLayout
from tests.text.test_sentences import CASES, parse_case
from tests.tiny import assert_close, create_model_for_rows, make_lookup_rows

SENTENCES = ["Ann is red.", "Bob is not very blue!", "Cat is pink.", "Dan is very likely green."]
ROWS = make_lookup_rows(4)


def compute_logits(model, context, question="Bob is red"):
    return model(**model.tokenizer(model.format_prompt(question, context), return_tensors="pt")).logits[0, -1]


def test_logits_depend_on_word_order_but_not_sentence_order():
    model = create_model_for_rows(ROWS, "deduction")
    first, *others = SENTENCES  # the first shares its sentence with the template's opening word
    expected = compute_logits(model, " ".join(SENTENCES))
    assert_close(compute_logits(model, " ".join([first, *reversed(others)])), expected)
    assert not torch.allclose(
        compute_logits(model, " ".join(SENTENCES).replace("not very", "very not")), expected, atol=1e-3
    )


def test_pooling_is_bidirectional_in_context_and_causal_after_it():
    ids, states = torch.tensor([[0, 0, 1, 1, 1, -1, -1, -1]]), 2.0 ** torch.arange(8.0).view(1, 8, 1)
    pooled = replace(AttentionLayout.from_mask(ids < 2, [5], 8), sentence_ids=ids).pool(states, None)
    sums, counts = torch.tensor([3, 3, 28, 28, 28, 32, 96, 224]), torch.tensor([2, 2, 3, 3, 3, 1, 2, 3])
    assert_close(pooled.flatten(), sums / counts.sqrt())


def test_chunked_pooling_matches_dense_pooling(monkeypatch):
    model = create_model_for_rows(ROWS, "deduction")
    rows = [{**row, "context": " ".join(SENTENCES * (1 + index % 3))} for index, row in enumerate(ROWS)]
    monkeypatch.setattr(attention_layout, "MAX_POOLING_DISTANCE", 3)
    batch = ReLITCollator(model)(list(pack_dataset(model, rows)))
    has_target = batch["labels"] != -100
    expected = model(**batch).logits[has_target]
    monkeypatch.setattr(attention_layout, "POOLING_CHUNK_SIZE", 7)
    monkeypatch.setattr(attention_layout, "MAX_DENSE_KEY_COUNT", 7)
    assert_close(model(**batch).logits[has_target], expected)


@pytest.mark.parametrize("extra_token_count", [0, 1, 3])
@torch.no_grad()
def test_cached_context_is_reusable_across_questions(extra_token_count):
    model, context = create_model_for_rows(ROWS, "deduction", conv_size=8), " ".join(SENTENCES)
    prefix_length = len(model.tokenizer.encode(f"Context: {context}\nQuestion:")) + extra_token_count
    cache = None
    for question in ("Bob is very red", "Bob is very likely not blue"):
        ids = model.tokenizer(model.format_prompt(question, context), return_tensors="pt").input_ids
        cache = cache or model(ids[:, :prefix_length]).cache
        assert_close(
            model(ids[:, prefix_length:], cache=copy.deepcopy(cache)).logits[0, -1],
            compute_logits(model, context, question),
        )


def test_template_accepts_quotation_marks_around_fields():
    model = create_model_for_rows(ROWS, "inference")
    assert model.get_text_format().marker == "In other words,"
    assert len(pack_dataset(model, [{**ROWS[0], "question": '("Bob")', "context": 'In other words, "no".'}])) == 1


def test_decimal_point_is_not_sentence_boundary():
    model = create_model_for_rows(ROWS, "deduction")
    first, second = (compute_logits(model, f"Cat. Bob is 1.{a}. Ann is 2.{b}.") for a, b in ((5, 7), (7, 5)))
    assert not torch.allclose(first, second, atol=1e-3)


def test_logits_are_invariant_to_context_layout():
    model, items = create_model_for_rows(ROWS, "deduction"), ["Ann is red", "Bob is not very blue", "Cat is pink"]
    expected = compute_logits(model, ". ".join(items) + ".")
    for layout in ("- " + "\n- ".join(items), ".\r\n".join(items) + ".", textwrap.fill(".  ".join(items) + ".", 18)):
        assert torch.equal(compute_logits(model, layout), expected)


@pytest.mark.parametrize("case", CASES[:-1])
def test_token_sentence_boundaries_match_text_boundaries(case):
    model, (text, sentences) = create_model_for_rows(ROWS, "deduction"), parse_case(case)
    ids = model.tokenizer.encode(f"Context: {text}\nQuestion:")
    sentence_ids = model.get_text_format().get_sentence_ids(ids)
    segments = [
        model.tokenizer.decode(np.array(ids)[sentence_ids == sentence_id]) for sentence_id in np.unique(sentence_ids)
    ]
    *segments, marker = [segment for segment in segments if segment.strip()]
    assert marker == "Question:" and len(segments) == len(sentences)
    assert all(segment.strip().endswith(sentence) for segment, sentence in zip(segments, sentences, strict=True))
