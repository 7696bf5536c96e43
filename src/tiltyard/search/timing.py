"""Measure how long a model takes for a row on this machine, from a small batch."""

import time
from collections.abc import Callable, Sequence

from tiltyard.data.rendering.encoder_renderer import prompt_texts
from tiltyard.data.rows.row import Row, sample_of

# The batch has this many rows, or fewer if they have more than this many characters.
_ROWS = 64
_CHARACTERS = 20_000


def seconds_per_row(compute: Callable[[Sequence[Row]], object], rows: Sequence[Row]) -> float:
    """Return the seconds that `compute` takes for each row in a batch of these."""
    batch = sample_of(rows, _ROWS)
    characters = sum(len(text) for row in batch for text in prompt_texts(row.prompt))
    batch = sample_of(batch, max(2, len(batch) * _CHARACTERS // max(characters, 1)))
    compute(batch[:1])  # The first call also warms up.
    started = time.perf_counter()
    compute(batch)
    return (time.perf_counter() - started) / len(batch)
