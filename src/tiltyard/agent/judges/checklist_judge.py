"""The judge's work on one sample.

It gets a reference rollout, drafts a checklist from it, keeps the questions that the reference itself passes, and
grades each side's rollout on those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample, phase_of
from tiltyard.agent.envs.shell import ShellEnvironment, play_rollouts
from tiltyard.agent.envs.terminals import terminal_factory
from tiltyard.agent.gates.duel import SIDE_NAMES
from tiltyard.agent.gates.proxy import is_fatal, penalised, rollout_faults
from tiltyard.agent.judges.checklist import (
    ChecklistQuestion,
    Drafts,
    drafted_questions,
    drafting_calls,
    numbered,
    pinned_routing,
    prune_questions,
    shown_to_judge,
)
from tiltyard.agent.judges.grading import grade, grading_call, weighted_share, without_idle_credit
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import JudgeSettings, TerminalSettings
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import assistant_indices, assistant_texts
from tiltyard.arena.task import Side
from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.endpoints.judge_client import CallFailed, ChatCall, JudgeClient, PlannedCalls, parse_reply
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.rows.row import Message, Row

_REFERENCE_TURN_TOKENS = 8192
# If a reference gives no usable checklist, one of so many turns is tried.
_RETRY_HORIZON = 5
# The reference must pass half of its own questions, within these bounds.
_MIN_REQUIRED_PASSES = 4
_MAX_REQUIRED_PASSES = 8
# What a dry run assumes of a question that is not written yet.
_PLACEHOLDER_QUESTION = ChecklistQuestion(id="", text="?" * 100, example_bad="?" * 100, tag="")
_SCORE_IF_UNGRADED: dict[Side, float] = {"king": 1.0, "challenger": 0.0}


@dataclass
class JudgeCase:
    """A duel's sample, the most turns that a side had, and each side's rollout."""

    sample: Sample
    horizon: int
    rollouts: dict[Side, list[Message]]


@dataclass
class Checklist:
    """A sample's questions, and the reference rollout that they were drawn from."""

    questions: list[ChecklistQuestion]
    reference: list[Message]
    verified: bool
    """Whether the reference was graded on it. If so, it holds only the questions that the reference passes."""


class _ReferenceAgent(Contestant):
    """The judge's own model, playing the reference. Its turns are cached, as all of the judge's calls are."""

    def __init__(self, client: JudgeClient, profile: Profile) -> None:
        self.client = client
        self.routing = pinned_routing(profile.judge)

    def call(self, messages: Sequence[Message]) -> ChatCall:
        return ChatCall(list(shown_to_judge(messages)), max_tokens=_REFERENCE_TURN_TOKENS, provider=self.routing)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        for index, row in enumerate(rows):
            yield Answer(index, self.client.ask(self.call(row.messages), str))


