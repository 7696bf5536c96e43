"""Turn records into rows, by recognising each record's layout from its columns.

A layout is a set of columns, such as `prompt` with `answer`, `chosen` with `rejected`, or `messages` alone. Each record
is judged alone, so layouts may mix in one file. Where the names fit no layout, `column_guess` tells the columns by what
they hold. `read_rows` is how every command reads its data.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.class_names import with_logged_names
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, is_conversation, out_of_memory
from tiltyard.data.files.sources import read_records
from tiltyard.data.images.attachments import IMAGE_COLUMNS, Attacher
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.rows.answer_columns import require_agreement
from tiltyard.data.rows.cells import Cells, has_null_parameter, is_filled, without_nulls
from tiltyard.data.rows.column_guess import planned
from tiltyard.data.rows.column_names import ANSWER, CHOSEN, CONTEXT, LABEL, MESSAGES, PROMPT, REJECTED, SYSTEM
from tiltyard.data.rows.column_plan import ColumnPlan
from tiltyard.data.rows.messages import BadRow, as_text, tool_list, unpack
from tiltyard.data.rows.pairs import add_pair
from tiltyard.data.rows.request_logs import NoAnswer, as_columns, join_batches
from tiltyard.data.rows.row import Message, Row, images_in
from tiltyard.data.rows.span_rows import SPAN_COLUMNS, Rejected, span_row
from tiltyard.data.rows.text_pairs import PAIR_COLUMNS, join_pair
from tiltyard.data.rows.transcripts import without_terminator
from tiltyard.data.settings import ReadSettings, Source

UNREAD = "that could not be read"
"""The reason under which --skip-bad-rows counts a broken row."""

_USUAL_COLUMNS = {*MESSAGES, *PROMPT, *CONTEXT, *ANSWER, *CHOSEN, *REJECTED, *SYSTEM, "text", "request"}
_USUAL_COLUMNS |= {name for pair in PAIR_COLUMNS for name in pair} | SPAN_COLUMNS


def read_rows(
    source: Source, settings: ReadSettings, dropped: ReadReport, by_line: bool = False, accepts_images: bool = False
) -> list[Row]:
    """Return all the rows of a source, of which there must be at least one. See `stream_rows` for the arguments."""
    try:
        rows = list(stream_rows(source, settings, dropped, by_line, accepts_images=accepts_images))
    except MemoryError as error:
        raise out_of_memory(settings._name_source(source)) from error
    require_rows(rows, source, settings, dropped)
    return rows


def require_rows(rows: list[Row], source: Source, settings: ReadSettings, dropped: ReadReport) -> None:
    """Raise an error if there are no rows, with the reasons that any were dropped."""
    if not rows:
        reasons = "; ".join(dropped.lines()) or "It is empty"
        raise TiltyardError(f"{settings._name_source(source)} has no usable rows. {reasons}.")


def known_columns(settings: ReadSettings) -> set[str]:
    """Return the column names by which a file's header is recognised: the usual ones, and those the user named."""
    requested = [settings.prompt_column, settings.pair_column, settings.answer_column]
    requested += [settings.text_column, settings.messages_column]
    return _USUAL_COLUMNS | {column_key(name) for name in requested if name}


