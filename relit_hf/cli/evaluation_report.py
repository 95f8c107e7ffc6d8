"""The text output of `relit eval`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

MAX_LISTED_CHANGES = 10
MAX_LISTED_CONFUSIONS = 10


def format_report(report: dict[str, Any], group_column: str | None = None) -> list[str]:
    groups = {f"{group_column} {name}": summary for name, summary in report.get("by", {}).items()}
    lines = _format_summaries({"all": report, **groups}) + _format_metrics(report)
    if "labels" in report:
        lines += ["", *_format_labels(report), *_format_confusions(report["confusion"])]
    if accuracy_by_steps := report["accuracy_by_steps"]:
        lines += ["", "steps  accuracy"]
        lines += [
            f"{steps:>5}  {accuracy:8.1%}"
            for steps, accuracy in accuracy_by_steps.items()
            if steps <= 16 or steps.bit_count() == 1 or steps == len(accuracy_by_steps)
        ]
    if row_count := report["unfinished"]:
        lines += ["", f"{row_count:,} answers reached the maximum length before their end token."]
    if row_count := report["unsettled"]:
        lines += ["", f"{row_count:,} rows did not converge within the maximum number of thinking steps."]
    if row_count := report["answers_outside_labels"]:
        lines += [
            "",
            f"{row_count:,} rows have an answer that is none of the adapter's labels, and count as wrong. "
            "--label-map ANSWER=LABEL renames an answer.",
        ]
    return lines


def format_comparison(report: dict[str, Any]) -> list[str]:
    verdict = "more than chance" if report["significant"] else "within chance"
    lines = [
        *_format_summaries({"first": report["first"], "second": report["second"]}),
        *_format_metrics(report["first"], prefix="first, "),
        *_format_metrics(report["second"], prefix="second, "),
        "",
        f"The second puts {report['fixed']:,} rows right and {report['broken']:,} wrong. That is {verdict} "
        f"(McNemar's test, p = {report['p_value']:.2g}).",
    ]
    lines += [
        f"row {row['row']}: {row['first']} -> {row['second']}, expected {row['answer']}: {row['question'][:80]}"
        for row in report["changed"][:MAX_LISTED_CHANGES]
    ]
    if (unlisted_count := len(report["changed"]) - MAX_LISTED_CHANGES) > 0:
        lines.append(f"{unlisted_count:,} more rows changed. --errors FILE writes them all.")
    return lines


def _format_table(table_rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the first column to the left and the others to the right. No cell is truncated."""
    widths = [max(map(len, column)) for column in zip(*table_rows, strict=True)]
    return [
        "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]).rstrip() for cells in table_rows
    ]


def _format_summaries(summaries: Mapping[str, dict[str, Any]]) -> list[str]:
    is_free_text = any("token_f1" in summary for summary in summaries.values())
    header = ["", "rows", "exact match" if is_free_text else "accuracy", "95% interval", "majority", "steps"]
    table_rows = [[*header, "token F1" if is_free_text else ""]]
    for name, summary in summaries.items():
        table_rows.append(
            [
                name,
                f"{summary['examples']:,}",
                f"{summary['accuracy']:.1%}",
                "{:.1%} to {:.1%}".format(*summary["interval"]),
                f"{summary['majority']:.1%}",
                f"{summary['mean_steps']:.2f}",
                f"{summary['token_f1']:.1%}" if "token_f1" in summary else "",
            ]
        )
    return _format_table(table_rows)


def _format_metrics(report: dict[str, Any], prefix: str = "") -> list[str]:
    """List each metric's scalar results. Others, such as per-row scores, are left to `--json`."""
    lines = []
    for name, result in report.get("metrics", {}).items():
        scores = result if isinstance(result, Mapping) else {"score": result}  # `wer` and `cer` return one number
        scalars = [f"{key} {value:.4f}" for key, value in scores.items() if isinstance(value, Real)]
        lines.append(f"{prefix}{name}: {', '.join(scalars) or 'no scalar result, see --json'}")
    return ["", *lines] if lines else []


def _format_labels(report: dict[str, Any]) -> list[str]:
    table_rows = [
        [label, f"{scores['examples']:,}", *(f"{scores[name]:.1%}" for name in ("precision", "recall", "f1"))]
        for label, scores in report["labels"].items()
    ]
    return [
        *_format_table([["label", "rows", "precision", "recall", "F1"], *table_rows]),
        f"Macro F1 {report['macro_f1']:.1%}, calibration error {report['calibration_error']:.1%}",
    ]


def _format_confusions(confusion_matrix: dict[str, dict[str, int]]) -> list[str]:
    error_counts = Counter(
        {
            (expected, predicted): count
            for expected, counts in confusion_matrix.items()
            for predicted, count in counts.items()
            if count and predicted != expected
        }
    )
    lines = [
        f"{count:>7,}  {expected} -> {predicted}"
        for (expected, predicted), count in error_counts.most_common(MAX_LISTED_CONFUSIONS)
    ]
    return ["", "Most frequent confusions (rows, expected -> predicted):", *lines] if lines else []
