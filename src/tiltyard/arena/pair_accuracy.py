"""The duel of reward models: which side more often ranks a pair's chosen answer above its rejected one."""

from collections.abc import Iterator, Sequence

from tiltyard.arena.task import TOO_LONG, Item, Outcome, Side, Task
from tiltyard.contestants.reward_model import RewardModel, both_answers
from tiltyard.core.hashing import digest
from tiltyard.data.rows.dedup import group_keys, was_trained
from tiltyard.data.rows.groups import grouped_clusters
from tiltyard.data.rows.row import Message, Row, message_text, transcript
from tiltyard.data.settings import GroupSettings
from tiltyard.models.lineage import Lineage


class LengthRule:
    """A baseline that rewards length alone. It prefers shorter answers if those won more of the `trained` pairs."""

    def __init__(self, trained: Sequence[Row]) -> None:
        lengths = [[len(_answer_text(answer)) for answer in both_answers(row)] for row in trained]
        shorter_wins = sum(chosen < rejected for chosen, rejected in lengths)
        longer_wins = sum(chosen > rejected for chosen, rejected in lengths)
        self.sign = -1 if shorter_wins > longer_wins else 1
        self.name = f"the {'longer' if self.sign > 0 else 'shorter'} answer wins"

    def __call__(self, cases: Sequence[tuple[Row, list[Message]]]) -> list[float | None]:
        """Return the reward of each answer, as a `RewardModel` does."""
        return [self.sign * len(_answer_text(answer)) for _, answer in cases]


class PairAccuracyTask(Task):
    """A side scores 1 on a pair if it gives the chosen answer the higher reward, a half for a tie, and otherwise 0."""

    metric = "accuracy"
    bounds = (0, 1)

    def __init__(
        self, rows: Sequence[Row], challenger: RewardModel, king: RewardModel | LengthRule, settings: GroupSettings
    ) -> None:
        self.rewards: dict[Side, RewardModel | LengthRule] = {"challenger": challenger, "king": king}
        self.names = {
            side: reward.name if isinstance(reward, LengthRule) else reward.source.name
            for side, reward in self.rewards.items()
        }
        self.hindrances = {TOO_LONG: "Use pairs that fit its context."}
        if isinstance(king, LengthRule):
            self.remarks = [f"The king is the rule that {king.name}."]

        self.rows = {str(number): row for number, row in enumerate(rows, start=1)}
        clusters = grouped_clusters(rows, group_keys(rows, include_system=True, turn=0), settings)
        self.items = []
        for (item_id, row), cluster in zip(self.rows.items(), clusters, strict=True):
            chosen, _ = both_answers(row)
            self.items.append(Item(item_id, cluster, transcript(row.prompt), _answer_text(chosen)))

    def identity(self, side: Side) -> str:
        reward = self.rewards[side]
        reward_identity = reward.name if isinstance(reward, LengthRule) else reward.source.fingerprint
        return digest(reward_identity, [digest(row.content) for row in self.rows.values()])

    def trained_items(self, side: Side) -> set[str]:
        reward = self.rewards[side]
        if isinstance(reward, LengthRule):
            return set()
        trained_keys = Lineage.of(reward.source).prompts
        return {item_id for item_id, row in self.rows.items() if was_trained(row, trained_keys, include_system=True)}

    def overlap(self) -> Iterator[str]:
        """Yield a warning for each side that was trained on some of these prompts."""
        total = len(self.rows)
        for side in self.rewards:
            seen = len(self.trained_items(side))
            if seen and (side == "king" or seen == total):  # The challenger's are otherwise left out.
                yield f"{seen:,} of the {total:,} prompts were in the {side}'s training data, which flatters it."

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        for item in items:
            row = self.rows[item.id]
            chosen, rejected = both_answers(row)
            chosen_reward, rejected_reward = self.rewards[side]([(row, chosen), (row, rejected)])
            if chosen_reward is None or rejected_reward is None:
                yield Outcome(item.id, score=None, flags=[TOO_LONG])
                continue
            # The output is the answer that the side preferred.
            details = {"chosen": chosen_reward, "rejected": rejected_reward}
            if chosen_reward == rejected_reward:
                yield Outcome(item.id, score=0.5, details=details)
            elif chosen_reward > rejected_reward:
                yield Outcome(item.id, score=1.0, output=_answer_text(chosen), details=details)
            else:
                yield Outcome(item.id, score=0.0, output=_answer_text(rejected), details=details)


def _answer_text(answer: list[Message]) -> str:
    return "\n\n".join(map(message_text, answer))
