"""From rows of data to the network's inputs and targets, with their noise and augmentation.

Every random draw is seeded by the step and the row alone. So a run gives the same result however its batches are split
among threads and ranks, and wherever it is resumed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltyard.robot.policy.network import Denoiser, Inputs, Targets
from tiltyard.robot.policy.noise import draw_times
from tiltyard.robot.policy.preprocessing import Preprocessor
from tiltyard.robot.policy.views import draw_warps
from tiltyard.robot.settings import TrainSettings
from tiltyard.robot.training.sources import Demonstrations

# The share of training rows whose last actions are hidden. A policy that can always copy those need not look.
_LAST_ACTIONS_DROPOUT = 0.25


@dataclass
class LoadedBatch:
    """Some rows and their random draws, still on the CPU."""

    rows: Sequence[int]
    arrays: dict[str, Tensor]
    sentences: list[str]
    warps: Tensor | None
    noise: Tensor
    times: Tensor


class BatchLoader:
    """Makes batches in two stages: `load` may run ahead in any thread, and `prepare` uses the network's device."""

    def __init__(
        self, data: Demonstrations, network: Denoiser, settings: TrainSettings, cache_bytes: float = 0
    ) -> None:
        self.data = data
        self.network = network
        self.settings = settings
        self.preprocess = Preprocessor(network, cache_bytes, settings.pre_tokenize)

    def load(self, rows: Sequence[int], step: int | None = None) -> LoadedBatch:
        """Read rows for a training step. With no step they are for validation: not augmented, and noised alike."""
        is_training = step is not None
        step_seed = 0 if step is None else step + 1
        draws = self.settings.lv2_batch_size if is_training else 1
        arrays = self.data.read(rows)
        sentences = []
        noise = []
        times = []
        warps = []
        for index, row in enumerate(rows):
            rng = np.random.default_rng([self.settings.seed, step_seed, row])
            choices = self.data.sentences[row]
            sentences.append(choices[rng.integers(len(choices))])
            noise.append(rng.standard_normal((draws, *self.network.noise_shape), np.float32))
            times.append(draw_times(self.network.settings, rng, draws))
            if not is_training:
                continue
            if self.settings.augment:
                warps.append(draw_warps(rng, len(self.data.cameras)))
            if not self.data.layout.joints:
                self._shake_and_shift({name: array[index] for name, array in arrays.items()}, rng)
            elif rng.random() < _LAST_ACTIONS_DROPOUT:
                arrays["last_actions"][index] = torch.nan
        return LoadedBatch(
            rows,
            arrays,
            sentences,
            warps=torch.stack(warps) if warps else None,
            noise=torch.from_numpy(np.stack(noise)),
            times=torch.from_numpy(np.stack(times)).float(),
        )

    def prepare(self, batch: LoadedBatch) -> tuple[Inputs, Targets]:
        """Return a loaded batch as the network's arguments, on its device."""
        inputs = self.preprocess(batch.arrays, batch.sentences, batch.warps, batch.rows)
        device = inputs.history.device
        targets = Targets(
            actions=self.network.target_actions(batch.arrays).to(device),
            valid=batch.arrays["valid"].to(device),
            noise=batch.noise.to(device),
            times=batch.times.to(device),
        )
        return inputs, targets

    def _shake_and_shift(self, row: dict[str, Tensor], rng: np.random.Generator) -> None:
        """Apply --shake and --shift to one row of poses, in place."""
        if shake := self.settings.shake:
            offset = torch.from_numpy(rng.normal(0, shake, (self.settings.arms, 3)))
            row["proprioception"][..., :3] += offset  # An arm's history moves as one, and keeps its speed.
            if "rel_action" in row:
                row["rel_action"][0, :, :3] -= offset
        if shift := self.settings.shift:
            offset = torch.from_numpy(rng.uniform(-shift, shift, 3) * [1, 1, 0])
            # To move the cameras is to move every point that they see.
            scene = row["pcd"].movedim(1, -1) if "pcd" in row else row["extrinsics"][..., 3]
            for positions in (scene, row["proprioception"], row["action"]):
                positions[..., :3] += offset
