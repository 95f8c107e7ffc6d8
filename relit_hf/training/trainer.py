"""`ReLITTrainer`: a `Trainer` that takes rows of text."""

import copy
import gc
import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EvalPrediction, PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PredictionOutput, speed_metrics

from ..blocks.sampler import EpochSampler
from ..data.collator import ReLITCollator, repeat_batch
from ..data.dataset import PackedDataset
from ..data.prepare import cache_and_standardize_features
from ..evaluation.scores import predict_and_score, summarize_predictions
from ..inference.predict import predict
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row, to_rows
from ..text.text_format import TextFormat
from .arguments import (
    ADAMW_LEARNING_RATE,
    AUTO,
    LINK_ARGUMENTS,
    MUON,
    ReLITOptions,
    ReLITTrainingArguments,
    resolve_auto_arguments,
)
from .callbacks import Calibration, Finalization, ProgressBar, TimeLimit, WeakAdapterWarning, restore_inference_mode
from .checkpoints import RecoveryCheckpoints, find_complete_checkpoint, list_checkpoints
from .data_preparation import list_datasets, prepare_data
from .loss_weighting import INDICES_KEY, IndexingCollator, LossWeightedSampler, RowErrors
from .micro_batches import split_batch
from .optimizer import create_muon_optimizer
from .primer import HINTED_PRIMERS, build_primer_arguments, choose_primer_size, use_temporary_labels
from .rollback import InitialFitRollback, ModelSnapshot, Rollback
from .sampled_softmax import VocabularySampler
from .trainer_saving import SavingMixin

logger = logging.getLogger(__name__)


