"""Robot policies, learned by imitation: camera views, a sentence and the robot's state in, its next actions out.

`policy` has the networks, `data` reads demonstrations, `training` fits the one to the other, and `simulators` records
demonstrations and tests policies in closed loop.

Demonstrations are of two kinds, each with its own network. A *store* is a zarr folder of gripper poses and RGB-D
views, laid out as for 3D FlowMatch Actor (3DFA), whose flags `train` keeps. *LeRobot data* has joint values and colour
images. A *row* of either is one observation with the actions that follow it, and the last of those in a store is its
*keypose*. In a simulator, a *start* is the initial state of one episode, and a *rig* is the cameras and the timing with
which it is seen and driven, by poses or by joints.

The names in `__all__` are the public surface. Each is imported on first use.
"""

from tiltyard.core.lazy import lazy

_MODULE_OF = {
    "Observation": "observation",
    "Policy": "policy.inference",
    "collect": "simulators.collection",
    "duel": "simulators.evaluation",
    "evaluate": "simulators.evaluation",
    "train": "training.trainer",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy(__name__, _MODULE_OF)
