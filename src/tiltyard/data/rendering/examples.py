"""Training examples: rows as tokens that fit the length limit.

Each way of training has a `RowEncoder`, such as `encode_answer_row` for supervised rows or `encode_pair` for
preference pairs. It decides what becomes of a row that is too long or has nothing to train. Every row that is left out
is counted.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiltyard.core.console import counted, progress
from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.feedback import is_good, last_answer, require_mark
from tiltyard.data.rows.row import Message, Row

# Reasons for dropping a row. Each completes "3 rows ...".
_NOTHING_TO_TRAIN = "with nothing to train"
_EMPTY_PROMPT = "with an empty prompt"


@dataclass
class Example:
    """A row as tokens."""

    row: Row
    sides: list[list[Branch]]
    """The branches of each side. A preference pair has two sides, the chosen one first, and any other row has one."""
    shortened: bool = False
    """Whether the conversation lost turns to the length limit."""

    @property
    def fields(self) -> dict[str, Any]:
        """The row's own columns. This is public, for a user's loss."""
        return self.row.fields

    @property
    def branches(self) -> list[Branch]:
        """The branches of all sides, in order."""
        return [branch for side in self.sides for branch in side]


RowEncoder = Callable[[Row, Renderer, int], Example | str]
"""Takes a row, a renderer and a limit in tokens. Returns the row's example, or the reason why the row is dropped."""


