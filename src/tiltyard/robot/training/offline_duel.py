"""A duel on held-out LeRobot episodes: does the policy foresee the recorded actions better than two simple rules?"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tiltyard.arena.task import Item, Outcome, Side, Task, challenger_sides
from tiltyard.core.hashing import digest, seed_of
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.policy.inference import Policy, policy_hash
from tiltyard.robot.settings import TrainSettings
from tiltyard.training.job import seed_folder

# The rules need two earlier actions, so an episode's first rows count for neither side.
_SKIPPED = 2


class OfflineTask(Task):
    metric, lower_is_better = "action error", True
    remarks = ("This compares predictions with recordings, and does not show that a robot would succeed.",)

    def __init__(self, held_out: LeRobotRows, settings: TrainSettings) -> None:
        self.held_out, self.settings, self.rows, self.items = held_out, settings, {}, []
        self.folders = {
            side: seed_folder(settings.folder, at) for at, side in enumerate(challenger_sides(settings.seeds))
        }
        self.sides = [*self.folders, "king"]
        self.names = {side: str(folder) for side, folder in self.folders.items()} | {
            "king": "hold still, or repeat the last change"
        }
        for one, end in zip(held_out.episodes, held_out.ends, strict=True):
            if len(one.states) > _SKIPPED:
                self.rows[str(one.number)] = np.arange(end - len(one.states) + _SKIPPED, end)
                self.items.append(Item(str(one.number), one.key, f"Episode {one.number}: {one.sentences[0]}"))

    def identity(self, side: Side) -> str:
        folder = self.folders.get(side, self.settings.folder)
        return digest(policy_hash(folder), self.held_out.fingerprint(), self.settings.seed)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        policy = (
            None
            if side == "king"
            else Policy.load(self.folders[side], cpu=self.settings.cpu, precision=self.settings.precision)
        )
        for item in items:
            rows = self.rows[item.id]
            truth = self.held_out.numbers(rows.tolist())
            guesses = {"the policy": self._sampled(policy, rows)} if policy else self._rules(truth["commands"])
            errors = {
                name: (one - truth["action"])[truth["valid"]].abs().mean().item() for name, one in guesses.items()
            }
            said = "\n".join(f"{name}: {error:.4g}" for name, error in errors.items())
            # The king takes the better rule in each episode, so to beat it is to beat both.
            yield Outcome(item.id, min(errors.values()), said, details={"errors": errors})

    def _rules(self, commands: Tensor) -> dict[str, Tensor]:
        before, last = commands.split(1, 1)
        ahead = torch.from_numpy(self.held_out.after + 1)[:, None]
        return {"hold still": last, "repeat the last change": last + (last - before) * ahead}

    def _sampled(self, policy: Policy, rows: np.ndarray) -> Tensor:
        found, size = [], self.settings.batch_size_val
        for some in (rows[at : at + size].tolist() for at in range(0, len(rows), size)):
            seeds, said = [seed_of(self.settings.seed, row) for row in some], self.held_out.sentences
            found.append(policy._plan_rows(self.held_out.read(some), [said[row][0] for row in some], seeds, None))
        return torch.cat(found)
