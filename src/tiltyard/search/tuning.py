"""`tune`: spend some minutes choosing `sft`'s settings on validation rows, then train the winner as a plain run.

The validation rows are taken from the training rows, so the held-out rows play no part until the winner's closing duel.
Optuna proposes each trial's settings, and every trial is saved in `tune.json`, from which a search resumes. The winner
is chosen as `auto` chooses its own.
"""

import gc
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError, require
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import locked
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.methods.defaults import rounded, with_defaults
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.sft import sft_job, supervised_job
from tiltyard.search.comparison import choose_winner
from tiltyard.search.plain_command import sft_command
from tiltyard.search.record import Search, require_one_real_process
from tiltyard.search.settings import TuneSettings
from tiltyard.search.trials import Trial, TrialRunner, describe_settings
from tiltyard.search.validation import Predictions
from tiltyard.training.job import TrainResult, fit

_RECORD = "tune.json"
_LORA_RANKS = [4, 8, 16, 32, 64]
# The validation rows are chosen with a seed of their own.
_VALIDATION_SEED_OFFSET = 3
# One training row in this many is for validation. With fewer than the least, luck would choose the winner.
_ROWS_PER_VALIDATION_ROW = 5
_FEWEST_VALIDATION_ROWS = 30
_MAX_VALIDATION_ROWS_OF_ENCODER = 1000
_MAX_VALIDATION_ROWS_OF_LANGUAGE_MODEL = 200


@dataclass
class TuneResult(TrainResult):
    """The result of training the winner, with the search that found it."""

    best: dict[str, Any]
    """The settings that the search chose. It is empty if there were too few rows to choose on."""
    trials: list[Trial]
    command: str
    """The `tiltyard sft` command that trains the same model."""

    @property
    def summary(self) -> str:
        """A sentence on the search, which ends with the command."""
        finished = sum(trial.ending == "finished" for trial in self.trials)
        if finished > 1:
            return f"This was the best of {finished:,} finished trials. To train it without a search: {self.command}"
        return f"{'Only one trial' if finished else 'No trial'} finished, so nothing was compared: {self.command}"


def tune(model: str | Path, data: Any, out: str | Path, minutes: float = 10, **options: Any) -> TuneResult:
    """Search the learning rate, epochs and rank. Options are `tiltyard sft`'s flags, and one that is given is kept."""
    optuna = require("optuna", "tune")
    settings = TuneSettings.parse({"model": model, "data": data, "out": out, "minutes": minutes, **options})
    require_one_real_process("tune")
    if settings.frozen:
        raise TiltyardError("With --frozen nothing is left to search, since the head is fitted exactly. Use `sft`.")

    # 1. Prepare the data as `sft` does.
    sft_options = {name: value for name, value in settings.given().items() if name != "minutes"}
    prepared = prepare(FinetuneSettings.parse(sft_options), encode_answer_row)
    job = supervised_job("sft", prepared)  # This checks the closing duel before any time is spent.

    # 2. Search, unless an earlier search has chosen its winner.
    with locked(settings.out, settings):
        path = settings.out / _RECORD
        if (settings.out / "run.json").exists() and not (path.exists() or settings.overwrite):
            raise TiltyardError(f"{settings.out} already holds a run. Use another --out, or pass --overwrite.")
        may_change = [name for name in job.resumable_keys if name not in ("epochs", "max_steps")]
        search = Search.open(path, settings.minutes, settings, prepared.hashes, may_change, settings.overwrite)
        if "best" not in search.record:
            search.update(best=_best_settings(optuna, search, prepared, settings), minutes=settings.minutes)
            gc.collect()  # Free the trials' model before the winner's is loaded.
        elif search.trials and settings.minutes > search.record["minutes"]:
            warn("this search is closed, since it has chosen its winner. --overwrite starts again.")

    # 3. Train the winner.
    best = search.record["best"]
    trials = [_as_trial(trial) for trial in search.trials]
    command = sft_command(sft_options | best)
    if best:
        say(f"Training the winner on all {len(prepared.train):,} rows: {describe_settings(best)}.")
        job = supervised_job("sft", replace(prepared, settings=prepared.settings.changed(**best)))
    else:
        # The rows are read again, since on so few of them `sft` may freeze an encoder.
        job = sft_job(FinetuneSettings.parse(sft_options))
    job.facts |= {"trials": [vars(trial) for trial in trials], "plain_command": command}
    return TuneResult(**vars(fit(job)), best=best, trials=trials, command=command)


