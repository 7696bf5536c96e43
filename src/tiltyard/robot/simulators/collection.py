"""Record Meta-World's scripted experts as calibrated RGB-D stores."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.core import owned
from tiltyard.core.console import counted, progress, warn
from tiltyard.core.contents import present
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import seed_of
from tiltyard.core.storage import FORMAT, locked, write_text
from tiltyard.robot.settings import CollectSettings, Rig
from tiltyard.robot.simulators.simulator import HORIZON, Episode, Simulator, check_tasks

Rows = dict[str, NDArray[Any]]
_SENTENCES = {
    "pick-place-v3": ["pick up the puck and carry it to the marker", "grasp the puck and lift it to the goal"],
    "drawer-open-v3": ["open the drawer", "pull the drawer out by its handle"],
    "button-press-v3": ["press the button", "push the button in"],
    "reach-v3": ["move the gripper to the marker", "reach for the goal"],
}
_IMAGES = ("rgb", "depth")
_SMALL_ROWS_IN_A_CHUNK, _ROWS_IN_A_WRITE = 1024, 256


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
    check_tasks(settings.tasks)
    folder = settings.out
    result = CollectResult(folder, {}, dict.fromkeys(settings.tasks, 0), dict.fromkeys(settings.tasks, 0))
    with locked(folder), owned.scratch(folder) as made:
        old = present(folder, ("train.zarr", "val.zarr", "instructions.json"))
        owned.adopt(*_collected_earlier(old))
        owned.require_free(*old)
        if old and not settings.overwrite:
            raise TiltyardError(f"{folder} already holds {old[0].name}. Use another --out, or pass --overwrite.")
        for split, episodes in (("train", settings.episodes), ("val", settings.val_episodes)):
            if episodes:
                rows = _demonstrations(settings, split, episodes, result)
                result.rows[split] = _write(made / f"{split}.zarr", rows, settings)
        write_text(made / "instructions.json", _instructions(settings.tasks))
        owned.install(made, folder, old)  # Only now, so that a collection which fails costs nothing.
    for task, failed in result.failed.items():
        if failed:
            warn(f"left out {counted(failed, 'episode')} of {task} in which the expert failed.")
    return result


def _instructions(tasks: list[str]) -> str:
    said = {task: {"0": _SENTENCES.get(task, [task.removesuffix("-v3").replace("-", " ")])} for task in tasks}
    return json.dumps(said, indent=1)


def _collected_earlier(old: list[Path]) -> Iterator[Path]:
    """Format 1 kept no record, but its stores say what they are, and hold nothing but arrays."""
    for store in (path for path in old if not path.is_symlink()):
        with suppress(OSError, ValueError, LookupError, TypeError):
            described, sentences = json.loads((store / ".zattrs").read_bytes()), store.with_name("instructions.json")
            parts = (one.name for one in store.rglob("*") if one.is_file())
            if described["format_version"] and all(re.fullmatch(r"\.z[a-z]+|[\d.]+", name) for name in parts):
                yield store
                yield from [sentences] * (sentences.read_text("utf-8") == _instructions(described["tasks"]))


def _demonstrations(
    settings: CollectSettings, split: str, episodes: int, result: CollectResult
) -> Iterator[list[Rows]]:
    """Lists of rows, long enough to be worth a write."""
    with progress(split, episodes * len(settings.tasks)) as advance:
        for task_id, task in enumerate(settings.tasks):
            rows: list[Rows] = []
            labels = {"task_id": np.array(task_id, np.uint8), "variation": np.array(0, np.uint8)}
            with Simulator(task, Rig(**settings.part(Rig)), split, settings.seed) as simulator:
                for number in range(episodes):
                    episode = simulator.begin(number)
                    draw = np.random.default_rng(seed_of(task, split, settings.seed, number))
                    shown = list(_record(episode, settings.jitter, draw))
                    (result.episodes if episode.success else result.failed)[task] += 1
                    rows += [row | labels for row in shown if episode.success]
                    advance(note=task)
                    if rows and (len(rows) >= _ROWS_IN_A_WRITE or number == episodes - 1):
                        yield rows
                        rows = []
            if not result.episodes[task]:
                raise TiltyardError(f"The expert never succeeded at {task}. Lower --jitter or --stride, or drop it.")


def _record(episode: Episode, jitter: float, draw: np.random.Generator) -> Iterator[Rows]:
    """The labels are the expert's own, but the arm follows a shifted copy of them, as a learner's would."""
    while not episode.success and episode.steps < HORIZON:
        seen = episode.observe()
        poses, valid = episode.demonstrate()
        yield seen | {"action": poses[:, None], "valid": valid}
        shift = np.pad(draw.normal(0, jitter * draw.uniform(0, 2), 3), (0, 5))
        for pose in poses[: draw.integers(1, len(poses) // 2 + 2)]:
            episode.follow(pose + shift, episode.rig.stride)


def _write(path: Path, batches: Iterator[list[Rows]], settings: CollectSettings) -> int:
    zarr, codecs = require("zarr", "robot"), require("numcodecs", "robot")
    described = {"format_version": FORMAT, "tasks": settings.tasks, "rotation_format": "quat_xyzw"}
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=described | {"rig": settings.part(Rig)})
    total = 0
    for rows in batches:
        for name, first in rows[0].items():
            if not total:
                chunks = (1 if name in _IMAGES else _SMALL_ROWS_IN_A_CHUNK, *first.shape)
                blosc = codecs.Blosc("lz4", 1)
                group.create_array(name, shape=(0, *first.shape), dtype=first.dtype, chunks=chunks, compressors=blosc)
            group[name].append(np.stack([row[name] for row in rows]))
        total += len(rows)
    return total
