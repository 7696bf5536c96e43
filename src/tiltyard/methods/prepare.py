"""From a data source to examples. Rows are read, tokenised and split before any weight is loaded.

`splitting.py` says what each of a run's four sets of rows is for.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from tiltyard.arena.default_metric import with_metric
from tiltyard.arena.sides import find_metric
from tiltyard.contestants.encoder import encoder_renderer
from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.contestants.tagger import tagger_renderer
from tiltyard.core.console import awaiting_headline, headline
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import learns_one_logged_job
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
from tiltyard.data.rows.holdout import Split
from tiltyard.data.rows.label_names import settings_to_match, with_names_from
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.logged_jobs import one_job
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.eval_rows import long_rows_for_duel
from tiltyard.methods.head_options import frozen_if_few, operating_point, with_none_label
from tiltyard.methods.logged_rows import for_a_head, is_log
from tiltyard.methods.reviewed_rows import read_reviewed, with_metadata, without_reviewed
from tiltyard.methods.run_task import with_inferred_task, with_known_task
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.splitting import Unsplit, split_examples
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import ModelRef, locate
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.choose import requested_target
from tiltyard.targets.summary import summarise
from tiltyard.targets.target import FREE_TEXT, AnswerHead, Target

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
    split: Split | None = None
    """How a caller has itself taken `eval_data` from the rows."""
    reviewed: Sequence[Row] = ()
    """Those of `data` that a person answered in a review."""
    logged_job: str | None = None
    """The one job that the rows are of, if they are from a request log."""


@dataclass
class Prepared:
    """All that a run needs but the weights. `splitting.py` says what each set of rows is for."""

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
    """Which rows stay on one side of the holdout, and of any further split of `train`."""
    leaves_out_eval_prompts: bool
    """Whether rows with a prompt of --eval-data were kept out of training, as they are in every new run."""
    target: Target
    head: AnswerHead | None
    """The head that an encoder will be trained with. A language model has None."""
    logged_job: str | None = None
    """The one job that the rows are of, if they are from a request log."""
    start_features: Tensor | None = None
    """What the starting encoder's head reads of each row of `train`, if that has been computed already."""


@dataclass
class _ModelSetup:
    """All that differs between an encoder and a language model while their rows are prepared."""

    settings: FinetuneSettings
    target: Target
    head: AnswerHead | None
    renderer: Renderer
    token_limit: int


@awaiting_headline()
def prepare(
    settings: FinetuneSettings,
    encode_row: RowEncoder,
    inputs: InputRows | None = None,
    custom_loss: bool = False,
    may_freeze: bool = False,
) -> Prepared:
    """Return a run's examples, with the settings, target and metric that follow from its data.

    `encode_row` turns a row into an example. `inputs` is for a caller that has read and split the rows itself, and
    whose `eval_data` is then the duel's. Answers that are marked bad are left out wherever they would be imitated, but
    not for a `custom_loss`, which may read the marks. `may_freeze` lets few rows decide for --frozen.
    """
    find_metric(settings)  # A misspelling should not wait for the data.

    # 1. Read the rows. With an environment, --eval-data holds tasks, which have no answers to make a curve of.
    caller_split = inputs is not None
    start = locate(settings.model)
    one_answer_per_row = encode_row is encode_answer_row
    trains_encoder = is_encoder(start) and one_answer_per_row
    settings = with_known_task(settings, trains_encoder)
    inputs = inputs or _read_inputs(settings, trains_encoder)
    dropped = inputs.dropped
    environments = EnvironmentFactory(settings)
    eval_rows = [] if environments else inputs.eval_data
    eval_tasks = inputs.eval_data if environments else []
    tools = inputs.data.stats.tools or uses_tools(eval_rows) or bool(environments.schemas)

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
    if one_answer_per_row and not custom_loss and (trains_encoder or not caller_split):
        settings = with_inferred_task(settings, inputs.data.rows, trains_encoder)
    all_rows = chain(good_rows(inputs.data.rows, ReadReport(quiet=True)), eval_rows)
    if trains_encoder:
        setup = _set_up_encoder(start, settings, all_rows)
    else:
        setup = _set_up_language_model(start, settings, all_rows, tools)
    target = setup.target
    settings = with_metric(setup.settings, target.metric, eval_rows or inputs.data.rows)
    scorer = find_metric(settings)
    if not caller_split:
        headline(summarise(inputs.data.rows, target, scorer.name))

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

    # 5. Split.
    operating_point(target, settings, trains_encoder)  # A misspelt label should not wait for training.
    if trains_encoder and may_freeze:
        settings = frozen_if_few(settings, start, target, len(examples))
    unsplit = Unsplit(
        examples=examples,
        eval_examples=eval_examples,
        eval_rows=eval_rows,
        eval_tasks=eval_tasks,
        source_rows=inputs.data.rows,
        training_rows=training_rows,
        long_rows=lambda rows: long_rows_for_duel(rows, encode_row, setup.renderer, setup.token_limit, dropped),
        caller_split=inputs.split,
        reviewed=inputs.reviewed,
        environments=environments,
        target=target,
        trains_encoder=setup.head is not None,
    )
    sets = split_examples(unsplit, settings, scorer, dropped)
    return Prepared(
        settings=settings,
        start=start,
        renderer=setup.renderer,
        tools=tools,
        train=sets.train,
        curve=sets.curve,
        calibration=sets.calibration,
        held_out=sets.held_out,
        scorer=scorer,
        dropped=dropped,
        hashes=_input_hashes(data_hash, eval_rows, start, setup),
        split=sets.split,
        leaves_out_eval_prompts=sets.leaves_out_eval_prompts,
        target=target,
        head=setup.head,
        logged_job=inputs.logged_job,
    )


