"""The fields of `ReLITConfig`, grouped by when they may change. The ONNX runtime reads them without Transformers."""

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from .blocks.base import BlockSpec
from .blocks.registry import BLOCKS
from .options import NON_NEGATIVE, PROBABILITY, STEPS, Range, validate_names
from .readouts.base import ReadoutSpec
from .readouts.registry import READOUTS
from .text.words import BY_SCRIPT, STEMMERS

FORMAT_VERSION = 7


def _define_field(default: Any, allowed: Range | tuple[str, ...] | None = None, optional: bool = False) -> Any:
    """A field with its allowed values. The upper limits stop a damaged file from exhausting memory."""
    return field(default=default, metadata={"allowed": allowed, "optional": optional or default is None})


@dataclass(kw_only=True, repr=False, eq=False)
class Architecture:
    """Set by the user, and fixed once the weights are built."""

    preset: str = "general"
    """The preset that supplied the fields that were not given."""
    readout: str = "residual"
    """How the block's state reaches the logits: `injection`, `residual`, `direct`, or a registered readout."""
    block_type: str = "attention"
    """The block that runs at each thinking step: `feedforward`, `attention`, `links`, or a registered block."""
    injection_layers: list[int | float] | None = None
    """With `injection`: the layers after which the block runs. An integer counts layers; a float is a fraction."""
    carry_state: bool = True
    """With `injection`: whether `y` and `z` pass from one injection layer to the next."""
    lora_rank: int = _define_field(0, Range(int, 0, 256))
    """With `injection`: the rank of a LoRA on the layers above the first injection layer; 0 for none."""
    taps: list[int | float] = field(default_factory=lambda: [0, 2, 0.6])
    """With a head readout: the feature layers. An integer counts layers, 0 being the embeddings."""
    gate: bool = False
    """Whether a residual readout also scales each channel of the head's input. It helps on long answers."""
    pointer: bool = False
    """Whether a head readout may raise or lower the logits of earlier tokens. It helps answers that copy."""
    contrast: bool = False
    """Whether a head readout also receives the tokens in which the question differs from the context."""
    halting: bool = True
    """Whether thinking may stop early. The attention block trains a halting head for this."""
    members: int = _define_field(1, Range(int, 1, 64))
    """The size of an ensemble of blocks, whose logits are averaged. Several help on few rows."""
    width: int | None = _define_field(128, Range(int, 1, 16384), optional=True)
    """The hidden size of the block, for each ensemble member. None takes the backbone's."""
    heads: int = _define_field(8, Range(int, 1, 1024))
    """The number of attention heads in the block."""
    layers: int = _define_field(1, Range(int, 1, 64))
    """The number of layers in the block."""
    conv_size: int = _define_field(8, Range(int, 0, 64))
    """The kernel size of the attention block's convolution; 0 for no convolution."""
    copy_keys: bool = True
    """Whether the attention block's key weights are initialized as a copy of its query weights."""
    sentences: bool = False
    """Whether the block encodes the context as a set of sentences, whatever their layout."""
    sentence_order: bool = False
    """With links: whether a word is also linked to the previous and next mention and sentence, as stories need."""
    previous_sentence: bool = False
    """With links: whether a word is also linked to the previous sentence, as a pronoun needs."""
    compare_numbers: bool = False
    """With links and `stemmer="lemmas"`: whether a number is linked to the next smaller and next larger number."""
    single_source: bool = False
    """With links: whether only the question's last name sends messages. It suits relations between two names."""
    decode_first_token: bool = False
    """With links and `pointer`: whether an answer's first token, like the later ones, attends to the prompt's words."""
    reading_width: int | None = _define_field(None, Range(int, 1, 16384))
    """With links: the hidden size of the sentence encoder. None for `width`."""
    reading_layers: int = _define_field(2, Range(int, 1, 64))
    """With links: the number of layers in the sentence encoder."""
    extra_options: dict[str, Any] | None = None
    """JSON values for a block or a readout that is registered from outside the package."""


