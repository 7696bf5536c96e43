"""Lichess's puzzles: the share that a model solves, and the rating that this implies."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from random import Random

import chess
import numpy as np
import zstandard
from scipy.optimize import brentq
from scipy.special import expit

from tiltyard.chess.playing.match import board_from
from tiltyard.chess.playing.player import Player
from tiltyard.core.console import progress, say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.dropped import Dropped
from tiltyard.data.files.records import Record, column_key, limited_lines
from tiltyard.data.files.sources import read_file
from tiltyard.data.files.tables import read_delimited

_COLUMNS, _BAND, _SLOPE = ("fen", "moves", "rating"), 500, math.log(10) / 400


@dataclass
class Puzzle:
    board: chess.Board
    moves: list[chess.Move]
    """The opponent's first, and then in turns."""
    rating: float


@dataclass
class Band:
    lowest: int
    puzzles: int
    solved: float


@dataclass
class PuzzleRates:
    puzzles: int
    solved: float
    bands: list[Band]
    rating: float | None
    """None, here and in the interval, when all the puzzles or none were solved."""
    interval: tuple[float | None, float | None]

    def lines(self) -> Iterator[str]:
        fit = (
            "{:.0f} (95% interval {:.0f} to {:.0f})".format(self.rating, *self.interval) if self.rating else "unbounded"
        )
        yield f"Solved {self.solved:.1%} of {self.puzzles:,} puzzles. Puzzle rating {fit}."
        for band in self.bands:
            yield f"  rated {band.lowest:>4} to {band.lowest + _BAND - 1:>4}{band.solved:>8.1%} of {band.puzzles:,}"


def read_puzzles(path: Path, limit: int) -> list[Puzzle]:
    dropped, puzzles, path = Dropped(), [], path.expanduser()
    if not path.is_file():
        raise TiltyardError(f"--puzzles: {path} is not a file. Give Lichess's puzzle CSV.")
    for number, record in enumerate(_records(path, limit, dropped)):
        if number == limit:
            say(f"Only the first {limit:,} puzzles are read. Raise --max-puzzles for more.")
            break
        try:
            puzzles.append(_puzzle(record))
        except ValueError as error:
            dropped.add("as broken", f"{record.where}: {first_line(error)}")
    if not puzzles:
        reasons = "".join(f"Dropped {line}. " for line in dropped.lines())
        raise TiltyardError(f"{path} holds no puzzle. {reasons}It needs a header with FEN, Moves and Rating.")
    dropped.report()
    return puzzles


def _records(path: Path, limit: int, dropped: Dropped) -> Iterator[Record]:
    if path.suffix.lower() != ".zst":
        return read_file(path, _COLUMNS, dropped=dropped)
    try:  # Lichess publishes millions of them so.
        with zstandard.open(path, "rt", encoding="utf-8-sig") as file:
            lines = islice(limited_lines(file, path), 2 * limit + 9)
            return read_delimited(io.StringIO("".join(lines)), str(path), _COLUMNS, dropped)
    except (ValueError, zstandard.ZstdError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Fetch it again.") from error


def _puzzle(record: Record) -> Puzzle:
    fields = {column_key(name): str(value).strip() for name, value in record.fields.items() if value is not None}
    if record.fault or (missing := [name for name in _COLUMNS if not fields.get(name)]):
        raise ValueError(record.fault or f"it has no {missing[0]}")
    board = board_from(fields["fen"])
    played = board.copy()
    moves = [played.push_uci(word) for word in fields["moves"].lower().split()]
    if len(moves) % 2 or not all(moves):
        raise ValueError("its moves must be the opponent's and the solver's in turns, ending with the solver's")
    written = re.sub(r"^(\d)[.,'\s](\d{3})$", r"\1\2", fields["rating"])  # No rating is as low as 1.470.
    if not written.replace(".", "", 1).isdecimal() or not (rating := float(written)) < 5000:
        raise ValueError(f"{fields['rating'][:20]!r} is no rating")
    return Puzzle(board, moves, rating)


def solves(player: Player, puzzle: Puzzle) -> bool:
    """Every move must be right at the first attempt. As on Lichess, any mate is right."""
    board = puzzle.board.copy()
    for theirs, right in zip(puzzle.moves[::2], puzzle.moves[1::2], strict=True):
        board.push(theirs)
        attempt = next(iter(player.attempts(board, Random(0))), None)
        if not (move := next((move for move in board.legal_moves if move.uci() == attempt), None)):
            return False
        board.push(move)
        if move != right:
            return board.is_checkmate()
    return True


def fitted(ratings: Sequence[float], solved: Sequence[bool]) -> tuple[float | None, tuple[float | None, float | None]]:
    """The rating at which Elo's curve expects as many to be solved as were, which is also the likeliest one.

    A model's own curve is flatter than Elo's, so the interval comes from the residuals and not from the curve.
    """
    if len(set(solved)) < 2:
        return None, (None, None)
    hard, right = np.array(ratings), np.array(solved, float)
    rating = float(brentq(lambda own: (right - expit(_SLOPE * (own - hard))).sum(), -1e4, 2e4))
    expected = expit(_SLOPE * (rating - hard))
    error = float(np.linalg.norm(right - expected) / (_SLOPE * (expected * (1 - expected)).sum()))
    return rating, (rating - 1.96 * error, rating + 1.96 * error)


def puzzle_rates(player: Player, puzzles: Sequence[Puzzle]) -> PuzzleRates:
    solved = []
    with progress("puzzles", len(puzzles)) as advance:
        for puzzle in puzzles:
            solved.append(solves(player, puzzle))
            advance()
    ratings = [puzzle.rating for puzzle in puzzles]
    grouped = groupby(sorted(zip(ratings, solved, strict=True)), lambda pair: int(pair[0] // _BAND * _BAND))
    results = {lowest: [right for _, right in pairs] for lowest, pairs in grouped}
    bands = [Band(lowest, len(some), sum(some) / len(some)) for lowest, some in results.items()]
    return PuzzleRates(len(puzzles), sum(solved) / len(solved), bands, *fitted(ratings, solved))
