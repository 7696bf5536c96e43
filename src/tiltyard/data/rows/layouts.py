"""Recognise a record's layout from its columns. Each record is judged alone, so layouts may mix in one file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, is_conversation, out_of_memory
from tiltyard.data.files.sources import read_records
from tiltyard.data.images.attachments import IMAGE_COLUMNS, Attacher
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.rows.batch_files import join_batches
from tiltyard.data.rows.cells import Cells, has_null_parameter, is_filled, without_nulls
from tiltyard.data.rows.messages import BadRow, as_text, tool_list, unpack
from tiltyard.data.rows.pairs import add_pair
from tiltyard.data.rows.request_logs import NoAnswer, as_columns
from tiltyard.data.rows.row import Message, Row
from tiltyard.data.rows.transcripts import without_terminator
from tiltyard.data.settings import ReadSettings, Source

UNREAD = "that could not be read"
# In each list, the first column that a row has is the one used.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
_CONTEXT = ("input", "context")
_ANSWER = ("completion", "output", "response", "solution", "answer", "target")
_LABEL = ("label_text", "label_name", "label", "labels", "category", "class", "intent", "sentiment")
_CHOSEN = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_SYSTEM = ("system", "system_prompt")
_KNOWN = {*_MESSAGES, *_PROMPT, *_CONTEXT, *_ANSWER, *_CHOSEN, *_REJECTED, *_SYSTEM, "text", "request"}


def read_rows(
    source: Source, settings: ReadSettings, dropped: ReadReport, by_line: bool = False, accepts_images: bool = False
) -> list[Row]:
    """`sees` is for an image-text model, which is shown an image column without being told to."""
    try:
        rows = list(stream_rows(source, settings, dropped, by_line, accepts_images=accepts_images))
    except MemoryError as error:
        raise out_of_memory(settings._name_source(source)) from error
    require_rows(rows, source, settings, dropped)
    return rows


def require_rows(rows: list[Row], source: Source, settings: ReadSettings, dropped: ReadReport) -> None:
    if not rows:
        name = settings._name_source(source)
        raise TiltyardError(f"{name} has no usable rows. {'; '.join(dropped.lines()) or 'It is empty'}.")


def known_columns(settings: ReadSettings) -> set[str]:
    named = (settings.prompt_column, settings.answer_column, settings.text_column, settings.messages_column)
    return _KNOWN | {column_key(name) for name in named if name}


def stream_rows(
    source: Source,
    settings: ReadSettings,
    dropped: ReadReport,
    by_line: bool = False,
    labels: bool = True,
    accepts_images: bool = False,
) -> Iterator[Row]:
    """With `labels`, a text beside a label is a prompt and its answer."""
    unused: dict[Any, None] = {}
    unanswered, attacher = True, Attacher(files=True, fetch=settings.fetch_images)
    records = read_records(source, known_columns(settings), settings.split, by_line, dropped)
    for record in join_batches(records, dropped):
        try:
            if record.fault:
                raise BadRow(record.fault)
            as_text(record.fields)  # Every column is written out again, with the held-out rows or the predictions.
            if not any(map(is_filled, record.fields.values())):
                dropped.add("with every column empty", record.where)
                continue
            row, cells = _read(replace(record, fields=as_columns(record.fields)), settings, dropped, labels)
            row.fields = record.fields
            attacher.attach(row, _images(row, cells, settings, accepts_images))
        except NoAnswer:
            dropped.add("whose logged call failed, was refused or was cut short", record.where)
        except BadRow as error:
            if not settings.skip_bad_rows:
                raise TiltyardError(f"{record.where}: {error} (--skip-bad-rows leaves such rows out.)") from error
            dropped.add(UNREAD, f"{record.where}: {str(error).rstrip('.')}")
        else:
            unused |= dict.fromkeys(cells.unused())
            unanswered = unanswered and not row.turns and row.rejected is None
            yield row
    if unused and not settings.reads_tasks:
        remedy = " If one holds the answers, name it with --answer-column." if labels and unanswered else ""
        remedy += " --image-column shows it images." * any(column_key(name) in IMAGE_COLUMNS for name in unused)
        dropped.note(f"the model is not shown these columns: {listed(unused)}.{remedy}", "")


def _read(record: Record, settings: ReadSettings, dropped: ReadReport, labels: bool) -> tuple[Row, Cells]:
    logged = {*map(column_key, settings.logged_columns())} - {column_key(settings.answer_column)}
    row = _to_row(cells := Cells(record, dropped, logged), settings, labels)
    if record.arrow or has_null_parameter(row.tools):
        fields = {name: without_nulls(value) for name, value in record.fields.items()}
        if fields != record.fields:
            clean = _to_row(Cells(replace(record, fields=fields), dropped, logged), settings, labels)
            if clean.content != row.content:
                dropped.note("null keys of objects are left out, since Arrow and Parquet add them.", record.where)
                row = clean
    said = row.messages + (row.rejected or [])
    if len(row.text or "") + sum(len(message["content"]) for message in said) > MAX_ROW_CHARS:
        raise BadRow(TOO_LONG)
    for message in (message for message in said if message["role"] == "assistant" and row.text is None):
        if (bare := without_terminator(message["content"])) != message["content"] and bare.strip():
            dropped.note("an answer's own end-of-turn token is left out, since the template adds one.", record.where)
            message["content"] = bare
    return row, cells


def _images(row: Row, cells: Cells, settings: ReadSettings, accepts_images: bool) -> Any:
    named, own = settings.image_column, [given for one in row.messages for given in one.get("images", ())]
    wanted = any(given is None for given in own) or (accepts_images and not own and row.text is None)
    name = cells.find(IMAGE_COLUMNS, named) if column_key(named or "") != "none" and (named or wanted) else None
    return name and cells.take(name)


def _to_row(cells: Cells, settings: ReadSettings, labels: bool) -> Row:
    row, values = Row(cells.record.where, fields=cells.record.fields), cells.values
    talk, prompt = cells.find(_MESSAGES, settings.messages_column), cells.find(_PROMPT, settings.prompt_column)
    answer, text = cells.find(_ANSWER, settings.answer_column), cells.find(("text",), settings.text_column)
    chosen, rejected = cells.find(_CHOSEN), cells.find(_REJECTED)
    flagged = settings.prompt_column or settings.answer_column
    if flagged and not prompt and text != answer:
        prompt = text
    elif text and not (talk or prompt or chosen or settings.text_column):
        if isinstance(values[text], list) and is_conversation(values[text]):
            talk = text
        elif labels and (label := answer or _label(cells)):
            prompt, answer = text, label
            remedy = "--text-column text reads the text alone."
            cells.dropped.note(f"text is read as the prompt, and {label} as its answer. {remedy}", "")
    asked, unanswered = cells.filled(prompt), False
    if talk and not settings.text_column and not flagged and (values[talk] or not (asked or text)):
        row.messages = cells.conversation(cells.take(talk) or [])
    elif text and (settings.text_column or not (asked or flagged or chosen)) and (values[text] or not prompt):
        row.text = as_text(cells.take(text))
        return row
    elif prompt:
        row.messages = _ask(cells, prompt, answer)
        if row.messages and row.messages[-1]["role"] == "assistant" and cells.filled(answer):
            raise BadRow(f"{prompt} ends with the assistant's turn, and {answer} is another. Join the two in {answer}.")
        unanswered = not cells.filled(answer) and bool(row.messages) and row.messages[-1]["role"] != "assistant"
    elif settings.reads_tasks:  # The environment will write it.
        row.messages = [{"role": "user", "content": ""}]
    elif not (chosen and rejected):
        raise BadRow(
            f"no known layout has the columns {listed(cells.record.fields)}. "
            "Name them with --prompt-column and --answer-column, --text-column or --messages-column."
        )

    if unanswered:  # Worked examples in a prompt are not its answer.
        row.start = len(row.messages)
    if chosen and rejected and not settings.answer_column and (values[chosen] or not answer):
        add_pair(row, cells, chosen, rejected)
    elif answer and not (row.messages and row.messages[-1]["role"] == "assistant"):
        row.start = 0 if values.get("history") and not unanswered else len(row.messages)
        row.messages += _answer(cells, answer, row.messages)
    if (system := cells.find(_SYSTEM)) and (said := as_text(values[system])):
        if not any(message["role"] == "system" for message in row.messages):
            row.messages.insert(0, {"role": "system", "content": said})
            row.start += 1
        if row.text is None and {"role": "system", "content": said} in row.messages:
            cells.take(system)
    row.tools = tool_list(_tools(cells))
    return row


def _label(cells: Cells) -> str | None:
    """The one column of labels, by name if they are also numbered. A list of numbers there holds token ids."""
    found = [name for name in _LABEL if name in cells.values]
    found = found[:1] if "label" in found else found
    value = cells.values[found[0]] if len(found) == 1 else None
    numbers = isinstance(value, list) and "input_ids" in cells.values
    return found[0] if len(found) == 1 and not numbers else None


def _ask(cells: Cells, prompt: str, answer: str | None) -> list[Message]:
    """The user's side of a row: Alpaca's earlier turns, then the instruction with its input or context."""
    messages = cells.messages(prompt, "user", lambda said: said[-1]["role"] != "assistant" or not cells.filled(answer))
    if len(messages) == 1:
        extras = [as_text(cells.take(name)) for name in _CONTEXT if name not in (prompt, answer)]
        messages[0]["content"] = "\n\n".join(part for part in [messages[0]["content"], *extras] if part.strip())
    history = unpack(cells.take("history"), "the history") or []
    if is_conversation(history):
        return cells.conversation(history) + messages
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("the history must be a list of [question, answer] pairs.")
    turns = (turn for pair in history for turn in zip(pair, ("user", "assistant"), strict=True))
    return [
        one for said, role in turns for one in cells.held(said, role) or [{"role": role, "content": as_text(said)}]
    ] + messages


def _answer(cells: Cells, name: str, asked: list[Message]) -> list[Message]:
    def repeats(said: list[Message]) -> bool:
        return 0 < len(asked) < len(said) and said[: len(asked)] == asked

    said = cells.messages(name, "assistant", lambda said: said[0]["role"] == "assistant" or repeats(said))
    if repeats(said):
        return said[len(asked) :]
    return said


def _tools(cells: Cells) -> Any:
    if isinstance(holder := cells.values.get("input"), dict) and (
        tools := holder.get("tools") or holder.get("functions")
    ):
        return tools
    if tools := cells.take("tools") or cells.take("functions"):
        return tools
    # Under the singular, a column may as well hold source code.
    schemas = cells.values.get("function")
    if isinstance(schemas, list) and schemas and all(isinstance(one, dict) and "parameters" in one for one in schemas):
        return cells.take("function")
    return None
