"""Write simulated episodes as a LeRobot v3 data set.

Each episode has a Parquet file of its own, with its images inside as PNG. A video would change the pixels, and a policy
would then be tested on other images than it was trained on.
"""

import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tiltyard.core.errors import require
from tiltyard.core.migrations.records import current_version
from tiltyard.robot.data.lerobot import SIMULATION, Simulation

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILES_IN_A_CHUNK = 1000
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SHADES = 256


class LeRobotWriter:
    """Fills an empty folder. Call `add_episode` for each episode, and then `finish`."""

    def __init__(self, folder: Path, simulation: Simulation, joint_names: list[str], fps: int) -> None:
        self.folder = folder
        self.simulation = simulation
        self.joint_names = joint_names
        self.fps = fps
        self.cameras = [f"observation.images.{name}" for name in simulation.rig.cameras]
        self.sentences: list[str] = []
        self.episodes: list[dict[str, Any]] = []
        self.total_frames = 0
        # What the statistics need: each episode's columns of numbers, and how often each camera shows each shade.
        self.numbers: list[dict[str, NDArray[Any]]] = []
        self.shade_counts = np.zeros((len(self.cameras), 3, _SHADES), np.int64)

    def add_episode(self, frames: Sequence[Mapping[str, NDArray[Any]]], sentence: str) -> None:
        """Write an episode. Each frame has `rgb` (V, 3, size, size), `state` and `action`."""
        if sentence not in self.sentences:
            self.sentences.append(sentence)
        number = len(self.episodes)
        steps = np.arange(len(frames), dtype=np.int64)
        numbers: dict[str, NDArray[Any]] = {
            "observation.state": np.stack([frame["state"] for frame in frames]).astype(np.float32),
            "action": np.stack([frame["action"] for frame in frames]).astype(np.float32),
            "timestamp": (steps / self.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, number),
            "index": self.total_frames + steps,
            "task_index": np.full_like(steps, self.sentences.index(sentence)),
        }
        columns = {name: _arrow_column(values) for name, values in numbers.items()}
        rgb = np.stack([frame["rgb"] for frame in frames], axis=1)
        shade_counts = np.array([[_count_shades(images[:, channel]) for channel in range(3)] for images in rgb])
        for camera, images in zip(self.cameras, rgb, strict=True):
            columns[camera] = pa.array(
                [{"bytes": _png(image), "path": f"frame-{step:06d}.png"} for step, image in enumerate(images)]
            )
        chunk, file = divmod(number, _FILES_IN_A_CHUNK)
        pq.write_table(pa.table(columns), self._new_file(_DATA_PATH.format(chunk_index=chunk, file_index=file)))

        meta = {
            "episode_index": number,
            "tasks": [sentence],
            "length": len(frames),
            "data/chunk_index": chunk,
            "data/file_index": file,
            "dataset_from_index": self.total_frames,
            "dataset_to_index": self.total_frames + len(frames),
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for feature, statistics in self._statistics(numbers, shade_counts).items():
            meta |= {f"stats/{feature}/{name}": value for name, value in statistics.items()}
        self.episodes.append(meta)
        self.total_frames += len(frames)
        self.numbers.append(numbers)
        self.shade_counts += shade_counts

    def finish(self) -> int:
        """Write the folder `meta`, and return the number of frames."""
        episodes = pa.Table.from_pylist(self.episodes)
        pq.write_table(episodes, self._new_file("meta/episodes/chunk-000/file-000.parquet"))
        # LeRobot looks a sentence up in pandas' index.
        tasks = pd.DataFrame({"task_index": range(len(self.sentences))}, index=pd.Index(self.sentences, name="task"))
        tasks.to_parquet(self._new_file("meta/tasks.parquet"))
        numbers = {name: np.concatenate([episode[name] for episode in self.numbers]) for name in self.numbers[0]}
        records = {
            "meta/info.json": self._info(),
            "meta/stats.json": self._statistics(numbers, self.shade_counts),
            SIMULATION: {"format_version": current_version(Path(SIMULATION).name), **self.simulation.model_dump()},
        }
        for name, record in records.items():
            self._new_file(name).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        return self.total_frames

    def _info(self) -> dict[str, Any]:
        size = self.simulation.rig.size
        joints = {"dtype": "float32", "shape": [len(self.joint_names)], "names": self.joint_names}
        image = {"dtype": "image", "shape": [size, size, 3], "names": ["height", "width", "channels"]}
        features = {
            "observation.state": joints,
            "action": joints,
            **dict.fromkeys(self.cameras, image),
            "timestamp": {"dtype": "float32", "shape": [1], "names": None},
            **{name: {"dtype": "int64", "shape": [1], "names": None} for name in _COUNTERS},
        }
        return {
            "codebase_version": "v3.0",
            "robot_type": "aloha",
            "total_episodes": len(self.episodes),
            "total_frames": self.total_frames,
            "total_tasks": len(self.sentences),
            "chunks_size": _FILES_IN_A_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": None,
            "features": features,
        }

    def _statistics(self, numbers: dict[str, NDArray[Any]], shade_counts: NDArray[Any]) -> dict[str, dict[str, Any]]:
        """Return what LeRobot normalises each feature by. An image has a value (1, 1) for each channel, from 0 to 1."""
        count: dict[str, Any] = {"count": [len(numbers["index"])]}
        by_feature: dict[str, dict[str, Any]] = {}
        for name, values in numbers.items():
            columns = values.reshape(len(values), -1).T.astype(np.float64)
            described = [_describe(column, np.ones(len(column))) for column in columns]
            by_feature[name] = {key: [column[key] for column in described] for key in described[0]} | count
        for camera, by_channel in zip(self.cameras, shade_counts, strict=True):
            described = [_describe(np.linspace(0, 1, _SHADES), counts) for counts in by_channel]
            by_feature[camera] = {key: [[[channel[key]]] for channel in described] for key in described[0]} | count
        return by_feature

    def _new_file(self, name: str) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _describe(values: NDArray[Any], counts: NDArray[Any]) -> dict[str, float]:
    """Return the statistics of a sample that holds each of `values` so many times."""
    mean = np.average(values, weights=counts)
    quantiles = np.quantile(values, list(_QUANTILES.values()), weights=counts, method="inverted_cdf")
    statistics = {
        "min": values[counts > 0].min(),
        "max": values[counts > 0].max(),
        "mean": mean,
        "std": np.average((values - mean) ** 2, weights=counts) ** 0.5,
        **dict(zip(_QUANTILES, quantiles, strict=True)),
    }
    return {name: float(value) for name, value in statistics.items()}


def _count_shades(pixels: NDArray[np.uint8]) -> NDArray[np.int64]:
    return np.bincount(pixels.ravel(), minlength=_SHADES)


def _arrow_column(values: NDArray[Any]) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _png(image: NDArray[np.uint8]) -> bytes:
    buffer = BytesIO()
    require("PIL.Image", "robot").fromarray(image.transpose(1, 2, 0)).save(buffer, "PNG")
    return buffer.getvalue()
