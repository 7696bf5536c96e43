"""A review through a spreadsheet, for a person with no terminal. The file is written once, and after that only read."""

import csv
import io
from pathlib import Path

from tiltyard.arena.unreferenced.choices import Choice, Disagreement
from tiltyard.arena.unreferenced.review import Review
from tiltyard.core import safe_files
from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import write_bytes
from tiltyard.data.files.records import column_key
from tiltyard.data.files.sources import read_records
from tiltyard.data.read_report import listed
from tiltyard.data.rows.messages import as_text
from tiltyard.reviewing.session import OPTIONS, ReviewSession

_COLUMNS = ("id", "prompt", "A", "B", "choice")
_HASH_CHARS = 10
_TYPED = "answer:"
# A cell of Excel holds 32,767 characters.
_LONGEST_CELL = 32_000


def write_sheet(session: ReviewSession, path: Path) -> None:
    """Write the unjudged disagreements to a new CSV file, in the order in which to judge them."""
    if path.suffix.lower() != ".csv":
        raise TiltyardError(f"--sheet {path} does not exist, and a new sheet's name must end in .csv.")
    if not path.exists():  # An empty file may be filled.
        safe_files.require_free(path)
    unjudged = session.aim.questions()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for disagreement in unjudged:
        answers = [disagreement.answers[side] for side in disagreement.shown_order]
        writer.writerow([_row_id(disagreement), *map(_as_cell, [disagreement.item.prompt, *answers]), ""])
    # The byte-order mark tells Excel that the file is UTF-8. The file is the user's from now on, so it is not claimed.
    write_bytes(path, text.getvalue().encode("utf-8-sig"), kind=None)
    say(
        f"Wrote {counted(len(unjudged), 'disagreement')} to {path}. From the top, fill in `choice` with A, B, both or "
        "neither, and repeat this command whenever you like. A few dozen are often enough."
    )


def read_sheet(session: ReviewSession, path: Path) -> None:
    """Store the choices in a sheet. If any row cannot be read, none is stored."""
    review = session.review
    by_hash = {key[:_HASH_CHARS]: disagreement for key, disagreement in review.by_key.items()}
    choices: dict[str, Choice | None] = {}
    for record in read_records(path, [column_key(name) for name in _COLUMNS]):
        cells = {column_key(name): as_text(cell).strip() for name, cell in record.fields.items()}
        if record.fault:
            raise TiltyardError(f"{record.where}: {record.fault}")
        if not {"id", "choice"} <= cells.keys():
            raise TiltyardError(f"{path} lacks the columns `id` and `choice` of a review's sheet. Name a new file.")
        if not any(cells.values()):
            continue
        disagreement = by_hash.get(cells["id"].partition("_")[2])
        if disagreement is None:
            raise TiltyardError(
                f"{record.where}: {cells['id'][:40]!r} is no disagreement of the duel in {session.folder}. "
                "If the sheet is another duel's, name a new file."
            )
        choice = _read_choice(session, disagreement, cells["choice"], record.where)
        if choice and choices.get(disagreement.key) not in (None, choice):
            raise TiltyardError(f"{record.where}: an earlier row has the same id and another choice. Delete one.")
        choices[disagreement.key] = choice or choices.get(disagreement.key)

    for key, choice in choices.items():
        stored = review.log.choices.get(key)
        # A blank cell takes back a choice of the sheet, and leaves one that was made on the page.
        if choice != stored and (choice or (stored and stored.by == "sheet")):
            session.choose(review.by_key[key], choice)
    if session.aim is review:
        _say_what_is_missing(review)


def _read_choice(session: ReviewSession, disagreement: Disagreement, cell: str, where: str) -> Choice | None:
    word = cell.casefold().strip(" .")
    if not word:
        return None
    if word in OPTIONS:
        return session.choice_of(disagreement, word, by="sheet")
    if word.startswith(_TYPED) and (answer := cell[len(_TYPED) :].strip()):
        return session.typed_choice(disagreement, answer, by="sheet")
    raise TiltyardError(
        f"{where}: the choice is {cell[:40]!r}. Write A, B, both or neither, or `{_TYPED}` and the right answer."
    )


def _say_what_is_missing(review: Review) -> None:
    question = review.next_question()
    if question is None:
        return
    if review.comparison().verdict == "go":
        needed = [*review.frequent_questions(), *review.doubt_questions()] or [question]
        say(f"The checks need a choice in these rows: {listed(dict.fromkeys(map(_row_id, needed)))}.")
    elif any(one.key in review.log.choices for one in review.disagreements[len(review.tested) + 1 :][:1]):
        warn(f"row {_row_id(question)} has no choice, and those after it count only once it has.")


def _row_id(disagreement: Disagreement) -> str:
    """Return the item's number with a hash of its answers, so that no choice is read into another duel."""
    return f"{disagreement.item.id}_{disagreement.key[:_HASH_CHARS]}"


def _as_cell(text: str) -> str:
    """Return a text that a spreadsheet shows as it is. It would run one that begins like a formula."""
    if len(text) > _LONGEST_CELL:
        text = f"{text[: _LONGEST_CELL // 2]} … {text[-_LONGEST_CELL // 2 :]}"
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
