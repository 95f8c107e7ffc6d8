"""The preset search of `relit train`: a pure function from the results so far to the next trial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

from ..blocks.links.spec import LINK_TOKENS_PER_BATCH
from ..configuration_relit import ReLITConfig
from ..evaluation.metrics import compute_confidence_interval
from ..options import READY_ADAPTER
from ..rows import Row
from ..training.arguments import AUTO, PRETRAINED_LEARNING_RATE, REPORTING_ARGUMENT_PATTERN, choose_batch_size
from ..training.primer import MAX_ROWS_FOR_PRIMER
from .injection_layers import choose_injection_layers
from .link_layers import choose_link_layers
from .preset_selection import (
    MIN_ROWS_FOR_LINKS,
    REASONS,
    choose_presets,
    has_labels,
    may_suit_links,
    needs_links,
    suits_classifier,
)
from .pretrained_start import Fit, assess_pretrained_adapter
from .recipes import Recipe

# The settings that the user may give without disabling each part of the search.
PRETRAINED_SETTINGS = {"seed", "bf16"}
FULL_SEARCH_SETTINGS = {*PRETRAINED_SETTINGS, "preset", "thinking_steps"}
SHORT_TRIAL_SETTINGS = {*FULL_SEARCH_SETTINGS, "max_steps", "num_train_epochs", "learning_rate"}

TRIAL_UPDATES = 500
MIN_TRIAL_UPDATES = 200  # after fewer, the validation scores are noise
MAX_TRIAL_ROWS = 15_000
MIN_PRETRAINED_ROWS = 5000
CHARACTERS_PER_TOKEN = 4
TRIAL_TIME_FRACTION = 0.15
# The trials of a new link block share this. On a slow machine, one complete trial tells more than three truncated ones.
LINK_TRIALS_TIME_FRACTION = 0.45
INFERENCE_TIME_FRACTION = 0.6  # `general` gets the rest
MIN_TIME_FRACTION = 0.1  # with less of the time limit left, the search ends
SOLVED_ACCURACY, NEARLY_SOLVED_ACCURACY = 0.995, 0.97
SENTENCE_ORDER_MARGIN = 0.03  # sentence_order is slower and overfits more easily
PRETRAINED_MARGIN = 0.05  # a win within sampling error must not end the trials of a new link block
DEDUCTION_MARGIN = 0.1  # `deduction` starts slowly and then catches up
RETRY_PREFIX = "That leaves room to improve, so"


class Stage(IntEnum):
    """The purpose of a trial, in the order in which the search proceeds."""

    LINKS = auto()  # a short run of a new link block
    PRETRAINED = auto()  # a short run from the pretrained adapter
    RESEED = auto()  # a new link block with another seed
    SENTENCE_ORDER = auto()
    COMPARISON = auto()  # the best preset without links, to compare with the above
    CONTINUATION = auto()  # a longer run from the weights of the best trial
    WITHOUT_LINKS = auto()  # a full run of `deduction` or `inference`, which alternatives may follow
    FINAL = auto()  # nothing follows


@dataclass(frozen=True)
class Trial:
    """One training run."""

    stage: Stage
    base_recipe: Recipe
    seconds: float
    status_message: str = ""
    max_steps: int | None = None  # overrides the length in `base_recipe`
    max_rows: int | None = None  # the size of a random sample to train on
    margin: float = 0.0  # the gain in validation accuracy that it needs to become the best trial

    @property
    def recipe(self) -> Recipe:
        return self.base_recipe.with_training(max_steps=self.max_steps) if self.max_steps else self.base_recipe


@dataclass(frozen=True)
class TrialResult:
    trial: Trial
    scores: dict[str, float] | None  # None without validation rows
    training_loss: float
    seconds: float

    @property
    def accuracy(self) -> float:
        return self.scores["accuracy"] if self.scores else 1.0

    @property
    def failure(self) -> str | None:
        """Why another initialization may do better, or None."""
        if not self.scores or is_good_enough(self.scores):
            return None
        if self.training_loss < self.scores["loss"] / 5:
            return "overfitted"
        lower_bound = compute_confidence_interval(self.accuracy, int(self.scores["examples"]))[0]
        return "stayed at chance" if lower_bound <= self.scores["majority"] + 0.02 else None


History = Sequence[TrialResult]


def is_good_enough(scores: Mapping[str, float] | None) -> bool:
    """Whether the accuracy is at least 90%, with at most a fifth of the majority baseline's errors."""
    return not scores or scores["accuracy"] >= max(0.9, 1 - (1 - scores["majority"]) / 5)


