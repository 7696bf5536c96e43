"""Tell apart the jobs in a request log. Requests are of one job if they share a system prompt, a schema and tools.

An application often sends several jobs to one endpoint, such as sorting tickets and summarising them. A student learns
one of them, and the server passes the others on.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.request_logs import request_in
from tiltyard.data.rows.row import Row

ALL_JOBS = "all"
# If the largest job has less than this share of the requests, their system prompts hold data, such as a user's profile.
_LEAST_SHARE_OF_A_JOB = 0.1
_LISTED_JOBS = 5
_SHOWN_CHARS = 60


def job_of(request: dict[str, Any]) -> str:
    """Return a short hash of a request's job. Digits do not count, so that a date in a prompt makes no new job."""
    instructions = re.sub(r"\d+", "0", _instructions(request))
    formats = json.dumps([request.get("response_format") or None, request.get("tools") or None], sort_keys=True)
    return digest(instructions, formats)[:8]


def one_job(rows: Sequence[Row], wanted: str | None, dropped: ReadReport) -> tuple[list[Row], str | None]:
    """Return the rows of the `wanted` job, or else of the largest, and that job. Rows that are no requests all stay.

    The job is None if there is no log, or if its requests are not told apart.
    """
    requests = [request_in(row.fields) for row in rows]
    jobs = [job_of(request) if request else None for request in requests]
    sizes = Counter(filter(None, jobs))
    if wanted == ALL_JOBS or not (sizes or wanted):
        return list(rows), None

    examples = dict(zip(jobs, requests, strict=True))
    listing = "".join(
        f"\n  {job}: {counted(size, 'request')}, {_instructions(examples[job] or {})[:_SHOWN_CHARS]!r}"
        for job, size in sizes.most_common(_LISTED_JOBS)
    )
    if wanted and wanted not in sizes:
        raise TiltyardError(f"The data holds no requests of the job {wanted!r}.{listing}")
    chosen = wanted or max(sizes, key=sizes.__getitem__)
    if not wanted and sizes[chosen] < _LEAST_SHARE_OF_A_JOB * sizes.total():
        return list(rows), None
    if len(sizes) > 1:
        say(f"The log holds {len(sizes):,} jobs. This run learns {chosen}, and --job names another, or all.{listing}")

    kept = []
    for row, job in zip(rows, jobs, strict=True):
        if job in (None, chosen):
            kept.append(row)
        else:
            dropped.add("of another job", row.where)
    return kept, chosen


def _instructions(request: dict[str, Any]) -> str:
    """Return the text of a request's system messages, with single spaces."""
    messages = request.get("messages")
    texts = []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") in ("system", "developer"):
            content = message.get("content")
            parts = content if isinstance(content, list) else [{"text": content}]
            texts += [str(part.get("text") or "") for part in parts if isinstance(part, dict)]
    return " ".join(" ".join(texts).split())
