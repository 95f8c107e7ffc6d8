"""The contents of an adapter directory. `docs/reference/files.md` describes each file."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig

from ..configuration_relit import ReLITConfig

CONFIG, GENERATION_CONFIG, WEIGHTS, CARD = "config.json", "generation_config.json", "model.safetensors", "README.md"
ENTRY_MODULE = "relit_entry"
LORA_DIRECTORY = "lora"
PEFT_CONFIG = "adapter_config.json"
LORA_CONFIG, LORA_WEIGHTS = f"{LORA_DIRECTORY}/{PEFT_CONFIG}", f"{LORA_DIRECTORY}/adapter_model.safetensors"
# A local backbone's path is stored outside config.json, in a file that no push includes.
LOCAL_BACKBONE = "_local_backbone.txt"
LOSS_TABLE, LOSS_PLOT = "losses.csv", "losses.png"
ADAPTER_PREFIX = "model.adapter."


class Task(NamedTuple):
    """How Transformers loads and runs a model class."""

    auto_class: str
    pipeline_tag: str


DEFAULT_ARCHITECTURE = "ReLITForCausalLM"
TASKS = {
    DEFAULT_ARCHITECTURE: Task("AutoModelForCausalLM", "text-generation"),
    "ReLITForSequenceClassification": Task("AutoModelForSequenceClassification", "text-classification"),
}


@dataclass
class SavedAdapter:
    """The in-memory form of an adapter's files: the input of saving and the output of loading."""

    config: ReLITConfig
    weights: dict[str, Tensor]  # keyed as in the model's state dict
    generation_config: GenerationConfig | None = None
    tokenizer: Any = None
    lora_config: Any = None
    lora_weights: dict[str, Tensor] = field(default_factory=dict)  # keyed as PEFT saves them
    local_backbone: str | None = None
    tags: list[str] = field(default_factory=list)
    architecture: str = DEFAULT_ARCHITECTURE  # a key of TASKS
