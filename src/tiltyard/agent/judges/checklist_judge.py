"""The judge's work on one sample: a reference, a checklist that the reference passes, and a score for each side."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample, phase_of
from tiltyard.agent.envs.shell import ShellEnvironment, play_shells, terminal_factory
from tiltyard.agent.gates.proxy import FATAL, penalised, rollout_faults
from tiltyard.agent.judges.checklist import (
    Drafts,
    Question,
    drafting_calls,
    numbered,
    pinned,
    prune_questions,
    questions_of,
    shown,
)
from tiltyard.agent.judges.grading import grade, grading_call, weighted_share, without_idle_credit
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import JudgeSettings, TerminalSettings
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import assistant_texts
from tiltyard.arena.task import Side
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.rows import Message, Row
from tiltyard.generation.client import Call, CallFailed, Client, Planned, parse_reply
from tiltyard.generation.contestant import Answer, Contestant

SIDE_NAMES: dict[Side, str] = {"king": "previous_king", "challenger": "challenger"}
_TURN_TOKENS, _REROLL_TURNS = 8192, 5


@dataclass
class JudgeCase:
    sample: Sample
    horizon: int
    turns: dict[Side, list[Message]]


@dataclass
class Checklist:
    questions: list[Question]
    reference: list[Message]
    verified: bool
    """Whether the reference was graded on it. If so, it holds only the questions that the reference passes."""


class _Reference(Contestant):
    """The judge's own model. Its turns are cached, as all of the judge's calls are."""

    def __init__(self, client: Client, profile: Profile) -> None:
        self.client, self.provider = client, pinned(profile.judge)

    def call(self, messages: Sequence[Message]) -> Call:
        return Call(list(shown(messages)), max_tokens=_TURN_TOKENS, provider=self.provider)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        return (Answer(at, self.client.ask(self.call(row.messages), str)) for at, row in enumerate(rows))


class ChecklistJudge:
    def __init__(self, settings: JudgeSettings, profile: Profile, client: Client) -> None:
        self.settings, self.profile, self.rules, self.client = settings, profile, profile.judge, client
        self.player = _Reference(client, profile)

    def examine(self, case: JudgeCase) -> dict[str, Any]:
        """A record of the competition's. A sample that could not be judged is not `scored`, and says why.

        With no checklist it has no scores. A rollout that could not be graded gets the score that is worst for the
        challenger, since leaving the sample out might drop one of its losses.
        """
        record: dict[str, Any] = {"sample_id": case.sample.id, "scoring_mode": "binary", "questions": []}
        record |= {"question_source": f"{self.settings.reference} reference", "judge_results": [], "error": None}
        record |= {"king_score": None, "challenger_score": None, "scored": False}
        try:
            checklist = self._known(case) or self._checklist(case)
        except CallFailed as error:
            return record | {"error": f"no checklist: {error}"}
        results = {side: self._score(case, side, checklist) for side in SIDE_NAMES}
        record |= {"questions": list(map(asdict, checklist.questions)), "judge_results": list(results.values())}
        for side, one in results.items():
            record[f"{side}_score"] = one["yes_rate"] if one["parse_ok"] else float(side == "king")
        if failed := next((one for one in results.values() if not one["parse_ok"]), None):
            return record | {"error": f"{failed['side']}: {failed['error']}"}
        return record | {"scored": True}

    def plan(self, case: JudgeCase) -> Iterator[Planned]:
        """The calls that are not in the cache. Until there is a reference, the recording or the king stands in."""
        sample, checklist = case.sample, self._known(case)

        def planned(purpose: str, calls: Sequence[Call]) -> Iterator[Planned]:
            if calls := [call for call in calls if not self.client.has(call)]:
                read, written = sum(call.tokens for call in calls), sum(map(self.client.max_tokens, calls))
                yield Planned(sample.id, purpose, len(calls), read, written)

        if checklist:
            questions = checklist.questions
        else:
            reference = _first_turns(sample.recorded or case.turns["king"], case.horizon)
            if self.settings.reference == "model":
                turns = [self.player.call(sample.messages + reference[: 2 * at]) for at in range(case.horizon)]
                yield from planned("reference turns, at most", turns)
                yield from planned("terminal replies, at most", turns * (self.settings.environment == "llm"))
            yield from planned("questions", list(drafting_calls(sample, reference, self.rules).values()))
            questions = numbered([Question("", "?" * 100, "?" * 100, "")] * sum(self.rules.questions.values()))
            yield from planned("grade the reference", [grading_call(sample, reference, questions, self.rules)])
        for side, turns_played in case.turns.items():
            if not set(rollout_faults(sample, turns_played, self.profile)) & set(FATAL):
                yield from planned(f"grade the {side}", [grading_call(sample, turns_played, questions, self.rules)])

    def _place(self, case: JudgeCase) -> Path:
        """A checklist is kept whole, since a real shell may answer the same reference differently next time."""
        own = self.settings
        made_by = (
            own.url,
            own.judge_model,
            own.reference,
            own.only(TerminalSettings).identity(),
            self.rules,
            self.profile.terminal,
        )
        return self.client.cache / f"checklist-{digest(case.sample, case.horizon, made_by)}.json"

    def _known(self, case: JudgeCase) -> Checklist | None:
        if not self._place(case).exists():
            return None
        record = read_record(self._place(case))
        return Checklist([Question(**one) for one in record["questions"]], record["reference"], True)

    def _checklist(self, case: JudgeCase) -> Checklist:
        try:
            checklist = self._draw_up(case.sample, case.horizon)
        except CallFailed:
            if case.horizon <= _REROLL_TURNS:
                raise
            checklist = self._draw_up(case.sample, _REROLL_TURNS)
        if checklist.verified:
            write_record(self._place(case), asdict(checklist), cached=True)
        return checklist

    def _draw_up(self, sample: Sample, horizon: int) -> Checklist:
        reference = self._reference(sample, horizon)
        drafted: list[Question] = []
        for name, call in drafting_calls(sample, reference, self.rules).items():
            drafted += questions_of(name, self.client.ask(call, lambda text: parse_reply(text, Drafts)), self.rules)
        questions = prune_questions(drafted, phase_of(sample.messages), self.rules)
        if len(questions) < self.rules.fewest_questions:
            raise CallFailed(f"only {len(questions)} of {len(drafted)} questions were usable")
        try:
            answers = grade(self.client, grading_call(sample, reference, questions, self.rules), questions)
        except CallFailed:
            return Checklist(questions, reference, False)
        passed = [question for question, one in zip(questions, answers, strict=True) if one.answer]
        if len(passed) < min(8, max(4, len(questions) // 2)):
            raise CallFailed(f"the reference passes only {len(passed)} of its own {len(questions)} questions")
        return Checklist(numbered(passed), reference, True)

    def _reference(self, sample: Sample, horizon: int) -> list[Message]:
        if self.settings.reference == "recorded":
            return _first_turns(sample.recorded, horizon)
        shell = ShellEnvironment(
            sample, horizon, terminal_factory(self.settings, self.profile, self.client.cache, self.client)
        )
        (episode,) = play_shells(self.player, [shell], "reference", 1)
        if episode.error:
            raise CallFailed(episode.error)
        return shell.turns

    def _score(self, case: JudgeCase, side: Side, checklist: Checklist) -> dict[str, Any]:
        sample, turns, questions, own = case.sample, case.turns[side], checklist.questions, self.settings
        found = rollout_faults(sample, turns, self.profile)
        result: dict[str, Any] = {"side": SIDE_NAMES[side], "judge_model": own.judge_model, "provider": own.url}
        result |= {"faults": found, "answers": {}, "explanations": {}, "yes_rate": 0.0, "parse_ok": True, "error": None}
        if set(found) & set(FATAL):
            return result
        try:
            replies = grade(self.client, grading_call(sample, turns, questions, self.rules), questions)
        except CallFailed as error:
            return result | {"yes_rate": None, "parse_ok": False, "error": str(error)}
        answers = {one.id: one.answer for one in replies}
        if not checklist.verified and any(map(turn_edits, assistant_texts(checklist.reference))):
            answers = without_idle_credit(answers, questions, sample, turns)
        result |= {"answers": answers, "explanations": {one.id: one.explanation for one in replies}}
        return result | {"yes_rate": penalised(weighted_share(answers, questions, self.rules), found)}


def _first_turns(messages: list[Message], count: int) -> list[Message]:
    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: starts[count]] if count < len(starts) else messages
