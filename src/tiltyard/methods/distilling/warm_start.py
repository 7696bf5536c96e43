"""A warm start: the teacher plays an environment's tasks, and the student learns from the episodes that succeed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tiltyard.arena.breakdown import cost_of
from tiltyard.core.console import counted, progress, say
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher import BEYOND_MAX_CALLS, CHARACTERS_PER_TOKEN, Question, Teacher, TeacherPlan
from tiltyard.scoring.scorer import Scorer


class WarmStart:
    """Training rows from a teacher's episodes. `TeacherData` does the same for single answers."""

    def __init__(
        self, teacher: Teacher, environments: EnvironmentFactory, scorer: Scorer, settings: DistillSettings
    ) -> None:
        self.teacher = teacher
        self.environments = environments
        self.scorer = scorer
        self.settings = settings
        # The numbers of a training task's episodes, as a `Question` has them.
        self.samples = range(1, settings.samples + 1) if settings.samples > 1 else [0]

    def plan(self, train: Sequence[Row], duel_rows: Sequence[Row]) -> TeacherPlan:
        """Return the most that `training_rows` could ask: every episode takes all its turns, with the longest texts."""
        settings = self.settings
        openings = [self._opening(row, sample) for row in train for sample in self.samples]
        openings += [self._opening(row, sample=0) for row in duel_rows]
        first_turns = self.teacher.plan(openings, price=None)

        cached = len(self.teacher.logged)
        calls = len(openings) * settings.max_turns - first_turns.cached
        if settings.max_calls:
            calls = min(calls, max(0, settings.max_calls - cached))

        # A call reads the opening and, on average, half of the other turns. Each has an answer and one tool's result.
        mean_opening = first_turns.input_tokens // max(first_turns.calls, 1)
        turn_tokens = settings.max_new_tokens + settings.tool_chars // CHARACTERS_PER_TOKEN
        mean_history = (settings.max_turns - 1) * turn_tokens // 2
        input_tokens = calls * (mean_opening + mean_history)
        output_tokens = calls * settings.max_new_tokens
        return TeacherPlan(
            calls=calls,
            cached=cached,
            input_tokens=input_tokens,
            max_output_tokens=output_tokens,
            max_cost=cost_of(input_tokens, output_tokens, settings.teacher_price),
            exact=False,
        )

    def training_rows(self, train: Sequence[Row], duel_rows: Sequence[Row], dropped: ReadReport) -> list[Row]:
        """Return the best episode of each `train` task that the teacher solved. It plays the `duel_rows` now too."""
        solved, faults = self.teacher.on_main(lambda: self._play_all(train, duel_rows))
        for task in sorted(faults.keys() - solved.keys()):
            dropped.add(faults[task], train[task].where)
        say(f"The teacher solved {len(solved):,} of {counted(len(train), 'task')}.")
        return [solved[task] for task in sorted(solved)]

    def _opening(self, row: Row, sample: int) -> Question:
        """Return the question of an episode's first turn."""
        opened_row = self.environments.opened(row, (self.settings.seed,))[0]
        return Question(opened_row, sample)

    def _play_all(self, train: Sequence[Row], duel_rows: Sequence[Row]) -> tuple[dict[int, Row], dict[int, str]]:
        """Return the best episode of each solved task, and why a task's episode failed. Both go by the task's index."""
        solved: dict[int, Row] = {}
        best_scores: dict[int, float] = {}
        faults: dict[int, str] = {}
        with progress("teacher", len(duel_rows) + len(train) * len(self.samples)) as advance:
            # The duel's episodes come first, so that --max-calls never leaves the king without answers.
            for _ in self._play(duel_rows, sample=0):
                advance()
            for sample in self.samples:
                for episode in self._play(train, sample):
                    task = episode.index
                    score = self._score_or_fault(episode)
                    if isinstance(score, str):
                        faults[task] = score
                    elif task not in solved or score > best_scores[task]:
                        solved[task] = _as_row(episode)
                        best_scores[task] = score
                    advance()
        return solved, faults

    def _play(self, rows: Sequence[Row], sample: int) -> Iterator[Episode]:
        seeds = [()] * len(rows)  # The teacher seeds each answer itself, by its prompt.
        return self.environments.play(self.teacher.for_sample(sample), rows, seeds, (self.settings.seed,))

    def _score_or_fault(self, episode: Episode) -> float | str:
        """Return an episode's score if it is worth learning, or else the reason why it is not."""
        assert self.scorer.score
        last = episode.answers[-1]
        if last.failure == BEYOND_MAX_CALLS:
            return BEYOND_MAX_CALLS
        if episode.error or last.failure or last.refused or last.cut_short:
            return "where the teacher's episode did not finish"
        (score,) = self.scorer.score([episode])
        if score is not None and score >= self.settings.min_score:
            return score
        return f"where the teacher's episode scored under {self.settings.min_score:g}"


def _as_row(episode: Episode) -> Row:
    """Return an episode as a conversation to train on. A turn that the teacher masked is read, and not trained."""
    answers = iter(episode.answers)
    turns = []
    for message in episode.messages:
        is_masked = message["role"] == "assistant" and not next(answers).trained
        turns.append(message | {"weight": 0} if is_masked else message)
    prompt = episode.row.prompt
    return replace(episode.row, messages=prompt + turns, start=len(prompt), rejected=None)
