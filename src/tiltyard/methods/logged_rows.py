"""The rows of a request log, as a model with a head must learn them.

Such a model reads no system prompt, so it can learn only one of a log's jobs. It gives a bare label, which the server
puts back into the object that a request's schema asks for.
"""

from collections.abc import Sequence
from dataclasses import replace

from tiltyard.contestants.logged_answers import bare_label
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.logged_jobs import one_job
from tiltyard.data.rows.request_logs import has_logged_answer, request_in
from tiltyard.data.rows.row import Row, sample_of

_ROWS_TO_LOOK_AT = 100


def is_log(rows: Sequence[Row]) -> bool:
    """Return whether a sample of the rows holds a logged request."""
    return any(request_in(row.fields) for row in sample_of(rows, _ROWS_TO_LOOK_AT))


def for_a_head(rows: Sequence[Row], wanted_job: str | None, dropped: ReadReport) -> tuple[list[Row], str | None]:
    """Return the rows of one job, with bare labels for their answers, and that job as `one_job` gives it."""
    of_job, job = one_job(rows, wanted_job, dropped)
    return [_with_bare_label(row) for row in of_job], job


def _with_bare_label(row: Row) -> Row:
    request = request_in(row.fields)
    if not (request and has_logged_answer(row)):
        return row
    return replace(row, messages=[*row.messages[:-1], row.messages[-1] | {"content": bare_label(row.answer, request)}])
