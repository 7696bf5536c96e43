"""A LeRobot data set, v2.1 or v3, read as a list of checked episodes.

The folder `meta` lists the features, the tasks and the episodes. Parquet files hold a row for each frame. Images are
in videos or in the Parquet files, and this module only notes where: `frames` decodes them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants, snapshot_download
from numpy.typing import NDArray

from tiltyard.core.console import counted, say, warn
from tiltyard.core.disk import CannotWrite, refused_write
from tiltyard.core.errors import TiltyardError, first_line, suggest
from tiltyard.core.settings import Settings
from tiltyard.core.storage import Damaged, read_record
from tiltyard.data.files.sources import read_file
from tiltyard.models.locate import read_json
from tiltyard.robot.settings import Rig

_STATE = "observation.state"
_ACTION = "action"
_INFO = "meta/info.json"
SIMULATION = "meta/tiltyard.json"
"""The record that `robot collect` adds to LeRobot's files."""
_TEMPLATE_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")  # Such as {episode_index:06d}.
_MAX_UNNAMED_JOINTS = 2**16

EpisodeMeta = dict[str, Any]
"""An episode's entry in `meta`."""


class Simulation(Settings):
    """How `robot collect` recorded a data set, so that its policy can be played in the same way."""

    rig: Rig
    tasks: dict[str, list[str]]
    """The sentences of each of the simulator's tasks."""


@dataclass
class Clip:
    """Where one camera's frames of one episode are."""

    path: Path
    locations: NDArray[Any]
    """For each frame, its time in a video in seconds, or its row of a Parquet file."""
    column: str | None = None
    """The Parquet file's column. None for a video."""


@dataclass
class RecordedEpisode:
    """One episode, with a state, an action and a sentence for each frame, and a clip for each camera."""

    number: int
    states: NDArray[np.float32]
    actions: NDArray[np.float32]
    sentences: list[str]
    clips: list[Clip]

    @cached_property
    def key(self) -> str:
        """A hash of the states and actions, which a copy under another number or with other cameras shares."""
        return sha256(self.states.tobytes() + self.actions.tobytes()).hexdigest()[:16]


def find_lerobot(path: Path, cameras: list[str] | None) -> Path | None:
    """Return the folder of a LeRobot data set, downloading a Hub id. Return None if `path` must mean a zarr store."""
    is_local = path.exists() or len(path.parts) != 2 or Path(path.parts[0]).exists() or path.suffix == ".zarr"
    if is_local:
        return path if (path / "meta").is_dir() else None
    name, _, revision = path.as_posix().partition("@")
    skipped = "*.mp4" if cameras == [] else None
    download = partial(snapshot_download, name, repo_type="dataset", revision=revision or None, ignore_patterns=skipped)
    try:
        return Path(download())
    except Exception as error:
        # The library falls back on its cache after some network errors only, and not after a proxy's.
        with suppress(Exception):
            return Path(download(local_files_only=True))
        if refusal := refused_write(error, constants.HF_HUB_CACHE):
            raise CannotWrite(
                f"The data set {path} cannot be written to the Hub's cache: {refusal.reason}. "
                "Make room or give permission there, or move it with HF_HOME."
            ) from error
        raise TiltyardError(
            f"{path} is not a folder, and did not download from the Hub ({first_line(error)}). "
            "Check the name and your connection; a private data set needs HF_TOKEN."
        ) from error


def short_name(camera: str) -> str:
    """Return a camera's name without LeRobot's prefix."""
    return camera.removeprefix("observation.images.")


