"""`distill`: a teacher answers the prompts, a student learns from it, and the two are compared."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.sides import DuelSetup, find_metric, with_metric
from tiltyard.arena.statistics.paired import wilson
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import open_contestant, trained_target
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import AGREEMENT
from tiltyard.core.storage import json_lines, locked, write_log, write_text
from tiltyard.data.rendering.examples import Example, fit_row, too_long, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row, transcript
from tiltyard.engine.load import open_model
from tiltyard.engine.model import LanguageModel
from tiltyard.environments.episodes import play
from tiltyard.environments.factory import Environments
from tiltyard.methods.defaults import has_begun
from tiltyard.methods.distilling.divergence import Divergence
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher import ANSWERS, Teacher, TeacherPlan
from tiltyard.methods.distilling.teacher_data import TeacherData, divide, read_prompts
from tiltyard.methods.distilling.warm_start import WarmStart
from tiltyard.methods.final_duel import ClosingDuel
from tiltyard.methods.finetune import language_job, require_own_folder
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.supervised.sft import supervised_job
from tiltyard.models.encoder import is_encoder
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.choose import requested_target
from tiltyard.targets.settings import is_word
from tiltyard.targets.target import Target
from tiltyard.training.estimate import Estimated
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run

_TOLERANCE, _SAMPLING = 0.05, 0.8
# They decide the teacher's answers, and a run compares those.
_FREE = ("teacher", "teacher_system", "teacher_shots", "teacher_price", "max_calls", "dry_run")


@dataclass
class Agreement:
    """The student's mean score against the teacher's answers. It says nothing of whether either is right."""

    metric: str
    score: float
    interval: tuple[float, float] | None
    n: int
    summary: str


@dataclass
class DistillResult(TrainResult):
    calls: int
    """Answers that this command asked the teacher for."""
    agreement: Agreement | None
    """In place of a duel, when no held-out row has a reference."""


def distill(
    teacher: str | Path, model: str | Path, data: Any, out: str | Path, **options: Any
) -> DistillResult | TeacherPlan:
    """Train `model` on what `teacher` answers. Options are `tiltyard distill`'s flags; `dry_run` gives a plan."""
    settings = DistillSettings.parse({"teacher": teacher, "model": model, "data": data, "out": out, **options})
    rows, given = read_prompts(settings, dropped := ReadReport())
    environments = Environments(settings)
    rows, given = (list(map(environments.task, some)) for some in (rows, given))
    settings = _resolved(settings)
    target, scorer = _target_and_scorer(settings, rows + given)
    if scorer.local:
        raise TiltyardError(f"A teacher's answers have no {scorer.name}. Choose a --metric on text, such as f1.")
    train, held = divide(rows, given, settings, scorer, dropped)
    mentor = _teacher(settings, held or train, target, scorer, uses_tools(rows + given))
    # An environment's reward stands in for a reference.
    referenced = bool(held and environments) or any(row.turns for row in held)
    duelled = [row for row in held if not (settings.king and (row.turns or environments))]
    course = (
        WarmStart(mentor, environments, scorer, settings)
        if environments
        else TeacherData(mentor, target, scorer, settings)
    )
    if settings.dry_run or safe_files.DRY_RUN.get():
        plan = course.plan(train, duelled)
        if settings.dry_run:
            return plan
        raise Estimated(plan)
    with locked(settings.out, settings):
        safe_files.require_free(settings.out / ANSWERS)  # It may be an input, which is known only here.
        mentor.retries = not has_begun(settings)
        train, mentor.retries = course.lessons(train, duelled, dropped), False
    if not train:
        raise TiltyardError(f"The teacher gave nothing to learn. Dropped: {'; '.join(dropped.lines())}.")
    if isinstance(course, TeacherData) and not referenced:
        held = list(filter(None, (course.taught(row, [(row, 0)], dropped) for row in held)))
    job, data = _job(settings, train, held, dropped, mentor)
    found: list[Agreement] = []
    if isinstance(job.duel, ClosingDuel) and referenced and not settings.king:
        job.duel.king = replace(mentor.duel_sides[0], contestant=mentor)
    elif not referenced and held:
        job = replace(
            job, duel=lambda run: found.append(_agreement(run, held, settings, data.scorer)), writes=[AGREEMENT]
        )
    return DistillResult(**vars(fit(job)), calls=mentor.calls, agreement=next(iter(found), None))


def _resolved(settings: DistillSettings) -> DistillSettings:
    """Return the settings with the defaults that follow from the teacher and the student."""
    start = locate(settings.model)
    require_own_folder(settings.out, start)
    defaults: dict[str, Any] = {}
    if settings.labels is None and settings.schema is None:
        taught = trained_target(settings.teacher)
        defaults |= {"labels": "auto"} if is_encoder(start) or settings.task else {}
        defaults |= taught.as_settings() if taught else {}
    if settings.tolerance is None and not settings.margin:
        defaults["tolerance"] = _TOLERANCE
    if not settings.king and settings.king_price is None:
        defaults["king_price"] = settings.teacher_price
    return settings.changed(**defaults)


