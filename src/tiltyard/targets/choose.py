"""Choose a target: the one that the settings ask for, that the data shows, or that a model was saved with.

A new kind of answer is a module in this package, and a branch in up to three functions here: `target_for_task` for the
`--task` that names it, `saved_target` for a language model's record of it, and `encoder_target` for its head's
`problem_type`.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import TARGET_FILE
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.answers.labels import listed_labels, read_labels
from tiltyard.data.answers.schema import read_schema
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.references import are_spans
from tiltyard.data.spans.tags import types_of
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.targets.infer import infer_task
from tiltyard.targets.label import Label
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.score import Score
from tiltyard.targets.settings import TargetSettings, TaskName, is_word
from tiltyard.targets.spans import Spans
from tiltyard.targets.structured import Json, ToolCalls
from tiltyard.targets.target import FREE_TEXT, Target

TargetSettingsT = TypeVar("TargetSettingsT", bound=TargetSettings)


def target_from_rows(rows: Sequence[Row], settings: TargetSettings | None = None, for_encoder: bool = False) -> Target:
    """Return the target that the settings ask for or, if they ask for none, the one that the rows' answers show.

    `for_encoder` says that the model cannot write text, so the answers are never taken for free text.
    """
    requested = requested_target(settings, rows) if settings else None
    return requested or target_for_task(infer_task(rows, for_encoder), rows)


def shown_target(rows: Sequence[Row]) -> Target | None:
    """Return the target that the rows' answers show, or None for free text. It describes rows, and binds no model."""
    task = infer_task(rows)
    with suppress(TiltyardError):  # A few rows may show too little, such as a single label.
        return None if task == "text" else target_for_task(task, rows)
    return None


def reading_for(settings: TargetSettingsT, trained: Target | None) -> TargetSettingsT:
    """Return the settings to read rows with for a model that was `trained`, whose task tells which columns to take."""
    is_requested = settings.task or settings.labels is not None or settings.schema is not None
    if is_requested or trained is None:
        return settings
    return settings.changed(task="label" if trained.choices else None).changed(**trained.as_settings())


def requested_target(settings: TargetSettings, rows: Iterable[Row] = ()) -> Target | None:
    """Return the target that the settings ask for, or None if they leave it to the model or the data.

    `rows` supply what the settings do not list, such as the labels for `--labels auto`. They are read at most once.
    """
    task = settings.task
    labels = None if is_word(settings.labels, "none") else settings.labels
    schema = None if is_word(settings.schema, "none") else settings.schema
    if labels is not None and schema is not None:
        raise TiltyardError("An answer is a label or fits a schema. Give --labels or --schema, and not both.")
    if labels is not None:
        _require_task(task, ("label", "multi-label", "spans"), "--labels")
        return _labelled(labels, task, _answers(rows))
    if schema is not None:
        _require_task(task, ("json", "tool-calls"), "--schema")
        return ToolCalls() if is_word(schema, "tools") else Json(read_schema(schema))
    if settings.labels is not None or (settings.schema is not None and task is None):
        return FREE_TEXT
    return target_for_task(task, rows) if task else None


def target_for_task(task: TaskName, rows: Iterable[Row]) -> Target:
    """Return the target of a task, with its labels or its range taken from the rows. They are read at most once.

    The rows may have no answers, as the prompts of `distill` have none until the teacher has been asked.
    """
    match task:
        case "label" | "multi-label" | "spans":
            return _labelled("auto", task, _answers(rows))
        case "score":
            return Score.of(_answers(rows))
        case "json":
            return Json({"type": ["object", "array"]})
        case "tool-calls":
            return ToolCalls()
        case "text":
            return FREE_TEXT
    raise TiltyardError(f"No model can be given --task {task}. Choose another.")


def _require_task(task: TaskName | None, suited: tuple[TaskName, ...], flag: str) -> None:
    if task and task not in suited:
        raise TiltyardError(
            f"{flag} is for --task {' or '.join(suited)}, and not for {task}. Leave out one of the two."
        )


def _answers(rows: Iterable[Row]) -> list[str]:
    return [row.answer for row in rows if row.has_answer]


def _labelled(labels: Any, task: str | None, answers: list[str]) -> Target:
    """Return the target with labels that `task` names or, with no `task`, that the form of the answers shows."""
    if task == "spans" or (task is None and are_spans(answers, with_offsets=False)):
        return Spans.of(labels, answers)
    lists = [listed_labels(answer) for answer in answers if answer.strip()]
    if task == "multi-label" or (task is None and lists and None not in lists):
        return MultiLabel(read_labels(labels, (label for listed in lists for label in listed or ())))
    return Label(read_labels(labels, answers))


def save_target(target: Target, folder: Path) -> None:
    """Write a language model's target beside its weights. An encoder's is in its config."""
    if not target.is_free_text:
        write_record(folder / TARGET_FILE, target.record())


def saved_target(folder: Path) -> Target:
    """Return the target that `save_target` wrote, or free text if there is none."""
    record: dict[str, Any] = read_record(folder / TARGET_FILE) if (folder / TARGET_FILE).exists() else {}
    match record:
        case {"deviation": _}:
            return Score(record["low"], record["high"])
        case {"spans": True}:
            return Spans(tuple(record["labels"]))
        case {"multi_label": True}:
            return MultiLabel(tuple(record["labels"]))
        case {"labels": [_, *_]}:
            offsets = tuple((label, offset) for label, offset in record.get("offsets", ()))
            return Label(tuple(record["labels"]), record["temperature"], offsets)
        case {"schema": dict()}:
            return Json(record["schema"])
        case {"calls": True}:
            return ToolCalls()
    return FREE_TEXT


def encoder_target(model: ModelRef, trust_remote_code: bool = False) -> Target | None:
    """Return the target of an encoder's head, or None if it has no head."""
    from tiltyard.models.encoder import head_labels  # These bring torch.
    from tiltyard.models.tagger import saved_tags

    if tags := saved_tags(model, trust_remote_code):
        return Spans(types_of(tags))
    labels = head_labels(model, trust_remote_code)
    if not labels:
        return None
    match read_json(model.weights.folder / "config.json").get("problem_type"):
        case "multi_label_classification":
            return MultiLabel(labels)
    return Score(output=labels[0]) if len(labels) == 1 else Label(labels)
