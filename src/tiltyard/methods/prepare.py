"""From a data source to examples. Rows are read, tokenised and split before any weight is loaded.

A run's rows end up in four sets:

- `train` is learnt from.
- `held_out` decides the closing duel, so no choice is ever made on it.
- `calibration` fits the temperature of a model that gives a confidence.
- `curve` gives the held-out loss during training. It may borrow rows of the last two, unless it picks the best step.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from tiltyard.arena.settings import ScoreSettings
from tiltyard.arena.sides import find_metric, with_metric
from tiltyard.contestants.encoder import encoder_renderer
from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import holdout_split, leaves_out_eval_prompts
from tiltyard.data.cache.stored_examples import Examples, tokenised
from tiltyard.data.cache.stored_rows import Rows, load_rows
from tiltyard.data.files.sources import for_eval
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import (
    Example,
    RowEncoder,
    encode_answer_row,
    render_rows,
    require_examples,
    uses_tools,
)
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.blank_answers import refuse_mostly_blank
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.eval_rows import long_rows_for_duel, random_share, without_prompts_of
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import ModelRef, locate
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE
from tiltyard.targets.choose import requested_target
from tiltyard.targets.target import FREE_TEXT, AnswerHead, Target
from tiltyard.training.settings import LoopSettings

# A curve that nobody asked for should cost little.
_DEFAULT_CURVE_ROWS = 32
# Calibration takes one training row in this many, up to a number that is enough for the one value that it fits.
_ROWS_PER_CALIBRATION_ROW = 10
_MAX_CALIBRATION_ROWS = 300
# With at least this many rows for each distinct answer, the answers are probably labels.
_ROWS_PER_LABEL = 10
_NO_TOKEN_LIMIT = 2**31
_LANGUAGE_MODEL_SETTINGS = (
    "schema",
    "lora_r",
    "lora_alpha",
    "lora_targets",
    "lora_layers",
    "add_tokens",
    "load_in_4bit",
    "int8",
    "fsdp",
    "chat_template",
)


@dataclass
class InputRows:
    """A run's rows, as they were read."""

    data: Rows
    eval_data: list[Row]
    dropped: ReadReport
    """Counts the rows that are left out, by reason. Each later step adds to it."""


@dataclass
class Prepared:
    """All that a run needs but the weights. The module's docstring says what each set of rows is for."""

    settings: FinetuneSettings
    """As the user gave them, with the defaults that follow from the data."""
    start: ModelRef
    """The model that training begins with."""
    renderer: Renderer
    tools: bool
    """Whether the rows or the environment use tools."""
    train: Examples
    curve: list[Example]
    calibration: list[Example]
    held_out: list[Row]
    scorer: Scorer
    """The metric of the closing duel."""
    dropped: ReadReport
    hashes: dict[str, str]
    """A hash of each input. A run resumes only if they are unchanged."""
    split: Split
    """The rule that keeps similar rows on one side of the holdout."""
    leaves_out_eval_prompts: bool
    """Whether rows with a prompt of --eval-data were kept out of training, as they are in every new run."""
    target: Target
    head: AnswerHead | None
    """The head that an encoder will be trained with. A language model has None."""


@dataclass
class _ModelSetup:
    """All that differs between an encoder and a language model while their rows are prepared."""

    settings: FinetuneSettings
    target: Target
    head: AnswerHead | None
    renderer: Renderer
    token_limit: int
    max_curve_rows: int | None
    """How many of the calibration rows the model can afford as its curve. None means all."""


@dataclass
class _Sets:
    """The examples after the split."""

    train: Examples
    curve: list[Example]
    calibration: list[Example]
    held_out: list[Example]


