"""A Gymnasium environment behind a robot's interface: it numbers the starts, and begins an episode from each."""

from collections.abc import Callable
from typing import Any, Self

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import seed_of
from tiltyard.core.plugins import call_plugin
from tiltyard.robot.settings import Rig
from tiltyard.robot.simulators.episode import JointEpisode, SimulatedEpisode
from tiltyard.robot.simulators.tasks import SimulatedTask

STARTS_IN_A_BLOCK = 50
"""Meta-World draws so many starts at once, so seeds come in runs of this length."""
_STARTS_COMPARED = 4


class Simulator:
    """The environment of one task. A start follows from the split, the seed and its number alone."""

    def __init__(self, task: SimulatedTask, rig: Rig, split: str, seed: int) -> None:
        self.task = task.name
        self.rig = rig
        self.seed_key = (task.name, split, seed)
        make = task.make_for_joints if rig.drives_joints else task.make
        if make is None:
            raise TiltyardError(
                f"{task.name} is driven by poses, and LeRobot data has joints. "
                "Name aloha-turn or aloha-handover in --tasks."
            )
        self.env = call_plugin(make, task.name, {}, {"cameras": rig.cameras})
        if task.code:
            self._check_starts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.call("close")

    def begin(self, number: int) -> SimulatedEpisode:
        """Reset the environment to a start, and return its episode. The previous episode can no longer be used."""
        block, index = divmod(number, STARTS_IN_A_BLOCK)
        block_seed = seed_of(*self.seed_key, block) % 2**32
        episode_class = JointEpisode if self.rig.drives_joints else SimulatedEpisode
        seed = block_seed * STARTS_IN_A_BLOCK + index
        return episode_class(self.call, self.rig, seed, self.env.has_wrapper_attr("first_view"))

    def call(self, method: str, *args: Any, parse: Callable[[Any], Any] | None = None, **kwargs: Any) -> Any:
        """Call a method of the environment and `parse` its result. A failure of either is reported as the method's."""
        try:
            result = self.env.get_wrapper_attr(method)(*args, **kwargs)
            return parse(result) if parse else result
        except Exception as error:  # A user's environment may raise anything.
            raise TiltyardError(
                f"{self.task}: `{method}` failed ({type(error).__name__}: {first_line(error)}). "
                "docs/robot.md says what an environment must offer."
            ) from error

    def _check_starts(self) -> None:
        """Refuse an environment whose starts would differ between a duel's sides, or would never differ at all."""

        def first_observation(number: int) -> bytes:
            return b"".join(array.tobytes() for array in self.begin(number).observe().values())

        observations = [first_observation(number) for number in range(_STARTS_COMPARED)]
        if first_observation(0) != observations[0]:
            fault = "one seed gives two starts"
        elif len(set(observations)) == 1:
            fault = "every seed gives the same start"
        else:
            return
        raise TiltyardError(f"{self.task}: {fault}. Call super().reset(seed=seed), and draw from self.np_random.")
