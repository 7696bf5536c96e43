"""One game between any two players, and what a match's score says in Elo."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import chess

from tiltyard.chess.playing.opponents import Opponent, random_move
from tiltyard.chess.playing.player import Player
from tiltyard.core.errors import TiltyardError, first_line

MAX_PLIES = 200


@dataclass
class Game:
    board: chess.Board
    score: float = 0.5
    """White's."""
    ending: str = ""
    stuck: Counter[chess.Color] = field(default_factory=Counter)
    """For each colour, the turns on which every attempt was illegal."""

    @property
    def result(self) -> str:
        return {1: "1-0", 0.5: "1/2-1/2", 0: "0-1"}[self.score]


def board_after(moves: Sequence[chess.Move]) -> chess.Board:
    board = chess.Board()
    for move in moves:
        board.push(move)
    return board


def board_from(fen: str | None) -> chess.Board:
    """Raises ValueError for a position that the rules do not allow. Rights to castle that cannot hold are dropped."""
    board = chess.Board(chess.STARTING_FEN if fen is None else fen)
    board.castling_rights = board.clean_castling_rights()
    if faults := board.status():
        raise ValueError(f"it is no legal position ({str(faults.name).lower().replace('_', ' ').replace('|', ', ')})")
    return board


def start_for(player: Player, fen: str | None) -> chess.Board:
    try:
        board = board_from(fen)
    except ValueError as error:
        raise TiltyardError(f"--fen: {first_line(error)}. Give a whole FEN, in quotes.") from error
    player.require_start(board)
    return board


def random_opening(plies: int, random: Random) -> tuple[chess.Move, ...]:
    board = chess.Board()
    while board.ply() < plies and not ending(board):
        board.push(random_move(board, random))
    return tuple(board.move_stack)


def ending(board: chess.Board) -> str:
    """Why the game is over, if it is. Draws that a player could claim are taken as claimed."""
    if outcome := board.outcome():
        return outcome.termination.name.lower().replace("_", " ")
    return "repetition" if board.is_repetition() else "fifty moves" if board.is_fifty_moves() else ""


def play_game(
    white: Player | Opponent, black: Player | Opponent, start: chess.Board, random: Random, on_illegal: str
) -> Game:
    game = Game(board := start.copy())
    while not ending(board) and len(board.move_stack) < MAX_PLIES:
        mover = white if board.turn else black
        move = mover(board, random) if callable(mover) else mover.move(board, random)[0]
        game.stuck[board.turn] += move is None
        if move is None and on_illegal == "forfeit":
            game.score, game.ending = float(not board.turn), "three illegal attempts"
            return game
        board.push(move or random_move(board, random))
    game.score = float(not board.turn) if board.is_checkmate() else 0.5
    game.ending = ending(board) or f"{MAX_PLIES} plies"
    return game


def elo(score: float | None) -> float | None:
    """The lead in rating at which this mean score is expected. A score of 0 or 1 puts no bound on it, which is None."""
    return 400 * math.log10(score / (1 - score)) if score is not None and 1e-9 < score < 1 - 1e-9 else None


def in_elo(lead: float | None, interval: Sequence[float | None]) -> str:
    low, high = ("unbounded" if end is None else f"{end:+.0f}" for end in interval)
    return f"Elo difference {'unbounded' if lead is None else f'{lead:+.0f}'} (95% interval {low} to {high})"
