"""A preference pair as one conversation with two continuations, however much of it each side repeats."""

from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.row import Message, Row
from tiltyard.data.rows.transcripts import from_transcript


def add_pair(row: Row, cells: Cells, chosen: str, rejected: str) -> None:
    values = cells.take(chosen), cells.take(rejected)
    texts = [as_text(value) for value in values]
    held = [cells.held(value, "assistant") for value in values]
    if all(spoken := [from_transcript(text) for text in texts]) and (not row.messages or _asks(row, texts[0])):
        held = spoken
    if not row.messages and not any(held) and all(isinstance(value, str) for value in values):
        # Two whole texts: the renderer finds what they share.
        row.text, row.rejected = texts[0], [{"role": "assistant", "content": texts[1]}]
        return
    good, bad = (one or [{"role": "assistant", "content": text}] for one, text in zip(held, texts, strict=True))
    if good[0]["role"] != "assistant":  # Both sides repeat the prompt, which is all that they have in common.
        last = min(len(good), len(bad)) - 1
        shared = next((index for index in range(last) if good[index] != bad[index]), last)
        row.messages, good, bad = _opening(row, good[:shared], cells), good[shared:], bad[shared:]
    if not row.messages or good[0]["role"] != "assistant" or bad[0]["role"] != "assistant":
        raise BadRow("chosen and rejected must be two answers to one prompt. Give both the same opening messages.")
    row.start, row.rejected = len(row.messages), bad
    row.messages = row.messages + good


def _asks(row: Row, transcript: str) -> bool:
    """Whether a transcript repeats the prompt. One that does not is an answer, to a prompt that asks for a dialogue."""
    return row.messages[-1]["content"].strip() in transcript


def _opening(row: Row, shared: list[Message], cells: Cells) -> list[Message]:
    """What both sides start with replaces the prompt's column, so a difference is named."""
    said = [message["content"].strip() for message in shared]
    for message in row.messages:
        if not any(text in message["content"] or message["content"].strip() in text for text in filter(None, said)):
            why = "chosen and rejected are whole conversations, so a prompt that they do not repeat is not used."
            cells.dropped.note(why, row.where)
    return shared
