"""A teacher whose every answer is kept on disk, so that none is paid for twice."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from tiltyard.arena.breakdown import cost_of
from tiltyard.arena.fairness import source_of
from tiltyard.arena.sides import DuelSide
from tiltyard.contestants.contestant import Answer, Contestant, openai_messages, timed
from tiltyard.contestants.endpoints.connection import Call
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, progress, say
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.migrations.records import TEACHER_LOG_VERSION
from tiltyard.core.storage import append_log, read_log, write_log
from tiltyard.data.rendering.template import read_override
from tiltyard.data.rows.row import Row

ANSWERS, BEYOND = "teacher.jsonl", "beyond --max-calls"
_KEPT = ("text", "cut_short", "opened", "refused", "failure", "confidence", "tokens", "seconds")
# A prompt, and which of its samples.
Question = tuple[Row, int]
T = TypeVar("T")


@dataclass
class TeacherPlan:
    """What a dry run counts. An endpoint's tokenizer is not at hand, so tokens are a quarter of the characters."""

    calls: int
    cached: int
    input_tokens: int
    max_output_tokens: int
    max_cost: float | None
    exact: bool = True
    """False for episodes, whose calls and tokens are the most that they can be."""

    def lines(self) -> list[str]:
        cost = (
            "Give --teacher-price for the cost." if self.max_cost is None else f"They cost at most {self.max_cost:.4g}."
        )
        calls = "At most " * (not self.exact) + counted(self.calls, "call")
        return [
            f"{calls} to make, with {self.cached:,} answered already: about "
            f"{self.input_tokens:,} tokens in, and at most {self.max_output_tokens:,} out. {cost}"
        ]


class Teacher(Contestant):
    """As a contestant it gives the answers that it has kept, which is how it plays the closing duel."""

    def __init__(self, seat: DuelSide, sampling: DuelSide, out: Path, max_calls: int | None = None) -> None:
        """`sampling` is the same teacher at the temperature for --samples. Those are numbered from 1."""
        self.duel_sides, self.log, inner = (seat, sampling), out / ANSWERS, seat.contestant
        self.name, self.kind, self.target = inner.name, inner.kind, inner.target
        # As the king, a model on disk is checked for broken weights and for having seen the items.
        self.source, self.examples = source_of(inner), seat.shots
        self.max_calls, self.retries, self.sample, self._new = max_calls, False, 0, list[str]()
        self._names = [self._name(one) for one in self.duel_sides]
        ranks.on_main(lambda: safe_files.require_free(self.log))
        self.kept = {entry["key"]: entry for entry in ranks.on_main(lambda: read_log(self.log))}

    @property
    def identity(self) -> str:
        return digest(self._names[0], sorted(key for key, entry in self.kept.items() if entry["failure"]))

    def key(self, question: Question) -> str:
        row, sample = question
        logged = row.fields if self.kind == "column" else None
        return digest(self._names[sample > 0], row.prompt, row.tools, sample, logged)

    def said(self, question: Question) -> Answer:
        entry = self.kept[self.key(question)]
        return Answer(0, **{name: entry[name] for name in _KEPT})

    @property
    def calls(self) -> int:
        """New answers that this command has asked for."""
        return len(self._new)

    def drawing(self, sample: int) -> "Teacher":
        """The same teacher and answers, as it plays one of several samples."""
        (other := copy(self)).sample = sample
        return other

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """An episode's later turns cannot be known beforehand, so they are asked here."""
        questions = [(row, self.sample) for row in rows]
        missing = self._missing(questions, self.retries)
        self._fetch(missing[: self.max_calls and max(0, self.max_calls - len(self.kept))], lambda: None)
        for at, one in enumerate(questions):
            yield replace(self.said(one), index=at) if self.key(one) in self.kept else Answer(at, "", failure=BEYOND)

    def release(self) -> None:
        for seat in self.duel_sides:
            seat.contestant.release()

    def plan(self, questions: Sequence[Question], price: tuple[float, float] | None) -> TeacherPlan:
        missing, seat = self._missing(questions, retry=True), self.duel_sides[0]
        calls = [Call(openai_messages(seat.asked(row), seat.settings.system)) for row, _ in missing]
        read = sum(call.tokens + len(str(row.tools or "")) // 4 for call, (row, _) in zip(calls, missing, strict=True))
        written = len(missing) * seat.settings.max_new_tokens
        cost = cost_of(read, written, price)
        return TeacherPlan(len(missing), len({*map(self.key, questions)}) - len(missing), read, written, cost or None)

    def ask(self, questions: Sequence[Question]) -> None:
        """With `retries`, calls that failed before are made again."""

        def fetch() -> None:
            with progress("teacher", len(missing)) as advance:
                self._fetch(missing, advance)

        if missing := self._missing(questions, self.retries):
            self.on_main(fetch)
        if spent := [tokens for one in missing if (tokens := self.said(one).tokens)]:
            read, written = map(fmean, zip(*spent, strict=True))
            say(f"The teacher's new answers took {read:,.0f} tokens in and {written:,.0f} out each.")

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 alone asks, and every rank then has the answers."""
        try:
            found, self.kept, self._new = ranks.on_main(lambda: (work(), self.kept, self._new))
        finally:
            self.release()
        return found

    def _fetch(self, missing: list[Question], advance: Callable[[], object]) -> None:
        if missing and not self._new:
            write_log(self.log, self.kept.values())  # A crash may have left half of a line.
        for sampled, seat in enumerate(self.duel_sides):
            some = [one for one in missing if (one[1] > 0) == sampled]
            seeds = [seed_of(seat.settings.seed, row.prompt_key, sample) for row, sample in some]
            for said in timed(seat.contestant, [seat.asked(row) for row, _ in some], seeds) if some else ():
                key, prompt = self.key(some[said.index]), some[said.index][0].prompt[-1]["content"]
                entry = {"format_version": TEACHER_LOG_VERSION, "key": key, "prompt": prompt}
                self.kept[key] = entry | {name: getattr(said, name) for name in _KEPT}
                append_log(self.log, self.kept[key])
                self._new.append(key)
                advance()

    def _missing(self, questions: Sequence[Question], retry: bool) -> list[Question]:
        once = {self.key(one): one for one in reversed(questions)}
        return [once[key] for key in reversed(once) if key not in self.kept or (retry and self.kept[key]["failure"])]

    @staticmethod
    def _name(seat: DuelSide) -> str:
        """What decides an answer. How the student is loaded or rendered means nothing to an endpoint."""
        own, inner = seat.settings, seat.contestant
        asking = (
            own.system,
            own.max_new_tokens,
            own.temperature,
            own.top_k,
            own.top_p,
            own.seed if own.temperature else 0,
        )
        local = [read_override(own.chat_template), own.max_seq_len, own.load_in_4bit] * (inner.kind == "model")
        return digest(inner.identity, asking, local, inner.target.identity, [row.content for row in seat.shots])
