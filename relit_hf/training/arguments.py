"""Training arguments whose defaults suit the adapter and the size of the data."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..configuration_relit import ReLITConfig
from ..nn.hardware import has_fast_bfloat16
from ..options import NON_NEGATIVE, Range, validate_names

AUTO = -1
MUON = "muon"
MUON_LEARNING_RATE, ADAMW_LEARNING_RATE = 3e-3, 1e-3
PRETRAINED_LEARNING_RATE = 1e-3  # for fine-tuning the pretrained adapter; a higher rate causes forgetting
# For each preset: (target update count, minimum epochs, maximum epochs).
DEFAULT_LENGTHS = {
    "general": (1200, 3, 20),
    "deduction": (1000, 5, 20),
    "links": (800, 1, 30),
    "inference": (450, 3, 16),
}
LENGTH_AFTER_PRIMER = (400, 3, 10)  # a small data set then overfits early, except with swap_words
# Arguments for reporting, saving and hardware, which do not affect the trained weights.
REPORTING_ARGUMENT_PATTERN = re.compile(
    r"(log|logging|eval|save|hub|dataloader|ddp|trackio)_\w+|per_device_eval_batch_size|report_to|run_name|project"
    r"|disable_tqdm|push_to_hub|skip_memory_metrics|include_\w+|metric_for_best_model|greater_is_better|do_\w+|debug"
    r"|resume_from_checkpoint|use_cpu|activation_checkpointing"
)


LINK_ARGUMENTS = ("curriculum_steps", "loss_weighted_sampling")  # errors with other blocks


def _create_field(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class ReLITOptions:
    """The arguments that `TrainingArguments` lacks. With plain `TrainingArguments`, these defaults apply."""

    answers: str = _create_field("auto", "`labels`, `text`, or `auto` to infer from the rows.")
    validation_share: float = _create_field(0.05, "The fraction of rows to hold out if no validation rows are given.")
    swap_words: bool = _create_field(False, "Whether to permute words with similar contexts, as augmentation.")
    primer_contexts: int = _create_field(0, "Generated contexts to train on first; -1 to choose by row count.")
    primer: str = _create_field("rules", "The kind of generated contexts: `rules`, `places` or `families`.")
    curriculum_steps: int = _create_field(0, "With links: the updates over which the row length limit is lifted.")
    loss_weighted_sampling: bool = _create_field(False, "With links: whether rows are drawn by their training error.")
    sampled_tokens: int = _create_field(4096, "Tokens drawn for each batch's softmax over free text; 0 for all.")
    consistency: float = _create_field(0.0, "The weight of the difference between two passes with dropout (R-Drop).")
    whiten_projection: bool = _create_field(True, "Whether Muon orthogonalizes the update of the input projection too.")
    muon_momentum: float = _create_field(AUTO, "The momentum of Muon, which updates the linear layers; -1 by preset.")


@dataclass
class ReLITTrainingArguments(ReLITOptions, TrainingArguments):
    """`transformers.TrainingArguments` with defaults that suit the adapter, and additional fields.

    Every field of `TrainingArguments` is accepted. `ReLITTrainer` resolves a value of -1 from the preset and the data.

    Args:
        answers: `"labels"`, `"text"`, or `"auto"` to infer the answer type from the rows.
        validation_share: The fraction of the rows to hold out if there is no `eval_dataset`.
        swap_words: Whether to augment the rows by permuting words that have similar neighbors.
        primer_contexts: The number of generated contexts for synthetic pretraining, or -1 to choose by row count.
        primer: The type of the generated contexts: `"rules"`, `"places"` or `"families"`.
        curriculum_steps: For the link block, the number of updates over which the row length limit is lifted.
        loss_weighted_sampling: For the link block, whether later epochs draw rows by their latest training error.
        sampled_tokens: The size of the sampled softmax for free text, or 0 for the full vocabulary.
        consistency: The weight of the divergence between two passes with dropout (R-Drop).
        whiten_projection: Whether Muon also orthogonalizes the update of the input projection.
        muon_momentum: The momentum of Muon, or -1 to choose by preset.
        per_device_train_batch_size: The number of packed rows in a batch, or -1 to fit it to the data.
        num_train_epochs: The number of epochs, or -1 to fit it to the data.
        optim: `"muon"` for Muon on the linear layers and AdamW on the rest, or any optimizer name of `Trainer`.
        learning_rate: The peak learning rate. With AdamW, use 1e-3.
        lr_scheduler_type: The schedule. The default decays linearly over the second half of training.
        warmup_steps: The number of warmup updates, or their fraction if below 1.
        weight_decay: The weight decay of the linear layers, or -1 to choose by preset.
        adam_beta2: The decay rate of AdamW's second moment.
        bf16: Whether to train in mixed precision. By default, true if the device has fast bfloat16.
        logging_steps: The number of updates between log entries, or their fraction if below 1.
        save_strategy: When to save checkpoints. By default, none are saved.
    """

    per_device_train_batch_size: int = _create_field(AUTO, "In packed rows; -1 fits it to the data.")
    num_train_epochs: float = _create_field(AUTO, "-1 fits it to the data.")
    optim: str = _create_field(MUON, "`muon` (with AdamW for all but the linear layers), or any that Trainer knows.")
    learning_rate: float = MUON_LEARNING_RATE
    lr_scheduler_type: str = "warmup_stable_decay"
    warmup_steps: float = 0.05
    weight_decay: float = _create_field(AUTO, "On the linear layers; -1 chooses by preset.")
    adam_beta2: float = 0.98
    bf16: bool | None = _create_field(None, "By default, True if the device has fast bfloat16.")
    logging_steps: float = 0.02
    save_strategy: str = "no"

    def __post_init__(self) -> None:
        validate_names([self.answers], ("auto", "labels", "text"), "kind of answers")
        for name in ("per_device_train_batch_size", "num_train_epochs", "learning_rate"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not (value > 0 or (value == AUTO and name != "learning_rate")):
                raise ValueError(f"{name} must be a positive number, not {value!r}.")
        validate_names([self.primer], ("rules", "places", "families"), "primer")
        Range(int, AUTO).validate_value("primer_contexts", self.primer_contexts)
        Range(int, 0).validate_value("curriculum_steps", self.curriculum_steps)
        Range(int, 0).validate_value("sampled_tokens", self.sampled_tokens)
        if self.loss_weighted_sampling and self.train_sampling_strategy == "sequential":
            raise ValueError("loss_weighted_sampling cannot be used with train_sampling_strategy='sequential'.")
        NON_NEGATIVE.validate_value("consistency", self.consistency)
        if not torch.accelerator.is_available():
            self.use_cpu = True  # without it, Transformers allows neither bfloat16 nor several processes
        if self.bf16 is None:
            self.bf16 = not self.fp16 and has_fast_bfloat16(torch.device("cpu") if self.use_cpu else None)
        if self.load_best_model_at_end and self.save_strategy == "no":
            self.save_strategy = self.eval_strategy
        uses_muon = self.optim == MUON
        self.optim = TrainingArguments.optim if uses_muon else self.optim  # Transformers rejects an unknown name
        super().__post_init__()
        self.optim = MUON if uses_muon else self.optim


def choose_batch_size(config: ReLITConfig, pack_lengths: Sequence[int], question_count: int) -> int:
    """The default number of packed rows in an update, over all processes."""
    batch_size = config.readout_spec.default_batch_size
    batch_size = batch_size or config.block_spec.choose_batch_size(pack_lengths, question_count)
    return min(batch_size, max(4, len(pack_lengths) // 16))


def resolve_auto_arguments(
    args: TrainingArguments,
    options: ReLITOptions,
    config: ReLITConfig,
    pack_lengths: Sequence[int],
    question_count: int,
) -> None:
    """Replace each `AUTO` value in `args`. `pack_lengths` has the token count of each packed row."""
    for name, value in {**config.block_spec.optimizer_defaults, **config.readout_spec.optimizer_defaults}.items():
        if getattr(args, name, None) == AUTO:
            setattr(args, name, value)
    pack_count = len(pack_lengths)
    if args.per_device_train_batch_size == AUTO:
        batch_size = choose_batch_size(config, pack_lengths, question_count)
        args.per_device_train_batch_size = math.ceil(batch_size / args.world_size)
    if args.num_train_epochs == AUTO:
        batch_count = math.ceil(pack_count / (args.per_device_train_batch_size * args.world_size))
        accumulation_steps = min(args.gradient_accumulation_steps, batch_count)
        preset_length = DEFAULT_LENGTHS.get(config.preset, DEFAULT_LENGTHS["general"])
        target_updates, min_epochs, max_epochs = config.readout_spec.default_length or preset_length
        if options.primer_contexts and options.primer == "rules" and not options.swap_words:
            target_updates, min_epochs, max_epochs = LENGTH_AFTER_PRIMER
        elif config.preset == "deduction":  # it overfits a small data set, and keeps improving on a large one
            min_epochs = min(max(min_epochs, round(pack_count**0.5 / 8)), 12)
        epoch_count = round(target_updates / math.ceil(batch_count / accumulation_steps))
        args.num_train_epochs = config.members * min(max(epoch_count, min_epochs), max_epochs)
