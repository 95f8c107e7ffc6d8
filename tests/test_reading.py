import gzip
import io
import json
import os
import textwrap
import uuid
from dataclasses import replace
from unittest.mock import Mock

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relit_hf.reading import read_split, read_splits, read_training_splits, stream_split
from relit_hf.rows import Row, RowError, stream_rows, to_rows

ANSWERS = ["007", "None", "NA", "2024-01-02", "1e3"]
RECORDS = [{"context": 'Zoë, "red";\nkind', "question": "2024-01-02", "answer": answer} for answer in ANSWERS]
FRAME = pd.DataFrame(RECORDS)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
VALID_FILES = {
    "a.csv": FRAME.to_csv(index=False),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "windows.CSV": "\ufeff" + FRAME.to_csv(index=False).replace("\n", "\r\n"),
    "index.csv": FRAME.to_csv(),
    "padded.csv": "\n,,\n" + FRAME.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False) + ",,\n\n",
    "a.tsv": FRAME.to_csv(index=False, sep="\t"),
    "a.jsonl": "\ufeff" + LINES + "\n",
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=2),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    load_dataset = Mock(side_effect=ConnectionError("The Hub is unreachable."))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return load_dataset


def write_file(directory, name, content):
    content_bytes = content.encode() if isinstance(content, str) else content
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content_bytes) if name.endswith(".gz") else content_bytes)
    return path


def write_splits(directory, *names):
    for name in names:
        write_file(directory, name, json.dumps({"question": name}))


def get_questions(splits):
    return {name: list(data["question"]) for name, data in splits.items()}


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("name", [*VALID_FILES, "a.parquet"])
def test_all_formats_produce_equal_rows(tmp_path, name, suffix):
    splits = read_splits(write_file(tmp_path, name + suffix, VALID_FILES.get(name) or FRAME.to_parquet()))
    assert list(splits) == ["train"]
    assert to_rows(splits["train"]) == to_rows(RECORDS)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "question\nWho; me?\n\nb\n"), ("a.jsonl", '{"question": "Who; me?"}\n\n{"question": "b"}')],
)
def test_empty_rows_count_toward_row_numbers(tmp_path, name, text):
    rows = to_rows(read_split(write_file(tmp_path, name, text), "test"), need_answers=False)
    assert rows == [Row(1, "Who; me?"), Row(3, "b")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([True, "Unknown", 1.0], ["True", "Unknown", "1"]),
        ([1.5, True], ["1.5", "True"]),
        ([10**30, 1], [str(10**30), "1"]),
        (["1", ["b"], "true"], ["1", "b", "true"]),
    ],
)
def test_json_answers_may_mix_types(tmp_path, cells, expected):
    path = write_file(tmp_path, "a.json", json.dumps([{"question": "q", "answer": cell} for cell in cells]))
    assert [row.answer for row in to_rows(read_split(path, "test"))] == expected


def test_json_preserves_messages_and_late_columns(tmp_path):
    turns = [{"role": "user", "content": "é"}, {"role": "assistant", "content": "2024-01-02"}]
    records = [{"messages": turns}, {"messages": turns, "topic": "dates"}]
    data = read_split(write_file(tmp_path, "a.json", json.dumps(records)), "test")
    assert to_rows(data, group_by="topic") == to_rows(records, group_by="topic")


def test_parquet_keeps_class_label_names(tmp_path):
    data = datasets.Dataset.from_dict({"question": ["q"], "label": [1]})
    data.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    assert to_rows(read_split(tmp_path, "test"))[0].answer == "yes"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'q,a\n"x\ny",z\nx,y,z\n', "row 2: found 3 cells on line 4, but the header has 2"),
        ("a.csv", "q,a\nx\n", "row 1: found 1 cells"),
        ("a.csv", 'q,a\nx,y\n"x,y\nx,y\n', "row 2: .*quote"),
        ("a.csv", "```csv\ntext,label\nx,y\n```", "line 4 is a Markdown fence"),
        ("a.json", '[{"q": 1},\n', "row 1: not valid JSON, so reading stops here"),
        ("a.json", '[{"q": 1}] 2', "row 1: not valid JSON"),
        ("a.json", '[{"q": "é"}]'.encode("cp1252"), "row 1: .*not UTF-8"),
        ("a.json", " [ ]\n", "no rows"),
        ("a.csv", "q,a,Q\nx,y,z\n", "header: duplicate column 'q'"),
        ("a.csv", "q,a\nx,y\né,y\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("a.csv", "q,a\nx,y\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.csv", "q,a\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.json", "", "no rows"),
        ("a.jsonl", '{"q": 1}\n\n{"q": \n', "row 3: not valid JSON"),
        ("a.jsonl", '{"q": 1, "q": 2}', "row 1: duplicate column 'q'"),
        ("a.jsonl", '{"q": "x"}\n{"q": "\\ud83d"}', "row 2: .*unpaired surrogate"),
        ("a.jsonl", '```json\n{"q": 1}\n```', "line 1 is a Markdown fence"),
        ("a.json", '```json\n[{"q": 1}]\n```', "line 1 is a Markdown fence"),
        ("a.jsonl", '# My rows\n{"q": 1}', "line 1 is a comment"),
        ("a.jsonl", '\n// My rows\n{"q": 1}', "line 2 is a comment"),
        ("a.jsonl", 'My rows\n{"q": 1}', "line 1, character 1, near 'My rows'"),
        ("a.json", '[{"q": 1}, 2]', "row 2: expected a JSON object"),
        ("a.json", '[\n{"q": }]', "line 2"),
        ("a.json", '{\n"data": []}', "expected a list of rows"),
        ("a.parquet", "not Parquet at all", "Parquet"),
        ("a.xlsx", "", "expected a name that ends in"),
    ],
)
def test_malformed_file_error_names_file_row_and_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_splits(write_file(tmp_path, name, content))


