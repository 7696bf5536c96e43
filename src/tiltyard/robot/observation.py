"""What a robot gives its policy each time it asks for actions."""

from dataclasses import dataclass

from numpy.typing import ArrayLike


@dataclass
class Observation:
    """What a robot sees at one moment, as in a store's row. V counts the cameras and A the arms.

    For a policy that was trained on LeRobot data, `rgb` is a list with an image of any size from each camera, and
    `proprioception` is the recent states, (steps, joints).
    """

    rgb: ArrayLike
    """uint8, (V, 3, height, width)."""
    proprioception: ArrayLike
    """Recent gripper poses, oldest first: (steps, A, pose), or (A, pose) for the current one alone."""
    instruction: str
    """The sentence that says what to do."""
    depth: ArrayLike | None = None
    """Metres along the optical axis, (V, height, width)."""
    intrinsics: ArrayLike | None = None
    """Pinhole matrices in pixels, (V, 3, 3)."""
    extrinsics: ArrayLike | None = None
    """Camera to world, (V, 4, 4)."""
    pcd: ArrayLike | None = None
    """World xyz of each pixel, (V, 3, height, width), in place of the three above."""
    actions: ArrayLike | None = None
    """For a policy of joints: the actions sent before now, oldest first, (steps, joints). It reads the last two."""
