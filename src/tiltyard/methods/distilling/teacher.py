"""A teacher whose every answer is logged on disk, so that none is paid for twice.

An answer's key is a hash of the question and of all that decides the answer. So a run that is stopped, or repeated with
more prompts, asks only for what its log lacks.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from tiltyard.arena.breakdown import cost_of
from tiltyard.arena.fairness import source_of
from tiltyard.arena.sides import DuelSide
from tiltyard.contestants.contestant import Answer, Contestant, openai_messages, timed
from tiltyard.contestants.endpoints.connection import ChatCall
from tiltyard.contestants.endpoints.endpoint import endpoint_messages
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, progress, say
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.migrations.records import TEACHER_LOG_VERSION
from tiltyard.core.storage import append_log, read_log, write_log
from tiltyard.data.rendering.template import read_override
from tiltyard.data.rows.row import Message, Row

TEACHER_LOG = "teacher.jsonl"
BEYOND_MAX_CALLS = "beyond --max-calls"
# An endpoint's tokenizer is not at hand, so a plan estimates tokens from characters.
CHARACTERS_PER_TOKEN = 4
_LOGGED_FIELDS = ("text", "cut_short", "opened", "refused", "failure", "confidence", "tokens", "seconds")
T = TypeVar("T")


class Question(NamedTuple):
    """One answer to ask the teacher for."""

    row: Row
    sample: int = 0
    """0 for the teacher's usual answer. Those that are drawn for --samples are numbered from 1."""


@dataclass
class TeacherPlan:
    """The calls that a distillation would make, as a dry run counts them. Tokens are estimated from characters."""

    calls: int
    cached: int
    """Answers that are in the log already."""
    input_tokens: int
    max_output_tokens: int
    max_cost: float | None
    exact: bool = True
    """False for episodes, whose calls and tokens are the most that they can be."""

    def lines(self) -> list[str]:
        """Return the plan as text to print."""
        calls = counted(self.calls, "call")
        if not self.exact:
            calls = f"At most {calls}"
        cost = "Give --teacher-price for the cost."
        if self.max_cost is not None:
            cost = f"They cost at most {self.max_cost:.4g}."
        return [
            f"{calls} to make, with {self.cached:,} answered already: about "
            f"{self.input_tokens:,} tokens in, and at most {self.max_output_tokens:,} out. {cost}"
        ]


