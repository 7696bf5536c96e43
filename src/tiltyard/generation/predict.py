"""`tiltyard predict`: write a copy of a data file, with a model's answer beside each row.

Each answer is appended to a hidden log as it arrives, so that a command that was stopped goes on where it left off.
"""

import csv
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.contestants.contestant import Contestant
from tiltyard.contestants.resolve import any_accepts_images, open_contestant, trained_target
from tiltyard.contestants.settings import AnswerSettings, PredictSettings
from tiltyard.core import safe_files
from tiltyard.core.console import awaiting_headline, counted, headline, progress, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.files import old_predictions
from tiltyard.core.storage import append_log, json_lines, read_log, write_log, write_text
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rows.column_names import ANSWER, LABEL, is_label_name, is_score_name, may_be_label_name
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.messages import as_text
from tiltyard.data.rows.row import Row
from tiltyard.data.rows.text_pairs import split_pair
from tiltyard.environments.episodes import Episode
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.targets.choose import reading_for, requested_target
from tiltyard.targets.summary import summarise_questions
from tiltyard.targets.target import Target

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
# Each of these is a column only if it is true of some row.
_MARKS = ("truncated", "unfamiliar")

LogEntry = dict[str, Any]
"""One row's answer, as the log stores it."""


@dataclass
class PredictResult:
    """The file that `predict` wrote, and counts of its rows."""

    out: Path
    rows: int
    cut_short: int
    unanswered: int
    """Rows with no prompt, too long a one, a failed call or a refusal. They are written with no prediction."""
    dropped: int
    """Rows that could not be read, and are not in the file."""


def predict(model: str | Path, data: Any, out: str | Path, **options: Any) -> PredictResult:
    """Write each row with its `prediction`, in order. Options are `tiltyard predict`'s flags."""
    settings = PredictSettings.parse({"model": model, "data": data, "out": out, **options})
    with safe_files.protecting(settings):
        return _predict(settings)


def _predict(settings: PredictSettings) -> PredictResult:
    out = settings.out
    _check_output_path(out, settings.overwrite)

    # Read the rows, and make a prompt of each.
    report = ReadReport()
    accepts_images = any_accepts_images(settings.model)
    trained = trained_target(settings.model, settings.trust_remote_code)
    with awaiting_headline():
        reading = reading_for(settings, trained)
        rows = read_rows(settings.data, reading, report, by_line=True, accepts_images=accepts_images)
        target = requested_target(settings, rows)
        rows = rows[: settings.limit]
        headline(summarise_questions(rows, target or trained))
    report.report()
    environments = EnvironmentFactory(settings)
    tasks = [environments.task(row) for row in rows]
    contestant = open_contestant(settings.model, "model", settings, uses_tools(tasks), target)
    prompts = [_prompt_for(contestant, task) for task in tasks]
    if contestant.rates_answers and any(row.rejected for row in rows):
        say("Note: of each preference pair, the chosen answer is scored.")

    # Answer the rows that the log does not hold yet.
    log = _log_path(settings, contestant, prompts, environments)
    entries = _resume_log(log)
    answerable = [index for index, prompt in enumerate(prompts) if settings.reads_tasks or _has_text(prompt)]
    pending = [index for index in answerable if index not in entries]
    seeds = [(settings.seed, index) for index in pending]
    failures = []
    with progress("predict", len(entries) + len(pending), len(entries)) as advance:
        for episode in environments.play(contestant, [prompts[index] for index in pending], seeds, (settings.seed,)):
            index = pending[episode.index]
            answer = episode.answers[-1]
            entries[index] = _log_entry(index, episode, has_environment=bool(environments))
            if answer.failure or answer.refused:
                failures.append(f"{rows[index].where}: {answer.failure or 'it was refused'}")
            if not answer.failure:
                append_log(log, entries[index], cached=True)
            advance()

    # Write the file.
    answers = [entries.get(index, {"text": None, "cut_short": False}) for index in range(len(rows))]
    table = _output_table(rows, answers, contestant.target, environments)
    write_text(out, _file_text(table, out.suffix.lower()))
    if len(read_log(log)) == len(entries):  # Otherwise a repeat with --overwrite asks only for the calls that failed.
        log.unlink()

    cut_short = sum(entry["cut_short"] for entry in answers)
    unanswered = sum(entry["text"] is None for entry in answers)
    if cut_short:
        warn(f"{cut_short:,} of {counted(len(rows), 'answer')} were cut short. Raise --max-new-tokens.")
    if truncated := sum("truncated" in entry for entry in answers):
        warn(f"the model read only a part of {counted(truncated, 'row')}. The column truncated marks them.")
    if unfamiliar := sum("unfamiliar" in entry for entry in answers):
        say(f"The column unfamiliar marks {counted(unfamiliar, 'row')} unlike those that the model was trained on.")
    if failures:
        warn(f"{counted(len(failures), 'row')} failed or met a refusal, and got no prediction (first: {failures[0]}).")
    if unanswered > len(failures):
        warn(f"{counted(unanswered - len(failures), 'row')} had no prompt, or too long a one, and got no prediction.")
    return PredictResult(out, len(rows), cut_short, unanswered, report.counts.total())


