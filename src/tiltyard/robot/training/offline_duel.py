"""A duel on held-out LeRobot episodes: does the policy predict the recorded actions better than two simple rules?

One rule holds still, and the other repeats the last change.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tiltyard.arena.task import Item, Outcome, Side, Task, challenger_sides
from tiltyard.core.hashing import digest, seed_of
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.policy.inference import Policy
from tiltyard.robot.policy.saving import policy_hash
from tiltyard.robot.settings import TrainSettings
from tiltyard.training.job import seed_folder

# The rules need two earlier actions, so an episode's first rows count for neither side.
_SKIPPED_ROWS = 2


class OfflineTask(Task):
    """Scores each held-out episode by the mean absolute error of the predicted actions. The rules are the king."""

    metric = "action error"
    lower_is_better = True
    remarks = ("This compares predictions with recordings, and does not show that a robot would succeed.",)

    def __init__(self, held_out: LeRobotRows, settings: TrainSettings) -> None:
        self.held_out = held_out
        self.settings = settings
        challengers = challenger_sides(settings.seeds)
        self.folders = {side: seed_folder(settings.folder, index) for index, side in enumerate(challengers)}
        self.sides = [*self.folders, "king"]
        self.names = {side: str(folder) for side, folder in self.folders.items()}
        self.names["king"] = "hold still, or repeat the last change"

        self.items = []
        self.rows_by_item: dict[str, list[int]] = {}
        for episode, end in zip(held_out.episodes, held_out.episode_ends, strict=True):
            length = len(episode.states)
            if length > _SKIPPED_ROWS:
                item = Item(str(episode.number), episode.key, f"Episode {episode.number}: {episode.sentences[0]}")
                self.items.append(item)
                self.rows_by_item[item.id] = list(range(end - length + _SKIPPED_ROWS, end))

    def identity(self, side: Side) -> str:
        folder = self.folders.get(side, self.settings.folder)
        return digest(policy_hash(folder), self.held_out.fingerprint(), self.settings.seed)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        policy = None
        if side != "king":
            policy = Policy.load(self.folders[side], cpu=self.settings.cpu, precision=self.settings.precision)
        for item in items:
            rows = self.rows_by_item[item.id]
            recorded = self.held_out.read_vectors(rows)
            if policy:
                predictions = {"the policy": self._policy_actions(policy, rows)}
            else:
                predictions = self._rule_actions(recorded["last_actions"])
            errors = {
                name: (actions - recorded["action"])[recorded["valid"]].abs().mean().item()
                for name, actions in predictions.items()
            }
            summary = "\n".join(f"{name}: {error:.4g}" for name, error in errors.items())
            # The king takes the better rule in each episode, so to beat it is to beat both.
            yield Outcome(item.id, min(errors.values()), summary, details={"errors": errors})

    def _rule_actions(self, last_actions: Tensor) -> dict[str, Tensor]:
        """Return what each rule predicts from the last two actions (rows, 2, joints)."""
        previous, last = last_actions.split(1, dim=1)
        steps_ahead = torch.from_numpy(self.held_out.action_offsets + 1)[:, None]
        return {"hold still": last, "repeat the last change": last + (last - previous) * steps_ahead}

    def _policy_actions(self, policy: Policy, rows: list[int]) -> Tensor:
        batch_size = self.settings.batch_size_val
        actions = []
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            seeds = [seed_of(self.settings.seed, row) for row in batch]
            sentences = [self.held_out.sentences[row][0] for row in batch]
            actions.append(policy._plan_batch(self.held_out.read(batch), sentences, seeds, steps=None))
        return torch.cat(actions)
