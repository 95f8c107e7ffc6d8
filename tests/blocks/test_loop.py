"""The loop: halting, the paper's options, the trace and the fixed point."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel

from relit_hf import (
    ReLITCollator,
    calibrate_halting,
    evaluate_model,
    fixed_point_report,
    get_relit_model,
    pack_dataset,
    predict,
    trace,
)
from relit_hf.blocks.schedule import build_inference_schedule, build_training_schedule
from relit_hf.configuration_relit import ReLITConfig
from relit_hf.evaluation.calibration import choose_threshold
from relit_hf.evaluation.fixed_points import estimate_spectral_radius
from relit_hf.evaluation.step_scores import StepScores
from relit_hf.nn.functional import rms_norm
from relit_hf.options import DEFAULT_THINKING
from relit_hf.readouts.head.adapter import GATE_SCALE
from tests.tiny import (
    assert_close,
    create_model_for_rows,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    make_lookup_rows,
    make_random_ids,
)

IDS = make_random_ids(6, 9)


def create_halting_model(**options):
    """A model whose tokens halt at many different steps."""
    model = create_tiny_model(thinking_steps=6, min_thinking_steps=1, **options)
    model.adapter.halt[2].weight.data *= 20
    model.adapter.halt[2].bias.data -= (
        model(IDS, output_thoughts=True).thoughts.halt_probabilities.logit().quantile(0.6)
    )
    return model


def record_batch_sizes(model):
    sizes = []
    model.adapter.block.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[1])))
    return sizes


def test_halted_token_has_logits_of_its_halting_step():
    model = create_halting_model()
    output = model(IDS, halt_threshold=0.5, use_cache=False)
    assert len(output.steps.unique()) > 2
    for num_steps in output.steps.unique().tolist():
        has_halted = output.steps == num_steps
        assert_close(output.logits[has_halted], model(IDS, thinking_steps=num_steps).logits[has_halted])


def test_halted_rows_are_removed_from_batch():
    model = create_halting_model(halt_threshold=0.5)
    steps = model(IDS).steps[:, -1]
    sizes = record_batch_sizes(model)
    model.generate(IDS, max_new_tokens=1)
    assert sizes == [int((steps >= step).sum()) for step in range(1, steps.max() + 1)]
    assert sizes[-1] < len(IDS)


def test_thinking_steps_argument_is_exact_without_threshold():
    model = create_halting_model(halt_threshold=0.0)
    assert model(IDS).steps.unique().tolist() == [1]
    assert model(IDS, thinking_steps=8).steps.unique().tolist() == [8]
    assert model(IDS, halt_threshold=1).steps.unique().tolist() == [6]
    assert model(IDS, thinking_steps=8, halt_threshold=0).steps.unique().tolist() == [1]


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "paper"}, {"gradient_steps": 2, "thinking_steps": 8}, {"round_steps": 2, "thinking_steps": 5}],
)
def test_training_has_loss_at_every_halting_step(options):
    config = create_tiny_config(**options)
    training = build_training_schedule(config, DEFAULT_THINKING, None)
    assert training.answer_steps == build_inference_schedule(config, DEFAULT_THINKING).answer_steps
    assert not training.no_grad_steps & set(training.answer_steps)


def test_overthink_rate_adds_steps_to_some_updates():
    config = ReLITConfig(overthink_rate=0.25)
    step_counts = [build_training_schedule(config, DEFAULT_THINKING, update).num_steps for update in range(1, 101)]
    assert max(step_counts) == 2 * config.thinking_steps and step_counts.count(config.thinking_steps) >= 75


def test_damping_applies_only_after_trained_steps():
    def compute_state_deltas(**options):
        model = create_tiny_model(**options)
        model.train()(IDS, labels=IDS).loss.backward()
        return model.eval()(IDS, thinking_steps=16, output_thoughts=True).thoughts.z_change.mean((0, 1))

    damped, undamped = compute_state_deltas(), compute_state_deltas(damping=False)
    assert torch.equal(damped[:4], undamped[:4]) and damped[-1] < undamped[-1] / 4


def test_calibration_selects_lowest_threshold_without_regressions():
    is_correct, halt = torch.ones(2, 400, dtype=torch.bool), torch.full((2, 400), 0.99)
    is_correct[0, :10], halt[0, :10] = False, 0.82
    is_correct[1, 10:20] = False  # halting corrects these, which must not offset a regression
    scores = StepScores(
        is_correct, is_correct, halt, halt, torch.arange(400), ["yes"] * 400, (1, 2), None, is_correct[0]
    )
    assert choose_threshold(scores) == 0.85
    halt[0, :10] = 1.0
    assert choose_threshold(scores) is None


def test_calibrated_threshold_is_saved_and_reduces_steps(adapter_directory):
    model, rows = AutoModel.from_pretrained(adapter_directory), make_lookup_rows(120, seed=3)
    threshold = calibrate_halting(model, rows, tolerance=0.02)
    model.save_pretrained("saved")
    loaded = AutoModel.from_pretrained("saved")
    assert loaded.config.halt_threshold == threshold is not None
    predictions = predict(loaded, rows)
    assert sum(prediction.steps for prediction in predictions) < 0.8 * model.config.thinking_steps * len(rows)
    halting_accuracy, full_accuracy = (
        evaluate_model(loaded, rows, halt_threshold=value)["accuracy"] for value in (None, 1)
    )
    assert halting_accuracy >= full_accuracy - 0.021


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"gradient_steps": 2}])
def test_recall_then_learn_gives_every_weight_a_gradient_under_autocast(options):
    model = create_tiny_model(**options).train()
    with torch.autocast("cpu"):
        model(IDS, labels=IDS).loss.backward()
    assert [
        name
        for name, weight in model.named_parameters()
        if weight.requires_grad and (weight.grad is None or not weight.grad.any())
    ] == []


def count_saved_bytes(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
    ):
        model.train()(IDS, labels=IDS)
    return sum(sizes)


def test_recall_then_learn_memory_is_constant_in_round_steps():
    def measure_memory(steps, **options):
        return count_saved_bytes(create_tiny_model("paper", round_steps=steps, thinking_steps=3 * steps, **options))

    assert measure_memory(2) == measure_memory(16)
    assert measure_memory(16, gradient_steps=None) > 2 * measure_memory(2, gradient_steps=None)


def test_deep_supervision_detaches_state_between_rounds():
    model = create_tiny_model(round_steps=2, thinking_steps=4, dropout=0.0).train()
    output, _ = model.model.run_adapter(IDS)
    first, second = (output.loop.states[step][0] for step in (2, 4))
    assert torch.autograd.grad(second.sum(), [first, model.adapter.z0], allow_unused=True) == (None, None)
    assert_close(model.model.compute_logits(second, output, None), model.eval()(IDS).logits)


def test_generate_thoughts_match_generated_tokens():
    model = create_halting_model(halt_threshold=0.5)
    output = model.generate(IDS, max_new_tokens=5, eos_token_id=None, output_steps=True, output_thoughts=True)
    thoughts = output.thoughts
    assert torch.equal(thoughts.steps, output.steps)
    assert torch.equal(
        thoughts.top_tokens[..., 0].gather(2, thoughts.steps[..., None] - 1)[..., 0], output.sequences[:, 9:]
    )
    assert thoughts.halt_probabilities.shape == thoughts.y_change.shape == thoughts.z_change.shape == (6, 5, 6)


def test_trace_probabilities_match_predict(adapter_directory):
    model, row = AutoModel.from_pretrained(adapter_directory), make_lookup_rows(1, seed=4)[0]
    answer_trace, (prediction,) = trace(model, row["question"], row["context"]), predict(model, [row])
    assert answer_trace.answer == prediction.text and f"Answer: {prediction.text}" in str(answer_trace)
    assert answer_trace.leading[0][int(prediction.steps) - 1] == pytest.approx(prediction.probabilities, abs=1e-4)
    assert len(answer_trace.figure().axes) == 2


def test_trace_figure_plots_steps_per_token_and_escapes_dollar_signs():
    answer_trace = trace(create_halting_model(halt_threshold=0.5), r"Is $\nonsense{ $ text?", max_new_tokens=6)
    figure = answer_trace.figure()
    assert [bar.get_height() for bar in figure.axes[2].patches] == answer_trace.thoughts.steps.tolist()
    figure.savefig("trace.svg")


@pytest.mark.parametrize(("matrix", "radius"), [([[0.5, 3], [0, 0.2]], 0.5), ([[0, -1.2], [1.2, 0]], 1.2)])
def test_spectral_radius_matches_known_matrix(matrix, radius):
    actual = estimate_spectral_radius(lambda state: torch.tensor(matrix) @ state, torch.zeros(2), torch.ones(2), 30)
    assert actual == pytest.approx(radius, rel=1e-3)


def test_fixed_point_report_matches_trace():
    rows = make_lookup_rows(2)
    model = create_model_for_rows(rows)
    report = fixed_point_report(model, rows[:1], noise=0.0)
    thoughts = trace(model, rows[0]["question"], rows[0]["context"]).thoughts
    assert_close(torch.tensor([report.y_change, report.z_change]), torch.cat([thoughts.y_change, thoughts.z_change]))
    assert (report.same_answer, report.start_distance) == (1, 0) and report.spectral_radii[0] > 0
    assert fixed_point_report(model, rows, noise=3.0).start_distance > 0.01


class SynchronizationRecorder(TorchDispatchMode):
    """Collects the operations that would synchronize the host with a GPU."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.split(".")[0]
        uses_boolean_index = name.startswith("index") and any(
            getattr(argument, "dtype", None) == torch.bool for argument in tree_leaves(args[1:2])
        )
        if uses_boolean_index or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.operations.append(name)
        return operation(*args, **(kwargs or {}))


