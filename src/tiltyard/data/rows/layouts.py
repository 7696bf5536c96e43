"""Turn records into rows, by recognising each record's layout from its columns.

A layout is a set of columns, such as `prompt` with `answer`, `chosen` with `rejected`, or `messages` alone. Each record
is judged alone, so layouts may mix in one file. Where the names fit no layout, `column_guess` tells the columns by what
they hold. `read_rows` is how every command reads its data.

This module is the loop over records, which counts those that are left out. `build_row` makes the row of each.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.class_names import with_logged_names
from tiltyard.data.files.records import MAX_ROW_CHARS, TOO_LONG, Record, column_key, out_of_memory
from tiltyard.data.files.sources import read_records
from tiltyard.data.images.attachments import IMAGE_COLUMNS, Attacher
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.rows.build_row import build_row
from tiltyard.data.rows.cells import Cells, has_null_parameter, is_filled, without_nulls
from tiltyard.data.rows.column_guess import plan_columns
from tiltyard.data.rows.column_names import ANSWER, CHOSEN, CONTEXT, MESSAGES, PROMPT, REJECTED, SYSTEM
from tiltyard.data.rows.column_plan import ColumnPlan
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.request_logs import NoAnswer, as_columns, join_batches
from tiltyard.data.rows.row import Message, Row, images_in
from tiltyard.data.rows.span_rows import SPAN_COLUMNS, SkippedAnnotation
from tiltyard.data.rows.text_pairs import PAIR_COLUMNS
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
    with_answers: bool = True,
    accepts_images: bool = False,
) -> Iterator[Row]:
    """Yield the rows of a source, and count in `dropped` those that are left out.

    `by_line` makes each line of a plain text file a row. `with_answers` reads a text beside a label as a prompt and
    its answer. `accepts_images` is for an image-text model, which is shown an image column without being told to.
    """
    attacher = Attacher(files=True, fetch=settings.fetch_images)
    unused_columns: dict[Any, None] = {}  # A set that keeps its order.
    has_answers = False
    logged_columns = settings.logged_columns()
    records = read_records(source, known_columns(settings), settings.split, by_line, dropped, settings.wants_labels)
    records = join_batches(records, dropped)
    plan, records = plan_columns(records, settings, dropped) if with_answers else (ColumnPlan(settings), records)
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
            row, cells = _read_record(replace(record, fields=fields), reading, dropped, with_answers)
            row.fields = with_logged_names(plan.with_logged_answers(record.fields), row.answer, logged_columns)
            attacher.attach(row, _take_images(row, cells, settings, accepts_images))
        except NoAnswer:
            dropped.add("whose logged call failed, was refused or was cut short", record.where)
        except SkippedAnnotation:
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
        _note_unused_columns(list(unused_columns), dropped, lacks_answers=with_answers and not has_answers)


def _note_unused_columns(names: list[Any], dropped: ReadReport, lacks_answers: bool) -> None:
    note = f"the model is not shown these columns: {listed(names)}."
    if lacks_answers:
        note += " If one holds the answers, name it with --answer-column."
    if any(column_key(name) in IMAGE_COLUMNS for name in names):
        note += " --image-column shows it images."
    dropped.note(note, where="")


def _read_record(record: Record, settings: ReadSettings, dropped: ReadReport, with_answers: bool) -> tuple[Row, Cells]:
    """Return a record's row, tidied and checked, with the cells that it was built from."""
    # A column that holds a contestant's logged answers is no part of the row, unless it is also the reference.
    hidden = {*map(column_key, settings.logged_columns())} - {column_key(settings.answer_column)}
    cells = Cells(record, dropped, hidden)
    row = build_row(cells, settings, with_answers)

    # Arrow gives each object the keys of every other row's, as nulls.
    if record.arrow or has_null_parameter(row.tools):
        clean_fields = {name: without_nulls(value) for name, value in record.fields.items()}
        if clean_fields != record.fields:
            clean_cells = Cells(replace(record, fields=clean_fields), dropped, hidden)
            clean_row = build_row(clean_cells, settings, with_answers)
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
