"""A review under way: it takes a person's choices, and keeps the duel's folder up to date with them."""

import re
from dataclasses import asdict
from pathlib import Path

from tiltyard.arena.breakdown import Usage
from tiltyard.arena.play import read_outcomes
from tiltyard.arena.result import DuelResult
from tiltyard.arena.task import SIDES, Item
from tiltyard.arena.unreferenced.choices import Choice, Disagreement
from tiltyard.arena.unreferenced.result import review_result
from tiltyard.arena.unreferenced.review import Review
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import PROMPTS
from tiltyard.core.storage import read_log, read_record, write_record
from tiltyard.data.rows.row import Message
from tiltyard.reviewing.sources import run_of
from tiltyard.reviewing.threshold import ThresholdReview

OPTIONS = ("a", "b", "both", "neither")
# How the transcript of several messages, or one with an image, shows itself.
_NOT_PLAIN_TEXT = re.compile(r"^\[(?:system|user)\] |<image [0-9a-f]{16}>")


class ReviewSession:
    """The review of the duel in `folder`, whose lock the caller holds.

    A session that is `for_threshold` asks what could lower a student's threshold, and any other asks what could change
    the verdict.
    """

    def __init__(self, folder: Path, for_threshold: bool = False) -> None:
        self.folder = folder
        self.record = read_record(folder / "duel.json")
        items = [Item(**line) for line in read_log(folder / "items.jsonl")]
        outcomes = {side: {one.id: one for one in read_outcomes(folder / f"{side}.jsonl")} for side in SIDES}
        if any(item.id not in outcomes[side] for item in items for side in SIDES):
            raise TiltyardError(f"{folder} lacks some answers. Repeat the duel's command to finish it.")
        self.review = Review(folder, self.record, items, outcomes)
        self._messages = {line["id"]: line["messages"] for line in read_log(folder / PROMPTS)}
        self.run = run_of(folder)
        threshold = ThresholdReview.of(self.run, self.review) if self.run and for_threshold else None
        if for_threshold and not threshold:
            raise TiltyardError("There is no threshold to lower. Give a run of `distill` or `auto` with --tolerance.")
        self.aim = threshold or self.review
        """What the choices are for, which decides the questions."""

    def choice_of(self, disagreement: Disagreement, option: str, by: str) -> Choice:
        """Return the choice that one of `OPTIONS` stands for."""
        first, second = disagreement.shown_order
        right = {"a": [first], "b": [second], "both": list(SIDES), "neither": []}[option]
        whole = [side for side in right if side == "challenger" or not disagreement.king_hindered]
        return Choice(right, disagreement.answers[whole[-1]] if whole else None, by)

    def typed_choice(self, disagreement: Disagreement, answer: str, by: str) -> Choice:
        """Return the choice of a person who typed the right answer. A side that gave the same one is right."""
        reader = self.review.reader
        right = [side for side in SIDES if reader.key(disagreement.answers[side]) == reader.key(answer)]
        return Choice(right, reader.key(answer) if reader.are_labels else answer.strip(), by)

    def choose(self, disagreement: Disagreement, choice: Choice | None) -> None:
        """Store a choice or, with None, take it back."""
        self.review.log.write(disagreement.key, choice, self._prompt_of(disagreement))

    def undo(self) -> Disagreement | None:
        """Take back the latest choice, and return what it was about."""
        judged = list(self.review.differences)
        if not judged:
            return None
        disagreement = self.review.by_key[judged[-1]]
        self.choose(disagreement, None)
        return disagreement

    def save_result(self) -> DuelResult:
        """Store the verdict so far as the duel's, and return it."""
        result = review_result(self.review)
        stored = self.record.get("result", {})
        result.warnings = stored.get("warnings", result.warnings)
        result.figures = stored.get("figures", {})
        result.usage = {side: Usage(**usage) for side, usage in stored.get("usage", {}).items()}
        write_record(self.folder / "duel.json", self.record | {"result": asdict(result)})
        return result

    def _prompt_of(self, disagreement: Disagreement) -> list[Message] | None:
        """Return the messages that were answered. A duel by a metric stores only their transcript."""
        item = disagreement.item
        if item.id in self._messages:
            messages: list[Message] | None = self._messages[item.id]
            return messages
        return None if _NOT_PLAIN_TEXT.search(item.prompt) else [{"role": "user", "content": item.prompt}]
