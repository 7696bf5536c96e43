"""A store's rows as the network's inputs and targets. Every draw is seeded by the step and the row alone."""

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
from tiltyard.robot.training.sources import Rows

# The share of training rows whose last actions are hidden. A policy that can always copy those need not look.
_FORGOTTEN = 0.25


@dataclass
class LoadedBatch:
    rows: Sequence[int]
    arrays: dict[str, Tensor]
    sentences: list[str]
    warps: Tensor | None
    noise: Tensor
    times: Tensor


class BatchLoader:
    def __init__(self, store: Rows, network: Denoiser, settings: TrainSettings, room: float = 0) -> None:
        self.store, self.network, self.settings = store, network, settings
        self.feed = Preprocessor(network, room, settings.pre_tokenize)

    def load(self, rows: Sequence[int], step: int | None = None) -> LoadedBatch:
        """Safe in any thread. With no step the rows are for validation: never warped, and always noised alike."""
        settings, sentences, warps, noise, times = self.settings, [], [], [], []
        draws = 1 if step is None else settings.lv2_batch_size
        arrays = self.store.read(rows)
        for at, row in enumerate(rows):
            draw = np.random.default_rng([settings.seed, 0 if step is None else step + 1, row])
            sentences.append(self.store.sentences[row][draw.integers(len(self.store.sentences[row]))])
            noise.append(draw.standard_normal((draws, *self.network.shape), np.float32))
            times.append(draw_times(self.network.settings, draw, draws))
            if settings.augment and step is not None:
                warps.append(draw_warps(draw, len(self.store.cameras)))
            if "commands" in arrays and step is not None and draw.random() < _FORGOTTEN:
                arrays["commands"][at] = torch.nan
            if step is not None and not self.store.layout.joints:
                self._displace({name: array[at] for name, array in arrays.items()}, draw)
        drawn = torch.from_numpy(np.stack(noise)), torch.from_numpy(np.stack(times)).float()
        return LoadedBatch(rows, arrays, sentences, torch.stack(warps) if warps else None, *drawn)

    def _displace(self, row: dict[str, Tensor], draw: np.random.Generator) -> None:
        """In place."""
        if shake := self.settings.shake:
            by = torch.from_numpy(draw.normal(0, shake, (self.settings.arms, 3)))
            row["proprioception"][..., :3] += by  # An arm's history moves as one, and keeps its speed.
            if "rel_action" in row:
                row["rel_action"][0, :, :3] -= by
        if shift := self.settings.shift:
            by = torch.from_numpy(draw.uniform(-shift, shift, 3) * [1, 1, 0])
            scene = row["pcd"].movedim(1, -1) if "pcd" in row else row["extrinsics"][..., 3]
            for xyz in (scene, row["proprioception"], row["action"]):
                xyz[..., :3] += by

    def prepare(self, loaded: LoadedBatch) -> tuple[Inputs, Targets]:
        inputs = self.feed(loaded.arrays, loaded.sentences, loaded.warps, loaded.rows)
        parts = self.network.wanted(loaded.arrays), loaded.arrays["valid"], loaded.noise, loaded.times
        return inputs, Targets(*(part.to(inputs.history.device) for part in parts))
