"""Get one side's outcomes: those already on disk, and the rest from the task, with ranks sharing the items."""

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


def logs_of(side: Side, out: Path) -> list[Path]:
    """While a side plays, each further rank has a log of its own."""
    return sorted(out.glob(f"{side}.rank[0-9]*.jsonl")) + sorted(out.glob(f"{side}.jsonl"))


def read_outcomes(log: Path) -> list[Outcome]:
    return [Outcome(**{part.name: row[part.name] for part in fields(Outcome)}) for row in read_log(log)]


def finished(side: Side, out: Path, task: Task | None = None) -> dict[str, Outcome]:
    """Join a side's logs into one, without any line that a crash cut short. A `task` renews what they hold."""

    def join() -> dict[str, Outcome]:
        logs, joined = logs_of(side, out), out / f"{side}.jsonl"
        done = {one.id: one for log in logs for one in read_outcomes(log)}
        if task and done:
            done = {one.id: _finite(side, one) for one in task.reusable_outcomes(side, list(done.values()))}
        write_log(joined, map(asdict, done.values()))
        safe_files.remove(*set(logs) - {joined})
        return done

    return ranks.on_main(join)


def play(task: Task, side: Side, items: Sequence[Item], out: Path) -> dict[str, Outcome]:
    log, share = out / (f"{side}.jsonl" if ranks.is_main() else f"{side}.rank{ranks.rank()}.jsonl"), ranks.mine(items)

    spent: list[dict[str, Any]] = []

    def work() -> None:
        with nullcontext() if task.sharded else ranks.alone(), progress(side, len(share)) as advance:
            for outcome in task.play(side, share) if share or task.sharded else ():
                with ranks.alone():
                    append_log(log, asdict(_finite(side, outcome)))
                if used := task.spent(side, outcome.id):
                    spent.append({"side": side, "id": outcome.id} | used)
                advance()

    try:
        work() if task.sharded else ranks.everywhere(work)
        spent = [row for rows in ranks.gather(spent) for row in rows]  # Every log is then complete, too.
    finally:
        if spent:
            append_log(out / USAGE, *spent)
    return finished(side, out)


def _finite(side: Side, outcome: Outcome) -> Outcome:
    if outcome.score is not None and not math.isfinite(outcome.score):
        raise TiltyardError(f"The {side} scored {outcome.score} on item {outcome.id}. Check it and the metric.")
    return outcome
