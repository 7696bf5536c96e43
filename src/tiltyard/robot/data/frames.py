"""A clip's frames, decoded and shrunk once into a cache. To seek in a video for each row would be far slower."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from tiltyard.core import owned
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import digest, file_hash
from tiltyard.robot.data.lerobot import Clip, reading
from tiltyard.robot.policy.views import shrunk

# Raise it when a change here would give other pixels.
_FORMAT = 1
# Of a frame's duration: how far from a row's timestamp its frame may be.
_SLACK = 0.25


def cached_frames(clips: Sequence[Clip], fps: float, size: int) -> list[Path]:
    """For each clip, a .npy of uint8 (frames, 3, size, size) that is named by its content."""
    hashes = {}
    for path in dict.fromkeys(clip.path for clip in clips):
        with reading(path):
            hashes[path] = file_hash(path)
    folder, found = Path(cached_assets_path("tiltyard", "frames", "")), []

    def kept(clip: Clip) -> Path:
        path = folder / f"{digest(_FORMAT, hashes[clip.path], clip.column, clip.at.tolist(), size)}.npy"
        if not path.exists() or path.stat().st_size < len(clip.at) * 3 * size**2:
            with reading(clip.path):
                pictures = _embedded(clip) if clip.column else _filmed(clip, fps)
                frames = [shrunk(torch.tensor(picture).permute(2, 0, 1), size).numpy() for picture in pictures]
            np.save(stored := io.BytesIO(), np.ascontiguousarray(frames), allow_pickle=False)
            owned.put(path, stored.getvalue(), None)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("reading pictures", len(clips)) as advance:
        for path in pool.map(kept, clips):
            found.append(path)
            advance()
    return found


def _filmed(clip: Clip, fps: float) -> Iterator[NDArray[Any]]:
    av, slack = require("av", "robot"), _SLACK / fps
    try:
        # The format is fixed, since a playlist in a video's place would have FFmpeg fetch what it names.
        with clip.path.open("rb") as file, av.open(file, format="mp4") as video:
            stream = video.streams.video[0]
            video.seek(int(max(0, clip.at[0] - slack) / stream.time_base), stream=stream)
            frames = video.decode(stream)
            for second in clip.at:
                frame = next((one for one in frames if one.time >= second - slack), None)
                if frame is None or frame.time > second + slack:
                    raise TiltyardError(
                        f"{clip.path} has no frame at {second:.3f} s, where a row needs one. "
                        "Download it again, or delete its episode."
                    )
                yield frame.to_ndarray(format="rgb24")
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def _embedded(clip: Clip) -> Iterator[NDArray[Any]]:
    image, file = require("PIL.Image", "robot"), pq.ParquetFile(clip.path)
    starts = np.cumsum([0, *(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))])
    first, last = np.searchsorted(starts, [clip.at.min(), clip.at.max()], "right") - 1
    cells = file.read_row_groups(range(first, last + 1), [clip.column])[0]
    for row in clip.at - starts[first]:
        yield np.asarray(image.open(io.BytesIO(cells[row]["bytes"].as_py()), formats=("PNG", "JPEG")).convert("RGB"))
