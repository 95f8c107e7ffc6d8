"""The injection readout under `DistributedDataParallel`."""

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.distributed import START_METHOD, start_two_processes
from tests.tiny import assert_close, create_tiny_model, make_random_ids

INPUT_IDS = make_random_ids(4, 8)


def train_two_steps(model, input_ids):
    """A parameter without a gradient raises only in the second step."""
    optimizer = torch.optim.SGD([weight for weight in model.train().parameters() if weight.requires_grad], lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()


def run_worker(model, directory):
    distributed.init_process_group("gloo")
    train_two_steps(DistributedDataParallel(model), INPUT_IDS.chunk(2)[distributed.get_rank()])
    torch.save(model.adapter.state_dict(), directory / f"{distributed.get_rank()}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(START_METHOD != "fork", reason="the processes inherit the model")
def test_two_processes_with_checkpointing_match_one_process(tmp_path):
    model = create_tiny_model("general", dropout=0.0)
    model.activation_checkpointing_enable()
    start_two_processes(run_worker, model, tmp_path)
    train_two_steps(model, INPUT_IDS)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), model.adapter.state_dict(), 1e-5)
