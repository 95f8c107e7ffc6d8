"""Two processes on the CPU and on loopback, with the environment variables that torchrun sets."""

import os
import socket
import sys
import time
import warnings

import torch
from accelerate.state import AcceleratorState

from relit_hf.cli.main import main

# Forking skips the imports, which take longer than these tests. It is not safe with an accelerator.
START_METHOD = "fork" if sys.platform == "linux" and not torch.accelerator.is_available() else "spawn"
TIMEOUT_SECONDS = 240


def start_two_processes(worker, *arguments):
    """Call `worker(*arguments)` in each process, and wait for both."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about fork in a threaded process
        context = torch.multiprocessing.start_processes(
            _run_worker, (port, worker, arguments), 2, join=False, start_method=START_METHOD
        )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not context.join(timeout=1):
        if time.monotonic() > deadline:
            for process in context.processes:
                process.kill()
            raise TimeoutError(f"The processes did not finish within {TIMEOUT_SECONDS} seconds.")


def _run_worker(rank, port, worker, arguments):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update({name: str(value) for name, value in variables.items()})
    AcceleratorState._reset_state(reset_partial_state=True)
    worker(*arguments)


def _run_commands(*commands):
    assert not any(map(main, commands))
    assert torch.distributed.get_world_size() == 2


def run_in_two_processes(*commands):
    """Run `relit` commands as `torchrun --nproc-per-node=2` does."""
    start_two_processes(_run_commands, *commands)
