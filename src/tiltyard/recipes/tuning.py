"""`tune`: spend some minutes choosing `sft`'s settings on validation rows, then train the winner as a plain run.

The validation rows are taken from the training rows, so the held-out rows play no part until the winner's closing duel.
Optuna proposes each trial's settings, and every trial is saved in `tune.json`, from which a search resumes.
"""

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
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.data.rows.holdout import holdout_size
from tiltyard.methods.defaults import rounded, with_defaults
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings, TuneSettings
from tiltyard.methods.supervised.sft import supervised_job
from tiltyard.recipes.trials import Trial, TrialRunner, describe_settings
from tiltyard.training.job import TrainResult, fit
from tiltyard.training.run import changes

_RECORD = "tune.json"
_LORA_RANKS = [4, 8, 16, 32, 64]
# The validation rows are chosen with a seed of their own.
_VALIDATION_SEED_OFFSET = 3


@dataclass
class TuneResult(TrainResult):
    """The result of training the winner, with the search that found it."""

    best: dict[str, Any]
    """The settings that the search chose."""
    trials: list[Trial]
    command: str
    """The `tiltyard sft` command that trains the same model."""


def tune(model: str | Path, data: Any, out: str | Path, minutes: float = 10, **options: Any) -> TuneResult:
    """Search the learning rate, epochs and rank. Options are `tiltyard sft`'s flags, and one that is given is kept."""
    optuna = require("optuna", "tune")
    settings = TuneSettings.parse({"model": model, "data": data, "out": out, "minutes": minutes, **options})
    if ranks.size() > 1:
        raise TiltyardError("tune runs in one process. Start it without a launcher.")
    safe_files.require_real_run()

    # 1. Prepare the data as `sft` does, and set validation rows aside.
    sft_options = {name: value for name, value in settings.given().items() if name != "minutes"}
    prepared = prepare(FinetuneSettings.parse(sft_options), encode_answer_row)
    job = supervised_job("sft", prepared)  # This checks the closing duel before any time is spent.
    defaults = with_defaults(prepared, "sft").settings
    row_count = len(prepared.train)
    validation_seed = defaults.seed + _VALIDATION_SEED_OFFSET
    train, validation = prepared.train.hold_out(holdout_size(None, row_count), validation_seed, prepared.split)
    if not validation:
        raise TiltyardError(
            f"{counted(row_count, 'row')} leave none to choose on. Use `tiltyard sft`, or give more rows."
        )
    trial_data = replace(prepared, settings=defaults, train=train, curve=validation)

    # 2. Search, unless an earlier search has chosen its winner.
    with locked(settings.out, settings):
        may_change = [name for name in job.resumable_keys if name not in ("epochs", "max_steps")]
        record = _read_search(settings, prepared.hashes, may_change)
        if "best" not in record:
            trains_new_adapter = not (prepared.head or defaults.full or prepared.start.base)
            space = _search_space(optuna, settings, defaults, trains_new_adapter)
            _search(optuna, space, TrialRunner(trial_data), record, settings)
            gc.collect()  # Free the trials' model before the winner's is loaded.
        elif settings.minutes > record["minutes"]:
            warn("this search is closed, since it has chosen its winner. --overwrite starts again.")

    # 3. Train the winner.
    best = record["best"]
    trials = [Trial(**trial) for trial in record["trials"]]
    command = _sft_command(sft_options | best)
    say(f"Training the winner on all {row_count:,} rows: {describe_settings(best)}.")
    job = supervised_job("sft", replace(prepared, settings=prepared.settings.changed(**best)))
    job.facts |= {"trials": record["trials"], "plain_command": command}
    return TuneResult(**vars(fit(job)), best=best, trials=trials, command=command)


def _read_search(settings: TuneSettings, hashes: dict[str, str], may_change: list[str]) -> dict[str, Any]:
    """Return the record of the search so far, or a new one. Fails if the folder holds another search or a run."""
    path = settings.out / _RECORD
    data_hash = digest(hashes)
    safe_files.require_free(path)
    if settings.overwrite or not path.exists():
        if (settings.out / "run.json").exists() and not settings.overwrite:
            raise TiltyardError(f"{settings.out} already holds a run. Use another --out, or pass --overwrite.")
        return {"settings": settings.record(), "hashes": data_hash, "trials": []}

    record = read_record(path)
    differences = changes(settings.completed(record["settings"]), settings.record(), [*may_change, "minutes"])
    if record["hashes"] != data_hash:
        differences.append("the data or the model changed")
    if differences:
        raise TiltyardError(
            f"{settings.out} holds a different search: {'; '.join(differences)}. Use another --out, or --overwrite."
        )
    return record


