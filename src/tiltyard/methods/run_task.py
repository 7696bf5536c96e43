"""Settle `--task` for a training run, which stores it among its settings.

What is known before the rows are read decides how they are read. Otherwise the task is inferred from their answers.
"""

import re
from collections.abc import Iterable
from typing import TypeVar

from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import stored_task
from tiltyard.data.rows.row import Row
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.targets.infer import infer_task

SettingsT = TypeVar("SettingsT", bound=FinetuneSettings)

# The metrics for labels, tags, spans and scores. Any other compares answers as text.
_METRIC_OF_A_TASK = re.compile(r"label|accuracy|[\w-]+-f1|(recall|precision|f1):.*|mae|r?mse|pearson|spearman")


def with_known_task(settings: SettingsT, for_encoder: bool) -> SettingsT:
    """Return the settings with a task, if anything but the data decides it.

    A run that is resumed keeps the task that it began with. An environment, or a metric such as `exact`, says that a
    language model's answers are text.
    """
    begun_with = stored_task(settings.out, settings.overwrite)
    if settings.task and begun_with not in (None, settings.task):
        raise TiltyardError(
            f"{settings.out} holds a different run: task was {begun_with!r} and is now {settings.task!r}. "
            "Use another --out, or pass --overwrite to start again."
        )
    if settings.task or settings.schema is not None:
        return settings
    if settings.labels is not None:
        return settings.changed(task=begun_with) if begun_with in ("label", "multi-label", "spans") else settings
    if begun_with:
        return settings.changed(task=begun_with)
    names_metric = "metric" in settings.model_fields_set
    scores_text = names_metric and not _METRIC_OF_A_TASK.fullmatch(settings.metric.strip().lower())
    if not for_encoder and (settings.has_environment or scores_text):
        return settings.changed(task="text")
    return settings


def with_inferred_task(settings: SettingsT, rows: Iterable[Row], for_encoder: bool) -> SettingsT:
    """Return the settings with the task that the rows show, unless they say already what an answer is."""
    if settings.task or settings.labels is not None or settings.schema is not None:
        return settings
    return settings.changed(task=infer_task(rows, for_encoder))
