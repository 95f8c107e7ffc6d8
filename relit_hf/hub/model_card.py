"""The model card. User input is escaped: metadata by the YAML serializer, and the rest by the template."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, StrictUndefined, Template

from ..options import validate_names
from .saved_adapter import ADAPTER_PREFIX, TASKS, SavedAdapter

# The text from START_MARKER to END_MARKER is regenerated. The text around it is the user's.
START_MARKER = "<!-- Written by relit-hf. Remove this line to keep your changes when the adapter is saved again. -->"
END_MARKER = "Measure it on your own data before relying on it.\n"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
# The arguments of `Trainer.create_model_card`.
CARD_FIELDS = (
    "language",
    "license",
    "tags",
    "model_name",
    "finetuned_from",
    "tasks",
    "dataset_tags",
    "dataset",
    "dataset_args",
)
METADATA_KEYS = {
    "language": "language",
    "license": "license",
    "dataset_tags": "datasets",
    "finetuned_from": "base_model",
}
NON_PARAMETER_KEYS = tuple(ADAPTER_PREFIX + name for name in ("mean", "scale", "_extra_state"))


class SplitScores(NamedTuple):
    """The scores on one split of a data set."""

    dataset_name: str
    dataset_type: str  # its id on the Hub
    split: str
    scores: Mapping[str, float]


def build_model_card(
    saved: SavedAdapter,
    repo_id: str | None = None,
    fields: Mapping[str, Any] | None = None,
    existing: str = "",
    tests: Mapping[str, Mapping[str, float]] | None = None,
) -> str | None:
    """Return the `existing` card with its generated section updated, or None if it must not change.

    `fields` are any of `CARD_FIELDS`, and `tests` maps the names of data sets to scores on their test splits.
    """
    validate_names(fields or {}, CARD_FIELDS, "model card field")
    fields = {name: value for name, value in (fields or {}).items() if value is not None}
    front_matter = FRONT_MATTER.match(existing)
    body = existing[front_matter.end() :] if front_matter else existing
    try:
        metadata = dict(yaml.safe_load(front_matter[1]) or {}) if front_matter else {}
    except (yaml.YAMLError, TypeError, ValueError):
        return None
    prefix, start_marker, remainder = body.partition(START_MARKER)
    _, end_marker, suffix = remainder.partition(END_MARKER)
    if not body.strip() or (start_marker and end_marker):
        results = [SplitScores(name, name, "test", scores) for name, scores in (tests or {}).items()]
        if "accuracy" in (evaluation := saved.config.evaluation or {}):
            dataset_name = _get_first_value(fields, "dataset", _get_first_value(fields, "dataset_tags", "custom"))
            dataset_type = _get_first_value(fields, "dataset_tags", "custom")
            results.append(SplitScores(dataset_name, dataset_type, "validation", evaluation))
        metadata = _merge_metadata(metadata, saved, repo_id, fields, results)
        body = prefix.lstrip() + _render_template(saved, repo_id, results) + suffix
    elif not fields:
        return None
    metadata |= {key: fields[name] for name, key in METADATA_KEYS.items() if name in fields}
    metadata["tags"] = list(dict.fromkeys([*_to_list(metadata.get("tags")), *_to_list(fields.get("tags"))]))
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{body}"


def _merge_metadata(
    existing: dict[str, Any],
    saved: SavedAdapter,
    repo_id: str | None,
    fields: Mapping[str, Any],
    results: list[SplitScores],
) -> dict[str, Any]:
    pipeline_tag = TASKS[saved.architecture].pipeline_tag
    eval_results = [
        EvalResult(
            task_type=_get_first_value(fields, "tasks", pipeline_tag),
            dataset_type=result.dataset_type,
            dataset_name=result.dataset_name,
            metric_type=metric,
            metric_value=round(result.scores[metric], 4),
            dataset_split=result.split,
            dataset_args=_get_first_value(fields, "dataset_args", None),
        )
        for result in results
        for metric in ("accuracy", "loss")
        if metric in result.scores
    ]
    generated = ModelCardData(
        library_name="transformers",
        pipeline_tag=pipeline_tag,
        base_model=saved.config.backbone_name,
        base_model_relation="adapter" if saved.config.backbone_name else None,
        tags=[*_to_list(existing.get("tags")), "relit", *saved.tags],
        model_name=fields.get("model_name", (repo_id or "relit-adapter").split("/")[-1]) if eval_results else None,
        eval_results=eval_results or None,
    ).to_dict()
    # The existing validation scores belong to the previous weights. The results that the user added are preserved.
    model_index = [
        {**entry, "results": user_results}
        for entry in _to_list(existing.pop("model-index", None))
        if (user_results := [result for result in entry.get("results", []) if not _is_validation_result(result)])
    ]
    if model_index:
        model_index[0]["results"] += [
            result for entry in generated.get("model-index", []) for result in entry["results"]
        ]
        generated["model-index"] = model_index
    return existing | generated


def _is_validation_result(result: Mapping[str, Any]) -> bool:
    return result.get("dataset", {}).get("split") == "validation"


@cache
def _compile_template() -> Template:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["text"] = _escape_markdown
    return environment.from_string(files(__package__).joinpath("model_card.md.jinja").read_text(encoding="utf-8"))


def _render_template(saved: SavedAdapter, repo_id: str | None, results: list[SplitScores]) -> str:
    parameter_count = sum(
        tensor.numel()
        for name, tensor in saved.weights.items()
        if name.startswith(ADAPTER_PREFIX) and name not in NON_PARAMETER_KEYS
    )
    return _compile_template().render(
        start_marker=START_MARKER,
        end_marker=END_MARKER,
        config=saved.config,
        pipeline_tag=TASKS[saved.architecture].pipeline_tag,
        results=results,
        parameter_count=parameter_count,
        repo_id=repo_id,
    )


def _escape_markdown(value: object) -> str:
    """Write punctuation as character references, which have no syntactic meaning in Markdown or HTML."""
    single_line = str(value).replace("\n", "\\n")
    return re.sub(r"[^\w ,.?/-]|_", lambda match: f"&#{ord(match[0])};", single_line)


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _get_first_value(fields: Mapping[str, Any], name: str, default: Any) -> Any:
    return next(iter(_to_list(fields.get(name))), default)
