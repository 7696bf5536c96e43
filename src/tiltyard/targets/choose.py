"""Choose a target: the one that the settings ask for, or the one that a model was saved with.

A new kind of answer is a module in this package, and a branch in up to three functions here: `requested_target` for the
setting that asks for it, `saved_target` for a language model's record of it, and `encoder_target` for its head's
`problem_type`. A reward model is saved as "regression" too, so that value alone does not identify a kind.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import TARGET_FILE
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.answers.labels import listed_labels, read_labels
from tiltyard.data.answers.schema import read_schema
from tiltyard.data.rows.row import Row
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.targets.label import Label
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.settings import TargetSettings, is_word
from tiltyard.targets.structured import Json, ToolCalls
from tiltyard.targets.target import FREE_TEXT, Target


def requested_target(settings: TargetSettings, rows: Iterable[Row] = ()) -> Target | None:
    """Return the target that the settings ask for, or None if they leave it to the model.

    `rows` supply the labels for `--labels auto`.
    """
    # Any --task implies --labels auto, so a task that has no labels must return before this line.
    labels = "auto" if settings.task and settings.labels is None else settings.labels
    if labels is None and settings.schema is None:
        return None
    labels = None if is_word(labels, "none") else labels
    schema = None if is_word(settings.schema, "none") else settings.schema
    match labels, schema:
        case None, None:
            return FREE_TEXT
        case None, _ if is_word(schema, "tools"):
            return ToolCalls()
        case None, _:
            return Json(read_schema(schema))
        case _, None:
            return _labelled(labels, settings.task, [row.answer for row in rows if row.turns])
    raise TiltyardError("An answer is a label or fits a schema. Give --labels or --schema, and not both.")


def _labelled(labels: Any, task: str | None, answers: list[str]) -> Target:
    """Return a `MultiLabel` if `task` says so or, with no `task`, if every answer is a list. Otherwise a `Label`."""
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
        case {"multi_label": True}:
            return MultiLabel(tuple(record["labels"]))
        case {"labels": [_, *_]}:
            return Label(tuple(record["labels"]), record["temperature"])
        case {"schema": dict()}:
            return Json(record["schema"])
        case {"calls": True}:
            return ToolCalls()
    return FREE_TEXT


def encoder_target(model: ModelRef, trust_remote_code: bool = False) -> Target | None:
    """Return the target of an encoder's head, or None if it has no head."""
    from tiltyard.models.encoder import head_labels  # It brings torch.

    labels = head_labels(model, trust_remote_code)
    if not labels:
        return None
    match read_json(model.weights.folder / "config.json").get("problem_type"):
        case "multi_label_classification":
            return MultiLabel(labels)
    return Label(labels)
