"""`relit train --controls`: simple baselines, one thinking step and LoRA, scored on the same rows as the adapter."""

import json
import math
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from peft import LoraConfig, get_peft_model
from transformers import set_seed

from ..backbone.loading import BackboneSource
from ..configuration_relit import ReLITConfig
from ..data.dataset import PackedDataset
from ..data.prepare import apply_text_format, fit_text_format
from ..evaluation.metrics import compute_majority_rate
from ..evaluation.step_scores import score_steps
from ..factory import get_relit_model
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row, hold_out
from ..training.arguments import ReLITTrainingArguments
from ..training.optimizer import JOINT_LORA_RATE_SCALE
from ..training.trainer import ReLITTrainer
from .lexical_baseline import score_lexical_baseline
from .linear_probe import score_linear_probe
from .output_directory import ADAPTER_KEY, BASELINES_FILE
from .recipes import LOCAL_RUN_SETTINGS, Recipe
from .sampling import sample_rows
from .time_budget import MAX_CACHING_FRACTION, measure_caching_seconds

CPU_MINUTES = 20.0  # the time limit of each slow baseline on a CPU
MIN_SAMPLE_ROWS = 200
LORA_LEARNING_RATE = 7e-4
# The settings that describe the data or the machine. The others are tuned for our block, so no peer inherits them.
SHARED_TRAINING_SETTINGS = ("answers", "seed", "bf16", "use_cpu", "disable_tqdm", "validation_share")
# The cheapest adapter. While it is untrained, the model gives the backbone's logits.
IDENTITY_ADAPTER_SETTINGS = {
    "readout": "residual",
    "taps": [0],
    "width": 8,
    "heads": 1,
    "conv_size": 0,
    "thinking_steps": 1,
    "halting": False,
    "dropout": 0.0,
}

Scores = dict[str, Any]