def test_training_step_does_not_synchronize_device():
    model = create_tiny_model("deduction")
    rows = pack_dataset(model, make_lookup_rows(4))
    batch = ReLITCollator(model)([rows[0], rows[1]])
    model(**batch)  # the first call probes the backbone
    with SynchronizationRecorder() as recorder:
        model.train()(**batch).loss.backward()
    assert recorder.operations == []
    with SynchronizationRecorder() as recorder:
        model.eval()(**batch, halt_threshold=0.5)
    assert recorder.operations


def test_gate_scales_head_input_and_requires_residual_readout():
    model, ids = get_relit_model(create_tiny_backbone(), create_tiny_config(gate=True)), make_random_ids(1, 6)
    torch.nn.init.constant_(model.adapter.gate.bias, 1 / GATE_SCALE)
    assert_close(model(ids).logits, 2 * create_tiny_backbone()(ids).logits)
    with pytest.raises(ValueError, match="gate is an option of readout='residual'"):
        create_tiny_config("deduction", gate=True)


@pytest.mark.parametrize("has_fused_kernel", [True, False])
def test_rms_norm_matches_with_gradients_and_is_finite_on_zeros(has_fused_kernel, monkeypatch):
    if not has_fused_kernel:
        monkeypatch.delattr(torch, "_weight_norm_interface")
    for states in (torch.randn(3, 8), torch.randn(3, 8) * torch.tensor([[1], [0], [1]])):
        expected, actual = rms_norm(states), rms_norm(states.requires_grad_())
        assert_close(actual, expected)
        assert torch.autograd.grad(actual[:, 0].sum(), states)[0].isfinite().all()
