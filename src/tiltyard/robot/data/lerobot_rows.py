"""LeRobot episodes as rows to train on, and which episodes are held out. A row is a frame with the actions after it."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tiltyard.core import ranks
from tiltyard.core.console import counted, warn
from tiltyard.core.hashing import digest
from tiltyard.data.rows.holdout import holdout_size, split_groups
from tiltyard.robot.data.frames import cached_frames
from tiltyard.robot.data.lerobot import LeRobotDataset, RecordedEpisode, short_name
from tiltyard.robot.policy.network import Joints, Layout
from tiltyard.robot.settings import SCRATCH, Rig, TrainSettings

_IMAGE_SIZE = 224
_SCRATCH_IMAGE_SIZE = 96
_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT = 50


class LeRobotRows:
    """The frames of some episodes, laid end to end. It offers training the same interface as a `ZarrStore`.

    `size` is the side of the images, where a policy or its training data has already decided it.
    """

    def __init__(
        self, dataset: LeRobotDataset, episodes: list[RecordedEpisode], settings: TrainSettings, size: int | None = None
    ) -> None:
        self.path = dataset.folder
        self.episodes = episodes
        self.cameras = dataset.cameras
        self.states = torch.from_numpy(np.concatenate([episode.states for episode in episodes]))
        self.actions = torch.from_numpy(np.concatenate([episode.actions for episode in episodes]))

        # For each row: its episode, and that episode's first and last rows.
        lengths = np.array([len(episode.states) for episode in episodes])
        self.episode_ends = lengths.cumsum()
        self.episode_of_row = np.arange(len(episodes)).repeat(lengths)
        self.first_rows = (self.episode_ends - lengths)[self.episode_of_row]
        self.last_rows = self.episode_ends[self.episode_of_row] - 1

        # Where a row's recent states and its actions lie, counted from the row itself.
        self.history_offsets = np.arange(1 - settings.num_history, 1)
        self.action_offsets = np.arange(settings.action_steps)
        self.valid = torch.from_numpy(np.arange(len(self))[:, None] + self.action_offsets <= self.last_rows[:, None])

        sentences = [sentence for episode in episodes for sentence in episode.sentences]
        self.sentences = [[sentence] for sentence in sentences]
        # All rows count as one task, since sentences are too many, and too long, to name metrics.
        self.tasks = ["mean"]
        self.task_ids = torch.zeros(len(sentences), dtype=torch.long)

        self.size = size = size or settings.custom_img_size or _default_image_size(dataset, settings)
        self.layout = Layout(
            cameras=len(self.cameras),
            steps=settings.action_steps,
            instructions=_sentences_by_task(dataset, sentences),
            rig=_rig(dataset, settings),
            joints=Joints(
                state=dataset.state_names, action=dataset.action_names, cameras=self.cameras, size=size, fps=dataset.fps
            ),
        )
        clips = [clip for episode in episodes for clip in episode.clips]
        self.frame_files: list[Path] = ranks.on_main(lambda: cached_frames(clips, dataset.fps, size)) if clips else []

    def __len__(self) -> int:
        return len(self.episode_of_row)

    def read(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Return all the arrays of some rows, with rgb as (rows, V, 3, size, size) if there are cameras."""
        arrays = self.read_vectors(rows)
        if self.cameras:
            views = len(self.cameras)
            rgb = np.stack([self._frame(row, view) for row in rows for view in range(views)])
            arrays["rgb"] = torch.from_numpy(rgb).unflatten(0, (-1, views))
        return arrays

    def read_vectors(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Return all the arrays of some rows but the images.

        At an episode's edges, its first state and last action stand in for what lies beyond. The last two actions are
        NaN until the episode has had two.
        """
        index = np.asarray(rows)
        history = self.states[np.maximum(index[:, None] + self.history_offsets, self.first_rows[index, None])]
        actions = self.actions[np.minimum(index[:, None] + self.action_offsets, self.last_rows[index, None])]
        last_actions = self.actions[np.maximum(index[:, None] + [-2, -1], 0)]
        last_actions[torch.from_numpy(index - 2 < self.first_rows[index])] = torch.nan
        return {"proprioception": history, "last_actions": last_actions, "action": actions, "valid": self.valid[index]}

    def fingerprint(self) -> str:
        """Return a hash of the states, actions, sentences and images."""
        keys = [episode.key for episode in self.episodes]
        return digest(keys, self.sentences, [path.name for path in self.frame_files])

    def _frame(self, row: int, view: int) -> np.ndarray:
        path = self.frame_files[self.episode_of_row[row] * len(self.cameras) + view]
        # The frames end the file. To parse its header for each would take a third of a small policy's step.
        frame = np.empty((3, self.size, self.size), np.uint8)
        with path.open("rb", buffering=0) as file:
            file.seek((row - self.last_rows[row] - 1) * frame.nbytes, os.SEEK_END)
            file.readinto(frame)
        return frame


def _default_image_size(dataset: LeRobotDataset, settings: TrainSettings) -> int:
    if settings.backbone != SCRATCH:
        return _IMAGE_SIZE
    return min(_SCRATCH_IMAGE_SIZE, dataset.simulation.rig.size) if dataset.simulation else _SCRATCH_IMAGE_SIZE


def _sentences_by_task(dataset: LeRobotDataset, sentences: list[str]) -> dict[str, list[str]]:
    """Return the distinct sentences under the names of the simulator's tasks, or else each under a number."""
    distinct = dict.fromkeys(sentences)
    if not dataset.simulation:
        return {str(number): [sentence] for number, sentence in enumerate(distinct)}
    by_task = {task: [text for text in texts if text in distinct] for task, texts in dataset.simulation.tasks.items()}
    return {task: texts for task, texts in by_task.items() if texts}


def _rig(dataset: LeRobotDataset, settings: TrainSettings) -> Rig | None:
    """Return the rig of data from `robot collect`, with the cameras and the length of plan that the policy has."""
    if not dataset.simulation:
        return None
    rig = dataset.simulation.rig
    cameras = [short_name(camera) for camera in dataset.cameras] or rig.cameras[:1]  # A GIF needs one.
    return rig.changed(cameras=cameras, waypoints=settings.action_steps)


def split_episodes(
    episodes: list[RecordedEpisode], holdout: float | None
) -> tuple[list[RecordedEpisode], list[RecordedEpisode]]:
    """Return the episodes to train on and those to hold out.

    The choice follows from the episodes' contents and not from --seed, so runs on one data set can be compared.
    """
    if holdout is None:
        holdout = min(int(_HELD_OUT_SHARE * len(episodes)), _MAX_HELD_OUT)
    size = holdout_size(holdout, len(episodes), "episodes")
    return split_groups(episodes, [episode.key for episode in episodes], size, 0, "that are copies of one episode")


def drop_trained(episodes: list[RecordedEpisode], trained_keys: set[str]) -> list[RecordedEpisode]:
    """Return the held-out episodes that the policy is not trained on, and warn of the others."""
    kept = [episode for episode in episodes if episode.key not in trained_keys]
    if dropped := len(episodes) - len(kept):
        warn(f"left out {counted(dropped, 'held-out episode')} that the policy is trained on.")
    return kept
