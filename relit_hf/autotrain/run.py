"""One run of `relit train`: execute the trials of the search, keep the best adapter, and resume after an interrupt."""

import gc
import json
import math
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import xxhash

from ..data.prepare import fit_text_format
from ..hub.saved_adapter import CONFIG
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row, hold_out
from ..training.arguments import REPORTING_ARGUMENT_PATTERN
from ..training.checkpoints import find_complete_checkpoint, list_checkpoints
from ..training.run_record import build_run_record, hash_rows
from ..training.trainer import ReLITTrainer
from .output_directory import UNFINISHED_DIRECTORY, Progress
from .recipes import Recipe
from .sampling import get_row_labels, sample_rows
from .search import PresetSearch, Stage, Trial, TrialResult, get_best_result
from .time_budget import (
    CLASSIFIER_CACHING_FRACTION,
    Budget,
    RowCost,
    allocate_budget,
    measure_caching_seconds,
    measure_update_seconds,
    should_time_updates,
)

PROGRESS_VERSION = 3
FAILED_ACCURACY = -math.inf  # loses under every margin
TIME_LIMIT_ADVICE = "--max-minutes raises the limit."


def run_recipe(
    recipe: Recipe,
    train_rows: list[Row],
    validation_rows: list[Row] | None,
    output_directory: Path,
    resume: bool = False,
    validate_trainer: Callable[[ReLITTrainer], None] = lambda _: None,
) -> tuple[Recipe, ReLITTrainer]:
    """Train, save the best adapter to `output_directory`, and report on standard error.

    `validate_trainer` is called with each trial's trainer before it starts. Returns the best adapter's recipe and
    trainer.
    """
    fingerprint = _compute_run_fingerprint(recipe, [*train_rows, *(validation_rows or [])])
    saved_progress = Progress.load(output_directory, fingerprint) if resume else None
    if resume and saved_progress is None:
        print(f"{output_directory} holds no unfinished run of `relit train`.", file=sys.stderr)
    train_rows, args = train_rows[: recipe.max_rows], recipe.create_arguments(output_directory)
    progress = saved_progress or Progress(fingerprint)
    runner = TrialRunner(
        recipe, train_rows, validation_rows, output_directory, progress, bool(saved_progress), validate_trainer
    )
    # Distributed processes must make the same updates, and each has its own clock.
    search = PresetSearch(
        recipe, train_rows, recipe.seconds if args.world_size == 1 else math.inf, validation_rows or ()
    )
    history: list[TrialResult] = []
    while trial := search.select_next_trial(history):
        if len(history) < len(progress.results):  # it finished before the interrupt
            history.append(TrialResult(trial, **progress.results[len(history)]))
        else:
            history.append(runner.run_trial(trial, history))

    best_trial = get_best_result(history).trial
    best_recipe = best_trial.recipe
    trainer = runner.best_trainer or best_recipe.create_trainer(
        train_rows, validation_rows, output_directory, ReLITForCausalLM.from_pretrained(output_directory)
    )
    if best_trial.max_steps:  # several trials may have trained it, and the baselines get as many updates
        initial_updates = best_recipe.create_model().adapter.updates if best_recipe.start_from else 0
        best_recipe = best_recipe.with_training(max_steps=max(1, trainer.model.adapter.updates - initial_updates))
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        shutil.rmtree(output_directory / UNFINISHED_DIRECTORY)
    return best_recipe, trainer


def split_rows(rows: list[Row], validation_rows: list[Row] | None, fraction: float) -> tuple[list[Row], list[Row]]:
    """Return the training and validation rows. Without `validation_rows`, hold out the same rows as the trainer."""
    return hold_out(rows, fraction) if validation_rows is None else (rows, validation_rows)


