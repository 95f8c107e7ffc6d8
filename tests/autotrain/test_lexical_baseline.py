import json
import random
from pathlib import Path

import pytest

from relit_hf.autotrain import lexical_baseline
from relit_hf.autotrain.lexical_baseline import score_lexical_baseline
from relit_hf.cli.main import main
from relit_hf.rows import hold_out, to_rows
from tests.tiny import COLORS, make_copy_rows, make_lookup_rows


def make_keyword_rows(row_count, column="question", suffix=""):
    """A word in `column` determines the answer."""
    rng = random.Random(0)
    return [
        {"question": "So?", column: f"item {index} is {color}{suffix}", "answer": color}
        for index, color in enumerate(rng.choices(COLORS, k=row_count))
    ]


@pytest.mark.parametrize("column", ["context", "question"])
def test_baseline_generalizes_to_unseen_word_forms(column):
    train_rows, test_rows = (to_rows(make_keyword_rows(60, column, suffix)) for suffix in ("", "ish"))
    assert score_lexical_baseline(train_rows, test_rows) == {"accuracy": 1, "rows": 60}


def test_baseline_stays_at_chance_without_lexical_signal():
    rows = to_rows(make_lookup_rows(200))
    assert 0.3 < score_lexical_baseline(rows[:300], rows[300:])["accuracy"] < 0.7


def test_baseline_samples_large_data(monkeypatch):
    monkeypatch.setattr(lexical_baseline, "MAX_CHARACTERS", 1000)
    rows = to_rows(sorted(make_keyword_rows(1000), key=lambda row: row["answer"]))
    scores = score_lexical_baseline(rows, rows[::10])
    assert scores["accuracy"] == 1 and scores["rows"] < 70


def test_baseline_selects_among_choices():
    test_rows = to_rows([{"question": "red red blue", "answer": "blue", "choices": ["blue", "pink"]}])
    assert score_lexical_baseline(to_rows(make_keyword_rows(60)), test_rows)["accuracy"] == 1


def test_baseline_accepts_single_label():
    rows = to_rows([{"question": "So?", "answer": answer} for answer in ("a", "a", "A", "b")])
    assert score_lexical_baseline(rows[:2], rows[2:])["accuracy"] == 0.5


def test_train_prints_baseline_for_labels_only(backbone_directory, capsys):
    command = ["train", "--data=rows.jsonl", f"--backbone={backbone_directory}", "--max-steps=1", "--preset=general"]
    rows = make_keyword_rows(100)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main([*command, "--output=labels"]) == 0
    row_count = len(hold_out(to_rows(rows))[0])
    assert f"TF-IDF baseline, fitted on {row_count} rows, scores 100.0%" in capsys.readouterr().err

    rows = [{**row, "answer": f"number {index}"} for index, row in enumerate(make_copy_rows(25))]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main([*command, "--output=text"]) == 0 and "TF-IDF" not in capsys.readouterr().err
