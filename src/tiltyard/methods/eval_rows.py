"""Keep the rows that judge a run new and whole: none of them is trained on, and none is left out for its length."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random

from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import RowEncoder, too_long
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.dates import row_times
from tiltyard.data.rows.dedup import image_keys, near_duplicate_keys, trained_keys
from tiltyard.data.rows.groups import group_ids
from tiltyard.data.rows.holdout import Split
from tiltyard.data.rows.row import Row


def without_prompts_of(eval_rows: Iterable[Row], examples: Examples, dropped: ReadReport) -> Examples:
    """Return the examples that share no prompt and no image with `eval_rows`, and count the others in `dropped`."""
    eval_keys = set()
    for row in eval_rows:
        *_, whole_prompt_key = near_duplicate_keys(row, examples.include_system)
        eval_keys.update([whole_prompt_key, *image_keys(row)])
    if not eval_keys:
        return examples

    kept = []
    for position, row in enumerate(examples.rows):
        if eval_keys.isdisjoint(trained_keys(row)):
            kept.append(position)
        else:
            dropped.add("from training, since --eval-data has the same prompt or image", row.where)
    if not kept:
        raise TiltyardError(
            "Every prompt of --data is in --eval-data too, so no row is left to train on. "
            "Give other rows as --eval-data, or leave it out to hold some out."
        )
    return replace(examples, indices=examples.indices[kept])


def share_of(rows: Sequence[Row], held: Sequence[Row], example_count: int, split: Split, seed: int) -> Iterator[Row]:
    """Yield the `rows` that stand for a holdout, where the `held` rows were taken from `example_count` of them.

    They are those of its groups, or those that are as late, or else as large a share as it is, at random.
    """
    if split.group:
        groups = set(group_ids(held, split.group)) - {""}
        yield from (row for row, group in zip(rows, group_ids(rows, split.group), strict=True) if group in groups)
    elif split.time:
        times = row_times([*held, *rows], split.time)
        first = min(times[: len(held)], default=math.inf)
        yield from (row for row, time in zip(rows, times[len(held) :], strict=True) if time >= first)
    else:
        count = round(len(held) / example_count * len(rows))
        for index in sorted(Random(seed_of(seed, "share")).sample(range(len(rows)), count)):
            yield rows[index]


def long_rows_for_duel(
    rows: Iterable[Row], encode_row: RowEncoder, renderer: Renderer, limit: int, dropped: ReadReport
) -> list[Row]:
    """Return those of the rows that were dropped for taking more than `limit` tokens, and no longer count them so."""
    reason = too_long(limit)
    if not dropped.counts[reason]:
        return []
    long_rows = [row for row in rows if encode_row(row, renderer, limit) == reason]
    if long_rows:
        dropped.counts -= Counter({reason: len(long_rows)})
        say(
            f"Note: the duel keeps {counted(len(long_rows), 'row')} {reason}. "
            "One that the trained model cannot answer counts against it."
        )
    return long_rows
