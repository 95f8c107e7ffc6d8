"""A tiny recursive adapter that lets a frozen Transformers decoder think before each token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .auto_classes import register_auto_classes
from .options import READY_ADAPTER as READY_ADAPTER
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .blocks.base import BlockSpec as BlockSpec
    from .blocks.module import Block as Block
    from .blocks.registry import register_block as register_block
    from .blocks.token_block import TokenBlock as TokenBlock
    from .configuration_relit import ReLITConfig as ReLITConfig
    from .data.collator import ReLITCollator as ReLITCollator
    from .data.prepare import pack_dataset as pack_dataset
    from .evaluation.calibration import calibrate_halting as calibrate_halting
    from .evaluation.fixed_points import fixed_point_report as fixed_point_report
    from .evaluation.scores import evaluate_model as evaluate_model
    from .factory import get_relit_model as get_relit_model
    from .inference.predict import answer as answer
    from .inference.predict import explain as explain
    from .inference.predict import predict as predict
    from .inference.trace import trace as trace
    from .modeling_classification import ReLITForSequenceClassification as ReLITForSequenceClassification
    from .modeling_relit import ReLITForCausalLM as ReLITForCausalLM
    from .onnx.export import export_adapter as export_adapter
    from .onnx.runtime.model import ReLITOnnxModel as ReLITOnnxModel
    from .readouts.adapter import Adapter as Adapter
    from .readouts.base import BackbonePlan as BackbonePlan
    from .readouts.base import ReadoutSpec as ReadoutSpec
    from .readouts.head.adapter import HeadAdapter as HeadAdapter
    from .readouts.registry import register_readout as register_readout
    from .training.arguments import ReLITTrainingArguments as ReLITTrainingArguments
    from .training.trainer import ReLITTrainer as ReLITTrainer

# Each name is imported on first use, so `import relit_hf` loads neither PyTorch nor Transformers.
_EXPORT_MODULES = {
    "ReLITCollator": "data.collator",
    "Adapter": "readouts.adapter",
    "BackbonePlan": "readouts.base",
    "Block": "blocks.module",
    "BlockSpec": "blocks.base",
    "HeadAdapter": "readouts.head.adapter",
    "ReadoutSpec": "readouts.base",
    "TokenBlock": "blocks.token_block",
    "ReLITConfig": "configuration_relit",
    "ReLITForCausalLM": "modeling_relit",
    "ReLITForSequenceClassification": "modeling_classification",
    "ReLITOnnxModel": "onnx.runtime.model",
    "ReLITTrainer": "training.trainer",
    "ReLITTrainingArguments": "training.arguments",
    "answer": "inference.predict",
    "calibrate_halting": "evaluation.calibration",
    "evaluate_model": "evaluation.scores",
    "explain": "inference.predict",
    "export_adapter": "onnx.export",
    "fixed_point_report": "evaluation.fixed_points",
    "get_relit_model": "factory",
    "pack_dataset": "data.prepare",
    "predict": "inference.predict",
    "register_block": "blocks.registry",
    "register_readout": "readouts.registry",
    "trace": "inference.trace",
}
__all__ = [*_EXPORT_MODULES, "READY_ADAPTER", "__version__"]


def __getattr__(name: str) -> Any:
    if name in _EXPORT_MODULES:
        return getattr(import_module(f".{_EXPORT_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORT_MODULES})


register_auto_classes()
