"""The duel of two ways to tell which answer of a pair was chosen."""

from collections.abc import Iterator, Sequence

from tiltyard.arena.task import TOO_LONG, Item, Outcome, Side, Task
from tiltyard.core.hashing import digest
from tiltyard.data.rows.dedup import group_keys, was_trained
from tiltyard.data.rows.row import Message, Row, message_text, transcript
from tiltyard.models.lineage import Lineage
from tiltyard.scoring.reward_model import RewardModel, both_answers


class LengthRule:
    """A rule that needs no model. It prefers shorter answers if those won more of the `trained` pairs."""

    def __init__(self, trained: Sequence[Row]) -> None:
        sizes = [[len(_text(answer)) for answer in both_answers(row)] for row in trained]
        self.sign = -1 if sum(good < bad for good, bad in sizes) > sum(good > bad for good, bad in sizes) else 1
        self.name = f"the {'longer' if self.sign > 0 else 'shorter'} answer wins"

    def __call__(self, cases: Sequence[tuple[Row, list[Message]]]) -> list[float | None]:
        return [self.sign * len(_text(answer)) for _, answer in cases]


class PairAccuracyTask(Task):
    """A pair scores 1 if its chosen answer gets the higher reward, and a half for a tie."""

    metric, bounds = "accuracy", (0, 1)
    hindrances = {TOO_LONG: "Use pairs that fit its context."}  # noqa: RUF012

    def __init__(self, rows: Sequence[Row], challenger: RewardModel, king: RewardModel | LengthRule) -> None:
        self.rows = {str(at): row for at, row in enumerate(rows, 1)}
        self.rankers: dict[Side, RewardModel | LengthRule] = {"challenger": challenger, "king": king}
        self.names = {
            side: one.name if isinstance(one, LengthRule) else one.source.name for side, one in self.rankers.items()
        }
        self.remarks = [f"The king is the rule that {king.name}."] if isinstance(king, LengthRule) else []
        self.items = [
            Item(name, key, transcript(row.prompt), _text(both_answers(row)[0]))
            for (name, row), key in zip(self.rows.items(), group_keys(rows, True, 0), strict=True)
        ]

    def identity(self, side: Side) -> str:
        own = self.rankers[side]
        return digest(
            own.name if isinstance(own, LengthRule) else own.source.fingerprint, [*map(_whole, self.rows.values())]
        )

    def overlap(self) -> Iterator[str]:
        total = len(self.rows)
        for side, own in self.rankers.items():
            known = set() if isinstance(own, LengthRule) else Lineage.of(own.source).prompts
            if seen := sum(was_trained(row, known, True) for row in self.rows.values()):
                yield f"{seen:,} of the {total:,} prompts were in the {side}'s training data, which flatters it."

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        for item in items:
            answers = both_answers(row := self.rows[item.id])
            good, bad = self.rankers[side]([(row, answer) for answer in answers])
            if good is None or bad is None:
                yield Outcome(item.id, None, flags=[TOO_LONG])
            else:
                score, picked = (good > bad) + (good == bad) / 2, "" if good == bad else _text(answers[good < bad])
                yield Outcome(item.id, score, picked, details={"chosen": good, "rejected": bad})


def _whole(row: Row) -> str:
    return digest(row.content)


def _text(answer: list[Message]) -> str:
    return "\n\n".join(map(message_text, answer))
