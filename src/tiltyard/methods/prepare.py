"""From a data source to examples: read, rendered, and split before any weight is loaded."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from tiltyard.arena.sides import find_metric, with_metric
from tiltyard.contestants.encoder import encoder_renderer
from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import holdout_split
from tiltyard.data.cache.stored_examples import Examples, tokenised
from tiltyard.data.cache.stored_rows import Rows, load_rows
from tiltyard.data.files.sources import for_eval
from tiltyard.data.rendering.examples import Example, RowEncoder, fit_row, render_rows, require_examples, uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.environments.factory import Environments
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import ModelRef, locate
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE
from tiltyard.targets.choose import requested_target
from tiltyard.targets.target import FREE_TEXT, AnswerHead, Target

# A curve that nobody asked for should cost little.
_CURVE_ROWS = 32
# Enough for the one number that calibration fits.
_CALIBRATION_ROWS = 300
_NOT_FOR_ENCODERS = (
    *("schema", "lora_r", "lora_alpha", "lora_targets", "lora_layers", "add_tokens"),
    *("load_in_4bit", "int8", "fsdp", "chat_template"),
)


@dataclass
class Prepared:
    """`train` is learnt from, `curve` gives the held-out loss, and no choice is ever made on the duel's `held_out`."""

    settings: FinetuneSettings
    """As the user gave them, with the defaults that follow from the data."""
    start: ModelRef
    renderer: Renderer
    tools: bool
    train: Examples
    curve: list[Example]
    calibration: list[Example]
    held_out: list[Row]
    scorer: Scorer
    dropped: ReadReport
    hashes: dict[str, str]
    split: Split
    target: Target
    head: AnswerHead | None
    """The head that an encoder will be trained with. A language model has None."""


