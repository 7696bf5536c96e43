"""`distill`: a teacher answers the prompts, a student learns from it, and the two are compared.

If the held-out rows have references, the student duels the teacher on them, or else the --king. Without references
nothing can say which of the two is right, so the run reports only how far they agree. It does the same for free text
with no --metric, since the default, `f1`, passes an answer that lacks a minus sign or a "not".
"""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tiltyard.arena.cascade import prove_threshold
from tiltyard.arena.default_metric import why_only_progress, with_metric
from tiltyard.arena.proof import Proof
from tiltyard.arena.result import DuelResult
from tiltyard.arena.sides import DuelSetup, DuelSide, find_metric
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import trained_target
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import awaiting_headline, headline, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import AGREEMENT, CASCADE, CASCADE_ITEMS
from tiltyard.core.migrations.runs import stored_task
from tiltyard.core.storage import locked, read_record, write_record
from tiltyard.data.cache.stored_rows import Rows
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, encode_answer_row, too_long, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.logged_jobs import one_job
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.references import are_spans
from tiltyard.engine.load import open_model
from tiltyard.engine.model import LanguageModel
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.closing_duel import ClosingDuel
from tiltyard.methods.defaults import has_begun
from tiltyard.methods.distilling.agreement import Agreement, measure_agreement
from tiltyard.methods.distilling.divergence import Divergence
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher import TEACHER_LOG, Teacher, TeacherPlan
from tiltyard.methods.distilling.teacher_data import TeacherData, answer_in_log, read_prompts, split_prompts
from tiltyard.methods.distilling.warm_start import WarmStart
from tiltyard.methods.finetune import language_job, require_own_folder
from tiltyard.methods.prepare import InputRows, Prepared, prepare
from tiltyard.methods.readability import require_readable
from tiltyard.methods.reviewed_rows import read_reviewed, with_metadata, without_reviewed
from tiltyard.methods.supervised.sft import supervised_job
from tiltyard.models.encoder import is_encoder
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.choose import reading_for, requested_target
from tiltyard.targets.infer import infer_task
from tiltyard.targets.label import Label
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.score import Score
from tiltyard.targets.settings import is_word
from tiltyard.targets.spans import Spans
from tiltyard.targets.summary import summarise
from tiltyard.targets.target import Target
from tiltyard.training.estimate import Estimated
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run

_NO_REFERENCES = (
    "There is no verdict, since no row has a reference to say which of the two is right. "
    "For one, judge some of their disagreements with `tiltyard review`, or give rows with true answers as --eval-data."
)
_NO_METRIC = (
    "There is no verdict, since f1 counts shared words, and passes an answer that lacks a minus sign or a 'not'. "
    "For one, repeat the command with a --metric that suits the task, such as exact, number or f1, or run "
    "`tiltyard review`."
)
# The teacher's temperature for --samples, unless one is given.
_SAMPLING_TEMPERATURE = 0.8
# These may differ when a run is resumed. They decide the teacher's answers, and a run compares those.
_RESUMABLE_KEYS = ("teacher", "teacher_system", "teacher_shots", "teacher_price", "max_calls", "dry_run")


@dataclass
class DistillResult(TrainResult):
    """A finished distillation."""

    calls: int
    """Answers that this command asked the teacher for."""
    agreement: Agreement | None
    """In place of a duel, when no held-out row has a reference, or the answers are free text with no --metric."""
    cascade: Proof | None = None
    """With a tolerance, the confidence below which the teacher must be asked, if the student gives a confidence."""


def distill(
    teacher: str | Path | None = None,
    model: str | Path | None = None,
    data: Any = None,
    out: str | Path | None = None,
    **options: Any,
) -> DistillResult | TeacherPlan:
    """Train `model` on what `teacher` answers. Options are `tiltyard distill`'s flags; `dry_run` gives a plan.

    Only `teacher` may be left out, and only if `data` is a request log.
    """
    inputs = {"teacher": teacher, "model": model, "data": data, "out": out}
    given = {name: value for name, value in inputs.items() if value is not None}
    return _distill(DistillSettings.parse(given | options))


