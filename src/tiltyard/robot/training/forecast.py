"""A duel on held-out LeRobot episodes: does the policy foresee the recorded actions better than two simple rules?"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.core.hashing import digest, seed_of
from tiltyard.robot.data.recording import Recording
from tiltyard.robot.policy.acting import Policy, policy_hash
from tiltyard.robot.settings import TrainSettings

# The rules need two earlier actions, so an episode's first rows count for neither side.
_SKIPPED = 2


class Forecast(Task):
    metric, lower_is_better = "action error", True
    remarks = ("This compares predictions with recordings, and does not show that a robot would succeed.",)

    def __init__(self, held_out: Recording, settings: TrainSettings) -> None:
        self.held_out, self.settings, self.rows, self.items = held_out, settings, {}, []
        self.names = {"challenger": str(settings.folder), "king": "hold still, or repeat the last change"}
        for one, end in zip(held_out.episodes, held_out.ends, strict=True):
            if len(one.states) > _SKIPPED:
                self.rows[str(one.number)] = np.arange(end - len(one.states) + _SKIPPED, end)
                self.items.append(Item(str(one.number), one.key, f"Episode {one.number}: {one.sentences[0]}"))

    def identity(self, side: Side) -> str:
        return digest(policy_hash(self.settings.folder), self.held_out.fingerprint(), self.settings.seed)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        for item in items:
            rows = self.rows[item.id]
            truth = self.held_out.numbers(rows.tolist())
            guesses = self._rules(truth["commands"]) if side == "king" else {"the policy": self._sampled(rows)}
            errors = {
                name: (one - truth["action"])[truth["valid"]].abs().mean().item() for name, one in guesses.items()
            }
            said = "\n".join(f"{name}: {error:.4g}" for name, error in errors.items())
            # The king takes the better rule in each episode, so to beat it is to beat both.
            yield Outcome(item.id, min(errors.values()), said, details={"errors": errors})

    @cached_property
    def policy(self) -> Policy:
        return Policy.load(self.settings.folder, cpu=self.settings.cpu, precision=self.settings.precision)

    def _rules(self, commands: Tensor) -> dict[str, Tensor]:
        before, last = commands.split(1, 1)
        ahead = torch.from_numpy(self.held_out.after + 1)[:, None]
        return {"hold still": last, "repeat the last change": last + (last - before) * ahead}

    def _sampled(self, rows: np.ndarray) -> Tensor:
        found, size = [], self.settings.batch_size_val
        for some in (rows[at : at + size].tolist() for at in range(0, len(rows), size)):
            seeds, said = [seed_of(self.settings.seed, row) for row in some], self.held_out.sentences
            found.append(self.policy._plan_rows(self.held_out.read(some), [said[row][0] for row in some], seeds, None))
        return torch.cat(found)
