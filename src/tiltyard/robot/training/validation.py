"""How close sampled actions come to the recorded ones, over all rows and task by task."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.hashing import seed_of
from tiltyard.models.hardware import Hardware
from tiltyard.robot.training.batches import Batches

METRICS = ("traj_pos_l2", "traj_pos_acc_001", "traj_rot_l1", "traj_rot_acc_0025", "traj_gripper")
Figures = dict[str, dict[str, float]]
MEAN = "mean"


def closeness(found: Tensor, truth: Tensor) -> Tensor:
    """METRICS, along a last axis, of each pair of poses."""
    distance = (found[..., :3] - truth[..., :3]).norm(dim=-1)
    # A quaternion and its negative are the same rotation.
    turn = torch.minimum(*((found[..., 3:7] - sign * truth[..., 3:7]).abs().sum(-1) for sign in (1, -1)))
    agree = (found[..., 7] >= 0.5) == (truth[..., 7] >= 0.5)
    return torch.stack([distance, distance < 0.01, turn, turn < 0.025, agree], -1)


@torch.no_grad()
def validate(batches: Batches, hardware: Hardware, most_batches: int | None = None) -> Figures:
    """The loss and METRICS, under MEAN and under each task. Every valid step counts alike, whatever its batch."""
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
        sums = (closeness(found, loaded.arrays["action"]).mean(2) * valid[..., None]).sum(1)
        return torch.cat([losses, sums, valid.sum(1, keepdim=True)], 1).tolist()

    table = np.concatenate(ranks.spread(lambda share: [measure(cut) for cut in share], cuts))
    tasks = np.array([store.tasks[task] for task in store.task_ids[rows]])
    totals = {MEAN: table.sum(0)} | {task: table[tasks == task].sum(0) for task in dict.fromkeys(tasks.tolist())}
    names = ("loss", *METRICS)
    return {task: dict(zip(names, (total[:-1] / total[-1]).tolist(), strict=True)) for task, total in totals.items()}