@contextmanager
def clear_read_errors(path: Path) -> Iterator[None]:
    """Turn whatever a malformed file raises in the block into one error that names `path`."""
    try:
        yield
    except (OSError, ValueError, OverflowError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise TiltyardError(f"{path} cannot be read as LeRobot's: {reason}. Copy or download it again.") from error


class LeRobotDataset:
    """The episodes in a LeRobot folder. With no `cameras` named, every colour camera is used."""

    def __init__(self, folder: Path, cameras: list[str] | None) -> None:
        self.folder = folder
        self.info = read_json(folder / _INFO)
        with clear_read_errors(folder / _INFO):
            version = str(self.info["codebase_version"])
            self.features = self.info["features"]
            if not re.match(r"v?[23]\b", version):
                raise TiltyardError(f"{folder} is LeRobot {version[:20]}. Convert it to v2.1 or v3 with LeRobot.")
            self.is_v3 = version.lstrip("v")[0] == "3"
            self.fps = float(self.info["fps"])
            self.state_names = self._joint_names(_STATE)
            self.action_names = self._joint_names(_ACTION)
            self.cameras = self._choose_cameras(cameras)
            self.sentences = self._read_tasks()
            metas_by_file = defaultdict(list)
            for meta in self._read_episode_metas():
                metas_by_file[self._file_path("data_path", meta, "data")].append(meta)

        self.simulation = _read_simulation(folder / SIMULATION)
        self.episodes: list[RecordedEpisode] = []
        for path, metas in metas_by_file.items():
            with clear_read_errors(path):
                self.episodes += self._read_episodes(path, metas)
        if not self.episodes:
            raise TiltyardError(f"{folder} lists no episodes in meta. Record some, or copy it again.")
        total = self.info.get("total_episodes", len(self.episodes))
        if total != len(self.episodes):
            warn(f"{folder / _INFO} counts {total} episodes. The {len(self.episodes):,} that meta lists are read.")

    def _joint_names(self, key: str) -> list[str]:
        """Return the names of a feature's values, or their numbers if it does not name them all."""
        if key not in self.features:
            raise TiltyardError(f"{self.folder / _INFO} has no feature {key}. Give that name to the joints' column.")
        [size] = self.features[key]["shape"]
        names = self.features[key].get("names") or []
        if isinstance(names, dict):
            names = list(names.values())
        names = np.ravel(names).tolist()
        if len(names) != size:
            names = range(min(size, _MAX_UNNAMED_JOINTS))
        return [str(name) for name in names]

    def _choose_cameras(self, requested: list[str] | None) -> list[str]:
        """Return the feature keys of the colour cameras to use."""
        cameras = [key for key, feature in self.features.items() if feature["dtype"] in ("video", "image")]
        for key in self.features:
            if key not in cameras and short_name(key) != key:
                raise TiltyardError(f"{self.folder / _INFO}: {key} is a camera, so its dtype must be video or image.")
        depth = [key for key in cameras if _is_depth_map(self.features[key])]
        colour = {short_name(key): key for key in cameras if key not in depth}
        if requested is None:
            if depth:
                say(f"Depth is not used: {', '.join(depth)}.")
            return list(colour.values())
        for name in map(short_name, requested):
            if name not in colour:
                raise TiltyardError(f"{self.folder} has no colour camera {name!r}. {suggest(name, [*colour, 'none'])}")
        return [colour[short_name(name)] for name in requested]

    def _read_tasks(self) -> dict[int, str]:
        """Return the sentence of each task_index."""
        path = self.folder / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        with clear_read_errors(path):
            rows = pq.read_table(path).to_pylist() if self.is_v3 else _read_jsonl(path, "task_index")
            # v3 keeps the sentence as pandas' index, which may have no name.
            sentences = {int(row["task_index"]): row["task" if "task" in row else "__index_level_0__"] for row in rows}
            if len(sentences) < len(rows):
                raise ValueError("a task_index stands twice")
            return {number: " ".join(sentence.split()) or "no task" for number, sentence in sentences.items()}

    def _read_episode_metas(self) -> list[EpisodeMeta]:
        """Return the episodes that `meta` lists, in the order of their numbers."""
        path = self.folder / "meta" / ("episodes" if self.is_v3 else "episodes.jsonl")
        with clear_read_errors(path):
            rows = [] if self.is_v3 else _read_jsonl(path, "episode_index")
            for file in sorted(path.glob("*/[!.]*.parquet")):
                columns = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
                rows += pq.read_table(file, columns=columns).to_pylist()
            by_number = {int(row["episode_index"]): row | {"length": int(row["length"])} for row in rows}
            if len(by_number) < len(rows):
                raise ValueError("an episode_index stands twice")
            return [row | {"episode_index": number} for number, row in sorted(by_number.items())]

    def _file_path(self, template: str, meta: EpisodeMeta, prefix: str, camera: str = "") -> Path:
        """Fill in one of info.json's path templates for an episode. In v3, `prefix` selects the columns of `meta`."""
        fields = {"episode_index": meta["episode_index"], "video_key": camera}
        if self.is_v3:
            fields |= {name: meta[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            fields["episode_chunk"] = meta["episode_index"] // max(1, self.info["chunks_size"])

        def fill(match: re.Match[str]) -> str:
            name, digits = match.groups()
            return str(fields[name]).zfill(int(digits or 0))

        # str.format would let the template reach into objects.
        path = Path(_TEMPLATE_FIELD.sub(fill, self.info[template]))
        if path.is_absolute() or ".." in path.parts:
            raise TiltyardError(f"{self.folder / _INFO}: {template} leads out of the data set. Make it relative.")
        return self.folder / path

    def _read_episodes(self, path: Path, metas: list[EpisodeMeta]) -> Iterator[RecordedEpisode]:
        """Read and check the episodes in one Parquet file."""
        table = pq.read_table(path, columns=[_STATE, _ACTION, "timestamp", "episode_index", "task_index"])
        states = _to_matrix(table[_STATE], len(self.state_names))
        actions = _to_matrix(table[_ACTION], len(self.action_names))
        times = _to_vector(table["timestamp"])
        episode_numbers = _to_vector(table["episode_index"])
        task_numbers = _to_vector(table["task_index"])

        faults = {
            "a value is not finite": ~np.isfinite(np.column_stack([states, actions, times])).all(1),
            "its task_index is not among meta's tasks": ~np.isin(task_numbers, list(self.sentences)),
        }
        for fault, is_faulty in faults.items():
            if is_faulty.any():
                raise TiltyardError(f"{path}, row {is_faulty.argmax()}: {fault}. Mend it, or delete the episode.")
        is_listed = np.isin(episode_numbers, [meta["episode_index"] for meta in metas])
        if unlisted := int((~is_listed).sum()):
            warn(f"{path}: left out {counted(unlisted, 'row')} of episodes that meta does not list there.")

        for meta in metas:
            number = meta["episode_index"]
            rows = np.flatnonzero(episode_numbers == number)
            rows = rows[np.argsort(times[rows], kind="stable")]
            if not len(rows) or len(rows) != meta["length"]:
                raise ValueError(f"episode {number} has {len(rows)} rows, and meta says {meta['length']}")
            is_gap = abs(np.diff(times[rows]) * self.fps - 1) > 0.5
            if is_gap.any():
                raise TiltyardError(
                    f"{path}, row {rows[is_gap.argmax() + 1]}: the timestamp is not 1/{self.fps:g} s after the last. "
                    f"Check fps in {_INFO}, or delete episode {number}."
                )
            clips = [self._clip(camera, meta, path, rows, times[rows]) for camera in self.cameras]
            sentences = [self.sentences[task] for task in task_numbers[rows]]
            yield RecordedEpisode(number, states[rows], actions[rows], sentences, clips)

    def _clip(self, camera: str, meta: EpisodeMeta, parquet: Path, rows: NDArray[Any], times: NDArray[Any]) -> Clip:
        if self.features[camera]["dtype"] == "image":
            return Clip(parquet, rows, column=camera)
        with clear_read_errors(self.folder / "meta"):
            # In v3, episodes follow each other in one video.
            start = meta[f"videos/{camera}/from_timestamp"] if self.is_v3 else 0
            return Clip(self._file_path("video_path", meta, f"videos/{camera}", camera), start + times)


def _read_simulation(path: Path) -> Simulation | None:
    if not path.exists():
        return None
    try:
        record = read_record(path)
    except Damaged as error:
        raise Damaged(f"{path} is damaged. Restore it, or delete it to train without the simulator.") from error
    del record["format_version"]
    return Simulation.parse(record, str(path))


def _is_depth_map(feature: dict[str, Any]) -> bool:
    """Return whether a camera holds depth. LeRobot reads the first key, and the other two in older data sets."""
    info = feature.get("info") or {}
    video_info = feature.get("video_info") or {}
    marked = info.get("is_depth_map") or info.get("video.is_depth_map") or video_info.get("video.is_depth_map")
    return bool(marked) or 3 not in feature["shape"]


def _read_jsonl(path: Path, column: str) -> list[dict[str, Any]]:
    records = list(read_file(path, [column]))
    for record in records:
        if record.fault:
            raise TiltyardError(f"{record.where}: {record.fault}. Mend the line, or download the file again.")
    return [dict(record.fields) for record in records]


def _to_matrix(column: Any, width: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Return an Arrow column of lists, or of scalars, as (rows, width)."""
    values = column.combine_chunks()
    if hasattr(values.type, "value_type"):
        lengths = values.value_lengths().fill_null(0).to_numpy()
        values = values.flatten()
    else:
        lengths = np.ones(len(column), int)
    is_wrong = lengths != width
    if is_wrong.any():
        raise ValueError(f"row {is_wrong.argmax()} does not hold the {width} values that {_INFO} names")
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype).reshape(-1, width)


def _to_vector(column: Any) -> NDArray[np.float64]:
    return _to_matrix(column, width=1, dtype=np.float64)[:, 0]
