"""`robot eval` and `robot duel`: success in the simulator, on starts that no collection has seen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.duel import run_duel
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.paired import wilson
from tiltyard.arena.task import SIDES, Item, Outcome, Side, Task, challenger_sides
from tiltyard.core import safe_files
from tiltyard.core.console import counted, progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import locked, read_record, write_bytes, write_record
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.policy.inference import Policy
from tiltyard.robot.policy.saving import policy_hash
from tiltyard.robot.settings import DuelSettings, EvalSettings, RolloutSettings
from tiltyard.robot.simulators.rollout import EpisodeStart, RolloutResult, list_starts, rig_of, roll_out
from tiltyard.robot.simulators.tasks import SimulatedTask, find_tasks
from tiltyard.training.job import seed_folder

_GIFS_IN_A_DUEL = 3  # For each task and side.
# A side's stored outcomes are reused only while these are the same.
_HASHED_SETTINGS = {"max_steps", "denoise_timesteps", "blank_images", "seed", "precision"}


@dataclass
class Success:
    """How many of some episodes succeeded."""

    successes: int
    episodes: int
    rate: float
    interval: tuple[float, float]
    """The rate's 95% interval, by Wilson's method."""

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Success":
        """Count the successes among some episodes."""
        rate = sum(outcomes) / len(outcomes)
        return cls(sum(outcomes), len(outcomes), rate, wilson(rate, len(outcomes)))


@dataclass
class EvalResult:
    """What `evaluate` returns: the success over all tasks, and on each."""

    out: Path
    overall: Success
    tasks: dict[str, Success]


def evaluate(policy: str | Path, **options: Any) -> EvalResult:
    """Run a policy in the simulator. Options are `tiltyard robot eval`'s flags.

    It writes eval.json, and a GIF of each task's first start and of its first failure.
    """
    settings = EvalSettings.parse({"policy": policy, **options})
    loaded = Policy.load(settings.policy, cpu=settings.cpu, precision=settings.precision)
    rig = rig_of(loaded, settings.policy)
    tasks, sentences = _tasks_and_sentences([loaded], settings)
    starts = list_starts(sentences, settings)
    out = settings.out or settings.policy / "eval"
    first_gifs = {task: out / f"{task}.gif" for task in tasks}
    failure_gifs = {task: out / "failed" / f"{task}.gif" for task in tasks}

    with locked(out, settings), progress("eval", len(starts)) as advance:
        safe_files.require_free(out / "eval.json", *first_gifs.values(), *failure_gifs.values())
        episodes: list[dict[str, Any]] = []
        first_failures: dict[str, EpisodeStart] = {}
        for rollout in roll_out(loaded, rig, tasks, starts, settings, gifs=1):
            episodes.append(asdict(rollout.start) | {"success": rollout.success, "steps": rollout.steps})
            if rollout.gif:
                write_bytes(first_gifs[rollout.start.task], rollout.gif)
            if not rollout.success:
                first_failures.setdefault(rollout.start.task, rollout.start)
            advance(note=rollout.start.task)

        # An episode repeats exactly, so the failures are run again to record them.
        safe_files.remove(*failure_gifs.values())
        for rollout in roll_out(loaded, rig, tasks, list(first_failures.values()), settings, gifs=settings.episodes):
            write_bytes(failure_gifs[rollout.start.task], rollout.gif)

        by_task = {
            task: Success.of([episode["success"] for episode in episodes if episode["task"] == task]) for task in tasks
        }
        result = EvalResult(out, Success.of([episode["success"] for episode in episodes]), by_task)
        record = {"settings": settings.model_dump(), "result": asdict(result), "episodes": episodes}
        write_record(out / "eval.json", record)
    return result


def duel(challenger: str | Path, king: str | Path, out: str | Path, **options: Any) -> DuelResult:
    """Duel two policies on the same starts, sentences and noise. Options are `tiltyard robot duel`'s flags."""
    settings = DuelSettings.parse({"challenger": challenger, "king": king, "out": out, **options})
    return run_duel(RolloutTask(settings), settings.out, settings, settings.margin, overwrite=settings.overwrite)