def stream_rows(
    source: Source,
    settings: ReadSettings,
    dropped: ReadReport,
    by_line: bool = False,
    labels: bool = True,
    accepts_images: bool = False,
) -> Iterator[Row]:
    """Yield the rows of a source, and count in `dropped` those that are left out.

    `by_line` makes each line of a plain text file a row. With `labels`, a text beside a label is a prompt and its
    answer. `accepts_images` is for an image-text model, which is shown an image column without being told to.
    """
    attacher = Attacher(files=True, fetch=settings.fetch_images)
    unused_columns: dict[Any, None] = {}  # A set that keeps its order.
    has_answers = False
    logged_columns = settings.logged_columns()
    records = read_records(source, known_columns(settings), settings.split, by_line, dropped, settings.wants_labels)
    records = join_batches(records, dropped)
    plan, records = planned(records, settings, dropped) if labels else (ColumnPlan(settings), records)
    for record in records:
        try:
            if record.fault:
                raise BadRow(record.fault)
            # Every column is written out again, with the held-out rows or the predictions, so each must be valid text.
            as_text(record.fields)
            if not any(map(is_filled, record.fields.values())):
                dropped.add("with every column empty", record.where)
                continue
            if plan.applies_to(record.fields):
                fields, reading = plan.rewrite(record.fields), plan.settings
            else:
                fields, reading = as_columns(record.fields), settings
            row, cells = _read_record(replace(record, fields=fields), reading, dropped, labels)
            row.fields = with_logged_names(plan.with_logged_answers(record.fields), row.answer, logged_columns)
            attacher.attach(row, _take_images(row, cells, settings, accepts_images))
        except NoAnswer:
            dropped.add("whose logged call failed, was refused or was cut short", record.where)
        except Rejected:
            dropped.add("that an annotator skipped or rejected", record.where)
        except BadRow as error:
            if not settings.skip_bad_rows:
                raise TiltyardError(f"{record.where}: {error} (--skip-bad-rows leaves such rows out.)") from error
            dropped.add(UNREAD, f"{record.where}: {str(error).rstrip('.')}")
        else:
            unused_columns |= dict.fromkeys(cells.unused())
            has_answers = has_answers or row.has_answer or row.rejected is not None
            yield row
    if unused_columns and not settings.reads_tasks:
        _note_unused_columns(list(unused_columns), dropped, lacks_answers=labels and not has_answers)


def _note_unused_columns(names: list[Any], dropped: ReadReport, lacks_answers: bool) -> None:
    note = f"the model is not shown these columns: {listed(names)}."
    if lacks_answers:
        note += " If one holds the answers, name it with --answer-column."
    if any(column_key(name) in IMAGE_COLUMNS for name in names):
        note += " --image-column shows it images."
    dropped.note(note, where="")


def _read_record(record: Record, settings: ReadSettings, dropped: ReadReport, labels: bool) -> tuple[Row, Cells]:
    """Return a record's row, tidied and checked, with the cells that it was built from."""
    # A column that holds a contestant's logged answers is no part of the row, unless it is also the reference.
    hidden = {*map(column_key, settings.logged_columns())} - {column_key(settings.answer_column)}
    cells = Cells(record, dropped, hidden)
    row = _build_row(cells, settings, labels)

    # Arrow gives each object the keys of every other row's, as nulls.
    if record.arrow or has_null_parameter(row.tools):
        clean_fields = {name: without_nulls(value) for name, value in record.fields.items()}
        if clean_fields != record.fields:
            clean_cells = Cells(replace(record, fields=clean_fields), dropped, hidden)
            clean_row = _build_row(clean_cells, settings, labels)
            if clean_row.content != row.content:
                dropped.note("null keys of objects are left out, since Arrow and Parquet add them.", record.where)
                row = clean_row

    messages = row.messages + (row.rejected or [])
    if len(row.text or "") + sum(len(message["content"]) for message in messages) > MAX_ROW_CHARS:
        raise BadRow(TOO_LONG)
    if row.text is None:
        _remove_terminators(messages, dropped, record.where)
    return row, cells


def _remove_terminators(messages: list[Message], dropped: ReadReport, where: str) -> None:
    """Remove any end-of-turn token that an answer ends with, unless the answer is nothing else."""
    for message in messages:
        if message["role"] != "assistant":
            continue
        content = without_terminator(message["content"])
        if content != message["content"] and content.strip():
            dropped.note("an answer's own end-of-turn token is left out, since the template adds one.", where)
            message["content"] = content


@dataclass(slots=True)
class _Columns:
    """The column that holds each part of one record, or None where it has none."""

    messages: str | None
    prompt: str | None
    answer: str | None
    text: str | None
    chosen: str | None
    rejected: str | None
    second_text: str | None = None
    """In a pair of texts, of which `prompt` is the first."""


