"""A trained policy: its folder, and the one call that a robot makes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from tokenizers import Tokenizer
from torch import Tensor

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.storage import read_record, write_bytes, write_record, write_text
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.models.settings import DeviceSettings
from tiltyard.robot.observation import Observation
from tiltyard.robot.policy.encoders import Encoders, rebuild
from tiltyard.robot.policy.joints import JointNetwork
from tiltyard.robot.policy.network import Denoiser, Joints, Layout, PoseNetwork
from tiltyard.robot.policy.poses import WIDTHS, not_unit, read_poses, spell_poses
from tiltyard.robot.policy.preprocessing import Preprocessor
from tiltyard.robot.policy.views import shrunk
from tiltyard.robot.settings import ModelSettings

_CONFIG, _WEIGHTS, _TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


class Policy:
    def __init__(self, network: Denoiser, hardware: Hardware) -> None:
        self._network, self._hardware = network.to(hardware.device).eval().requires_grad_(False), hardware
        self._feed = Preprocessor(network)

    @classmethod
    def load(cls, folder: str | Path, *, cpu: bool = False, precision: str = "auto") -> Self:
        """The folder holds the settings, the bounds and both encoders, so nothing is downloaded."""
        device = DeviceSettings.parse({"cpu": cpu, "precision": precision})
        return cls(load_network(Path(folder)), choose_hardware(device.cpu, device.precision))

    @property
    def joints(self) -> Joints | None:
        """Of a policy for LeRobot data: the names in its `state` and `action`, `cameras`, and `fps`."""
        return self._network.layout.joints

    def act(
        self, observation: Observation, *, seed: int | None = None, steps: int | None = None
    ) -> NDArray[np.float32]:
        """The next world poses, (action steps, arms, pose). A pose ends with the chance that the gripper is open.

        A policy that was trained on LeRobot data returns (action steps, joints), in its data's units. `seed` fixes
        the noise, and `steps` replaces the number of sampling steps.
        """
        if steps is not None and steps < 1:
            raise TiltyardError("steps must be at least 1.")
        drawn = int(np.random.default_rng(seed).integers(2**63))
        spelling = self._network.settings.rotation_format
        poses = self._plan([self._checked(observation)], [observation.instruction], [drawn], steps)
        return (poses[0] if self.joints else spell_poses(poses[0], spelling)).numpy()

    def _plan(
        self, rows: Sequence[dict[str, Tensor]], sentences: Sequence[str], seeds: list[int], steps: int | None
    ) -> Tensor:
        batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return self._plan_rows(batch, sentences, seeds, steps)

    def _plan_rows(
        self, batch: dict[str, Tensor], sentences: Sequence[str], seeds: list[int], steps: int | None
    ) -> Tensor:
        with torch.no_grad(), self._hardware.autocast():
            return self._network.sample(self._feed(batch, sentences), seeds, steps).cpu()

    def _checked(self, observation: Observation) -> dict[str, Tensor]:
        settings, views = self._network.settings, self._network.layout.cameras
        if not isinstance(observation.instruction, str) or not observation.instruction.strip():
            raise TiltyardError("The observation's instruction must be a sentence.")
        if self.joints:
            return _of_joints(observation, self.joints)
        row = {"rgb": _array(observation.rgb, "rgb", views, 3, "height", "width")}
        image = tuple(row["rgb"].shape[-2:])
        if settings.model_type == "denoise3d" and observation.pcd is not None:
            row["pcd"] = _array(observation.pcd, "pcd", views, 3, *image)
        elif settings.model_type == "denoise3d":
            for name, shape in (("depth", image), ("intrinsics", (3, 3)), ("extrinsics", (4, 4))):
                row[name] = _array(getattr(observation, name), name, views, *shape)
            if (row["intrinsics"].det().abs() < 1e-6).any():
                raise TiltyardError("The observation's intrinsics are singular. Give each camera's pinhole matrix.")
        poses = np.asarray(observation.proprioception)
        width = WIDTHS[settings.rotation_format]
        history = _array(poses[None] if poses.ndim == 2 else poses, "proprioception", "steps", settings.arms, width)
        if not_unit(history).any():
            raise TiltyardError(
                f"The observation's proprioception holds no unit quaternion ({settings.rotation_format})."
            )
        return row | {"proprioception": read_poses(history, settings.rotation_format)}


def _of_joints(observation: Observation, joints: Joints) -> dict[str, Tensor]:
    states = np.asarray(observation.proprioception)
    row = {
        "proprioception": _array(
            states[None] if states.ndim == 1 else states, "proprioception", "steps", len(joints.state)
        )
    }
    sent, width = np.asarray(() if observation.actions is None else observation.actions), len(joints.action)
    given = _array(sent, "actions", "steps", width)[-2:] if sent.size else torch.empty(0)
    row["commands"] = given if len(given) == 2 else torch.full((2, width), torch.nan)
    if not joints.cameras:
        return row
    pictures: Any = observation.rgb
    if not isinstance(pictures, Sequence | np.ndarray) or len(pictures) != len(joints.cameras):
        raise TiltyardError(f"The observation's rgb must be a list of pictures, from {', '.join(joints.cameras)}.")
    # Cameras give the colours last, and stores first.
    turned = (np.moveaxis(one, -1, 0) if np.shape(one)[2:] == (3,) else one for one in pictures)
    return row | {"rgb": torch.stack([shrunk(_array(one, "rgb", 3, "height", "width"), joints.size) for one in turned])}


def _array(given: Any, name: str, *shape: int | str) -> Tensor:
    array, wanted = np.asarray(given), f"({', '.join(map(str, shape))})"
    wrong = (got != want if isinstance(want, int) else not got for want, got in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or any(wrong):
        found = "is missing" if given is None else f"has shape {array.shape}"
        raise TiltyardError(f"The observation's {name} {found}. This policy needs {wanted}.")
    if name == "rgb":
        if array.dtype != np.uint8:
            raise TiltyardError(f"The observation's rgb holds {array.dtype}. Give uint8, from 0 to 255.")
        return torch.from_numpy(array.copy())
    if name in ("depth", "pcd") and array.dtype.kind != "f":
        raise TiltyardError(f"The observation's {name} holds {array.dtype}. Convert it to metres, as floats.")
    if name not in ("depth", "pcd") and not np.isfinite(array).all():
        raise TiltyardError(f"The observation's {name} holds a value that is not finite.")
    return torch.from_numpy(array.astype(np.float32, order="C"))


def new_network(settings: ModelSettings, layout: Layout, encoders: Encoders) -> Denoiser:
    return JointNetwork(settings, layout, encoders) if layout.joints else PoseNetwork(settings, layout, encoders)


def save_network(network: Denoiser, folder: Path) -> None:
    """Each file is replaced whole. Only the weights differ from one save of a run to the next."""
    record = {"kind": "robot", "settings": network.settings.model_dump(), "layout": network.layout.model_dump()}
    write_record(folder / _CONFIG, record | {"encoders": network.encoders.describe()})
    if network.text.tokenizer:
        write_text(folder / _TOKENIZER, network.text.tokenizer.to_str())
    weights = {name: part.to("cpu", copy=True).contiguous() for name, part in network.state_dict().items()}
    write_bytes(folder / _WEIGHTS, save(weights))


def load_network(folder: Path, settings: ModelSettings | None = None) -> Denoiser:
    folder = folder.expanduser()
    record = _record(folder)
    try:
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER)) if record["encoders"]["text"] else None
    except Exception as error:  # The library raises nothing narrower.
        raise TiltyardError(f"{folder / _TOKENIZER} cannot be read: {first_line(error)}. Restore it.") from error
    where = str(folder / _CONFIG)
    settings = settings or ModelSettings.parse(record["settings"], where)
    network = new_network(settings, Layout.parse(record["layout"], where), rebuild(record["encoders"], tokenizer))
    try:
        network.load_state_dict(load_file(folder / _WEIGHTS))
    except (SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(". ")
        raise TiltyardError(f"{folder / _WEIGHTS} is damaged or is another policy's: {reason}. Restore it.") from error
    return network


def stored_settings(folder: Path) -> dict[str, Any]:
    return dict(_record(folder)["settings"])


def stored_layout(folder: Path) -> Layout:
    return Layout.parse(_record(folder)["layout"], str(folder / _CONFIG))


def policy_hash(folder: Path) -> str:
    return digest(_record(folder.expanduser()), file_hash(folder.expanduser() / _WEIGHTS))


def _record(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).is_file() or not (folder / _WEIGHTS).is_file():
        started = (folder / "run.json").exists()
        hint = "Its run has not saved one yet." if started else "Give the folder of a `robot train` run."
        raise TiltyardError(f"{folder} holds no robot policy. {hint}")
    record = read_record(folder / _CONFIG)
    if record.get("kind") != "robot" or not {"settings", "layout", "encoders"} <= record.keys():
        raise TiltyardError(f"{folder / _CONFIG} is not a robot policy's. Give the folder of a `robot train` run.")
    return record
