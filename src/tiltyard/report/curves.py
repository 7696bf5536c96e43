"""From the rows of metrics.jsonl to the lines of each chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

_TITLES = {
    "loss": "Loss",
    "reward": "Reward",
    "bits_per_byte": "Bits per byte",
    "margin": "Preference margin",
    "accuracy": "Accuracy",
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
_POINTS = 400


@dataclass
class Line:
    run: int
    held_out: bool
    points: list[tuple[float, float]]


def find_lines(logs: Sequence[list[dict[str, Any]]]) -> dict[str, list[Line]]:
    """By title: the usual figures, then whatever else a run measures on held-out data."""
    columns = {column for rows in logs for row in rows for column in row}
    others = sorted({column.removeprefix("eval_") for column in columns if column.startswith("eval_")} - {*_TITLES})
    titles = _TITLES | {key: key.replace("_", " ").capitalize() for key in others}
    if "tokens_per_second" in columns:  # One chart of throughput is enough.
        del titles["seconds"]
    charts: dict[str, list[Line]] = {}
    for key, title in titles.items():
        for run, rows in enumerate(logs):
            for column in (key, f"eval_{key}"):
                if points := [(row["step"], row[column]) for row in rows if _is_number(row.get(column))]:
                    charts.setdefault(title, []).append(Line(run, column != key, _thinned(points)))
    return charts


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _POINTS)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]
