"""Template and tokenise rows ahead of their use. This changes the speed of `Renderer.branches`, and never its result.

While the caller works through one chunk of rows, the tokenizer encodes the next on other cores.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.batch_tokenizer import CONTEXT_CHARS, BatchTokenizer, Encodings
from tiltyard.data.rendering.chat_formatter import ChatFormatter, TurnText
from tiltyard.data.rows.row import Row, images_in

# Rows are prefetched in chunks, which end at whichever of these comes first.
_CHUNK_ROWS = 256
_CHUNK_CHARS = 2**21


@dataclass
class _PrefetchedChunk:
    """Some rows, with the work that was done for them in advance."""

    rows: list[Row]
    turns: dict[int, list[TurnText]]
    """The templated turns of each row that has been prepared, by the row's `id()`."""
    encodings: Future[Encodings]


class Prefetcher:
    """Prepares rows for the formatter and the tokenizer of one renderer."""

    def __init__(self, formatter: ChatFormatter, batch_tokenizer: BatchTokenizer) -> None:
        self._formatter = formatter
        self._batch_tokenizer = batch_tokenizer
        self._turns: dict[int, list[TurnText]] = {}

    def turns(self, row: Row) -> Iterable[TurnText]:
        """Return a row's templated turns, which are made now unless they were prepared."""
        return self._turns.get(id(row)) or self._formatter.turns(row)

    def chunks(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Yield the rows in chunks, for which `Renderer.branches` is quick until the next chunk is asked for."""
        remaining = iter(rows)
        with ThreadPoolExecutor(max_workers=1) as pool:
            try:
                upcoming = self._start_chunk(remaining, pool)
                while upcoming.rows:
                    current = upcoming
                    upcoming = self._start_chunk(remaining, pool)
                    self._turns = current.turns
                    self._batch_tokenizer.use_batch(current.encodings)
                    yield current.rows
            finally:
                self._turns = {}
                self._batch_tokenizer.use_batch(None)

    def _start_chunk(self, remaining: Iterator[Row], pool: ThreadPoolExecutor) -> _PrefetchedChunk:
        """Take the next chunk of rows, and start encoding the texts that `Renderer.branches` will ask for.

        Only plain texts and conversations with one answer and no image are prepared.
        """
        rows = _take_chunk(remaining)
        turns = {}
        texts = []
        with suppress(TiltyardError):  # `Renderer.branches` raises it again when it reaches that row.
            for row in rows:
                if row.text is not None:
                    texts.append(row.text)
                elif len(row.answer_indices) == 1 and not images_in(row.messages):
                    [turn] = self._formatter.turns(row)
                    turns[id(row)] = [turn]
                    prompt_end = turn.prompt[-CONTEXT_CHARS:]
                    texts += [turn.prompt, prompt_end, prompt_end + turn.answer]
        return _PrefetchedChunk(rows, turns, self._batch_tokenizer.start_batch(texts, pool))


def _take_chunk(rows: Iterator[Row]) -> list[Row]:
    """Take as many rows as are worth encoding together, and fewer if they are long."""
    chunk = []
    chars = 0
    for row in rows:
        chunk.append(row)
        chars += len(row.text or "") + sum(len(message["content"]) for message in row.messages)
        if len(chunk) == _CHUNK_ROWS or chars > _CHUNK_CHARS:
            break
    return chunk
