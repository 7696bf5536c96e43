"""Prove the threshold of a race's winner, with the king behind it or, failing that, the model that a log is from."""

from tiltyard.arena.cascade import prove_threshold
from tiltyard.arena.proof import Proof
from tiltyard.arena.result import DuelResult
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.logged_answers import logged_completion
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log
from tiltyard.data.rows.request_logs import has_logged_answer
from tiltyard.data.rows.row import Row, without_answer
from tiltyard.methods.distilling.agreement import measure_agreement
from tiltyard.methods.prepare import Prepared
from tiltyard.training.run import Run

_NO_REFERENCES = "There is no verdict, since a logged answer may be wrong. `tiltyard review` gives one."


def prove_winner(data: Prepared, run: Run, duel: DuelResult) -> Proof | None:
    """Return the winner's threshold, if --tolerance asks for one, it has a confidence, and a model stands behind it."""
    settings = data.settings
    answering = settings.only(AnswerSettings)
    group = data.split.duel_group(settings.group)
    if settings.king:
        rows, answers = _kings_answers(data, duel)
    else:
        rows, answers = _logged_answers(data)
        if rows:  # A review reads the two answers to each row from this.
            measure_agreement(run, rows, answering, data.scorer, _NO_REFERENCES, group)

    has_confidence = data.head and data.target.has_confidence and not data.head.per_token
    if settings.tolerance is None or not (rows and has_confidence):
        return None
    rows = [without_answer(row) if has_logged_answer(row) else row for row in rows]
    proof = prove_threshold(
        run.path, rows, answers, settings.tolerance, answering, group, settings.king_price, data.logged_job
    )
    run.update(cascade=proof.summary)
    return proof


def _kings_answers(data: Prepared, duel: DuelResult) -> tuple[list[Row], list[Answer]]:
    """Return the held-out rows that the king answered in the duel, and its answers."""
    answered = [outcome for outcome in read_log(duel.out / "king.jsonl") if outcome["score"] is not None]
    rows = [data.held_out[int(outcome["id"].partition(".")[0]) - 1] for outcome in answered]
    return rows, [Answer(index, outcome["output"]) for index, outcome in enumerate(answered)]


def _logged_answers(data: Prepared) -> tuple[list[Row], list[Answer]]:
    """Return the held-out rows whose answers a model logged, and those answers."""
    rows: list[Row] = []
    answers: list[Answer] = []
    for row in filter(has_logged_answer, data.held_out):
        if data.head and (completion := logged_completion(row.fields, as_label=True)):
            answers.append(Answer(len(rows), row.answer, tokens=completion.tokens))
            rows.append(row)
    return rows, answers