@pytest.mark.parametrize("content_bytes", [LINES.encode(), gzip.compress(LINES.encode())[:-20]], ids=["plain", "cut"])
def test_corrupt_archive_error_names_file(tmp_path, content_bytes):
    (tmp_path / "a.jsonl.gz").write_bytes(content_bytes)
    with pytest.raises(ValueError, match=r"a\.jsonl\.gz: "):
        read_splits(tmp_path)


@pytest.mark.parametrize("name", ["dev.jsonl", "val.json", "Valid.jsonl.gz", "logic_validation.jsonl", "dev/a.jsonl"])
def test_directory_files_map_to_splits(tmp_path, name):
    write_splits(tmp_path, "train.jsonl", name, ".hidden.jsonl")
    assert get_questions(read_splits(tmp_path)) == {"train": ["train.jsonl"], "validation": [name]}


def test_shards_are_concatenated_in_order(tmp_path):
    write_splits(tmp_path, *(shards := ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]))
    assert get_questions(read_splits(tmp_path)) == {"train": shards}


def test_unused_files_are_reported(tmp_path, caplog):
    write_splits(tmp_path, "test.jsonl", "test_a.jsonl", "a_test.jsonl", "b_test.jsonl", "notes.json")
    assert get_questions(read_splits(tmp_path)) == {"test": ["test.jsonl"]}
    assert "notes.json, test_a.jsonl" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a_test.jsonl", "b_test.jsonl"], "both a_test.jsonl and b_test.jsonl"),
        (["a.jsonl", "b.jsonl"], "but found a.jsonl, b.jsonl"),
        ([], "but found no .csv"),
        (["train.jsonl", "dev.jsonl"], "no test split. Splits found: dev.jsonl, train.jsonl"),
    ],
)
def test_ambiguous_directory_error_lists_files(tmp_path, names, message):
    write_splits(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        read_split(tmp_path, "test")


def test_read_split_does_not_parse_other_splits(tmp_path):
    write_splits(tmp_path, "test.jsonl")
    write_file(tmp_path, "train.jsonl", "broken")
    assert len(read_split(tmp_path, "test")) == 1


def test_saved_datasets_are_loaded(tmp_path):
    data = datasets.Dataset.from_dict({"question": ["q"]})
    datasets.DatasetDict(train=data, dev=data).save_to_disk(tmp_path)
    assert get_questions(read_splits(tmp_path)) == {"train": ["q"], "validation": ["q"]}
    assert get_questions(read_splits(tmp_path / "dev")) == {"train": ["q"]}


def test_local_files_are_not_cached(tmp_path):
    path = write_file(tmp_path, "a.csv", "question\nold")
    original_stat = path.stat()
    assert read_split(path, "train").cache_files == []
    path.write_text("question\nnew")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_questions(read_splits(path)) == {"train": ["new"]}


@pytest.mark.parametrize("source", ["a.csv", "gone/a.jsonl.gz", "gone", "./gone/splits", "a/b/c", "here/splits"])
def test_missing_path_is_not_requested_from_hub(tmp_path, monkeypatch, hub, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(FileNotFoundError, match=source):
        read_splits(source)
    hub.assert_not_called()


@pytest.mark.parametrize(("source", "config"), [("owner/logic-v1.1", None), ("owner/logic-v1.1:main", "main")])
def test_hub_datasets_load_by_name_and_config(hub, source, config):
    parts = {name: datasets.Dataset.from_dict({"question": [name]}) for name in ("train", "dev")}
    hub.side_effect = [datasets.DatasetDict(parts)]
    assert get_questions(read_splits(source)) == {"train": ["train"], "validation": ["dev"]}
    hub.assert_called_once_with("owner/logic-v1.1", config)


def test_hub_failure_raises_os_error():
    with pytest.raises(OSError, match=r"owner/name is not a local path.*unreachable"):
        read_splits("owner/name")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sep=;\r\n" + VALID_FILES["semicolons.csv"]),
        ("a.csv", "My rules\n\n" + VALID_FILES["a.csv"]),
        ("a.csv", '"Rules, March";;\nExported today;;\n' + VALID_FILES["semicolons.csv"]),
        ("a.jsonl", VALID_FILES["list.json"]),
        ("a.jsonl", json.dumps(RECORDS)),
    ],
)
def test_reader_accepts_sep_line_title_and_json_array(tmp_path, name, content):
    assert to_rows(read_split(write_file(tmp_path, name, content))) == to_rows(RECORDS)


