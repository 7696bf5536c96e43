"""The one job. A method says what to train and save; `fit` owns the folder, dry runs, the report and the upload."""

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.paired import Verdict
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import say, warn
from tiltyard.core.disk import writing
from tiltyard.core.filenames import DUEL, USAGE, present
from tiltyard.core.safe_files import DRY_RUN
from tiltyard.core.settings import Settings
from tiltyard.core.storage import read_log
from tiltyard.exporting.hub import publish
from tiltyard.exporting.settings import HubSettings
from tiltyard.report.page import write_report
from tiltyard.training.estimate import Estimated, estimate
from tiltyard.training.learner import Learner
from tiltyard.training.loop import OnStep, train
from tiltyard.training.objective import Objective
from tiltyard.training.run import Run, open_run
from tiltyard.training.settings import LoopSettings

_OF_HELD_OUT = ("holdout.jsonl", *(f"duel/{name}" for name in (*DUEL, USAGE)))


@dataclass
class TrainResult:
    out: Path
    steps: int
    loss: float
    """Of the last step."""
    verdict: Verdict | None
    """None when no rows were held out."""
    duel: DuelResult | None


@dataclass
class Job:
    kind: str
    out: Path
    settings: Settings
    """As the user wrote them. A resumed run compares these, less the keys in `free`, and the `hashes` of its inputs."""
    hashes: dict[str, str]
    free: Collection[str]
    facts: dict[str, Any]
    """For run.json and the report."""
    loop: LoopSettings
    hub: HubSettings
    """These two are what the loop and the upload read. A command's own settings are often both."""
    objective: Callable[[], Objective]
    """Called before the folder is touched. Whatever only the objective holds is freed before the duel."""
    save: Callable[[Run, Any], None]
    duel: Callable[[Run], DuelResult | None] = lambda run: None
    on_open: Callable[[Run], None] = lambda run: None
    on_step: OnStep | None = None
    writes: Collection[str] = ()
    """Names that it needs in the folder, beyond those of every run."""
    repeats: Sequence["Job"] = ()
    """The same job under other seeds, each trained before the duel."""


def seed_folder(out: Path, number: int) -> Path:
    return out / "seeds" / str(number + 1) if number else out


def with_seeds(job: Job, seeds: int, objective: Callable[[int], Objective]) -> Job:
    """`objective` takes a seed. The rows and their split stay the first seed's."""

    def repeat(number: int) -> Job:
        seed = (job.loop.seed + number) % 2**64
        loop = job.loop.model_copy(update={"seed": seed, "overwrite": False, "report_to": []})
        own = {"out": seed_folder(job.out, number), "facts": job.facts | {"held_out": 0, "seed": seed}, "loop": loop}
        return replace(job, **own, hub=HubSettings(), objective=partial(objective, seed), duel=lambda _: None)  # type: ignore[arg-type]

    return replace(job, repeats=[repeat(number) for number in range(1, seeds)])


def fit(job: Job) -> TrainResult:
    learner, dry = Learner(job.objective(), job.loop), DRY_RUN.get()
    with writing(), ExitStack() as stack:
        out = Path(ranks.on_main(lambda: stack.enter_context(TemporaryDirectory()))) if dry else job.out
        stack.callback(DRY_RUN.reset, DRY_RUN.set(False))  # A dry run may write in its own folder.
        # How often a run is evaluated changes no weight, unless it keeps the best step.
        free = (*job.free, *["eval_steps"] * (not job.loop.keep_best))
        writes = (*job.writes, *(_OF_HELD_OUT if job.facts.get("held_out") else ()))
        opened = open_run(out, job.kind, job.settings, job.hashes, free, job.loop.overwrite, writes)
        run = stack.enter_context(opened)
        run.update(**job.facts)
        ranks.on_main(lambda: job.on_open(run))
        if dry:
            raise Estimated(estimate(learner, run))
        learner.objective.start(run, job.loop)
        resumed_at = run.record.get("step")
        train(learner, run, job.on_step)
        job.save(run, learner.objective)
        del learner
        gc.collect()  # The trained model is in a cycle of references, and the duel would load a second beside it.
        for number, repeat in enumerate(job.repeats, 2):
            say(f"Training again with another seed, {number} of {len(job.repeats) + 1}.")
            fit(repeat)
        if run.record.get("rows_changed"):
            _withhold_verdict(run, trained_further=run.record.get("step") != resumed_at)
            duel = None
        else:
            duel = job.duel(run)
        run.update(verdict=duel and duel.verdict)
        return ranks.on_main(lambda: _wrap_up(run, duel, job.hub))


def _withhold_verdict(run: Run, trained_further: bool) -> None:
    """Say why a run whose rows changed as it trained gets no verdict, and remove any that was about earlier weights."""
    warn("there is no verdict, since rows that are now held out may have been trained on. Duel on other data.")
    if trained_further:
        ranks.on_main(lambda: safe_files.remove(*present(run.path, _OF_HELD_OUT)))


def _wrap_up(run: Run, duel: DuelResult | None, hub: HubSettings) -> TrainResult:
    write_report(run.path)
    if hub.push_to_hub:
        publish(run.path, hub.push_to_hub, public=hub.public)
    last = read_log(run.metrics)[-1]
    return TrainResult(run.path, last["step"], last["loss"], duel.verdict if duel else None, duel)
