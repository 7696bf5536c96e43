"""A zarr store of demonstrations with gripper poses. docs/robot.md lists its arrays.

The store is checked before a model loads. Poses, labels and calibration are read into memory at once, and images stay
on disk until they are asked for.
"""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.core.hashing import digest
from tiltyard.robot.data.attributes import StoreAttributes, resolve_attributes
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.policy.network import Layout
from tiltyard.robot.policy.poses import POSE_WIDTHS, has_non_unit_quaternion, read_poses
from tiltyard.robot.settings import ModelSettings, RotationFormat

_HASHED_IMAGES = 16
_NOT_FINITE = "a value is not finite. Mend the row, or drop it"


class ZarrStore:
    """The rows of a store, checked and ready to train on.

    Decoded images are cached up to `cache_bytes`. None is ever evicted: rows come shuffled, so that would gain nothing.
    """

    in_memory: dict[str, Tensor]
    """Every array that training reads but the images, each with a first axis of rows."""
    task_ids: Tensor
    sentences: list[list[str]]
    """For each row, the sentences to choose from."""

    def __init__(
        self,
        path: Path,
        instructions: Instructions,
        settings: ModelSettings,
        dataset: str | None,
        cache_bytes: float = 0,
    ) -> None:
        self.path = path.expanduser()
        self.free_cache_bytes = cache_bytes
        self._cache: dict[int, dict[str, Tensor]] = {}
        self._lock = threading.Lock()
        zarr = require("zarr", "robot")
        try:
            self._group = zarr.open_group(self.path, mode="r")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise TiltyardError(f"{path} is not a zarr group. Name a store, such as data/train.zarr.") from error
        stored = {key: value for key, value in self._group.attrs.items() if key in StoreAttributes.model_fields}
        attributes = resolve_attributes(StoreAttributes.parse(stored, f"{path}, attributes"), dataset)
        self.tasks = attributes.tasks or instructions.tasks

        rgb = self._open_array("rgb", "rows", "cameras", 3, "height", "width")
        self.size, views, _, height, width = rgb.shape
        if rgb.dtype != np.uint8 or not self.size:
            raise TiltyardError(f"{path}: rgb must hold rows of uint8. It holds {self.size} of {rgb.dtype}.")
        self.cameras = attributes.camera_indices or list(range(views))
        if not set(self.cameras) <= set(range(views)):
            raise TiltyardError(f"{path}: rgb has {views} cameras, and {self.cameras} are asked for. Check --dataset.")

        self._images = {"rgb": rgb}
        self.in_memory = {}
        if settings.model_type == "denoise3d" and "pcd" in self._group:
            self._images["pcd"] = self._open_array("pcd", self.size, views, 3, height, width)
        elif settings.model_type == "denoise3d":
            self._images["depth"] = self._open_array("depth", self.size, views, height, width)
            self._load_calibration(views)
        self._check_image_files()
        self._load_poses(settings, attributes.rotation_format or settings.rotation_format)
        sentences_by_task = self._load_labels(instructions)
        self.valid = self.in_memory["valid"]
        self.layout = Layout(
            cameras=len(self.cameras), steps=self.valid.shape[1], instructions=sentences_by_task, rig=attributes.rig
        )

    def __len__(self) -> int:
        return int(self.size)

    def read(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Return copies of all the arrays of some rows. Any thread may call this."""
        images_by_row = {row: self._cache[row] for row in rows if row in self._cache}
        missing = sorted(set(rows) - images_by_row.keys())
        if missing:
            images_by_row |= self._decode_and_cache(missing)
        images = {name: torch.stack([images_by_row[row][name] for row in rows]) for name in self._images}
        return images | {name: array[list(rows)] for name, array in self.in_memory.items()}

    def fingerprint(self) -> str:
        """Return a hash of every pose, label and sentence, and of some images.

        The named data sets are too large to read all their images.
        """
        rows = np.linspace(0, self.size - 1, _HASHED_IMAGES).astype(int).tolist()
        arrays = [*self.in_memory.values(), self.task_ids, *(self._decode(name, rows) for name in self._images)]
        return digest([hashlib.sha256(array.numpy().tobytes()).hexdigest() for array in arrays], self.sentences)

    def _load_calibration(self, views: int) -> None:
        for name, side in (("intrinsics", 3), ("extrinsics", 4)):
            matrices = self._load_array(name, views, side, side)[:, self.cameras]
            # Only the rotation of an extrinsic matrix is read, beside its translation.
            is_singular = matrices[..., :3, :3].det().abs() < 1e-6
            self._refuse_rows(name, is_singular, "the matrix is singular. Calibrate it")
            self.in_memory[name] = matrices

    def _check_image_files(self) -> None:
        """Refuse a store that lacks a chunk, as an unfinished copy does. zarr would silently read it as zeros."""
        for name, array in self._images.items():
            rows_per_file = (array.shards or array.chunks)[0]
            file_count = -(-self.size // rows_per_file)
            other_axes = (0,) * (array.ndim - 1)
            keys = (array.metadata.encode_chunk_key((index, *other_axes)) for index in range(file_count))
            file_is_absent = torch.tensor([not (self.path / name / key).exists() for key in keys])
            row_is_absent = file_is_absent.repeat_interleave(rows_per_file)[: self.size]
            self._refuse_rows(name, row_is_absent, "the image is missing or all zeros. Copy it again, or drop the row")

    def _load_poses(self, settings: ModelSettings, rotation_format: RotationFormat) -> None:
        """Load the recent poses, the action steps that the policy predicts, and which of those steps are valid."""
        pose_width = POSE_WIDTHS[rotation_format]
        steps = self._open_array("action", self.size, "steps", "arms", pose_width).shape[1]
        predicted_steps = 1 if settings.keypose_only else steps
        valid = self._load_array("valid", steps) > 0 if "valid" in self._group else torch.ones(self.size, steps).bool()
        has_gap = ~valid[:, :1] | (valid[:, 1:] > valid[:, :-1]).any(1, keepdim=True)
        self._refuse_rows("valid", has_gap, "it must begin with true, and stay false once it is false")
        self.in_memory["valid"] = valid[:, :predicted_steps]

        history = self._load_array("proprioception", "steps", "arms", pose_width, check_finite=False)
        self._check_poses("proprioception", history, settings, rotation_format)
        self.in_memory["proprioception"] = read_poses(history, rotation_format)

        names = ["action"]
        # A trajectory's last stored delta does not lead from the current pose to the keypose.
        if settings.relative_action and "rel_action" in self._group and predicted_steps == steps:
            names.append("rel_action")
        # The last valid step replaces the padding, which could reach other steps by attention, or stretch the bounds.
        source_steps = torch.arange(steps).minimum(valid.sum(1, keepdim=True) - 1)[..., None, None]
        for name in names:
            poses = self._load_array(name, steps, "arms", pose_width, check_finite=False)
            poses = poses.take_along_dim(source_steps, 1)
            self._check_poses(name, poses, settings, rotation_format)
            self.in_memory[name] = read_poses(poses[:, -predicted_steps:], rotation_format)

        if history.shape[1] < settings.num_history:
            raise TiltyardError(
                f"{self.path}: proprioception holds {history.shape[1]} poses a row. Lower --num_history to that."
            )

    def _check_poses(self, name: str, poses: Tensor, settings: ModelSettings, rotation_format: RotationFormat) -> None:
        if poses.shape[2] != settings.arms:
            raise TiltyardError(
                f"{self.path}: {name} has an arm count of {poses.shape[2]} in every row, and bimanual is "
                f"{str(settings.bimanual).lower()}. Pass --bimanual true for two arms, and false for one."
            )
        self._refuse_rows(name, ~poses.isfinite(), _NOT_FINITE)
        reason = f"the quaternion's length is not 1. Check that poses are {rotation_format}"
        self._refuse_rows(name, has_non_unit_quaternion(poses), reason)

    def _load_labels(self, instructions: Instructions) -> dict[str, list[str]]:
        """Set each row's task and sentences. Return all the sentences of each task that has rows."""
        self.task_ids = self._load_array("task_id").long()
        is_unknown = (self.task_ids < 0) | (self.task_ids >= len(self.tasks))
        reason = f"there are only {len(self.tasks)} tasks. Check --dataset, or the attributes"
        self._refuse_rows("task_id", is_unknown, reason)
        if "variation" in self._group:
            variations = self._load_array("variation").long()
        else:
            variations = torch.zeros_like(self.task_ids)

        labels = list(zip(self.task_ids.tolist(), variations.tolist(), strict=True))
        by_label = {
            (task_id, variation): instructions.sentences(self.tasks[task_id], variation)
            for task_id, variation in sorted(set(labels))
        }
        self.sentences = [by_label[label] for label in labels]
        return {self.tasks[task_id]: instructions.sentences(self.tasks[task_id]) for task_id, _ in by_label}

    def _open_array(self, name: str, *shape: int | str) -> Any:
        """Return a zarr array, unread, after checking its shape and type. A word in `shape` stands for any length."""
        array = self._group.get(name)
        if not hasattr(array, "shape"):
            raise TiltyardError(f"{self.path} has no array {name!r}. It has: {', '.join(sorted(self._group))}.")
        fits = array.ndim == len(shape) and all(
            isinstance(expected, str) or length == expected for expected, length in zip(shape, array.shape, strict=True)
        )
        if not fits or 0 in array.shape[1:] or array.dtype.kind not in "biuf":
            raise TiltyardError(
                f"{self.path}: {name} holds {array.dtype} of shape {array.shape}. "
                f"It must hold numbers of shape ({', '.join(map(str, shape))})."
            )
        if name in ("depth", "pcd") and array.dtype.kind != "f":
            raise TiltyardError(f"{self.path}: {name} holds {array.dtype}. Convert it to metres, as floats.")
        return array

    def _load_array(self, name: str, *row_shape: int | str, check_finite: bool = True) -> Tensor:
        """Read a whole array as float32."""
        array = self._open_array(name, self.size, *row_shape)
        try:
            values = torch.from_numpy(array[:].astype(np.float32))
        except (OSError, RuntimeError, ValueError) as error:
            raise TiltyardError(f"{self.path}: {name} is damaged ({first_line(error)}). Copy it again.") from error
        if check_finite:
            self._refuse_rows(name, ~values.isfinite(), _NOT_FINITE)
        return values

    def _decode_and_cache(self, rows: list[int]) -> dict[int, dict[str, Tensor]]:
        arrays = {name: self._decode(name, rows) for name in self._images}
        images_by_row = {row: {name: array[index] for name, array in arrays.items()} for index, row in enumerate(rows)}
        size = sum(array.nbytes for array in arrays.values())
        with self._lock:
            if size <= self.free_cache_bytes:
                self.free_cache_bytes -= size
                self._cache.update(images_by_row)
        return images_by_row

    def _decode(self, name: str, rows: list[int]) -> Tensor:
        """Read some rows of an array of images, from the cameras in use."""
        try:
            return torch.from_numpy(self._images[name].oindex[rows, self.cameras])
        except (OSError, RuntimeError, ValueError) as error:
            if len(rows) > 1:  # Read each row alone, so that the error names the damaged one.
                for row in rows:
                    self._decode(name, [row])
            raise TiltyardError(
                f"{self.path}: {name}, row {rows[0]} is damaged ({first_line(error)}). Copy the store again."
            ) from error

    def _refuse_rows(self, name: str, is_faulty: Tensor, reason: str) -> None:
        """Raise an error that names the first row in which `is_faulty` (rows, ...) is true anywhere, if any."""
        rows = is_faulty.reshape(self.size, -1).any(1).nonzero().flatten().tolist()
        if rows:
            more = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
            raise TiltyardError(f"{self.path}: {name}, row {rows[0]}{more}: {reason}.")
