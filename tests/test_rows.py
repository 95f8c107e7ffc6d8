import json
import random
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest

from relit_hf.rows import ColumnError, Row, RowError, hold_out, stream_rows, to_rows

SYSTEM, USER, ASSISTANT = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))


@pytest.fixture(params=[list, iter, pd.DataFrame, datasets.Dataset.from_list], ids=["list", "iter", "frame", "dataset"])
def container(request):
    return request.param


def parse_answers(cells):
    return [row.answer for row in to_rows([{"question": "q", "answer": cell} for cell in cells])]


@pytest.mark.parametrize(
    "names",
    [
        ("context", "question", "answer"),
        ("context", "question", "label"),
        ("premise", "hypothesis", "label"),
        ("theory", "question", "answer"),
        ("context", "prompt", "completion"),
        (" Context", "QUESTION ", "Answer"),
        ("context", "text", "label"),
        ("sentence1", "sentence2", "gold_label"),
        ("text_a", "text_b", "labels"),
    ],
)
def test_to_rows_recognizes_standard_column_names(container, names):
    record = dict(zip(names, (" a\r\nb ", "q\n", " yes"), strict=True))
    assert to_rows(container([record | {"id": 3}])) == [Row(1, "q", "a\nb", "yes")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, USER, ASSISTANT]},
        {"messages": json.dumps([SYSTEM, USER, ASSISTANT])},
        {"prompt": [SYSTEM, USER], "completion": [ASSISTANT]},
        {"prompt": [SYSTEM, USER], "completion": "a"},
    ],
)
def test_conversations_split_before_last_assistant_turn(container, record):
    assert to_rows(container([record])) == [Row(1, "u", "", "a", (SYSTEM, USER))]


def test_unanswered_conversation_requires_need_answers_false():
    chats = [{"messages": [USER, ASSISTANT, USER]}]
    assert to_rows(chats, need_answers=False) == [Row(1, "u", messages=(USER, ASSISTANT, USER))]
    with pytest.raises(ValueError, match="Row 1: the conversation does not end"):
        to_rows(chats)


@pytest.mark.parametrize("turns", [[SYSTEM, SYSTEM, USER], json.dumps([SYSTEM, SYSTEM, USER])])
def test_glore_rows_are_plain_rows(container, turns):
    assert to_rows(container([{"input": turns, "ideal": ["yes"]}])) == [Row(1, "u", "s\ns", "yes")]


def test_questions_and_rows_pass_through():
    assert to_rows(["a", " ", "b"], need_answers=False) == [Row(1, "a"), Row(3, "b")]
    assert to_rows([Row(7, "q", answer="1.0")]) == [Row(7, "q", answer="1.0")]


def test_context_column_may_be_absent_from_first_record():
    assert to_rows([{"question": "a"}, {"question": "b", "context": "c"}], need_answers=False)[1].context == "c"


def test_column_mapping_renames_disambiguates_and_disables(container):
    record = {"Text": "q", "answer": "a", "label": "b", "context": "c"}
    assert to_rows(container([record]), {"question": "text", "answer": "label", "context": ""}) == [
        Row(1, "q", "", "b")
    ]


def test_column_mapping_selects_chat_or_plain_rows():
    record = {"prompt": "p", "label": "x", "messages": [USER, ASSISTANT]}
    assert to_rows([record], {"messages": "messages"})[0].answer == "a"
    assert to_rows([record], {"question": "prompt"})[0].answer == "x"


