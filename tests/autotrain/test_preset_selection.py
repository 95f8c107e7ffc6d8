import pytest

from relit_hf.autotrain.preset_selection import choose_presets, may_suit_links
from relit_hf.problems import generate_chains, generate_problems, generate_routes
from relit_hf.rows import to_rows
from tests.tiny import make_open_text_rows

FREE_TEXT_ROWS = make_open_text_rows(lambda index, _: str(index))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (generate_problems(150), ["deduction", "general"]),
        (make_open_text_rows(lambda index, _: "ab"[index % 2]), ["inference", "general"]),
        (FREE_TEXT_ROWS, ["general"]),
        ([{"question": "So?", "answer": str(index)} for index in range(100)], ["general"]),
        ([{"question": row["context"], "answer": row["answer"]} for row in generate_problems(150)], ["general"]),
    ],
)
def test_presets_follow_from_rows(rows, expected):
    assert choose_presets(to_rows(rows), {}) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_open_text_rows(lambda _, words: " ".join(words[3:5]), 4, 24), False),
        (make_open_text_rows(lambda index, words: f"SELECT {words[1]} WHERE {words[0]} = {index}", 3, 6), False),
        (make_open_text_rows(lambda _, words: words[2], 6, 5), True),
        (to_rows(generate_routes(300)), True),
        (to_rows(generate_chains(300)), True),
    ],
    ids=["span of prose", "SQL", "name from facts", "names in a template", "labels"],
)
def test_links_are_tried_on_free_text_only_if_it_is_copied_from_facts(rows, expected):
    assert may_suit_links(rows) == expected
