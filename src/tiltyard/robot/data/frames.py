"""The frames of LeRobot clips, decoded and resized once into a cache. To seek in a video for each row is far slower."""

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

from tiltyard.core import safe_files
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import digest, file_hash
from tiltyard.robot.data.lerobot import Clip, clear_read_errors
from tiltyard.robot.policy.views import resize_square

# Raise it when a change here would give other pixels.
_CACHE_VERSION = 1
# How far from a row's timestamp its frame may be, as a share of a frame's duration.
_TIME_TOLERANCE = 0.25


def cached_frames(clips: Sequence[Clip], fps: float, size: int) -> list[Path]:
    """Return, for each clip, a .npy file of uint8 (frames, 3, size, size) that is named by its content."""
    file_hashes = {}
    for path in dict.fromkeys(clip.path for clip in clips):
        with clear_read_errors(path):
            file_hashes[path] = file_hash(path)
    folder = Path(cached_assets_path("tiltyard", "frames", ""))

    def ensure_cached(clip: Clip) -> Path:
        name = digest(_CACHE_VERSION, file_hashes[clip.path], clip.column, clip.locations.tolist(), size)
        path = folder / f"{name}.npy"
        if not path.exists() or path.stat().st_size < len(clip.locations) * 3 * size**2:
            with clear_read_errors(clip.path):
                images = _parquet_frames(clip) if clip.column else _video_frames(clip, fps)
                frames = [resize_square(torch.tensor(image).permute(2, 0, 1), size).numpy() for image in images]
            buffer = io.BytesIO()
            np.save(buffer, np.ascontiguousarray(frames), allow_pickle=False)
            safe_files.put(path, buffer.getvalue(), None)
        return path

    paths = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("reading images", len(clips)) as advance:
        for path in pool.map(ensure_cached, clips):
            paths.append(path)
            advance()
    return paths


def _video_frames(clip: Clip, fps: float) -> Iterator[NDArray[Any]]:
    """Yield the frame (H, W, 3) that a video shows at each of the clip's times."""
    av = require("av", "robot")
    tolerance = _TIME_TOLERANCE / fps
    try:
        # The format is fixed, since a playlist in a video's place would have FFmpeg fetch what it names.
        with clip.path.open("rb") as file, av.open(file, format="mp4") as video:
            stream = video.streams.video[0]
            video.seek(int(max(0, clip.locations[0] - tolerance) / stream.time_base), stream=stream)
            decoded = video.decode(stream)
            for second in clip.locations:
                frame = next((frame for frame in decoded if frame.time >= second - tolerance), None)
                if frame is None or frame.time > second + tolerance:
                    raise TiltyardError(
                        f"{clip.path} has no frame at {second:.3f} s, where a row needs one. "
                        "Download it again, or delete its episode."
                    )
                yield frame.to_ndarray(format="rgb24")
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def _parquet_frames(clip: Clip) -> Iterator[NDArray[Any]]:
    """Yield the image (H, W, 3) in each of the clip's rows, reading only the row groups that hold them."""
    pillow = require("PIL.Image", "robot")
    file = pq.ParquetFile(clip.path)
    group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    group_starts = np.cumsum([0, *group_sizes])
    first, last = np.searchsorted(group_starts, [clip.locations.min(), clip.locations.max()], side="right") - 1
    cells = file.read_row_groups(range(first, last + 1), [clip.column])[0]
    for row in clip.locations - group_starts[first]:
        encoded = io.BytesIO(cells[row]["bytes"].as_py())
        yield np.asarray(pillow.open(encoded, formats=("PNG", "JPEG")).convert("RGB"))