@pytest.mark.parametrize("columns", [None, {"question": "typo"}, {"query": "claim"}])
def test_missing_column_error_lists_columns_and_mapping_syntax(columns):
    with pytest.raises(ValueError, match=r"'claim', 'gold'.*--columns question=NAME.*columns=\{'question'"):
        to_rows([{"claim": "q", "gold": "a"}], columns)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        ([{"question": "", "answer": None}], "no rows"),
        ("data.csv", "got a str"),
        ({"train": []}, "got a dict"),
        ([3], "Row 1: expected a dict"),
        ([Row(1, "q"), "q"], "Row 2: .* mixed"),
        ([Row(4, "q")], "Row 4: the answer is empty"),
        ([{"question": "q", "answer": "a", "label": "b"}], "'answer' and 'label'"),
        ([{"question": "q", "Question ": "r", "answer": "a"}], "'question' and 'Question '"),
        ([{"text": "q", "sentence": "r", "label": "a"}], "'text' and 'sentence'"),
        ([{"text": "q", "category": "a", "intent": "b"}], "'category' and 'intent'"),
        ([{"text": "c", "hypothesis": "q", "label": "a"}], "'text' may be the context"),
        ([{"prompt": "q", "messages": [USER]}], "'messages' and 'prompt'"),
        ([{"instruction": "index", "input": "q", "answer": "a"}], "No column holds the question"),
        ([{"question": "q", "answer": "a"}, {}, {"question": "q", "answer": " "}], "Row 3: the answer is empty"),
        ([{"question": "", "answer": "", "id": 0}], "Row 1: the question is empty"),
        ([{"question": "q", "answer": ["a", "b"]}], "Row 1: expected text"),
        ([{"messages": [{"from": "human", "value": "q"}]}], "Row 1: .*'role' and 'content'"),
        ([{"messages": [USER, ASSISTANT], "context": "c"}], "Row 1: a conversation has no context"),
        ([{"messages": [USER, ASSISTANT], "answer": "b"}], "Row 1: both the last turn"),
    ],
)
def test_to_rows_rejects_invalid_data(data, message):
    with pytest.raises(ValueError, match=message):
        to_rows(data)


def test_empty_rows_are_skipped_but_counted(container):
    valid_record, empty_record = {"question": "q", "answer": 1}, {"question": " ", "answer": None}
    assert to_rows(container([valid_record, empty_record, valid_record])) == [
        Row(1, "q", answer="1"),
        Row(3, "q", answer="1"),
    ]


def test_typed_answers_are_converted_to_text():
    assert parse_answers([True, np.False_, "TRUE", "FALSE", "Unknown"]) == ["True", "False", "True", "False", "Unknown"]
    assert parse_answers([1, 1.0, "1.0", np.float32(1), 0, 2.5]) == ["1", "1", "1", "1", "0", "2.5"]
    assert parse_answers(texts := ["None", "NA", "nan", "007", "3.0", "true"]) == texts


def test_class_labels_map_to_names_and_minus_one_to_none():
    data = datasets.Dataset.from_dict({"question": ["a", "b"], "label": [1, -1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).with_format("numpy")
    assert to_rows(data, need_answers=False, group_by="label")[0] == Row(1, "a", answer="yes", group="yes")
    assert to_rows(data, need_answers=False)[1].answer is None
    with pytest.raises(ValueError, match="Row 2: the label is -1"):
        to_rows(data)


def test_dataset_transform_is_applied():
    data = datasets.Dataset.from_dict({"text": ["q"]}).with_transform(lambda batch: {"question": batch["text"]})
    assert to_rows(data, need_answers=False) == [Row(1, "q")]


def test_group_values_are_converted_to_text(container):
    data = container([{"question": "q", "answer": "a", "depth": depth} for depth in (0, None, 2)])
    assert [row.group for row in to_rows(data, group_by="Depth")] == ["0", "none", "2"]


def test_equal_contexts_are_interned(container):
    rows = to_rows(
        container([{"context": "facts" + " " * index, "question": "q", "answer": "a"} for index in range(3)])
    )
    assert len({id(row.context) for row in rows}) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"text": "q", "label": "a"},
        {"Sentence": "q", "Category": "a"},
        {"utterance": "q", "intent": "a"},
        {"review": "q", "sentiment": "a"},
        {"prompt": "q", "response": "a"},
        {"text": "q", "label": "a", "comment": "other", "category": "other"},
        {"prompt": "q", "completion": "a", "text": "other", "target": "other"},
    ],
)
def test_classification_columns_need_no_mapping(record):
    assert to_rows([record]) == [Row(1, "q", answer="a")]


def test_metadata_columns_are_not_answers():
    assert to_rows([{"messages": [USER, ASSISTANT], "category": "other"}])[0].answer == "a"
    assert to_rows([{"question": "q", "labels": [1, 2]}], need_answers=False) == [Row(1, "q")]
    assert to_rows([{"text": "q", "class": "a", "intent": "b"}], need_answers=False) == [Row(1, "q")]


