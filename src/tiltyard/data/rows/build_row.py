"""Build a `Row` from the cells of one record: first its prompt or its text, and then its answer or pair of answers."""

from typing import Any

from tiltyard.data.files.records import is_conversation
from tiltyard.data.read_report import listed
from tiltyard.data.rows.answer_columns import require_agreement
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.column_names import CONTEXT, SYSTEM
from tiltyard.data.rows.messages import BadRow, as_text, tool_list, unpack
from tiltyard.data.rows.pairs import add_pair
from tiltyard.data.rows.record_columns import (
    answer_candidates,
    find_record_columns,
    is_conversation_layout,
    is_text_layout,
    prefers_pair,
)
from tiltyard.data.rows.row import Message, Row
from tiltyard.data.rows.span_rows import span_row
from tiltyard.data.rows.text_pairs import join_pair
from tiltyard.data.settings import ReadSettings


def build_row(cells: Cells, settings: ReadSettings, with_answers: bool) -> Row:
    """Return the row that a record's cells make. Raises BadRow if they fit no layout."""
    if with_answers and (with_spans := span_row(cells, settings)):
        _add_system_prompt(with_spans, cells)
        return with_spans
    columns = find_record_columns(cells, settings, with_answers)
    row = Row(cells.record.where, fields=cells.record.fields)

    # First the conversation, the plain text or the prompt.
    lacks_answer = False
    if columns.prompt and columns.second_text:
        texts = [as_text(cells.take(name)) for name in (columns.prompt, columns.second_text)]
        row.messages = [{"role": "user", "content": join_pair(*texts) if any(texts) else ""}]
    elif columns.messages and is_conversation_layout(cells, columns, settings):
        row.messages = cells.conversation(cells.take(columns.messages) or [])
    elif columns.text and is_text_layout(cells, columns, settings):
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
    if columns.chosen and columns.rejected and prefers_pair(cells, columns, settings):
        add_pair(row, cells, columns.chosen, columns.rejected)
    elif columns.answer and not _ends_with_assistant(row.messages):
        if with_answers and settings.needs_true_answers and not settings.answer_column and cells.filled(columns.answer):
            require_agreement(cells, columns.answer, answer_candidates(cells, columns))
        # The answers in a `history` column are trained too. Those in the prompt are only context.
        trains_history = cells.values.get("history") and not lacks_answer
        row.start = 0 if trains_history else len(row.messages)
        row.messages += _take_answer(cells, columns.answer, row.messages)
        row.answer_column = columns.answer

    _add_system_prompt(row, cells)
    row.tools = tool_list(_take_tools(cells))
    return row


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
            messages += cells.messages_in(value, role) or [{"role": role, "content": as_text(value)}]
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
