"""A 3D flow-matching policy: calibrated RGB-D views, a sentence and the gripper's pose in, the next poses out.

The names in `__all__` are the public surface. Each is imported on first use.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Observation": "observation",
    "Policy": "policy",
    "collect": "collection",
    "duel": "evaluation",
    "evaluate": "evaluation",
    "train": "trainer",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiltyard.robot' has no attribute {name!r}")
    return getattr(import_module(f"tiltyard.robot.{_HOMES[name]}"), name)