class ChecklistJudge:
    """Scores both sides' rollouts of a sample on one checklist, or lists the calls that this would take."""

    def __init__(self, settings: JudgeSettings, profile: Profile, client: JudgeClient) -> None:
        self.settings = settings
        self.profile = profile
        self.rules = profile.judge
        self.client = client
        self._reference_agent = _ReferenceAgent(client, profile)

    def score(self, case: JudgeCase) -> dict[str, Any]:
        """Return the competition's record for a sample. One that could not be judged is not `scored`, and says why.

        With no checklist it has no scores. A rollout that could not be graded gets the score that is worst for the
        challenger, since leaving the sample out might drop one of its losses.
        """
        record: dict[str, Any] = {
            "sample_id": case.sample.id,
            "scoring_mode": "binary",
            "questions": [],
            "question_source": f"{self.settings.reference} reference",
            "judge_results": [],
            "error": None,
            "king_score": None,
            "challenger_score": None,
            "scored": False,
        }
        try:
            checklist = self._cached_checklist(case) or self._new_checklist(case)
        except CallFailed as error:
            return record | {"error": f"no checklist: {error}"}
        record["questions"] = [asdict(question) for question in checklist.questions]

        errors = []
        for side in SIDE_NAMES:
            result = self._grade_side(case, side, checklist)
            record["judge_results"].append(result)
            if result["parse_ok"]:
                record[f"{side}_score"] = result["yes_rate"]
            else:
                record[f"{side}_score"] = _SCORE_IF_UNGRADED[side]
                errors.append(f"{result['side']}: {result['error']}")
        if errors:
            return record | {"error": errors[0]}
        return record | {"scored": True}

    def plan(self, case: JudgeCase) -> Iterator[PlannedCalls]:
        """Yield the calls that are not in the cache. Until there is a reference, the recording or king stands in."""
        sample = case.sample
        calls_by_purpose: dict[str, list[ChatCall]] = {}
        if checklist := self._cached_checklist(case):
            questions = checklist.questions
        else:
            reference = _first_turns(sample.recorded or case.rollouts["king"], case.horizon)
            if self.settings.reference == "model":
                prefixes = [sample.messages + reference[: 2 * turn] for turn in range(case.horizon)]
                turn_calls = [self._reference_agent.call(prefix) for prefix in prefixes]
                calls_by_purpose["reference turns, at most"] = turn_calls
                if self.settings.environment == "llm":
                    calls_by_purpose["terminal replies, at most"] = turn_calls
            calls_by_purpose["questions"] = list(drafting_calls(sample, reference, self.rules).values())
            questions = numbered([_PLACEHOLDER_QUESTION] * sum(self.rules.questions.values()))
            calls_by_purpose["grade the reference"] = [grading_call(sample, reference, questions, self.rules)]
        for side, rollout in case.rollouts.items():
            if not is_fatal(rollout_faults(sample, rollout, self.profile)):
                calls_by_purpose[f"grade the {side}"] = [grading_call(sample, rollout, questions, self.rules)]

        for purpose, calls in calls_by_purpose.items():
            if uncached := [call for call in calls if not self.client.has(call)]:
                input_tokens = sum(call.tokens for call in uncached)
                max_output_tokens = sum(map(self.client.max_tokens, uncached))
                yield PlannedCalls(sample.id, purpose, len(uncached), input_tokens, max_output_tokens)

    def _checklist_path(self, case: JudgeCase) -> Path:
        """Return where a checklist is cached. It is kept whole, since a real shell may answer differently next time."""
        settings = self.settings
        method = (
            settings.url,
            settings.judge_model,
            settings.reference,
            settings.only(TerminalSettings).identity(),
            self.rules,
            self.profile.terminal,
        )
        return self.client.cache / f"checklist-{digest(case.sample, case.horizon, method)}.json"

    def _cached_checklist(self, case: JudgeCase) -> Checklist | None:
        path = self._checklist_path(case)
        if not path.exists():
            return None
        record = read_record(path)
        questions = [ChecklistQuestion(**fields) for fields in record["questions"]]
        return Checklist(questions, record["reference"], verified=True)

    def _new_checklist(self, case: JudgeCase) -> Checklist:
        try:
            checklist = self._draft_checklist(case.sample, case.horizon)
        except CallFailed:
            if case.horizon <= _RETRY_HORIZON:
                raise
            checklist = self._draft_checklist(case.sample, _RETRY_HORIZON)
        if checklist.verified:
            write_record(self._checklist_path(case), asdict(checklist), cached=True)
        return checklist

    def _draft_checklist(self, sample: Sample, horizon: int) -> Checklist:
        """Return a checklist from a reference of up to `horizon` turns, or raise CallFailed if it is too short."""
        reference = self._reference_rollout(sample, horizon)
        drafted: list[ChecklistQuestion] = []
        for question_class, call in drafting_calls(sample, reference, self.rules).items():
            drafts = self.client.ask(call, lambda text: parse_reply(text, Drafts))
            drafted += drafted_questions(question_class, drafts, self.rules)
        questions = prune_questions(drafted, phase_of(sample.messages), self.rules)
        if len(questions) < self.rules.fewest_questions:
            raise CallFailed(f"only {len(questions)} of {len(drafted)} questions were usable")

        try:
            answers = grade(self.client, grading_call(sample, reference, questions, self.rules), questions)
        except CallFailed:
            return Checklist(questions, reference, verified=False)
        passed = [question for question, reply in zip(questions, answers, strict=True) if reply.answer]
        required = min(_MAX_REQUIRED_PASSES, max(_MIN_REQUIRED_PASSES, len(questions) // 2))
        if len(passed) < required:
            raise CallFailed(f"the reference passes only {len(passed)} of its own {len(questions)} questions")
        return Checklist(numbered(passed), reference, verified=True)

    def _reference_rollout(self, sample: Sample, horizon: int) -> list[Message]:
        if self.settings.reference == "recorded":
            return _first_turns(sample.recorded, horizon)
        open_terminal = terminal_factory(self.settings, self.profile, self.client.cache, self.client)
        environment = ShellEnvironment(sample, horizon, open_terminal)
        (episode,) = play_rollouts(self._reference_agent, [environment], seed="reference", workers=1)
        if episode.error:
            raise CallFailed(episode.error)
        return environment.rollout

    def _grade_side(self, case: JudgeCase, side: Side, checklist: Checklist) -> dict[str, Any]:
        """Return the competition's record of one side's grading. Its score is `yes_rate`."""
        sample = case.sample
        rollout = case.rollouts[side]
        questions = checklist.questions
        faults = rollout_faults(sample, rollout, self.profile)
        result: dict[str, Any] = {
            "side": SIDE_NAMES[side],
            "judge_model": self.settings.judge_model,
            "provider": self.settings.url,
            "faults": faults,
            "answers": {},
            "explanations": {},
            "yes_rate": 0.0,
            "parse_ok": True,
            "error": None,
        }
        if is_fatal(faults):
            return result
        try:
            replies = grade(self.client, grading_call(sample, rollout, questions, self.rules), questions)
        except CallFailed as error:
            return result | {"yes_rate": None, "parse_ok": False, "error": str(error)}
        answers = {reply.id: reply.answer for reply in replies}
        if not checklist.verified and any(map(turn_edits, assistant_texts(checklist.reference))):
            answers = without_idle_credit(answers, questions, sample, rollout)
        result["answers"] = answers
        result["explanations"] = {reply.id: reply.explanation for reply in replies}
        result["yes_rate"] = penalised(weighted_share(answers, questions, self.rules), faults)
        return result


def _first_turns(messages: list[Message], count: int) -> list[Message]:
    """Return the messages up to the end of the agent's first `count` turns, with their observations."""
    starts = assistant_indices(messages)
    return messages[: starts[count]] if count < len(starts) else messages