class ReLITTrainer(SavingMixin, Trainer):
    """A `transformers.Trainer` that trains an adapter on rows of text.

    It tokenizes and packs the rows, caches the backbone's features, and trains with Muon and AdamW. After training it
    calibrates halting on the validation rows and stores their scores in `model.config.evaluation`. Further training
    that lowers the validation accuracy is rolled back.

    Args:
        model: The model from `get_relit_model` or `from_pretrained`. Constructing the trainer writes the prompt format
            and labels of `train_dataset` into its config, and reinitializes an untrained adapter from `args.seed`.
        args: The training arguments, by default `ReLITTrainingArguments()`. The trainer works on a copy, so read the
            resolved values from `trainer.args`.
        train_dataset: The training rows, such as a list of dicts or a `datasets.Dataset`.
        eval_dataset: The validation rows, or a dict of such data sets. By default `args.validation_share` of the
            training rows is held out, by context.
        columns: Maps `context`, `question`, `answer` or `messages` to the column names of the data.
        processing_class: A tokenizer that replaces `model.tokenizer`.
        **trainer_options: Passed to `Trainer`, such as `callbacks` and `optimizers`. `compute_metrics` receives the
            answers and the references as lists of strings. `data_collator`, `model_init`, `compute_loss_func` and
            `preprocess_logits_for_metrics` are rejected.

    Example:
        ```python
        trainer = ReLITTrainer(model, train_dataset=rows)
        trainer.train()
        trainer.save_model("my-adapter")
        ```
    """

    model: ReLITForCausalLM
    control: Any
    optimizer: Any
    warn_if_weak = True
    rolls_back_regression = True  # whether further training that lowers the validation accuracy is rolled back
    time_limit: TimeLimit | None = None
    run_record: dict[str, Any] | None = None  # for the model card

    def __init__(
        self,
        model: ReLITForCausalLM,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        columns: Mapping[str, str] | None = None,
        processing_class: Any = None,
        **trainer_options: Any,
    ) -> None:
        args = ReLITTrainingArguments() if args is None else copy.copy(args)
        self.options = args if isinstance(args, ReLITOptions) else ReLITOptions()
        self.columns = columns
        _validate_arguments(model, args, self.options, trainer_options)
        self._original_snapshot: ModelSnapshot | None = ModelSnapshot(model)
        model.tokenizer = processing_class or model.tokenizer
        data = prepare_data(model, args, self.options, train_dataset, eval_dataset, columns)
        _resolve_arguments(model, args, self.options, data.train)
        self._row_errors = RowErrors(len(data.train)) if data.train and self.options.loss_weighted_sampling else None
        collator = ReLITCollator(model) if self._row_errors is None else IndexingCollator(model)
        super().__init__(model, args, collator, data.train, data.validation, **trainer_options)

        if data.train is not None and model.adapter.is_untrained and not model.adapter.updates:
            with torch.random.fork_rng(devices=[]):  # the model was built before Trainer set the seed
                model.adapter.reset_parameters()
        if self.pop_callback(ProgressCallback):
            self.add_callback(ProgressBar)
        self.run_record = data.run_record
        self._loss_components: dict[int, Tensor] = {}  # by update, since the last log entry
        self._vocabulary_sampler: VocabularySampler | None = None
        self._recovery: RecoveryCheckpoints | None = None
        self._rollback: Rollback | None = None
        self._is_prepared = False

    # Training

    def enable_recovery_checkpoints(self, directory: Path) -> None:
        """Save a checkpoint every minute, and on SIGINT or SIGTERM.

        Args:
            directory: Where the latest checkpoint is stored. A primer resumes automatically from a subdirectory.
        """
        self._recovery = RecoveryCheckpoints(self, directory)
        self.add_callback(self._recovery)

    def set_time_limit(self, seconds: float) -> None:
        """Shorten the learning rate schedule if training would otherwise exceed a time limit.

        Args:
            seconds: The limit, counted from this call. A primer gets half of it.
        """
        if seconds < math.inf and self.args.world_size > 1:
            raise ValueError(f"A time limit needs one process, not {self.args.world_size}, as each has its own clock.")
        if seconds < math.inf:
            self.time_limit = TimeLimit(seconds)
            self.add_callback(self.time_limit)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train the adapter, then calibrate and score it on the validation rows.

        Args:
            resume_from_checkpoint: A checkpoint directory, or `True` for the latest complete one in `args.output_dir`.
            *args: Passed to `Trainer.train`.
            **kwargs: Passed to `Trainer.train`.

        Returns:
            The `TrainOutput` of `Trainer.train`, with `global_step`, `training_loss` and `metrics`.
        """
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset, and it is None.")
        if resume_from_checkpoint:
            resume_from_checkpoint = self._find_checkpoint(resume_from_checkpoint)
            if self._row_errors is not None:
                self._row_errors.load_state(resume_from_checkpoint)
        if self._rollback and self._rollback.restored_original:
            self._rollback.prepared.restore()  # the training rows are packed for its prompt format and labels
            self._original_snapshot, self._rollback = self._rollback.original, None
        validation = self._merge_validation_datasets()
        final_callbacks = self._create_final_callbacks(validation)
        has_initial_fit = self.model.config.readout_spec.has_class_head and self.model.adapter.is_untrained
        if not self._is_prepared:
            primer_comes_first = bool(self.options.primer_contexts) and self.options.primer not in HINTED_PRIMERS
            self._prepare_first_run(with_primer=primer_comes_first and not resume_from_checkpoint)
        if has_initial_fit and validation is not None:
            validation.cache_features(self.model, False, self._shows_progress)  # it is scored three times
            final_callbacks.insert(1, InitialFitRollback(self.model, validation))
        self.model.config.training_run = self.run_record
        for callback in final_callbacks:
            self.add_callback(callback)
        try:
            with self._recovery.defer_interrupts() if self._recovery else nullcontext():
                result = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            restore_inference_mode(self.model, self.accelerator)  # an exception skips `Finalization`
            for callback in final_callbacks:
                self.remove_callback(callback)
        self._original_snapshot = None  # a later run is compared with the result of this one
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.push_final_adapter()
        return result

    def _create_final_callbacks(self, validation: PackedDataset | None) -> list[TrainerCallback]:
        """Create the callbacks that end one run, in the order in which they must be called."""
        callbacks: list[TrainerCallback] = [Finalization(self.accelerator)]
        can_roll_back = self.rolls_back_regression and not self.model.adapter.is_untrained
        if validation is None:
            if can_roll_back and self.options.validation_share:
                logger.warning("There are no validation rows, so a drop in accuracy cannot be rolled back.")
            return callbacks
        callbacks.append(Calibration(validation))
        if can_roll_back:
            prepared = ModelSnapshot(self.model)
            self._rollback = Rollback(self._original_snapshot or prepared, prepared, validation.all_rows)
            callbacks.append(self._rollback)
        if self.warn_if_weak:
            callbacks.append(WeakAdapterWarning(self.time_limit))
        return callbacks

    def _find_checkpoint(self, requested: bool | str) -> str:
        directory = Path(self.args.output_dir if requested is True else str(requested))
        candidates = list_checkpoints(directory) if requested is True else [directory]
        if checkpoint := find_complete_checkpoint(candidates, needs_optimizer=not self.args.save_only_model):
            return checkpoint
        raise ValueError(f"There is no complete checkpoint in {directory}.")

    @property
    def _shows_progress(self) -> bool:
        return not self.args.disable_tqdm and self.is_local_process_zero()

    def _prepare_first_run(self, with_primer: bool) -> None:
        if with_primer and not self.model.adapter.is_untrained:
            raise ValueError("A primer would overwrite what this adapter has learned. Set primer_contexts=0.")
        cache_and_standardize_features(self.model, self.train_dataset, self.args.bf16, self._shows_progress)
        for dataset in list_datasets(self.eval_dataset) if self.args.eval_strategy != "no" else ():
            dataset.cache_features(self.model, False, self._shows_progress)
        config, vocab_size = self.model.config, self.model.model.backbone.vocab_size
        # Label smoothing spreads over every token, and a sample would be biased toward the frequent ones.
        if (
            config.answer_token_ids is None
            and not config.label_smoothing
            and 0 < self.options.sampled_tokens < vocab_size
        ):
            self._vocabulary_sampler = VocabularySampler(
                self.train_dataset.trees, vocab_size, self.options.sampled_tokens
            )
        if with_primer:
            self._train_on_primer()
            gc.collect()  # otherwise the primer's DistributedDataParallel would keep its gradient hooks
        self._is_prepared = True

    def _train_on_primer(self) -> None:
        context_count, checkpoint = self.options.primer_contexts, None
        logger.warning("Training on a primer of %s generated contexts first.", f"{context_count:,}")
        with use_temporary_labels(self.model.config):
            try:
                primer_trainer = ReLITTrainer(
                    self.model, **build_primer_arguments(self.args, context_count, self.model.config.members)
                )
            except ValueError as error:
                raise ValueError(f"In the primer, which primer_contexts=0 disables: {error}") from None
            primer_trainer.remove_callback(PrinterCallback)
            primer_trainer.set_time_limit(self.time_limit.seconds / 2 if self.time_limit else math.inf)
            if self._recovery is not None:
                primer_trainer.enable_recovery_checkpoints(self._recovery.directory / "primer")
                checkpoint = find_complete_checkpoint(list_checkpoints(self._recovery.directory / "primer"))
            primer_trainer.train(checkpoint)

    def _merge_validation_datasets(self) -> PackedDataset | None:
        datasets = list_datasets(self.eval_dataset)
        if len(datasets) > 1:
            return PackedDataset(self.model, [row for dataset in datasets for row in dataset.all_rows])
        return datasets[0] if datasets else None

    def _get_train_sampler(self, train_dataset: Any = None) -> EpochSampler:
        args = self.args
        rows_per_update = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffle = args.train_sampling_strategy != "sequential"
        create_sampler = self.model.config.block_spec.create_sampler
        sampler = create_sampler(self.train_dataset, rows_per_update, seed, shuffle, self.options.curriculum_steps)
        if self._row_errors is None:
            return sampler
        return LossWeightedSampler(sampler, self._row_errors, self.options.curriculum_steps)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._row_errors is not None and self.args.should_save:
            self._row_errors.save_state(output_dir)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None and not self.optimizer_cls_and_kwargs and self.args.optim == MUON:
            self.optimizer = create_muon_optimizer(self.model, self.args)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        user_kwargs = self.args.lr_scheduler_kwargs
        if self.args.lr_scheduler_type == "warmup_stable_decay":
            decay_kwargs = {"num_decay_steps": math.ceil(num_training_steps / 2), "decay_type": "linear"}
            self.args.lr_scheduler_kwargs = {**decay_kwargs, **(user_kwargs or {})}
        try:
            return super().create_scheduler(num_training_steps, optimizer)
        finally:
            self.args.lr_scheduler_kwargs = user_kwargs

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """On a CPU, an injection adapter accumulates the gradient of a large batch over several passes."""
        can_split = (
            num_items_in_batch is not None
            and self.model.config.injection_layers
            and self.args.device.type == "cpu"
            and self.args.world_size == 1  # distributed processes must make the same number of passes
            and type(self).compute_loss is ReLITTrainer.compute_loss  # another loss may not be additive
        )
        run_step, micro_batches = super().training_step, split_batch(inputs) if can_split else [inputs]
        return torch.stack([run_step(model, micro_batch, num_items_in_batch) for micro_batch in micro_batches]).sum()

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
        row_indices = inputs.pop(INDICES_KEY, None)
        if self.options.consistency and self.model.training:
            inputs = {**repeat_batch(inputs), "consistency": self.options.consistency}
            if options.get("num_items_in_batch") is not None:
                options["num_items_in_batch"] = 2 * options["num_items_in_batch"]
        if self._vocabulary_sampler is not None and self.model.training:
            inputs = self._vocabulary_sampler.restrict_vocabulary(inputs)
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        if self._row_errors is not None and row_indices is not None:
            self._row_errors.record_batch(row_indices, outputs["logits"], inputs["labels"])
        if outputs.get("task_loss") is not None:
            update, components = self.state.global_step, torch.stack([outputs["task_loss"], outputs["halting_loss"]])
            self._loss_components[update] = components + self._loss_components.get(update, 0)
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Return 0: Trainer's estimate is slow, and assumes that the whole backbone runs."""
        return 0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._loss_components:
            mean_losses = torch.stack([*self._loss_components.values()]).mean(0)
            logs["task_loss"], logs["halting_loss"] = self.accelerator.reduce(mean_losses, "sum").tolist()
            self._loss_components.clear()
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the model on validation rows. No logits are accumulated, so memory use is constant.

        Args:
            eval_dataset: Rows, a dict of data sets, or a key of the trainer's `eval_dataset`, which is the default.
            ignore_keys: Unused; part of the `Trainer` signature.
            metric_key_prefix: The prefix of each metric name.

        Returns:
            The loss, the exact-match accuracy, the majority baseline and the mean number of steps, by metric name.
        """
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str) and isinstance(self.eval_dataset, Mapping):
            data = self.eval_dataset[data]
        if data is None:
            raise ValueError("There are no validation rows: pass eval_dataset.")
        if isinstance(data, Mapping):
            results = [self.evaluate(dataset, None, f"{metric_key_prefix}_{name}") for name, dataset in data.items()]
            return {key: value for metrics in results for key, value in metrics.items()}
        metrics = self.predict(data, None, metric_key_prefix).metrics
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Answer rows of text.

        Args:
            test_dataset: The rows. Their answers are optional, and the label -1 counts as missing.
            ignore_keys: Unused; part of the `Trainer` signature.
            metric_key_prefix: The prefix of each metric name.

        Returns:
            The answers as `predictions` and the references as `label_ids`, both as strings. `metrics` has the scores
            if every row has a reference.
        """
        start_time, dataset, scores = time.time(), test_dataset, {}
        self.model.eval()
        if not isinstance(dataset, PackedDataset):
            rows = _drop_placeholder_labels(
                to_rows(dataset, self.columns, need_answers=False), self.model.get_text_format()
            )
            dataset = PackedDataset(self.model, rows) if all(row.answer for row in rows) else None
        elif dataset.packed_for != self.model.config.packing_key:  # after a rollback
            dataset = PackedDataset(self.model, dataset.all_rows)
        if dataset is None:
            predictions = predict(self.model, rows)
        else:
            rows, (predictions, step_scores) = dataset.all_rows, predict_and_score(self.model, dataset)
            scores = {"loss": step_scores.loss, **summarize_predictions(rows, predictions)}
            del scores["interval"]
        texts, references = [prediction.text for prediction in predictions], [row.answer for row in rows]
        if scores and self.compute_metrics is not None:
            scores |= self.compute_metrics(EvalPrediction(texts, references))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        metrics |= speed_metrics(metric_key_prefix, start_time, num_samples=len(rows))
        return PredictionOutput(np.array(texts, dtype=object), np.array(references, dtype=object), metrics)


