"""Check a run's `HeadSettings` against its target, and decide those that the user left unset."""

from dataclasses import asdict, replace

from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import may_freeze
from tiltyard.core.storage import read_log
from tiltyard.data.answers.labels import label_key
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.encoder import head_labels
from tiltyard.models.locate import ModelRef
from tiltyard.report.classes import class_scores
from tiltyard.targets.calibration import ROWS_TO_SPARE_SOME
from tiltyard.targets.label import Label, LabelSet
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.operating_point import OperatingPoint
from tiltyard.targets.score import Score
from tiltyard.targets.settings import HeadSettings
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import Target
from tiltyard.training.run import Run

# With at most this many rows for each label, and in all, fine-tuning is no better than the linear head.
_FEW_ROWS_PER_LABEL = 24
_FEW_ROWS = 2000


def with_none_label(target: Target, settings: HeadSettings, trains_encoder: bool) -> Target:
    """Return the target with --none-label among its labels."""
    if settings.none_label is None:
        return target
    if not (trains_encoder and isinstance(target, Label)):
        raise TiltyardError("--none-label is for an encoder that gives one label. Leave it out.")
    try:
        target.find_label(settings.none_label)
    except ValueError:
        return replace(target, labels=(*target.labels, settings.none_label))
    return target


def operating_point(target: Target, settings: HeadSettings, trains_encoder: bool = True) -> OperatingPoint | None:
    """Return what --recall or --precision-of asks for, with the label spelt as the target has it."""
    given = settings.recall or settings.precision_of
    if given is None:
        return None
    flag = "--recall" if settings.recall else "--precision-of"
    if isinstance(target, Spans):
        raise TiltyardError(f"{flag} is for labels and tags. For spans, filter the predictions by their confidence.")
    if not (isinstance(target, LabelSet) and (trains_encoder or target.choices)):
        raise TiltyardError(f"{flag} needs a model that gives each label a probability. Leave it out.")
    name, _, goal = given.rpartition("=")
    try:
        label = target.find_label(name)
    except ValueError as error:
        raise TiltyardError(f"{flag}: {str(error).removeprefix('the answer ')}.") from error
    return OperatingPoint(label, "recall" if settings.recall else "precision", float(goal))


def report_operating_point(run: Run, point: OperatingPoint) -> None:
    """Say and record what a label reached in the run's duel, beside its goal."""
    outcomes = read_log(run.path / "duel" / "challenger.jsonl")
    all_scores = class_scores(outcome["details"] for outcome in outcomes if outcome["score"] is not None)
    by_key = {label_key(label): scores for label, scores in all_scores.items()}
    summary = f"The threshold of {point.label!r} was set for a {point.measure} of {point.goal:.1%}. "
    if scores := all_scores.get(point.label) or by_key.get(label_key(point.label)):
        summary += (
            f"On the holdout, where it is true of {counted(scores.rows, 'row')}, its recall is {scores.recall:.1%} "
            f"and its precision {scores.precision:.1%}."
        )
    else:
        summary += "The duel counted no row of it."
    say(summary)
    run.update(operating_point=asdict(point) | {"summary": summary})


def frozen_if_few(settings: FinetuneSettings, start: ModelRef, target: Target, rows: int) -> FinetuneSettings:
    """Return an encoder's settings with --frozen, if its rows are few and nothing asks for fine-tuning."""
    ways_to_train = (settings.frozen, settings.frozen_layers, settings.lr, settings.epochs, settings.max_steps)
    asks_to_train = settings.keep_best or any(value is not None for value in ways_to_train)
    if asks_to_train or not isinstance(target, Label | MultiLabel | Score):
        return settings
    has_few_of_each = isinstance(target, Label) and rows <= min(_FEW_ROWS, _FEW_ROWS_PER_LABEL * len(target.labels))
    if rows >= ROWS_TO_SPARE_SOME and not has_few_of_each:
        return settings
    # A model that has a head would forget what that has learnt.
    if head_labels(start, settings.trust_remote_code) or not may_freeze(settings.out, settings.overwrite):
        return settings
    return settings.changed(frozen=True)
