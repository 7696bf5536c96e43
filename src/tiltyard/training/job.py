"""A training job, from an empty folder to a verdict.

A training method describes its work as a `Job`: what to train, how to save it, and how to duel it. `fit` does the rest,
in the same way for every method. It opens the run's folder or resumes the run there, trains, saves, frees the model,
duels, writes the report and uploads.
"""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from tiltyard.exporting.hub import push_if_asked
from tiltyard.exporting.settings import HubSettings
from tiltyard.report.page import write_report
from tiltyard.training.estimate import Estimated, estimate
from tiltyard.training.learner import Learner
from tiltyard.training.loop import OnStep, train
from tiltyard.training.objective import Objective
from tiltyard.training.run import Run, open_run
from tiltyard.training.settings import LoopSettings

# What a run writes only if it holds rows out: those rows, and the duel on them.
HELD_OUT_FILES = ("holdout.jsonl", *(f"duel/{name}" for name in (*DUEL, USAGE)))


@dataclass
class Job:
    """All that `fit` needs to know to train. A `Job` is the plan, and a `Run` is the folder that it fills."""

    kind: str
    """The training method, such as "sft"."""
    out: Path
    """The run's folder."""
    settings: Settings
    """The settings as the user wrote them. They are stored in run.json."""
    hashes: dict[str, str]
    """A hash of each input, such as the data, by name. A run resumes only if its settings and hashes are unchanged."""
    resumable_keys: Collection[str]
    """The keys of the settings that are free to change when the run is resumed, such as "max_steps"."""
    facts: dict[str, Any]
    """Anything else for run.json and the report, such as the numbers of rows and of parameters."""
    loop: LoopSettings
    """The settings that the training loop reads. This is often the same object as `settings`."""
    hub: HubSettings
    """The settings that the upload reads. This too is often the same object as `settings`."""
    objective: Callable[[], Objective]
    """Builds the objective, before the folder is touched. What only the objective holds is freed before the duel."""
    save: Callable[[Run, Any], None]
    """Writes the trained model into the run's folder. It is given the run and the objective."""
    duel: Callable[[Run], DuelResult | None] = lambda run: None
    """Duels the saved model against the king. It returns None if there is nothing to duel on."""
    on_open: Callable[[Run], None] = lambda run: None
    """Is called on rank 0 once the folder is open, to write files such as the held-out rows."""
    on_step: OnStep | None = None
    """Is called after each step."""
    writes: Collection[str] = ()
    """The names that the job needs in the folder, beyond those that every run needs."""
    repeats: Sequence["Job"] = ()
    """The same job under other seeds. Each is trained before the duel, so that the verdict covers them all."""


@dataclass
class TrainResult:
    """What a finished training run returns."""

    out: Path
    """The run's folder."""
    steps: int
    """The number of optimiser steps."""
    loss: float
    """The loss of the last step."""
    verdict: Verdict | None
    """The duel's verdict, or None if there is none, as when no rows were held out."""
    duel: DuelResult | None
    """The whole result of the duel."""


def fit(job: Job) -> TrainResult:
    """Run a job to its end, resuming it if its folder holds a checkpoint.

    In a dry run, this times a few steps in a temporary folder, and raises `Estimated` with the result.
    """
    learner = Learner(job.objective(), job.loop)
    is_dry_run = DRY_RUN.get()
    with writing(), _open_job_folder(job, temporary=is_dry_run) as run:
        if is_dry_run:
            raise Estimated(estimate(learner, run))

        # Train and save.
        learner.objective.start(run, job.loop)
        resumed_at = run.record.get("step")
        train(learner, run, job.on_step)
        job.save(run, learner.objective)

        # Free the model, or the duel would load a second beside it. It is in a reference cycle, so `del` is not enough.
        del learner
        gc.collect()

        for number, repeat in enumerate(job.repeats, start=2):
            say(f"Training again with another seed, {number} of {len(job.repeats) + 1}.")
            fit(repeat)

        # Duel on the held-out rows, unless the run was resumed on other rows than it began with.
        if run.record.get("rows_changed"):
            _withhold_verdict(run, trained_further=run.record.get("step") != resumed_at)
            duel = None
        else:
            duel = job.duel(run)
        run.update(verdict=duel.verdict if duel else None)

        return ranks.on_main(lambda: _report_and_upload(run, duel, job.hub))


@contextmanager
def _open_job_folder(job: Job, temporary: bool) -> Iterator[Run]:
    """Yield the job's run, with its folder locked. A `temporary` folder stands in for `job.out` during a dry run."""
    resumable_keys = list(job.resumable_keys)
    if not job.loop.keep_best:
        # How often a run is evaluated changes no weight, unless it keeps the best step.
        resumable_keys.append("eval_steps")

    needed_files = list(job.writes)
    if job.facts.get("held_out"):
        needed_files.extend(HELD_OUT_FILES)

    with ExitStack() as stack:
        out = job.out
        if temporary:
            out = Path(ranks.on_main(lambda: stack.enter_context(TemporaryDirectory())))
        # A dry run is refused every write, except here in its temporary folder.
        token = DRY_RUN.set(False)
        stack.callback(DRY_RUN.reset, token)

        with open_run(out, job.kind, job.settings, job.hashes, resumable_keys, job.loop.overwrite, needed_files) as run:
            run.update(**job.facts)
            ranks.on_main(lambda: job.on_open(run))
            yield run


def _withhold_verdict(run: Run, trained_further: bool) -> None:
    """Say why a run whose rows changed as it trained gets no verdict, and remove any that was about earlier weights."""
    warn("there is no verdict, since rows that are now held out may have been trained on. Duel on other data.")
    if trained_further:
        ranks.on_main(lambda: safe_files.remove(*present(run.path, HELD_OUT_FILES)))


def _report_and_upload(run: Run, duel: DuelResult | None, hub: HubSettings) -> TrainResult:
    """Write the final report, upload the model if that was asked for, and return the run's result."""
    write_report(run.path)
    push_if_asked(run.path, hub)
    last_step = read_log(run.metrics)[-1]
    return TrainResult(
        out=run.path,
        steps=last_step["step"],
        loss=last_step["loss"],
        verdict=duel.verdict if duel else None,
        duel=duel,
    )


def with_seeds(job: Job, seeds: int, objective: Callable[[int], Objective]) -> Job:
    """Return a job that trains `seeds` times in all. `objective` builds the objective for a seed.

    The rows and their split stay those of the first seed, so that one duel can score every model on the same rows.
    """
    repeats = []
    for number in range(1, seeds):
        seed = (job.loop.seed + number) % 2**64  # torch's seeds have 64 bits.
        # A repeat only trains and saves. The first job duels, tracks and uploads.
        repeat = replace(
            job,
            out=seed_folder(job.out, number),
            facts=job.facts | {"held_out": 0, "seed": seed},
            loop=job.loop.changed(seed=seed, overwrite=False, report_to=[]),
            hub=HubSettings(),
            objective=partial(objective, seed),
            duel=lambda run: None,
        )
        repeats.append(repeat)
    return replace(job, repeats=repeats)


def seed_folder(out: Path, number: int) -> Path:
    """Return the folder of a run's seed `number`, counted from 0: `out` itself, then `out/seeds/2`, and so on."""
    if number == 0:
        return out
    return out / "seeds" / str(number + 1)
