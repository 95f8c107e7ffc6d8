"""Figures of a trace and of the training loss."""

import io
import textwrap
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which color-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
GRAY = "#666666"
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a dollar sign in a question is text
}
MAX_TOKEN_LABELS = 48
MAX_WORDS = 70


@dataclass(frozen=True)
class TokenTrace:
    """The per-step values of one answer token."""

    index: int
    guesses: list[dict[str, float]]  # for each step, the most probable texts with their probabilities
    answer_probabilities: list[float]  # for each step, that of the generated token
    halt_probabilities: dict[int, float]  # by step, where the token may halt
    y: np.ndarray  # (1 + steps, width)


class NotebookFigure(Figure):
    """Renders in a notebook, without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@matplotlib.rc_context(STYLE)
def plot_trace(
    question: str,
    answer: str,
    tokens: list[str],
    steps: list[int],
    token_trace: TokenTrace,
    word_influence: dict[str, np.ndarray],
) -> Figure:
    """`steps` has the step count of each answer token, and `word_influence` the question's influence on each word."""
    has_steps_panel = len(tokens) > 1 and not word_influence  # with links, all tokens have the same step count
    token_index = token_trace.index
    height = 5.2 if has_steps_panel else max(3.3, 1.2 + 0.14 * min(len(word_influence), MAX_WORDS))
    figure = NotebookFigure(figsize=(7.2, height), dpi=200, layout="constrained")
    panels = figure.subplot_mosaic(
        "ab;cc" if has_steps_panel else "ab", height_ratios=[5, 2] if has_steps_panel else None, width_ratios=[5, 4]
    )
    title_lines = [textwrap.shorten(text, 100, placeholder=" …") for text in (f"Q: {question}", f"A: {answer}")]
    figure.suptitle(("\n" if has_steps_panel else "    ").join(title_lines), x=0.01, ha="left", fontsize=10)
    _plot_probabilities(panels["a"], token_trace, tokens[token_index], steps[token_index])
    panels["a"].set_title("a  Answer by step" + (f", token {token_index + 1}" if has_steps_panel else ""))
    if word_influence:
        _plot_word_influence(panels["b"], dict(list(word_influence.items())[:MAX_WORDS]))
    else:
        _plot_trajectory(panels["b"], token_trace.y, steps[token_index])
    if has_steps_panel:
        _plot_step_counts(panels["c"], tokens, steps, token_trace)
    return figure