def test_column_error_mentions_possible_title(tmp_path):
    for title in ("My rules", "My rules,"):
        with pytest.raises(ValueError, match="title"):
            to_rows(read_split(write_file(tmp_path, "a.csv", f"{title}\nclaim,gold\nq,a\n")), {"question": "claim"})


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_stray_quotes_that_merge_rows_are_reported(tmp_path, caplog, name, delimiter):
    text = 'question|answer\nWho?|a\n"Go, he said|b\nWhy?|c\nIt is 5"|d\n'.replace("|", delimiter)
    assert len(read_split(write_file(tmp_path, name, text))) == 2
    assert "on line 3 spans lines that look like separate rows" in caplog.text


@pytest.mark.parametrize("text", ["\nWhere is my card?", "Why?\n", "So, who\nis it?", "a,b\nc", "\r\n\r\n", '"'])
@pytest.mark.parametrize("names", [["text", "category"], ["category", "text"]])
def test_valid_csv_round_trips(tmp_path, names, text):
    records = [{"text": text, "category": "b"}] * 2
    path = write_file(tmp_path, "a.csv", pd.DataFrame(records)[names].to_csv(index=False))
    assert list(read_split(path)) == records


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.csv", b"x", "found 1 cells on line 3"),
        ("a.csv", b"x,y,z", "found 3 cells on line 3"),
        ("a.csv", b'"x,y', "invalid quoting on line 3"),
        ("a.csv", b'"x" y,z', "invalid quoting on line 3"),
        ("a.csv", b"\xe9,y", "line 3 is not UTF-8"),
        ("a.jsonl", b'{"text": ', "not valid JSON at line 2"),
        ("a.jsonl", b'{"text": "\xe9"}', "line 2 is not UTF-8"),
        ("a.jsonl", b'{"text": 1, "text": 2}', "duplicate column"),
        ("a.jsonl", b"[1]", "expected a JSON object"),
        pytest.param("a.jsonl", b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_malformed_row_does_not_affect_other_rows(tmp_path, name, line, cause):
    template = b"text,id\na,1\n%b\nb,3\nc,4" if name == "a.csv" else b'{"text":"a"}\n%b\n{"text":"b"}\n{"text":"c"}'
    records = stream_split(write_file(tmp_path, name, template % line), yield_errors=True)
    ((first_row, error, *last_rows),) = stream_rows(records, None, 10)
    assert [first_row, *last_rows] == [Row(1, "a"), Row(3, "b"), Row(4, "c")]
    assert isinstance(error, RowError) and error.number == 2 and cause in str(error)


@pytest.mark.parametrize("indent", [None, 2])
def test_malformed_array_element_does_not_affect_other_rows(tmp_path, indent):
    elements = [textwrap.indent(json.dumps({"text": text, "tags": [{}]}, indent=indent), "  ") for text in "abc"]
    path = write_file(tmp_path, "a.json", "[\n" + ",\n".join(elements).replace('"b"', '"b') + "\n]")
    ((first_row, error, last_row),) = stream_rows(stream_split(path, yield_errors=True), None, 10)
    assert (first_row, last_row) == (Row(1, "a"), Row(3, "c")) and str(error).startswith("Row 2: not valid JSON")


def test_truncated_archive_yields_readable_rows_and_error(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-8])
    *records, error = stream_split(tmp_path, yield_errors=True)
    assert records == RECORDS and "is truncated" in str(error)


def test_standard_input_with_leading_comment_is_json(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'# My rows\n{"text": "a"}\n')))
    error, record = stream_split("-", yield_errors=True)
    assert "line 1 is a comment" in str(error) and record == {"text": "a"}