def get_best_result(history: History, last_stage: Stage = Stage.FINAL) -> TrialResult:
    """Return the last result, up to `last_stage`, that beat the best before it by its trial's margin."""
    best, *candidates = (result for result in history if result.trial.stage <= last_stage)
    for result in candidates:
        if not result.scores or result.accuracy > best.accuracy + result.trial.margin:
            best = result
    return best


class PresetSearch:
    """The search policy for one recipe and data set. It has no mutable state, so a resumed run can replay it."""

    def __init__(
        self, recipe: Recipe, rows: Sequence[Row], seconds: float, validation_rows: Sequence[Row] = ()
    ) -> None:
        self.recipe, self.rows, self.seconds = recipe, rows, seconds
        user_settings = {
            name for name in (*recipe.model, *recipe.training) if not REPORTING_ARGUMENT_PATTERN.fullmatch(name)
        }
        if isinstance(recipe.training.get("resume_from_checkpoint"), str):  # a checkpoint belongs to one run
            user_settings.add("resume_from_checkpoint")
        preset, answers = recipe.model.get("preset"), recipe.training.get("answers", "auto")
        self.is_disabled = bool(recipe.start_from) or preset not in (None, "links")
        if self.is_disabled:
            return
        self.is_full_search = user_settings <= FULL_SEARCH_SETTINGS
        is_very_short = 0 < recipe.training.get("max_steps", 0) < MIN_TRIAL_UPDATES
        self.allows_short_trials = user_settings <= SHORT_TRIAL_SETTINGS and not is_very_short
        self.has_labels = has_labels(rows, answers)
        self.preset, *self.fallback_presets = choose_presets(rows, recipe.model, answers)
        self.needs_links = preset == "links" or needs_links(rows, recipe.model, recipe.training)
        self.may_suit_links = (
            may_suit_links(rows, answers) and _estimate_link_updates(recipe, rows) >= MIN_TRIAL_UPDATES
        )
        selects_layers = preset is None and self.is_full_search and self.may_suit_links
        self.link_settings = choose_link_layers(recipe, rows, validation_rows) if selects_layers else {}
        self.suits_classifier = not self.needs_links and suits_classifier(rows, recipe.model, answers)
        allows_pretrained = not (self.needs_links or self.suits_classifier) and user_settings <= PRETRAINED_SETTINGS
        self.pretrained_fit = assess_pretrained_adapter(recipe, rows) if allows_pretrained else Fit.NONE

    def select_next_trial(self, history: History) -> Trial | None:
        """Return the trial that follows the results in `history`, or None if the search is complete."""
        if not history:
            return self._select_first_trial()
        if history[-1].trial.stage == Stage.FINAL:
            return None
        if history[0].trial.stage == Stage.WITHOUT_LINKS:
            return self._select_without_links(history)
        best_start = get_best_result(history, Stage.SENTENCE_ORDER).trial
        if Stage.PRETRAINED in (history[0].trial.stage, best_start.stage):
            return self._select_after_pretrained(history)
        if trial := self._select_link_variant(history) or self._select_comparison(history):
            return trial
        if not self._have_links_won(history):
            has_had_full_run = history[-1].trial.stage == Stage.COMPARISON and history[-1].trial.max_steps is None
            return self._select_fallback(history) if has_had_full_run else self._select_without_links(history)
        if self.is_full_search:
            return self._select_continuation(history)
        return self._select_final_run(history, best_start.base_recipe)

    def _select_first_trial(self) -> Trial | None:
        if self.is_disabled:
            return Trial(Stage.FINAL, self._add_injection_layers(self.recipe), self.seconds)
        if self.suits_classifier:
            message = "Training a classifier, as each row is one text with a label. --preset chooses another adapter."
            recipe = self.recipe.with_model(preset="general", readout="classification")
            return Trial(Stage.FINAL, recipe, self.seconds, message)
        if self.pretrained_fit == Fit.HELPS:
            message = "Starting from the pretrained adapter, as it answers some of these rows. --preset starts anew."
            return self._create_pretrained_trial(message)
        links_recipe = self._create_recipe("links")
        if self.needs_links and not self.is_full_search:
            message = "" if "preset" in self.recipe.model else _describe_preset("links")
            return Trial(Stage.FINAL, links_recipe, self.seconds, message)
        if self.needs_links or (self.allows_short_trials and self.may_suit_links):
            return self._create_link_trial(Stage.LINKS, links_recipe, _describe_preset("links", "Trying"), [])
        return self._select_without_links([])

    def _select_link_variant(self, history: History) -> Trial | None:
        """Select the next short run of the link block, while none is good enough."""
        stage, best = history[-1].trial.stage, get_best_result(history)
        if not best.scores or is_good_enough(best.scores):
            return None
        if stage < Stage.PRETRAINED and self.pretrained_fit == Fit.READS:
            message = f"{RETRY_PREFIX} the pretrained adapter is tried as a start."
            return self._create_pretrained_trial(message, PRETRAINED_MARGIN)
        remaining_seconds, trial_seconds = self._get_link_trial_seconds(history), history[0].seconds
        if stage < Stage.RESEED and best.failure and remaining_seconds >= 2 * trial_seconds:
            recipe = self._create_recipe("links", seed=self.recipe.training.get("seed", 42) + 1000)
            message = f"That run {best.failure}, so it restarts with another seed."
            return self._create_link_trial(Stage.RESEED, recipe, message, history)
        if stage < Stage.SENTENCE_ORDER and remaining_seconds >= trial_seconds:
            margin = max(SENTENCE_ORDER_MARGIN, best.scores["examples"] ** -0.5)  # twice the sampling error
            recipe = best.trial.base_recipe.with_model(sentence_order=True)
            message = f"{RETRY_PREFIX} the order of the sentences is tried too."
            return replace(self._create_link_trial(Stage.SENTENCE_ORDER, recipe, message, history), margin=margin)
        return None

    def _select_comparison(self, history: History) -> Trial | None:
        """Select a run of the best preset without links, if the link trials are inconclusive."""
        best = get_best_result(history)
        if history[-1].trial.stage >= Stage.COMPARISON or self.needs_links or is_good_enough(best.scores):
            return None
        recipe, message = self._create_recipe(self.preset), _describe_alternative(self.preset)
        if self.preset == "deduction":
            if best.failure or best.trial.recipe.model.get("sentence_order"):  # `deduction` cannot see the order
                return None
        elif not self._has_time(history):
            return None
        elif recipe.training.get("max_steps", 0) <= TRIAL_UPDATES:  # a short trial could cost more than the full run
            seconds = self._get_remaining_seconds(history) * (1 if best.failure else 0.5)
            return Trial(Stage.COMPARISON, recipe, seconds, message)
        return self._create_short_trial(Stage.COMPARISON, recipe, message)

    def _have_links_won(self, history: History) -> bool:
        best_links = get_best_result(history, Stage.SENTENCE_ORDER)
        comparisons = [result for result in history if result.trial.stage == Stage.COMPARISON]
        if self.preset != "deduction":
            return get_best_result(history, Stage.COMPARISON) is best_links
        if comparisons:
            return best_links.accuracy > comparisons[0].accuracy + DEDUCTION_MARGIN
        return self.needs_links or not best_links.failure

    def _select_after_pretrained(self, history: History) -> Trial | None:
        """Continue the best trial. If errors remain, a new adapter gets the remaining time."""
        best = get_best_result(history)
        if len(history) == 1 and best.failure and self.may_suit_links:
            message = f"{RETRY_PREFIX} a new link block is tried too."
            return self._create_link_trial(Stage.LINKS, self._create_recipe("links"), message, history)
        if trial := self._select_continuation(history):
            return trial
        if best.accuracy < NEARLY_SOLVED_ACCURACY and self._has_time(history) and len(self.rows) >= MIN_ROWS_FOR_LINKS:
            seconds = self._get_remaining_seconds(history)
            return Trial(Stage.FINAL, self._create_recipe(self.preset), seconds, _describe_alternative(self.preset))
        return None

    def _select_continuation(self, history: History) -> Trial | None:
        """Select a longer run from the best weights, unless the last one removed under a tenth of the errors."""
        best, previous_trial = get_best_result(history), get_best_result(history, Stage.SENTENCE_ORDER).trial
        if best.accuracy >= SOLVED_ACCURACY or not self._has_time(history):
            return None
        if history[-1].trial.stage == Stage.CONTINUATION:
            if 1 - best.accuracy >= 0.9 * (1 - get_best_result(history[:-1]).accuracy):
                return None
            previous_trial = history[-1].trial
        growth_factor = 2 if is_good_enough(best.scores) or best.failure else 8
        max_steps = previous_trial.recipe.training["max_steps"] * growth_factor
        recipe = previous_trial.base_recipe.with_training(data_seed=len(history))
        seconds, message = self._get_remaining_seconds(history), f"{RETRY_PREFIX} the preset links trains on."
        return Trial(Stage.CONTINUATION, recipe, seconds, message, max_steps, self._get_max_rows(recipe, max_steps))

    def _select_without_links(self, history: History) -> Trial | None:
        if self.preset == "inference" and self.allows_short_trials and not history:
            seconds = INFERENCE_TIME_FRACTION * self.seconds
            return Trial(Stage.WITHOUT_LINKS, self._create_recipe("inference"), seconds, _describe_preset("inference"))
        if history and self.preset == "inference" and history[-1].trial.stage == Stage.WITHOUT_LINKS:
            return self._select_fallback(history)
        if not self.is_full_search or self.preset != "deduction":
            return self._select_final_run(history, self._create_recipe(self.preset))
        primer_recipe = self._create_recipe("deduction", primer_contexts=AUTO)
        candidates = [(primer_recipe, _describe_preset("deduction"))]
        # Only validation shows whether the answers depend on the meaning of the swapped words.
        if len(self.rows) <= MAX_ROWS_FOR_PRIMER:
            candidates += [(primer_recipe.with_training(swap_words=True), f"{RETRY_PREFIX} words are swapped too.")]
        candidates += [(self._create_recipe(preset), _describe_alternative(preset)) for preset in self.fallback_presets]
        index = sum(result.trial.stage == Stage.WITHOUT_LINKS for result in history)
        is_solved = history and is_good_enough(get_best_result(history).scores)
        if index == len(candidates) or is_solved or not self._has_time(history):
            return None
        recipe, message = candidates[index]
        return Trial(Stage.WITHOUT_LINKS, recipe, self._get_remaining_seconds(history), message)

    def _select_fallback(self, history: History) -> Trial | None:
        """After a full run of the best preset without links, select the next one if errors and time remain."""
        if not self.fallback_presets or is_good_enough(get_best_result(history).scores) or not self._has_time(history):
            return None
        preset, seconds = self.fallback_presets[0], self._get_remaining_seconds(history)
        return Trial(Stage.FINAL, self._create_recipe(preset), seconds, _describe_alternative(preset))

    def _select_final_run(self, history: History, recipe: Recipe) -> Trial | None:
        """Select a full run of `recipe`. Without a time limit, it replaces the short trials whatever its score."""
        if not self._has_time(history):
            return None
        message = _describe_preset(recipe.model["preset"])
        margin = -math.inf if self.seconds == math.inf else 0.0
        return Trial(Stage.FINAL, recipe, self._get_remaining_seconds(history), message, margin=margin)

    def _create_short_trial(self, stage: Stage, recipe: Recipe, message: str, margin: float = 0.0) -> Trial:
        max_steps = min(TRIAL_UPDATES, max(0, recipe.training.get("max_steps", 0)) or TRIAL_UPDATES)
        max_rows = self._get_max_rows(recipe, max_steps) or MAX_TRIAL_ROWS
        return Trial(stage, recipe, TRIAL_TIME_FRACTION * self.seconds, message, max_steps, max_rows, margin)

    def _create_link_trial(self, stage: Stage, recipe: Recipe, message: str, history: History) -> Trial:
        if stage == Stage.LINKS and self.link_settings:
            message += "\nThe sentences are long and varied, so the block reads a deeper layer beside the embeddings."
        return replace(self._create_short_trial(stage, recipe, message), seconds=self._get_link_trial_seconds(history))

    def _get_link_trial_seconds(self, history: History) -> float:
        """The time that remains for short trials of a new link block."""
        elapsed_seconds = sum(result.seconds for result in history if result.trial.stage != Stage.PRETRAINED)
        return LINK_TRIALS_TIME_FRACTION * self.seconds - elapsed_seconds

    def _create_pretrained_trial(self, message: str, margin: float = 0.0) -> Trial:
        recipe = replace(self.recipe, start_from=READY_ADAPTER).with_training(
            learning_rate=PRETRAINED_LEARNING_RATE, max_steps=max(20, len(self.rows) // 8)
        )
        return self._create_short_trial(Stage.PRETRAINED, recipe, message, margin)

    def _create_recipe(self, preset: str, **training: Any) -> Recipe:
        recipe = self.recipe.with_model(preset=preset).with_training(**training)
        if preset != "links":
            return self._add_injection_layers(recipe)
        if not self.has_labels:  # an answer may have to copy a name that training never saw
            recipe = recipe.with_model(pointer=recipe.model.get("pointer", True))
        return recipe.with_model(**self.link_settings)

    def _add_injection_layers(self, recipe: Recipe) -> Recipe:
        if recipe.start_from or recipe.model["preset"] != "general" or "injection_layers" in recipe.model:
            return recipe
        if not ReLITConfig(**recipe.model).injection_layers:  # another setting has selected a head readout
            return recipe
        return recipe.with_model(injection_layers=choose_injection_layers(self.rows, self.seconds < math.inf))

    def _get_max_rows(self, recipe: Recipe, max_steps: int) -> int | None:
        """For the pretrained adapter, which tokenizes slowly: the number of rows that `max_steps` updates can use."""
        if not recipe.start_from:
            return None
        token_count = sum(len(row.context) + len(row.question) for row in self.rows) / CHARACTERS_PER_TOKEN
        return max(MIN_PRETRAINED_ROWS, round(len(self.rows) * max_steps * LINK_TOKENS_PER_BATCH / token_count))

    def _get_remaining_seconds(self, history: History) -> float:
        return self.seconds - sum(result.seconds for result in history)

    def _has_time(self, history: History) -> bool:
        return self._get_remaining_seconds(history) >= MIN_TIME_FRACTION * self.seconds


def _estimate_link_updates(recipe: Recipe, rows: Sequence[Row]) -> float:
    """The link block's update count under `max_steps` or `num_train_epochs`; infinite if neither is set."""
    if (max_steps := recipe.training.get("max_steps", AUTO)) > 0:
        return max_steps
    if (epoch_count := recipe.training.get("num_train_epochs", AUTO)) == AUTO:
        return math.inf
    lengths = [1 + len(row.context + row.question) // CHARACTERS_PER_TOKEN for row in rows]
    return epoch_count * math.ceil(len(rows) / choose_batch_size(ReLITConfig("links"), lengths, len(rows)))


def _describe_preset(preset: str, verb: str = "Training") -> str:
    return f"{verb} the preset {preset}, as {REASONS[preset]}. --preset chooses one yourself."


def _describe_alternative(preset: str) -> str:
    return f"{RETRY_PREFIX} the preset {preset} is tried too."
