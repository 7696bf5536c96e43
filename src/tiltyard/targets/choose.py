"""Choose a target: the one that the settings ask for, or the one that a model was saved with.

A new kind of answer is a module in this package, and a `case` in each function here that can meet it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tiltyard.core.contents import CONSTRAINT
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.labels import read_labels
from tiltyard.data.rows import Row
from tiltyard.data.schema import read_schema
from tiltyard.models.locate import Located
from tiltyard.targets.label import Label
from tiltyard.targets.settings import TargetSettings, is_word
from tiltyard.targets.structured import Json, ToolCalls
from tiltyard.targets.target import FREE_TEXT, Target


def requested_target(settings: TargetSettings, rows: Iterable[Row] = ()) -> Target | None:
    """Return the target that the settings ask for, or None if they leave it to the model.

    `rows` supply the labels for `--labels auto`.
    """
    if settings.labels is None and settings.schema is None:
        return None
    labels = None if is_word(settings.labels, "none") else settings.labels
    schema = None if is_word(settings.schema, "none") else settings.schema
    match labels, schema:
        case None, None:
            return FREE_TEXT
        case None, _ if is_word(schema, "tools"):
            return ToolCalls()
        case None, _:
            return Json(read_schema(schema))
        case _, None:
            return Label(read_labels(labels, (row.answer for row in rows)))
    raise TiltyardError("An answer is a label or fits a schema. Give --labels or --schema, and not both.")


def save_target(target: Target, folder: Path) -> None:
    """Write a language model's target beside its weights. An encoder's is in its config."""
    if not target.is_free_text:
        write_record(folder / CONSTRAINT, target.record())


def saved_target(folder: Path) -> Target:
    """Return the target that `save_target` wrote, or free text if there is none."""
    record: dict[str, Any] = read_record(folder / CONSTRAINT) if (folder / CONSTRAINT).exists() else {}
    match record:
        case {"labels": [_, *_]}:
            return Label(tuple(record["labels"]), record["temperature"])
        case {"schema": dict()}:
            return Json(record["schema"])
        case {"calls": True}:
            return ToolCalls()
    return FREE_TEXT


def encoder_target(model: Located, trust_remote_code: bool = False) -> Target | None:
    """Return the target of an encoder's head, or None if it has no head."""
    from tiltyard.models.encoder import head_labels  # It brings torch.

    labels = head_labels(model, trust_remote_code)
    return Label(labels) if labels else None
