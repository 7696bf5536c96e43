"""`robot eval` and `robot duel`: success in the simulator, on starts that no collection has seen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.duel import run_duel
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics import wilson
from tiltyard.arena.task import SIDES, Item, Outcome, Side, Task, challenger_sides
from tiltyard.core import owned
from tiltyard.core.console import counted, progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import locked, read_record, write_bytes, write_record
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.policy.inference import Policy, policy_hash
from tiltyard.robot.settings import DuelSettings, EvalSettings, RolloutSettings
from tiltyard.robot.simulators.rollout import EpisodeStart, play, rig_of, starts_of
from tiltyard.robot.simulators.tasks import SimulatedTask, find_tasks
from tiltyard.training.job import seed_folder

_FILMS_IN_A_DUEL, _FAILED = 3, "failed"


@dataclass
class Success:
    successes: int
    episodes: int
    rate: float
    interval: tuple[float, float]
    """95%, by Wilson's method."""

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Success":
        rate = sum(outcomes) / len(outcomes)
        return cls(sum(outcomes), len(outcomes), rate, wilson(rate, len(outcomes)))


@dataclass
class EvalResult:
    out: Path
    overall: Success
    tasks: dict[str, Success]


def evaluate(policy: str | Path, **options: Any) -> EvalResult:
    """Write eval.json and GIFs of first starts and first failures. Options are `tiltyard robot eval`'s flags."""
    settings = EvalSettings.parse({"policy": policy, **options})
    player = Policy.load(settings.policy, cpu=settings.cpu, precision=settings.precision)
    rig, (found, sentences) = rig_of(player, settings.policy), _tasks([player], settings)
    out, starts = settings.out or settings.policy / "eval", starts_of(sentences, settings)
    episodes: list[dict[str, Any]] = []
    with locked(out, settings), progress("eval", len(starts)) as advance:
        owned.require_free(
            out / "eval.json", *(out / part / f"{task}.gif" for task in sentences for part in ("", _FAILED))
        )
        failures: dict[str, EpisodeStart] = {}
        for ending in play(player, rig, found, starts, settings, films=1):
            episodes.append(asdict(ending.start) | {"success": ending.success, "steps": ending.steps})
            if ending.gif:
                write_bytes(out / f"{ending.start.task}.gif", ending.gif)
            if not ending.success:
                failures.setdefault(ending.start.task, ending.start)
            advance(note=ending.start.task)
        owned.remove(*(out / _FAILED / f"{task}.gif" for task in sentences))
        for ending in play(player, rig, found, list(failures.values()), settings, films=settings.episodes):
            write_bytes(out / _FAILED / f"{ending.start.task}.gif", ending.gif)
        tasks = {task: Success.of([one["success"] for one in episodes if one["task"] == task]) for task in sentences}
        result = EvalResult(out, Success.of([one["success"] for one in episodes]), tasks)
        record = {"settings": settings.model_dump(), "result": asdict(result), "episodes": episodes}
        write_record(out / "eval.json", record)
    return result


def duel(challenger: str | Path, king: str | Path, out: str | Path, **options: Any) -> DuelResult:
    """Both policies get the same starts, sentences and noise. Options are `tiltyard robot duel`'s flags."""
    settings = DuelSettings.parse({"challenger": challenger, "king": king, "out": out, **options})
    return run_duel(RolloutTask(settings), settings.out, settings, settings.margin, overwrite=settings.overwrite)