def _best_settings(optuna: Any, search: Search, prepared: Prepared, settings: TuneSettings) -> dict[str, Any]:
    """Set validation rows aside, run trials until the time is spent, and return the settings of the best."""
    defaults = with_defaults(prepared, "sft").settings
    trains_new_adapter = not (prepared.head or defaults.full or prepared.start.base)
    space = _search_space(optuna, settings, defaults, trains_new_adapter)

    most_rows = _MAX_VALIDATION_ROWS_OF_ENCODER if prepared.head else _MAX_VALIDATION_ROWS_OF_LANGUAGE_MODEL
    size = min(len(prepared.train) // _ROWS_PER_VALIDATION_ROW, most_rows)
    train, validation = prepared.train.hold_out(size, defaults.seed + _VALIDATION_SEED_OFFSET, prepared.split)
    if len(validation) < _FEWEST_VALIDATION_ROWS:
        warn(
            f"{counted(len(prepared.train), 'training row')} leave {len(validation)} to compare trials on, and that "
            f"takes {_FEWEST_VALIDATION_ROWS}. So nothing is searched, and the defaults are trained."
        )
        search.update(trials=[])
        return {}

    # Losses on different rows cannot be compared.
    validation_hash = digest([example.row.content for example in validation], len(train))
    if search.trials and search.record.get("validation") != validation_hash:
        warn("the trials so far were measured on other validation rows, so the search starts again.")
        search.update(trials=[])
    search.record["validation"] = validation_hash

    runner = TrialRunner(replace(prepared, settings=defaults, train=train, curve=validation))
    _run_trials(optuna, space, runner, search)
    if not search.finished:
        raise TiltyardError(
            f"No trial finished within {settings.minutes:g} minutes. Raise --minutes, and repeat the command."
        )
    return dict(_winner(search, runner)["settings"])


def _winner(search: Search, runner: TrialRunner) -> dict[str, Any]:
    """Return the trial that wins, of those that finished and did better than guessing.

    The defaults count as the cheapest candidate, so they stay unless they are clearly behind. Of the trials with a
    lower loss than theirs, that with the lowest wins unless the job's metric puts it well behind one.
    """
    by_falling_loss = sorted(search.finished, key=lambda trial: -trial["losses"][-1])
    guessing_loss = runner.guessing_loss()
    contenders = [trial for trial in by_falling_loss if trial["losses"][-1] < guessing_loss]
    if not contenders:
        lowest = by_falling_loss[-1]["losses"][-1]
        raise TiltyardError(
            f"No trial did better than guessing: the best has a validation loss of {lowest:.4g}, against "
            f"{guessing_loss:.4g}. Check the rows with `tiltyard inspect`, or raise --minutes and repeat the command."
        )
    defaults = search.trials[0]
    if defaults in contenders:
        contenders = contenders[contenders.index(defaults) :]
    measurements = [
        runner.validation.measure(Predictions(**trial["predictions"]), size=1 if trial is defaults else 2)
        for trial in contenders
    ]
    return contenders[choose_winner(measurements, runner.validation.scorer)]


def _as_trial(recorded: dict[str, Any]) -> Trial:
    """Return a recorded trial without its answers to the validation rows."""
    return Trial(**{name: value for name, value in recorded.items() if name != "predictions"})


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


def _run_trials(optuna: Any, space: dict[str, Any], runner: TrialRunner, search: Search) -> None:
    """Run trials until the time is spent, and record each."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if search.trials:
        say(f"Resuming after {counted(len(search.trials), 'trial')}.")
    while search.seconds_left > 0:
        study = _rebuild_study(optuna, space, search.trials, runner.settings.seed)
        if not search.trials:  # The first trial has the defaults.
            study.enqueue_trial({name: getattr(runner.settings, name) for name in space})
        trial = search.run_trial(partial(_run_proposal, study.ask(space), space, runner, search.seconds_left))
        say(f"Trial {len(search.trials)}: {_as_trial(trial).describe()}")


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


def _run_proposal(proposal: Any, space: dict[str, Any], runner: TrialRunner, seconds: float) -> dict[str, Any]:
    """Run the trial that Optuna proposes, for at most that many seconds, and let Optuna prune it."""
    chosen = dict(proposal.params)
    if "lr" in space:
        # A round number is easier to type, but rounding may carry it out of the space.
        chosen["lr"] = min(max(rounded(chosen["lr"]), space["lr"].low), space["lr"].high)

    def should_prune(loss: float, evaluation: int) -> bool:
        proposal.report(loss, evaluation)
        return bool(proposal.should_prune())

    trial = runner.run(chosen, seconds, should_prune)
    return vars(trial) | ({"predictions": runner.predictions().record()} if trial.ending == "finished" else {})