@dataclass
class TrialRunner:
    """Trains one trial at a time, saves its adapter if it is the best so far, and records the progress."""

    recipe: Recipe  # as the user gave it
    train_rows: list[Row]
    validation_rows: list[Row] | None
    output_directory: Path
    progress: Progress
    is_resuming: bool
    validate_trainer: Callable[[ReLITTrainer], None]
    best_trainer: ReLITTrainer | None = None

    def run_trial(self, trial: Trial, history: list[TrialResult]) -> TrialResult:
        start_time, args = time.perf_counter(), trial.recipe.create_arguments(self.output_directory)
        try:
            trainer = self._create_trainer(trial)
        except ValueError as error:  # such as a row that exceeds the backbone's window, which the link block accepts
            if not history:
                raise
            print(f"That trial cannot be trained, so the best adapter so far stays. {error}", file=sys.stderr)
            result = TrialResult(trial, {"accuracy": FAILED_ACCURACY}, math.inf, 0.0)
        else:
            self.validate_trainer(trainer)
            if history:  # it may lose, so it must not push; and a checkpoint in the settings is the first trial's
                trainer.args.hub_strategy, trainer.args.resume_from_checkpoint = "end", None
                trainer.rolls_back_regression = trial.stage != Stage.CONTINUATION  # its start is saved already
            self._train_with_recovery(trainer)
            _print_status(trainer, _describe_result(trainer))
            scores = trainer.model.config.evaluation
            result = TrialResult(trial, scores, _get_final_loss(trainer), time.perf_counter() - start_time)
            if get_best_result([*history, result]) is result:
                trainer.save_model()
                self.best_trainer = trainer
            trainer.accelerator.wait_for_everyone()  # the next trial may load this adapter
        self.progress.results.append({name: getattr(result, name) for name in ("scores", "training_loss", "seconds")})
        self.progress.budget, self.progress.trial_start_time = None, time.time()
        self.progress.has_partial_adapter = self.is_resuming = False
        if args.should_save:
            self.progress.save(self.output_directory)
        return result

    def _load_model(self, trial: Trial) -> ReLITForCausalLM:
        recipe = trial.recipe
        if trial.stage == Stage.CONTINUATION:
            model = ReLITForCausalLM.from_pretrained(self.output_directory, dtype=recipe.dtype)
        else:
            model = recipe.create_model()
        return model.to(recipe.create_arguments(self.output_directory).device)

    def _create_trainer(self, trial: Trial) -> ReLITTrainer:
        """Create the trial's trainer, on as many rows as it has time for."""
        recipe, deadline = trial.recipe, time.perf_counter() + trial.seconds
        args, model = recipe.create_arguments(self.output_directory), self._load_model(trial)
        if trial.status_message and args.process_index == 0:
            print(trial.status_message, file=sys.stderr)
        train_rows, validation_rows = split_rows(self.train_rows, self.validation_rows, args.validation_share)
        max_rows = min(len(train_rows), trial.max_rows or len(train_rows))
        if self.progress.budget is None:
            cost = RowCost()
            if trial.seconds < math.inf:
                cost = RowCost(measure_caching_seconds(model, train_rows, bool(args.bf16)))
            if should_time_updates(model, cost.caching * max_rows, trial.seconds):
                cost = replace(cost, update=measure_update_seconds(recipe, model, train_rows, cost.caching))
                del model
                gc.collect()  # free the backbone before it is loaded again
                model = self._load_model(trial)
            if model.config.readout_spec.has_class_head:
                cost = replace(cost, max_caching_fraction=CLASSIFIER_CACHING_FRACTION)
            seconds, is_held_out = max(0.0, deadline - time.perf_counter()), self.validation_rows is None
            self.progress.budget = asdict(allocate_budget(cost, seconds, max_rows, len(validation_rows), is_held_out))
        budget = Budget(**self.progress.budget)
        if budget.train_row_count == len(train_rows) and budget.validation_row_count == len(validation_rows):
            trainer = recipe.create_trainer(self.train_rows, self.validation_rows, self.output_directory, model)
        else:
            trainer = self._create_sampled_trainer(recipe, model, budget, train_rows, validation_rows)
            cause = f" to fit the time limit. {TIME_LIMIT_ADVICE}" if budget.train_row_count < max_rows else "."
            message = f"This run uses {len(trainer.train_dataset.rows):,} of the {len(train_rows):,} training rows"
            if budget.validation_row_count < len(validation_rows):
                message += f" and {len(trainer.eval_dataset.all_rows):,} of the {len(validation_rows):,} held-out rows"
            _print_status(trainer, message + cause)
        trainer.run_record = build_run_record(self.train_rows, self.recipe.settings, model.config)
        if budget.train_row_count < max_rows:
            trainer.run_record["time_limited_rows"] = len(trainer.train_dataset.rows)
        trainer.set_time_limit(deadline - budget.validation_seconds - time.perf_counter())
        return trainer

    def _create_sampled_trainer(
        self, recipe: Recipe, model: ReLITForCausalLM, budget: Budget, train_rows: list[Row], validation_rows: list[Row]
    ) -> ReLITTrainer:
        """All rows decide whether the answers are labels, and the sample covers every label."""
        has_labels = bool(fit_text_format(model, self.train_rows, recipe.training.get("answers", "auto")).labels)
        train_sample = sample_rows(train_rows, budget.train_row_count, has_labels)
        if has_labels and self.validation_rows is None:  # every row of a rare label may have been held out
            train_labels = {label for row in train_sample for label in get_row_labels(row)}
            train_sample += [row for row in validation_rows if not get_row_labels(row) <= train_labels]
            validation_rows = [row for row in validation_rows if get_row_labels(row) <= train_labels]
        validation_sample = sample_rows(validation_rows, budget.validation_row_count, keep_labels=False)
        recipe = recipe.with_training(answers="labels" if has_labels else "text", validation_share=0)
        return recipe.create_trainer(train_sample, validation_sample or None, self.output_directory, model)

    def _train_with_recovery(self, trainer: ReLITTrainer) -> None:
        """Train with periodic checkpoints, from the latest one if the run is resuming."""
        args, progress, checkpoint = trainer.args, self.progress, trainer.args.resume_from_checkpoint
        unfinished_directory = self.output_directory / UNFINISHED_DIRECTORY
        trial_directory = unfinished_directory / f"trial-{len(progress.results) + 1}"
        if self.is_resuming:
            # The recipe's `save_strategy` may have left a newer checkpoint. Those of earlier trials do not count.
            paths = list_checkpoints(trial_directory, self.output_directory)
            paths = [path for path in paths if path.stat().st_mtime >= progress.trial_start_time]
            checkpoint = find_complete_checkpoint(paths, not args.save_only_model) or checkpoint
            if checkpoint:
                _print_status(trainer, f"Resuming from {checkpoint}.")
        elif args.should_save:
            shutil.rmtree(trial_directory if progress.results else unfinished_directory, ignore_errors=True)
        if args.should_save:
            progress.save(self.output_directory)
        trainer.accelerator.wait_for_everyone()
        trainer.enable_recovery_checkpoints(trial_directory)
        try:
            trainer.train(checkpoint)
        except KeyboardInterrupt:
            # A partly trained adapter never replaces a finished one, of this run or an earlier one.
            may_save = progress.has_partial_adapter or not (self.output_directory / CONFIG).exists()
            if may_save and not trainer.model.adapter.is_untrained and args.should_save:
                progress.has_partial_adapter = True
                progress.save(self.output_directory)
                trainer.model.save_pretrained(self.output_directory)
                _print_status(trainer, f"\nSaved the unfinished adapter to {self.output_directory}.")
            _print_status(trainer, "To continue, repeat the command with --resume.")
            raise


