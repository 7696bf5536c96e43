"""The commands that record, train and try a robot's policy."""

from typing import Annotated, Any

from cyclopts import App

from tiltyard import robot
from tiltyard.cli.output import FLAGS, Json, given, show, show_duel
from tiltyard.core.console import counted
from tiltyard.robot.settings import CollectSettings, DuelSettings, EvalSettings, TrainSettings

_TRUTHS = dict.fromkeys(("true", "1", "t", "y", "yes"), "true") | dict.fromkeys(("false", "0", "f", "n", "no"), "false")
app = App(name="robot", help="Train a robot's policy on demonstrations, and try it in a simulator.")


@app.command(sort_key=0)
def collect(*, settings: Annotated[CollectSettings, FLAGS], json: Json = False) -> None:
    """Record a simulator's scripted experts as RGB-D stores."""
    result = robot.collect(**settings.given())
    show(
        result,
        json,
        [f"Wrote {counted(rows, 'row')} to {result.out / name}.zarr." for name, rows in result.rows.items()],
    )


@app.command(sort_key=1)
def train(*, settings: Annotated[TrainSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train a policy on a zarr store or LeRobot data. Flags may also be spelt as in `--use_ema true`."""
    result = robot.train(**given(settings))
    lines = [
        f"{task}: {'  '.join(f'{name} {value:.4f}' for name, value in figures.items() if name != 'loss')}"
        for task, figures in result.validation.items()
    ]
    if result.steps:
        lines.append(f"Trained {result.steps:,} steps into {result.out}. The last loss was {result.loss:.4f}.")
        lines += result.duel.lines() if result.duel else []
        lines.append(f"Report: {result.out / 'report.html'}")
    show(result, json, lines)


@app.command(name="eval", sort_key=2)
def evaluate(*, settings: Annotated[EvalSettings, FLAGS], json: Json = False) -> None:
    """Run a policy in closed loop, and save a GIF of each task."""
    result = robot.evaluate(**settings.given())
    lines = [_success(name, found) for name, found in (result.tasks | {"all": result.overall}).items()]
    show(result, json, [*lines, f"GIFs: {result.out}"])


@app.command(sort_key=3)
def duel(*, settings: Annotated[DuelSettings, FLAGS], json: Json = False) -> int:
    """Decide whether a policy succeeds more often than the king. Exits 0 for go, else 2."""
    return show_duel(robot.duel(**settings.given()), json)


def respelled(words: list[str]) -> list[str]:
    """3DFA's launch scripts write `--use_ema true`, where the parser wants `--use-ema=true`."""
    fields, spelled = TrainSettings.model_fields, [""]
    for word in words:
        before = fields.get(spelled[-1].removeprefix("--").replace("-", "_"))
        if spelled[-1].startswith("--") and before and before.annotation is bool and word.lower() in _TRUTHS:
            spelled[-1] += f"={_TRUTHS[word.lower()]}"
        else:
            flag, equals, value = word.partition("=")
            spelled.append(flag.replace("_", "-") + equals + value if word.startswith("--") else word)
    return spelled[1:]


def _success(name: str, found: Any) -> str:
    low, high = found.interval
    return f"{name}: {found.successes} of {found.episodes}, {found.rate:.0%} (95% interval {low:.0%} to {high:.0%})"
