"""`ReLITConfig`: every setting of an adapter, and the migration of configs of earlier format versions."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from .blocks.registry import BLOCKS
from .config_fields import FORMAT_VERSION, ConfigFields, Role
from .options import validate_names
from .presets import get_preset_values
from .readouts.classification.labels import DEFAULT_ID2LABEL, build_class_fields
from .readouts.registry import READOUTS

# For each earlier version: the fields that the next one added, with the values that leave an adapter as it was.
MIGRATIONS: dict[int, dict[str, Any]] = {
    1: {"sentences": False},
    2: {"gate": False},
    3: {"contrast": False},
    4: {"pointer": False, "members": 1},
    5: {"block_type": "attention", "sentence_order": False, "keep_line_breaks": True},
    6: {},
}
# Other libraries look these up on the config. They get the backbone's values.
BACKBONE_ATTRIBUTES = (
    "vocab_size",
    "hidden_size",
    "max_position_embeddings",
    "eos_token_id",
    "bos_token_id",
    "pad_token_id",
)


class ReLITConfig(ConfigFields, PreTrainedConfig):
    """The settings of an adapter: the values of a preset, with any field overridden by name.

    A field that neither sets takes the value that the block or the readout requires, or else its default.

    Args:
        preset: `general`, `text`, `deduction`, `links`, `inference` or `paper`.
        **options: any field. An unknown name or a value out of range raises `ValueError`.

    Example:
        ```python
        config = ReLITConfig(preset="deduction", thinking_steps=6)
        ```
    """

    model_type = "relit"
    keys_to_ignore_at_inference = ["cache", "steps", "settled", "thoughts", "readings"]  # noqa: RUF012

    def __init__(self, preset: str = "general", **options: Any) -> None:
        validate_names(options, {option.name for option in fields(self)}, "ReLITConfig option")
        defaults, preset_values = self.defaults(*Role), get_preset_values(preset, options)
        selected = defaults | preset_values | options
        for registry, selector in ((BLOCKS, "block_type"), (READOUTS, "readout")):
            validate_names([selected[selector]], registry, selector)
            defaults |= registry[selected[selector]].required_values
        preset_values = defaults | preset_values
        PreTrainedConfig.__init__(self, **copy.deepcopy({**preset_values, **options, "preset": preset}))
        has_custom_cue = self.answer_cue != preset_values["answer_cue"]
        if has_custom_cue and self.prompt_template and not self.prompt_template.endswith(self.answer_cue):
            raise ValueError(
                f"answer_cue has no effect beside the prompt_template {self.prompt_template!r}. Give only a template."
            )
        self.validate_settings()
        if self.readout_spec.has_class_head:
            self._set_classes(self.answer_labels or self.custom_id2label)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("answer_labels", "id2label") and self.readout in READOUTS and self.readout_spec.has_class_head:
            self._set_classes(value)

    def _set_classes(self, labels: Sequence[str] | Mapping[Any, str] | None) -> None:
        """A classifier's `answer_labels` and `id2label` are two views of one list, so either sets both."""
        self.__dict__.update(build_class_fields(labels))

    @property
    def custom_id2label(self) -> Mapping[Any, str] | None:
        """`id2label`, unless it is the default of Transformers."""
        return None if self.id2label == DEFAULT_ID2LABEL else self.id2label

    def validate_settings(self) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"The adapter has format version {self.format_version!r}, and this relit-hf reads up to version "
                f"{FORMAT_VERSION}. Upgrade relit-hf."
            )
        self.validate_fields()

    @property
    def has_seen_rows(self) -> bool:
        """Whether training rows have fixed the prompt format and the kind of answer."""
        evidence = self.context_optional, self.context_marker_ids, self.answer_token_ids, self.trained_steps
        return self.has_text_format or any(evidence)  # formats before 7 lack the flag

    @property
    def packing_key(self) -> tuple[Any, ...]:
        """All that the tokens and stored features of packed rows depend on."""
        prompt = self.prompt_template, self.context_marker_ids, self.answer_label_ids, self.sentences
        words = self.prompt_end_ids and (self.stemmer, self.hint_labels)
        features = self.taps, self.injection_layers, self.readout, self.extra_options, self.backbone_fingerprint
        return *prompt, words, *features

    @property
    def last_needed_layer(self) -> int | None:
        """The last backbone layer that has to be loaded, or None for all. Layer fractions must be resolved."""
        plan = self.readout_spec.plan_backbone(self)
        return None if plan.needs_head_input else max(plan.feature_layers)

    def begin_training(self, thinking_steps: int) -> None:
        """The transition to training with `thinking_steps`: drop all that holds only for the earlier weights."""
        self.trained_steps = thinking_steps
        self.says_unsure = False  # abstention relies on an auxiliary head that other training does not maintain
        self.reset_validation()

    def reset_validation(self) -> None:
        """Drop the scores and the calibration, which hold only for the weights that they were measured on."""
        if self.halt_threshold == self.calibrated_threshold:
            self.halt_threshold = None
        self.evaluation = self.calibrated_threshold = self.label_temperature = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a saved config of any format version. `kwargs` may override the fields that can still change."""
        if config_dict.get("model_type", cls.model_type) != cls.model_type:
            raise ValueError(
                f"This is a {config_dict['model_type']} model, not a ReLIT adapter. Wrap it with get_relit_model."
            )
        # Older files do not say who set the threshold, and dropping it after more training is the safe choice.
        saved_values = {"calibrated_threshold": config_dict.get("halt_threshold"), **config_dict}
        for version, added_fields in MIGRATIONS.items():
            if saved_values.get("format_version") == version:
                saved_values |= {**added_fields, "format_version": version + 1}
        # Trainers add attributes to a config, so a saved one may hold names that are no fields.
        field_names = {option.name for option in fields(cls)}
        config = cls(**{name: value for name, value in saved_values.items() if name in field_names - {"answer_cue"}})
        config.answer_cue = saved_values.get("answer_cue", config.answer_cue)
        for name in ("auto_map", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"):
            if name in saved_values or name in kwargs:
                setattr(config, name, kwargs.pop(name, saved_values.get(name)))
        config._apply_overrides({name: kwargs.pop(name) for name in field_names & kwargs.keys() - {"dtype"}})
        config.name_or_path = kwargs.pop("name_or_path", "")
        return_unused = kwargs.pop("return_unused_kwargs", False)
        return (config, kwargs) if return_unused else config

    def _apply_overrides(self, changes: dict[str, Any]) -> None:
        fixed_values = self.values(Role.ARCHITECTURE, Role.LEARNED, *([Role.PROMPT] if self.has_seen_rows else []))
        for name, value in changes.items():
            if name in fixed_values and value != fixed_values[name]:
                raise ValueError(
                    f"The adapter was built with {name}={fixed_values[name]!r}, so loading cannot set it to {value!r}."
                )
        if "halt_threshold" in changes:
            self.calibrated_threshold = None
        self.update(changes)
        self.validate_settings()

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """The backbone's config, where other libraries look for the vocabulary, the window and the cache layout."""
        backbone = self.__dict__.get("_backbone_config")
        return self if backbone is None else backbone.get_text_config(decoder=True)

    def __getattr__(self, name: str) -> Any:
        if name in BACKBONE_ATTRIBUTES and "_backbone_config" in self.__dict__:
            return getattr(self.get_text_config(), name)
        raise AttributeError(f"ReLITConfig has no attribute {name!r}.")

    def _remove_keys_not_serialized(self, d: dict[str, Any]) -> None:
        d.pop("_backbone_config", None)
        super()._remove_keys_not_serialized(d)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Does nothing: Transformers would otherwise copy this package's source into every checkpoint."""
