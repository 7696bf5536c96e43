"""The commands of the chess challenge."""

from typing import Annotated

from cyclopts import App

from tiltyard import chess
from tiltyard.chess.settings import DuelSettings, EvalSettings, PlaySettings, TrainSettings
from tiltyard.cli.output import FLAGS, NOT_WON, Json, given, report_line, show, show_training

app = App(name="chess", help="Train, measure, duel and play a chess model of under a million parameters.")


@app.command(sort_key=0)
def train(*, settings: Annotated[TrainSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train a player from nothing, and save it as a challenge entry."""
    show_training(chess.train(**given(settings)), json)


@app.command(name="eval", sort_key=1)
def evaluate(*, settings: Annotated[EvalSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Measure legal moves, agreement with humans, and strength."""
    result = chess.evaluate(**given(settings))
    show(result, json, result.lines())


@app.command(sort_key=2)
def duel(*, settings: Annotated[DuelSettings, FLAGS], json: Json = False) -> int:
    """Play two models from the same openings, with colours swapped. Exits 0 for go, else 2."""
    result = chess.duel(**settings.given())
    show(result, json, [result.summary, *result.lines(), report_line(result.out)])
    return 0 if result.verdict == "go" else NOT_WON


@app.command(sort_key=3)
def play(*, settings: Annotated[PlaySettings | None, FLAGS] = None) -> None:
    """Play a game in the terminal, or serve a chess GUI."""
    chess.play(**given(settings))
