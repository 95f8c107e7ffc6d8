"""One run owns an output directory, and replaces only what relit-hf wrote."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from relit_hf import ReLITTrainer
from relit_hf.autotrain.output_directory import LOCK_FILE, lock_output_directory
from relit_hf.cli.main import main
from relit_hf.hub.saving import ONNX_CONFIG
from tests.tiny import make_lookup_rows

LOCK_HOLDER = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"


@pytest.fixture
def command(backbone_directory):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, make_lookup_rows(15))))
    flags = ["--preset=deduction", "--max-steps=1", f"--backbone={backbone_directory}"]
    return ["train", "--data=rows.jsonl", "--output=out", *flags]


def write_user_file(name):
    path = Path("out", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"owner": "user"}')
    return path


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]], ids=str)
def test_second_run_is_rejected(command, capsys, flags):
    with lock_output_directory(Path("out"), overwrite=False):
        assert main([*command, *flags]) == 1 and "Another run is writing to out" in capsys.readouterr().err
        assert Path("out", LOCK_FILE).exists()


def test_run_holds_lock_until_adapter_is_saved(command, monkeypatch):
    save_model = ReLITTrainer.save_model

    def save_and_assert_locked(trainer):
        save_model(trainer)
        with pytest.raises(FileExistsError, match="Another run"), lock_output_directory(Path("out"), overwrite=True):
            pass

    monkeypatch.setattr(ReLITTrainer, "save_model", save_and_assert_locked)
    assert main(command) == 0
    assert Path("out/model.safetensors").exists() and not Path("out", LOCK_FILE).exists()


def test_lock_is_released_when_process_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOCK_HOLDER, f"out/{LOCK_FILE}"], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(FileExistsError, match="Another run"), lock_output_directory(Path("out"), overwrite=False):
            pass
        process.kill()
    with lock_output_directory(Path("out"), overwrite=False):
        assert Path("out", LOCK_FILE).exists()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("tokenizer.json", []),
        ("controls.json", ["--controls", "--overwrite"]),
        ("_unfinished/notes.txt", ["--overwrite"]),
        (ONNX_CONFIG, ["--overwrite"]),
    ],
)
def test_run_is_rejected_if_it_would_replace_user_file(command, capsys, name, flags):
    path = write_user_file(name)
    assert main([*command, *flags]) == 1 and path.name in capsys.readouterr().err
    assert [file for file in Path("out").rglob("*") if file.is_file()] == [path]
    assert json.loads(path.read_text()) == {"owner": "user"}


def test_run_keeps_user_files_and_deletes_stale_baselines(command):
    paths = [write_user_file(name) for name in ("controls.json", "losses.csv")]
    assert main(command) == 0
    assert [json.loads(path.read_text()) for path in paths] == [{"owner": "user"}] * 2
    Path("out/controls.json").write_text(json.dumps({"this adapter": {"accuracy": 0.5}}))
    assert main([*command, "--overwrite"]) == 0 and not Path("out/controls.json").exists()


def test_rejected_overwrite_leaves_user_file_protected(command, capsys):
    path = write_user_file("tokenizer.json")
    assert main([*command, "--overwrite", "--columns=question=missing"]) == 1
    assert main(command) == 1 and "holds tokenizer.json" in capsys.readouterr().err
    assert json.loads(path.read_text()) == {"owner": "user"}
    assert main([*command, "--overwrite"]) == 0 and "owner" not in json.loads(path.read_text())


def test_failed_run_leaves_no_directory(command):
    Path("rows.jsonl").unlink()
    assert main(command) == 1 and not Path("out").exists()