def _prompt_for(contestant: Contestant, row: Row) -> Row:
    """Return what a contestant is shown of a row.

    A conversation that ends with a question is answered there, and any other has its last answer written anew. A reward
    model is shown that answer too, unless it is a label or a score.
    """
    messages = row.question
    column = row.answer_column
    is_judgement = column in LABEL or is_label_name(column) or is_score_name(column) or may_be_label_name(column)
    if contestant.rates_answers and row.has_answer and (column in ANSWER or not is_judgement):
        is_pair = split_pair(messages[-1]["content"]) is not None
        messages = messages if is_pair else row.messages
    return replace(row, messages=messages, text=None, start=len(messages))


def _check_output_path(out: Path, overwrite: bool) -> None:
    """Raise unless predictions can be written here. A file is replaced only if Tiltyard wrote it."""
    if out.suffix.lower() not in _SUFFIXES or out.is_dir():
        raise TiltyardError(f"--out {out} must be a file whose name ends in {', '.join(_SUFFIXES)}.")
    safe_files.require_real_run()
    if out.exists() and not overwrite:
        raise TiltyardError(f"{out} already exists. Use another --out or, if predict wrote it, pass --overwrite.")
    safe_files.adopt(*old_predictions(out))
    safe_files.require_free(out)


def _has_text(row: Row) -> bool:
    return any(message["content"] for message in row.messages)


def _log_path(
    settings: PredictSettings, contestant: Contestant, prompts: list[Row], environments: EnvironmentFactory
) -> Path:
    """Return the log's path. Its name hashes all that decides the answers, so only the same job finds it again."""
    job_hash = digest(
        contestant.identity,
        settings.only(AnswerSettings).identity(),
        [prompt.content for prompt in prompts],
        *contestant.target.identity,
        *environments.identity,
    )
    return settings.out.with_name(f".{settings.out.name}.{job_hash}.partial")


def _resume_log(log: Path) -> dict[int, LogEntry]:
    """Return the answers that an earlier command finished, by row, and leave the log ready to be appended to."""
    log.parent.mkdir(parents=True, exist_ok=True)
    entries = {entry["row"]: entry for entry in read_log(log)}
    write_log(log, entries.values(), cached=True)
    if entries:
        say(f"Reusing {counted(len(entries), 'finished answer')}.")
    return entries


def _log_entry(index: int, episode: Episode, has_environment: bool) -> LogEntry:
    answer = episode.answers[-1]
    entry: LogEntry = {"row": index, "text": None if answer.refused else answer.text, "cut_short": answer.cut_short}
    if answer.truncated:
        entry["truncated"] = True
    if answer.unfamiliar:
        entry["unfamiliar"] = True
    if answer.confidence is not None:
        entry["confidence"] = answer.confidence
    if has_environment:
        entry["episode"] = episode.row.prompt + episode.messages
        entry["reward"] = episode.reward
    return entry


def _output_table(
    rows: list[Row], answers: list[LogEntry], target: Target, environments: EnvironmentFactory
) -> list[dict[str, Any]]:
    """Return each row's own columns, followed by those of its answer."""
    new_columns = ["prediction"]
    if target.classifies and target.has_confidence:
        new_columns.append("confidence")
    if environments.gives_reward:
        new_columns.append("reward")
    if environments:
        new_columns.append("episode")
    new_columns.append("cut_short")
    new_columns += [mark for mark in _MARKS if any(mark in entry for entry in answers)]

    # No column of the input is overwritten.
    existing_columns = {name for row in rows for name in row.fields}
    prefix = ""
    while any(prefix + name in existing_columns for name in new_columns):
        prefix += "new_"

    table = []
    for row, entry in zip(rows, answers, strict=True):
        prediction = None if entry["text"] is None else target.value(entry["text"], row)
        values = dict.fromkeys(_MARKS, False) | entry | {"prediction": prediction}
        table.append(row.fields | {prefix + name: values.get(name) for name in new_columns})
    return table


def _file_text(table: list[dict[str, Any]], suffix: str) -> str:
    """Return a table in the format that a file's suffix stands for."""
    if suffix == ".jsonl":
        return json_lines(table)
    if suffix == ".json":
        return json.dumps(table, ensure_ascii=False, indent=1, default=str) + "\n"
    columns = list(dict.fromkeys(name for row in table for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="\t" if suffix == ".tsv" else ",")
    writer.writerow(_csv_cell(name) for name in columns)
    for row in table:
        writer.writerow(_csv_cell(row.get(name)) for name in columns)
    return buffer.getvalue()


def _csv_cell(value: Any) -> str:
    """Return a value as text, with an apostrophe in front if a spreadsheet would otherwise run it as a formula."""
    text = as_text(value)
    starts_like_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    is_number = isinstance(value, float) or text.lstrip("+-").replace(".", "", 1).isdigit()
    return f"'{text}" if starts_like_formula and not is_number else text