def prepare(
    settings: FinetuneSettings, encode_row: RowEncoder, inputs: InputRows | None = None, custom_loss: bool = False
) -> Prepared:
    """Return a run's examples, with the settings, target and metric that follow from its data.

    `encode_row` turns a row into an example. `inputs` is for a caller that has read and split the rows itself, and
    whose `eval_data` is then the duel's. Answers that are marked bad are left out wherever they would be imitated, but
    not for a `custom_loss`, which may read the marks.
    """
    find_metric(settings)  # A misspelling should not wait for the data.

    # 1. Read the rows. With an environment, --eval-data holds tasks, which have no answers to make a curve of.
    caller_split = inputs is not None
    inputs = inputs or _read_inputs(settings)
    dropped = inputs.dropped
    environments = EnvironmentFactory(settings)
    eval_rows = [] if environments else inputs.eval_data
    eval_tasks = inputs.eval_data if environments else []
    start = locate(settings.model)
    tools = inputs.data.stats.tools or uses_tools(eval_rows) or bool(environments.schemas)

    one_answer_per_row = encode_row is encode_answer_row
    if one_answer_per_row and not caller_split:
        for source in (inputs.data, Rows.of(eval_rows)):
            refuse_mostly_blank(source.stats.blank_answers, len(source.rows), source.stats.first_blank)

    # 2. Leave out the answers that are marked bad. --data may be large, so it is filtered only as it is iterated.
    skips_bad_answers = one_answer_per_row and not (caller_split or custom_loss)
    bad_answers = BadAnswers(inputs.data.rows)
    if skips_bad_answers and eval_rows:
        eval_rows = _good_eval_rows(eval_rows, dropped)

    def good_rows(rows: Iterable[Row], report: ReadReport) -> Iterable[Row]:
        return bad_answers.without(rows, report) if skips_bad_answers else rows

    # 3. Decide what an answer is, how a row becomes tokens, and which metric judges the result.
    all_rows = chain(good_rows(inputs.data.rows, ReadReport(quiet=True)), eval_rows)
    if is_encoder(start) and one_answer_per_row:
        setup = _set_up_encoder(start, settings, inputs.data, all_rows)
    else:
        setup = _set_up_language_model(start, settings, inputs.data, all_rows, tools)
    target = setup.target
    settings = with_metric(setup.settings, target.metric)
    scorer = find_metric(settings)

    # 4. Normalise the answers, and tokenise. The examples of --data are cached, under all that decides them.
    def normalised(rows: Iterable[Row], report: ReadReport) -> Iterable[Row]:
        return target.normalised_rows(rows, report if settings.skip_bad_rows else None)

    def training_rows(rows: Iterable[Row], report: ReadReport) -> Iterable[Row]:
        return normalised(good_rows(rows, report), report)

    eval_rows = list(normalised(eval_rows, dropped))
    cache_key = (target.identity, settings.skip_bad_rows, skips_bad_answers)
    include_system = settings.system is None
    examples, data_hash = tokenised(
        inputs.data, training_rows, cache_key, setup.renderer, setup.token_limit, dropped, encode_row, include_system
    )
    require_examples(examples, dropped)
    eval_examples = _tokenise_eval_rows(eval_rows, setup, encode_row, dropped)

    # 5. Split. The duel uses --eval-data if it can, and otherwise rows that are taken from --data.
    leaves_out = leaves_out_eval_prompts(settings.out, settings.overwrite)
    if leaves_out:
        examples = without_prompts_of([*eval_rows, *map(environments.task, eval_tasks)], examples, dropped)
    eval_data_picks_best_step = settings.keep_best and not caller_split
    takes_holdout = not (eval_rows or eval_tasks) or settings.holdout is not None or eval_data_picks_best_step
    split = holdout_split(settings.out, settings.overwrite)
    sets = _Sets(train=examples, curve=eval_examples, calibration=[], held_out=eval_examples)
    if takes_holdout:
        sets.train, sets.held_out = examples.hold_out(
            holdout_size(settings.holdout, len(examples)), settings.seed, split
        )
    if settings.keep_best:
        if caller_split:
            sets.curve = []  # Those rows are the duel's.
        _set_aside_validation(sets, settings, split)
    if setup.head or target.choices:
        _set_aside_calibration(sets, settings, split, setup.max_curve_rows)
    if not sets.curve:
        sets.curve = sets.held_out if settings.eval_steps else sets.held_out[:_DEFAULT_CURVE_ROWS]

    # 6. Keep the held-out rows that can decide a duel. Rows that are too long to train on have their share in it, or
    # a model would be judged only on what it can read.
    held_out = eval_tasks if eval_tasks and not takes_holdout else [example.row for example in sets.held_out]
    candidates: Iterable[Row] = eval_rows
    if takes_holdout:
        share = len(sets.held_out) / len(examples)
        candidates = training_rows(random_share(inputs.data.rows, share, settings.seed), ReadReport(quiet=True))
    held_out = [*held_out, *long_rows_for_duel(candidates, encode_row, setup.renderer, setup.token_limit, dropped)]
    if held_out:
        held_out = usable_rows(held_out, scorer, dropped)
    if takes_holdout:
        held_out = duel_rows(held_out, sets.train.rows, split, include_system, dropped)

    dropped.report()
    _say_sizes(sets, len(held_out), target)
    return Prepared(
        settings=settings,
        start=start,
        renderer=setup.renderer,
        tools=tools,
        train=sets.train,
        curve=sets.curve,
        calibration=sets.calibration,
        held_out=held_out,
        scorer=scorer,
        dropped=dropped,
        hashes=_input_hashes(data_hash, eval_rows, start, setup),
        split=split,
        leaves_out_eval_prompts=leaves_out,
        target=target,
        head=setup.head,
    )


def _read_inputs(settings: FinetuneSettings) -> InputRows:
    dropped = ReadReport()
    accepts_images = any_accepts_images(settings.model)
    data = load_rows(settings.data, settings, dropped, accepts_images)
    eval_data = []
    if settings.eval_data is not None:
        eval_data = read_rows(settings.eval_data, for_eval(settings), dropped, accepts_images=accepts_images)
    return InputRows(data, eval_data, dropped)


def _good_eval_rows(rows: list[Row], dropped: ReadReport) -> list[Row]:
    """Return the rows of --eval-data whose answers are not marked bad."""
    good = list(BadAnswers(rows).without(rows, dropped))
    if not good:
        raise TiltyardError("Every answer in --eval-data is marked bad. Give rows with good answers.")
    return good