def _build_row(cells: Cells, settings: ReadSettings, labels: bool) -> Row:
    """Return the row that a record's cells make. Raises BadRow if they fit no layout."""
    if labels and (with_spans := span_row(cells, settings)):
        _add_system_prompt(with_spans, cells)
        return with_spans
    columns = _find_columns(cells, settings, labels)
    row = Row(cells.record.where, fields=cells.record.fields)

    # First the conversation, the plain text or the prompt.
    lacks_answer = False
    if columns.prompt and columns.second_text:
        texts = [as_text(cells.take(name)) for name in (columns.prompt, columns.second_text)]
        row.messages = [{"role": "user", "content": join_pair(*texts) if any(texts) else ""}]
    elif columns.messages and _is_conversation_layout(cells, columns, settings):
        row.messages = cells.conversation(cells.take(columns.messages) or [])
    elif columns.text and _is_text_layout(cells, columns, settings):
        row.text = as_text(cells.take(columns.text))
        return row
    elif columns.prompt:
        row.messages = _take_prompt(cells, columns.prompt, columns.answer)
        if _ends_with_assistant(row.messages) and cells.filled(columns.answer):
            raise BadRow(
                f"{columns.prompt} ends with the assistant's turn, and {columns.answer} is another. "
                f"Join the two in {columns.answer}."
            )
        lacks_answer = not cells.filled(columns.answer) and not _ends_with_assistant(row.messages)
        if lacks_answer:  # Worked examples in a prompt are not its answer.
            row.start = len(row.messages)
    elif settings.reads_tasks:  # The environment will write the prompt.
        row.messages = [{"role": "user", "content": ""}]
    elif not (columns.chosen and columns.rejected):
        raise BadRow(
            f"no known layout has the columns {listed(cells.record.fields)}. "
            "Name them with --prompt-column and --answer-column, --text-column or --messages-column."
        )

    # Then the pair of answers, or the one answer.
    if columns.chosen and columns.rejected and _prefers_pair(cells, columns, settings):
        add_pair(row, cells, columns.chosen, columns.rejected)
    elif columns.answer and not _ends_with_assistant(row.messages):
        if labels and settings.needs_true_answers and not settings.answer_column and cells.filled(columns.answer):
            require_agreement(cells, columns.answer, _answer_columns(cells, columns))
        # The answers in a `history` column are trained too. Those in the prompt are only context.
        trains_history = cells.values.get("history") and not lacks_answer
        row.start = 0 if trains_history else len(row.messages)
        row.messages += _take_answer(cells, columns.answer, row.messages)
        row.answer_column = columns.answer

    _add_system_prompt(row, cells)
    row.tools = tool_list(_take_tools(cells))
    return row


