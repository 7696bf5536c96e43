"""Play one side of a duel, and keep its outcomes in a log.

Each outcome is appended as it finishes, so an interrupted duel loses none. With several ranks, each plays its share of
the items into a log of its own, and the logs are joined afterwards.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import USAGE
from tiltyard.core.storage import append_log, read_log, write_log


def play_side(task: Task, side: Side, items: Sequence[Item], out: Path) -> dict[str, Outcome]:
    """Play these items, and return all of the side's outcomes in `out` by item id, earlier ones included."""
    log = out / (f"{side}.jsonl" if ranks.is_main() else f"{side}.rank{ranks.rank()}.jsonl")
    share = ranks.mine(items)
    usage_rows: list[dict[str, Any]] = []

    def play_share() -> None:
        with nullcontext() if task.sharded else ranks.alone(), progress(side, len(share)) as advance:
            # A sharded model needs every rank, even one that has no items.
            if not (share or task.sharded):
                return
            for outcome in task.play(side, share):
                _require_finite(side, outcome)
                with ranks.alone():
                    append_log(log, asdict(outcome))
                if usage := task.take_usage(side, outcome.id):
                    usage_rows.append({"side": side, "id": outcome.id} | usage)
                advance()

    try:
        if task.sharded:
            play_share()
        else:
            ranks.everywhere(play_share)
        # This waits for every rank, so their logs are complete afterwards.
        usage_rows = [row for rank_rows in ranks.gather(usage_rows) for row in rank_rows]
    finally:
        if usage_rows:
            append_log(out / USAGE, *usage_rows)
    return collect_outcomes(side, out)


def collect_outcomes(side: Side, out: Path, task: Task | None = None) -> dict[str, Outcome]:
    """Join a side's logs into one, and return its outcomes by item id. A line that a crash cut short is dropped.

    Pass the `task` for the logs of an earlier attempt. Only the outcomes that it finds reusable are then kept.
    """

    def join_logs() -> dict[str, Outcome]:
        logs = log_files(side, out)
        outcomes = {outcome.id: outcome for log in logs for outcome in read_outcomes(log)}
        if task and outcomes:
            reusable = task.reusable_outcomes(side, list(outcomes.values()))
            for outcome in reusable:
                _require_finite(side, outcome)
            outcomes = {outcome.id: outcome for outcome in reusable}
        joined_log = out / f"{side}.jsonl"
        write_log(joined_log, map(asdict, outcomes.values()))
        safe_files.remove(*(log for log in logs if log != joined_log))
        return outcomes

    return ranks.on_main(join_logs)


def log_files(side: Side, out: Path) -> list[Path]:
    """Return a side's logs that exist: those of further ranks, and then the main one."""
    return sorted(out.glob(f"{side}.rank[0-9]*.jsonl")) + sorted(out.glob(f"{side}.jsonl"))


def read_outcomes(log: Path) -> list[Outcome]:
    """Return the outcomes in one log."""
    names = [field.name for field in fields(Outcome)]
    return [Outcome(**{name: row[name] for name in names}) for row in read_log(log)]


def _require_finite(side: Side, outcome: Outcome) -> None:
    if outcome.score is not None and not math.isfinite(outcome.score):
        raise TiltyardError(f"The {side} scored {outcome.score} on item {outcome.id}. Check it and the metric.")
