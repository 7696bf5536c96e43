"""A LeRobot data set, v2.1 or v3, as a list of checked episodes. Its pictures stay on disk."""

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
from tiltyard.data.files.sources import read_file
from tiltyard.models.locate import read_json

STATE, ACTION = "observation.state", "action"
_INFO = "meta/info.json"
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


@dataclass
class Clip:
    """One camera's view of an episode: the seconds at which a video shows its frames, or its rows of a Parquet file."""

    path: Path
    at: NDArray[Any]
    column: str | None = None


@dataclass
class RecordedEpisode:
    number: int
    states: NDArray[np.float32]
    actions: NDArray[np.float32]
    sentences: list[str]
    """One for each frame."""
    clips: list[Clip]

    @cached_property
    def key(self) -> str:
        """The same for a copy of the episode under another number, or with other cameras."""
        return sha256(self.states.tobytes() + self.actions.tobytes()).hexdigest()[:16]


def find_lerobot(path: Path, cameras: list[str] | None) -> Path | None:
    """None if `path` can only be meant as a zarr store."""
    if path.exists() or len(path.parts) != 2 or Path(path.parts[0]).exists() or path.suffix == ".zarr":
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
    return camera.removeprefix("observation.images.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise TiltyardError(f"{path} cannot be read as LeRobot's: {reason}. Copy or download it again.") from error


class LeRobotDataset:
    def __init__(self, folder: Path, cameras: list[str] | None) -> None:
        """With no `cameras` named, every colour camera is used."""
        self.folder, self.info = folder, read_json(folder / _INFO)
        with reading(folder / _INFO):
            version, self.features = str(self.info["codebase_version"]), self.info["features"]
            if not re.match(r"v?[23]\b", version):
                raise TiltyardError(f"{folder} is LeRobot {version[:20]}. Convert it to v2.1 or v3 with LeRobot.")
            self.is_v3, self.fps = version.lstrip("v")[0] == "3", float(self.info["fps"])
            self.state, self.action = self._names(STATE), self._names(ACTION)
            self.cameras = self._chosen(cameras)
            self.sentences, files = self._tasks(), defaultdict(list)
            for listed in self._listed():
                files[self._path("data_path", listed, "data")].append(listed)
        self.episodes = [episode for path, listed in files.items() for episode in self._read(path, listed)]
        if not self.episodes:
            raise TiltyardError(f"{folder} lists no episodes in meta. Record some, or copy it again.")
        if len(self.episodes) != (total := self.info.get("total_episodes", len(self.episodes))):
            warn(f"{folder / _INFO} counts {total} episodes. The {len(self.episodes):,} that meta lists are read.")

    def _names(self, key: str) -> list[str]:
        if key not in self.features:
            raise TiltyardError(f"{self.folder / _INFO} has no feature {key}. Give that name to the joints' column.")
        [size], names = self.features[key]["shape"], self.features[key].get("names")
        names = np.ravel(list(names.values()) if isinstance(names, dict) else names or []).tolist()
        return list(map(str, names if len(names) == size else range(min(size, 2**16))))

    def _chosen(self, wanted: list[str] | None) -> list[str]:
        seeing = {key: one for key, one in self.features.items() if one["dtype"] in ("video", "image")}
        for key in (key for key in self.features if key not in seeing and short_name(key) != key):
            raise TiltyardError(f"{self.folder / _INFO}: {key} is a camera, so its dtype must be video or image.")
        depth = [key for key, feature in seeing.items() if _is_depth_map(feature)]
        known = {short_name(key): key for key in seeing if key not in depth}
        if wanted is None:
            if depth:
                say(f"Depth is not used: {', '.join(depth)}.")
            return list(known.values())
        for name in map(short_name, wanted):
            if name not in known:
                raise TiltyardError(f"{self.folder} has no colour camera {name!r}. {suggest(name, [*known, 'none'])}")
        return [known[short_name(name)] for name in wanted]

    def _tasks(self) -> dict[int, str]:
        with reading(path := self.folder / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")):
            # v3 keeps the sentence as pandas' index, which may have no name.
            rows = pq.read_table(path).to_pylist() if self.is_v3 else _lines(path, "task_index")
            said = {int(row["task_index"]): row["task" if "task" in row else "__index_level_0__"] for row in rows}
            if len(said) < len(rows):
                raise ValueError("a task_index stands twice")
            return {number: " ".join(sentence.split()) or "no task" for number, sentence in said.items()}

    def _listed(self) -> list[dict[str, Any]]:
        with reading(path := self.folder / "meta" / ("episodes" if self.is_v3 else "episodes.jsonl")):
            rows = [] if self.is_v3 else _lines(path, "episode_index")
            for file in sorted(path.glob("*/[!.]*.parquet")):
                columns = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
                rows += pq.read_table(file, columns=columns).to_pylist()
            listed = {int(row["episode_index"]): row | {"length": int(row["length"])} for row in rows}
            if len(listed) < len(rows):
                raise ValueError("an episode_index stands twice")
            return [row | {"episode_index": number} for number, row in sorted(listed.items())]

    def _path(self, template: str, listed: dict[str, Any], part: str, camera: str = "") -> Path:
        """str.format would let the template reach into objects."""
        fields = {"episode_index": listed["episode_index"], "video_key": camera}
        if self.is_v3:
            fields |= {name: listed[f"{part}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            fields["episode_chunk"] = listed["episode_index"] // max(1, self.info["chunks_size"])
        path = Path(_FIELD.sub(lambda one: str(fields[one[1]]).zfill(int(one[2] or 0)), self.info[template]))
        if path.is_absolute() or ".." in path.parts:
            raise TiltyardError(f"{self.folder / _INFO}: {template} leads out of the data set. Make it relative.")
        return self.folder / path

    def _read(self, path: Path, episodes: list[dict[str, Any]]) -> Iterator[RecordedEpisode]:
        with reading(path):
            table = pq.read_table(path, columns=[STATE, ACTION, "timestamp", "episode_index", "task_index"])
            states, actions = _matrix(table[STATE], len(self.state)), _matrix(table[ACTION], len(self.action))
            times, numbers, tasks = (_matrix(table[name], 1, np.float64)[:, 0] for name in table.column_names[2:])
            for fault, rows in (
                ("a value is not finite", ~np.isfinite(np.column_stack([states, actions, times])).all(1)),
                ("its task_index is not among meta's tasks", ~np.isin(tasks, list(self.sentences))),
            ):
                if rows.any():
                    raise TiltyardError(f"{path}, row {rows.argmax()}: {fault}. Mend it, or delete the episode.")
            if unlisted := int((~np.isin(numbers, [one["episode_index"] for one in episodes])).sum()):
                warn(f"{path}: left out {counted(unlisted, 'row')} of episodes that meta does not list there.")
            for listed in episodes:
                rows = np.flatnonzero(numbers == (number := listed["episode_index"]))
                rows = rows[np.argsort(times[rows], kind="stable")]
                if not len(rows) or len(rows) != listed["length"]:
                    raise ValueError(f"episode {number} has {len(rows)} rows, and meta says {listed['length']}")
                if (gaps := abs(np.diff(times[rows]) * self.fps - 1) > 0.5).any():
                    raise TiltyardError(
                        f"{path}, row {rows[gaps.argmax() + 1]}: the timestamp is not 1/{self.fps:g} s after the last. "
                        f"Check fps in {_INFO}, or delete episode {number}."
                    )
                clips = [self._clip(camera, listed, path, rows, times[rows]) for camera in self.cameras]
                yield RecordedEpisode(
                    number, states[rows], actions[rows], [self.sentences[one] for one in tasks[rows]], clips
                )

    def _clip(self, camera: str, listed: dict[str, Any], table: Path, rows: NDArray[Any], times: NDArray[Any]) -> Clip:
        if self.features[camera]["dtype"] == "image":
            return Clip(table, rows, camera)
        with reading(self.folder / "meta"):
            # In v3, episodes follow each other in one video.
            start = listed[f"videos/{camera}/from_timestamp"] if self.is_v3 else 0
            return Clip(self._path("video_path", listed, f"videos/{camera}", camera), start + times)


def _is_depth_map(feature: dict[str, Any]) -> bool:
    """Return whether a camera holds depth. LeRobot reads the first key, and the other two in older data sets."""
    info = feature.get("info") or {}
    video_info = feature.get("video_info") or {}
    marked = info.get("is_depth_map") or info.get("video.is_depth_map") or video_info.get("video.is_depth_map")
    return bool(marked) or 3 not in feature["shape"]


def _lines(path: Path, column: str) -> list[dict[str, Any]]:
    records = list(read_file(path, [column]))
    for record in (record for record in records if record.fault):
        raise TiltyardError(f"{record.where}: {record.fault}. Mend the line, or download the file again.")
    return [dict(record.fields) for record in records]


def _matrix(column: Any, width: int, kind: Any = np.float32) -> NDArray[Any]:
    values = column.combine_chunks()
    if nested := hasattr(values.type, "value_type"):
        lengths, values = values.value_lengths().fill_null(0).to_numpy(), values.flatten()
    if (wrong := (lengths if nested else np.ones(len(column), int)) != width).any():
        raise ValueError(f"row {wrong.argmax()} does not hold the {width} values that {_INFO} names")
    return np.asarray(values.to_numpy(zero_copy_only=False), kind).reshape(-1, width)
