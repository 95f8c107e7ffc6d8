"""Compact storage for the weights of an ONNX graph: 16 bits where that is lossless, and optionally 8 bits.

ONNX Runtime's own quantizer leaves embeddings in 32 bits, and would store a tied head a second time.
"""

import numpy as np
import onnx_ir as ir
from ml_dtypes import bfloat16

BLOCK_SIZE = 32  # the number of consecutive weights that share a scale
ZERO_POINT = 128  # the default of `MatMulNBits` for 8 bits
MIN_ELEMENT_COUNT = 256  # a `Cast` node takes more bytes than it saves on a smaller tensor


def store_in_16_bits(graph: ir.Graph) -> None:
    """Store each weight that a 16-bit dtype holds exactly in that dtype. The runtime casts it back on loading."""
    for weight in _find_float_weights(graph):
        array = weight.const_value.numpy()
        with np.errstate(over="ignore"):
            dtype = next((dtype for dtype in (bfloat16, np.float16) if (array.astype(dtype) == array).all()), None)
        if dtype is not None:
            tape = ir.tape.Tape()
            stored = _add_initializer(graph, f"{weight.name}.stored", array.astype(dtype))
            weight.replace_all_uses_with(tape.op("Cast", [stored], {"to": ir.DataType.FLOAT}))
            graph.insert_before(graph[0], tape.nodes)
            del graph.initializers[weight.name]


def store_in_8_bits(graph: ir.Graph) -> None:
    """Quantize the matrices of linear layers and embeddings in blocks. Tied weights remain one tensor."""
    for weight in _find_float_weights(graph):
        if len(weight.shape) != 2 or (consumers := _find_consumers(weight)) is None:
            continue
        array = weight.const_value.numpy()
        rows = array.T if any(is_transposed for _, is_transposed in consumers) else array
        if rows.shape[1] % BLOCK_SIZE or len({is_transposed for _, is_transposed in consumers}) != 1:
            continue
        codes, scales = _quantize_rows(rows)
        quantized = [_add_initializer(graph, f"{weight.name}.codes", codes)]
        quantized.append(_add_initializer(graph, f"{weight.name}.scales", scales))
        for node, _ in consumers:
            tape = ir.tape.Tape()
            output = (_gather_quantized if node.op_type == "Gather" else _multiply_quantized)(tape, node, *quantized)
            ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [output])
        graph.remove(weight.consumers(), safe=True)  # the `Transpose` nodes
        del graph.initializers[weight.name]
    graph.opset_imports["com.microsoft"] = 1


def _find_float_weights(graph: ir.Graph) -> list[ir.Value]:
    weights = [weight for weight in graph.initializers.values() if weight.dtype == ir.DataType.FLOAT]
    return [weight for weight in weights if weight.const_value.size >= MIN_ELEMENT_COUNT]


def _add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(array))
    value.dtype, value.shape = value.const_value.dtype, value.const_value.shape
    graph.register_initializer(value)
    return value


def _find_consumers(matrix: ir.Value, is_transposed: bool = False) -> list[tuple[ir.Node, bool]] | None:
    """The nodes that read `matrix`, each with whether it reads columns. None if one has no quantized equivalent."""
    consumers = []
    for node, input_index in matrix.uses():
        get_attribute = node.attributes.get_int
        is_plain_gemm = node.op_type == "Gemm" and not get_attribute("transA", 0)
        is_plain_gemm &= all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if node.op_type == "Transpose" and not is_transposed:
            if (indirect_consumers := _find_consumers(node.outputs[0], True)) is None:
                return None
            consumers += indirect_consumers
        elif node.op_type == "Gather" and input_index == 0 and not get_attribute("axis", 0):
            if node.inputs[1].is_initializer():  # constant indices select channel statistics, not embeddings
                return None
            consumers.append((node, is_transposed))
        elif (node.op_type == "MatMul" or is_plain_gemm) and input_index == 1:
            consumers.append((node, is_transposed == bool(get_attribute("transB", 0))))
        else:
            return None
    return consumers


def _quantize_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric codes (rows, blocks, `BLOCK_SIZE`), and scales (rows, blocks) that bfloat16 holds exactly."""
    blocks = np.ascontiguousarray(rows).reshape(len(rows), -1, BLOCK_SIZE)
    scales = (np.abs(blocks).max(-1) / 127).clip(min=1e-30).astype(bfloat16).astype(np.float32)
    return (np.rint(blocks / scales[..., None]).clip(-127, 127) + ZERO_POINT).astype(np.uint8), scales


def _multiply_quantized(tape: ir.tape.Tape, node: ir.Node, codes: ir.Value, scales: ir.Value) -> ir.Value:
    inputs, _, *bias = node.inputs
    row_count, block_count, _ = codes.shape
    attributes = {"K": block_count * BLOCK_SIZE, "N": row_count, "bits": 8, "block_size": BLOCK_SIZE}
    # Level 4 also rounds each block of the activations to 8 bits. Other levels dequantize the matrix in every call.
    attributes["accuracy_level"] = 4
    product = tape.op("MatMulNBits", [inputs, codes, scales], attributes, domain="com.microsoft")
    return tape.op("Add", [product, *bias]) if any(bias) else product


def _gather_quantized(tape: ir.tape.Tape, node: ir.Node, codes: ir.Value, scales: ir.Value) -> ir.Value:
    indices = node.inputs[1]
    blocks = tape.op("Cast", [tape.op("Gather", [codes, indices])], {"to": ir.DataType.FLOAT})
    blocks = tape.op("Sub", [blocks, tape.op("Constant", [], {"value_float": float(ZERO_POINT)})])
    last_axis = tape.op("Constant", [], {"value_ints": [-1]})
    blocks = tape.op("Mul", [blocks, tape.op("Unsqueeze", [tape.op("Gather", [scales, indices]), last_axis])])
    return tape.op("Reshape", [blocks, tape.op("Concat", [tape.op("Shape", [indices]), last_axis], {"axis": 0})])
