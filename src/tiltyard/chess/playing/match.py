"""What every kind of match needs: a starting position, one game between two players, and a score in Elo."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import chess

from tiltyard.chess.playing.opponents import Opponent, random_move
from tiltyard.chess.playing.player import Player
from tiltyard.core.errors import TiltyardError, first_line

# A game that lasts this long is a draw.
MAX_PLIES = 200


@dataclass
class Game:
    """A game that has been played."""

    board: chess.Board
    """The final position, with the moves that led to it."""
    score: float = 0.5
    """White's points: 1, 0.5 or 0."""
    ending: str = ""
    """Why it ended, such as "checkmate"."""
    failed_turns: Counter[chess.Color] = field(default_factory=Counter)
    """For each colour, the turns on which every attempt was illegal."""

    @property
    def result(self) -> str:
        """The result as PGN writes it."""
        return {1: "1-0", 0.5: "1/2-1/2", 0: "0-1"}[self.score]


def board_after(moves: Sequence[chess.Move]) -> chess.Board:
    """Return the board after `moves` from the usual start."""
    board = chess.Board()
    for move in moves:
        board.push(move)
    return board


def board_from_fen(fen: str | None) -> chess.Board:
    """Return a FEN's board, or the usual start for None. Rights to castle that cannot hold are dropped.

    Raises ValueError for a position that the rules do not allow.
    """
    board = chess.Board(chess.STARTING_FEN if fen is None else fen)
    board.castling_rights = board.clean_castling_rights()
    if status := board.status():
        faults = str(status.name).lower().replace("_", " ").replace("|", ", ")
        raise ValueError(f"it is no legal position ({faults})")
    return board


def starting_board(player: Player, fen: str | None) -> chess.Board:
    """Return the board that `--fen` names, having checked that it is legal and that `player` can start there."""
    try:
        board = board_from_fen(fen)
    except ValueError as error:
        raise TiltyardError(f"--fen: {first_line(error)}. Give a whole FEN, in quotes.") from error
    player.require_start(board)
    return board


def random_opening(plies: int, random: Random) -> tuple[chess.Move, ...]:
    """Return that many random moves from the usual start, or fewer if they end the game."""
    board = chess.Board()
    while board.ply() < plies and not game_over_reason(board):
        board.push(random_move(board, random))
    return tuple(board.move_stack)


def game_over_reason(board: chess.Board) -> str:
    """Return why the game is over, or "" if it is not. Draws that a player could claim are taken as claimed."""
    if outcome := board.outcome():
        return outcome.termination.name.lower().replace("_", " ")
    if board.is_repetition():
        return "repetition"
    if board.is_fifty_moves():
        return "fifty moves"
    return ""


def play_game(
    white: Player | Opponent, black: Player | Opponent, start: chess.Board, random: Random, on_illegal: str
) -> Game:
    """Play one game. A model with no legal attempt loses if `on_illegal` is "forfeit", and else moves at random."""
    board = start.copy()
    game = Game(board)
    while not game_over_reason(board) and len(board.move_stack) < MAX_PLIES:
        mover = white if board.turn == chess.WHITE else black
        move = mover(board, random) if callable(mover) else mover.move(board, random)[0]
        if move is None:
            game.failed_turns[board.turn] += 1
            if on_illegal == "forfeit":
                game.score = _score_if_mover_loses(board)
                game.ending = "three illegal attempts"
                return game
        board.push(move or random_move(board, random))
    if board.is_checkmate():
        game.score = _score_if_mover_loses(board)
    game.ending = game_over_reason(board) or f"{MAX_PLIES} plies"
    return game


def _score_if_mover_loses(board: chess.Board) -> float:
    return 0.0 if board.turn == chess.WHITE else 1.0


def elo(score: float | None) -> float | None:
    """Return the lead in rating at which this mean score is expected. At 0 or 1 it is unbounded, which is None."""
    if score is None or not 1e-9 < score < 1 - 1e-9:
        return None
    return 400 * math.log10(score / (1 - score))


def describe_elo(lead: float | None, interval: Sequence[float | None]) -> str:
    """Return an Elo difference and its interval in words."""

    def signed(value: float | None) -> str:
        return "unbounded" if value is None else f"{value:+.0f}"

    low, high = interval
    return f"Elo difference {signed(lead)} (95% interval {signed(low)} to {signed(high)})"