class Teacher(Contestant):
    """A contestant that answers from its log, and asks the real teacher for the rest.

    It is also the king of the closing duel, which therefore makes no further calls.
    """

    def __init__(self, side: DuelSide, sampling_side: DuelSide, out: Path, max_calls: int | None = None) -> None:
        """`side` is the real teacher, and `sampling_side` is the same one at the temperature for --samples."""
        self.side = side
        self.sampling_side = sampling_side
        self.max_calls = max_calls
        self.name = side.contestant.name
        self.kind = side.contestant.kind
        self.target = side.contestant.target
        # As the king, a model on disk is checked for broken weights and for having seen the items.
        self.source = source_of(side.contestant)
        self.examples = side.shots
        # Whether a call that is logged as failed is made again.
        self.retries_failures = False
        self._sample = 0
        self._side_hash = _hash_of(side)
        self._sampling_side_hash = _hash_of(sampling_side)

        self._log_path = out / TEACHER_LOG
        ranks.on_main(lambda: safe_files.require_free(self._log_path))
        self.logged = {entry["key"]: entry for entry in ranks.on_main(lambda: read_log(self._log_path))}
        self._new_keys: list[str] = []

    @property
    def identity(self) -> str:
        """A hash of the teacher and of which calls have failed, since a retry may change those answers."""
        failed_keys = sorted(key for key, entry in self.logged.items() if entry["failure"])
        return digest(self._side_hash, failed_keys)

    @property
    def calls(self) -> int:
        """The number of new answers that this command has asked for."""
        return len(self._new_keys)

    def for_sample(self, sample: int) -> "Teacher":
        """Return a contestant that gives the sample with this number, and shares this one's log."""
        teacher = copy(self)
        teacher._sample = sample
        return teacher

    def adopt(self, row: Row, answer: Answer) -> None:
        """Take an answer that the teacher gave to a row before this run, so that it is not asked again."""
        question = Question(row)
        self.logged.setdefault(self._key(question), self._entry(question, answer))

    def logged_answer(self, question: Question) -> Answer:
        """Return the answer to a question that has been asked."""
        entry = self.logged[self._key(question)]
        return Answer(0, trained=entry.get("trained", True), **{name: entry[name] for name in _LOGGED_FIELDS})

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Yield an answer to each row. An episode's later turns cannot be known beforehand, so they are asked here."""
        questions = [Question(row, self._sample) for row in rows]
        missing = self._missing(questions, self.retries_failures)
        if self.max_calls is not None:
            calls_left = max(0, self.max_calls - len(self.logged))
            missing = missing[:calls_left]
        self._fetch(missing, advance=lambda: None)
        for index, question in enumerate(questions):
            if self._key(question) in self.logged:
                yield replace(self.logged_answer(question), index=index)
            else:
                yield Answer(index, "", failure=BEYOND_MAX_CALLS)

    def release(self) -> None:
        """Free whatever the real teacher holds in memory."""
        self.side.contestant.release()
        self.sampling_side.contestant.release()

    def plan(self, questions: Sequence[Question], price: tuple[float, float] | None) -> TeacherPlan:
        """Return what it would take to answer these questions. No call is made."""
        settings = self.side.settings
        missing = self._missing(questions, retry_failures=True)
        input_tokens = 0
        for row, _ in missing:
            call = ChatCall(self._messages(self.side.asked(row)))
            input_tokens += call.tokens + len(str(row.tools or "")) // CHARACTERS_PER_TOKEN
        output_tokens = len(missing) * settings.max_new_tokens
        distinct_questions = len({self._key(question) for question in questions})
        return TeacherPlan(
            calls=len(missing),
            cached=distinct_questions - len(missing),
            input_tokens=input_tokens,
            max_output_tokens=output_tokens,
            max_cost=cost_of(input_tokens, output_tokens, price) or None,
        )

    def ask(self, questions: Sequence[Question]) -> None:
        """Get an answer to every question that the log lacks, and say how many tokens the new ones took."""
        missing = self._missing(questions, self.retries_failures)
        if not missing:
            return

        def fetch() -> None:
            with progress("teacher", len(missing)) as advance:
                self._fetch(missing, advance)

        self.on_main(fetch)
        answers = [self.logged_answer(question) for question in missing]
        usage = [answer.tokens for answer in answers if answer.tokens]
        if usage:
            mean_in, mean_out = map(fmean, zip(*usage, strict=True))
            say(f"The teacher's new answers took {mean_in:,.0f} tokens in and {mean_out:,.0f} out each.")

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work`, which asks the teacher, on rank 0 alone. Every rank then has its result and the new answers."""
        try:
            result, self.logged, self._new_keys = ranks.on_main(lambda: (work(), self.logged, self._new_keys))
        finally:
            self.release()
        return result

    def _messages(self, row: Row) -> list[Message]:
        """Return the messages that the real teacher reads for a row."""
        system = self.side.settings.system
        if self.kind == "endpoint":
            return endpoint_messages(row, system, self.target)
        return openai_messages(row, system)

    def _key(self, question: Question) -> str:
        row, sample = question
        side_hash = self._sampling_side_hash if sample else self._side_hash
        # A teacher that is a column of the data has its answer among the row's fields.
        fields = row.fields if self.kind == "column" else None
        return digest(side_hash, row.prompt, row.tools, sample, fields)

    def _missing(self, questions: Sequence[Question], retry_failures: bool) -> list[Question]:
        """Return the questions that need a call. Of those that share a key, the first stands for all."""
        by_key = {self._key(question): question for question in reversed(questions)}
        missing = []
        for key in reversed(by_key):
            if key not in self.logged or (retry_failures and self.logged[key]["failure"]):
                missing.append(by_key[key])
        return missing

    def _fetch(self, questions: list[Question], advance: Callable[[], object]) -> None:
        """Ask the real teacher, and log each answer as it arrives."""
        if questions and not self._new_keys:
            write_log(self._log_path, self.logged.values())  # A crash may have left half of a line.
        usual = [question for question in questions if not question.sample]
        sampled = [question for question in questions if question.sample]
        for side, asked in ((self.side, usual), (self.sampling_side, sampled)):
            if not asked:
                continue
            rows = [side.asked(row) for row, _ in asked]
            seeds = [seed_of(side.settings.seed, row.prompt_key, sample) for row, sample in asked]
            for answer in timed(side.contestant, rows, seeds):
                self._log(asked[answer.index], answer)
                advance()

    def _log(self, question: Question, answer: Answer) -> None:
        entry = self._entry(question, answer)
        self.logged[entry["key"]] = entry
        append_log(self._log_path, entry)
        self._new_keys.append(entry["key"])

    def _entry(self, question: Question, answer: Answer) -> dict[str, Any]:
        prompt = question.row.prompt[-1]["content"]
        entry: dict[str, Any] = {"format_version": TEACHER_LOG_VERSION, "key": self._key(question), "prompt": prompt}
        if not answer.trained:
            entry["trained"] = False
        return entry | {name: getattr(answer, name) for name in _LOGGED_FIELDS}


def _hash_of(side: DuelSide) -> str:
    """Return a hash of all that decides a teacher's answers."""
    settings = side.settings
    teacher = side.contestant
    seed = settings.seed if settings.temperature else 0
    sampling = (settings.system, settings.max_new_tokens, settings.temperature, settings.top_k, settings.top_p, seed)
    # How a model is loaded or rendered means nothing to an endpoint.
    loading = []
    if teacher.kind == "model":
        loading = [read_override(settings.chat_template), settings.max_seq_len, settings.load_in_4bit]
    shots = [row.content for row in side.shots]
    return digest(teacher.identity, sampling, loading, teacher.target.identity, shots)
