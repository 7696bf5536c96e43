"""A warm start: the teacher plays an environment's tasks, and the student learns from the episodes that succeed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tiltyard.arena.breakdown import cost_of
from tiltyard.core.console import counted, progress, say
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.environments.factory import Environments
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher import BEYOND, Teacher, TeacherPlan
from tiltyard.scoring.scorer import Scorer


class WarmStart:
    def __init__(self, teacher: Teacher, environments: Environments, scorer: Scorer, settings: DistillSettings) -> None:
        self.teacher, self.environments, self.scorer, self.settings = teacher, environments, scorer, settings
        self.samples = range(1, settings.samples + 1) if settings.samples > 1 else [0]

    def plan(self, train: Sequence[Row], duelled: Sequence[Row]) -> TeacherPlan:
        """As if every episode took all its turns, each with one result of the longest."""
        own = self.settings
        asked = [(row, sample) for row in train for sample in self.samples] + [(row, 0) for row in duelled]
        first = self.teacher.plan([(self.environments.opened(row, (own.seed,))[0], n) for row, n in asked], None)
        cached = len(self.teacher.kept)
        calls = len(asked) * own.max_turns - first.cached
        calls = min(calls, max(0, own.max_calls - cached)) if own.max_calls else calls
        history = (own.max_turns - 1) * (own.max_new_tokens + own.tool_chars // 4) // 2
        read, written = calls * (first.input_tokens // max(first.calls, 1) + history), calls * own.max_new_tokens
        return TeacherPlan(calls, cached, read, written, cost_of(read, written, own.teacher_price), exact=False)

    def lessons(self, train: Sequence[Row], duelled: Sequence[Row], dropped: ReadReport) -> list[Row]:
        """The duel's episodes are played first, so that --max-calls never leaves the king without answers."""

        def play() -> tuple[dict[int, Row], dict[int, str]]:
            best, faults = dict[int, tuple[float, Row]](), dict[int, str]()
            with progress("teacher", len(duelled) + len(train) * len(self.samples)) as advance:
                for _ in self._episodes(duelled, 0):
                    advance()
                for episode in (one for sample in self.samples for one in self._episodes(train, sample)):
                    score, faults[episode.index] = self._judged(episode)
                    if score is not None and (episode.index not in best or score > best[episode.index][0]):
                        best[episode.index] = score, _lesson(episode)
                    advance()
            return {at: row for at, (_, row) in best.items()}, faults

        kept, faults = self.teacher.on_main(play)
        for at in sorted(faults.keys() - kept.keys()):
            dropped.add(faults[at], train[at].where)
        say(f"The teacher solved {len(kept):,} of {counted(len(train), 'task')}.")
        return [kept[at] for at in sorted(kept)]

    def _episodes(self, rows: Sequence[Row], sample: int) -> Iterator[Episode]:
        return self.environments.play(self.teacher.drawing(sample), rows, [()] * len(rows), (self.settings.seed,))

    def _judged(self, episode: Episode) -> tuple[float | None, str]:
        """Its score if it is worth learning, or else why not."""
        assert self.scorer.score
        last = episode.answers[-1]
        if episode.error or last.failure or last.refused or last.cut_short:
            return None, BEYOND if last.failure == BEYOND else "where the teacher's episode did not finish"
        (score,) = self.scorer.score([episode])
        enough = score is not None and score >= self.settings.min_score
        return score if enough else None, f"where the teacher's episode scored under {self.settings.min_score:g}"


def _lesson(episode: Episode) -> Row:
    prompt = episode.row.prompt
    return replace(episode.row, messages=prompt + episode.messages, start=len(prompt), rejected=None)