def _find_columns(cells: Cells, settings: ReadSettings, labels: bool) -> _Columns:
    """Return the column for each part of a row: the one that the user named, or else one with a usual name."""
    columns = _Columns(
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
        elif labels and (label := columns.answer or _find_label(cells)):
            columns.prompt = columns.text
            columns.answer = label
            note = f"text is read as the prompt, and {label} as its answer. --text-column text reads the text alone."
            cells.dropped.note(note, where="")
    return columns


def _find_two_texts(cells: Cells, columns: _Columns, settings: ReadSettings) -> tuple[str, str] | None:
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


def _answer_columns(cells: Cells, columns: _Columns) -> list[str]:
    """Return the columns that could hold this record's answer."""
    names = list(ANSWER)
    # Beside a prompt, `label` is feedback or a slice, as `category` is anywhere. Beside a text, it is the answer.
    if columns.prompt not in PROMPT and "label" in cells.values:
        names.append(_find_label(cells) or "label")
    return [name for name in names if name != columns.prompt]


def _names_prompt_or_answer(settings: ReadSettings) -> bool:
    return bool(settings.prompt_column or settings.answer_column)


def _is_conversation_layout(cells: Cells, columns: _Columns, settings: ReadSettings) -> bool:
    """Return whether to read the column of messages. An empty one gives way to a prompt or a text."""
    if not columns.messages or settings.text_column or _names_prompt_or_answer(settings):
        return False
    has_alternative = cells.filled(columns.prompt) or columns.text
    return bool(cells.values[columns.messages]) or not has_alternative


def _is_text_layout(cells: Cells, columns: _Columns, settings: ReadSettings) -> bool:
    """Return whether to read the column of text as a plain text. An empty one gives way to a column of prompts."""
    if not columns.text:
        return False
    has_other_layout = cells.filled(columns.prompt) or columns.chosen or _names_prompt_or_answer(settings)
    if has_other_layout and not settings.text_column:
        return False
    return bool(cells.values[columns.text]) or not columns.prompt


def _prefers_pair(cells: Cells, columns: _Columns, settings: ReadSettings) -> bool:
    """Return whether to read `chosen` and `rejected`. An empty pair gives way to a column of answers."""
    if not columns.chosen or settings.answer_column:
        return False
    return bool(cells.values[columns.chosen]) or not columns.answer


def _ends_with_assistant(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _take_prompt(cells: Cells, prompt_column: str, answer_column: str | None) -> list[Message]:
    """Return the messages before the answer: any history, and then the prompt with its input or context."""

    def fits(messages: list[Message]) -> bool:
        return not (_ends_with_assistant(messages) and cells.filled(answer_column))

    messages = cells.take_messages(prompt_column, "user", fits)
    if len(messages) == 1:
        contexts = [as_text(cells.take(name)) for name in CONTEXT if name not in (prompt_column, answer_column)]
        paragraphs = [messages[0]["content"], *contexts]
        messages[0]["content"] = "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())
    return _take_history(cells) + messages


def _take_history(cells: Cells) -> list[Message]:
    """Return the earlier turns in Alpaca's `history` column, which holds messages or [question, answer] pairs."""
    history = unpack(cells.take("history"), "the history") or []
    if is_conversation(history):
        return cells.conversation(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("the history must be a list of [question, answer] pairs.")
    messages = []
    for pair in history:
        for role, value in zip(("user", "assistant"), pair, strict=True):
            messages += cells.held(value, role) or [{"role": role, "content": as_text(value)}]
    return messages


def _take_answer(cells: Cells, column: str, prompt: list[Message]) -> list[Message]:
    """Return the messages of the answer, without the prompt if the column holds the whole conversation."""

    def repeats_prompt(messages: list[Message]) -> bool:
        return 0 < len(prompt) < len(messages) and messages[: len(prompt)] == prompt

    def fits(messages: list[Message]) -> bool:
        return messages[0]["role"] == "assistant" or repeats_prompt(messages)

    answer = cells.take_messages(column, "assistant", fits)
    return answer[len(prompt) :] if repeats_prompt(answer) else answer


def _add_system_prompt(row: Row, cells: Cells) -> None:
    """Put the system column's text at the head of the row's messages, unless they have a system message already."""
    column = cells.find(SYSTEM)
    if not column:
        return
    message = {"role": "system", "content": as_text(cells.values[column])}
    if not message["content"]:
        return
    if not any(existing["role"] == "system" for existing in row.messages):
        row.messages.insert(0, message)
        row.start += 1
    # The column counts as used only if the model will see it.
    if row.text is None and message in row.messages:
        cells.take(column)


def _take_tools(cells: Cells) -> Any:
    """Return the record's tools as it stores them, or None."""
    # OpenAI's preference format keeps them beside the messages, under `input`.
    request = cells.values.get("input")
    if isinstance(request, dict):
        tools = request.get("tools") or request.get("functions")
        if tools:
            return tools
    if tools := cells.take("tools") or cells.take("functions"):
        return tools
    # A column called `function` may as well hold source code, so it counts only if it holds schemas.
    schemas = cells.values.get("function")
    if not isinstance(schemas, list) or not schemas:
        return None
    if all(isinstance(schema, dict) and "parameters" in schema for schema in schemas):
        return cells.take("function")
    return None


def _take_images(row: Row, cells: Cells, settings: ReadSettings, accepts_images: bool) -> Any:
    """Return the value of the image column, or None if the row should not be given one."""
    requested = settings.image_column
    if column_key(requested or "") == "none":
        return None
    inline_images = images_in(row.messages)
    has_empty_places = any(image is None for image in inline_images)
    is_shown_by_default = accepts_images and not inline_images and row.text is None
    if not (requested or has_empty_places or is_shown_by_default):
        return None
    column = cells.find(IMAGE_COLUMNS, requested)
    return cells.take(column) if column else None
