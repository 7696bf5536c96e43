"""Rendered rows that fit the length limit. What does not fit is settled here, and counted."""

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

NOTHING, _NO_PROMPT = "with nothing to train", "with an empty prompt"


@dataclass
class Example:
    """A row as tokens. A preference pair has two sides, the chosen one first; any other row has one."""

    row: Row
    sides: list[list[Branch]]
    shortened: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        """The row's own columns. This is public, for a user's loss."""
        return self.row.fields

    @property
    def branches(self) -> list[Branch]:
        return [branch for side in self.sides for branch in side]


# Gives an example, or the reason why the row has none.
RowEncoder = Callable[[Row, Renderer, int], Example | str]


def too_long(limit: int) -> str:
    return f"longer than {limit:,} tokens"


def _unasked(row: Row) -> bool:
    """An empty or null cell where the question should be."""
    asked = [message["content"].strip() for message in row.messages if message["role"] == "user"]
    return bool(asked) and not any(asked)


def fit_row(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Long text is cut into windows. A long conversation keeps the turns that fit whole."""
    branches = renderer.branches(row, limit)
    if not any(branch.count for branch in branches):
        return NOTHING
    if _unasked(row):
        return _NO_PROMPT
    if row.text is not None:
        ids = branches[0].ids  # Windows overlap by a token, so that every token is predicted once.
        return Example(row, [[Branch.of([], ids[at : at + limit]) for at in range(0, len(ids) - 1, limit - 1)]])
    kept = []
    for branch in branches:
        ends = np.flatnonzero(branch.trained & ~np.append(branch.trained[1:], False)) + 1
        if end := ends[ends <= limit].max(initial=0):
            kept.append(Branch(branch.ids[:end], branch.trained[:end]))
    return Example(row, [kept], max(map(len, branches)) > limit) if kept else too_long(limit)


def fit_marked(row: Row, renderer: Renderer, limit: int) -> Example | str:
    require_mark(row)
    return (
        "with no answer that is marked good or bad"
        if is_good(row) is None
        else fit_row(last_answer(row), renderer, limit)
    )


def require_pair(row: Row) -> list[Message]:
    """Returns its rejected side."""
    if row.rejected is None:
        raise TiltyardError(f"{row.where}: this is not a preference pair. It needs the columns chosen and rejected.")
    return row.rejected


def fit_pair(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """A pair is kept whole or not at all, since cutting a side changes which is preferred."""
    rejected = require_pair(row)
    if _unasked(row):
        return _NO_PROMPT
    if row.text is not None:
        texts = (row.text, rejected[0]["content"])
        if any(renderer.overflow(text, limit) for text in texts):
            return too_long(limit)
        sides = [renderer.start + renderer.document(text) for text in texts]
        shared = next((at for at, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), 0)
        good, bad = ([Branch.of(ids[:shared], ids[shared:])] for ids in sides)
    else:
        good = renderer.branches(row, limit)
        bad = renderer.branches(replace(row, messages=row.messages[: row.start] + rejected), limit)
    if not all(sum(branch.count for branch in side) for side in (good, bad)):
        return "with an empty side"
    if max(map(len, good + bad)) > limit:
        return too_long(limit)
    if [branch.ids.tolist() for branch in good] == [branch.ids.tolist() for branch in bad]:
        return "with two equal sides"
    return Example(row, [good, bad])


def fit_any(row: Row, renderer: Renderer, limit: int) -> Example | str:
    return (fit_row if row.rejected is None else fit_pair)(row, renderer, limit)


def render_rows(
    rows: list[Row], renderer: Renderer, limit: int, dropped: ReadReport, fit: RowEncoder = fit_row
) -> list[Example]:
    return list(rendered(rows, len(rows), renderer, limit, dropped, fit))


def rendered(
    rows: Iterable[Row], total: int, renderer: Renderer, limit: int, dropped: ReadReport, fit: RowEncoder
) -> Iterator[Example]:
    odd, done = ReadReport(), 0
    with progress("tokenise", total) as advance:
        for chunk in renderer.prefetch(rows):
            for row in chunk:
                example = fit(row, renderer, limit)
                if row.rejected is not None and fit is fit_row:
                    dropped.note("only the chosen answer of a pair is trained. `tiltyard dpo` uses both.", row.where)
                if (turns := row.turns) and any(one["role"] == "user" for one in row.messages[turns[-1] :]):
                    dropped.note("what follows a conversation's last trained answer is not used.", row.where)
                if isinstance(example, str):
                    dropped.add(example, row.where)
                    continue
                if example.shortened:
                    odd.add("short", row.where)
                yield example
            advance(len(chunk))
            done += len(chunk)
        if done < total:
            advance(total - done)
    if count := odd.counts["short"]:
        dropped.warn(f"{counted(count, 'row')} lost the turns past {limit:,} tokens (first: {odd.first['short']}).")


def require_examples(examples: Sized, dropped: ReadReport) -> None:
    if not examples:
        raise TiltyardError(
            f"No rows are left to train on. Dropped: {'; '.join(dropped.lines())}. "
            "Raise --max-seq-len if they are long, or name the answers with --answer-column."
        )


def uses_tools(rows: list[Row]) -> bool:
    said = (message for row in rows for message in row.messages + (row.rejected or []))
    return any(row.tools for row in rows) or any("tool_calls" in turn or turn["role"] == "tool" for turn in said)
