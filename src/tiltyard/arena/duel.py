"""Play the duel of any `Task`: both sides on the same items, every outcome stored, and then the verdict.

A duel's folder holds:

    duel.json                      the settings, a hash of each side and, once the duel is finished, the result
    items.jsonl                    the items
    challenger.jsonl, king.jsonl   each side's outcomes, appended as they finish
    report.html

Repeating a duel plays only the items that have no outcome yet. The hashes make sure that stored outcomes are reused
only for the same models, items and settings.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tiltyard.arena.breakdown import mean_subscores, mean_usage
from tiltyard.arena.play import collect_outcomes, log_files, play_side
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.sequential import is_settled
from tiltyard.arena.task import SIDES, Item, Side, Task
from tiltyard.arena.verdict import Hypothesis, NothingScored, Outcomes, check_tolerance, decide, with_worst_scores
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import DUEL, IMAGES, PROMPTS, USAGE, present
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.hashes import old_duel_hashes
from tiltyard.core.settings import Settings
from tiltyard.core.storage import command, locked, read_log, read_record, write_log, write_record
from tiltyard.report.page import write_report

# A duel that may stop early first tests this many clusters.
_FIRST_ROUND_CLUSTERS = 16
# It does not stop with a `go` before it has played this many items of each label and slice.
_FEWEST_OF_A_GROUP = 10
_THUMBNAIL_PIXELS = 320

# A function from a played duel to its result, as `verdict.decide` is.
Decide = Callable[[Task, Sequence[Item], Outcomes, Hypothesis, Path], DuelResult]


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
    tries: int | None = None,
    decide: Decide = decide,
) -> DuelResult:
    """Play a task's duel in the folder `out`, and return its result.

    `settings` are only recorded. `warnings` are the caller's, and are shown first and kept in the result. `margin`,
    `tolerance`, `stop_early` and `tries` are those of a `Hypothesis`. `decide` gives the final verdict, and only a duel
    with no references has one of its own.

    Outcomes that are already in `out` are reused. If they come from another model, other items or other settings, that
    is an error, unless `refresh` allows that side to play again. `overwrite` discards them in any case.
    """
    if stop_early and task.set_metric:
        say(f"Note: the test of {task.metric} allows only one look, so the duel does not stop early.")
        stop_early = False
    hypothesis = Hypothesis(margin, tolerance, stop_early, tries)
    check_tolerance(tolerance, task.metric, task.bounds, task.span)
    item_identities = [item.identity for item in task.items]
    identities = {side: digest(task.identity(side), item_identities) for side in task.sides}
    for warning in warnings:
        warn(warning)

    with locked(out, settings):
        # 1. Make the folder this duel's.
        ranks.on_main(lambda: _remove_stale_outcomes(task, out, identities, overwrite, refresh))
        earlier_verdict = ranks.on_main(lambda: None if overwrite else _stored_verdict(out))
        record: dict[str, Any] = {
            "metric": task.metric,
            "lower_is_better": task.lower_is_better,
            "names": task.names,
            "identities": identities,
            "settings": settings.record() if settings else {},
            "command": command(settings),
        }
        write_record(out / "duel.json", record)
        write_log(out / "items.jsonl", map(asdict, task.items))
        if task.images:
            write_log(out / IMAGES, ({"mark": image, "url": image.as_url(_THUMBNAIL_PIXELS)} for image in task.images))
        if task.prompts:
            write_log(out / PROMPTS, ({"id": item_id, "messages": prompt} for item_id, prompt in task.prompts.items()))

        # 2. Play both sides.
        untrained = _without(task.items, task.trained_items("challenger"))
        new_items = _without(untrained, task.items_of_trained_groups())
        played, outcomes = _play(task, new_items, out, hypothesis)

        # 3. Decide, and add what was measured besides.
        record |= task.facts()
        result = decide(task, played, outcomes, hypothesis, out)
        result.figures = mean_subscores(played, outcomes)
        result.usage = ranks.on_main(lambda: mean_usage(played, out, task.prices))
        new_warnings = [*result.warnings, *_unknown_cost_warnings(task, result)]
        result.warnings = [*warnings, *new_warnings]
        if trained := len({item.cluster for item in set(task.items).difference(untrained)}):
            result.summary += f" Left out: {counted(trained, 'item')} that the challenger was trained on."
        if of_groups := len({item.cluster for item in set(untrained).difference(new_items)}):
            result.summary += (
                f" Left out: {counted(of_groups, 'item')} from groups, such as customers, that the challenger was "
                "trained on. --group none keeps them."
            )
        if unplayed := len(new_items) - len(played):
            result.summary += f" Stopped early, with {counted(unplayed, 'item')} unplayed."
        if len(played) < len(task.items):
            write_log(out / "items.jsonl", map(asdict, played))

        # 4. Store the scores as they counted, and the result, and draw the report from them.
        for side, counted_outcomes in with_worst_scores(task, outcomes, hypothesis).items():
            if counted_outcomes != outcomes[side]:
                write_log(out / f"{side}.jsonl", map(asdict, counted_outcomes.values()))
        write_record(out / "duel.json", record | {"result": asdict(result)})
        ranks.on_main(lambda: write_report(out))

    for warning in new_warnings:
        warn(warning)
    if earlier_verdict and earlier_verdict != result.verdict:
        say(f"This replaces the verdict that {out} held, which was {earlier_verdict}.")
    return result


def _without(items: Sequence[Item], known_ids: set[str]) -> Sequence[Item]:
    """Return the items whose ids are not in `known_ids`.

    If that leaves none, return them all. The duel is then played, and the check of its items withholds any `go`.
    """
    return [item for item in items if item.id not in known_ids] or items


def _play(task: Task, all_items: Sequence[Item], out: Path, hypothesis: Hypothesis) -> tuple[list[Item], Outcomes]:
    """Return the items that were played, and each side's outcomes.

    A duel that may stop early plays ever more clusters, and looks at the result after each round. Their order is that
    of their hashes, which is as good as random, and the same whenever the duel is repeated.
    """
    outcomes = {side: collect_outcomes(side, out, task) for side in task.sides}
    for side, stored in outcomes.items():
        if stored:
            say(f"Reusing {counted(len(stored), 'finished outcome')} of the {side}.")

    clusters = sorted({item.cluster for item in all_items}, key=digest)
    cluster_count = _FIRST_ROUND_CLUSTERS if hypothesis.stop_early else len(clusters)
    while True:
        chosen = set(clusters[:cluster_count])
        items = [item for item in all_items if item.cluster in chosen]
        for side in task.sides:
            unplayed = [item for item in items if item.id not in outcomes[side]]
            if unplayed:
                outcomes[side] = play_side(task, side, unplayed, out)
        if cluster_count >= len(clusters) or _can_stop(task, items, all_items, outcomes, hypothesis, out):
            return items, outcomes
        cluster_count += cluster_count // 2  # Few looks keep the batches large.


def _can_stop(
    task: Task, items: list[Item], all_items: Sequence[Item], outcomes: Outcomes, hypothesis: Hypothesis, out: Path
) -> bool:
    """Return whether the items so far settle the verdict."""
    try:
        result = decide(task, items, outcomes, hypothesis, out)
    except NothingScored:
        return False
    if result.verdict == "go" and _may_hide_a_collapse(task, items, all_items, outcomes):
        return False
    if hypothesis.tolerance is not None:
        return result.verdict != "inconclusive"
    return is_settled(result.verdict, result.interval[0], hypothesis.margin)


def _may_hide_a_collapse(task: Task, items: list[Item], all_items: Sequence[Item], outcomes: Outcomes) -> bool:
    """Return whether a label or slice has unplayed items, and so far has few items or the challenger behind."""
    sign = -1 if task.lower_is_better else 1
    for groups in filter(None, (task.labels, task.slices)):
        played = Counter(groups[item.id] for item in items)
        leads = dict.fromkeys(groups.values(), 0.0)
        for item in items:
            challenger = outcomes["challenger"][item.id].score
            king = outcomes["king"][item.id].score
            if king is not None:
                leads[groups[item.id]] += -1 if challenger is None else sign * (challenger - king)
        unfinished = Counter(groups[item.id] for item in all_items) - played
        if any(played[group] < _FEWEST_OF_A_GROUP or leads[group] < 0 for group in unfinished):
            return True
    return False


def _unknown_cost_warnings(task: Task, result: DuelResult) -> list[str]:
    warnings = []
    for side in SIDES:
        usage = result.usage.get(side)
        if task.prices.get(side) and (usage is None or usage.cost is None):
            warnings.append(f"the {side} gave no count of tokens, so its cost is not known.")
    return warnings


def _stored_verdict(out: Path) -> str | None:
    if not (out / "duel.json").exists():
        return None
    verdict: str | None = read_record(out / "duel.json").get("result", {}).get("verdict")
    return verdict


def _remove_stale_outcomes(
    task: Task, out: Path, identities: Mapping[Side, str], overwrite: bool, refresh: bool
) -> None:
    """Remove the stored outcomes that belong to another duel, or fail if the caller has not allowed that."""
    if (out / "run.json").exists():
        raise TiltyardError(f"{out} holds a training run. Give the duel a folder of its own.")
    logs = [log for side in task.sides for log in log_files(side, out)]
    safe_files.require_free(*present(out, (*DUEL, USAGE, *task.writes)), *logs)

    stored_identities = {}
    if not overwrite and (out / "duel.json").exists():
        stored_identities = read_record(out / "duel.json")["identities"]
    stale_sides = _stale_sides(task, out, identities, stored_identities)
    if not stale_sides:
        return
    if not (overwrite or refresh):
        raise TiltyardError(
            f"{out} holds a duel with another {stale_sides[0]}, or other data or settings. "
            "Use another --out, or pass --overwrite."
        )
    stale_logs = [log for side in stale_sides for log in log_files(side, out)]
    # The judge's folder, the report and the task's files all describe the duel that is being replaced.
    safe_files.remove(*stale_logs, out / "judge", out / "report.html", *present(out, task.writes))


def _stale_sides(
    task: Task, out: Path, identities: Mapping[Side, str], stored_identities: Mapping[Side, str]
) -> list[Side]:
    """Return the sides that have outcomes in `out` under another hash than they have now."""
    stale = [
        side for side in task.sides if stored_identities.get(side) != identities[side] and _has_outcomes(side, out)
    ]
    if not (stale and stored_identities):
        return stale
    # Which items share a cluster changes no outcome, so a duel may be repeated with another --group.
    clusters = {item.get("id"): item.get("cluster") for item in read_log(out / "items.jsonl")}
    items = [item.identity | {"cluster": clusters.get(item.id, item.cluster)} for item in task.items]
    stale = [side for side in stale if stored_identities.get(side) != digest(task.identity(side), items)]
    inputs = task.inputs()
    if inputs is None:
        return stale
    # An earlier release may have stored this very duel under another hash.
    return [side for side in stale if stored_identities.get(side) not in old_duel_hashes(side, inputs, items)]


def _has_outcomes(side: Side, out: Path) -> bool:
    return any(log.stat().st_size > 0 for log in log_files(side, out))