def _plot_probabilities(axes: Axes, token_trace: TokenTrace, generated_text: str, halting_step: int) -> None:
    top_candidates = token_trace.guesses
    steps = np.arange(1, len(top_candidates) + 1)
    max_probabilities = {
        text: max(candidates.get(text, 0.0) for candidates in top_candidates)
        for step_candidates in top_candidates
        for text in step_candidates
    }
    ranked_texts = sorted(max_probabilities, key=lambda text: (text != generated_text, -max_probabilities[text]))
    lines, labels = [], []
    for text, color in zip(ranked_texts[:3], COLORS, strict=False):
        probabilities = [candidates.get(text, np.nan) for candidates in top_candidates]
        if text == generated_text:  # available even at steps where it is not a top candidate
            probabilities = token_trace.answer_probabilities
        lines += axes.plot(steps, probabilities, "o-", color=color, markersize=3.5, linewidth=1.6)
        labels.append(textwrap.shorten(text, 20, placeholder="…"))
    if halt_probabilities := token_trace.halt_probabilities:
        lines += axes.plot(
            list(halt_probabilities),
            list(halt_probabilities.values()),
            "s",
            color=GRAY,
            markersize=7,
            fillstyle="none",
            markeredgewidth=0.9,
        )
        labels.append("halting head")
    axes.axvspan(halting_step - 0.22, halting_step + 0.22, color="#e6e6e6", zorder=0)
    axes.text(
        halting_step,
        1.06,
        "halts" if halting_step < len(top_candidates) else "answers",
        ha="center",
        color=GRAY,
        fontsize=8,
    )
    axes.set(xlabel="thinking step", ylabel="probability", ylim=(-0.04, 1.14), yticks=np.linspace(0, 1, 5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(
        lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, handlelength=1.5, columnspacing=1
    )


def _plot_word_influence(axes: Axes, word_influence: dict[str, np.ndarray]) -> None:
    influence = np.stack(list(word_influence.values()))
    extent = (0.5, influence.shape[1] + 0.5, len(word_influence) - 0.5, -0.5)
    axes.imshow(influence, cmap="Oranges", vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="none")
    axes.set_yticks(range(len(word_influence)), [word[:20] for word in word_influence])
    axes.set(xlabel="thinking step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title("b  The question's influence on words")


def _plot_trajectory(axes: Axes, y_states: np.ndarray, halting_step: int) -> None:
    """Plot the trajectory of y in its first two principal components."""
    left_vectors, singular_values, _ = np.linalg.svd(y_states - y_states.mean(0), full_matrices=False)
    points, variance_ratios = (
        left_vectors[:, :2] * singular_values[:2],
        singular_values**2 / max((singular_values**2).sum(), 1e-12),
    )
    for step in range(1, len(points)):
        style = {
            "color": COLORS[0] if step <= halting_step else "#aaaaaa",
            "shrinkA": 3,
            "shrinkB": 3,
            "linewidth": 1.2,
        }
        axes.annotate("", points[step], points[step - 1], arrowprops={"arrowstyle": "-|>", **style})
    axes.scatter(
        points[:, 0],
        points[:, 1],
        s=14,
        c=[COLORS[0] if step <= halting_step else "#aaaaaa" for step in range(len(points))],
        zorder=3,
    )
    axes.scatter(
        points[halting_step, 0],
        points[halting_step, 1],
        s=90,
        facecolors="none",
        edgecolors=COLORS[1],
        linewidths=1.4,
        zorder=4,
    )
    labeled_points: list[np.ndarray] = []
    for step in dict.fromkeys([halting_step, *range(len(points))]):
        if all(
            np.linalg.norm(points[step] - labeled_point) > 0.09 * np.ptp(points, axis=0).max()
            for labeled_point in labeled_points
        ):
            # The label moves away from the trajectory's center.
            label_offset = 11 * points[step] / max(float(np.linalg.norm(points[step])), 1e-9)
            label_style: Any = {
                "xytext": tuple(label_offset),
                "textcoords": "offset points",
                "ha": "center",
                "va": "center",
            }
            axes.annotate(str(step) if step else "x", points[step], **label_style)
            labeled_points.append(points[step])
    axes.set(
        xlabel=f"component 1 ({variance_ratios[0]:.0%})",
        ylabel=f"component 2 ({variance_ratios[1]:.0%})",
        xticks=[],
        yticks=[],
    )
    axes.set_title("b  Path of y")
    axes.set_aspect("equal", "datalim")
    axes.margins(0.2)


def _plot_step_counts(axes: Axes, tokens: list[str], steps: list[int], token_trace: TokenTrace) -> None:
    positions = np.arange(1, len(tokens) + 1)
    axes.bar(
        positions, steps, color=[COLORS[int(position == token_trace.index + 1)] for position in positions], width=0.7
    )
    if len(positions) <= MAX_TOKEN_LABELS:
        axes.set_xticks(positions, tokens, rotation=0 if len(positions) <= 12 else 90)
    else:
        axes.set_xlabel("token")
    axes.set(ylabel="steps", ylim=(0, len(token_trace.guesses)), xlim=(0.4, len(positions) + 0.6))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_title("c  Steps spent on each token")


@matplotlib.rc_context(STYLE)
def plot_loss(log_history: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(7.2, 2.6), dpi=150, layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("task_loss", "halting_loss"), strict=True):
        axes.plot([entry["step"] for entry in log_history], [entry[name] for entry in log_history], color=COLORS[0])
        axes.set(xlabel="training step", ylabel=name.replace("_", " "), ylim=(0, None))
    return figure