@dataclass
class Baselines:
    """The baselines. Each is fitted on `train`, tuned on `validation` and scored on `test`.

    Each returns its `accuracy` and any other scores, or None if it needs labels and the answers are free text.
    A peer is another fine-tuning method, which has a training length and a time limit of its own.
    """

    recipe: Recipe
    train: list[Row]
    validation: list[Row] | None  # None holds rows out of `train`
    test: list[Row]
    minutes: float | None = None  # replaces `CPU_MINUTES`, and applies on any device

    NAMES: ClassVar[dict[str, str]] = {
        "majority answer": "score_majority_answer",
        "question alone": "score_question_only",
        "backbone prompted": "score_prompted_backbone",
        "linear probe": "score_probe",
        "one step": "score_one_step",
        "paper preset": "score_paper_preset",
        "LoRA": "score_lora",
    }

    def score_by_name(self, name: str) -> Scores | None:
        return getattr(self, self.NAMES[name])()

    def score_majority_answer(self) -> Scores:
        return {"accuracy": compute_majority_rate([row.answer or "" for row in self.test])}

    def score_question_only(self) -> Scores | None:
        if not self._create_identity_model().config.answer_labels:
            return None
        train_rows, _, test_rows = ([replace(row, context="") for row in rows] for rows in self._splits)
        return {"accuracy": score_lexical_baseline(train_rows, test_rows)["accuracy"]}

    def score_prompted_backbone(self) -> Scores:
        model = self._create_identity_model()
        scores = score_steps(model, PackedDataset(model, self.test))
        if not model.config.answer_labels:  # a base model continues after its answer, so the end token is not scored
            scores.correct[:, scores.row_of_token != scores.row_of_token.roll(-1)] = True
        return scores.summarize(None)

    def score_probe(self) -> Scores | None:
        model = self._create_identity_model()
        if not model.config.answer_labels:
            return None
        sample = self._sample_train_rows(model)
        train_rows, *other_splits = self._splits
        accuracy = score_linear_probe(model, bool(self._arguments.bf16), sample or train_rows, *other_splits)
        return {"accuracy": accuracy, **_describe_sample(sample)}

    def score_one_step(self) -> Scores:
        """Train the recipe itself with one thinking step, for as many updates."""
        return self.score_recipe(self.recipe.with_model(thinking_steps=1).with_training(**LOCAL_RUN_SETTINGS))

    def score_paper_preset(self) -> Scores:
        recipe = self._create_peer_recipe({"preset": "paper"}, learning_rate=1e-3)
        model = self._create_identity_model()
        if not (sample := self._sample_train_rows(model)):
            return self.score_recipe(recipe, is_peer=True)
        recipe = recipe.with_training(answers="labels" if model.config.answer_labels else "text")
        sampled_baselines = replace(self, train=sample, validation=self._splits[1])
        return sampled_baselines.score_recipe(recipe, is_peer=True) | _describe_sample(sample)

    def score_lora(self) -> Scores:
        with tempfile.TemporaryDirectory() as output_directory:
            return self.train_and_score(self.create_lora_trainer(Path(output_directory)), is_peer=True)

    def create_lora_trainer(
        self, output_directory: Path, learning_rate: float = LORA_LEARNING_RATE, **training: Any
    ) -> ReLITTrainer:
        """Rank 16 on all linear layers, with our packing and schedule, and logits only where they are scored."""
        recipe = self._create_peer_recipe(
            IDENTITY_ADAPTER_SETTINGS, learning_rate=learning_rate / JOINT_LORA_RATE_SCALE, sampled_tokens=0, **training
        )
        args, load_options = recipe.create_arguments(output_directory), {"dtype": recipe.dtype}
        if args.bf16:  # on a CPU, eager attention is then faster
            load_options = {"dtype": "bfloat16", **({"attn_implementation": "eager"} if args.use_cpu else {})}
        source = BackboneSource.resolve(recipe.backbone, recipe.revision, load_options)
        set_seed(args.seed)
        lora_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_relit_model(get_peft_model(source.load(), lora_config), ReLITConfig(**recipe.model))
        model.adapter.requires_grad_(False)
        return recipe.create_trainer(self.train, self.validation, output_directory, model)

    def score_recipe(self, recipe: Recipe, is_peer: bool = False) -> Scores:
        with tempfile.TemporaryDirectory() as output_directory:
            return self.train_and_score(
                recipe.create_trainer(self.train, self.validation, Path(output_directory)), is_peer
            )

    def score_model(self, model: ReLITForCausalLM) -> Scores:
        scores = score_steps(model, PackedDataset(model, self.test))
        details = {
            "accuracy_by_steps": scores.compute_accuracy_by_steps(),
            "fewer_tokens": _has_restricted_vocabulary(model),
        }
        return {**scores.summarize(model.config.halt_threshold), **details}

    def train_and_score(self, trainer: ReLITTrainer, is_peer: bool = False) -> Scores:
        training_summary = self.train_and_describe(trainer, is_peer)
        return {**self.score_model(trainer.model), **training_summary}

    def train_and_describe(self, trainer: ReLITTrainer, is_peer: bool = False) -> Scores:
        if is_peer:
            trainer.set_time_limit(self._seconds)
            trainer.args.num_train_epochs = _choose_peer_epochs(trainer)
            if not trainer.model.config.halting:  # there is nothing to calibrate
                trainer.eval_dataset = None
        trainer.warn_if_weak = False
        trainer.train()
        return {**describe_training(trainer), "capped": bool(trainer.time_limit and trainer.time_limit.reached)}

    @cached_property
    def _arguments(self) -> ReLITTrainingArguments:
        """The arguments that all baselines share."""
        return self._create_peer_recipe({}).create_arguments(Path())

    @property
    def _seconds(self) -> float:
        return 60 * (self.minutes or (CPU_MINUTES if self._arguments.device.type == "cpu" else math.inf))

    @cached_property
    def _splits(self) -> tuple[list[Row], ...]:
        train_rows = self.train[: self.recipe.max_rows]
        return *((train_rows, self.validation) if self.validation else hold_out(train_rows)), self.test

    def _sample_train_rows(self, model: ReLITForCausalLM) -> list[Row] | None:
        """Return a sample of the training rows, or None if the features of all can be computed in time."""
        rows, available_seconds = self._splits[0], MAX_CACHING_FRACTION * self._seconds
        row_seconds = measure_caching_seconds(model, rows, bool(self._arguments.bf16))
        if row_seconds * len(rows) <= available_seconds:
            return None
        row_count = max(MIN_SAMPLE_ROWS, int(available_seconds / row_seconds))
        sample = sample_rows(rows, row_count, bool(model.config.answer_labels))
        return sample if len(sample) < len(rows) else None

    def _create_peer_recipe(self, model_settings: dict[str, Any], **training: Any) -> Recipe:
        """Return a recipe for another method, with the backbone, rows and prompt of `self.recipe`."""
        config = ReLITConfig(**self.recipe.model)
        # A classifier's bare text would give a peer that generates no cue to answer.
        has_template = config.prompt_template and not config.readout_spec.has_class_head
        prompt_field = "prompt_template" if has_template else "answer_cue"
        model_settings = {prompt_field: getattr(config, prompt_field), **model_settings}
        shared = {name: value for name, value in self.recipe.training.items() if name in SHARED_TRAINING_SETTINGS}
        return replace(self.recipe, start_from=None, model=model_settings, training={**shared, **training})

    def _create_identity_model(self) -> ReLITForCausalLM:
        # The backbone knows the default cue.
        recipe = self._create_peer_recipe({**IDENTITY_ADAPTER_SETTINGS, "answer_cue": ReLITConfig.answer_cue})
        model = recipe.create_model().to(self._arguments.device)
        apply_text_format(model, fit_text_format(model, self._splits[0], self._arguments.answers))
        return model


