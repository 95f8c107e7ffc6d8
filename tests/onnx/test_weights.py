"""The 16-bit and 8-bit storage of weights."""

import numpy as np
import onnx_ir as ir
import pytest
from ml_dtypes import bfloat16

from relit_hf.onnx.runtime.graph import Graph
from relit_hf.onnx.weights import store_in_8_bits, store_in_16_bits

SOURCE = """<ir_version: 10, opset_import: ["": 20]>
tied (int64[3] ids) => (float[3, 64] y) <int64 first = {0}> {
    embedded = Gather(table, ids)
    mean = Gather(statistics, first)
    centered = Sub(embedded, mean)
    hidden = Gemm(centered, columns, mean)
    transposed = Transpose(table)
    y = MatMul(hidden, transposed)
}"""


def create_model(dtype):
    model, generator = ir.from_onnx_text(SOURCE), np.random.default_rng(0)
    weights = {value.name: value for node in model.graph for value in node.inputs}
    for name in ("table", "statistics", "columns"):
        array = generator.normal(size=(64, 64)).astype(dtype).astype(np.float32)
        weights[name].const_value, weights[name].dtype = ir.tensor(array, name=name), ir.DataType.FLOAT
        weights[name].shape = ir.Shape(array.shape)
        model.graph.register_initializer(weights[name])
    return model


def run_model(model):
    ir.save(model, "model.onnx")
    return Graph("model.onnx")(ids=np.array([5, 0, 63]))[0]


def count_bytes(model):
    return sum(value.const_value.nbytes for name, value in model.graph.initializers.items() if name != "first")


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_weights_are_stored_losslessly_in_their_original_dtype(dtype):
    expected = run_model(model := create_model(dtype))
    store_in_16_bits(model.graph)
    assert count_bytes(model) == 3 * 64 * 64 * np.dtype(dtype).itemsize
    assert np.array_equal(run_model(model), expected)


def test_quantization_shares_tied_weights_and_skips_statistics():
    expected = run_model(model := create_model(np.float32))
    store_in_8_bits(model.graph)
    store_in_16_bits(model.graph)
    assert count_bytes(model) == 2 * (64 * 64 + 64 * 2 * 4) + 64 * 64 * 4  # codes, scales and statistics
    assert 0 < np.linalg.norm(run_model(model) - expected) < 0.02 * np.linalg.norm(expected)