def prepare(
    settings: FinetuneSettings,
    fit: RowEncoder,
    read: tuple[list[Row], list[Row], ReadReport] | None = None,
    custom_loss: bool = False,
) -> Prepared:
    """Return the examples of a run.

    `read` stands in for what reading `data` and `eval_data` would give. Answers from `data` that are marked bad
    are left out wherever they would be imitated, but not for a user's `custom_loss`, which may read the marks.
    """
    find_metric(settings)  # A misspelling should not wait for the data.
    source, given, dropped = (Rows.of(read[0]), *read[1:]) if read else _read(settings)
    environments = Environments(settings)
    # With an environment, --eval-data holds tasks, which have no answers to make a curve of.
    tasks, given = (given, []) if environments else ([], given)
    model, tools = locate(settings.model), source.survey.tools or uses_tools(given) or bool(environments.schemas)
    encoder = is_encoder(model) and fit is fit_row
    imitates = fit is fit_row and not (read or custom_loss)
    bad_answers = BadAnswers(source.rows)
    if imitates and given:
        given = list(BadAnswers(given).without(given, dropped))
        if not given:
            raise TiltyardError("Every answer in --eval-data is marked bad. Give rows with good answers.")

    def wanted(rows: Iterable[Row], account: ReadReport) -> Iterable[Row]:
        return bad_answers.without(rows, account) if imitates else rows

    every_row = chain(wanted(source.rows, ReadReport(quiet=True)), given)
    if encoder:
        settings = _for_encoder(settings)
    target = _target(settings, source, every_row)
    head = target.head() if encoder else None
    if encoder and not head:
        raise TiltyardError("An encoder can only pick labels. Leave out --labels none.")

    def conform(rows: Iterable[Row], account: ReadReport) -> Iterable[Row]:
        return target.normalised_rows(rows, account if settings.skip_bad_rows else None)

    given = list(conform(given, dropped))
    settings = with_metric(settings, target.metric)
    scorer = find_metric(settings)
    if encoder:
        renderer: Renderer = encoder_renderer(model, settings)
        limit = 2**31  # It cuts long texts itself.
    else:
        renderer = open_renderer(model, settings, settings.trust_remote_code, tools)
        limit = training_limit(model, settings.max_seq_len, settings.trust_remote_code)
    conforming, include_system = (target.identity, settings.skip_bad_rows, imitates), settings.system is None

    def to_train(rows: Iterable[Row], account: ReadReport) -> Iterable[Row]:
        return conform(wanted(rows, account), account)

    train, content = tokenised(source, to_train, conforming, renderer, limit, dropped, fit, include_system)
    require_examples(train, dropped)
    curve = render_rows(given, renderer, limit, dropped, fit) if given else []
    if given and not curve:
        raise TiltyardError(f"--eval-data has no usable rows. Dropped: {'; '.join(dropped.lines())}.")

    held, split = curve, holdout_split(settings.out, settings.overwrite)

    if own_holdout := not (given or tasks) or settings.holdout is not None or (settings.keep_best and not read):
        train, held = train.divide(holdout_size(settings.holdout, len(train)), settings.seed, split)
    curve = [] if read and settings.keep_best else curve
    if settings.keep_best and not curve:  # Rows that choose the best step would flatter it in the duel.
        train, curve = train.divide(holdout_size(None, len(train)), settings.seed + 1, split)
        if not curve or settings.eval_steps == 0:
            raise TiltyardError("--keep-best needs a held-out curve. Give --eval-data, and --eval-steps above 0.")
    calibration: list[Example] = []
    gives_confidence = bool(head or target.choices)
    if gives_confidence and len(train) >= 10 * FEWEST_TO_CALIBRATE:
        train, calibration = train.divide(min(len(train) // 10, _CALIBRATION_ROWS), settings.seed + 2, split)
        # They make a steadier curve than the duel's first rows, and leave those unseen until the end.
        curve = curve if settings.keep_best else calibration[: None if encoder else 4 * _CURVE_ROWS]
    elif gives_confidence:
        say(f"Confidence is not calibrated, since that needs {10 * FEWEST_TO_CALIBRATE} rows to train on.")
    curve = curve or (held if settings.eval_steps else held[:_CURVE_ROWS])
    held_out = [example.row for example in held] if own_holdout else tasks or [example.row for example in held]
    held_out = held_out and usable_rows(held_out, scorer, dropped)
    if own_holdout:
        held_out = duel_rows(held_out, train.rows, split, include_system, dropped)

    dropped.report()
    size = target.describe() or f"{train.trained_tokens:,} trained tokens"
    aside = f", and {len(calibration):,} kept to calibrate confidence" * bool(calibration)
    say(f"Training on {counted(len(train), 'row')} with {size}; {len(held_out):,} held out{aside}.")
    hashes = {
        "data": content,
        "held-out data": digest([digest(row.content) for row in given]),
        "model": model.fingerprint,
        "chat template": digest(renderer.template),
    }
    if not target.is_free_text:
        hashes["constraint"] = digest(target.identity)
    return Prepared(
        settings=settings,
        start=model,
        renderer=renderer,
        tools=tools,
        train=train,
        curve=curve,
        calibration=calibration,
        held_out=held_out,
        scorer=scorer,
        dropped=dropped,
        hashes=hashes,
        split=split,
        target=target,
        head=head,
    )


def _read(settings: FinetuneSettings) -> tuple[Rows, list[Row], ReadReport]:
    dropped, accepts_images = ReadReport(), any_accepts_images(settings.model)
    source, other = load_rows(settings.data, settings, dropped, accepts_images), settings.eval_data
    return (
        source,
        [] if other is None else read_rows(other, for_eval(settings), dropped, accepts_images=accepts_images),
        dropped,
    )


def _for_encoder(settings: FinetuneSettings) -> FinetuneSettings:
    """Return the settings with an encoder's default of `--labels auto`. Those for language models are refused."""
    for name in _NOT_FOR_ENCODERS:
        if getattr(settings, name) != FinetuneSettings.model_fields[name].default:
            raise TiltyardError(f"An encoder trains whole, on labels. Leave out --{name.replace('_', '-')}.")
    return settings.changed(labels="auto") if settings.labels is None else settings


def _target(settings: FinetuneSettings, source: Rows, rows: Iterable[Row]) -> Target:
    target = requested_target(settings, rows)
    answers = source.survey.answers or set()
    if target is None and not settings.plays and 1 < len(answers) <= len(source.rows) / 10:
        say(f"Note: there are only {len(answers)} distinct answers. If they are labels, --labels auto keeps to them.")
    return target or FREE_TEXT
