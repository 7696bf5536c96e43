"""Which column of one record holds each part of a row, going by the flags and by the usual names.

A record may have the columns of several layouts, as a table of mixed rows does. The functions at the end say which
layout is then read.
"""

from dataclasses import dataclass

from tiltyard.data.files.records import column_key, is_conversation
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.column_names import ANSWER, CHOSEN, LABEL, MESSAGES, PROMPT, REJECTED
from tiltyard.data.rows.messages import BadRow
from tiltyard.data.rows.text_pairs import PAIR_COLUMNS
from tiltyard.data.settings import ReadSettings


@dataclass(slots=True)
class RecordColumns:
    """The column that holds each part of one record, or None where it has none."""

    messages: str | None
    prompt: str | None
    answer: str | None
    text: str | None
    chosen: str | None
    rejected: str | None
    second_text: str | None = None
    """In a pair of texts, of which `prompt` is the first."""


def find_record_columns(cells: Cells, settings: ReadSettings, with_answers: bool) -> RecordColumns:
    """Return the column for each part of a row: the one that the user named, or else one with a usual name."""
    columns = RecordColumns(
        messages=cells.find(MESSAGES, settings.messages_column),
        prompt=cells.find(PROMPT, settings.prompt_column),
        answer=cells.find(ANSWER, settings.answer_column),
        text=cells.find(("text",), settings.text_column),
        chosen=cells.find(CHOSEN),
        rejected=cells.find(REJECTED),
    )
    if two_texts := _find_two_texts(cells, columns, settings):
        columns.prompt, columns.second_text = two_texts
        columns.answer = columns.answer or _find_label(cells) or cells.find(("score",))
    # A column called `text` may hold a prompt or a conversation, and not a plain text.
    elif _names_prompt_or_answer(settings) and not columns.prompt and columns.text != columns.answer:
        columns.prompt = columns.text
    elif columns.text and not (columns.messages or columns.prompt or columns.chosen or settings.text_column):
        value = cells.values[columns.text]
        if isinstance(value, list) and is_conversation(value):
            columns.messages = columns.text
        elif with_answers and (label := columns.answer or _find_label(cells)):
            columns.prompt = columns.text
            columns.answer = label
            note = f"text is read as the prompt, and {label} as its answer. --text-column text reads the text alone."
            cells.dropped.note(note, where="")
    return columns


def _find_two_texts(cells: Cells, columns: RecordColumns, settings: ReadSettings) -> tuple[str, str] | None:
    """Return the columns of a pair of texts, if the user named the second, or the two have usual names."""
    if column_key(settings.pair_column or "") == "none":
        return None
    second = cells.find((), settings.pair_column)
    if second:
        usual_firsts = [first for first, usual_second in PAIR_COLUMNS if usual_second == second]
        first = columns.prompt or columns.text or cells.find(tuple(usual_firsts))
        if not first or first == second:
            raise BadRow(f"{second} is the second text of a pair. Name the first with --prompt-column.")
        return first, second

    if columns.messages or columns.chosen or settings.text_column or settings.reads_tasks:
        return None
    for first, second in PAIR_COLUMNS:
        # Beside a written answer, a query is a prompt like any other.
        is_answered_query = first in PROMPT and columns.answer in ANSWER
        are_free = columns.prompt in (None, first) and columns.answer not in (first, second)
        if first in cells.values and second in cells.values and are_free and not is_answered_query:
            return first, second
    return None


def _find_label(cells: Cells) -> str | None:
    """Return the one column of labels, or None if there are several or none."""
    candidates = [name for name in LABEL if name in cells.values]
    if "label" in candidates:
        # It often numbers the labels that `label_text` names, and the names are preferred.
        candidates = candidates[:1]
    if len(candidates) != 1:
        return None
    holds_token_ids = isinstance(cells.values[candidates[0]], list) and "input_ids" in cells.values
    return None if holds_token_ids else candidates[0]


def answer_candidates(cells: Cells, columns: RecordColumns) -> list[str]:
    """Return the columns that could hold this record's answer."""
    names = list(ANSWER)
    # Beside a prompt, `label` is feedback or a slice, as `category` is anywhere. Beside a text, it is the answer.
    if columns.prompt not in PROMPT and "label" in cells.values:
        names.append(_find_label(cells) or "label")
    return [name for name in names if name != columns.prompt]


def _names_prompt_or_answer(settings: ReadSettings) -> bool:
    return bool(settings.prompt_column or settings.answer_column)


def is_conversation_layout(cells: Cells, columns: RecordColumns, settings: ReadSettings) -> bool:
    """Return whether to read the column of messages. An empty one gives way to a prompt or a text."""
    if not columns.messages or settings.text_column or _names_prompt_or_answer(settings):
        return False
    has_alternative = cells.filled(columns.prompt) or columns.text
    return bool(cells.values[columns.messages]) or not has_alternative


def is_text_layout(cells: Cells, columns: RecordColumns, settings: ReadSettings) -> bool:
    """Return whether to read the column of text as a plain text. An empty one gives way to a column of prompts."""
    if not columns.text:
        return False
    has_other_layout = cells.filled(columns.prompt) or columns.chosen or _names_prompt_or_answer(settings)
    if has_other_layout and not settings.text_column:
        return False
    return bool(cells.values[columns.text]) or not columns.prompt


def prefers_pair(cells: Cells, columns: RecordColumns, settings: ReadSettings) -> bool:
    """Return whether to read `chosen` and `rejected`. An empty pair gives way to a column of answers."""
    if not columns.chosen or settings.answer_column:
        return False
    return bool(cells.values[columns.chosen]) or not columns.answer
