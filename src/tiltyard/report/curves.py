"""Training curves: the lines of each chart, from the rows of metrics.jsonl, and what they suggest trying next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

# The metrics that are charted whenever a run logs them, in the page's order.
_TITLES = {
    "loss": "Loss",
    "reward": "Reward",
    "bits_per_byte": "Bits per byte",
    "margin": "Preference margin",
    "accuracy": "Accuracy",
    "span_f1": "Span F1",
    "length": "Tokens in an answer",
    "turns": "Turns in an episode",
    "calls": "Tool calls in an episode",
    "failed_calls": "Failed calls in an episode",
    "tied": "Share of groups with equal rewards",
    "entropy": "Entropy",
    "kl": "KL from the reference",
    "tokens_per_second": "Tokens a second",
    "seconds": "Seconds a step",
    "lr": "Learning rate",
}
_MAX_POINTS = 400

# Fewer evaluations than this show no trend.
_MIN_EVALUATIONS = 3
# A held-out loss that ends this share above its lowest has risen.
_RISEN = 0.05
# One that fell by this share in the second half of the run is still falling.
_STILL_FALLING = 0.1
# One that is this low has no room to improve.
_NEGLIGIBLE_LOSS = 0.02


@dataclass
class Line:
    """One metric of one run, as a chart draws it."""

    run: int
    """The run's index among those on the page, which decides its colour."""
    held_out: bool
    """Whether the metric was measured on held-out rows, and not on training rows."""
    points: list[tuple[float, float]]
    """Pairs of a step and a value."""


def lines_by_chart(logs: Sequence[list[dict[str, Any]]]) -> dict[str, list[Line]]:
    """Return the lines of each chart by its title, given the rows of each run's metrics.jsonl."""
    charts: dict[str, list[Line]] = {}
    for metric, title in _chart_titles(logs).items():
        for run, rows in enumerate(logs):
            for column in (metric, f"eval_{metric}"):
                points = [(row["step"], row[column]) for row in rows if _is_finite_number(row.get(column))]
                if points:
                    line = Line(run, held_out=column != metric, points=_downsampled(points))
                    charts.setdefault(title, []).append(line)
    return charts


def _chart_titles(logs: Sequence[list[dict[str, Any]]]) -> dict[str, str]:
    """Return the title of each metric to chart: the usual ones, then any other that is measured on held-out rows."""
    columns: set[str] = set()
    for rows in logs:
        columns.update(*rows)
    held_out_metrics = {column.removeprefix("eval_") for column in columns if column.startswith("eval_")}

    titles = dict(_TITLES)
    for metric in sorted(held_out_metrics):
        titles.setdefault(metric, metric.replace("_", " ").capitalize())
    if "tokens_per_second" in columns:  # One chart of throughput is enough.
        del titles["seconds"]
    return titles


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _downsampled(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return at most `_MAX_POINTS` points. Each is the mean of a window of consecutive ones, at its last step."""
    window_size = math.ceil(len(points) / _MAX_POINTS)
    means = []
    for start in range(0, len(points), window_size):
        steps, values = zip(*points[start : start + window_size], strict=True)
        means.append((steps[-1], fmean(values)))
    return means


def advice(rows: list[dict[str, Any]]) -> str | None:
    """Return a suggestion if the held-out loss shows overfitting or undertraining, and otherwise None.

    `rows` begins with the evaluation from before the first step, and goes on with the rows of metrics.jsonl.
    """
    evaluations = [row for row in rows if isinstance(row.get("eval_loss"), float) and row["eval_loss"] > 0]
    if len(evaluations) < _MIN_EVALUATIONS:
        return None
    last = evaluations[-1]
    lowest = min(evaluations, key=lambda row: row["eval_loss"])

    loss_has_risen = last["eval_loss"] > (1 + _RISEN) * lowest["eval_loss"]
    # A classifier's loss rises with its confidence, even while it makes fewer mistakes.
    answers_are_worse = "eval_accuracy" not in last or last["eval_accuracy"] < lowest.get("eval_accuracy", 0)
    if loss_has_risen and answers_are_worse:
        if lowest["step"] == 0:
            return "The held-out loss ended above where it began. Try a lower --lr, and check the rows with `inspect`."
        return (
            f"The model looks overfitted: its held-out loss has risen since step {lowest['step']:,}. "
            "Try --keep-best, fewer --epochs, or more rows."
        )

    halfway = min(evaluations[:-1], key=lambda row: abs(row["step"] - last["step"] / 2))
    fall = 1 - last["eval_loss"] / halfway["eval_loss"]
    is_still_falling = lowest is last and fall > _STILL_FALLING and last["eval_loss"] > _NEGLIGIBLE_LOSS
    training_losses = [row["loss"] for row in rows[1:]]
    last_fifth = training_losses[-len(rows) // 5 :]
    # A model that knows its training rows far better than the others gains little from more passes over them.
    if is_still_falling and last["eval_loss"] < 2 * fmean(last_fifth):
        return (
            f"The model may be undertrained: its held-out loss still fell by {fall:.0%} in the second half of the run. "
            "Try more --epochs, or a higher --lr."
        )
    return None
