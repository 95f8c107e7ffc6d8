"""The private upstream APIs that saving and loading depend on. A failure here means that an upgrade changed one."""

import inspect
import logging

import pytest
from transformers import AutoModelForCausalLM, Trainer

from relit_hf import ReLITTrainer, get_relit_model
from relit_hf.backbone.layers import skip_upper_layers
from relit_hf.training.trainer_saving import SavingMixin
from tests.tiny import create_quick_arguments, create_tiny_backbone, create_tiny_config, make_lookup_rows


def list_parameter_names(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("method_name", ["save_model", "_save", "_get_output_dir", "_push_from_checkpoint"])
def test_trainer_override_matches_upstream_signature(method_name):
    expected = list_parameter_names(getattr(Trainer, method_name))
    assert list_parameter_names(getattr(SavingMixin, method_name)) == expected


def test_save_checkpoint_calls_overridden_methods(backbone_directory, tmp_path, monkeypatch):
    model, pushed_directories = get_relit_model(backbone_directory, create_tiny_config()), []
    trainer = ReLITTrainer(model, create_quick_arguments("out", max_steps=1), train_dataset=make_lookup_rows(4))
    trainer.train()
    trainer.args.push_to_hub = True
    monkeypatch.setattr(trainer, "_push_from_checkpoint", pushed_directories.append)
    trainer.save_recovery_checkpoint(tmp_path / "recovery")
    checkpoint = tmp_path / "recovery" / "checkpoint-1"
    assert pushed_directories == [str(checkpoint)]
    assert (checkpoint / "optimizer.pt").is_file() and not (checkpoint / "training_args.bin").exists()


def test_load_report_is_suppressed_for_skipped_layers(backbone_directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers.modeling_utils"), "handlers", [caplog.handler])
    with caplog.at_level(logging.WARNING, "transformers"):
        get_relit_model(backbone_directory, create_tiny_config("deduction"))
        assert "LOAD REPORT" not in caplog.text
        with skip_upper_layers(create_tiny_backbone().config, 1):
            AutoModelForCausalLM.from_pretrained(backbone_directory)
    assert "LOAD REPORT" in caplog.text