def _search_space(
    optuna: Any, settings: TuneSettings, defaults: FinetuneSettings, trains_new_adapter: bool
) -> dict[str, Any]:
    """Return a distribution around the default for each setting that the user left open."""
    space = {}
    if settings.lr is None:
        lr = defaults.lr or 0
        space["lr"] = optuna.distributions.FloatDistribution(lr / 8, lr * 4, log=True)
    if settings.epochs is None and not settings.max_steps:
        epochs = int(defaults.epochs or 1)
        space["epochs"] = optuna.distributions.IntDistribution(max(1, epochs // 3), max(4, 2 * epochs))
    if trains_new_adapter and "lora_r" not in settings.model_fields_set:
        space["lora_r"] = optuna.distributions.CategoricalDistribution(_LORA_RANKS)
    if not space:
        raise TiltyardError("Nothing is left to search. Leave out --lr, --epochs or --lora-r.")
    return space


def _search(
    optuna: Any, space: dict[str, Any], runner: TrialRunner, record: dict[str, Any], settings: TuneSettings
) -> None:
    """Run trials until the time is spent. Each trial, and then the best settings, are added to `record` and saved."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = record["trials"]
    if trials:
        say(f"Resuming after {counted(len(trials), 'trial')}.")
    while True:
        seconds_left = 60 * settings.minutes - sum(trial["seconds"] for trial in trials)
        if seconds_left <= 0:
            break
        started = time.perf_counter()
        study = _rebuild_study(optuna, space, trials, settings.seed)
        if not trials:  # The first trial has the defaults.
            study.enqueue_trial({name: getattr(runner.settings, name) for name in space})
        trial = _run_proposal(study.ask(space), space, runner, seconds_left)
        trial.seconds = time.perf_counter() - started
        trials.append(vars(trial))
        write_record(settings.out / _RECORD, record)
        say(f"Trial {len(trials)}: {trial.describe()}")

    finished = [trial for trial in trials if trial["ending"] == "finished"]
    if not finished:
        raise TiltyardError(
            f"No trial finished within {settings.minutes:g} minutes. Raise --minutes, and repeat the command."
        )
    record["best"] = min(finished, key=lambda trial: trial["losses"][-1])["settings"]
    record["minutes"] = settings.minutes
    write_record(settings.out / _RECORD, record)


def _rebuild_study(optuna: Any, space: dict[str, Any], trials: list[dict[str, Any]], seed: int) -> Any:
    """Return an Optuna study of the recorded trials.

    It is built afresh for each trial, so that a resumed search goes on exactly as an unbroken one would.
    """
    sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=seed_of(seed, len(trials)) % 2**32)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
    for trial in trials:
        finished = trial["ending"] == "finished"
        study.add_trial(
            optuna.create_trial(
                params=trial["settings"],
                distributions=space,
                intermediate_values=dict(enumerate(trial["losses"])),
                state=optuna.trial.TrialState.COMPLETE if finished else optuna.trial.TrialState.PRUNED,
                value=trial["losses"][-1] if finished else None,
            )
        )
    return study


def _run_proposal(proposal: Any, space: dict[str, Any], runner: TrialRunner, seconds: float) -> Trial:
    """Run the trial that Optuna proposes, for at most that many seconds, and let Optuna prune it."""
    chosen = dict(proposal.params)
    if "lr" in space:
        # A round number is easier to type, but rounding may carry it out of the space.
        chosen["lr"] = min(max(rounded(chosen["lr"]), space["lr"].low), space["lr"].high)

    def should_prune(loss: float, evaluation: int) -> bool:
        proposal.report(loss, evaluation)
        return bool(proposal.should_prune())

    return runner.run(chosen, seconds, should_prune)


def _sft_command(options: dict[str, Any]) -> str:
    """Return the command line that trains with these options, into a folder of its own, and with no key in it."""
    words = ["tiltyard", "sft"]
    for name, value in (options | {"out": f"{options['out']}-again"}).items():
        if name != "overwrite":
            words += _option_words(name, value)
    return shlex.join(safe_command(words, declared=set()))


def _option_words(name: str, value: Any) -> list[str]:
    """Return one option as the words of a command line."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if name == "report_to":
        return [word for tracker in value for word in (f"--{flag}", tracker)]
    if isinstance(value, tuple) and name.endswith("_price"):
        return [f"--{flag}", ",".join(map(str, value))]
    if isinstance(value, str | Path | int | float):
        # A value that starts with a dash would be read as a flag.
        return [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
    if name == "schedule_options":
        return [f"--{flag}.{key}={option}" for key, option in value.items()]
    if value is None:
        return []
    # It was given as a Python object, so the user must put it in a file.
    return [f"--{flag}", f"{name.upper()}_FILE"]