def _distill(settings: DistillSettings) -> DistillResult | TeacherPlan:
    # 1. Read and split the prompts.
    names_task = bool(settings.task) or settings.labels is not None
    dropped = ReadReport()
    environments = EnvironmentFactory(settings)
    teachers_target = trained_target(settings.teacher, settings.trust_remote_code)
    with awaiting_headline():
        rows, eval_rows = read_prompts(reading_for(settings, teachers_target), dropped)
        if reviewed := read_reviewed(settings.reviewed):  # The teacher is not asked what a person has answered.
            reviewed = with_metadata(reviewed, [*eval_rows, *rows])
            rows = without_reviewed(rows, reviewed, dropped)
            eval_rows = without_reviewed(eval_rows, reviewed, dropped)
        rows, logged_job = one_job(rows, settings.job, dropped)
        rows = [environments.task(row) for row in rows]
        eval_rows = [environments.task(row) for row in eval_rows]
        settings = _with_defaults(settings, teachers_target, rows + eval_rows)
        target, settings = _target_and_metric(settings, rows + eval_rows)
        scorer = find_metric(settings)
        headline(summarise(rows, target, scorer.name))
    if scorer.needs_local_model:
        raise TiltyardError(f"A teacher's answers have no {scorer.name}. Choose a --metric on text, such as f1.")
    train, held_out, split = split_prompts(rows, eval_rows, reviewed, settings, scorer, target, dropped)

    # 2. Decide what the teacher is asked. An environment's reward stands in for a reference.
    teacher = _open_teacher(settings, held_out or train, target, scorer, uses_tools(rows + eval_rows))
    for row in [*train, *held_out]:
        if answer := answer_in_log(row, settings):
            teacher.adopt(row, answer)
    has_references = bool(held_out and environments) or any(row.has_answer for row in held_out)
    has_metric = not why_only_progress(settings, held_out)
    if has_references and not has_metric:
        say("Note: the answers are free text, so this run gives a verdict only if you name a --metric.")
    # Where a --king will answer, the teacher need not.
    king_answers = settings.king and has_metric
    duel_rows = [row for row in held_out if not (king_answers and (row.has_answer or environments))]
    source: TeacherData | WarmStart
    if environments:
        source = WarmStart(teacher, environments, scorer, settings)
    else:
        source = TeacherData(teacher, target, scorer, settings)
    if settings.dry_run:
        return source.plan(train, duel_rows)
    if safe_files.DRY_RUN.get():
        raise Estimated(source.plan(train, duel_rows))

    # 3. Ask. Failed calls are made again only until training has begun, since their answers would change the data.
    with locked(settings.out, settings):
        safe_files.require_free(settings.out / TEACHER_LOG)  # It may be an input, which is known only here.
        teacher.retries_failures = not has_begun(settings)
        train = source.training_rows(train, duel_rows, dropped)
        teacher.retries_failures = False
    if not train:
        raise TiltyardError(f"The teacher gave nothing to learn. Dropped: {'; '.join(dropped.lines())}.")
    gives_verdict = has_references and has_metric
    agreement_rows = []
    if isinstance(source, TeacherData) and not gives_verdict:
        agreement_rows = source.with_teacher_references(held_out, dropped)
    proof_rows = held_out
    # Rows with references stay as they are, so that the same run can be repeated with a --metric.
    if not has_references:
        held_out = agreement_rows

    # 4. Train the student, and compare the two.
    if not names_task and _teacher_gave_scores(settings, train):
        settings = settings.changed(labels=None, task="score").with_defaults(metric=Score.metric)
    if target is None and not settings.task and are_spans((row.answer for row in train), with_offsets=False):
        settings = settings.changed(task="spans").with_defaults(metric=Spans.metric)
        train = list(Spans(labels=()).normalised_rows(train, dropped))
        if not has_references:
            held_out = agreement_rows = list(Spans(labels=()).normalised_rows(held_out, dropped))
    data = _prepare(settings, InputRows(Rows.of([*train, *reviewed]), held_out, dropped, split, reviewed))
    job = _student_job(settings, data, teacher)
    group = split.duel_group(settings.group)
    agreement = None

    def record_agreement(run: Run) -> None:
        nonlocal agreement
        why_no_verdict = _NO_METRIC if has_references else _NO_REFERENCES
        _withdraw_verdict(run)
        if agreement_rows:
            agreement = measure_agreement(run, agreement_rows, settings, data.scorer, why_no_verdict, group)
        else:
            warn(f"the teacher gave no usable answer to a held-out prompt. {why_no_verdict}")

    if held_out and not gives_verdict:
        job = replace(job, duel=record_agreement, writes=[AGREEMENT])
    elif held_out:
        # An agreement that an earlier command measured may be about earlier weights.
        job.facts["agreement"] = None
        if isinstance(job.duel, ClosingDuel) and not settings.king:
            job.duel.king = replace(teacher.side, contestant=teacher)

    # 5. Prove a threshold, below which the student must pass a request to the teacher.
    compare = job.duel
    proof = None

    def compare_and_prove(run: Run) -> DuelResult | None:
        nonlocal proof
        duel = compare(run)
        if isinstance(source, TeacherData) and not king_answers:
            proof = _prove(run, source, proof_rows, data.target, group, logged_job)
        run.update(cascade=proof.summary if proof else None)
        return duel

    result = fit(replace(job, duel=compare_and_prove, writes=[*job.writes, CASCADE, CASCADE_ITEMS]))
    return DistillResult(**vars(result), calls=teacher.calls, agreement=agreement, cascade=proof)


