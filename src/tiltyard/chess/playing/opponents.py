"""Those a model plays against: a random mover, a greedy one, the arena's small search, and Stockfish."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import chess
import chess.engine

from tiltyard.core.errors import TiltyardError, first_line

Opponent = Callable[[chess.Board, Random], chess.Move]
_WORTH = {chess.PAWN: 100, chess.KNIGHT: 320, chess.BISHOP: 330, chess.ROOK: 500, chess.QUEEN: 900, chess.KING: 0}
_MATE = 30_000
# By a pawn's own rank, from the second, and its distance from the edge.
_PAWN_BONUS = ((5, 10, 10, -20), (5, -5, -10, 0), (0, 0, 0, 20), (5, 5, 10, 25), (10, 10, 20, 30), (50, 50, 50, 50))


def random_move(board: chess.Board, random: Random) -> chess.Move:
    return random.choice(sorted(board.legal_moves, key=chess.Move.uci))


def greedy_move(board: chess.Board, random: Random) -> chess.Move:
    """One ply deep: a mate, or else the most material. Equal moves are drawn at random."""

    def gain(move: chess.Move) -> int:
        taken = chess.PAWN if board.is_en_passant(move) else board.piece_type_at(move.to_square)
        board.push(move)
        mates = board.is_checkmate()
        board.pop()
        promoted = _WORTH[move.promotion] - _WORTH[chess.PAWN] if move.promotion else 0
        return _MATE if mates else promoted + (_WORTH[taken] if taken else 0)

    moves = sorted(board.legal_moves, key=chess.Move.uci)
    return max(random.sample(moves, len(moves)), key=gain)


def arena_move(board: chess.Board) -> chess.Move:
    """The first of the best moves two plies deep, with captures and then checks tried first."""
    board, best, chosen = board.copy(), -math.inf, chess.Move.null()
    for move in sorted(board.legal_moves, key=lambda move: (not board.is_capture(move), not board.gives_check(move))):
        board.push(move)
        worst = -arena_score(board) if board.is_game_over() else math.inf
        for reply in sorted(board.legal_moves, key=board.is_capture, reverse=True) if worst == math.inf else ():
            board.push(reply)
            worst = min(worst, arena_score(board))
            board.pop()
            if worst <= best:
                break
        board.pop()
        if worst > best:
            best, chosen = worst, move
    return chosen


def arena_score(board: chess.Board) -> int:
    """For the side to move: material, pawns' places, and its own number of moves."""
    score = board.legal_moves.count()
    if not score or board.is_insufficient_material():
        return -_MATE if board.is_checkmate() else 0
    for square, piece in board.piece_map().items():
        rank, file = divmod(square if piece.color else chess.square_mirror(square), 8)
        bonus = _PAWN_BONUS[rank - 1][min(file, 7 - file)] if piece.piece_type == chess.PAWN else 0
        score += (_WORTH[piece.piece_type] + bonus) * (1 if piece.color == board.turn else -1)
    return score


def find_stockfish(given: str | Path | None = None, flag: str = "--stockfish") -> str:
    places = os.pathsep.join([*os.get_exec_path(), "/usr/games"])
    found = shutil.which(os.path.expanduser(given or "stockfish"), path=places)  # noqa: PTH111 (Path drops a ./)
    if not found:
        raise TiltyardError(
            f"{f'{given} is not a program' if given else 'Stockfish is not on PATH or in /usr/games'}. "
            f"Install it (apt-get install stockfish), or give its path to {flag}."
            + " With --games 0, none is needed."
            * (flag == "--stockfish")
        )
    return str(Path(found).absolute())


@contextmanager
def uci_engine(program: str, flag: str = "--stockfish") -> Iterator[chess.engine.SimpleEngine]:
    try:
        with chess.engine.SimpleEngine.popen_uci(program, timeout=60) as engine:
            yield engine
    except (chess.engine.EngineError, TimeoutError) as error:
        raise TiltyardError(f"{program} failed as an engine: {first_line(error)}. Check {flag}.") from error


def engine_move(engine: chess.engine.SimpleEngine, limit: chess.engine.Limit, skill: int | None = None) -> Opponent:
    """Each game has its own `random`, which tells the engine to forget the last."""
    options = {} if skill is None else {"Skill Level": skill}
    return lambda board, random: engine.play(board, limit, game=random, options=options).move or chess.Move.null()