def _validate_arguments(
    model: Any, args: TrainingArguments, options: ReLITOptions, trainer_options: Mapping[str, Any]
) -> None:
    if not isinstance(model, ReLITForCausalLM):
        raise TypeError(f"model must be a ReLITForCausalLM from get_relit_model, not a {type(model).__name__}.")
    model.model.backbone.validate_frozen()
    for name in ("data_collator", "model_init", "compute_loss_func", "preprocess_logits_for_metrics"):
        if trainer_options.get(name) is not None:
            raise ValueError(f"ReLITTrainer packs and scores rows itself, so it takes no {name}. Use Trainer.")
    for name in LINK_ARGUMENTS:
        if getattr(options, name) and not model.config.block_spec.encodes_words:
            raise ValueError(f"{name} is an option of the link block. Use it with the preset links.")
    if args.label_smoothing_factor:
        raise ValueError("label_smoothing_factor cannot score packed rows. Use ReLITConfig(label_smoothing=...).")
    if args.neftune_noise_alpha is not None:
        raise ValueError("neftune_noise_alpha would have no effect on cached features, so it must be None.")
    if args.push_to_hub:
        SavingMixin.validate_push(model, args)
    has_custom_optimizer = (
        trainer_options.get("optimizer_cls_and_kwargs") or trainer_options.get("optimizers", (None,))[0]
    )
    configures_muon = not options.whiten_projection or options.muon_momentum != AUTO
    if configures_muon and (has_custom_optimizer or args.optim != MUON):
        raise ValueError(
            "whiten_projection and muon_momentum configure Muon, and cannot be used with another optimizer."
        )


