"""A callable wrapper around one ONNX Runtime session."""

import os
from pathlib import Path

import numpy as np
import onnxruntime


class Graph:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Several graphs run alternately, so the idle threads of one must not spin on cores that another needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Constant folding casts 16-bit weights once on loading, and by default skips tensors over 1 GB.
        options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(2**40))
        options.log_severity_level = 3
        # With the default thread count, ONNX Runtime pins a thread to every core and ignores the process's affinity.
        if hasattr(os, "sched_getaffinity") and (cpu_count := len(os.sched_getaffinity(0))) != os.cpu_count():
            options.intra_op_num_threads = cpu_count
        try:
            self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise ValueError(f"{path} is missing or damaged: {error}") from error
        self.input_shapes = {graph_input.name: graph_input.shape for graph_input in self.session.get_inputs()}

    def __call__(self, **inputs: np.ndarray) -> list[np.ndarray]:
        """Run the graph. Inputs that it does not declare are ignored."""
        return self.session.run(None, {name: inputs[name] for name in self.input_shapes})
