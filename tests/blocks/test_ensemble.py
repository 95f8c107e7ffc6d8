import pytest
import torch

from relit_hf import ReLITCollator, ReLITTrainer, pack_dataset
from tests.tiny import assert_close, create_quick_arguments, create_tiny_model, make_lookup_rows, make_random_ids

ROWS = make_lookup_rows(4)
DETERMINISTIC_OPTIONS = {"dropout": 0.0, "halting": False}


def extract_member(ensemble, preset, index):
    """A single-member adapter with the weights of the member at `index`."""
    model, adapter = create_tiny_model(preset, **DETERMINISTIC_OPTIONS), ensemble.adapter
    pack_dataset(model, ROWS)
    weights = {name: adapter.state_dict()[name] for name in ("mean", "scale", "readout.bias", "_extra_state")}
    weights |= {name: adapter.state_dict()[name].chunk(3, -1)[index] for name in ("z0", "readout.weight")}
    weights["readout.weight"] = weights["readout.weight"] / 3**0.5
    for module_name in ("project", "block"):
        weights |= getattr(adapter, module_name)[index].state_dict(prefix=f"{module_name}.")
    model.adapter.load_state_dict(weights)
    return model


@pytest.mark.parametrize("preset", ["residual", "deduction", "inference"])
def test_ensemble_averages_logits_and_trains_members_independently(preset):
    ensemble = create_tiny_model(preset, members=3, **DETERMINISTIC_OPTIONS)
    batch = ReLITCollator(ensemble)(list(pack_dataset(ensemble, ROWS)))
    members = [extract_member(ensemble, preset, index) for index in range(3)]
    assert_close(ensemble(**batch).logits, sum(member(**batch).logits for member in members) / 3)
    trained_indices = []
    for _ in range(3):
        ensemble.zero_grad()
        ensemble.train()(**batch).loss.backward()
        (index,) = [index for index, block in enumerate(ensemble.adapter.block) if block.mix.weight.grad is not None]
        members[index].train()(**batch).loss.backward()
        assert_close(ensemble.adapter.project[index].weight.grad, members[index].adapter.project.weight.grad)
        trained_indices.append(index)
    assert sorted(trained_indices) == [0, 1, 2]


def test_default_epochs_scale_with_ensemble_size(tmp_path):
    options = {"train_dataset": make_lookup_rows(20)}
    single, ensemble = (
        ReLITTrainer(create_tiny_model(members=size), create_quick_arguments(tmp_path), **options) for size in (1, 3)
    )
    assert ensemble.args.num_train_epochs == 3 * single.args.num_train_epochs


def test_training_updates_every_weight(tmp_path):
    model = create_tiny_model("inference", members=2)
    initial_weights = [weight.clone() for weight in model.adapter.parameters()]
    ReLITTrainer(model, create_quick_arguments(tmp_path), train_dataset=make_lookup_rows(20)).train()
    assert not any(map(torch.equal, initial_weights, model.adapter.parameters()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("has_labels", [False, True])
def test_members_alternate_when_gradients_are_cleared_after_forward(fused, has_labels):
    model, ids = create_tiny_model(members=3, **DETERMINISTIC_OPTIONS).train(), make_random_ids(2, 6)
    optimizer, trained_indices = torch.optim.AdamW(model.adapter.parameters(), fused=fused), []
    for _ in range(3):
        loss = model(ids, labels=ids).loss if has_labels else model.base_model(ids).last_hidden_state.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        trained_indices += [
            index for index, block in enumerate(model.adapter.block) if block.mix.weight.grad is not None
        ]
    assert sorted(trained_indices) == [0, 1, 2]


def test_trainer_warns_about_untrained_members(tmp_path, caplog):
    ReLITTrainer(
        create_tiny_model(members=3), create_quick_arguments(tmp_path, max_steps=2), train_dataset=make_lookup_rows(20)
    ).train()
    assert "1 had no turn" in caplog.text
