"""The items that a duel's sides disagree on, and the log of what a person chose on them.

A choice is stored under a hash of the prompt and both answers, and not under the item's number. So it holds wherever
those three meet again, and is never applied to the answers of another model.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.arena.task import SIDES, Item, Side
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CHOICES, REFERENCES
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import append_log, json_lines, read_log, write_text
from tiltyard.data.rows.row import Message

_CHOICES_VERSION = 1


@dataclass(frozen=True)
class Disagreement:
    """An item on which the sides' answers differ."""

    item: Item
    answers: dict[Side, str]
    """Without their reasoning. A side that gave none has an empty text."""
    labels: dict[Side, list[str]]
    king_hindered: bool
    """Whether the king had no fair attempt at it. The king then counts as right."""

    @cached_property
    def key(self) -> str:
        """A hash of what the person is shown."""
        return digest(self.item.prompt, self.answers)

    @property
    def shown_order(self) -> Sequence[Side]:
        """The sides whose answers are shown as A and as B."""
        return SIDES if seed_of(self.key, "sides") % 2 else SIDES[::-1]

    def difference(self, choice: "Choice") -> int:
        """Return 1 if only the challenger is right, -1 if only the king is, and otherwise 0."""
        challenger, king = self.scores(choice)
        return challenger - king

    def scores(self, choice: "Choice") -> tuple[int, int]:
        """Return the challenger's score and the king's."""
        challenger = "challenger" in choice.right and bool(self.answers["challenger"])
        return int(challenger), int("king" in choice.right or self.king_hindered)


@dataclass(frozen=True)
class Choice:
    """What a person decided on one disagreement."""

    right: list[Side]
    """The sides whose answers are right."""
    reference: str | None
    """The right answer, unless neither side had it and the person typed none."""
    by: str
    """`page` or `sheet`."""


class ChoiceLog:
    """choices.jsonl in a duel's folder. It only grows: a later line for a key replaces or takes back an earlier one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.choices: dict[str, Choice] = {}
        """By the disagreement's key, with the latest last."""
        self._prompts: dict[str, list[Message] | None] = {}
        for line in read_log(folder / CHOICES):
            if line["format_version"] != _CHOICES_VERSION:
                raise TiltyardError(f"{folder / CHOICES} was written by a newer Tiltyard. Upgrade to open it.")
            self._apply(line)

    def write(self, key: str, choice: Choice | None, prompt: list[Message] | None = None) -> None:
        """Store a choice, with the messages that were answered if those are known. None takes the choice back."""
        line = {"format_version": _CHOICES_VERSION, "key": key, "choice": choice and asdict(choice), "prompt": prompt}
        append_log(self.folder / CHOICES, line)
        self._apply(line)

    def write_references(self) -> int:
        """Write each prompt that has a right answer to references.jsonl, as a row to train on. Return how many."""
        rows = {}
        for key, choice in self.choices.items():
            prompt = self._prompts[key]
            if prompt and choice.reference:
                rows[digest(prompt)] = {"messages": [*prompt, {"role": "assistant", "content": choice.reference}]}
        if rows or (self.folder / REFERENCES).exists():
            write_text(self.folder / REFERENCES, json_lines(rows.values()))
        return len(rows)

    def _apply(self, line: dict[str, Any]) -> None:
        self.choices.pop(line["key"], None)
        if choice := line["choice"]:
            self.choices[line["key"]] = Choice(choice["right"], choice["reference"], choice["by"])
            self._prompts[line["key"]] = line["prompt"]