def _compute_run_fingerprint(recipe: Recipe, rows: list[Row]) -> str:
    training = {
        name: value for name, value in recipe.training.items() if not REPORTING_ARGUMENT_PATTERN.fullmatch(name)
    }
    settings = json.dumps(asdict(replace(recipe, training=training)), sort_keys=True, default=str)
    return xxhash.xxh3_128_hexdigest(f"{PROGRESS_VERSION}{settings}{hash_rows(rows)}".encode())


def _print_status(trainer: ReLITTrainer, message: str) -> None:
    if trainer.is_world_process_zero():
        print(message, file=sys.stderr)


def _get_final_loss(trainer: ReLITTrainer) -> float:
    losses = [entry["task_loss"] for entry in trainer.state.log_history if "task_loss" in entry]
    return fmean(losses[-5:]) if losses else math.inf


def _describe_result(trainer: ReLITTrainer) -> str:
    scores, state, prefix = trainer.model.config.evaluation, trainer.state, ""
    if trainer.time_limit and trainer.time_limit.reached:
        prefix = f"The time limit left {state.global_step:,} of {state.max_steps:,} updates. {TIME_LIMIT_ADVICE}\n"
    if not scores:
        return f"{prefix}There were no validation rows, so the adapter is unmeasured."
    return (
        f"{prefix}Validation: {scores['accuracy']:.1%} on {scores['examples']:,} rows (the majority answer gives "
        f"{scores['majority']:.1%}), in {scores['mean_steps']:.2f} steps on average."
    )
