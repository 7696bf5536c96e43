"""Divide a run's examples among its four sets.

- `train` is learnt from.
- `held_out` decides the closing duel, so no choice is ever made on it.
- `calibration` fits the temperature of a model that gives a confidence.
- `curve` gives the held-out loss during training. It may borrow rows of the last two, unless it picks the best step.

`data/rows/holdout.py` says which rows stay together. For further sets of the training rows that keep to the same rule,
call `train.hold_out(size, seed, split)` or `train.folds(count, seed, split)`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import leaves_out_eval_prompts
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import SplitSettings
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.eval_rows import share_of, without_prompts_of
from tiltyard.methods.holdout_plan import DuelQuestion, answers_cheaply, plan_split, say_if_too_few
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.targets.calibration import calibration_size
from tiltyard.targets.target import Target

# A curve that nobody asked for should cost little.
_DEFAULT_CURVE_ROWS = 32
# A language model can afford this many calibration rows as its curve. An encoder can afford them all.
_MAX_LANGUAGE_MODEL_CURVE_ROWS = 4 * _DEFAULT_CURVE_ROWS


@dataclass
class Unsplit:
    """A run's examples before the split, with what the split depends on."""

    examples: Examples
    """Those of --data."""
    eval_examples: list[Example]
    """Those of --eval-data."""
    eval_rows: list[Row]
    """The rows of --eval-data, including any that are too long to be examples."""
    eval_tasks: list[Row]
    """With an environment, --eval-data holds these instead. They have no answers to make a curve of."""
    source_rows: Sequence[Row]
    """The rows of --data, as they were read."""
    training_rows: Callable[[Iterable[Row], ReadReport], Iterable[Row]]
    """Filters and normalises some `source_rows`, as was done before they were tokenised."""
    long_rows: Callable[[Iterable[Row]], list[Row]]
    """Returns those of some rows that were too long to be examples."""
    caller_split: Split | None
    """How the caller has itself taken the duel's rows from --data and given them as --eval-data, if it has."""
    reviewed: Sequence[Row]
    """The rows of --data that must be trained on."""
    environments: EnvironmentFactory
    target: Target
    trains_encoder: bool


@dataclass
class Sets:
    """A run's examples after the split."""

    train: Examples
    curve: list[Example]
    calibration: list[Example]
    held_out: list[Row]
    split: Split
    leaves_out_eval_prompts: bool


def split_examples(data: Unsplit, settings: FinetuneSettings, scorer: Scorer, dropped: ReadReport) -> Sets:
    """Return a run's sets. The duel uses --eval-data if it can, and otherwise rows that are taken from --data."""
    examples = data.examples
    leaves_out = leaves_out_eval_prompts(settings.out, settings.overwrite)
    if leaves_out:
        examples = without_prompts_of(
            [*data.eval_rows, *map(data.environments.task, data.eval_tasks)], examples, dropped
        )
    eval_data_picks_best_step = settings.keep_best and not data.caller_split
    has_eval_data = bool(data.eval_rows or data.eval_tasks)
    takes_holdout = not has_eval_data or settings.holdout is not None or eval_data_picks_best_step
    is_cheap = data.trains_encoder and answers_cheaply(settings.king)
    question = DuelQuestion.of(scorer, settings.tolerance, data.target, examples.rows, is_cheap)
    split = data.caller_split or plan_split(
        examples.rows,
        settings.holdout if takes_holdout else 0,
        settings.only(SplitSettings),
        question,
        run_folder=None if settings.overwrite else settings.out,
        logged_columns=settings.logged_columns(),
    )
    split = replace(split, always_trained=frozenset(row.prompt_key for row in data.reviewed))
    sets = Sets(
        examples, data.eval_examples, calibration=[], held_out=[], split=split, leaves_out_eval_prompts=leaves_out
    )

    # 1. The holdout.
    held_out = data.eval_examples
    if takes_holdout:
        sets.train, held_out = examples.hold_out(0 if data.caller_split else split.size, settings.seed, split)

    # 2. The curve and the calibration set.
    if settings.keep_best:
        if data.caller_split:
            sets.curve = []  # Those rows are the duel's.
        _set_aside_validation(sets, settings)
    # A frozen encoder is calibrated by cross-validation, which costs no rows.
    if (data.trains_encoder or data.target.choices) and not settings.frozen:
        _set_aside_calibration(sets, data, settings)
    if not sets.curve:
        sets.curve = held_out if settings.eval_steps else held_out[:_DEFAULT_CURVE_ROWS]

    # 3. Keep the held-out rows that can decide a duel. Rows that are too long to train on have their share in it, or
    # a model would be judged only on what it can read.
    rows = data.eval_tasks if data.eval_tasks and not takes_holdout else [example.row for example in held_out]
    candidates: Iterable[Row] = data.eval_rows
    if takes_holdout:
        sample = share_of(data.source_rows, rows, len(examples), split, settings.seed)
        candidates = data.training_rows(sample, ReadReport(quiet=True))
    rows = [*rows, *data.long_rows(candidates)]
    if rows:
        rows = usable_rows(rows, scorer, dropped)
    if takes_holdout:
        rows = duel_rows(rows, sets.train.rows, split, examples.include_system, dropped)
    sets.held_out = rows

    dropped.report()
    _say_sizes(sets, data.target)
    if not data.caller_split:
        say_if_too_few(rows, sets.train.rows, split, question)
    return sets


def _set_aside_validation(sets: Sets, settings: FinetuneSettings) -> None:
    """Move training rows to the curve if it has none, for --keep-best.

    The duel's rows cannot serve, because rows that choose the best step would flatter it.
    """
    if sets.curve:
        return
    size = holdout_size(None, len(sets.train))
    sets.train, sets.curve = sets.train.hold_out(size, settings.seed + 1, sets.split)
    if not sets.curve or settings.eval_steps == 0:
        raise TiltyardError("--keep-best needs a held-out curve. Give --eval-data, and --eval-steps above 0.")


def _set_aside_calibration(sets: Sets, data: Unsplit, settings: FinetuneSettings) -> None:
    """Move training rows to the calibration set, if there are enough."""
    has_goal = bool(settings.recall or settings.precision_of)
    size = calibration_size(len(sets.train), quiet=not data.target.has_confidence, sets_operating_point=has_goal)
    if not size:
        return
    # Training needs the latest of its rows more than calibration does.
    sets.train, sets.calibration = sets.train.hold_out(size, settings.seed + 2, replace(sets.split, time=None))
    if not settings.keep_best:
        # They make a steadier curve than the duel's first rows, and leave those unseen until the end.
        sets.curve = sets.calibration[: None if data.trains_encoder else _MAX_LANGUAGE_MODEL_CURVE_ROWS]


def _say_sizes(sets: Sets, target: Target) -> None:
    tokens = f" with {sets.train.trained_tokens:,} trained tokens" if target.is_free_text else ""
    line = f"Training on {counted(len(sets.train), 'row')}{tokens}; {len(sets.held_out):,} held out"
    if sets.calibration:
        purpose = "to calibrate confidence" if target.has_confidence else "for validation"
        line += f", and {len(sets.calibration):,} kept {purpose}"
    say(f"{line}.")
