"""The runs behind docs/results.md: each task's recipe, its baselines, and its ablations."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from relit_hf import ReLITConfig, evaluate_model
from relit_hf.autotrain.baselines import Baselines, Scores, describe_training
from relit_hf.autotrain.recipes import Recipe, read_settings
from relit_hf.autotrain.run import run_recipe
from relit_hf.hub.model_card import build_model_card
from relit_hf.reading import read_splits
from relit_hf.rows import hold_out, to_rows
from relit_hf.training.arguments import AUTO

REPOSITORY_ROOT = Path(__file__).parent.parent
RECIPE_DIRECTORY = REPOSITORY_ROOT / "examples" / "recipes"
TASKS = (
    *("proofwriter", "proofwriter_5000", "ruletaker", "ruletaker_5000", "proofwriter_list", "proofwriter_d5"),
    *("stepgame", "clutrr", "babi"),
    *("taxinli", "taxinli_2000", "help", "nan_nli", "gsm8k"),
)
LOSS_TASKS = ("gsm8k",)  # scored by loss, since no method reproduces a worked answer exactly
FOLD_COUNT = 5
# The preset whose prompt the baselines get. With one question for each context, a long prompt costs little.
BASELINE_OVERRIDES = {"proofwriter_d5": {"preset": "inference"}, "gsm8k": {"preset": "general"}}
WITH_PRIMER = "recipe with a primer"
WITHOUT_PRIMER = "recipe without its primer"


@dataclass
class Task:
    """The recipe `name` and its data set, whose name is `name` without a trailing row count."""

    name: str
    data_root: Path = Path()
    seed: int = 0
    card_directory: Path | None = None
    max_minutes: float | None = None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_settings(RECIPE_DIRECTORY / f"{self.name}.yaml")

    @property
    def dataset_name(self) -> str:
        return re.sub(r"_\d+$", "", self.name)

    @cached_property
    def baselines(self) -> Baselines:
        splits = read_splits(str(self.data_root / self.dataset_name))
        group_column = next((name for name in ("depth", "task") if name in splits["test"].column_names), None)
        validation_rows = to_rows(splits["validation"]) if "validation" in splits else None
        train_rows, test_rows = to_rows(splits["train"]), to_rows(splits["test"], group_by=group_column)
        return Baselines(self._build_recipe(self.settings), train_rows, validation_rows, test_rows, self.max_minutes)

    def get_methods(self) -> dict[str, Callable[[], Scores | None]]:
        methods = {"recipe": self.score_recipe, "no flags": self.score_defaults}
        methods |= {name: partial(self.score_baseline, name) for name in Baselines.NAMES}
        if self.name == "proofwriter":
            variants: dict[str, dict[str, Any]] = {
                "one step": {"thinking_steps": 1},
                "unshared stack": {"thinking_steps": 1, "layers": ReLITConfig("deduction").thinking_steps},
                "GPT-2": {"backbone": "openai-community/gpt2"},
                "SmolLM2-360M": {"backbone": "HuggingFaceTB/SmolLM2-360M"},
            }
            for name, overrides in variants.items():
                methods[f"`deduction`, {name}"] = partial(self.score_defaults, preset="deduction", **overrides)
        if self.name in ("proofwriter_5000", "ruletaker_5000", "proofwriter_d5"):
            name, primer_contexts = (WITHOUT_PRIMER, 0) if "primer_contexts" in self.settings else (WITH_PRIMER, AUTO)
            methods[name] = partial(self.score_variant, primer_contexts=primer_contexts)
        if self.name == "nan_nli":
            methods["cross-validated"] = self.score_cross_validation
        return methods

    def get_method_settings(self, method: str) -> dict[str, object]:
        """Return the part of the recipe that the result of `method` depends on."""
        if method in ("recipe", "one step", WITH_PRIMER, WITHOUT_PRIMER, "cross-validated"):
            return self.settings
        settings = self.settings | BASELINE_OVERRIDES.get(self.name, {})
        baseline_keys = ("max_rows", "preset", "prompt_template", "answer_cue", "validation_share")
        keys = baseline_keys if method in Baselines.NAMES else ("max_rows",)
        return {key: settings[key] for key in keys if key in settings}

    def _build_recipe(self, settings: dict[str, Any]) -> Recipe:
        return Recipe.from_settings({**settings, "seed": self.seed, "disable_tqdm": True})

    def score_baseline(self, name: str) -> Scores | None:
        overrides = {} if name == "one step" else BASELINE_OVERRIDES.get(self.name, {})
        return replace(self.baselines, recipe=self._build_recipe(self.settings | overrides)).score_by_name(name)

    def score_recipe(self) -> Scores:
        baselines = self.baselines
        with tempfile.TemporaryDirectory() as output_directory:
            trainer = baselines.recipe.create_trainer(baselines.train, baselines.validation, Path(output_directory))
            scores = baselines.train_and_describe(trainer)
        model = trainer.model
        if self.name in LOSS_TASKS:
            scores |= baselines.score_model(model)
        else:  # the report of `relit eval`, from generated answers
            scores |= evaluate_model(model, baselines.test, by="depth" if baselines.test[0].group else None)
        if self.card_directory is not None:
            self.card_directory.mkdir(exist_ok=True)
            test_scores = {self.dataset_name: {**scores, "majority": baselines.score_majority_answer()["accuracy"]}}
            card = build_model_card(model.build_saved_adapter(), tests=test_scores)
            (self.card_directory / f"{self.name}.md").write_text(card, encoding="utf-8")
        return scores

    def score_defaults(self, **overrides: object) -> Scores:
        """Score `relit train` without the recipe, apart from its `max_rows`."""
        recipe = self._build_recipe({"max_rows": self.settings.get("max_rows"), **overrides})
        with tempfile.TemporaryDirectory() as output_directory:
            _, trainer = run_recipe(recipe, self.baselines.train, self.baselines.validation, Path(output_directory))
        scores = self.baselines.score_model(trainer.model)
        return {**scores, **describe_training(trainer), "preset": trainer.model.config.preset}

    def score_variant(self, **overrides: object) -> Scores:
        return self.baselines.score_recipe(self._build_recipe(self.settings | overrides))

    def score_cross_validation(self) -> Scores:
        """Cross-validate over the train and test splits together. Rows that share a sentence are in one fold."""
        rows = remaining_rows = [*self.baselines.train, *self.baselines.test]
        folds = []
        for remaining_fold_count in range(FOLD_COUNT, 1, -1):
            remaining_rows, fold = hold_out(remaining_rows, 1 / remaining_fold_count)
            folds.append(fold)
        folds.append(remaining_rows)
        accuracies = []
        for test_fold in folds:
            train_rows = [row for fold in folds if fold is not test_fold for row in fold]
            fold_baselines = replace(self.baselines, train=train_rows, test=test_fold)
            accuracies.append(fold_baselines.score_recipe(self.baselines.recipe)["accuracy"])
        return {
            "accuracy": fmean(accuracies, weights=[len(fold) for fold in folds]),
            "majority": replace(self.baselines, test=rows).score_majority_answer()["accuracy"],
            "examples": len(rows),
        }