def _resolve_arguments(
    model: ReLITForCausalLM, args: TrainingArguments, options: ReLITOptions, train: PackedDataset | None
) -> None:
    """Set the values of `args` that depend on the model and the training rows."""
    if not isinstance(args, ReLITOptions) and args.learning_rate == TrainingArguments.learning_rate:
        logger.warning("Using the learning rate %g, as Trainer's default is far too low.", ADAMW_LEARNING_RATE)
        args.learning_rate = ADAMW_LEARNING_RATE
    if options.primer_contexts == AUTO and options.primer not in HINTED_PRIMERS:
        options.primer_contexts = choose_primer_size(model, len(train.rows) if train else 0)
    resolve_auto_arguments(
        args, options, model.config, train.lengths if train else [1], len(train.rows) if train else 1
    )
    if model.config.members > 1:
        args.ddp_find_unused_parameters = True  # each update has gradients for one ensemble member
    args._n_gpu = min(args.n_gpu, 1)  # DataParallel cannot split packed rows; several GPUs need `accelerate launch`


def _drop_placeholder_labels(rows: list[Row], text_format: TextFormat) -> list[Row]:
    """Test splits on the Hub often hold -1 in place of their labels."""
    if text_format.labels and "-1" not in text_format.labels:
        return [replace(row, answer=None) if row.answer == "-1" else row for row in rows]
    return rows
