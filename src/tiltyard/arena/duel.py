"""The one duel: two models on the same items, every outcome kept, and a verdict on the paired differences."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tiltyard.arena.breakdown import figures, usage
from tiltyard.arena.play import finished, logs_of, play
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.sequential import is_settled
from tiltyard.arena.task import SIDES, Item, Side, Task
from tiltyard.arena.verdict import Hypothesis, NothingScored, Outcomes, decide, fill_in_worst
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import DUEL, IMAGES, USAGE, present
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.hashes import old_duel_hashes
from tiltyard.core.settings import Settings
from tiltyard.core.storage import command, locked, read_record, write_log, write_record
from tiltyard.report.page import write_report

_FIRST_LOOK, _THUMBNAIL = 16, 320


def run_duel(
    task: Task,
    out: Path,
    settings: Settings | None = None,
    margin: float = 0.0,
    warnings: Sequence[str] = (),
    *,
    overwrite: bool = False,
    refresh: bool = False,
    stop_early: bool = False,
    tolerance: float | None = None,
) -> DuelResult:
    """Outcomes already in `out` are reused. Those of another model or task are an error, unless `refresh` is set."""
    question = Hypothesis(margin, tolerance, stop_early)
    identities = {side: digest(task.identity(side), [item.identity for item in task.items]) for side in task.sides}
    for warning in warnings:
        warn(warning)
    with locked(out, settings):
        ranks.on_main(lambda: _clear_stale(task, out, identities, overwrite, refresh))
        before = ranks.on_main(lambda: None if overwrite else _stored_verdict(out))
        record = {"metric": task.metric, "lower_is_better": task.lower_is_better, "names": task.names}
        record |= {
            "identities": identities,
            "settings": settings.record() if settings else {},
        }
        record["command"] = command(settings)
        write_record(out / "duel.json", record)
        write_log(out / "items.jsonl", map(asdict, task.items))
        if task.pictures:
            write_log(out / IMAGES, ({"mark": one, "url": one.as_url(_THUMBNAIL)} for one in task.pictures))
        played, outcomes = _play(task, out, question)
        result = decide(task, played, outcomes, question, out)
        result.figures, result.usage = figures(played, outcomes), ranks.on_main(lambda: usage(played, out, task.prices))
        for side in (
            side for side in SIDES if task.prices.get(side) and getattr(result.usage.get(side), "cost", None) is None
        ):
            result.warnings.append(f"the {side} gave no count of tokens, so its cost is not known.")
        result.warnings[:0] = warnings
        if len(played) < len(task.items):
            result.summary += f" Stopped early, with {counted(len(task.items) - len(played), 'item')} unplayed."
            write_log(out / "items.jsonl", map(asdict, played))
        for side, filled in fill_in_worst(task, outcomes, question).items():
            if filled != outcomes[side]:
                write_log(out / f"{side}.jsonl", map(asdict, filled.values()))
        # A judge of these answers must know what the king was up against, whatever this verdict is.
        record |= {"hindrances": dict(task.hindrances), "unfair": task.unfair()}
        write_record(out / "duel.json", record | {"result": asdict(result)})
        ranks.on_main(lambda: write_report(out))
    for warning in result.warnings[len(warnings) :]:
        warn(warning)
    if before and before != result.verdict:
        say(f"This replaces the verdict that {out} held, which was {before}.")
    return result


def _stored_verdict(out: Path) -> str | None:
    return read_record(out / "duel.json").get("result", {}).get("verdict") if (out / "duel.json").exists() else None


def _clear_stale(task: Task, out: Path, identities: dict[Side, str], overwrite: bool, refresh: bool) -> None:
    if (out / "run.json").exists():
        raise TiltyardError(f"{out} holds a training run. Give the duel a folder of its own.")
    safe_files.require_free(
        *present(out, (*DUEL, USAGE, *task.writes)), *(log for side in task.sides for log in logs_of(side, out))
    )
    known = {} if overwrite or not (out / "duel.json").exists() else read_record(out / "duel.json")["identities"]
    stale = [
        side for side in task.sides if known.get(side) != identities[side] and any(map(_filled, logs_of(side, out)))
    ]
    if stale and known and (inputs := task.inputs()):
        items = [item.identity for item in task.items]
        stale = [side for side in stale if known.get(side) not in old_duel_hashes(side, inputs, items)]
    if stale and not (overwrite or refresh):
        raise TiltyardError(
            f"{out} holds a duel with another {stale[0]}, or other data or settings. "
            "Use another --out, or pass --overwrite."
        )
    if stale:  # All of these told of the duel that is being replaced.
        logs = (log for side in stale for log in logs_of(side, out))
        safe_files.remove(*logs, out / "judge", out / "report.html", *present(out, task.writes))


def _filled(log: Path) -> bool:
    return log.stat().st_size > 0


def _play(task: Task, out: Path, question: Hypothesis) -> tuple[list[Item], Outcomes]:
    """Every item or, stopping early, ever more of them in a fixed random order until the answer is known."""
    outcomes = {side: finished(side, out, task) for side in task.sides}
    for side in filter(outcomes.get, task.sides):
        say(f"Reusing {counted(len(outcomes[side]), 'finished outcome')} of the {side}.")
    clusters = sorted({item.cluster for item in task.items}, key=digest)
    size = _FIRST_LOOK if question.stop_early else len(clusters)
    while True:
        chosen = set(clusters[:size])
        items = [item for item in task.items if item.cluster in chosen]
        for side in task.sides:
            if waiting := [item for item in items if item.id not in outcomes[side]]:
                outcomes[side] = play(task, side, waiting, out)
        with suppress(NothingScored):
            if size < len(clusters) and _is_settled(decide(task, items, outcomes, question, out)):
                return items, outcomes
        if size >= len(clusters):
            return items, outcomes
        size += size // 2  # Few looks keep the batches large.


def _is_settled(result: DuelResult) -> bool:
    if result.tolerance is not None:
        return result.verdict != "inconclusive"
    return is_settled(result.verdict, result.interval[0], result.margin)
