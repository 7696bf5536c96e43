"""Read a preference pair as one conversation with two continuations.

Data sets differ in how much of the conversation `chosen` and `rejected` repeat. They may be two answers to a prompt in
another column, two whole conversations, two `Human:` and `Assistant:` transcripts, or two plain texts.
"""

from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.row import Message, Row
from tiltyard.data.rows.transcripts import parse_transcript


def add_pair(row: Row, cells: Cells, chosen_column: str, rejected_column: str) -> None:
    """Add both sides of a pair to `row`, whose messages so far are the prompt, if the record has one."""
    chosen_value = cells.take(chosen_column)
    rejected_value = cells.take(rejected_column)
    chosen_text = as_text(chosen_value)
    rejected_text = as_text(rejected_value)

    # Find the messages in each side, if it holds any.
    chosen = cells.messages_in(chosen_value, "assistant")
    rejected = cells.messages_in(rejected_value, "assistant")
    transcripts = [parse_transcript(chosen_text), parse_transcript(rejected_text)]
    # A transcript that does not repeat the prompt is an answer, to a prompt that asks for a dialogue.
    if all(transcripts) and (not row.messages or row.messages[-1]["content"].strip() in chosen_text):
        chosen, rejected = transcripts

    has_messages = row.messages or chosen or rejected
    if not has_messages and isinstance(chosen_value, str) and isinstance(rejected_value, str):
        # These are two plain texts. The renderer finds what they share.
        row.text = chosen_text
        row.rejected = [{"role": "assistant", "content": rejected_text}]
        return

    chosen = chosen or [{"role": "assistant", "content": chosen_text}]
    rejected = rejected or [{"role": "assistant", "content": rejected_text}]
    if chosen[0]["role"] != "assistant":
        # Both sides repeat the prompt, which is all that they have in common.
        prompt_length = _shared_length(chosen, rejected)
        _note_unused_prompt(row, chosen[:prompt_length], cells)
        row.messages = chosen[:prompt_length]
        chosen = chosen[prompt_length:]
        rejected = rejected[prompt_length:]
    if not row.messages or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise BadRow("chosen and rejected must be two answers to one prompt. Give both the same opening messages.")
    row.start = len(row.messages)
    row.messages = row.messages + chosen
    row.rejected = rejected


def _shared_length(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many messages both sides start with, leaving each side at least one."""
    limit = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def _note_unused_prompt(row: Row, shared: list[Message], cells: Cells) -> None:
    """Tell the user if the prompt's column holds something that `shared`, which replaces it, does not."""
    shared_texts = [message["content"].strip() for message in shared if message["content"].strip()]
    for message in row.messages:
        prompt_text = message["content"]
        is_repeated = any(text in prompt_text or prompt_text.strip() in text for text in shared_texts)
        if not is_repeated:
            note = "chosen and rejected are whole conversations, so a prompt that they do not repeat is not used."
            cells.dropped.note(note, row.where)