def describe_training(trainer: ReLITTrainer) -> Scores:
    accuracy = (trainer.model.config.evaluation or {}).get("accuracy")
    return {"validation": accuracy, "updates": trainer.state.global_step, "primer": trainer.args.primer_contexts}


def _describe_sample(rows: list[Row] | None) -> Scores:
    return {"capped": True, "rows": len(rows)} if rows else {}


def _has_restricted_vocabulary(model: ReLITForCausalLM) -> bool:
    """Whether `model` generates free text from the training answers' tokens only, which lowers its loss."""
    return bool(model.config.answer_token_ids) and not model.config.answer_labels


def _choose_peer_epochs(trainer: ReLITTrainer) -> int:
    """About 1,300 updates in at most 6 epochs, and fewer on long answers, which a large model soon overfits."""
    packs = trainer.train_dataset.packs
    updates_per_epoch = len(packs) / trainer.args.per_device_train_batch_size
    target_token_count = sum(len(pack.tree.targets) for pack in packs)
    return max(1, round(min(6, 1300 / updates_per_epoch, 1.5e6 / target_token_count)))


def compare_with_baselines(recipe: Recipe, trainer: ReLITTrainer) -> str:
    """Score every baseline on a finished `trainer`'s validation rows, write `controls.json`, and return a table."""
    validation_rows, model = trainer.eval_dataset.all_rows, trainer.model
    if recipe.start_from and model.source is not None:
        recipe = recipe.with_model(prompt_template=model.config.prompt_template)
        recipe = replace(recipe, backbone=model.source.name, revision=model.source.revision)
    baselines = Baselines(recipe, trainer.train_dataset.rows, validation_rows, validation_rows)
    adapter_scores = {**(model.config.evaluation or {}), "fewer_tokens": _has_restricted_vocabulary(model)}
    results: dict[str, Scores | None] = {ADAPTER_KEY: adapter_scores}
    for name in baselines.NAMES:
        print(f"Baseline: {name}", file=sys.stderr)
        results[name] = baselines.score_by_name(name)
        Path(trainer.args.output_dir, BASELINES_FILE).write_text(json.dumps(results, indent=2), encoding="utf-8")
    header = f"{f'{len(validation_rows):,} validation rows':<24}  accuracy    loss"
    return "\n".join([header, *(f"{name:<24}  {_format_scores(scores)}" for name, scores in results.items())])


def _format_scores(scores: Scores | None) -> str:
    if scores is None:
        return "needs labels"
    loss = f"{scores['loss']:6.3f}" if "loss" in scores and not scores.get("fewer_tokens") else ""
    counts = " and ".join(f"{scores[unit]:,} {unit}" for unit in ("rows", "updates") if unit in scores)
    note = f"  reduced to {counts} by its time limit" if scores.get("capped") else ""
    return f"{scores['accuracy']:8.1%}  {loss}{note}".rstrip()
