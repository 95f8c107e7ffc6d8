import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relit_hf.problems import generate_problems
from relit_hf.text.sentences import normalize_layout, split_sentences

# Square brackets hold what lies between two sentences.
CASES = [
    "Bob is 1.5.[ ]Ann is 2.7.",
    "It costs $3.50 at example.com.[ ]Is it 5?[ ]Yes!",
    "bob is red.[ ]ann is blue.",
    "Bob is red.[]Ann is blue.",
    "We need no help .[ ]They do .",
    "Dr. Smith is kind.[ ]Mrs. Lee met Prof. Ray.",
    "J. K. Rowling is rich.[ ]John F. Kennedy met J. Smith.[ ]If A. Jones is red, he is kind.",
    "A is above B.[ ]C is left of D.[ ]Object E is near F.[ ]Ann is near G.",
    "Bob has grade A.[ ]Ann takes vitamin C.[ ]Tom is red.",
    "The U.S. Army is big.[ ]Bob is in the U.S.[ ]He is kind.",
    "Pets, e.g. cats, are kind.[ ]See No. 5 and Fig. 2.[ ]Bob says no.[ ]Ann is red.",
    "Shops open at 9 a.m. on Monday.[ ]They close at 5 p.m.[ ]Acme Inc. sells pens etc.[ ]Bob buys them.",
    'He said "Go."[ ]She left.[ ]"Why?" he asked.[ ](Nobody knows.)[ ]Well... maybe not.',
    "\u201cBob is red.\u201d[ ]Ann is blue.",
    "\u7532\u662f\u7ea2\u7684\u3002[]\u4e59\u662f\u84dd\u7684\u3002",
    "Bob is\nred.[ ]If someone is red then\nthey are kind.[\n]Ann is blue.",
    "The very tall and young dog likes\nAnn.[ ]The lion was born in the year\n1990.[ ]Bob is red.",
    "Bob is red.[ ]The number of his house is\n12.[ ]Ann is blue.",
    "If Bob is red then\nAnn is blue.",
    "Bob met the kind and very famous Dr.\nSmith today.",
    "Bob is red[\n]Ann is blue[\n]If someone is red then they are kind",
    "bob is red[\n]ann is blue",
    "Bob is red[\r\n]Ann is blue.[\r\n\r\n]Tom is big.",
    "Rules[\n- ]Bob is red[\n- ]people who are red\n  are kind[\n- ]Ann is blue",
    "Facts:[\n* ]Bob is red[\n\u2022 ]Ann is blue.",
    "[1. ]Bob is red[\n2. ]Ann is 3.[\n3) ]Tom is big[\n(4) ]Sam is shy",
    "Rules[\n(a) ]Bob is red;[\n(b) ]Ann is blue.",
    "[1. ]Bob is red.[ 2. ]Ann is blue.",
    "What is his score?[ ]12.[ ]And hers?[ ]7.",
    "[# ]Leave[\n]staff get leave.[\n## ]Refunds[\n\n]Nobody gets one.",
    "Leave Policy for All Staff of the North Office[\n]Staff get leave.",
    "Leave policy[\n]Staff who have worked for a year get leave.",
    "",
]


def parse_case(case):
    """The text, and its sentences."""
    parts = case.replace("]", "[").split("[")
    return "".join(parts), [part for part in parts[::2] if part]


def get_sentences(text):
    return [text[sentence.start : sentence.stop] for sentence in split_sentences(text)]


@pytest.mark.parametrize("case", CASES)
def test_split_sentences_finds_boundaries(case):
    text, sentences = parse_case(case)
    assert get_sentences(text) == sentences


@pytest.mark.parametrize("case", CASES)
def test_normalize_layout_keeps_sentences(case):
    text, sentences = parse_case(case)
    words = [
        [" ".join(sentence.split()).rstrip(".:;") for sentence in texts]
        for texts in (get_sentences(normalize_layout(text)), sentences)
    ]
    assert words[0] == words[1]


@pytest.mark.parametrize("width", [20, 30, 40, 72])
def test_normalize_layout_ignores_wrapping_and_list_markers(width):
    for context in {row["context"] for row in generate_problems(60, seed=5, varied=True)}:
        items = [textwrap.fill(sentence[:-1], width, subsequent_indent="  ") for sentence in get_sentences(context)]
        bullets, numbers = (
            "\n".join(f"{mark.format(number)} {item}" for number, item in enumerate(items, 1)) for mark in ("-", "{}.")
        )
        for layout in (textwrap.fill(context, width), "\n".join(get_sentences(context)), bullets, numbers):
            assert normalize_layout(layout) == context


def test_keep_line_breaks_changes_only_wrapped_sentences():
    assert normalize_layout("Bob is red.\nAnn is blue.", keep_line_breaks=True) == "Bob is red.\nAnn is blue."
    assert normalize_layout("Bob is red.\nAnn is\nblue.", keep_line_breaks=True) == "Bob is red. Ann is blue."


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*'.!?\n\n  -*#"):1', "Bob", "red", "B", "Dr", "2. ", "\r", "\u3002"])).map("".join))
def test_split_sentences_returns_ordered_spans_for_any_text(text):
    sentences = split_sentences(text)
    offsets = [offset for sentence in sentences for offset in (sentence.start, sentence.stop)]
    assert offsets == sorted(offsets) and all(
        sentence and sentence == sentence.strip() for sentence in get_sentences(text)
    )
    assert all(normalize_layout(text).count(word) == text.count(word) for word in ("Bob", "red", "Dr"))
