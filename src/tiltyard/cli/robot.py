"""The commands that record, train and try a robot's policy."""

from typing import Annotated, Any

from cyclopts import App

from tiltyard import robot
from tiltyard.cli.output import FLAGS, Json, given, report_line, show, show_duel
from tiltyard.core.console import counted
from tiltyard.robot.settings import CollectSettings, DuelSettings, EvalSettings, TrainSettings

_TRUE_WORDS = ("true", "1", "t", "y", "yes")
_FALSE_WORDS = ("false", "0", "f", "n", "no")
app = App(name="robot", help="Train a robot's policy on demonstrations, and try it in a simulator.")


@app.command(sort_key=0)
def collect(*, settings: Annotated[CollectSettings, FLAGS], json: Json = False) -> None:
    """Record a simulator's scripted experts as RGB-D stores, or as a LeRobot data set."""
    result = robot.collect(**settings.given())
    lines = [f"Wrote {counted(rows, 'row')} to {result.out / split}.zarr." for split, rows in result.rows.items()]
    if settings.drives_joints:
        episodes = counted(sum(result.episodes.values()), "episode")
        lines = [f"Wrote {episodes} with {counted(result.rows['train'], 'frame')} to {result.out}."]
    show(result, json, lines)


@app.command(sort_key=1)
def train(*, settings: Annotated[TrainSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train a policy on a zarr store or LeRobot data. Flags may also be spelt as in `--use_ema true`."""
    result = robot.train(**given(settings))
    lines = []
    for task, metrics in result.validation.items():
        values = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "loss")
        lines.append(f"{task}: {values}")
    if result.steps:
        lines.append(f"Trained {result.steps:,} steps into {result.out}. The last loss was {result.loss:.4f}.")
        if result.duel:
            lines += result.duel.lines()
        lines.append(report_line(result.out))
    show(result, json, lines)


@app.command(name="eval", sort_key=2)
def evaluate(*, settings: Annotated[EvalSettings, FLAGS], json: Json = False) -> None:
    """Run a policy in closed loop, and save a GIF of each task."""
    result = robot.evaluate(**settings.given())
    by_task = result.tasks | {"all": result.overall}
    lines = [_success_line(task, success) for task, success in by_task.items()]
    show(result, json, [*lines, f"GIFs: {result.out}"])


@app.command(sort_key=3)
def duel(*, settings: Annotated[DuelSettings, FLAGS], json: Json = False) -> int:
    """Decide whether a policy succeeds more often than the king. Exits 0 for go, else 2."""
    return show_duel(robot.duel(**settings.given()), json)


def normalise_flags(words: list[str]) -> list[str]:
    """Rewrite flags as the parser wants them: `--use_ema true`, as in 3DFA's scripts, becomes `--use-ema=true`."""
    rewritten: list[str] = []
    for word in words:
        follows_boolean_flag = bool(rewritten) and _is_boolean_flag(rewritten[-1])
        if follows_boolean_flag and word.lower() in _TRUE_WORDS:
            rewritten[-1] += "=true"
        elif follows_boolean_flag and word.lower() in _FALSE_WORDS:
            rewritten[-1] += "=false"
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            rewritten.append(flag.replace("_", "-") + equals + value)
        else:
            rewritten.append(word)
    return rewritten


def _is_boolean_flag(word: str) -> bool:
    field = TrainSettings.model_fields.get(word.removeprefix("--").replace("-", "_"))
    return word.startswith("--") and field is not None and field.annotation is bool


def _success_line(task: str, success: Any) -> str:
    low, high = success.interval
    count = f"{success.successes} of {success.episodes}"
    return f"{task}: {count}, {success.rate:.0%} (95% interval {low:.0%} to {high:.0%})"