def _prove(
    run: Run, source: TeacherData, held_out: list[Row], target: Target, group: str | None, job: str | None
) -> Proof | None:
    """Return the student's threshold, or None if none was asked for, or its answers have no calibrated confidence."""
    settings = source.settings
    tolerance = settings.tolerance
    rows, answers = source.usable_answers(held_out)
    if tolerance is None or not (rows and target.classifies and target.has_confidence):
        return None
    answering = settings.only(AnswerSettings)
    price = settings.teacher_price
    return ranks.on_main(lambda: prove_threshold(run.path, rows, answers, tolerance, answering, group, price, job))


def _withdraw_verdict(run: Run) -> None:
    """Remove the result of an earlier command's duel, which may be about earlier weights. Its answers are kept."""

    def withdraw() -> None:
        folder = run.path / "duel"
        if (folder / "duel.json").exists():
            record = read_record(folder / "duel.json")
            record.pop("result", None)
            write_record(folder / "duel.json", record)
            safe_files.remove(folder / "report.html")

    ranks.on_main(withdraw)


def _with_defaults(settings: DistillSettings, teachers_target: Target | None, rows: list[Row]) -> DistillSettings:
    """Return the settings with the defaults that follow from the teacher, the student and the rows' references."""
    student = locate(settings.model)
    require_own_folder(settings.out, student)
    require_readable(student, rows, settings)
    defaults: dict[str, Any] = {}
    if settings.labels is None and settings.schema is None:
        task = settings.task
        if is_encoder(student) and not (task or teachers_target):
            # With no references the teacher is asked freely, also when the run resumes, so that its answers are reused.
            begun_with = stored_task(settings.out, settings.overwrite) if any(row.has_answer for row in rows) else None
            task = begun_with or infer_task(rows, for_encoder=True)
            # Without references, the teacher's answers will show whether they are single labels or lists.
            if task != "label":
                defaults["task"] = task
        if task in ("label", "multi-label"):
            defaults["labels"] = "auto"
        if teachers_target:
            defaults |= teachers_target.as_settings()
    if not settings.king and settings.king_price is None:
        defaults["king_price"] = settings.teacher_price
    return settings.changed(**defaults)


def _teacher_gave_scores(settings: DistillSettings, answered: list[Row]) -> bool:
    """Return whether the answers that an encoder was to take for labels have turned out to be scores."""
    if not is_word(settings.labels, "auto") or stored_task(settings.out, settings.overwrite) not in (None, "score"):
        return False
    return infer_task(answered, for_encoder=True) == "score"


def _target_and_metric(settings: DistillSettings, rows: list[Row]) -> tuple[Target | None, DistillSettings]:
    """Return the target, and the settings with their metric, as far as both are known before the teacher answers."""
    target: Target | None
    lacks_references = not all(row.has_answer for row in rows)
    suited: str | None
    if settings.task == "spans" and lacks_references and (settings.labels is None or is_word(settings.labels, "auto")):
        target = Spans(labels=())  # The teacher's answers will decide the types.
        suited = target.metric
    elif is_word(settings.labels, "auto") and lacks_references:
        # A few references may not show every label, so the teacher's answers will decide.
        target = None
        suited = MultiLabel.metric if settings.task == "multi-label" else Label.metric
    else:
        target = requested_target(settings, rows)
        suited = target.metric if target else None
    # The teacher's stored answers hold only under the same limit on tokens, so nothing but the metric changes.
    metric = with_metric(settings, suited, [row for row in rows if row.has_answer]).metric
    return target, settings.with_defaults(metric=metric)


