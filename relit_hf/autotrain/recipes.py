"""`Recipe`: all settings of a training run, parsed from the flat mapping of `relit train` and its YAML files."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import PrinterCallback

from ..backbone.loading import BackboneSource
from ..configuration_relit import ReLITConfig, Role
from ..factory import get_relit_model
from ..modeling_relit import ReLITForCausalLM
from ..nn.hardware import get_default_device, has_fast_bfloat16
from ..options import DEFAULT_BACKBONE, PRETRAINED_NAME, READY_ADAPTER, Range, resolve_adapter_path, validate_names
from ..rows import Row
from ..training.arguments import AUTO, ReLITTrainingArguments
from ..training.run_record import EARLIER_ADAPTER
from ..training.trainer import ReLITTrainer

MODEL_SETTINGS = set(ReLITConfig.defaults(Role.ARCHITECTURE, Role.PROMPT, Role.ADJUSTABLE))
TRAINING_SETTINGS = {option.name for option in fields(ReLITTrainingArguments) if option.init} - {"output_dir"}
DEFAULT_MINUTES = 10
OVERHEAD_SECONDS = 20  # reserved for imports, reading the data and the TF-IDF baseline
LOCAL_RUN_SETTINGS = {"push_to_hub": False, "report_to": "none", "resume_from_checkpoint": None}
FIXED_BY_START_FROM = {*ReLITConfig.defaults(Role.ARCHITECTURE), "answer_cue", "backbone", "revision"}


@dataclass
class Recipe:
    """The settings of a training run, and the factory for its model and trainer."""

    backbone: str = DEFAULT_BACKBONE
    revision: str | None = None
    dtype: str | None = None
    columns: dict[str, str] | None = None
    max_rows: int | None = None
    max_minutes: float | None = None  # by default `DEFAULT_MINUTES`, unless a length is given
    start_from: str | None = None  # an adapter to fine-tune
    model: dict[str, Any] = field(default_factory=dict)  # fields of `ReLITConfig`
    training: dict[str, Any] = field(default_factory=dict)  # fields of `ReLITTrainingArguments`

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Recipe":
        """Validate a flat mapping, and split it into recipe, model and training settings."""
        field_names = {option.name for option in fields(cls)} - {"model", "training"}
        validate_names(settings, field_names | MODEL_SETTINGS | TRAINING_SETTINGS, "setting")
        field_values, model, training = (
            {name: value for name, value in settings.items() if name in names}
            for names in (field_names, MODEL_SETTINGS, TRAINING_SETTINGS)
        )
        # YAML reads the `no` of `eval_strategy: no` as false.
        training |= {name: "no" for name, value in training.items() if name.endswith("_strategy") and value is False}
        recipe = cls(**field_values, model=model, training=training)
        if recipe.start_from and (fixed_names := [name for name in settings if name in FIXED_BY_START_FROM]):
            raise ValueError(f"start_from takes {fixed_names[0]} from its adapter, so remove that setting.")
        if "preset" in model:
            ReLITConfig(**model)
        if recipe.max_rows is not None:
            Range(int, 1).validate_value("max_rows", recipe.max_rows)
        if recipe.max_minutes is not None:
            Range(float, 1).validate_value("max_minutes", recipe.max_minutes)
        for name, value in training.items():
            default = getattr(ReLITTrainingArguments, name, None)
            if isinstance(value, str) and type(default) in (int, float, bool):
                raise ValueError(f"{name} must be like {default!r}, not the text {value!r}.")
        return recipe

    @property
    def settings(self) -> dict[str, Any]:
        """The flat mapping for the model card: it includes the seed, and no adapter path."""
        names = ("revision", "dtype", "columns", "max_rows", "max_minutes")
        settings = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.start_from:
            is_pretrained = resolve_adapter_path(self.start_from) == READY_ADAPTER
            settings["start_from"] = PRETRAINED_NAME if is_pretrained else EARLIER_ADAPTER
        return {**settings, **self.model, "seed": ReLITTrainingArguments.seed, **self.training}

    @property
    def seconds(self) -> float:
        """The time limit of all trials together."""
        has_length = any(self.training.get(name, AUTO) > 0 for name in ("max_steps", "num_train_epochs"))
        if self.max_minutes is None and has_length:
            return math.inf
        return 60 * (self.max_minutes or DEFAULT_MINUTES) - OVERHEAD_SECONDS

    def with_model(self, **settings: Any) -> "Recipe":
        return replace(self, model={**self.model, **settings})

    def with_training(self, **settings: Any) -> "Recipe":
        return replace(self, training={**self.training, **settings})

    def create_arguments(self, output_directory: Path) -> ReLITTrainingArguments:
        return ReLITTrainingArguments(output_dir=str(output_directory), **self.training)

    def create_model(self) -> ReLITForCausalLM:
        if self.start_from:
            config = ReLITConfig.from_pretrained(resolve_adapter_path(self.start_from))
            config.reset_validation()
            config.update(self.model)  # training may change the prompt, which loading alone may not
            return ReLITForCausalLM.from_pretrained(self.start_from, config=config, dtype=self.dtype)
        # Training in bfloat16 gains nothing from float32 copies of weights that are stored in bfloat16.
        use_bfloat16 = (
            self.dtype is None
            and get_default_device().type == "cpu"
            and self.training.get("bf16", has_fast_bfloat16())
            and BackboneSource.resolve(self.backbone, self.revision, {}).load_config().dtype == torch.bfloat16
        )
        dtype = torch.bfloat16 if use_bfloat16 else self.dtype
        model = get_relit_model(self.backbone, ReLITConfig(**self.model), revision=self.revision, dtype=dtype)
        model.saved_dtype = torch.float32 if use_bfloat16 else None
        return model

    def create_trainer(
        self,
        train_rows: list[Row],
        validation_rows: list[Row] | None,
        output_directory: Path,
        model: ReLITForCausalLM | None = None,
    ) -> ReLITTrainer:
        args = self.create_arguments(output_directory)
        model = self.create_model() if model is None else model
        trainer = ReLITTrainer(model, args, train_dataset=train_rows[: self.max_rows], eval_dataset=validation_rows)
        trainer.remove_callback(PrinterCallback)  # it writes to standard output
        return trainer


class _RecipeLoader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, which parses 3e-3 as a string."""


_RecipeLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789")
)


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _RecipeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold settings as `name: value` lines.")
    return settings
