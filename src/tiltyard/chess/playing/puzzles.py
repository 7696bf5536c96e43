"""Lichess's puzzles: reading them, the share that a model solves, and the rating that this implies."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean

import chess
import numpy as np
import zstandard
from scipy.optimize import brentq
from scipy.special import expit

from tiltyard.chess.playing.match import board_from_fen
from tiltyard.chess.playing.player import Player
from tiltyard.core.console import progress, say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.files.records import Record, column_key, limited_lines
from tiltyard.data.files.sources import read_file
from tiltyard.data.files.tables import read_delimited
from tiltyard.data.read_report import ReadReport

_COLUMNS = ("fen", "moves", "rating")
_MAX_RATING = 5000
_BAND_WIDTH = 500
# Elo's curve expects a score of sigmoid(this * lead in rating).
_ELO_SLOPE = math.log(10) / 400
_Z_95 = 1.96


@dataclass
class Puzzle:
    """A position, and the line that solves it."""

    board: chess.Board
    moves: list[chess.Move]
    """The opponent's first, and then in turns."""
    rating: float


@dataclass
class Band:
    """The puzzles of 500 rating points from `lowest` up: how many there were, and the share solved."""

    lowest: int
    puzzles: int
    solved: float


@dataclass
class PuzzleRates:
    """The share of puzzles that a model solved, in all and by band, and its puzzle rating."""

    puzzles: int
    solved: float
    bands: list[Band]
    rating: float | None
    """None, here and in the interval, when all the puzzles or none were solved."""
    interval: tuple[float | None, float | None]

    def lines(self) -> Iterator[str]:
        """Yield the lines that the command prints."""
        low, high = self.interval
        rating = f"{self.rating:.0f} (95% interval {low:.0f} to {high:.0f})" if self.rating else "unbounded"
        yield f"Solved {self.solved:.1%} of {self.puzzles:,} puzzles. Puzzle rating {rating}."
        for band in self.bands:
            highest = band.lowest + _BAND_WIDTH - 1
            yield f"  rated {band.lowest:>4} to {highest:>4}{band.solved:>8.1%} of {band.puzzles:,}"


def read_puzzles(path: Path, limit: int) -> list[Puzzle]:
    """Return the puzzles in the first `limit` rows of Lichess's CSV, and report the broken ones."""
    path = path.expanduser()
    if not path.is_file():
        raise TiltyardError(f"--puzzles: {path} is not a file. Give Lichess's puzzle CSV.")
    dropped = ReadReport()
    puzzles = []
    for number, record in enumerate(_read_records(path, limit, dropped)):
        if number == limit:
            say(f"Only the first {limit:,} puzzles are read. Raise --max-puzzles for more.")
            break
        try:
            puzzles.append(_parse_puzzle(record))
        except ValueError as error:
            dropped.add("as broken", f"{record.where}: {first_line(error)}")
    if not puzzles:
        reasons = "".join(f"Dropped {line}. " for line in dropped.lines())
        raise TiltyardError(f"{path} holds no puzzle. {reasons}It needs a header with FEN, Moves and Rating.")
    dropped.report()
    return puzzles


def _read_records(path: Path, limit: int, dropped: ReadReport) -> Iterator[Record]:
    if path.suffix.lower() != ".zst":
        return read_file(path, _COLUMNS, dropped=dropped)
    # Lichess publishes millions of puzzles as .zst, so only the start is read, with room for a header and blank lines.
    try:
        with zstandard.open(path, "rt", encoding="utf-8-sig") as file:
            lines = islice(limited_lines(file, path), 2 * limit + 9)
            return read_delimited(io.StringIO("".join(lines)), str(path), _COLUMNS, dropped)
    except (ValueError, zstandard.ZstdError) as error:
        raise TiltyardError(f"{path} cannot be read: {first_line(error)}. Fetch it again.") from error


def _parse_puzzle(record: Record) -> Puzzle:
    """Return a row's puzzle. Raises ValueError for a broken one."""
    if record.fault:
        raise ValueError(record.fault)
    fields = {column_key(name): str(value).strip() for name, value in record.fields.items() if value is not None}
    for name in _COLUMNS:
        if not fields.get(name):
            raise ValueError(f"it has no {name}")

    board = board_from_fen(fields["fen"])
    replayed = board.copy()
    moves = [replayed.push_uci(word) for word in fields["moves"].lower().split()]
    if len(moves) % 2 or not all(moves):
        raise ValueError("its moves must be the opponent's and the solver's in turns, ending with the solver's")

    # No rating is as low as 1.470, so such a mark groups thousands.
    rating = re.sub(r"^(\d)[.,'\s](\d{3})$", r"\1\2", fields["rating"])
    if not rating.replace(".", "", 1).isdecimal() or float(rating) >= _MAX_RATING:
        raise ValueError(f"{fields['rating'][:20]!r} is no rating")
    return Puzzle(board, moves, float(rating))


def solves(player: Player, puzzle: Puzzle) -> bool:
    """Return whether every move of the model's is right at the first attempt. As on Lichess, any mate is right."""
    board = puzzle.board.copy()
    for opponents_move, solution in zip(puzzle.moves[::2], puzzle.moves[1::2], strict=True):
        board.push(opponents_move)
        attempt = next(iter(player.attempts(board, Random(0))), None)
        move = next((move for move in board.legal_moves if move.uci() == attempt), None)
        if not move:
            return False
        board.push(move)
        if move != solution:
            return board.is_checkmate()
    return True


def fit_rating(
    ratings: Sequence[float], solved: Sequence[bool]
) -> tuple[float | None, tuple[float | None, float | None]]:
    """Return the maximum-likelihood rating and its 95% interval, from the puzzles' ratings and which were solved.

    That is the rating at which Elo's curve expects as many to be solved as were. A model's own curve is flatter than
    Elo's, so the interval comes from the residuals and not from the curve.
    """
    if len(set(solved)) < 2:
        return None, (None, None)
    difficulties = np.array(ratings)
    outcomes = np.array(solved, float)

    def solved_beyond_expected(rating: float) -> float:
        return float((outcomes - expit(_ELO_SLOPE * (rating - difficulties))).sum())

    rating = float(brentq(solved_beyond_expected, -1e4, 2e4))
    expected = expit(_ELO_SLOPE * (rating - difficulties))
    standard_error = float(np.linalg.norm(outcomes - expected) / (_ELO_SLOPE * (expected * (1 - expected)).sum()))
    return rating, (rating - _Z_95 * standard_error, rating + _Z_95 * standard_error)


def puzzle_rates(player: Player, puzzles: Sequence[Puzzle]) -> PuzzleRates:
    """Have the model try every puzzle, and return its results."""
    solved = []
    solved_by_band = defaultdict(list)
    with progress("puzzles", len(puzzles)) as advance:
        for puzzle in puzzles:
            is_solved = solves(player, puzzle)
            solved.append(is_solved)
            solved_by_band[int(puzzle.rating // _BAND_WIDTH * _BAND_WIDTH)].append(is_solved)
            advance()
    bands = [Band(lowest, len(results), fmean(results)) for lowest, results in sorted(solved_by_band.items())]
    rating, interval = fit_rating([puzzle.rating for puzzle in puzzles], solved)
    return PuzzleRates(len(puzzles), fmean(solved), bands, rating, interval)