def _target_and_scorer(settings: DistillSettings, rows: list[Row]) -> tuple[Target | None, Scorer]:
    """Return both, as far as they are known before the teacher has answered."""
    if is_word(settings.labels, "auto") and not all(row.turns for row in rows):
        # A few references may not show every label, so the teacher's answers will decide.
        return None, find_metric(with_metric(settings, "set-f1" if settings.task == "multi-label" else "label"))
    target = requested_target(settings, rows)
    return target, find_metric(with_metric(settings, target.metric if target else None))


def _teacher(settings: DistillSettings, held: list[Row], target: Target | None, scorer: Scorer, tools: bool) -> Teacher:
    table = DuelSetup(held, scorer, settings, tools, target)
    seat = table.open_side("teacher", settings.teacher, chat_template=None)
    sampling = table.open_side(
        "teacher", settings.teacher, chat_template=None, temperature=settings.temperature or _SAMPLING
    )
    if settings.loss != "answers" and settings.plays:
        raise TiltyardError(f"--loss {settings.loss} is for single answers. With an environment, use --loss answers.")
    if settings.loss != "answers":
        inner, trusted = seat.contestant, settings.trust_remote_code
        if not isinstance(inner, LocalModel) or settings.teacher_system or settings.teacher_shots or settings.fsdp:
            raise TiltyardError(
                f"--loss {settings.loss} needs a local language model as the teacher, which reads the student's very "
                "prompts, and no --fsdp. Use --loss answers."
            )
        ours, theirs = (
            load_tokenizer(locate(name), trusted).get_vocab() for name in (settings.model, settings.teacher)
        )
        if ours != theirs:
            raise TiltyardError(f"--loss {settings.loss} needs the two to share a tokenizer. Use --loss answers.")
    return Teacher(seat, sampling, settings.out, settings.max_calls)


def _job(
    settings: DistillSettings, train: list[Row], held: list[Row], dropped: ReadReport, teacher: Teacher
) -> tuple[Job, Prepared]:
    # The rows are divided already, and --samples was the teacher's.
    own = settings.model_copy(update={"holdout": None if held else 0, "samples": 1})
    data = prepare(own, _fit_prompt if settings.loss == "reverse-kl" else fit_row, (train, held, dropped))
    if settings.loss == "answers":
        job = supervised_job("distill", data)
    else:
        load = cache(lambda: open_model(locate(settings.teacher), data.renderer, own))
        sampling = own.only(AnswerSettings, temperature=own.temperature or 1) if own.loss == "reverse-kl" else None

        def objective(model: LanguageModel, data: Prepared) -> Divergence:
            return Divergence(model, load().requires_grad_(False), data.train, data.curve, sampling)

        job = language_job("distill", data, objective)
        job.hashes["teacher"] = teacher.duel_sides[0].contestant.identity
    free = (*job.free, *_FREE)
    return replace(job, free=free, repeats=[replace(one, free=free) for one in job.repeats]), data


def _fit_prompt(row: Row, renderer: Renderer, limit: int) -> Example | str:
    """The student will write the answer, so a row needs none. One that has it serves the held-out curve."""
    if row.turns:
        return fit_row(row, renderer, limit)
    prompt = renderer.prompt(row.prompt, row.tools, row.where)
    return Example(row, [[Branch.of(prompt, renderer.stop_ids[:1])]]) if len(prompt) < limit else too_long(limit)


def _agreement(run: Run, rows: list[Row], settings: DistillSettings, scorer: Scorer) -> Agreement:
    def measure() -> Agreement:
        assert scorer.score
        student, lines = open_contestant(run.path, "model", settings, uses_tools(rows)), list[dict[str, Any]]()
        with progress("student", len(rows)) as advance:
            for episode in play(student, rows, [(settings.seed, at) for at in range(len(rows))]):
                score, row = None if episode.error else scorer.score([episode])[0], episode.row
                said = {"teacher": row.answer, "student": episode.answers[-1].whole, "score": score or 0.0}
                lines.append({"prompt": transcript(row.prompt), **said})
                advance()
        write_text(run.path / "holdout.jsonl", json_lines(row.fields for row in rows))
        write_log(run.path / AGREEMENT, sorted(lines, key=lambda line: (line["score"], line["prompt"])))
        mean = fmean(line["score"] for line in lines)
        interval = wilson(mean, len(rows)) if scorer.bounds == (0, 1) else None
        within = f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
        summary = (
            f"Agreement with the teacher is {mean:.3f} by {scorer.name}{within}, on "
            f"{counted(len(rows), 'held-out prompt')}. "
            "There is no verdict, since no row has a reference to say which of the two is right."
        )
        return Agreement(scorer.name, mean, interval, len(rows), summary)

    found = ranks.on_main(measure)
    run.update(agreement=vars(found))
    return found
