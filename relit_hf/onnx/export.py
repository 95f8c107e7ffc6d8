"""`export_adapter`: write an adapter as ONNX files, and verify them against the PyTorch model."""

import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    DeduplicateHashedInitializersPass,
    InlinePass,
    NameFixPass,
)
from onnxscript import opset20 as op
from onnxscript import optimizer

from ..blocks.base import GraphSpec
from ..configuration_relit import Role
from ..modeling_relit import ReLITForCausalLM
from .runtime import files
from .runtime.config import ExportConfig
from .verification import RecordingOnnxModel, compare_predictions, predict_reference_rows
from .weights import store_in_8_bits, store_in_16_bits

# The largest difference in a probability, averaged over the rows. One row may halt at another step.
TOLERANCE, INT8_TOLERANCE = 0.005, 0.05
# These settings change greedy tokens, and the runtime does not implement them. The values are those without effect.
UNSUPPORTED_GENERATION_SETTINGS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "watermarking_config": None,
}


def export_adapter(
    model: ReLITForCausalLM, output: str | Path, int8: bool = False, rows: Any = None
) -> dict[str, float]:
    """Write an adapter and the part of its backbone that it needs as ONNX files, which run without PyTorch.

    The export is written only if its probabilities match the model's.

    Args:
        model: The adapter, with its backbone on the CPU in float32.
        output: A new or empty directory.
        int8: Whether to quantize the backbone's matrices and embeddings to 8 bits.
        rows: The data to verify the export on, of which the first 24 rows are used. By default, generated rows.

    Returns:
        `rows`, the number of verified rows; `same_answers`, the number with the model's answer; `mean_difference`,
        the mean of each row's largest difference in a probability; and `bytes`, the size of the export.
    """
    output = Path(output)
    _validate_model(model, int8)
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise FileExistsError(f"{output} is in use. Export to a new or empty directory.")
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.absolute().parent) as temporary_name, torch.no_grad():
        temporary_directory = Path(temporary_name)
        graphs = list(model.config.readout_spec.build_onnx_graphs(model.eval()))
        references = predict_reference_rows(model, rows)
        for graph in graphs:
            _write_graph(graph, temporary_directory / graph.file, int8 and graph.has_backbone_layers)
        model.tokenizer.backend_tokenizer.save(str(temporary_directory / files.TOKENIZER), pretty=False)
        (temporary_directory / files.CONFIG).write_text(json.dumps(vars(_build_config(model))), encoding="utf-8")
        report = compare_predictions(model, RecordingOnnxModel(temporary_directory), references)
        if not report["mean_difference"] <= (tolerance := INT8_TOLERANCE if int8 else TOLERANCE):  # NaN fails too
            advice = " Export it without --int8." if int8 else ""
            raise ValueError(
                f"The export's probabilities differ from the adapter's by {report['mean_difference']:.3f} on average, "
                f"which exceeds {tolerance}, so nothing is written.{advice}"
            )
        output.mkdir(exist_ok=True)
        # The config marks an export as complete, so it is moved last.
        for path in sorted(temporary_directory.iterdir(), key=lambda path: path.name == files.CONFIG):
            shutil.move(path, output / path.name)
    return report | {"bytes": sum(path.stat().st_size for path in output.iterdir())}


def _validate_model(model: ReLITForCausalLM, int8: bool) -> None:
    backbone = model.model.backbone
    conditions = {
        "its tokenizer is not based on the tokenizers library": not hasattr(model.tokenizer, "backend_tokenizer"),
        "its backbone is quantized": getattr(backbone.model, "is_quantized", False),
        f"its backbone is {backbone.model.dtype} on {backbone.device}; load it on the CPU with dtype=torch.float32": (
            backbone.model.dtype != torch.float32 or backbone.device.type != "cpu"
        ),
    }
    if not model.config.answer_labels:
        for name, neutral_value in UNSUPPORTED_GENERATION_SETTINGS.items():
            value = getattr(model.generation_config, name, None)
            conditions[f"its generation config sets {name}={value!r}"] = value not in (None, neutral_value)
    if reason := next((reason for reason, applies in conditions.items() if applies), None):
        raise ValueError(f"This adapter cannot be exported: {reason}.")
    if int8 and backbone.embeddings_only:
        raise ValueError("This adapter runs none of the backbone's layers, so there is nothing to store in 8 bits.")


def _build_config(model: ReLITForCausalLM) -> ExportConfig:
    backbone, tokenizer = model.model.backbone, model.tokenizer
    values: dict[str, Any] = model.config.values(*Role) | {"training_run": None}
    if model.get_text_format().is_chat:
        values |= {"chat_template": tokenizer.get_chat_template(), "special_tokens_map": tokenizer.special_tokens_map}
    return ExportConfig(
        **values,
        reads_tokens_alone=backbone.has_positionless_features(),
        window=backbone.window,
        token_count=backbone.embedding_count,
        end_ids=model.end_token_ids,
        special_tokens=list(tokenizer.all_special_tokens),
        unk_token_id=tokenizer.unk_token_id,
        repetition_penalty=model.generation_config.repetition_penalty or 1.0,
    )


def _translate_searchsorted(sorted_sequence: Any, values: Any, **_: Any) -> Any:
    """ONNX has no `searchsorted`. Its result is the number of entries of `sorted_sequence` below each value."""
    is_smaller = op.Less(op.Unsqueeze(sorted_sequence, [-2]), op.Unsqueeze(values, [-1]))
    return op.ReduceSum(op.Cast(is_smaller, to=onnx_ir.DataType.INT64), [-1], keepdims=0)


def _translate_lerp(start: Any, end: Any, weight: Any) -> Any:
    """The default translation computes two formulas and selects one, which takes an eighth of a link step."""
    return op.Add(start, op.Mul(weight, op.Sub(end, start)))


TRANSLATIONS: Any = {
    torch.ops.aten.searchsorted.Tensor: _translate_searchsorted,
    torch.ops.aten.lerp.Tensor: _translate_lerp,
}


def _write_graph(graph: GraphSpec, path: Path, int8: bool) -> None:
    examples, shapes = tuple(example for example, _ in graph.inputs.values()), torch.export.ShapesCollection()
    for example, dynamic_axes in graph.inputs.values():
        shapes[example] = dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph.module.eval(),
                examples,
                input_names=list(graph.inputs),
                dynamic_shapes=shapes.dynamic_shapes(graph.module, examples),
                custom_translation_table=TRANSLATIONS,
                opset_version=20,
                dynamo=True,
                optimize=not graph.has_backbone_layers,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(f"This adapter cannot be exported, as PyTorch fails on {graph.file}: {cause}") from error
    assert program is not None
    if graph.has_backbone_layers:
        # The default optimization also matches rewrite rules, in a time that is quadratic in the number of nodes.
        InlinePass()(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.optimize(program.model, num_iterations=0)  # only removes unused and duplicate nodes
    ClearMetadataAndDocStringPass()(program.model)  # the metadata holds stack traces with local paths
    DeduplicateHashedInitializersPass()(program.model)
    if int8:
        store_in_8_bits(program.model.graph)
    store_in_16_bits(program.model.graph)
    NameFixPass()(program.model)
    program.save(path)
