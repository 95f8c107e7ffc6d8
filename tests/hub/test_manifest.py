"""A save replaces or deletes only the files that relit-hf wrote."""

from pathlib import Path

import pytest
from transformers import AutoModel, AutoTokenizer

from relit_hf import get_relit_model
from relit_hf.hub.manifest import MANIFEST
from relit_hf.hub.saving import allow_overwrite, validate_output_model, write_report
from tests.tiny import create_tiny_config

OUTPUT = Path("out")


@pytest.fixture(scope="module")
def model(backbone_directory):
    return get_relit_model(backbone_directory, create_tiny_config())


def write_user_file(name):
    (OUTPUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUTPUT / name).write_text("Mine.")


def read_files():
    return {path: path.read_bytes() for path in OUTPUT.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "config.json", "model.safetensors"]
)
def test_user_file_is_replaced_only_with_overwrite(model, name):
    write_user_file(name)
    for write_output in (model.save_pretrained, validate_output_model):
        with pytest.raises(FileExistsError, match=f"holds {name}, which relit-hf did not write"):
            write_output(OUTPUT)
    assert read_files() == {OUTPUT / name: b"Mine."}
    allow_overwrite(OUTPUT)
    model.save_pretrained(OUTPUT)
    assert AutoModel.from_pretrained(OUTPUT).tokenizer.get_vocab() == model.tokenizer.get_vocab()


def test_onnx_export_directory_is_rejected_even_with_overwrite(model):
    write_user_file("relit_onnx.json")
    with pytest.raises(FileExistsError, match="holds an ONNX export"):
        validate_output_model(OUTPUT, overwrite=True)
    with pytest.raises(FileExistsError, match="holds an ONNX export"):
        model.save_pretrained(OUTPUT)


def test_equivalent_user_tokenizer_is_preserved(model, backbone_directory):
    AutoTokenizer.from_pretrained(backbone_directory, model_max_length=99).save_pretrained(OUTPUT)
    user_files = read_files()
    model.save_pretrained(OUTPUT)
    model.save_pretrained(OUTPUT)
    assert user_files.items() <= read_files().items()
    assert AutoModel.from_pretrained(OUTPUT).tokenizer.model_max_length == 99


def test_user_tokenizer_with_other_vocabulary_is_rejected(model, backbone_directory):
    tokenizer = AutoTokenizer.from_pretrained(backbone_directory)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(OUTPUT)
    with pytest.raises(FileExistsError, match=r"tokenizer\.json"):
        model.save_pretrained(OUTPUT)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_save_deletes_only_obsolete_managed_files(model, monkeypatch, has_manifest):
    model.save_pretrained(OUTPUT)
    if not has_manifest:  # as in formats 1 to 6
        (OUTPUT / MANIFEST).unlink()
    write_user_file("lora/adapter_config.json")
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    model.save_pretrained(OUTPUT)
    assert not (OUTPUT / "chat_template.jinja").exists()
    write_user_file("chat_template.jinja")
    model.save_pretrained(OUTPUT)
    assert (OUTPUT / "chat_template.jinja").read_text() == (OUTPUT / "lora/adapter_config.json").read_text() == "Mine."


def test_manifest_entry_does_not_delete_arbitrary_file(model):
    write_user_file("notes.txt")
    (OUTPUT / MANIFEST).write_text("notes.txt\n")
    model.save_pretrained(OUTPUT)
    assert (OUTPUT / "notes.txt").read_text() == "Mine."


def test_report_replaces_previous_report_but_not_user_file(model, caplog):
    write_user_file("losses.csv")
    model.save_pretrained(OUTPUT)
    for name, content in [("losses.csv", "new"), ("losses.png", "old"), ("losses.png", "new")]:
        write_report(OUTPUT / name, lambda path, content=content: path.write_text(content))
    assert ((OUTPUT / "losses.csv").read_text(), (OUTPUT / "losses.png").read_text()) == ("Mine.", "new")
    assert "losses.csv: the file exists" in caplog.text


def test_unrelated_user_files_are_kept_and_do_not_change_tokenizer(model):
    write_user_file("_earlier/config.json")
    (OUTPUT / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (OUTPUT / "added_tokens.json").write_text('{"Ann is": 384}')
    user_files = read_files()
    model.save_pretrained(OUTPUT)
    assert user_files.items() <= read_files().items()
    tokenizer = AutoModel.from_pretrained(OUTPUT).tokenizer
    assert (tokenizer.eos_token, tokenizer.get_vocab()) == ("<|end|>", model.tokenizer.get_vocab())
