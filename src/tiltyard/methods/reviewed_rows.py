"""The right answers that a person gave in `tiltyard review`, as rows for the next training.

They are the items on which a model went wrong, so they are the most useful to learn from and the least fair to test
on. Each takes the place of any row with its prompt, is always trained on, and is never an item. Nor are the other
rows of its group, since the model has then learnt from that customer or document.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import REFERENCES, REVIEWED, present
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.dedup import near_duplicate_keys
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.metadata import metadata_of
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings


def read_reviewed(path: Path | None) -> list[Row]:
    """Return the rows that --reviewed names, as a review's folder or its references.jsonl."""
    if path is None:
        return []
    files = [path] if path.is_file() else present(path, REVIEWED)
    if not files:
        raise TiltyardError(f"--reviewed {path} holds no {REFERENCES}. Give the --run of `tiltyard review`.")
    # A folder that was overwritten may hold several reviews. The latest answer to a prompt counts.
    by_prompt: dict[str, Row] = {}
    for file in sorted(files, key=lambda file: file.stat().st_mtime):
        if file.stat().st_size:  # It is empty once every choice has been taken back.
            by_prompt |= {row.prompt_key: row for row in read_rows(file, ReadSettings(), ReadReport(quiet=True))}
    if not by_prompt:
        raise TiltyardError(f"--reviewed {path} holds no right answer. Judge some with `tiltyard review`.")
    # Any earlier answers of a conversation are a model's, which nobody has judged.
    rows = [replace(row, start=len(row.prompt)) for row in by_prompt.values()]
    say(f"Learning {counted(len(rows), 'answer')} from the review in {path}.")
    return rows


def without_reviewed(rows: Sequence[Row], reviewed: Sequence[Row], dropped: ReadReport) -> list[Row]:
    """Return the rows whose prompts were not reviewed, and count the others in `dropped`."""
    keys = set(map(_key, reviewed))
    kept = []
    for row in rows:
        if _key(row) in keys:
            dropped.add("in favour of the review's answer to the same prompt", row.where)
        else:
            kept.append(row)
    return kept


def with_metadata(reviewed: Sequence[Row], rows: Iterable[Row]) -> list[Row]:
    """Return the reviewed rows, each with the group, date and other plain cells of the row that has its prompt."""
    keys = set(map(_key, reviewed))
    metadata = {key: metadata_of(row) for row in rows if (key := _key(row)) in keys}
    return [replace(row, fields=metadata.get(_key(row), {}) | row.fields) for row in reviewed]


def _key(row: Row) -> str:
    *_, whole_prompt_key = near_duplicate_keys(row)
    return whole_prompt_key
