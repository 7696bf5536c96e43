"""A 3D flow-matching policy: calibrated RGB-D views, a sentence and the gripper's pose in, the next poses out.

The names in `__all__` are the public surface. Each is imported on first use.
"""

from tiltyard.core.lazy import lazy

_HOMES = {
    "Observation": "observation",
    "Policy": "policy.inference",
    "collect": "simulators.collection",
    "duel": "simulators.evaluation",
    "evaluate": "simulators.evaluation",
    "train": "training.trainer",
}
__all__ = list(_HOMES)
__getattr__ = lazy(__name__, _HOMES)
