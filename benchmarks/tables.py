"""Markdown tables, and those of docs/results.md from the records of `benchmarks.evidence`."""

from collections import defaultdict
from statistics import fmean, stdev

from .experiments import LOSS_TASKS, TASKS
from .records import Record

METHOD_COLUMNS = (
    *("majority answer", "question alone", "backbone prompted", "linear probe", "one step", "paper preset", "LoRA"),
    *("no flags", "recipe"),
)


def table(header: list[str], rows: list[list[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_score(runs: list[Record]) -> str:
    """Format the mean score of `runs`, with the standard deviation if there are several. Empty if they have none.

    § marks a run with a primer. ‡ marks a loss over a restricted vocabulary, which is lower than the full one.
    """
    metric, scale, digits = ("loss", 1, 3) if runs[0]["task"] in LOSS_TASKS else ("accuracy", 100, 1)
    values = [scale * run["scores"][metric] for run in runs if metric in (run["scores"] or {})]
    if not values:
        return ""
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    marks = "§" if any(run["scores"].get("primer") for run in runs) else ""
    marks += "‡" if metric == "loss" and runs[0]["scores"].get("fewer_tokens") else ""
    return f"{fmean(values):.{digits}f}{deviation}{marks}"


def format_result_tables(records: list[Record]) -> str:
    """Runs that reached a time limit are omitted, since they understate their method."""
    runs_by_job: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: (TASKS.index(record["task"]), record["method"], record["seed"])):
        if not (record["scores"] or {}).get("capped"):
            runs_by_job[record["task"], record["method"]].append(record)
    ablation_rows = [
        [task, method, format_score(runs), len(runs)]
        for (task, method), runs in runs_by_job.items()
        if method not in METHOD_COLUMNS
    ]
    cost_rows = [
        [task, len(runs), f"{runs[0]['scores']['updates']:,}", f"{runs[0]['seconds']:,}", runs[0]["device"]]
        for (task, method), runs in runs_by_job.items()
        if method == "recipe"
    ]
    tables = [
        *_format_score_tables(runs_by_job),
        table(["Task", "Variant", "Test", "Seeds"], ablation_rows),
        table(["Recipe", "Seeds", "Updates", "Seconds", "Device"], cost_rows),
    ]
    if proofwriter_runs := runs_by_job.get(("proofwriter", "recipe")):
        tables += _format_halting_tables(proofwriter_runs[0]["scores"])
    return "\n\n".join(tables)


def _format_score_tables(runs_by_job: dict[tuple[str, str], list[Record]]) -> list[str]:
    """One table for the tasks that have a score for every method, and one that lists the scores of the others."""
    complete_rows, partial_rows = [], []
    for task in TASKS:
        scores = {
            method: score
            for method in METHOD_COLUMNS
            if (runs := runs_by_job.get((task, method))) and (score := format_score(runs))
        }
        if len(scores) == len(METHOD_COLUMNS):
            complete_rows.append([task, *scores.values()])
        elif scores:
            recipe_score = scores.pop("recipe", "")
            partial_rows.append([task, recipe_score, ", ".join(map(" ".join, scores.items()))])
    return [table(["Task", *METHOD_COLUMNS], complete_rows), table(["Task", "recipe", "Other methods"], partial_rows)]


def _format_halting_tables(report: Record) -> list[str]:
    accuracy_by_steps, groups = report["accuracy_by_steps"], report["by"].values()
    step_cells = [f"{100 * accuracy:.1f}" for accuracy in accuracy_by_steps.values()]
    halting_cell = f"{100 * report['accuracy']:.1f} in {report['mean_steps']:.2f} steps"
    depth_rows = [
        ["Questions", *(f"{group['examples']:,}" for group in groups)],
        ["Accuracy", *(f"{100 * group['accuracy']:.1f}" for group in groups)],
        ["Mean steps", *(f"{group['mean_steps']:.2f}" for group in groups)],
    ]
    return [
        table(["Steps", *accuracy_by_steps, "Halting"], [["Test", *step_cells, halting_cell]]),
        table(["Proof depth", *report["by"]], depth_rows),
    ]
