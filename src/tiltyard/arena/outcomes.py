"""From an answer to its outcome: the score, the flags, and the details that figures are made of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiltyard.arena.task import CUT_SHORT, FAILED, REFUSED, TOO_LONG, UNREAD, Outcome
from tiltyard.contestants.contestant import NOT_LOGGED, Answer
from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.answers.labels import label_key
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row, message_text
from tiltyard.environments.episodes import Episode
from tiltyard.scoring.reading import final_answer
from tiltyard.scoring.scorer import PartialSum, Scorer
from tiltyard.targets.target import Target


class OutcomeScorer:
    def __init__(self, scorer: Scorer, rows: Sequence[Row], targets: Sequence[Target]) -> None:
        self.scorer = scorer
        self.targets = targets
        known = [*(row.answer for row in rows), *(label for target in targets for label in target.choices)]
        self.labels = {label_key(final_answer(label)): label for label in known} if scorer.name == "label" else {}

    def outcome(self, name: str, episode: Episode, row: Row) -> Outcome:
        """`row` is the item, without the side's worked examples."""
        found = self._of_last_answer(name, replace(episode, row=row))
        if not episode.environment:
            return found
        asked, own = episode.row.prompt[-1]["content"], "".join(one["content"] for one in row.prompt[-1:])
        opening = [{"role": "environment", "content": asked.removeprefix(own)}] * (asked != own)
        said = "\n\n".join(f"[{one['role']}] {message_text(one)}" for one in [*opening, *episode.messages])
        details = found.details | {"parts": episode.figures | found.details.get("parts", {})}
        details |= {"answer": found.output}
        return Outcome(
            name, found.score, said, [*found.flags, *sorted(episode.counts.keys() - episode.figures)], details
        )

    def _of_last_answer(self, name: str, episode: Episode) -> Outcome:
        assert self.scorer.score
        answer, row = episode.answers[-1], episode.row
        details: dict[str, Any] = {"truth": self._label(row.answer)} if self.labels else {}
        if answer.failure == NOT_LOGGED:
            return Outcome(name, None, flags=[NOT_LOGGED], details=details)
        if answer.failure:
            return Outcome(name, None, flags=[FAILED], details=details | {"error": answer.failure})
        if answer.refused:
            return Outcome(name, 0.0, answer.whole, [REFUSED], details)
        if episode.error:
            return Outcome(name, None, flags=[TOO_LONG], details=details)
        (score,) = self.scorer.score([episode])
        flags = [CUT_SHORT] * answer.cut_short + [UNREAD] * (score is None)
        flags += [f"{UNREAD} by {term}" for term in score.missing] if isinstance(score, PartialSum) else []
        details |= {"opened": answer.opened} if answer.opened else {}
        details |= {"ids": answer.ids} if answer.branch else {}
        details |= {} if answer.confidence is None else {"confidence": answer.confidence}
        if self.labels:
            details["label"] = details["truth"] if score else self._label(answer.whole)
        parts = self.scorer.parts(answer.whole, row) if self.scorer.parts else {}
        for target in reversed(self.targets):  # Where the sides have different ones, the first counts.
            parts |= target.subscores(after_thinking(answer.whole))
        return Outcome(name, float(score or 0), answer.whole, flags, details | ({"parts": parts} if parts else {}))

    def again(self, stored: Outcome, row: Row) -> Outcome:
        """The same answer, as the metric scores it today."""
        opened, ids, flags = stored.details.get("opened", ""), stored.details.get("ids"), stored.flags
        said = Answer(
            0, stored.output.removeprefix(opened), CUT_SHORT in flags, opened, Branch.of([0], ids) if ids else None
        )
        said.refused, said.confidence = REFUSED in flags, stored.details.get("confidence")
        (episode := Episode(0, row)).take(said)
        return self.outcome(stored.id, episode, row)

    def _label(self, text: str) -> str | None:
        return self.labels.get(label_key(final_answer(text)))
