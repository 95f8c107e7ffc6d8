import os

import numpy as np
import onnx
import pytest

from relit_hf.onnx.runtime.graph import Graph


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() == 1, reason="needs Linux and two CPUs")
def test_graph_threads_respect_cpu_affinity(tmp_path):
    source = '<ir_version: 9, opset_import: ["": 20]> negate (float[1] x) => (float[1] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(source), tmp_path / "graph.onnx")
    original_cpus, original_threads = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))  # noqa: PTH208
    os.sched_setaffinity(0, allowed_cpus := {min(original_cpus)})
    try:
        graph = Graph(tmp_path / "graph.onnx")
        assert graph(x=np.ones(1, np.float32))[0].tolist() == [-1]
        new_threads = set(os.listdir("/proc/self/task")) - original_threads  # noqa: PTH208
        assert all(os.sched_getaffinity(int(thread_id)) == allowed_cpus for thread_id in new_threads)
        assert graph.session.get_session_options().intra_op_num_threads == 1
    finally:
        os.sched_setaffinity(0, original_cpus)
