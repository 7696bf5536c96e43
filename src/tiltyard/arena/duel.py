"""The one duel: two models on the same items, every outcome kept, and a verdict on the paired differences."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.statistics import FEWEST, Verdict, compare
from tiltyard.arena.task import SIDES, Outcome, Side, Task
from tiltyard.console import counted, progress, say, warn
from tiltyard.errors import TiltyardError
from tiltyard.report.page import write_report
from tiltyard.runs import (
    append_log,
    command,
    digest,
    json_lines,
    locked,
    read_log,
    read_record,
    write_record,
    write_text,
)


class NothingScored(TiltyardError):
    """Both sides have played, and no item has a score on both."""


@dataclass
class DuelResult:
    verdict: Verdict
    n: int
    """Independent items: repeats of one count once."""
    challenger: float
    king: float
    difference: float
    """Positive favours the challenger, also where lower scores are better."""
    interval: tuple[float | None, float | None]
    p_value: float
    margin: float
    metric: str
    items_needed: int | None
    flags: dict[str, dict[str, int]]
    """For each side, how many outcomes were cut short, held no answer, and so on."""
    warnings: list[str]
    summary: str
    out: Path


def run_duel(
    task: Task,
    out: Path,
    *,
    margin: float = 0.0,
    settings: Mapping[str, Any] | None = None,
    warnings: Sequence[str] = (),
    overwrite: bool = False,
    refresh: bool = False,
) -> DuelResult:
    """Outcomes already in `out` are reused. Those of another model or task are an error, unless `refresh` is set."""
    items = [asdict(item) for item in task.items]
    identities = {side: digest(task.identity(side), items) for side in SIDES}
    for warning in warnings:
        warn(warning)
    with locked(out):
        _clear_stale(out, identities, overwrite, refresh)
        record = {"metric": task.metric, "lower_is_better": task.lower_is_better, "names": task.names}
        record |= {"identities": identities, "settings": dict(settings or {}), "command": command()}
        write_text(out / "items.jsonl", json_lines(items))
        write_record(out / "duel.json", record)
        outcomes = {side: _play(task, side, out / f"{side}.jsonl") for side in SIDES}
        result = _judge(task, outcomes, margin, list(warnings), out)
        write_record(out / "duel.json", record | {"result": asdict(result)})
        write_report(out)
    for warning in result.warnings[len(warnings) :]:
        warn(warning)
    return result


def _clear_stale(out: Path, identities: dict[Side, str], overwrite: bool, refresh: bool) -> None:
    if (out / "run.json").exists():
        raise TiltyardError(f"{out} holds a training run. Give the duel a folder of its own.")
    known = {} if overwrite or not (out / "duel.json").exists() else read_record(out / "duel.json")["identities"]
    stale = [side for side in SIDES if known.get(side) != identities[side] and (out / f"{side}.jsonl").exists()]
    if stale and not (overwrite or refresh):
        raise TiltyardError(
            f"{out} holds a duel with another {stale[0]}, or other data or settings. "
            "Use another --out, or pass --overwrite."
        )
    for side in stale:
        (out / f"{side}.jsonl").unlink()


def _play(task: Task, side: Side, log: Path) -> dict[str, Outcome]:
    done = {row["id"]: Outcome(**row) for row in read_log(log)}
    if done:
        say(f"Reusing {counted(len(done), 'finished outcome')} of the {side}.")
        write_text(log, json_lines(map(asdict, done.values())))  # Without any line that a crash cut short.
    if waiting := [item for item in task.items if item.id not in done]:
        with progress(side, len(task.items), len(done)) as advance:
            for outcome in task.play(side, waiting):
                if outcome.score is not None and not math.isfinite(outcome.score):
                    raise TiltyardError(
                        f"The {side} scored {outcome.score} on item {outcome.id}. Check it and the metric."
                    )
                append_log(log, asdict(outcome))
                done[outcome.id] = outcome
                advance()
    return done


def _judge(
    task: Task, outcomes: dict[Side, dict[str, Outcome]], margin: float, warnings: list[str], out: Path
) -> DuelResult:
    clusters = defaultdict(list)
    for item in task.items:
        pair = [outcomes[side][item.id].score for side in SIDES]
        if None not in pair:
            clusters[item.cluster].append(pair)
    flags = {side: Counter(flag for one in outcomes[side].values() for flag in one.flags) for side in SIDES}
    for flag in sorted({*flags["challenger"], *flags["king"]}):
        warnings.append(
            f"{flag}: {flags['challenger'][flag]} of the challenger's {len(task.items)} outcomes, "
            f"and {flags['king'][flag]} of the king's."
        )
    if left_out := len(task.items) - sum(map(len, clusters.values())):
        warnings.append(f"{counted(left_out, 'item')} had no score on one side or both, and did not count.")
    if not clusters:
        raise NothingScored(f"No item could be scored on both sides. {' '.join(warnings)}")
    ours, theirs = zip(
        *([fmean(side) for side in zip(*pairs, strict=True)] for pairs in clusters.values()), strict=True
    )
    sign = -1 if task.lower_is_better else 1
    # Another batch rounds another way, and that must not look like a difference between models.
    differences = [
        0.0 if math.isclose(a, b, rel_tol=1e-5) else sign * (a - b) for a, b in zip(ours, theirs, strict=True)
    ]
    found = compare(differences, margin)
    result = DuelResult(
        **asdict(found),
        n=len(clusters),
        challenger=fmean(ours),
        king=fmean(theirs),
        margin=margin,
        metric=task.metric,
        flags={side: dict(counts) for side, counts in flags.items()},
        warnings=warnings,
        summary="",
        out=out,
    )
    result.summary = _summary(result, task.lower_is_better, any(differences))
    return result


def _summary(result: DuelResult, lower_is_better: bool, differ: bool) -> str:
    low, high = result.interval
    claim = {
        "go": "the challenger beats the king",
        "no-go": f"the challenger's lead is below the margin of {result.margin:g}"
        if result.margin
        else "the king is better",
        "inconclusive": "these items do not settle it",
    }[result.verdict]
    interval = f"95% interval {low:+.4g} to {high:+.4g}" if low is not None else f"an interval needs {FEWEST} items"
    text = (
        f"{result.verdict}: {claim}. On {counted(result.n, 'item')}, {result.metric}"
        f"{' (lower is better)' if lower_is_better else ''} is {result.challenger:.4g} against {result.king:.4g}: "
        f"a lead of {result.difference:+.4g} ({interval})."
    )
    if result.items_needed:
        return f"{text} About {result.items_needed:,} items would decide it."
    return text if differ else f"{text} The two scored the same on every item."