def test_parquet_columns_of_unsupported_types_are_converted(tmp_path):
    row_id, map_type = uuid.UUID(int=1), pa.map_(pa.string(), pa.string())
    columns = {"text": ["q"], "label": ["a"], "id": pa.array([row_id.bytes], pa.uuid())}
    columns |= {"hints": pa.array([[("red", "True")]], map_type), "tags": pa.array([[[]]], pa.list_(map_type))}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    expected = Row(1, "q", answer="a", group=str(row_id), hints=(("red", "True"),))
    assert to_rows(read_split(path), group_by="id") == [expected]
    assert next(stream_rows(stream_split(path), None, 1)) == [Row(1, "q")]


@pytest.mark.parametrize("pattern", [None, "{}.jsonl", "data/{}-00000-of-00001.jsonl.gz"])
def test_split_is_selected_by_exact_name(tmp_path, hub, pattern):
    names = ["train", "validation_matched", "validation_mismatched", "unsupervised"]
    hub.side_effect, hub.return_value = None, {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    for name in names if pattern else ():
        write_file(tmp_path, pattern.format(name), json.dumps({"text": name}))
    source = tmp_path if pattern else "owner/mnli"
    assert [read_split(source, name)[0]["text"] for name in names] == names
    assert list(read_splits(source)) == ["train"]
    with pytest.raises(ValueError, match=r"validation_matched.* and .*validation_mismatched.* could be"):
        read_split(source, "validation")


@pytest.mark.parametrize("name", [*VALID_FILES, "a.parquet"])
def test_stream_split_matches_read_split(tmp_path, name):
    path = write_file(tmp_path, name, VALID_FILES.get(name) or FRAME.to_parquet())
    streamed_rows = [row for chunk in stream_rows(stream_split(path), None, 2) for row in chunk]
    assert streamed_rows == [replace(row, answer=None) for row in to_rows(RECORDS)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "claim\tgold\tcity, state, zip\nq\ta\tx\n"),
        ("a.csv", "claim;gold;Amount, EUR\nq;a;1,5\n"),
        ("a.csv", 'claim,gold,"a;b;c;d"\nq,a,x\n'),
    ],
)
def test_delimiter_is_not_taken_from_column_name(tmp_path, name, content):
    data = read_split(write_file(tmp_path, name, content))
    assert to_rows(data, {"question": "claim", "answer": "gold"}) == [Row(1, "q", answer="a")]


def test_tsv_without_quoting_keeps_literal_quotes(tmp_path):
    texts = ['"Great" is too much', '"Go, he said', "Fine"]
    path = write_file(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\ta\r\n" for text in texts))
    assert list(read_split(path)) == [{"text": text, "label": "a"} for text in texts]


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "\ufefftext,label\nq,a\n"), ("a.jsonl", '\ufeff{"text": "q", "label": "a"}\n')]
)
def test_concatenated_files_have_only_their_rows(tmp_path, name, content):
    rows = to_rows(read_split(write_file(tmp_path, name, content * 2)))
    assert [(row.question, row.answer) for row in rows] == [("q", "a")] * 2


@pytest.mark.parametrize("first_line", ["[INFO] Exported", '["text"]', "{"])
def test_malformed_first_json_line_does_not_affect_other_rows(tmp_path, first_line):
    path = write_file(tmp_path, "a.jsonl", first_line + '\n{"text": "a"}\n{"text": "b"}\n')
    error, *records = stream_split(path, yield_errors=True)
    assert isinstance(error, ValueError) and records == [{"text": "a"}, {"text": "b"}]


def test_stream_split_ignores_media_columns_and_saved_format(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["q"], "id": [3], "photo": [{"bytes": b"corrupt", "path": None}]})
    data.cast_column("photo", datasets.Image()).with_format("numpy", columns=["id"]).save_to_disk(tmp_path)
    assert list(stream_split(tmp_path)) == [{"text": "q", "id": 3}]


@pytest.mark.parametrize(
    ("train_split", "expected"),
    [
        (None, {"train": ["train.jsonl"], "validation": ["dev.jsonl"]}),
        ("train_r2", {"train": ["train_r2.jsonl"], "validation": ["dev.jsonl"]}),
        ("dev", {"train": ["dev.jsonl"]}),
    ],
)
def test_training_splits_follow_exact_name_and_skip_test_split(tmp_path, train_split, expected):
    write_splits(tmp_path, "train.jsonl", "train_r2.jsonl", "dev.jsonl")
    write_file(tmp_path, "test.jsonl", "broken")
    assert get_questions(read_training_splits(tmp_path, train_split)) == expected
