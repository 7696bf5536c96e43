"""LeRobot episodes as rows to train on, and which of them are held out. A row is a frame, with the actions after it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import counted, warn
from tiltyard.core.hashing import digest
from tiltyard.data.holdout import holdout_size, split_groups
from tiltyard.robot.data.frames import cached_frames
from tiltyard.robot.data.lerobot import LeRobotDataset, RecordedEpisode
from tiltyard.robot.policy.network import Joints, Layout
from tiltyard.robot.settings import SCRATCH, TrainSettings

_SIZE, _SMALL_SIZE, _HELD_OUT, _MOST_HELD_OUT = 224, 96, 0.2, 50


class LeRobotRows:
    """It offers training what a `ZarrStore` does."""

    def __init__(self, data: LeRobotDataset, episodes: list[RecordedEpisode], settings: TrainSettings) -> None:
        self.path, self.episodes, self.cameras = data.folder, episodes, data.cameras
        lengths = np.array([len(one.states) for one in episodes])
        self.ends = lengths.cumsum()
        self.owners = np.arange(len(episodes)).repeat(lengths)
        self.firsts, self.lasts = (self.ends - lengths)[self.owners], self.ends[self.owners] - 1
        self.states = torch.from_numpy(np.concatenate([one.states for one in episodes]))
        self.actions = torch.from_numpy(np.concatenate([one.actions for one in episodes]))
        self.before, self.after = np.arange(1 - settings.num_history, 1), np.arange(settings.action_steps)
        self.valid = torch.from_numpy(np.arange(len(self))[:, None] + self.after <= self.lasts[:, None])

        said = [sentence for one in episodes for sentence in one.sentences]
        numbers = {sentence: number for number, sentence in enumerate(dict.fromkeys(said))}
        # Sentences are too many, and too long, to name metrics.
        self.tasks, self.task_ids = ["mean"], torch.zeros(len(said), dtype=torch.long)
        self.sentences = [[sentence] for sentence in said]
        size = settings.custom_img_size or (_SMALL_SIZE if settings.backbone == SCRATCH else _SIZE)
        self.layout = Layout(
            cameras=len(data.cameras),
            steps=settings.action_steps,
            instructions={str(number): [sentence] for sentence, number in numbers.items()},
            joints=Joints(state=data.state, action=data.action, cameras=data.cameras, size=size, fps=data.fps),
        )
        clips = [clip for one in episodes for clip in one.clips]
        self.frames: list[Path] = ranks.on_main(lambda: cached_frames(clips, data.fps, size)) if clips else []

    def __len__(self) -> int:
        return len(self.owners)

    def numbers(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """At an episode's edges, its first state and last action stand in for what lies beyond."""
        at = np.asarray(rows)
        history = self.states[np.maximum(at[:, None] + self.before, self.firsts[at, None])]
        actions = self.actions[np.minimum(at[:, None] + self.after, self.lasts[at, None])]
        commands = self.actions[np.maximum(at[:, None] + [-2, -1], 0)]
        commands[torch.from_numpy(at - 2 < self.firsts[at])] = torch.nan
        return {"proprioception": history, "commands": commands, "action": actions, "valid": self.valid[at]}

    def read(self, rows: Sequence[int]) -> dict[str, Tensor]:
        if not (views := len(self.cameras)):
            return self.numbers(rows)
        clips = ((self.frames[self.owners[row] * views + view], row) for row in rows for view in range(views))
        rgb = np.stack([np.array(np.load(path, "r")[row - self.firsts[row]]) for path, row in clips])
        return self.numbers(rows) | {"rgb": torch.from_numpy(rgb).unflatten(0, (-1, views))}

    def fingerprint(self) -> str:
        return digest([one.key for one in self.episodes], self.sentences, [path.name for path in self.frames])


def set_aside(
    episodes: list[RecordedEpisode], holdout: float | None
) -> tuple[list[RecordedEpisode], list[RecordedEpisode]]:
    """The choice follows from the episodes' contents and not from --seed, so runs on one data set can be compared."""
    usual = min(int(_HELD_OUT * len(episodes)), _MOST_HELD_OUT)
    size = holdout_size(usual if holdout is None else holdout, len(episodes), "episodes")
    return split_groups(episodes, [one.key for one in episodes], size, 0, "that are copies of one episode")


def unseen(episodes: list[RecordedEpisode], trained: set[str]) -> list[RecordedEpisode]:
    kept = [one for one in episodes if one.key not in trained]
    if seen := len(episodes) - len(kept):
        warn(f"left out {counted(seen, 'held-out episode')} that the policy is trained on.")
    return kept
