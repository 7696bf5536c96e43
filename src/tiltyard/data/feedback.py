"""Whether a row's last answer was marked good or bad, however a product logged that."""

from dataclasses import replace

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import column_key
from tiltyard.data.messages import as_text
from tiltyard.data.rows import Row

FEEDBACK_COLUMNS = ("kto_tag", "desirable", "feedback", "thumbs", "label")
_GOOD = "true 1 1.0 +1 yes good up thumbs_up positive like liked desirable \U0001f44d"
_BAD = "false 0 0.0 -1 -1.0 no bad down thumbs_down negative dislike disliked undesirable \U0001f44e"
_MARKS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)


def written_mark(row: Row) -> str:
    """The first that is understood, since a column called feedback may as well hold a comment."""
    cells = {column_key(name): cell for name, cell in row.fields.items() if not isinstance(cell, bytes)}
    written = [text for name in FEEDBACK_COLUMNS if name in cells and (text := as_text(cells[name]).strip())]
    return next((text for text in written if _meaning(text) is not None), written[-1] if written else "")


def is_good(row: Row) -> bool | None:
    """None for a row with no mark."""
    return _meaning(written_mark(row)) if row.turns and row.rejected is None else None


def _meaning(mark: str) -> bool | None:
    return _MARKS.get("_".join(mark.casefold().replace("s-", "s ").split()))


def seems_bad(row: Row) -> bool:
    """Among rows that are not known to be feedback, a label may as well be the answer itself."""
    return is_good(row) is False and written_mark(row).casefold() != row.answer.strip().casefold()


def require_mark(row: Row) -> None:
    """A blank is no error, since most answers get no feedback."""
    if row.rejected is not None:
        raise TiltyardError(f"{row.where}: this is a preference pair. Train on pairs with `tiltyard dpo`.")
    if row.turns and (mark := written_mark(row)) and is_good(row) is None:
        raise TiltyardError(f"{row.where}: {mark[:40]!r} does not mark an answer good or bad. Write true or false.")


def last_answer(row: Row) -> Row:
    """A mark says nothing of the turns before."""
    return replace(row, start=row.turns[-1]) if row.turns else row
