"""Calibrated RGB-D views of a MuJoCo scene, with no display. One pass gives both colour and depth."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, first_line, require, suggest

_REMEDY = "On Debian or Ubuntu, run: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"
_FOVY, _LARGEST = 45.0, 480


def load_mujoco() -> Any:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Read once, on import.
    try:
        return require("mujoco", "sim")
    except (AttributeError, OSError, RuntimeError) as error:
        raise TiltyardError(f"MuJoCo found no headless renderer ({first_line(error)}). {_REMEDY}") from error


class AddedCamera(NamedTuple):
    """An upright camera that the scene does not have."""

    eye: Sequence[float]
    target: Sequence[float]

    def axes(self) -> NDArray[np.float64]:
        back = np.subtract(self.eye, self.target) / np.linalg.norm(np.subtract(self.eye, self.target))
        right = np.cross([0, 0, 1], back) / np.linalg.norm(back[:2])
        return np.column_stack([right, np.cross(back, right), back])


class CameraRenderer:
    def __init__(self, model: Any, cameras: list[str], added: dict[str, AddedCamera]) -> None:
        self.mujoco = mujoco = load_mujoco()
        known: dict[str, int | AddedCamera] = {**added, **{model.camera(at).name: at for at in range(model.ncam)}}
        for name in cameras:
            if name not in known:
                raise TiltyardError(f"There is no camera {name!r}. {suggest(name, known)}")
        self.cameras = [known[name] for name in cameras]
        # In software, shadows, reflections and multisampling take nine tenths of a frame's time.
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = _LARGEST
        try:
            self.gl = mujoco.GLContext(_LARGEST, _LARGEST)
            self.gl.make_current()
            self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:
            raise TiltyardError(f"MuJoCo cannot render without a display ({first_line(error)}). {_REMEDY}") from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)
        self.context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        self.scene = mujoco.MjvScene(model, 1000)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[flag] = False

    def views(self, model: Any, data: Any, size: int) -> dict[str, NDArray[Any]]:
        views = [self.view(model, data, camera, size) for camera in self.cameras]
        return {name: np.stack([view[name] for view in views]) for name in views[0]}

    def view(self, model: Any, data: Any, camera: int | AddedCamera, size: int) -> dict[str, NDArray[Any]]:
        if isinstance(camera, int):
            return self._render(model, data, camera, size)
        # A compiled scene takes no new camera, so its first is borrowed.
        own = data.cam_xpos[0].copy(), data.cam_xmat[0].copy(), model.cam_fovy[0]
        data.cam_xpos[0], data.cam_xmat[0], model.cam_fovy[0] = camera.eye, camera.axes().flatten(), _FOVY
        view = self._render(model, data, 0, size)
        data.cam_xpos[0], data.cam_xmat[0], model.cam_fovy[0] = own
        return view

    def _render(self, model: Any, data: Any, camera: int, size: int) -> dict[str, NDArray[Any]]:
        mujoco = self.mujoco
        eye, frame = mujoco.MjvCamera(), mujoco.MjrRect(0, 0, size, size)
        eye.type, eye.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera
        rgb, buffer = np.empty((size, size, 3), np.uint8), np.empty((size, size), np.float32)
        self.gl.make_current()
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, eye, mujoco.mjtCatBit.mjCAT_ALL, self.scene)
        mujoco.mjr_render(frame, self.scene, self.context)
        mujoco.mjr_readPixels(rgb, buffer, frame, self.context)
        near, far = model.vis.map.znear * model.stat.extent, model.vis.map.zfar * model.stat.extent
        focal, centre = size / 2 / np.tan(np.radians(model.cam_fovy[camera]) / 2), (size - 1) / 2
        extrinsics = np.eye(4, dtype=np.float32)
        # MuJoCo's cameras look along -z with y up, and its buffers start at the bottom row.
        extrinsics[:3] = np.column_stack([data.cam_xmat[camera].reshape(3, 3) * [1, -1, -1], data.cam_xpos[camera]])
        return {
            "rgb": rgb[::-1].transpose(2, 0, 1),
            "depth": (near * far / (near + buffer[::-1].astype(np.float64) * (far - near))).astype(np.float16),
            "intrinsics": np.array([[focal, 0, centre], [0, focal, centre], [0, 0, 1]], np.float32),
            "extrinsics": extrinsics,
        }

    def close(self) -> None:
        self.gl.make_current()
        self.context.free()
        self.gl.free()
