"""The generator of everyday rules, its solver, and the command that trains the pretrained adapter on it."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from relit_hf import ReLITForCausalLM, predict
from relit_hf.blocks.links.word_graph import build_graph
from relit_hf.blocks.links.word_layout import LINKS, NUMBER_LINKS
from relit_hf.text.english import LEMMAS
from relit_hf.text.words import find_word_spans, find_words, hash_words, split_words
from scripts.train_logic_adapter import train, wordings
from scripts.train_logic_adapter.generator import generate_rows
from scripts.train_logic_adapter.lexicon import Lexicon
from scripts.train_logic_adapter.logic import Closure, Entity, Literal, Measure, Predicate, Rule, World
from tests.tiny import create_tiny_backbone, create_tiny_tokenizer

PROSE = ["The harbour was quiet for most of that long grey winter"]
ANN, BOB = Entity("Ann", "she"), Entity("Bob", "he")
RED, BIG, KIND = (Predicate("adjective", word) for word in ("red", "big", "kind"))


def sample_rows(row_count, seed=0, held_out_rate=0):
    return list(islice(generate_rows(Lexicon([]), PROSE, seed, held_out_rate), row_count))


def test_solver_applies_open_world_forward_chaining():
    red, big, kind = (Literal(None, predicate, True) for predicate in (RED, BIG, KIND))
    rules = [Rule((big,), (), (kind.negate(),)), Rule((), (red, kind), (big,))]
    closure = Closure(World([ANN, BOB], [red.bind_subject(ANN), kind.bind_subject(BOB)], rules), [ANN, BOB])
    assert [closure.get_verdict(literal.bind_subject(ANN)) for literal in (big, kind, kind.negate())] == [
        "True",
        "False",
        "True",
    ]
    assert [closure.get_verdict(literal.bind_subject(BOB)) for literal in (red, kind)] == ["Unknown", "Unsure"]


def test_solver_compares_numbers():
    def make_age_literal(comparison, number, entity=ANN):
        return Literal(entity, Predicate("number", "", (), Measure("age", "old", ""), comparison, number), True)

    closure = Closure(World([ANN, BOB], [make_age_literal("=", 18)]), [ANN])
    queries = (
        make_age_literal(">", 18),
        make_age_literal(">=", 18),
        make_age_literal("<", 30),
        make_age_literal("<", 30, BOB),
    )
    assert list(map(closure.get_verdict, queries)) == ["False", "True", "True", "Unknown"]


def test_rows_are_deterministic_with_aligned_labels_and_four_answers():
    generated_rows = sample_rows(300)
    assert generated_rows[:20] == sample_rows(20) != sample_rows(20, seed=1)
    assert all(
        len(row.word_labels) == len(split_words(f"{row.context} {row.question}", LEMMAS)) for row in generated_rows
    )
    counts = Counter(row.answer for row in generated_rows)
    assert min(counts[label] for label in ("True", "False", "Unknown")) > 60 > counts["Unsure"] > 0


def test_held_out_templates_occur_only_in_validation_rows():
    assert "*So long as {if}, {then}" in wordings.IF_FIRST
    training, validation = (" ".join(row.context for row in sample_rows(300, 0, share)).lower() for share in (0, 0.5))
    assert "so long as" in validation and "so long as" not in training


@pytest.mark.parametrize(
    ("word", "other_word", "are_linked"),
    [("men", "man", True), ("paid", "pays", True), ("wumpuses", "wumpus", True), ("manager", "managed", False)],
)
def test_lemmas_link_inflections_and_nothing_else(word, other_word, are_linked):
    assert (hash_words(word, LEMMAS) == hash_words(other_word, LEMMAS)) == are_linked


def test_links_skip_function_words_and_connect_adjacent_numbers():
    text = "Ann doesn't own any dogs. Does Ann own a dog? 1,200 kg. 7 days. 30kg."
    words = find_words(list(text), list(find_word_spans(text, 0, len(text), LEMMAS, by_sentence=True)), LEMMAS)
    kinds, names = LINKS + NUMBER_LINKS, split_words(text, LEMMAS)
    graph, positions = build_graph([words, words], kinds)
    writes, reads = (slots.flatten(0, 1)[positions].numpy() for slots in (graph.writes, graph.reads))

    def get_linked_words(word, kind):
        column = kinds.index(kind)
        return [(names * 2)[index] for index in np.flatnonzero(writes[:, column] == reads[names.index(word), column])]

    assert get_linked_words("dogs", "three words") == ["dogs", "dog"]
    assert [get_linked_words("30", kind) for kind in NUMBER_LINKS] == [["7"], ["1,200"], [], ["1,200"]]
    assert get_linked_words("1,200", "next larger number") == get_linked_words("Ann", "next larger number") == []


@pytest.mark.slow
def test_training_saves_an_adapter_with_abstention(monkeypatch):
    for component in (create_tiny_backbone(), create_tiny_tokenizer()):
        component.save_pretrained("backbone")
    monkeypatch.setattr(train, "ROWS_PER_ROUND", 64)
    monkeypatch.setattr(train, "VALIDATION_ROWS", 30)
    monkeypatch.setattr(train, "CONFIG", train.CONFIG | {"width": 8, "reading_width": 16, "reading_layers": 1})
    train.train_logic_adapter("backbone", Path("out"), round_count=2)
    model = ReLITForCausalLM.from_pretrained("out")
    (prediction,) = predict(model, [{"context": "Ann is probably red.", "question": "Is Ann red?"}])
    assert model.adapter.updates == 4 and prediction.text == "Unsure" and '"' in prediction.reason