@dataclass(kw_only=True, repr=False, eq=False)
class PromptFormat:
    """Set by the user, and fixed once the adapter has seen training rows."""

    prompt_template: str | None = None
    """How `{context}` and `{question}` become a prompt, or `chat` for the chat template. By default a plain one."""
    answer_cue: str = "\nAnswer:"
    """The text after the question in the plain template. A short one saves tokens for every question."""
    bidirectional_context: bool = True
    """Whether the block attends to the context in both directions. The backbone stays causal."""
    stemmer: str | None = _define_field(BY_SCRIPT, STEMMERS, optional=True)
    """With links: the language whose inflections count as one word. `auto` selects it by script, if it is needed."""
    hide_rare_words: bool = True
    """With links: whether the embedding of a word that is rare in training is masked, against overfitting."""
    name_dropout: float | None = _define_field(None, PROBABILITY)
    """With links: how often training masks a name. At 1, inference does too. None is 1 if names leak answers."""


@dataclass(kw_only=True, repr=False, eq=False)
class Hyperparameters:
    """Set by the user at any time."""

    thinking_steps: int = _define_field(4, STEPS)
    """How often the block runs in training; with `injection`, at each injection layer."""
    min_thinking_steps: int = _define_field(2, STEPS)
    """The first step that has a loss in training, and so the first at which a token may halt."""
    round_steps: int | None = _define_field(None, STEPS)
    """Deep supervision: compute the loss after every round of this many steps, and then detach the state."""
    gradient_steps: int | None = _define_field(None, STEPS)
    """Recall-Then-Learn: only this many steps at the end of each round have gradients. None for all."""
    overthink_rate: float = _define_field(0.05, PROBABILITY)
    """The fraction of updates that run more than `thinking_steps`, so that extra steps do no harm in inference."""
    damping: bool = True
    """Whether the k-th step past `trained_steps` applies only 1/(k+1) of its update, so that the state converges."""
    noise: float = _define_field(0.0, NON_NEGATIVE)
    """The standard deviation of the noise added to the initial `z` in training."""
    dropout: float = _define_field(0.1, Range(float, 0, 0.9))
    """Dropout on the hidden states that the block reads, rounded to a multiple of 1/256."""
    label_smoothing: float = _define_field(0.0, PROBABILITY)
    """Label smoothing at every step. Trainer's own option would apply to the last step only."""
    halt_threshold: float | None = _define_field(None, PROBABILITY)
    """A token stops thinking once its halting score reaches this. With 1 it never stops early."""
    max_answer_tokens: int = _define_field(256, Range(int, 1))
    """The maximum length of a free-text answer from `answer`. Training fits the default to its answers."""
    keep_line_breaks: bool = False
    """With `sentences`: keep the layout unless a sentence is wrapped, as format versions 2 to 5 were trained."""


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingMetadata:
    """Set by training."""

    trained_steps: int | None = _define_field(None, STEPS)
    """The number of thinking steps in the latest training."""
    has_text_format: bool = False
    """Whether training rows have set the prompt format and the kind of answer."""
    context_optional: bool = False
    """Whether some training rows had no context, so that a question may come without one."""
    context_marker_ids: list[int] | None = None
    """The tokens that end the bidirectional context."""
    prompt_end_ids: list[int] | None = None
    """With links: the tokens that end the prompt, all of which is bidirectional."""
    common_words: dict[str, int] | None = None
    """With links: the hash of each word that is not masked, and the number of training contexts that had it."""
    name_words: list[str] | None = None
    """With links: the hashes of the `common_words` to which `name_dropout` applies."""
    trained_length: int | None = _define_field(None, Range(int, 2))
    """With links: the number of tokens in the longest training row. Past it, the attention of answers is sharpened."""
    hint_labels: list[str] | None = None
    """With links: the auxiliary labels that the training rows gave to words."""
    template_token_ids: list[int] | None = None
    """The tokens of the prompt template, which the contrast excludes."""
    answer_labels: list[str] | None = None
    """The only answers that the adapter gives, if it was trained on labels."""
    answer_label_ids: list[list[int]] | None = None
    """The tokens of each label."""
    answer_token_ids: list[int] | None = None
    """The only tokens whose logits were trained, and so the only ones generated. None for all."""
    calibrated_threshold: float | None = _define_field(None, PROBABILITY)
    """The value that calibration gave `halt_threshold`. Any other value of `halt_threshold` is the user's."""
    label_temperature: float | None = _define_field(None, Range(float, 0.01, 100))
    """The divisor of the labels' logits that calibrated their probabilities on the validation rows."""
    says_unsure: bool = False
    """Whether the abstention postprocessor runs, which answers Unsure where the text was not understood."""
    evaluation: dict[str, float] | None = None
    """The validation scores, for the model card."""
    training_run: dict[str, Any] | None = None
    """The number of training rows, their fingerprint and the settings of `ReLITTrainer`'s latest run."""


