"""Read whether a row's last answer was marked good or bad, however a product logged that.

A mark is a value such as `true`, `-1` or `thumbs_up` in one of `FEEDBACK_COLUMNS`. `kto` learns from both kinds of
answer. Methods that imitate answers use `BadAnswers` to leave the bad ones out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import column_key
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.request_logs import has_logged_answer, is_own_answer
from tiltyard.data.rows.row import Row

FEEDBACK_COLUMNS = ("kto_tag", "desirable", "feedback", "thumbs", "label")
_GOOD_MARKS = "true 1 1.0 +1 yes good up thumbs_up positive like liked desirable \U0001f44d"
_BAD_MARKS = "false 0 0.0 -1 -1.0 no bad down thumbs_down negative dislike disliked undesirable \U0001f44e"
_MEANING_OF_MARK = dict.fromkeys(_GOOD_MARKS.split(), True) | dict.fromkeys(_BAD_MARKS.split(), False)
# In a column called `label`, these are classes of sentiment and not marks.
_SENTIMENTS = ("positive", "negative")


def is_good(row: Row) -> bool | None:
    """Return whether a row's last answer is marked good, or None if it has no mark that is understood."""
    if not row.has_answer or row.rejected is not None:
        return None
    return _meaning(_mark_of(row))


def require_mark(row: Row) -> None:
    """Refuse a preference pair, or a row whose mark is not understood.

    A blank is no error, since most answers get no feedback.
    """
    if row.rejected is not None:
        raise TiltyardError(f"{row.where}: this is a preference pair. Train on pairs with `tiltyard dpo`.")
    if not row.has_answer:
        return
    mark = _mark_of(row)
    if mark and _meaning(mark) is None:
        raise TiltyardError(f"{row.where}: {mark[:40]!r} does not mark an answer good or bad. Write true or false.")


def last_answer(row: Row) -> Row:
    """Return the row with only its last answer trained, since a mark says nothing of the turns before."""
    return replace(row, start=row.answer_indices[-1]) if row.has_answer else row


class BadAnswers:
    """Finds the answers that people marked bad, which a model must not be taught to imitate.

    A column called `label` holds feedback in KTO's layout, and a class in most others. Only all the `rows` can show
    which, so they are read once more if a label looks like a thumb down.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows

    def column(self, row: Row) -> str | None:
        """Return the column that marks this row's last answer bad, if one does."""
        marks = _marks_by_column(row)
        column = next((column for column, mark in marks.items() if _meaning(mark) is not None), None)
        if column is None or is_good(row) is not False:
            return None
        if marks[column].casefold() == row.answer.strip().casefold():  # The column is the answer itself.
            return None
        if column == "label" and (_is_labelled_text(row) or not self._label_is_feedback):
            return None
        return column

    def without(self, rows: Iterable[Row], dropped: ReadReport) -> Iterator[Row]:
        """Yield the rows whose answers may be imitated, and count the others in `dropped`.

        A served model's own logged answer is left out too, unless it is marked good. It would teach its own mistakes.
        """
        for row in rows:
            if has_logged_answer(row) and is_own_answer(row.fields) and not is_good(row):
                dropped.add("with a served model's own answer", row.where)
            elif column := self.column(row):
                dropped.add(f"with an answer that the column `{column}` marks bad", row.where)
                dropped.note("answers that are marked bad are left out. `tiltyard kto` learns from both kinds.", "")
            else:
                yield row

    @cached_property
    def _label_is_feedback(self) -> bool:
        """Whether the column `label` holds feedback.

        It holds a class if any of its values is no mark, or if it only numbers two answers, such as spam and ham.
        """
        combinations: set[tuple[str, bool]] = set()
        labelled_rows = 0
        for row in self._rows:
            mark = _marks_by_column(row).get("label") if row.has_answer else None
            if not mark:
                continue
            meaning = _meaning(mark)
            if meaning is None or mark.casefold() in _SENTIMENTS:
                return False
            labelled_rows += 1
            if len(combinations) <= 2:  # A third already settles it, so no more are kept.
                combinations.add((row.answer.strip().casefold(), meaning))
        answers = {answer for answer, _ in combinations}
        meanings = {meaning for _, meaning in combinations}
        numbers_two_answers = labelled_rows > 2 and len(combinations) == len(answers) == len(meanings) == 2
        return not numbers_two_answers


def _mark_of(row: Row) -> str:
    """Return a row's first mark that is understood, or else its last. It is empty if the row has none.

    The first filled column will not do, since one called `feedback` may as well hold a comment.
    """
    marks = list(_marks_by_column(row).values())
    for mark in marks:
        if _meaning(mark) is not None:
            return mark
    return marks[-1] if marks else ""


def _marks_by_column(row: Row) -> dict[str, str]:
    """Return the text of each filled column that may hold feedback."""
    cells = {column_key(name): cell for name, cell in row.fields.items() if not isinstance(cell, bytes)}
    texts = {column: as_text(cells[column]).strip() for column in FEEDBACK_COLUMNS if column in cells}
    return {column: text for column, text in texts.items() if text}


def _meaning(mark: str) -> bool | None:
    """Return True for a good mark, False for a bad one, and None for any other text."""
    # "Thumbs up" and "thumbs-up" become thumbs_up, while -1 keeps its sign.
    words = mark.casefold().replace("s-", "s ").split()
    return _MEANING_OF_MARK.get("_".join(words))


def _is_labelled_text(row: Row) -> bool:
    """Return whether a row's label is the class of a text, or has the name of a class beside it."""
    return not {"text", "label_text", "label_name"}.isdisjoint(map(column_key, row.fields))
