"""Record scripted experts as calibrated RGB-D stores."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from tiltyard.core import owned
from tiltyard.core.console import counted, progress, warn
from tiltyard.core.contents import present
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import seed_of
from tiltyard.core.storage import FORMAT, locked, write_text
from tiltyard.robot.settings import CollectSettings, Rig
from tiltyard.robot.simulators.simulator import SimulatedEpisode, Simulator
from tiltyard.robot.simulators.tasks import SimulatedTask, find_tasks, sentences_of

Rows = dict[str, NDArray[Any]]
_IMAGES = ("rgb", "depth")
_SMALL_ROWS_IN_A_CHUNK, _ROWS_IN_A_WRITE = 1024, 256
_RADIANS_A_METRE = 5
_TRIES_AN_EPISODE, _TRIES_FOR_A_FIRST = 5, 20


@dataclass
class CollectResult:
    out: Path
    rows: dict[str, int] = field(default_factory=dict)
    """For each store."""
    episodes: dict[str, int] = field(default_factory=dict)
    """Those kept, for each task."""
    failed: dict[str, int] = field(default_factory=dict)
    """Those left out because the expert did not succeed."""


def collect(out: str | Path, **options: Any) -> CollectResult:
    """Write train.zarr, val.zarr and instructions.json. Options are `tiltyard robot collect`'s flags."""
    settings = CollectSettings.parse({"out": out, **options})
    tasks, folder = find_tasks(settings.tasks), settings.out
    result = CollectResult(folder, {}, dict.fromkeys(tasks, 0), dict.fromkeys(tasks, 0))
    with locked(folder), owned.scratch(folder) as made:
        old = present(folder, ("train.zarr", "val.zarr", "instructions.json"))
        owned.adopt(*_collected_earlier(old))
        owned.require_free(*old)
        if old and not settings.overwrite:
            raise TiltyardError(f"{folder} already holds {old[0].name}. Use another --out, or pass --overwrite.")
        for split, episodes in (("train", settings.episodes), ("val", settings.val_episodes)):
            if episodes:
                rows = _demonstrations(tasks, settings, split, episodes, result)
                result.rows[split] = _write(made / f"{split}.zarr", rows, list(tasks), settings)
        write_text(made / "instructions.json", _instructions({name: task.sentences for name, task in tasks.items()}))
        owned.install(made, folder, old)  # Only now, so that a collection which fails costs nothing.
    for task, failed in result.failed.items():
        if failed:
            warn(f"left out {counted(failed, 'episode')} of {task} in which the expert failed.")
    return result


def _instructions(sentences: dict[str, list[str]]) -> str:
    return json.dumps({task: {"0": said} for task, said in sentences.items()}, indent=1)


def _collected_earlier(old: list[Path]) -> Iterator[Path]:
    """Format 1 kept no record, but its stores say what they are, and hold nothing but arrays."""
    for store in (path for path in old if not path.is_symlink()):
        with suppress(OSError, ValueError, LookupError, TypeError):
            described, sentences = json.loads((store / ".zattrs").read_bytes()), store.with_name("instructions.json")
            parts = (one.name for one in store.rglob("*") if one.is_file())
            if described["format_version"] and all(re.fullmatch(r"\.z[a-z]+|[\d.]+", name) for name in parts):
                yield store
                ours = _instructions({task: sentences_of(task) for task in described["tasks"]})
                yield from [sentences] * (sentences.read_text("utf-8") == ours)


def _demonstrations(
    tasks: dict[str, SimulatedTask], settings: CollectSettings, split: str, episodes: int, result: CollectResult
) -> Iterator[list[Rows]]:
    """Lists of rows, long enough to be worth a write."""
    with progress(split, episodes * len(settings.tasks)) as advance:
        for task_id, task in enumerate(tasks):
            rows: list[Rows] = []
            labels = {"task_id": np.array(task_id, np.uint8), "variation": np.array(0, np.uint8)}
            with Simulator(tasks[task], Rig(**settings.part(Rig)), split, settings.seed) as simulator:
                for shown in _successes(simulator, episodes, settings, result):
                    rows += [row | labels for row in shown]
                    advance(note=task)
                    if len(rows) >= _ROWS_IN_A_WRITE:
                        yield rows
                        rows = []
            if rows:
                yield rows


def _successes(
    simulator: Simulator, wanted: int, settings: CollectSettings, result: CollectResult
) -> Iterator[list[Rows]]:
    """The rows of each episode. One in which the expert fails gives way to the next start."""
    task, kept = simulator.task, 0
    for number in range(max(wanted * _TRIES_AN_EPISODE, _TRIES_FOR_A_FIRST)):
        for dense in [False, True][: 1 + settings.dense]:  # A failure lasts long, so it is found out cheaply first.
            episode, draw = simulator.begin(number), np.random.default_rng(seed_of(*simulator.key, number))
            rows = list(_record(episode, settings.jitter, dense, draw))
            if not episode.success:
                break
        (result.episodes if episode.success else result.failed)[task] += 1
        if episode.success:
            kept += 1
            yield rows
        if kept == wanted:
            return
        if not result.episodes[task] and number + 1 == _TRIES_FOR_A_FIRST:
            raise TiltyardError(f"The expert never succeeded at {task}. Lower --jitter or --stride, or drop it.")
    warn(f"the expert seldom succeeds at {task}, which has {kept} of {wanted} episodes. Lower --jitter or --stride.")


def _record(episode: SimulatedEpisode, jitter: float, dense: bool, draw: np.random.Generator) -> Iterator[Rows]:
    """The labels are the expert's own, but the arm follows a shifted copy of them, as a learner's would."""

    def row() -> Rows:
        return episode.observe() | dict(zip(("action", "valid"), episode.demonstrate(), strict=True))

    [turns] = draw.spawn(1)
    while episode.going():
        yield (shown := row())
        poses, began = shown["action"], episode.steps
        size, arms = jitter * draw.uniform(0, 2), (poses.shape[1], 3)
        shift, turn = draw.normal(0, size, arms), Rotation.from_rotvec(turns.normal(0, size * _RADIANS_A_METRE, arms))
        for pose in poses[: draw.integers(1, len(poses) // 2 + 2)]:
            turned = (turn * Rotation.from_quat(pose[:, 3:7])).as_quat()
            for left in range(episode.rig.stride, 0, -1):
                if dense and episode.going() and episode.steps > began:
                    yield row()
                episode.step_toward(np.column_stack([pose[:, :3] + shift, turned, pose[:, 7]]), left)


def _write(path: Path, batches: Iterator[list[Rows]], tasks: list[str], settings: CollectSettings) -> int:
    zarr, codecs = require("zarr", "robot"), require("numcodecs", "robot")
    described = {"format_version": FORMAT, "tasks": tasks, "rotation_format": "quat_xyzw"}
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=described | {"rig": settings.part(Rig)})
    total = 0
    for rows in batches:
        if total and group["action"].shape[1:] != rows[0]["action"].shape:
            task = tasks[rows[0]["task_id"]]
            raise TiltyardError(f"{task} and {tasks[0]} differ in their number of arms. Collect them apart.")
        for name, first in rows[0].items():
            if not total:
                chunks = (1 if name in _IMAGES else _SMALL_ROWS_IN_A_CHUNK, *first.shape)
                blosc = codecs.Blosc("lz4", 1)
                group.create_array(name, shape=(0, *first.shape), dtype=first.dtype, chunks=chunks, compressors=blosc)
            group[name].append(np.stack([row[name] for row in rows]))
        total += len(rows)
    return total
