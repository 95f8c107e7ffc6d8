"""The benchmarks that are too slow to run: their imports, and the logic that their results depend on."""

import json
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import SimpleNamespace

import pytest

import benchmarks
from benchmarks import depth_lora, lora_tuning
from benchmarks.chain_targets import prepend_chains
from benchmarks.depth import disable_links
from relit_hf import predict
from relit_hf.rows import Row
from tests.tiny import create_model_for_rows, make_lookup_rows


@pytest.mark.parametrize("name", [module.name for module in iter_modules(benchmarks.__path__)])
def test_benchmark_imports_and_describes_itself(name):
    assert import_module(f"benchmarks.{name}").__doc__


def test_link_ablation_changes_predictions():
    rows = make_lookup_rows(10)
    model = create_model_for_rows(rows, "links")
    (expected,) = predict(model, rows[:1], thinking_steps=4)
    with disable_links():
        (ablated,) = predict(model, rows[:1], thinking_steps=4)
    assert ablated.probabilities != pytest.approx(expected.probabilities)


def test_chain_precedes_answer():
    rows = [
        Row(index, f"Does a{index} need c{index}?", f"b{index} needs c{index}. a{index} needs b{index}.", answer="Yes")
        for index in range(20)
    ]
    assert prepend_chains(rows)[7].answer == "a7 -> b7 -> c7. Yes"


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_depth_benchmark_scores_lora_and_block_on_same_rows(backbone_directory, monkeypatch):
    monkeypatch.setattr(lora_tuning, "TUNING_UPDATES", 1)
    monkeypatch.setitem(depth_lora.DEFAULT_SETTINGS, "max_steps", 2)
    Path("lookup").mkdir()
    for seed, split in enumerate(("train", "test")):
        lines = [json.dumps({**row, "depth": index % 2}) for index, row in enumerate(make_lookup_rows(60, seed))]
        Path("lookup", f"{split}.jsonl").write_text("\n".join(lines))
    options = {"data": Path("lookup"), "backbone": str(backbone_directory), "minutes": 0.005, "rows_per_depth": 4}
    lora, block = (depth_lora.run_benchmark(Namespace(method=method, **options)) for method in ("lora", "block"))
    assert lora["test_rows"] == block["test_rows"] == {"0": 4, "1": 4}
    assert lora["tuning_losses"][lora["learning_rate"]] == min(lora["tuning_losses"].values())
    lines = depth_lora.format_table([block, lora | {"is_lower_bound": True}]).splitlines()
    assert [line.split(" | ")[0] for line in lines[2:]] == ["| **`lookup`**", "| LoRA †", "| link block"]


@pytest.mark.parametrize(
    ("accuracies", "has_converged"),
    [([0.5] * 6, False), ([0.9, 0.8, 0.8], False), ([0.9, 0.8, 0.8, 0.8], True), ([1.0], True)],
)
def test_lora_converges_only_above_majority_baseline(accuracies, has_converged):
    rows = [Row(index, "So?", answer=str(index % 2)) for index in range(100)]
    stopping = lora_tuning.EarlyStopping(SimpleNamespace(rows=rows))
    stopping.curve = [{"accuracy": accuracy, "loss": 1 - accuracy} for accuracy in accuracies]
    assert stopping.has_converged == has_converged