def test_conversations_written_by_pandas_are_parsed():
    assert to_rows([{"messages": str([USER, ASSISTANT])}]) == [Row(1, "u", "", "a", (USER,))]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"claim": "q"}, "No column holds the question"),
        ({"question": "q", "passage": "c"}, "'passage' may be the context"),
        ({"question": ["q"]}, "expected a list of messages"),
        (3, "expected an object"),
        (ValueError("not valid JSON"), "not valid JSON"),
    ],
)
def test_stream_rows_isolates_invalid_record(record, cause):
    ((first_row, error, last_row),) = stream_rows([{"question": "a"}, record, {"text": "b"}], None, 10)
    assert (first_row, last_row) == (Row(1, "a"), Row(3, "b"))
    assert isinstance(error, RowError) and error.number == 2 and cause in str(error) and "--columns" not in str(error)


def test_stream_rows_allows_mapped_column_to_be_absent_from_some_records():
    records = [{"question": "a", "facts": "c"}, {"question": "b"}]
    assert list(stream_rows(records, {"context": "facts"}, 1)) == [[Row(1, "a", "c")], [Row(2, "b")]]


@pytest.mark.parametrize("columns", [None, {"question": "typo"}, {"question": "claim", "context": "typo"}])
def test_stream_rows_rejects_unusable_columns(columns):
    with pytest.raises(ColumnError, match=r"Columns found: 'claim'.*--columns"):
        next(stream_rows([{"claim": "q"}], columns, 10))


def make_rows(sizes):
    contexts = [f"context {index}" for index, size in enumerate(sizes) for _ in range(size)]
    return [Row(index + 1, f"question {index}", context) for index, context in enumerate(contexts)]


@pytest.mark.parametrize("seed", range(10))
def test_hold_out_preserves_context_groups_and_row_order(seed):
    rng = random.Random(seed)
    rows = make_rows([rng.randint(1, 30) for _ in range(rng.randint(8, 200))])
    rows = [replace(row, number=index) for index, row in enumerate(rng.sample(rows, len(rows)))]
    train, validation = hold_out(rows, seed=seed)
    assert len(train) > len(validation) > 0
    assert not {row.context for row in train} & {row.context for row in validation}
    validation_numbers = {row.number for row in validation}
    assert (train, validation) == (
        [row for row in rows if row.number not in validation_numbers],
        [rows[index] for index in sorted(validation_numbers)],
    )


def test_hold_out_assigns_linked_texts_to_one_split():
    rows = [Row(1, f"{index} {a}", f"{index} {b}") for index in range(70) for a, b in ("ab", "bc", "cd")]
    train, validation = ({text for row in split for text in (row.context, row.question)} for split in hold_out(rows))
    assert validation
    assert not train & validation


@pytest.mark.parametrize("context", ["", "One instruction for all rows."])
def test_hold_out_splits_by_question_without_distinct_contexts(context):
    train, validation = hold_out([Row(index, f"question {index // 2}", context) for index in range(200)])
    assert len(validation) == 30
    assert not {row.question for row in train} & {row.question for row in validation}


@pytest.mark.parametrize(("row_count", "expected_count"), [(0, 0), (8, 0), (200, 30), (4000, 200), (30_000, 1000)])
def test_hold_out_size_scales_with_row_count(row_count, expected_count):
    assert len(hold_out(make_rows([1] * row_count))[1]) == expected_count


def test_hold_out_returns_no_validation_for_identical_rows():
    rows = [Row(index, "q", "c") for index in range(50)]
    assert hold_out(rows) == (rows, [])


def test_hold_out_depends_on_seed_not_string_hashes():
    rows = make_rows([2] * 100)
    renamed_rows = [replace(row, context=row.context.upper()) for row in rows]
    numbers = [
        [row.number for row in hold_out(data, seed=seed)[1]] for data, seed in ((rows, 0), (renamed_rows, 0), (rows, 1))
    ]
    assert numbers[0] == numbers[1] != numbers[2]
