"""How closely a student agrees with its teacher. It takes the duel's place when nothing can decide one."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.statistics.paired import wilson
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks
from tiltyard.core.console import counted, progress
from tiltyard.core.filenames import AGREEMENT
from tiltyard.core.storage import json_lines, write_log, write_text
from tiltyard.data.answers.labels import listed_labels
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rows.dedup import group_keys
from tiltyard.data.rows.groups import grouped_clusters
from tiltyard.data.rows.row import Row, transcript
from tiltyard.data.settings import GroupSettings
from tiltyard.data.spans.references import are_spans
from tiltyard.environments.episodes import play
from tiltyard.scoring.resolve import find_scorer, for_rows
from tiltyard.scoring.scorer import Scorer
from tiltyard.scoring.span_scorer import span_scorer
from tiltyard.training.run import Run


@dataclass
class Agreement:
    """The student's mean score against the teacher's answers. It says nothing of whether either is right."""

    metric: str
    score: float
    interval: tuple[float, float] | None
    """The 95% interval, for a metric that lies between 0 and 1."""
    n: int
    summary: str


def measure_agreement(
    run: Run, rows: list[Row], settings: AnswerSettings, scorer: Scorer, why_no_verdict: str, group: str | None
) -> Agreement:
    """Score the run's saved model on `rows`, whose references are the teacher's answers, and record the result.

    Its summary ends with the sentences of `why_no_verdict`. `group` is as a duel's --group, for a later review.
    """
    if are_spans((row.answer for row in rows), with_offsets=False) and scorer.set_metric:
        scorer = span_scorer()  # It gives each prompt the F1 of its own spans.
    elif scorer.set_metric:  # Agreement is a mean over prompts.
        has_tags = all(listed_labels(row.answer) is not None for row in rows)
        scorer = find_scorer("set-f1" if has_tags else "label", settings.max_new_tokens)
    scorer = for_rows(scorer, rows)

    sign = -1 if scorer.lower_is_better else 1

    def measure() -> Agreement:
        clusters = grouped_clusters(
            rows, group_keys(rows, settings.system is None, turn=-1), GroupSettings(group=group)
        )
        comparisons = _compare_answers(run.path, rows, clusters, settings, scorer)
        write_text(run.path / "holdout.jsonl", json_lines(row.fields for row in rows))
        worst_first = sorted(comparisons, key=lambda comparison: (sign * comparison["score"], comparison["prompt"]))
        write_log(run.path / AGREEMENT, worst_first)
        return _summarise([comparison["score"] for comparison in comparisons], scorer, why_no_verdict)

    agreement = ranks.on_main(measure)
    run.update(agreement=vars(agreement))
    return agreement


def _compare_answers(
    folder: Path, rows: list[Row], clusters: list[str], settings: AnswerSettings, scorer: Scorer
) -> list[dict[str, Any]]:
    """Return each row's prompt, with both answers and the student's score."""
    assert scorer.score
    student = open_contestant(folder, "model", settings, uses_tools(rows))
    seeds = [(settings.seed, index) for index in range(len(rows))]
    worst = (scorer.span or 0.0) if scorer.lower_is_better else 0.0
    comparisons = []
    with progress("student", len(rows)) as advance:
        for episode in play(student, rows, seeds):
            score = None if episode.error else scorer.score([episode])[0]
            comparisons.append(
                {
                    "prompt": transcript(episode.row.prompt),
                    "teacher": episode.row.answer,
                    "student": episode.answers[-1].full_text,
                    "score": worst if score is None else score,
                    "cluster": clusters[episode.index],
                }
            )
            advance()
    return comparisons


def _summarise(scores: list[float], scorer: Scorer, why_no_verdict: str) -> Agreement:
    mean = fmean(scores)
    interval = wilson(mean, len(scores)) if scorer.bounds == (0, 1) else None
    interval_text = f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    summary = (
        f"Agreement with the teacher is {mean:.3f} by {scorer.name}{interval_text}, on "
        f"{counted(len(scores), 'held-out prompt')}. {why_no_verdict}"
    )
    return Agreement(metric=scorer.name, score=mean, interval=interval, n=len(scores), summary=summary)
