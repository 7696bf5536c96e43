"""`robot collect`: record scripted experts as calibrated RGB-D stores, or as a LeRobot data set."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from tiltyard.core import safe_files
from tiltyard.core.console import counted, progress, warn
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.filenames import present
from tiltyard.core.migrations.files import old_robot_stores
from tiltyard.core.migrations.records import ROBOT_STORE_VERSION
from tiltyard.core.storage import locked, write_text
from tiltyard.robot.data.lerobot import Simulation
from tiltyard.robot.data.lerobot_writer import LeRobotWriter
from tiltyard.robot.settings import CollectSettings, Rig
from tiltyard.robot.simulators.recording import Row, record_frames, record_rows
from tiltyard.robot.simulators.simulator import Simulator
from tiltyard.robot.simulators.tasks import SimulatedTask, find_tasks, sentences_of

_STORE_NAMES = ("train.zarr", "val.zarr", "instructions.json")
_LEROBOT_NAMES = ("data", "meta")
_IMAGE_ARRAYS = ("rgb", "depth")  # Each of their rows is a chunk, so that training can read it alone.
_ROWS_IN_OTHER_CHUNKS = 1024
_ROWS_IN_A_WRITE = 256
_TRIES_PER_EPISODE = 5
_TRIES_FOR_A_FIRST_SUCCESS = 20


@dataclass
class CollectResult:
    """What `collect` returns."""

    out: Path
    rows: dict[str, int] = field(default_factory=dict)
    """The number of rows in each store. A LeRobot data set is one, named train."""
    episodes: dict[str, int] = field(default_factory=dict)
    """The number of episodes that were kept, for each task."""
    failed: dict[str, int] = field(default_factory=dict)
    """The number that were left out because the expert did not succeed, for each task."""


def collect(out: str | Path, **options: Any) -> CollectResult:
    """Write zarr stores or a LeRobot data set. Options are `tiltyard robot collect`'s flags."""
    settings = CollectSettings.parse({"out": out, **options})
    tasks = find_tasks(settings.tasks)
    folder = settings.out
    result = CollectResult(folder, episodes=dict.fromkeys(tasks, 0), failed=dict.fromkeys(tasks, 0))
    with locked(folder), safe_files.scratch(folder) as staging:
        old = present(folder, _LEROBOT_NAMES if settings.drives_joints else _STORE_NAMES)
        if not settings.drives_joints:
            safe_files.adopt(*old_robot_stores(old, _built_in_instructions))
        safe_files.require_free(*old)
        if old and not settings.overwrite:
            raise TiltyardError(f"{folder} already holds {old[0].name}. Use another --out, or pass --overwrite.")
        write = _collect_lerobot if settings.drives_joints else _collect_stores
        write(staging, tasks, settings, result)
        safe_files.install(staging, folder, old)  # Only now, so that a collection which fails costs nothing.
    for task, failed in result.failed.items():
        if failed:
            warn(f"left out {counted(failed, 'episode')} of {task} in which the expert failed.")
    return result


def _collect_stores(
    folder: Path, tasks: dict[str, SimulatedTask], settings: CollectSettings, result: CollectResult
) -> None:
    for split, episodes in (("train", settings.episodes), ("val", settings.val_episodes)):
        if episodes:
            batches = _row_batches(tasks, settings, split, episodes, result)
            result.rows[split] = _write_store(folder / f"{split}.zarr", batches, list(tasks), settings)
    sentences = {name: task.sentences for name, task in tasks.items()}
    write_text(folder / "instructions.json", _instructions_json(sentences))


def _collect_lerobot(
    folder: Path, tasks: dict[str, SimulatedTask], settings: CollectSettings, result: CollectResult
) -> None:
    rig = Rig(**settings.part(Rig))
    with ExitStack() as stack, progress("train", settings.episodes * len(tasks)) as advance:
        # All are opened first, so that a task without joints is refused before any time is spent.
        simulators = [stack.enter_context(Simulator(task, rig, "train", settings.seed)) for task in tasks.values()]
        robot: Any = simulators[0].env
        fps, remainder = divmod(robot.steps_per_second, rig.stride)
        if remainder:
            raise TiltyardError(
                f"LeRobot needs a whole number of frames a second, so --stride must divide {robot.steps_per_second}."
            )
        simulation = Simulation(rig=rig, tasks={name: task.sentences for name, task in tasks.items()})
        writer = LeRobotWriter(folder, simulation, robot.joint_names, fps)
        for simulator in simulators:
            sentences = cycle(tasks[simulator.task].sentences)
            for frames in _successful_episodes(simulator, settings.episodes, settings, result):
                writer.add_episode(frames, next(sentences))
                advance(note=simulator.task)
        result.rows["train"] = writer.finish()