def _read_inputs(settings: FinetuneSettings, trains_encoder: bool) -> InputRows:
    if trains_encoder and settings.labels is None:  # It cannot learn a plain text, so some column must be the answer.
        settings = settings.changed(labels="auto")
    dropped = ReadReport()
    accepts_images = any_accepts_images(settings.model)
    data = load_rows(settings.data, settings, dropped, accepts_images)
    eval_data = []
    if settings.eval_data is not None:
        reading = settings_to_match(for_eval(settings), data.rows)
        eval_data = read_rows(settings.eval_data, reading, dropped, accepts_images=accepts_images)
    eval_data = with_names_from(eval_data, data.rows)
    job = None
    learns_one_job = trains_encoder and learns_one_logged_job(settings.out, settings.overwrite)
    if learns_one_job and is_log(data.rows):
        rows, job = for_a_head(data.rows, settings.job, dropped)
        data = Rows.of(rows)
    elif settings.job:
        data = Rows.of(one_job(data.rows, settings.job, dropped)[0])
    if learns_one_job and is_log(eval_data):
        eval_data, _ = for_a_head(eval_data, job or settings.job, dropped)
    if reviewed := read_reviewed(settings.reviewed):
        reviewed = with_metadata(reviewed, [*eval_data, *data.rows])
        data = Rows.of([*without_reviewed(data.rows, reviewed, dropped), *reviewed])
        eval_data = without_reviewed(eval_data, reviewed, dropped)
    return InputRows(data, eval_data, dropped, reviewed=reviewed, logged_job=job)


def _good_eval_rows(rows: list[Row], dropped: ReadReport) -> list[Row]:
    """Return the rows of --eval-data whose answers are not marked bad."""
    good = list(BadAnswers(rows).without(rows, dropped))
    if not good:
        raise TiltyardError("Every answer in --eval-data is marked bad. Give rows with good answers.")
    return good


def _set_up_encoder(start: ModelRef, settings: FinetuneSettings, all_rows: Iterable[Row]) -> _ModelSetup:
    """Return an encoder's setup. Its default is `--labels auto`, and the settings of language models are refused."""
    for name in _LANGUAGE_MODEL_SETTINGS:
        if getattr(settings, name) != FinetuneSettings.model_fields[name].default:
            raise TiltyardError(f"An encoder trains whole, on labels. Leave out --{name.replace('_', '-')}.")
    if settings.labels is None and settings.task in (None, "label", "multi-label"):
        settings = settings.changed(labels="auto")
    target = with_none_label(requested_target(settings, all_rows) or FREE_TEXT, settings, trains_encoder=True)
    head = target.head()
    if not head:
        raise TiltyardError("An encoder writes no text. Leave out --labels none and --task, or name a language model.")
    return _ModelSetup(
        settings=settings,
        target=target,
        head=head,
        renderer=tagger_renderer(start, settings) if head.per_token else encoder_renderer(start, settings),
        token_limit=_NO_TOKEN_LIMIT,  # An encoder reads long texts in windows.
    )


def _set_up_language_model(
    start: ModelRef, settings: FinetuneSettings, all_rows: Iterable[Row], tools: bool
) -> _ModelSetup:
    return _ModelSetup(
        settings=settings,
        target=with_none_label(requested_target(settings, all_rows) or FREE_TEXT, settings, trains_encoder=False),
        head=None,
        renderer=open_renderer(start, settings, settings.trust_remote_code, tools),
        token_limit=training_limit(start, settings.max_seq_len, settings.trust_remote_code),
    )


def _tokenise_eval_rows(
    rows: list[Row], setup: _ModelSetup, encode_row: RowEncoder, dropped: ReadReport
) -> list[Example]:
    if not rows:
        return []
    if setup.target.classifies and not any(row.has_answer for row in rows):
        raise TiltyardError(
            f"No row of --eval-data has a label (first: {rows[0].where}). A blank cell is none, and neither is -1 in "
            "a ClassLabel column. Give labelled rows, or leave out --eval-data to hold out some of --data."
        )
    examples = render_rows(rows, setup.renderer, setup.token_limit, dropped, encode_row)
    if not examples:
        raise TiltyardError(f"--eval-data has no usable rows. Dropped: {'; '.join(dropped.lines())}.")
    return examples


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
