"""Which of the rows' answers are references. One that a model logged is not, and neither is one that is marked bad.

A log holds what a model said, right or wrong. A student that is scored against it is rewarded for its own mistakes.
"""

from collections.abc import Sequence

from tiltyard.arena.settings import ScoreSettings
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.request_logs import has_logged_answer
from tiltyard.data.rows.row import Row, without_answer
from tiltyard.scoring.scorer import Scorer

_TO_TRUST_THE_LOG = "--answer-column completion takes them for true answers"


def with_true_references(rows: list[Row], settings: ScoreSettings, dropped: ReadReport) -> list[Row]:
    """Return the rows of `tiltyard duel` whose answers are references. If none is, return all, with no answers."""
    if settings.metric.strip().lower() == "feedback":  # It asks how a model ranks good and bad answers.
        return rows
    if not _trusts_the_log(settings) and any(map(has_logged_answer, rows)):
        dropped.note(f"a model's logged answers are no references. {_TO_TRUST_THE_LOG}.", where="")
        rows = _without_logged_answers(rows, dropped)
    return list(BadAnswers(rows).without(rows, dropped))


def why_untrue(rows: Sequence[Row], scorer: Scorer, settings: ScoreSettings) -> str | None:
    """Return why the references of a closing duel prove nothing and what to do, if it was trained on a log."""
    logged = [row for row in rows if has_logged_answer(row)]
    if not logged or _trusts_the_log(settings) or scorer.usable(without_answer(logged[0])):
        return None
    return (
        "The references are a model's logged answers, so the scores show only agreement with it. "
        f"Give rows with true answers as --eval-data. {_TO_TRUST_THE_LOG}."
    )


def _trusts_the_log(settings: ScoreSettings) -> bool:
    """Return whether the user named the answers' column. Only the commands that read a file have that setting."""
    return getattr(settings, "answer_column", None) is not None


def _without_logged_answers(rows: list[Row], dropped: ReadReport) -> list[Row]:
    if not any(row.has_answer and not has_logged_answer(row) for row in rows):
        return [without_answer(row) for row in rows]
    for row in filter(has_logged_answer, rows):
        dropped.add("with only a logged answer", row.where)
    return [row for row in rows if not has_logged_answer(row)]
