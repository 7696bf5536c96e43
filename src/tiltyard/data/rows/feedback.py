"""Whether a row's last answer was marked good or bad, however a product logged that."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import column_key
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.row import Row

FEEDBACK_COLUMNS = ("kto_tag", "desirable", "feedback", "thumbs", "label")
_GOOD = "true 1 1.0 +1 yes good up thumbs_up positive like liked desirable \U0001f44d"
_BAD = "false 0 0.0 -1 -1.0 no bad down thumbs_down negative dislike disliked undesirable \U0001f44e"
_MARKS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_SENTIMENTS = ("positive", "negative")


def written_mark(row: Row) -> str:
    """The first that is understood, since a column called feedback may as well hold a comment."""
    written = list(_marks(row).values())
    return next((text for text in written if _meaning(text) is not None), written[-1] if written else "")


def _marks(row: Row) -> dict[str, str]:
    """Return the text of each filled column that may hold feedback."""
    cells = {column_key(name): cell for name, cell in row.fields.items() if not isinstance(cell, bytes)}
    return {name: text for name in FEEDBACK_COLUMNS if name in cells and (text := as_text(cells[name]).strip())}


def is_good(row: Row) -> bool | None:
    """None for a row with no mark."""
    return _meaning(written_mark(row)) if row.turns and row.rejected is None else None


def _meaning(mark: str) -> bool | None:
    return _MARKS.get("_".join(mark.casefold().replace("s-", "s ").split()))


class BadAnswers:
    """Finds the answers that people marked bad, which a model must not be taught to imitate.

    A column called `label` holds feedback in KTO's layout, and a class in most others. Only all the `rows` can show
    which, so they are read once more if a label looks like a thumb down.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows

    def column(self, row: Row) -> str | None:
        """Return the column that marks this row's last answer bad, if one does."""
        marks = _marks(row)
        name = next((name for name, mark in marks.items() if _meaning(mark) is not None), None)
        if name is None or is_good(row) is not False or marks[name].casefold() == row.answer.strip().casefold():
            return None
        if name == "label" and (_is_labelled_text(row) or not self._label_is_feedback):
            return None
        return name

    def without(self, rows: Iterable[Row], dropped: ReadReport) -> Iterator[Row]:
        """Yield the other rows, and count these."""
        for row in rows:
            if name := self.column(row):
                dropped.add(f"with an answer that the column `{name}` marks bad", row.where)
                dropped.note("answers that are marked bad are left out. `tiltyard kto` learns from both kinds.", "")
            else:
                yield row

    @cached_property
    def _label_is_feedback(self) -> bool:
        """It is a class if it has a value that is no mark, or if it only numbers two answers such as spam and ham."""
        pairs: set[tuple[str, bool]] = set()
        count = 0
        for row in self._rows:
            if row.turns and (mark := _marks(row).get("label")):
                meaning = _meaning(mark)
                if meaning is None or mark.casefold() in _SENTIMENTS:
                    return False
                count += 1
                if len(pairs) <= 2:
                    pairs.add((row.answer.strip().casefold(), meaning))
        answers = {answer for answer, _ in pairs}
        meanings = {meaning for _, meaning in pairs}
        return not (count > 2 and len(pairs) == len(answers) == len(meanings) == 2)


def _is_labelled_text(row: Row) -> bool:
    """Whether its label is the class of a text, or has a name beside it."""
    return not {"text", "label_text", "label_name"}.isdisjoint(map(column_key, row.fields))


def require_mark(row: Row) -> None:
    """A blank is no error, since most answers get no feedback."""
    if row.rejected is not None:
        raise TiltyardError(f"{row.where}: this is a preference pair. Train on pairs with `tiltyard dpo`.")
    if row.turns and (mark := written_mark(row)) and is_good(row) is None:
        raise TiltyardError(f"{row.where}: {mark[:40]!r} does not mark an answer good or bad. Write true or false.")


def last_answer(row: Row) -> Row:
    """A mark says nothing of the turns before."""
    return replace(row, start=row.turns[-1]) if row.turns else row
