"""Calibrated RGB-D views of a MuJoCo scene, rendered with no display. One pass gives both colour and depth."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, first_line, require, suggest

_REMEDY = "On Debian or Ubuntu, run: apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"
_FIELD_OF_VIEW = 45.0  # Degrees, for added cameras.
_MAX_IMAGE_SIZE = 480
_MAX_GEOMS = 1000


def load_mujoco() -> Any:
    """Import MuJoCo, set up to render without a display."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Read once, on import.
    try:
        return require("mujoco", "sim")
    except (AttributeError, OSError, RuntimeError) as error:
        raise TiltyardError(f"MuJoCo found no headless renderer ({first_line(error)}). {_REMEDY}") from error


class AddedCamera(NamedTuple):
    """An upright camera that the scene does not have. It stands at `eye` and looks at `target`."""

    eye: Sequence[float]
    target: Sequence[float]

    def rotation(self) -> NDArray[np.float64]:
        """Return the camera's right, up and backward axes as the columns of a matrix, as MuJoCo wants them."""
        back = np.subtract(self.eye, self.target) / np.linalg.norm(np.subtract(self.eye, self.target))
        right = np.cross([0, 0, 1], back) / np.linalg.norm(back[:2])
        return np.column_stack([right, np.cross(back, right), back])


class CameraRenderer:
    """Renders the named `cameras`, each of which is the scene's own or one of `added_cameras`."""

    def __init__(self, model: Any, cameras: list[str], added_cameras: dict[str, AddedCamera]) -> None:
        self.mujoco = mujoco = load_mujoco()
        scene_cameras = {model.camera(index).name: index for index in range(model.ncam)}
        known: dict[str, int | AddedCamera] = {**added_cameras, **scene_cameras}
        for name in cameras:
            if name not in known:
                raise TiltyardError(f"There is no camera {name!r}. {suggest(name, known)}")
        self.cameras = [known[name] for name in cameras]

        # In software, shadows, reflections and multisampling take nine tenths of a frame's time.
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = _MAX_IMAGE_SIZE
        try:
            self.gl = mujoco.GLContext(_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE)
            self.gl.make_current()
            self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:
            raise TiltyardError(f"MuJoCo cannot render without a display ({first_line(error)}). {_REMEDY}") from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)
        self.context.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        self.scene = mujoco.MjvScene(model, _MAX_GEOMS)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.scene.flags[flag] = False

    def views(self, model: Any, data: Any, size: int) -> dict[str, NDArray[Any]]:
        """Return the `view` of every camera, stacked along a first axis."""
        views = [self.view(model, data, camera, size) for camera in self.cameras]
        return {name: np.stack([view[name] for view in views]) for name in views[0]}

    def view(self, model: Any, data: Any, camera: int | AddedCamera, size: int) -> dict[str, NDArray[Any]]:
        """Return one camera's rgb (3, size, size), depth (size, size), intrinsics and extrinsics."""
        if isinstance(camera, int):
            return self._render(model, data, camera, size)
        # A compiled scene takes no new camera, so its first is moved there and back.
        position = data.cam_xpos[0].copy()
        rotation = data.cam_xmat[0].copy()
        field_of_view = model.cam_fovy[0]
        _place_first_camera(model, data, camera.eye, camera.rotation().flatten(), _FIELD_OF_VIEW)
        view = self._render(model, data, camera=0, size=size)
        _place_first_camera(model, data, position, rotation, field_of_view)
        return view

    def close(self) -> None:
        """Free the OpenGL context."""
        self.gl.make_current()
        self.context.free()
        self.gl.free()

    def _render(self, model: Any, data: Any, camera: int, size: int) -> dict[str, NDArray[Any]]:
        mujoco = self.mujoco
        viewpoint = mujoco.MjvCamera()
        viewpoint.type = mujoco.mjtCamera.mjCAMERA_FIXED
        viewpoint.fixedcamid = camera
        viewport = mujoco.MjrRect(0, 0, size, size)
        rgb = np.empty((size, size, 3), np.uint8)
        z_buffer = np.empty((size, size), np.float32)
        self.gl.make_current()
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, viewpoint, mujoco.mjtCatBit.mjCAT_ALL, self.scene)
        mujoco.mjr_render(viewport, self.scene, self.context)
        mujoco.mjr_readPixels(rgb, z_buffer, viewport, self.context)

        # MuJoCo's buffers start at the bottom row. The z buffer runs from 1 at the near plane to 0 at the far one.
        near = model.vis.map.znear * model.stat.extent
        far = model.vis.map.zfar * model.stat.extent
        depth = near * far / (near + z_buffer[::-1].astype(np.float64) * (far - near))

        focal = size / 2 / np.tan(np.radians(model.cam_fovy[camera]) / 2)
        centre = (size - 1) / 2
        # MuJoCo's cameras look along -z with y up, and a store's look along z with y down.
        rotation = data.cam_xmat[camera].reshape(3, 3) * [1, -1, -1]
        extrinsics = np.eye(4, dtype=np.float32)
        extrinsics[:3] = np.column_stack([rotation, data.cam_xpos[camera]])
        return {
            "rgb": rgb[::-1].transpose(2, 0, 1),
            "depth": depth.astype(np.float16),
            "intrinsics": np.array([[focal, 0, centre], [0, focal, centre], [0, 0, 1]], np.float32),
            "extrinsics": extrinsics,
        }


def _place_first_camera(model: Any, data: Any, position: Any, rotation: Any, field_of_view: float) -> None:
    data.cam_xpos[0] = position
    data.cam_xmat[0] = rotation
    model.cam_fovy[0] = field_of_view