def _instructions_json(sentences_by_task: dict[str, list[str]]) -> str:
    return json.dumps({task: {"0": sentences} for task, sentences in sentences_by_task.items()}, indent=1)


def _built_in_instructions(tasks: list[str]) -> str:
    return _instructions_json({task: sentences_of(task) for task in tasks})


def _row_batches(
    tasks: dict[str, SimulatedTask], settings: CollectSettings, split: str, episodes: int, result: CollectResult
) -> Iterator[list[Row]]:
    """Yield a split's rows, in batches of one task that are long enough to be worth a write."""
    with progress(split, episodes * len(settings.tasks)) as advance:
        for task_id, task in enumerate(tasks.values()):
            batch: list[Row] = []
            labels = {"task_id": np.array(task_id, np.uint8), "variation": np.array(0, np.uint8)}
            with Simulator(task, Rig(**settings.part(Rig)), split, settings.seed) as simulator:
                for episode_rows in _successful_episodes(simulator, episodes, settings, result):
                    batch += [row | labels for row in episode_rows]
                    advance(note=task.name)
                    if len(batch) >= _ROWS_IN_A_WRITE:
                        yield batch
                        batch = []
            if batch:
                yield batch


def _successful_episodes(
    simulator: Simulator, wanted: int, settings: CollectSettings, result: CollectResult
) -> Iterator[list[Row]]:
    """Yield the rows of `wanted` episodes, and count them in `result`. The next start replaces one that fails."""
    task = simulator.task
    kept = 0
    for number in range(max(wanted * _TRIES_PER_EPISODE, _TRIES_FOR_A_FIRST_SUCCESS)):
        if settings.drives_joints:
            rows = record_frames(simulator, number, settings.jitter)
        else:
            # A failure lasts long, so even a dense episode is first tried cheaply, with few rows.
            rows = record_rows(simulator, number, settings.jitter, dense=False)
            if rows is not None and settings.dense:
                rows = record_rows(simulator, number, settings.jitter, dense=True)
        if rows is None:
            result.failed[task] += 1
        else:
            result.episodes[task] += 1
            kept += 1
            yield rows
        if kept == wanted:
            return
        if not result.episodes[task] and number + 1 == _TRIES_FOR_A_FIRST_SUCCESS:
            raise TiltyardError(f"The expert never succeeded at {task}. Lower --jitter or --stride, or drop it.")
    warn(f"the expert seldom succeeds at {task}, which has {kept} of {wanted} episodes. Lower --jitter or --stride.")


def _write_store(path: Path, batches: Iterator[list[Row]], tasks: list[str], settings: CollectSettings) -> int:
    """Write batches of rows as a zarr store, and return the number of rows."""
    zarr = require("zarr", "robot")
    codecs = require("numcodecs", "robot")
    attributes = {
        "format_version": ROBOT_STORE_VERSION,
        "tasks": tasks,
        "rotation_format": "quat_xyzw",
        "rig": settings.part(Rig),
    }
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=attributes)
    total = 0
    for rows in batches:
        if total and group["action"].shape[1:] != rows[0]["action"].shape:
            task = tasks[rows[0]["task_id"]]
            raise TiltyardError(f"{task} and {tasks[0]} differ in their number of arms. Collect them apart.")
        for name, first in rows[0].items():
            if not total:
                chunks = (1 if name in _IMAGE_ARRAYS else _ROWS_IN_OTHER_CHUNKS, *first.shape)
                blosc = codecs.Blosc("lz4", clevel=1)
                group.create_array(name, shape=(0, *first.shape), dtype=first.dtype, chunks=chunks, compressors=blosc)
            group[name].append(np.stack([row[name] for row in rows]))
        total += len(rows)
    return total
