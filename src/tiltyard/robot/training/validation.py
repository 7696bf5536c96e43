"""How close sampled actions come to the recorded ones, over all rows and task by task."""

from collections.abc import Sequence

import numpy as np
import torch

from tiltyard.core import ranks
from tiltyard.core.hashing import seed_of
from tiltyard.models.hardware import Hardware
from tiltyard.robot.training.batches import BatchLoader

Figures = dict[str, dict[str, float]]
MEAN = "mean"


@torch.no_grad()
def validate(batches: BatchLoader, hardware: Hardware, most_batches: int | None = None) -> Figures:
    """The loss and metrics, under MEAN and under each task. Every valid step counts alike, whatever its batch."""
    store, size = batches.store, batches.settings.batch_size_val
    count = min(len(store), size * (most_batches or len(store)))
    rows = np.linspace(0, len(store) - 1, count).round().astype(int).tolist()  # Stores are often sorted by task.
    cuts = [rows[at : at + size] for at in range(0, count, size)]

    def measure(rows: Sequence[int]) -> list[list[float]]:
        loaded = batches.load(rows)
        inputs, targets = batches.prepare(loaded)
        with hardware.autocast():
            losses = batches.network(inputs, targets).sum(1, keepdim=True).cpu()
            found = batches.network.sample(inputs, [seed_of(batches.settings.seed, row) for row in rows]).cpu()
        valid = loaded.arrays["valid"]
        sums = (batches.network.closeness(found, loaded.arrays["action"]) * valid[..., None]).sum(1)
        return torch.cat([losses, sums, valid.sum(1, keepdim=True)], 1).tolist()

    table = np.concatenate(ranks.spread(lambda share: [measure(cut) for cut in share], cuts))
    tasks = np.array([store.tasks[task] for task in store.task_ids[rows]])
    totals = {MEAN: table.sum(0)} | {task: table[tasks == task].sum(0) for task in dict.fromkeys(tasks.tolist())}
    names = ("loss", *batches.network.metrics)
    return {task: dict(zip(names, (total[:-1] / total[-1]).tolist(), strict=True)) for task, total in totals.items()}