def _open_teacher(
    settings: DistillSettings, rows: list[Row], target: Target | None, scorer: Scorer, tools: bool
) -> Teacher:
    """Return the teacher, opened as a side of a duel on `rows`. --chat-template is the student's alone."""
    setup = DuelSetup(rows, scorer, settings, tools, target)
    side = setup.open_side("teacher", settings.teacher, chat_template=None)
    temperature = settings.temperature or _SAMPLING_TEMPERATURE
    sampling_side = setup.open_side("teacher", settings.teacher, chat_template=None, temperature=temperature)
    if settings.loss != "answers":
        _require_comparable_logits(side, settings)
    return Teacher(side, sampling_side, settings.out, settings.max_calls)


def _require_comparable_logits(teacher: DuelSide, settings: DistillSettings) -> None:
    """Refuse a KL loss unless both models will give distributions over the same tokens, after the same prompts."""
    if settings.has_environment:
        raise TiltyardError(f"--loss {settings.loss} is for single answers. With an environment, use --loss answers.")
    has_own_prompt = settings.teacher_system or settings.teacher_shots
    if not isinstance(teacher.contestant, LocalModel) or has_own_prompt or settings.fsdp:
        raise TiltyardError(
            f"--loss {settings.loss} needs a local language model as the teacher, which reads the student's very "
            "prompts, and no --fsdp. Use --loss answers."
        )
    student_vocabulary = load_tokenizer(locate(settings.model), settings.trust_remote_code).get_vocab()
    teacher_vocabulary = load_tokenizer(locate(settings.teacher), settings.trust_remote_code).get_vocab()
    if student_vocabulary != teacher_vocabulary:
        raise TiltyardError(f"--loss {settings.loss} needs the two to share a tokenizer. Use --loss answers.")


def _prepare(settings: DistillSettings, inputs: InputRows) -> Prepared:
    # The rows are split already, and --samples was the teacher's.
    settings = settings.changed(holdout=None if inputs.eval_data else 0, samples=1)
    encode_row = _encode_prompt if settings.loss == "reverse-kl" else encode_answer_row
    return prepare(settings, encode_row, inputs, may_freeze=True)


def _encode_prompt(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return a row as tokens for the reverse KL, or the reason why it is dropped.

    The student will write the answer, so a row needs none. One that has it serves the held-out curve.
    """
    if row.has_answer:
        return encode_answer_row(row, renderer, limit)
    prompt = renderer.prompt(row.prompt, row.tools, row.where)
    if len(prompt) >= limit:
        return too_long(limit)
    return Example(row, [[Branch.of(prompt, renderer.stop_ids[:1])]])


def _student_job(settings: DistillSettings, data: Prepared, teacher: Teacher) -> Job:
    """Return the job that trains the student, on the teacher's answers or on its distribution."""
    if settings.loss == "answers":
        job = supervised_job("distill", data)
    else:
        job = _divergence_job(settings, data)
        job.hashes["teacher"] = teacher.side.contestant.identity
    resumable_keys = (*job.resumable_keys, *_RESUMABLE_KEYS)
    repeats = [replace(repeat, resumable_keys=resumable_keys) for repeat in job.repeats]
    return replace(job, resumable_keys=resumable_keys, repeats=repeats)


def _divergence_job(settings: DistillSettings, data: Prepared) -> Job:
    sampling = None
    if settings.loss == "reverse-kl":
        sampling = settings.only(AnswerSettings, temperature=settings.temperature or 1)

    @cache  # Every seed's student learns from one copy.
    def load_teacher() -> LanguageModel:
        return open_model(locate(settings.teacher), data.renderer, settings.changed(int8=False)).requires_grad_(False)

    def build_objective(student: LanguageModel, data: Prepared) -> Divergence:
        return Divergence(student, load_teacher(), data.train, data.curve, sampling)

    return language_job("distill", data, build_objective)