def _set_up_encoder(start: ModelRef, settings: FinetuneSettings, data: Rows, all_rows: Iterable[Row]) -> _ModelSetup:
    """Return an encoder's setup. Its default is `--labels auto`, and the settings of language models are refused."""
    for name in _LANGUAGE_MODEL_SETTINGS:
        if getattr(settings, name) != FinetuneSettings.model_fields[name].default:
            raise TiltyardError(f"An encoder trains whole, on labels. Leave out --{name.replace('_', '-')}.")
    if settings.labels is None:
        settings = settings.changed(labels="auto")
    target = _choose_target(settings, data, all_rows)
    head = target.head()
    if not head:
        raise TiltyardError("An encoder can only pick labels. Leave out --labels none.")
    return _ModelSetup(
        settings=settings,
        target=target,
        head=head,
        renderer=encoder_renderer(start, settings),
        token_limit=_NO_TOKEN_LIMIT,  # The renderer cuts long texts itself.
        max_curve_rows=None,
    )


def _set_up_language_model(
    start: ModelRef, settings: FinetuneSettings, data: Rows, all_rows: Iterable[Row], tools: bool
) -> _ModelSetup:
    return _ModelSetup(
        settings=settings,
        target=_choose_target(settings, data, all_rows),
        head=None,
        renderer=open_renderer(start, settings, settings.trust_remote_code, tools),
        token_limit=training_limit(start, settings.max_seq_len, settings.trust_remote_code),
        max_curve_rows=4 * _DEFAULT_CURVE_ROWS,
    )


def _choose_target(settings: ScoreSettings, data: Rows, all_rows: Iterable[Row]) -> Target:
    """Return the target that the settings ask for, or else free text, with a hint if the answers look like labels."""
    target = requested_target(settings, all_rows)
    distinct = len(data.stats.answers or ())
    if target is None and not settings.has_environment and 1 < distinct <= len(data.rows) / _ROWS_PER_LABEL:
        say(f"Note: there are only {distinct} distinct answers. If they are labels, --labels auto keeps to them.")
    return target or FREE_TEXT


def _tokenise_eval_rows(
    rows: list[Row], setup: _ModelSetup, encode_row: RowEncoder, dropped: ReadReport
) -> list[Example]:
    if not rows:
        return []
    if setup.target.classifies and not any(row.turns for row in rows):
        raise TiltyardError(
            f"No row of --eval-data has a label (first: {rows[0].where}). A blank cell is none, and neither is -1 in "
            "a ClassLabel column. Give labelled rows, or leave out --eval-data to hold out some of --data."
        )
    examples = render_rows(rows, setup.renderer, setup.token_limit, dropped, encode_row)
    if not examples:
        raise TiltyardError(f"--eval-data has no usable rows. Dropped: {'; '.join(dropped.lines())}.")
    return examples


def _set_aside_validation(sets: _Sets, settings: LoopSettings, split: Split) -> None:
    """Move training rows to the curve if it has none, for --keep-best.

    The duel's rows cannot serve, because rows that choose the best step would flatter it.
    """
    if sets.curve:
        return
    size = holdout_size(None, len(sets.train))
    sets.train, sets.curve = sets.train.hold_out(size, settings.seed + 1, split)
    if not sets.curve or settings.eval_steps == 0:
        raise TiltyardError("--keep-best needs a held-out curve. Give --eval-data, and --eval-steps above 0.")


def _set_aside_calibration(sets: _Sets, settings: LoopSettings, split: Split, max_curve_rows: int | None) -> None:
    """Move training rows to the calibration set, if there are enough."""
    rows_needed = _ROWS_PER_CALIBRATION_ROW * FEWEST_TO_CALIBRATE
    if len(sets.train) < rows_needed:
        say(f"Confidence is not calibrated, since that needs {rows_needed} rows to train on.")
        return
    size = min(len(sets.train) // _ROWS_PER_CALIBRATION_ROW, _MAX_CALIBRATION_ROWS)
    sets.train, sets.calibration = sets.train.hold_out(size, settings.seed + 2, split)
    if not settings.keep_best:
        # They make a steadier curve than the duel's first rows, and leave those unseen until the end.
        sets.curve = sets.calibration[:max_curve_rows]


def _say_sizes(sets: _Sets, held_out: int, target: Target) -> None:
    content = target.describe() or f"{sets.train.trained_tokens:,} trained tokens"
    line = f"Training on {counted(len(sets.train), 'row')} with {content}; {held_out:,} held out"
    if sets.calibration:
        line += f", and {len(sets.calibration):,} kept to calibrate confidence"
    say(f"{line}.")


def _input_hashes(data_hash: str, eval_rows: list[Row], start: ModelRef, setup: _ModelSetup) -> dict[str, str]:
    """Return a hash of each input, under the name that the user sees if it changes."""
    hashes = {
        "data": data_hash,
        "held-out data": digest([digest(row.content) for row in eval_rows]),
        "model": start.fingerprint,
        "chat template": digest(setup.renderer.template),
    }
    if not setup.target.is_free_text:
        hashes["constraint"] = digest(setup.target.identity)
    return hashes