def encode_answer_row(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return a row's example for supervised training, or the reason why it has none.

    A long text is cut into windows. A long conversation keeps the turns that fit whole.
    """
    branches = renderer.branches(row, limit)
    if not any(branch.count for branch in branches):
        return _NOTHING_TO_TRAIN
    if _has_empty_prompt(row):
        return _EMPTY_PROMPT

    if row.text is not None:
        ids = branches[0].ids
        # Windows overlap by a token, so that every token is predicted once.
        starts = range(0, len(ids) - 1, limit - 1)
        windows = [Branch.of(prompt=[], answer=ids[start : start + limit]) for start in starts]
        return Example(row, [windows])

    kept = []
    for branch in branches:
        end = _end_of_last_answer(branch, limit)
        if end:
            kept.append(Branch(branch.ids[:end], branch.trained[:end]))
    if not kept:
        return too_long(limit)
    return Example(row, [kept], shortened=max(map(len, branches)) > limit)


def encode_marked(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return the example of a row that is marked good or bad, or the reason why it has none.

    A mark is about the last answer, so only that one is trained.
    """
    require_mark(row)
    if is_good(row) is None:
        return "with no answer that is marked good or bad"
    return encode_answer_row(last_answer(row), renderer, limit)


def encode_pair(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return the example of a preference pair, or the reason why it has none.

    A pair is kept whole or not at all, since cutting a side changes which is preferred.
    """
    rejected_messages = require_pair(row)
    if _has_empty_prompt(row):
        return _EMPTY_PROMPT

    if row.text is not None:
        texts = (row.text, rejected_messages[0]["content"])
        if any(renderer.overflow(text, limit) for text in texts):
            return too_long(limit)
        chosen_ids, rejected_ids = (renderer.start + renderer.document(text) for text in texts)
        # Two plain texts have no prompt but the tokens that both start with.
        prompt_length = _first_difference(chosen_ids, rejected_ids)
        chosen = [Branch.of(chosen_ids[:prompt_length], chosen_ids[prompt_length:])]
        rejected = [Branch.of(rejected_ids[:prompt_length], rejected_ids[prompt_length:])]
    else:
        rejected_row = replace(row, messages=row.messages[: row.start] + rejected_messages)
        chosen = renderer.branches(row, limit)
        rejected = renderer.branches(rejected_row, limit)

    for side in (chosen, rejected):
        if not any(branch.count for branch in side):
            return "with an empty side"
    if max(map(len, chosen + rejected)) > limit:
        return too_long(limit)
    if [branch.ids.tolist() for branch in chosen] == [branch.ids.tolist() for branch in rejected]:
        return "with two equal sides"
    return Example(row, [chosen, rejected])


def encode_any(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return what `encode_pair` does for a preference pair, and what `encode_answer_row` does for any other row."""
    if row.rejected is None:
        return encode_answer_row(row, renderer, limit)
    return encode_pair(row, renderer, limit)


def render_rows(
    rows: list[Row], renderer: Renderer, limit: int, dropped: ReadReport, encode_row: RowEncoder = encode_answer_row
) -> list[Example]:
    """Return the examples of these rows. The rows that have none are counted in `dropped`."""
    return list(stream_examples(rows, len(rows), renderer, limit, dropped, encode_row))


def stream_examples(
    rows: Iterable[Row], total: int, renderer: Renderer, limit: int, dropped: ReadReport, encode_row: RowEncoder
) -> Iterator[Example]:
    """Yield the examples of at most `total` rows, under a progress bar. Those with none are counted in `dropped`."""
    rows_done = 0
    shortened_count = 0
    first_shortened = ""
    with progress("tokenise", total) as advance:
        for chunk in renderer.prefetch(rows):
            for row in chunk:
                example = encode_row(row, renderer, limit)
                _note_unused_parts(row, encode_row, dropped)
                if isinstance(example, str):
                    dropped.add(example, row.where)
                    continue
                if example.shortened:
                    if not shortened_count:
                        first_shortened = row.where
                    shortened_count += 1
                yield example
            advance(len(chunk))
            rows_done += len(chunk)
        if rows_done < total:  # Some rows were dropped before they came here.
            advance(total - rows_done)
    if shortened_count:
        dropped.warn(
            f"{counted(shortened_count, 'row')} lost the turns past {limit:,} tokens (first: {first_shortened})."
        )


def too_long(limit: int) -> str:
    """Return the reason for dropping a row that does not fit in `limit` tokens."""
    return f"longer than {limit:,} tokens"


def require_pair(row: Row) -> list[Message]:
    """Return a row's rejected messages. Raises if the row is no preference pair."""
    if row.rejected is None:
        raise TiltyardError(f"{row.where}: this is not a preference pair. It needs the columns chosen and rejected.")
    return row.rejected


def require_examples(examples: Sized, dropped: ReadReport) -> None:
    """Raise, with the reasons, if every row was dropped."""
    if not examples:
        raise TiltyardError(
            f"No rows are left to train on. Dropped: {'; '.join(dropped.lines())}. "
            "Raise --max-seq-len if they are long, or name the answers with --answer-column."
        )


def uses_tools(rows: list[Row]) -> bool:
    """Return whether any row offers tools, calls one, or holds a tool's result."""
    for row in rows:
        if row.tools:
            return True
        for message in row.messages + (row.rejected or []):
            if "tool_calls" in message or message["role"] == "tool":
                return True
    return False


def _has_empty_prompt(row: Row) -> bool:
    """Return whether the row's user messages are all blank, as when the question's cell is empty or null."""
    user_texts = [message["content"].strip() for message in row.messages if message["role"] == "user"]
    return bool(user_texts) and not any(user_texts)


def _end_of_last_answer(branch: Branch, limit: int) -> int:
    """Return the length of a branch up to its last answer that ends within `limit` tokens, or 0 if none does."""
    next_is_trained = np.append(branch.trained[1:], False)
    answer_ends = np.flatnonzero(branch.trained & ~next_is_trained) + 1
    return int(answer_ends[answer_ends <= limit].max(initial=0))


def _first_difference(first_ids: list[int], second_ids: list[int]) -> int:
    """Return the first position at which two sequences have different ids, or 0 if there is none."""
    for position, (first_id, second_id) in enumerate(zip(first_ids, second_ids, strict=False)):
        if first_id != second_id:
            return position
    return 0


def _note_unused_parts(row: Row, encode_row: RowEncoder, dropped: ReadReport) -> None:
    """Tell the user of the parts of a row that training ignores."""
    if row.rejected is not None and encode_row is encode_answer_row:
        dropped.note("only the chosen answer of a pair is trained. `tiltyard dpo` uses both.", row.where)
    turns = row.answer_indices
    if turns and any(message["role"] == "user" for message in row.messages[turns[-1] :]):
        dropped.note("what follows a conversation's last trained answer is not used.", row.where)