class RolloutTask(Task):
    """Scores each start by whether the policy succeeds from it.

    With --seeds, each of the challenger's trainings is a side, and the king's score is the mean over its trainings.
    The sides are the same trainings only if every pair of them has the same configuration and weights, byte for byte.
    """

    metric = "success"
    bounds = (0, 1)

    def __init__(self, settings: DuelSettings) -> None:
        self.settings = settings
        challengers = zip(
            challenger_sides(settings.seeds), _seed_folders(settings.challenger, settings.seeds), strict=True
        )
        self.folders = {side: [folder] for side, folder in challengers}
        self.folders["king"] = _seed_folders(settings.king, settings.seeds)
        self.sides = list(self.folders)
        self.names = {side: self._name(side) for side in self.sides}
        self.policies = {
            folder: Policy.load(folder, cpu=settings.cpu, precision=settings.precision)
            for folder in chain.from_iterable(self.folders.values())
        }
        self.rigs = {folder: rig_of(policy, folder) for folder, policy in self.policies.items()}
        self.hashes = {folder: policy_hash(folder) for folder in self.policies}
        challenger_hashes = [self.hashes[self.folders[side][0]] for side in challenger_sides(settings.seeds)]
        self.same_trainings = challenger_hashes == [self.hashes[folder] for folder in self.folders["king"]]
        first_policies = [self.policies[self.folders[side][0]] for side in SIDES]
        self.tasks, sentences = _tasks_and_sentences(first_policies, settings)
        starts = list_starts(sentences, settings)
        self.starts = {start.id: start for start in starts}
        self.items = [Item(start.id, start.id, start.sentence) for start in starts]
        if len(self.tasks) > 1:  # A gain on the whole must not hide a task that is lost.
            self.slices = {start.id: start.task for start in starts}

    def identity(self, side: Side) -> str:
        policies = [self.hashes[folder] for folder in self.folders[side]]
        environments = [task.code or task.variant for task in self.tasks.values() if task.code or task.variant]
        return digest(*policies, self._settings_of(side).model_dump(include=_HASHED_SETTINGS), *environments)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        starts = [self.starts[item.id] for item in items]
        settings = self._settings_of(side)
        by_training = []
        for index, folder in enumerate(self.folders[side]):
            gifs = _GIFS_IN_A_DUEL if index == 0 else 0
            by_training.append(roll_out(self.policies[folder], self.rigs[folder], self.tasks, starts, settings, gifs))
        for rollouts in zip(*by_training, strict=True):
            yield self._outcome(side, rollouts)

    def king_seeds(self, outcomes: Iterable[Outcome]) -> list[float]:
        """Return the success rate of each of the king's trainings, or nothing if it has only one."""
        by_start = [outcome.details.get("seeds", ()) for outcome in outcomes]
        return [fmean(successes) for successes in zip(*by_start, strict=True)]

    def _outcome(self, side: Side, rollouts: Sequence[RolloutResult]) -> Outcome:
        """Combine the rollouts of a side's trainings from one start."""
        first = rollouts[0]
        successes = [rollout.success for rollout in rollouts]
        details: dict[str, Any] = {"steps": first.steps}
        if len(rollouts) > 1:
            details["seeds"] = successes
        if first.gif:
            # Whichever rank ran the episode writes its GIF, before the outcome is logged.
            details["picture"] = f"films/{side}-{first.start.id}.gif"
            safe_files.put(self.settings.out / details["picture"], first.gif)
        summary = "\n".join(
            f"{'Succeeded' if rollout.success else 'Had not succeeded'} after {rollout.steps} steps."
            for rollout in rollouts
        )
        return Outcome(first.start.id, fmean(successes), summary, details=details)

    def _name(self, side: Side) -> str:
        """Return a side's folder, with its sampling steps if those may be all that tells the sides apart."""
        folder = self.folders[side][0]
        steps = self._settings_of(side).denoise_timesteps
        if self.settings.king_timesteps and steps:
            return f"{folder}, {counted(steps, 'sampling step')}"
        return str(folder)

    def _settings_of(self, side: Side) -> DuelSettings:
        if side == "king" and self.settings.king_timesteps:
            return self.settings.model_copy(update={"denoise_timesteps": self.settings.king_timesteps})
        return self.settings


def _seed_folders(run: Path, seeds: int) -> list[Path]:
    """Return the folders of a run's trainings. One that lags behind the first is refused: it would lower the mean."""

    def progress_of(folder: Path) -> list[Any] | None:
        path = folder.expanduser() / "run.json"
        if not path.exists():
            return None
        record = read_record(path)
        return [record.get(key) for key in ("step", "steps", "hashes")]

    folders = [seed_folder(run, index) for index in range(seeds)]
    for folder in folders[1:]:
        reached = progress_of(folder)
        if not reached or reached != progress_of(run):
            fault = f"is not trained as far as {run}, or on other data" if reached else "does not exist"
            raise TiltyardError(f"{folder} {fault}. Repeat that run's `robot train` with --seeds {seeds}.")
    return folders


def _tasks_and_sentences(
    policies: list[Policy], settings: RolloutSettings
) -> tuple[dict[str, SimulatedTask], dict[str, list[str]]]:
    """Return the tasks to run and the sentences of each, for one policy or two.

    By default they are those that both policies were trained on, so that neither is favoured.
    """
    first = policies[0]._network.layout.instructions
    last = policies[-1]._network.layout.instructions
    if settings.tasks:
        tasks = find_tasks(settings.tasks)
    else:
        tasks = find_tasks([task for task in first if task in last], allow_import=False)
    if not tasks:
        cause = "The two policies share no task" if len(policies) > 1 else "The policy knows no simulator's task"
        raise TiltyardError(f"{cause}. Name some with --tasks and --instructions.")
    if settings.instructions:
        instructions = Instructions(settings.instructions)
        return tasks, {task: instructions.sentences(task) for task in tasks}

    sentences = {task: sorted(set(first.get(task, ())) & set(last.get(task, ()))) for task in tasks}
    for task, shared in sentences.items():
        if not shared:
            whose = "the policy was" if len(policies) == 1 else "both policies were"
            raise TiltyardError(
                f"There is no sentence for {task} that {whose} trained on. Give some with --instructions."
            )
    return tasks, sentences
