"""Robot policies, learned by imitation: camera views, a sentence and the robot's state in, its next actions out.

`policy` has the networks, `data` reads demonstrations, `training` fits the one to the other, and `simulators` records
demonstrations and tests policies in closed loop.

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
