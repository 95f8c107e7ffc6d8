"""Saving to and loading from directories: interruptions, damaged files and untrusted files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

from relit_hf import ReLITConfig, ReLITForCausalLM, get_relit_model
from relit_hf.configuration_relit import FORMAT_VERSION
from tests.tiny import (
    assert_close,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    make_random_ids,
    randomize_readout,
)

FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"
INPUT_IDS = make_random_ids(1, 8)


@pytest.fixture
def model(backbone_directory):
    model = randomize_readout(get_relit_model(backbone_directory, create_tiny_config()))
    model.save_pretrained("saved")
    return model


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def test_loading_restores_state_dict_and_applies_overrides(model):
    loaded = AutoModelForCausalLM.from_pretrained("saved", thinking_steps=7, attn_implementation="eager")
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in loaded.state_dict().items())
    assert loaded.backbone.config._attn_implementation == "eager"
    assert_close(loaded(INPUT_IDS).logits, model(INPUT_IDS, thinking_steps=7).logits)


@pytest.mark.parametrize("override", [{"width": 64}, {"taps": [1]}, {"halting": False}], ids=str)
def test_loading_rejects_architecture_override(model, override):
    with pytest.raises(ValueError, match=f"built with {next(iter(override))}="):
        AutoModel.from_pretrained("saved", **override)


def test_loading_restores_backbone_dtype(backbone_directory):
    model = randomize_readout(get_relit_model(backbone_directory, create_tiny_config(), dtype=torch.bfloat16))
    model.save_pretrained("saved")
    assert torch.equal(AutoModel.from_pretrained("saved")(INPUT_IDS).logits, model(INPUT_IDS).logits)
    assert AutoModel.from_pretrained("saved", dtype=torch.float32).dtype == torch.float32
    assert AutoModel.from_pretrained("saved", backbone=model.backbone, dtype="bfloat16").dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"dtype=torch.float32 does not apply .* torch.bfloat16"):
        AutoModel.from_pretrained("saved", backbone=model.backbone, dtype=torch.float32)


@pytest.mark.parametrize("move_count", [0, 2, 5, 7])
def test_interrupted_save_preserves_previous_adapter(model, monkeypatch, move_count):
    expected, replace, calls = model(INPUT_IDS).logits, Path.replace, []
    randomize_readout(model).config.thinking_steps = 2

    def replace_or_interrupt(source, target):
        if len(calls) == move_count:
            shutil.copytree("saved", "killed")  # the state that SIGKILL would leave here
            raise KeyboardInterrupt
        calls.append(replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        model.save_pretrained("saved")
    for directory in ("saved", "killed"):
        assert_close(AutoModel.from_pretrained(directory)(INPUT_IDS).logits, expected)
    model.save_pretrained("killed")
    assert_close(AutoModel.from_pretrained("killed")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_save_preserves_user_files_and_other_models(model, backbone_directory):
    Path("saved/README.md").write_text("Mine.")
    Path("saved/notes.txt").write_text("Mine.")
    model.save_pretrained("saved")
    assert Path("saved/README.md").read_text() == Path("saved/notes.txt").read_text() == "Mine."
    with pytest.raises(FileExistsError, match="holds a llama model"):
        model.save_pretrained(backbone_directory)


def test_save_rejects_modified_backbone():
    model = create_tiny_model()
    model.backbone.model.layers[1].mlp.up_proj.weight.data += 0.01
    with pytest.raises(ValueError, match="differs in layer 2"):
        model.save_pretrained("saved")


def delete_weight():
    weights = load_file("saved/model.safetensors")
    del weights["model.adapter.z0"]
    save_file(weights, "other.safetensors")
    Path("other.safetensors").replace("saved/model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: Path("saved/model.safetensors").write_bytes(b"\0" * 20), "model.safetensors is damaged"),
        (lambda: Path("saved/model.safetensors").rename("saved/pytorch_model.bin"), "has no model.safetensors"),
        (delete_weight, "z0 is missing"),
        (lambda: Path("saved/config.json").write_text("{"), "not a valid JSON"),
        (lambda: Path("saved/tokenizer.json").write_text("{"), "tokenizer in saved is damaged"),
        (lambda: edit_json("saved/config.json", width=64), "where config.json needs"),
        (lambda: edit_json("saved/config.json", format_version=99, width="auto"), "format version 99"),
        (lambda: edit_json("saved/config.json", thinking_steps=10**9), "thinking_steps must be"),
        (lambda: edit_json("saved/config.json", backbone_name="/somewhere/local"), "not a name on the Hub"),
        (lambda: edit_json("saved/config.json", backbone_fingerprint=None), "backbone_fingerprint"),
        (lambda: Path("saved/_local_backbone.txt").unlink(), "names no backbone"),
    ],
)
def test_loading_reports_cause_of_damage(model, corrupt, message):
    corrupt()
    with pytest.raises((ValueError, OSError), match=message):
        ReLITForCausalLM.from_pretrained("saved")


MARKER_SCRIPT = "import pathlib; pathlib.Path('ran').touch()\n"


@pytest.mark.parametrize("trust_remote_code", [None, True])
def test_loading_executes_no_adapter_code(model, trust_remote_code):
    Path("saved/relit_entry.py").write_text(MARKER_SCRIPT)
    edit_json("saved/tokenizer_config.json", auto_map={"AutoTokenizer": ["relit_entry.T", "relit_entry.T"]})
    assert_close(
        AutoModel.from_pretrained("saved", trust_remote_code=trust_remote_code)(INPUT_IDS).logits,
        model(INPUT_IDS).logits,
    )
    assert not Path("ran").exists()


def test_trust_remote_code_does_not_extend_to_backbone(model, backbone_directory):
    shutil.copytree(backbone_directory, "custom")
    Path("saved/_local_backbone.txt").write_text(str(Path("custom").resolve()))
    Path("custom/model.safetensors").unlink()
    torch.save(create_tiny_backbone().state_dict(), "custom/pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        AutoModel.from_pretrained("saved", trust_remote_code=True)
    Path("custom/marker.py").write_text(MARKER_SCRIPT)
    edit_json("custom/config.json", model_type="custom", auto_map={"AutoConfig": "marker.C"})
    with pytest.raises(ValueError, match="custom code"):
        AutoModel.from_pretrained("saved", trust_remote_code=True)
    assert not Path("ran").exists()


@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("format-*")), ids=lambda directory: directory.name)
def test_format_fixture_reproduces_logits(directory):
    model = AutoModel.from_pretrained(directory, backbone=FIXTURES / "backbone")
    expected = load_file(directory / "expected.safetensors")
    inputs = model.tokenizer(model.format_prompt("Bob is red", "Ann Bob is blue."), return_tensors="pt")
    assert_close(model(**inputs, thinking_steps=7).logits[0, -1], expected["logits"])


def test_current_format_has_fixture():
    assert (FIXTURES / f"format-{FORMAT_VERSION}").is_dir()


def test_compiled_model_saves_weights(model):
    expected = randomize_readout(model)(INPUT_IDS).logits
    Trainer(torch.compile(model), TrainingArguments("saved", use_cpu=True)).save_model()
    assert_close(AutoModel.from_pretrained("saved")(INPUT_IDS).logits, expected)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda model: {"state_dict": {"other": torch.ones(1)}}, "is missing"),
        (lambda model: model.adapter.z0.data.fill_(torch.nan).numel() and {}, "NaN or infinite"),
        (lambda model: model.config.update({"width": 64}) or {}, "built with width=32"),
    ],
)
def test_save_rejects_unloadable_adapter(model, corrupt, message):
    expected = model(INPUT_IDS).logits
    with pytest.raises(ValueError, match=message):
        model.save_pretrained("saved", **corrupt(model))
    assert_close(AutoModel.from_pretrained("saved")(INPUT_IDS).logits, expected)


@pytest.mark.parametrize(
    "override",
    [{"bidirectional_context": False}, {"answer_cue": ":"}, {"copy_keys": False}, {"answer_labels": ["a", "b"]}],
    ids=str,
)
def test_loading_rejects_override_of_trained_fields(adapter_directory, override):
    with pytest.raises(ValueError, match=f"built with {next(iter(override))}="):
        AutoModel.from_pretrained(adapter_directory, **override)


def test_config_rejects_answer_cue_with_template():
    for options in ({"preset": "inference"}, {"prompt_template": "{question}?"}):
        with pytest.raises(ValueError, match="answer_cue has no effect"):
            create_tiny_config(answer_cue=" =", **options)


def test_old_format_keeps_line_breaks_and_resets_threshold():
    saved = json.loads((FIXTURES / "format-2/config.json").read_text())
    config = ReLITConfig.from_dict({**saved, "halt_threshold": 0.9})
    config.reset_validation()
    assert config.halt_threshold is None
    model = AutoModel.from_pretrained(FIXTURES / "format-2", backbone=FIXTURES / "backbone")
    assert "red.\nAnn" in model.format_prompt("Bob", "Bob is red.\nAnn is blue.")


def test_stock_trainer_saves_backbone_temperature_without_do_sample(backbone_directory):
    shutil.copytree(backbone_directory, "backbone")
    edit_json("backbone/generation_config.json", temperature=0.6, _from_model_config=False)
    model = get_relit_model("backbone", create_tiny_config())
    arguments = TrainingArguments("out", max_steps=1, use_cpu=True)
    rows = [{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}]
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=model.tokenizer)
    trainer.train()
    trainer.save_model()
    trainer.save_model()
    assert AutoModel.from_pretrained("out").generation_config.temperature == 0.6


def test_loading_peft_directory_names_the_cause():
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        ReLITForCausalLM.from_pretrained("lora")