class RolloutTask(Task):
    """Each of the challenger's trainings is a side. The king's score on a start is the mean of its own."""

    metric, bounds = "success", (0, 1)

    def __init__(self, settings: DuelSettings) -> None:
        self.settings, ours = settings, _trainings(settings.challenger, settings.seeds)
        self.folders = {side: [folder] for side, folder in zip(challenger_sides(len(ours)), ours, strict=True)}
        self.folders["king"] = _trainings(settings.king, settings.seeds)
        self.sides, self.names = list(self.folders), {side: self._name(side) for side in self.folders}
        self.policies = {
            folder: Policy.load(folder, cpu=settings.cpu, precision=settings.precision)
            for folder in chain(*self.folders.values())
        }
        self.rigs = {folder: rig_of(policy, folder) for folder, policy in self.policies.items()}
        self.tasks, sentences = _tasks([self.policies[self.folders[side][0]] for side in SIDES], settings)
        starts = starts_of(sentences, settings)
        self.starts = {start.id: start for start in starts}
        self.items = [Item(start.id, start.id, start.sentence) for start in starts]

    def identity(self, side: Side) -> str:
        names = {"max_steps", "denoise_timesteps", "blank_images", "seed", "precision"}
        code = filter(None, (task.code or task.rules for task in self.tasks.values()))
        return digest(*map(policy_hash, self.folders[side]), self._settings_of(side).model_dump(include=names), *code)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        starts, settings = [self.starts[item.id] for item in items], self._settings_of(side)
        trainings = (
            play(
                self.policies[folder], self.rigs[folder], self.tasks, starts, settings, 0 if later else _FILMS_IN_A_DUEL
            )
            for later, folder in enumerate(self.folders[side])
        )
        for endings in zip(*trainings, strict=True):
            first = endings[0]
            details: dict[str, Any] = {"steps": first.steps}
            if len(endings) > 1:
                details["seeds"] = [one.success for one in endings]
            if first.gif:
                details["picture"] = f"films/{side}-{first.start.id}.gif"
                # By whichever rank played it, and before its outcome is logged.
                owned.put(self.settings.out / details["picture"], first.gif)
            said = (
                f"{'Succeeded' if one.success else 'Had not succeeded'} after {one.steps} steps." for one in endings
            )
            yield Outcome(first.start.id, fmean(one.success for one in endings), "\n".join(said), details=details)

    def king_seeds(self, outcomes: Iterable[Outcome]) -> list[float]:
        return list(map(fmean, zip(*(one.details.get("seeds", ()) for one in outcomes), strict=True)))

    def _name(self, side: Side) -> str:
        steps = self.settings.king_timesteps and self._settings_of(side).denoise_timesteps
        return f"{self.folders[side][0]}, {counted(steps, 'sampling step')}" if steps else str(self.folders[side][0])

    def _settings_of(self, side: Side) -> DuelSettings:
        own = self.settings.king_timesteps if side == "king" else None
        return self.settings.model_copy(update={"denoise_timesteps": own or self.settings.denoise_timesteps})


def _trainings(run: Path, seeds: int) -> list[Path]:
    """A further seed that lags behind the first would drag down its side's mean."""

    def progress_of(folder: Path) -> list[Any]:
        file = folder.expanduser() / "run.json"
        return [read_record(file).get(key) for key in ("step", "steps", "hashes")] if file.exists() else []

    folders = [seed_folder(run, number) for number in range(seeds)]
    for folder in folders[1:]:
        if not (own := progress_of(folder)) or own != progress_of(run):
            fault = f"is not trained as far as {run}, or on other data" if own else "does not exist"
            raise TiltyardError(f"{folder} {fault}. Repeat that run's `robot train` with --seeds {seeds}.")
    return folders


def _tasks(policies: list[Policy], settings: RolloutSettings) -> tuple[dict[str, SimulatedTask], dict[str, list[str]]]:
    """Of two policies, the tasks and sentences that both were trained on, so that neither is favoured."""
    first, last = policies[0]._network.layout.instructions, policies[-1]._network.layout.instructions
    tasks = find_tasks(
        settings.tasks or sorted(first.keys() & last.keys(), key=list(first).index), bool(settings.tasks)
    )
    if not tasks:
        raise TiltyardError("The two policies share no task. Name some with --tasks and --instructions.")
    if settings.instructions:
        file = Instructions(settings.instructions)
        return tasks, {task: file.sentences(task) for task in tasks}
    sentences = {task: sorted(set(first.get(task, ())) & set(last.get(task, ()))) for task in tasks}
    for task in (task for task in tasks if not sentences[task]):
        whose = "the policy was" if len(policies) == 1 else "both policies were"
        raise TiltyardError(f"There is no sentence for {task} that {whose} trained on. Give some with --instructions.")
    return tasks, sentences
