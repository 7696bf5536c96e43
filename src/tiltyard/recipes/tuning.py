"""`tune`: spend some minutes choosing `sft`'s settings on validation rows, then train the winner as a plain run."""

import gc
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.keys import safe_command
from tiltyard.core.storage import locked, read_record, write_record
from tiltyard.data.rendering.examples import fit_row
from tiltyard.data.rows.holdout import holdout_size
from tiltyard.methods.defaults import rounded, with_defaults
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings, TuneSettings
from tiltyard.methods.supervised.sft import supervised_job
from tiltyard.recipes.trials import Trial, Trials
from tiltyard.training.job import TrainResult, fit
from tiltyard.training.run import changes

_RECORD = "tune.json"
_RANKS = [4, 8, 16, 32, 64]


@dataclass
class TuneResult(TrainResult):
    best: dict[str, Any]
    """The settings that the search chose."""
    trials: list[Trial]
    command: str
    """The `tiltyard sft` command that trains the same model."""


def tune(model: str | Path, data: Any, out: str | Path, minutes: float = 10, **options: Any) -> TuneResult:
    """Search the learning rate, epochs and rank. Options are `tiltyard sft`'s flags, and one that is given is kept."""
    optuna = require("optuna", "tune")
    asked = TuneSettings.parse({"model": model, "data": data, "out": out, "minutes": minutes, **options})
    if ranks.size() > 1:
        raise TiltyardError("tune runs in one process. Start it without a launcher.")
    safe_files.require_real_run()
    given = {name: value for name, value in asked.given().items() if name != "minutes"}
    data = prepare(FinetuneSettings.parse(given), fit_row)
    job = supervised_job("sft", data)  # This checks the closing duel before any time is spent.
    usual = with_defaults(data, "sft").settings
    rows = data.train
    train, validation = rows.divide(holdout_size(None, len(rows)), usual.seed + 3, "alike")
    if not validation:
        raise TiltyardError(
            f"{counted(len(rows), 'row')} leave none to choose on. Use `tiltyard sft`, or give more rows."
        )
    searched = replace(data, settings=usual, train=train, curve=validation)

    with locked(asked.out, asked):
        record = _open(asked, data.hashes, [name for name in job.free if name not in ("epochs", "max_steps")])
        if "best" not in record:
            space = _space(optuna, asked, usual, adapts=not (data.head or usual.full or data.start.base))
            _search(optuna, space, Trials(searched), record, asked)
            gc.collect()
        elif asked.minutes > record["minutes"]:
            warn("this search is closed, since it has chosen its winner. --overwrite starts again.")

    best, trials = record["best"], [Trial(**one) for one in record["trials"]]
    command = _command(given | best)
    say(f"Training the winner on all {len(rows):,} rows: {', '.join(f'{key} {x:g}' for key, x in best.items())}.")
    job = supervised_job("sft", replace(data, settings=data.settings.changed(**best)))
    job.facts |= {"trials": record["trials"], "plain_command": command}
    return TuneResult(**vars(fit(job)), best=best, trials=trials, command=command)


def _open(settings: TuneSettings, hashes: dict[str, str], free: list[str]) -> dict[str, Any]:
    """The search so far."""
    path, fresh = settings.out / _RECORD, {"settings": settings.record(), "hashes": digest(hashes), "trials": []}
    safe_files.require_free(path)
    if settings.overwrite or not path.exists():
        if (settings.out / "run.json").exists() and not settings.overwrite:
            raise TiltyardError(f"{settings.out} already holds a run. Use another --out, or pass --overwrite.")
        return fresh
    record = read_record(path)
    differences = changes(settings.completed(record["settings"]), settings.record(), [*free, "minutes"])
    if differences := differences + ["the data or the model changed"] * (record["hashes"] != fresh["hashes"]):
        raise TiltyardError(
            f"{settings.out} holds a different search: {'; '.join(differences)}. Use another --out, or --overwrite."
        )
    return record


def _space(optuna: Any, asked: TuneSettings, usual: FinetuneSettings, adapts: bool) -> dict[str, Any]:
    """Around the defaults. A setting that the user gave is left alone."""
    kinds, lr, epochs = optuna.distributions, usual.lr or 0, int(usual.epochs or 1)
    space = {"lr": kinds.FloatDistribution(lr / 8, lr * 4, log=True)} if asked.lr is None else {}
    if asked.epochs is None and not asked.max_steps:
        space["epochs"] = kinds.IntDistribution(max(1, epochs // 3), max(4, 2 * epochs))
    if adapts and "lora_r" not in asked.model_fields_set:
        space["lora_r"] = kinds.CategoricalDistribution(_RANKS)
    if not space:
        raise TiltyardError("Nothing is left to search. Leave out --lr, --epochs or --lora-r.")
    return space


def _search(optuna: Any, space: dict[str, Any], trials: Trials, record: dict[str, Any], asked: TuneSettings) -> None:
    """The study is rebuilt from the record for each trial, so a resumed search goes on as an unbroken one would."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    done, states = record["trials"], optuna.trial.TrialState
    usual = {name: getattr(trials.settings, name) for name in space}
    if done:
        say(f"Resuming after {counted(len(done), 'trial')}.")
    while (left := 60 * asked.minutes - sum(one["seconds"] for one in done)) > 0:
        began = time.perf_counter()
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=seed_of(asked.seed, len(done)) % 2**32)
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
        for one in done:
            whole, curve = one["ending"] == "finished", dict(enumerate(one["losses"]))
            state = {"state": states.COMPLETE, "value": one["losses"][-1]} if whole else {"state": states.PRUNED}
            study.add_trial(
                optuna.create_trial(params=one["settings"], distributions=space, intermediate_values=curve, **state)
            )
        if not done:
            study.enqueue_trial(usual)
        proposed = study.ask(space)
        chosen = {name: rounded(x) if name == "lr" else x for name, x in proposed.params.items()}
        chosen |= {"lr": min(max(chosen["lr"], space["lr"].low), space["lr"].high)} if "lr" in space else {}
        trial = trials.run(chosen, left, lambda loss, look, own=proposed: own.report(loss, look) or own.should_prune())  # type: ignore[misc]
        trial.seconds = time.perf_counter() - began
        done.append(vars(trial))
        write_record(asked.out / _RECORD, record)
        say(f"Trial {len(done)}: {trial.describe()}")
    finished = [one for one in done if one["ending"] == "finished"]
    if not finished:
        raise TiltyardError(
            f"No trial finished within {asked.minutes:g} minutes. Raise --minutes, and repeat the command."
        )
    record |= {"best": min(finished, key=lambda one: one["losses"][-1])["settings"], "minutes": asked.minutes}
    write_record(asked.out / _RECORD, record)


def _command(settings: dict[str, Any]) -> str:
    words = ["tiltyard", "sft"]
    for name, value in (settings | {"out": f"{settings['out']}-again"}).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}" if value else f"--no-{flag}"] * (name != "overwrite")
        elif name == "report_to":
            words += [word for one in value for word in (f"--{flag}", one)]
        elif isinstance(value, tuple) and name.endswith("_price"):
            words += [f"--{flag}", ",".join(map(str, value))]
        elif isinstance(value, str | Path | int | float):
            words += [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
        elif name == "schedule_options":
            words += [f"--{flag}.{key}={part}" for key, part in value.items()]
        elif value is not None:  # It was given in Python, and has no file.
            words += [f"--{flag}", f"{name.upper()}_FILE"]
    return shlex.join(safe_command(words, declared=set()))
