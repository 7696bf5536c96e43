"""A model's answers to a file of prompts."""

import csv
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.contestants.resolve import any_accepts_images, open_contestant
from tiltyard.contestants.settings import AnswerSettings, PredictSettings
from tiltyard.core import safe_files
from tiltyard.core.console import counted, progress, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.files import old_predictions
from tiltyard.core.storage import append_log, json_lines, read_log, write_log, write_text
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.messages import as_text
from tiltyard.environments.factory import Environments
from tiltyard.targets.choose import requested_target

_KINDS = (".jsonl", ".json", ".csv", ".tsv")


@dataclass
class PredictResult:
    out: Path
    rows: int
    cut_short: int
    unanswered: int
    """Rows with no prompt, too long a one, a failed call or a refusal. They are written with no prediction."""
    dropped: int


def predict(model: str | Path, data: Any, out: str | Path, **options: Any) -> PredictResult:
    """Write each row with its `prediction`, in order. Options are `tiltyard predict`'s flags."""
    settings = PredictSettings.parse({"model": model, "data": data, "out": out, **options})
    with safe_files.protecting(settings):
        return _predict(settings)


def _predict(settings: PredictSettings) -> PredictResult:
    path, dropped = settings.out, ReadReport()
    if path.suffix.lower() not in _KINDS or path.is_dir():
        raise TiltyardError(f"--out {path} must be a file whose name ends in {', '.join(_KINDS)}.")
    safe_files.require_real_run()
    if path.exists() and not settings.overwrite:
        raise TiltyardError(f"{path} already exists. Use another --out or, if predict wrote it, pass --overwrite.")
    safe_files.adopt(*old_predictions(path))
    safe_files.require_free(path)
    rows = read_rows(settings.data, settings, dropped, by_line=True, accepts_images=any_accepts_images(settings.model))
    target = requested_target(settings, rows)
    rows = rows[: settings.limit]
    dropped.report()
    # A conversation that ends with a question is answered there. Any other has its last answer written anew.
    environments = Environments(settings)
    tasks = list(map(environments.task, rows))
    asked = [replace(row, messages=row.question, text=None, start=len(row.question)) for row in tasks]
    contestant = open_contestant(settings.model, "model", settings, uses_tools(tasks), target)

    # Answers gather in a log named for all that decides them, so that the same command goes on after a stop.
    job = digest(
        contestant.identity,
        settings.only(AnswerSettings).identity(),
        [row.content for row in asked],
        *contestant.target.identity,
        *environments.identity,
    )
    log = path.with_name(f".{path.name}.{job}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    done = {entry["row"]: entry for entry in read_log(log)}
    write_log(log, done.values(), cached=True)
    if done:
        say(f"Reusing {counted(len(done), 'finished answer')}.")
    posed = (at for at, row in enumerate(asked) if settings.reads_tasks or any(m["content"] for m in row.messages))
    waiting = [at for at in posed if at not in done]
    seeds = [(settings.seed, at) for at in waiting]
    failures = []
    with progress("predict", len(done) + len(waiting), len(done)) as advance:
        for episode in environments.play(contestant, [asked[at] for at in waiting], seeds, (settings.seed,)):
            at, answer = waiting[episode.index], episode.answers[-1]
            done[at] = {"row": at, "text": None if answer.refused else answer.text, "cut_short": answer.cut_short}
            done[at] |= {} if answer.confidence is None else {"confidence": answer.confidence}
            if environments:
                done[at] |= {"episode": episode.row.prompt + episode.messages, "reward": episode.reward}
            if answer.failure or answer.refused:
                failures.append(f"{rows[at].where}: {answer.failure or 'it was refused'}")
            if not answer.failure:
                append_log(log, done[at], cached=True)
            advance()

    answers = [done.get(at, {"text": None, "cut_short": False}) for at in range(len(rows))]
    for entry in answers:
        entry["value"] = None if entry["text"] is None else contestant.target.value(entry["text"])
    taken, prefix = {name for row in rows for name in row.fields}, ""
    columns = {"prediction": "value"} | ({"confidence": "confidence"} if contestant.target.classifies else {})
    columns |= {name: name for name in ["reward"] * environments.rewarded + ["episode"] * bool(environments)}
    columns["cut_short"] = "cut_short"
    while {prefix + name for name in columns} & taken:
        prefix += "new_"
    table = [
        row.fields | {prefix + name: answer.get(key) for name, key in columns.items()}
        for row, answer in zip(rows, answers, strict=True)
    ]
    write_text(path, _file_text(table, path.suffix.lower()))
    if len(read_log(log)) == len(done):  # Otherwise a repeat with --overwrite asks only for the calls that failed.
        log.unlink()
    cut, unanswered = sum(one["cut_short"] for one in answers), sum(one["text"] is None for one in answers)
    if cut:
        warn(f"{cut:,} of {counted(len(rows), 'answer')} were cut short. Raise --max-new-tokens.")
    if failures:
        warn(f"{counted(len(failures), 'row')} failed or met a refusal, and got no prediction (first: {failures[0]}).")
    if unanswered > len(failures):
        warn(f"{counted(unanswered - len(failures), 'row')} had no prompt, or too long a one, and got no prediction.")
    return PredictResult(path, len(rows), cut, unanswered, dropped.counts.total())


def _file_text(table: list[dict[str, Any]], kind: str) -> str:
    if kind == ".jsonl":
        return json_lines(table)
    if kind == ".json":
        return json.dumps(table, ensure_ascii=False, indent=1, default=str) + "\n"
    names, text = list(dict.fromkeys(name for row in table for name in row)), io.StringIO()
    writer = csv.writer(text, delimiter="\t" if kind == ".tsv" else ",")
    writer.writerows(map(_cell, cells) for cells in [names, *(map(row.get, names) for row in table)])
    return text.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = as_text(value)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not text.lstrip("+-").replace(".", "", 1).isdigit()
    return f"'{text}" if formula else text
