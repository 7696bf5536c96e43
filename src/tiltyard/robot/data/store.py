"""A zarr store of demonstrations, checked whole before a model loads. Images stay on disk until they are asked for."""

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
from tiltyard.robot.data.attributes import StoreAttributes, describe
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.policy.network import Layout
from tiltyard.robot.policy.poses import WIDTHS, not_unit, read_poses
from tiltyard.robot.settings import ModelSettings

_HASHED_IMAGES = 16
_NOT_FINITE = "a value is not finite. Mend the row, or drop it"


class ZarrStore:
    def __init__(
        self, path: Path, instructions: Instructions, settings: ModelSettings, dataset: str | None, room: float = 0
    ) -> None:
        """`room` is the bytes of decoded images to keep. Rows come shuffled, so evicting one would gain nothing."""
        self.path, self.room = path.expanduser(), room
        self._kept: dict[int, dict[str, Tensor]] = {}
        self._lock = threading.Lock()
        zarr = require("zarr", "robot")
        try:
            self._group = zarr.open_group(self.path, mode="r")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise TiltyardError(f"{path} is not a zarr group. Name a store, such as data/train.zarr.") from error
        own = {key: value for key, value in self._group.attrs.items() if key in StoreAttributes.model_fields}
        described = describe(StoreAttributes.parse(own, f"{path}, attributes"), dataset)
        self.tasks, self.rig = described.tasks or instructions.tasks, described.rig

        self.size, views, _, height, width = self._array("rgb", "rows", "cameras", 3, "height", "width").shape
        if self._group["rgb"].dtype != np.uint8 or not self.size:
            raise TiltyardError(
                f"{path}: rgb must hold rows of uint8. It holds {self.size} of {self._group['rgb'].dtype}."
            )
        self.cameras = described.camera_indices or list(range(views))
        if not set(self.cameras) <= set(range(views)):
            raise TiltyardError(f"{path}: rgb has {views} cameras, and {self.cameras} are asked for. Check --dataset.")
        self._images = {"rgb": self._group["rgb"]}
        self.small: dict[str, Tensor] = {}
        if settings.model_type == "denoise3d" and "pcd" in self._group:
            self._images["pcd"] = self._array("pcd", self.size, views, 3, height, width)
        elif settings.model_type == "denoise3d":
            self._images["depth"] = self._array("depth", self.size, views, height, width)
            for name, side in (("intrinsics", 3), ("extrinsics", 4)):
                self.small[name] = self._whole(name, views, side, side)[:, self.cameras]
                # Only the rotation of an extrinsic matrix is read, beside its translation.
                self._refuse(
                    name, self.small[name][..., :3, :3].det().abs() < 1e-6, "the matrix is singular. Calibrate it"
                )
        self._check_files()
        self._read_poses(settings, described)
        self._read_labels(instructions)
        self.valid = self.small["valid"]
        steps = self.valid.shape[1]
        self.layout = Layout(cameras=len(self.cameras), steps=steps, instructions=self.instructions, rig=self.rig)

    def __len__(self) -> int:
        return int(self.size)

    def read(self, rows: Sequence[int]) -> dict[str, Tensor]:
        found = {row: self._kept[row] for row in rows if row in self._kept}
        if missing := sorted(set(rows) - found.keys()):
            arrays = {name: self._decoded(name, missing) for name in self._images}
            fresh = {row: {name: array[at] for name, array in arrays.items()} for at, row in enumerate(missing)}
            found |= fresh
            with self._lock:
                if (size := sum(array.nbytes for array in arrays.values())) <= self.room:
                    self.room -= size
                    self._kept.update(fresh)
        images = {name: torch.stack([found[row][name] for row in rows]) for name in self._images}
        return images | {name: array[list(rows)] for name, array in self.small.items()}

    def fingerprint(self) -> str:
        """Of every pose, label and sentence, but only of some images: the named data sets are too large to read."""
        rows = np.linspace(0, self.size - 1, _HASHED_IMAGES).astype(int).tolist()
        arrays = [*self.small.values(), self.task_ids, *(self._decoded(name, rows) for name in self._images)]
        return digest([hashlib.sha256(array.numpy().tobytes()).hexdigest() for array in arrays], self.sentences)

    def _read_poses(self, settings: ModelSettings, described: StoreAttributes) -> None:
        spelling = described.rotation_format or settings.rotation_format
        steps = self._array("action", self.size, "steps", "arms", WIDTHS[spelling]).shape[1]
        valid = self._whole("valid", steps) > 0 if "valid" in self._group else torch.ones(self.size, steps).bool()
        gaps = ~valid[:, :1] | (valid[:, 1:] > valid[:, :-1]).any(1, keepdim=True)
        self._refuse("valid", gaps, "it must begin with true, and stay false once it is false")
        # The last valid step replaces the padding, which could reach other steps by attention, or stretch the bounds.
        order = torch.arange(steps).minimum(valid.sum(1, keepdim=True) - 1)[..., None, None]
        kept = 1 if settings.keypose_only else steps
        self.small["valid"] = valid[:, :kept]
        # A trajectory's last stored change does not lead from the current pose to the keypose.
        changes = settings.relative_action and "rel_action" in self._group and kept == steps
        for name in ("proprioception", "action", *["rel_action"] * changes):
            history = name == "proprioception"
            poses = self._whole(name, "steps" if history else steps, "arms", WIDTHS[spelling], finite=False)
            poses = poses if history else poses.take_along_dim(order, 1)
            if poses.shape[2] != settings.arms:
                raise TiltyardError(
                    f"{self.path}: {name} has an arm count of {poses.shape[2]} in every row, and bimanual is "
                    f"{str(settings.bimanual).lower()}. Pass --bimanual true for two arms, and false for one."
                )
            self._refuse(name, ~poses.isfinite(), _NOT_FINITE)
            self._refuse(name, not_unit(poses), f"the quaternion's length is not 1. Check that poses are {spelling}")
            self.small[name] = read_poses(poses if history else poses[:, -kept:], spelling)
        if (stored := self.small["proprioception"].shape[1]) < settings.num_history:
            raise TiltyardError(f"{self.path}: proprioception holds {stored} poses a row. Lower --num_history to that.")

    def _check_files(self) -> None:
        """zarr reads a chunk that an unfinished copy lacks as zeros, without a word."""
        for name, array in self._images.items():
            rows, rest = (array.shards or array.chunks)[0], (0,) * (array.ndim - 1)
            keys = (array.metadata.encode_chunk_key((at, *rest)) for at in range(-(-self.size // rows)))
            absent = torch.tensor([not (self.path / name / key).exists() for key in keys]).repeat_interleave(rows)
            self._refuse(name, absent[: self.size], "the image is missing or all zeros. Copy it again, or drop the row")

    def _read_labels(self, instructions: Instructions) -> None:
        self.task_ids = self._whole("task_id").long()
        unknown = (self.task_ids < 0) | (self.task_ids >= len(self.tasks))
        self._refuse("task_id", unknown, f"there are only {len(self.tasks)} tasks. Check --dataset, or the attributes")
        variations = self._whole("variation").long() if "variation" in self._group else torch.zeros_like(self.task_ids)
        self.labels = list(zip(self.task_ids.tolist(), variations.tolist(), strict=True))
        said = {label: instructions.sentences(self.tasks[label[0]], label[1]) for label in sorted(set(self.labels))}
        self.sentences = [said[label] for label in self.labels]
        """The choice of them for each row."""
        self.instructions = {self.tasks[task]: instructions.sentences(self.tasks[task]) for task, _ in said}

    def _array(self, name: str, *shape: int | str) -> Any:
        """A word in `shape` stands for any length."""
        array = self._group.get(name)
        if not hasattr(array, "shape"):
            raise TiltyardError(f"{self.path} has no array {name!r}. It has: {', '.join(sorted(self._group))}.")
        wrong = (isinstance(want, int) and want != got for want, got in zip(shape, array.shape, strict=False))
        if len(shape) != array.ndim or any(wrong) or 0 in array.shape[1:] or array.dtype.kind not in "biuf":
            raise TiltyardError(
                f"{self.path}: {name} holds {array.dtype} of shape {array.shape}. "
                f"It must hold numbers of shape ({', '.join(map(str, shape))})."
            )
        if name in ("depth", "pcd") and array.dtype.kind != "f":
            raise TiltyardError(f"{self.path}: {name} holds {array.dtype}. Convert it to metres, as floats.")
        return array

    def _whole(self, name: str, *shape: int | str, finite: bool = True) -> Tensor:
        array = self._array(name, self.size, *shape)
        try:
            values = torch.from_numpy(array[:].astype(np.float32))
        except (OSError, RuntimeError, ValueError) as error:
            raise TiltyardError(f"{self.path}: {name} is damaged ({first_line(error)}). Copy it again.") from error
        self._refuse(name, ~values.isfinite() & finite, _NOT_FINITE)
        return values

    def _decoded(self, name: str, rows: list[int]) -> Tensor:
        try:
            return torch.from_numpy(self._images[name].oindex[rows, self.cameras])
        except (OSError, RuntimeError, ValueError) as error:
            for row in rows if len(rows) > 1 else ():
                self._decoded(name, [row])
            raise TiltyardError(
                f"{self.path}: {name}, row {rows[0]} is damaged ({first_line(error)}). Copy the store again."
            ) from error

    def _refuse(self, name: str, faulty: Tensor, reason: str) -> None:
        rows = faulty.reshape(self.size, -1).any(1).nonzero().flatten().tolist()
        if rows:
            more = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
            raise TiltyardError(f"{self.path}: {name}, row {rows[0]}{more}: {reason}.")
