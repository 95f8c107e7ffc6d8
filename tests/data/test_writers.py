import csv
import gzip
import json

import pytest

from relit_hf.data.writers import write_records

RECORDS = [{"question": "Zoë is 赤.", "prediction": "True"}, {"question": 'a,"b"\nc', "scores": {"True": 0.5}}]


def read_table(path, delimiter=","):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def test_write_records_defaults_to_json_lines_on_stdout(capsys):
    write_records(iter(RECORDS), None)
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == RECORDS


@pytest.mark.parametrize("name", ["out.jsonl", "out.txt", "new/out", "out.jsonl.gz"])
def test_non_table_suffixes_select_utf8_json_lines(tmp_path, name):
    write_records(RECORDS, tmp_path / name)
    content_bytes = (tmp_path / name).read_bytes()
    text = (gzip.decompress(content_bytes) if name.endswith(".gz") else content_bytes).decode()
    assert "Zoë" in text
    assert [json.loads(line) for line in text.splitlines()] == RECORDS


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_tables_serialize_nested_values_as_json(tmp_path, name, delimiter):
    write_records(iter(RECORDS), tmp_path / name, ["question", "prediction", "scores"])
    assert read_table(tmp_path / name, delimiter) == [
        {"question": "Zoë is 赤.", "prediction": "True", "scores": ""},
        {"question": 'a,"b"\nc', "prediction": "", "scores": '{"True": 0.5}'},
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-3+A1", "@SUM(A1)", "\tx", "\rx", "-A", "-3\n=1"])
def test_formulas_are_escaped_in_cells_and_headers(tmp_path, text):
    write_records([{text: text}], tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv") == [{f"'{text}": f"'{text}"}]


@pytest.mark.parametrize("value", [-3, "-3", -0.5, "+2.5", -1e-07, "a=b", "+", "-", "+/-", "--", "="])
def test_numbers_and_plain_text_are_not_escaped(tmp_path, value):
    write_records([{"x": value}], tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv") == [{"x": str(value)}]


def test_interrupted_write_preserves_existing_file_and_partial_output(tmp_path):
    def yield_then_interrupt():
        yield RECORDS[0]
        raise KeyboardInterrupt

    path = tmp_path / "out.jsonl"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_records(yield_then_interrupt(), path)
    assert path.read_text() == "earlier"
    assert json.loads((tmp_path / "out.jsonl.partial").read_bytes()) == RECORDS[0]


def test_symlink_target_receives_output(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_records([{"x": 1}], tmp_path / "link")
    assert (tmp_path / "real").read_text() == '{"x": 1}\n'


def test_write_records_rejects_directory_path(tmp_path):
    with pytest.raises(OSError, match=tmp_path.name):
        write_records(RECORDS, tmp_path)


def test_replacement_keeps_permissions_and_existing_partial_file(tmp_path):
    path, partial_path = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    path.touch(0o640)
    partial_path.write_text("Mine.")
    expected_mode = path.stat().st_mode
    write_records([{"x": 1}], path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        path.name: '{"x": 1}\n',
        partial_path.name: "Mine.",
    }
    assert path.stat().st_mode == expected_mode
