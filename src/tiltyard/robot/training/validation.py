"""Validation: how close sampled actions come to the recorded ones, over all rows and task by task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tiltyard.core import ranks
from tiltyard.core.hashing import seed_of
from tiltyard.models.hardware import Hardware
from tiltyard.robot.training.batches import BatchLoader

MetricsByTask = dict[str, dict[str, float]]
MEAN = "mean"
"""The name that stands for all tasks together."""


@torch.no_grad()
def validate(loader: BatchLoader, hardware: Hardware, max_batches: int | None = None) -> MetricsByTask:
    """Return the loss and metrics, under MEAN and under each task. Every valid step counts alike, in any batch."""
    data = loader.data
    batch_size = loader.settings.batch_size_val
    count = min(len(data), batch_size * max_batches) if max_batches else len(data)
    rows = np.linspace(0, len(data) - 1, count).round().astype(int).tolist()  # Stores are often sorted by task.
    batches = [rows[start : start + batch_size] for start in range(0, count, batch_size)]
    row_sums = np.concatenate(
        ranks.spread(lambda share: [_row_sums(loader, hardware, batch) for batch in share], batches)
    )

    row_tasks = np.array([data.tasks[task_id] for task_id in data.task_ids[rows]])
    totals = {MEAN: row_sums.sum(0)}
    for task in dict.fromkeys(row_tasks.tolist()):
        totals[task] = row_sums[row_tasks == task].sum(0)
    names = ("loss", *loader.network.metric_names)
    return {task: dict(zip(names, (total[:-1] / total[-1]).tolist(), strict=True)) for task, total in totals.items()}


def metric_tag(split: str, task: str, metric: str) -> str:
    """Return the name under which a metric is logged, which is 3DFA's."""
    return f"{split}-losses/mean/{metric}" if task == MEAN else f"{split}-loss/{task}/{metric}"


def logged_validation(log_row: dict[str, Any]) -> MetricsByTask:
    """Return the validation metrics in one row of a run's log. This is the inverse of `metric_tag`."""
    metrics: MetricsByTask = {}
    for tag, value in log_row.items():
        if tag.startswith("val-loss"):
            task, _, name = tag.partition("/")[2].rpartition("/")
            metrics.setdefault(task, {})[name] = value
    return metrics


def _row_sums(loader: BatchLoader, hardware: Hardware, rows: Sequence[int]) -> list[list[float]]:
    """Return, for each row, its loss and its metrics summed over its valid steps, and then the number of those."""
    network = loader.network
    batch = loader.load(rows)
    inputs, targets = loader.prepare(batch)
    with hardware.autocast():
        losses = network(inputs, targets).sum(1, keepdim=True).cpu()
        predicted = network.sample(inputs, [seed_of(loader.settings.seed, row) for row in rows]).cpu()
    valid = batch.arrays["valid"]
    metrics = (network.step_metrics(predicted, batch.arrays["action"]) * valid[..., None]).sum(1)
    return torch.cat([losses, metrics, valid.sum(1, keepdim=True)], 1).tolist()
