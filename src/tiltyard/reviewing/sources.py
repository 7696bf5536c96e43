"""Find the duel to review. One that a metric decided keeps its verdict, and a copy of its answers is reviewed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tiltyard.arena.play import read_outcomes
from tiltyard.arena.task import NO_ANSWER_FOUND, SIDES, Item, Outcome, Side
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import AGREEMENT, IMAGES
from tiltyard.core.hashing import digest
from tiltyard.core.storage import locked, read_log, read_record, write_log, write_record
from tiltyard.report.wording import AGREEMENT_METRIC, is_share

_COPY = "review"


def duel_to_review(run: Path) -> Path:
    """Return the folder of a duel by agreement, which has the answers that `run` holds."""
    run_record = read_record(run / "run.json") if (run / "run.json").exists() else {}
    if run_record.get("agreement"):
        return _copy_distillation(run, run_record)

    folder = run / "duel" if run_record else run
    record = read_record(folder / "duel.json") if (folder / "duel.json").exists() else {}
    if "result" not in record:
        raise TiltyardError(f"{run} holds no finished duel. Give the --out of `tiltyard duel`.")
    if record["metric"] == AGREEMENT_METRIC:
        return folder

    outcomes = {side: read_outcomes(folder / f"{side}.jsonl") for side in SIDES}
    if not any(outcome.output for side in SIDES for outcome in outcomes[side]):
        raise TiltyardError(
            f"The duel in {folder} holds no answers, since its metric reads probabilities. "
            "Play it again with --metric answered."
        )
    for outcome in (outcome for side in SIDES for outcome in outcomes[side]):
        # A person can read what the metric could not.
        outcome.flags = [flag for flag in outcome.flags if not flag.startswith(NO_ANSWER_FOUND)]
    if not (record["settings"].get("environment") or record["settings"].get("tools")):
        record["unfit_items"] = None  # Only their references can have been unfit, and a review reads none.
    items = [Item(**line) for line in read_log(folder / "items.jsonl")]
    record["settings"] = _question_for(record["metric"], record["settings"])
    return _write_copy(folder / _COPY, record, items, outcomes, images=read_log(folder / IMAGES))


def run_of(folder: Path) -> Path | None:
    """Return the training run whose answers the duel in `folder` is a copy of, if there is one."""
    folder = folder.resolve()
    run = folder.parent.parent if folder.parent.name == "duel" else folder.parent
    return run if folder.name == _COPY and (run / "run.json").exists() else None


def _copy_distillation(run: Path, run_record: Mapping[str, Any]) -> Path:
    """Make a duel of the student's and the teacher's answers, which `distill` stores when it has no references."""
    # They are stored with the worst first, and the order of a review must not depend on that.
    lines = sorted(read_log(run / AGREEMENT), key=lambda line: digest(line["prompt"]))
    items = [
        Item(str(number), cluster=line.get("cluster") or digest(line["prompt"]), prompt=line["prompt"])
        for number, line in enumerate(lines, start=1)
    ]
    outcomes = {
        side: [Outcome(item.id, 1.0, line[role]) for item, line in zip(items, lines, strict=True)]
        for side, role in zip(SIDES, ("student", "teacher"), strict=True)
    }
    settings = run_record["settings"]
    names = {"challenger": str(run), "king": settings.get("teacher") or "the logged answers"}
    record = {"names": names, "settings": _question_for(run_record["agreement"]["metric"], settings)}
    return _write_copy(run / _COPY, record, items, outcomes)


def _question_for(metric: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the review. A tolerance or margin carries over only from a metric that is a share."""
    return settings if is_share(metric) else settings | {"tolerance": None, "margin": 0}


def _write_copy(
    folder: Path,
    record: Mapping[str, Any],
    items: Sequence[Item],
    outcomes: Mapping[Side, Sequence[Outcome]],
    images: Sequence[Mapping[str, Any]] = (),
) -> Path:
    kept = {key: value for key, value in record.items() if key not in ("format_version", "result")}
    with locked(folder):
        # Only a duel that was played has the hashes of its sides.
        if (folder / "duel.json").exists() and read_record(folder / "duel.json").get("identities"):
            raise TiltyardError(f"{folder} holds another duel, and the review needs that folder. Move it.")
        write_record(
            folder / "duel.json", kept | {"metric": AGREEMENT_METRIC, "lower_is_better": False, "identities": {}}
        )
        write_log(folder / "items.jsonl", map(asdict, items))
        for side in SIDES:
            write_log(folder / f"{side}.jsonl", map(asdict, outcomes[side]))
        if images:
            write_log(folder / IMAGES, images)
    return folder