@dataclass(kw_only=True, repr=False, eq=False)
class Provenance:
    """Set by wrapping and saving."""

    backbone_name: str | None = None
    """The backbone's name on the Hub."""
    backbone_revision: str | None = None
    """The backbone's commit."""
    backbone_fingerprint: list[str] | None = None
    """A sample of the backbone's weights, which loading verifies."""
    backbone_quantization: dict[str, Any] | None = None
    """The backbone's `quantization_config` during training, which loading restores."""
    joint_lora: bool = False
    """Whether a PEFT LoRA, saved in the subdirectory `lora`, belongs to the adapter."""
    format_version: int = FORMAT_VERSION
    """The version of the saved files."""


class Role(Enum):
    """Selects a group of fields."""

    ARCHITECTURE = Architecture
    PROMPT = PromptFormat
    ADJUSTABLE = Hyperparameters
    LEARNED = TrainingMetadata
    RECORD = Provenance


@dataclass(kw_only=True, repr=False, eq=False)
class ConfigFields(Provenance, TrainingMetadata, Hyperparameters, PromptFormat, Architecture):
    """All groups of fields. They are saved as one flat mapping."""

    @property
    def block_spec(self) -> BlockSpec:
        return BLOCKS[self.block_type]

    @property
    def readout_spec(self) -> ReadoutSpec:
        return READOUTS[self.readout]

    @staticmethod
    def defaults(*roles: Role) -> dict[str, Any]:
        """The fields that have one of `roles`, with their default values."""
        return {name: value for role in roles for name, value in vars(role.value()).items()}

    def values(self, *roles: Role) -> dict[str, Any]:
        """The fields that have one of `roles`, with their current values."""
        return {name: getattr(self, name) for name in self.defaults(*roles)}

    def validate_fields(self) -> None:
        """Raise `ValueError` for a value that is out of range, or that the block or the readout does not support."""
        for option in fields(ConfigFields):
            value, allowed = getattr(self, option.name), option.metadata.get("allowed")
            if value is None and option.metadata.get("optional"):
                continue
            if isinstance(allowed, Range):
                allowed.validate_value(option.name, value)
            elif allowed is not None:
                validate_names([value], allowed, option.name)
            elif option.type is bool and not isinstance(value, bool):
                raise ValueError(f"{option.name} must be true or false, not {value!r}.")
        validate_names([self.block_type], BLOCKS, "block_type")
        validate_names([self.readout], READOUTS, "readout")
        for name in ("width", "reading_width"):
            if (getattr(self, name) or 0) % self.heads and not self.block_spec.is_positionwise:
                raise ValueError(f"{name} ({getattr(self, name)}) must be a multiple of heads ({self.heads}).")
        self._validate_component("block_type", BLOCKS)
        self._validate_component("readout", READOUTS)

    def _validate_component(self, selector: str, registry: dict[str, Any]) -> None:
        selected = getattr(self, selector)
        spec = registry[selected]
        for name, expected in spec.required_values.items():
            if getattr(self, name) != expected:
                raise ValueError(f"{selector}={selected!r} needs {name}={expected!r}, not {getattr(self, name)!r}.")
        defaults = self.defaults(*Role)
        for owner, other_spec in registry.items():
            for name in other_spec.exclusive_fields:
                if name not in spec.exclusive_fields and getattr(self, name) != defaults[name]:
                    raise ValueError(f"{name} is an option of {selector}={owner!r}, not of {selected!r}.")
        spec.validate_config(self)
