"""The opponents that a model plays against: a random mover, a greedy one, the arena's small search, and an engine."""

import math
from collections.abc import Callable
from random import Random

import chess
import chess.engine

# Chooses a legal move, drawing from the game's own source of randomness.
Opponent = Callable[[chess.Board, Random], chess.Move]

# Values are in centipawns.
_PIECE_VALUES = {
    chess.PAWN: 100,
    chess.KNIGHT: 320,
    chess.BISHOP: 330,
    chess.ROOK: 500,
    chess.QUEEN: 900,
    chess.KING: 0,
}
_MATE = 30_000
# By a pawn's own rank, from the second, and its distance from the edge.
_PAWN_BONUS = ((5, 10, 10, -20), (5, -5, -10, 0), (0, 0, 0, 20), (5, 5, 10, 25), (10, 10, 20, 30), (50, 50, 50, 50))


def random_move(board: chess.Board, random: Random) -> chess.Move:
    """Return any legal move, each as likely as the others."""
    return random.choice(sorted(board.legal_moves, key=chess.Move.uci))


def greedy_move(board: chess.Board, random: Random) -> chess.Move:
    """Return a mate in one, or else the move that gains the most material. Equal moves are drawn at random."""
    moves = sorted(board.legal_moves, key=chess.Move.uci)
    shuffled = random.sample(moves, len(moves))
    return max(shuffled, key=lambda move: _immediate_gain(board, move))


def _immediate_gain(board: chess.Board, move: chess.Move) -> int:
    board.push(move)
    mates = board.is_checkmate()
    board.pop()
    if mates:
        return _MATE
    captured = chess.PAWN if board.is_en_passant(move) else board.piece_type_at(move.to_square)
    gain = _PIECE_VALUES[captured] if captured else 0
    if move.promotion:
        gain += _PIECE_VALUES[move.promotion] - _PIECE_VALUES[chess.PAWN]
    return gain


def arena_move(board: chess.Board) -> chess.Move:
    """Return the arena's move: the first of the best moves two plies deep, trying captures and then checks first."""
    board = board.copy()
    best_score = -math.inf
    best_move = chess.Move.null()
    for move in sorted(board.legal_moves, key=lambda move: (not board.is_capture(move), not board.gives_check(move))):
        board.push(move)
        score = _score_after_best_reply(board, cutoff=best_score)
        board.pop()
        if score > best_score:
            best_score = score
            best_move = move
    return best_move


def _score_after_best_reply(board: chess.Board, cutoff: float) -> float:
    """Return the score of the side that has just moved. The search stops once that is no better than `cutoff`."""
    if board.is_game_over():
        return -arena_score(board)
    score = math.inf
    for reply in sorted(board.legal_moves, key=board.is_capture, reverse=True):
        board.push(reply)
        score = min(score, arena_score(board))
        board.pop()
        if score <= cutoff:
            break
    return score


def arena_score(board: chess.Board) -> int:
    """Return the arena's score for the side to move: material, the squares of pawns, and its own number of moves."""
    mobility = board.legal_moves.count()
    if not mobility or board.is_insufficient_material():
        return -_MATE if board.is_checkmate() else 0
    score = mobility
    for square, piece in board.piece_map().items():
        value = _PIECE_VALUES[piece.piece_type]
        if piece.piece_type == chess.PAWN:
            rank, file = divmod(square if piece.color == chess.WHITE else chess.square_mirror(square), 8)
            value += _PAWN_BONUS[rank - 1][min(file, 7 - file)]
        score += value if piece.color == board.turn else -value
    return score


def engine_opponent(engine: chess.engine.SimpleEngine, limit: chess.engine.Limit, skill: int | None = None) -> Opponent:
    """Return an opponent that asks a UCI engine, at Stockfish's `skill` or else at full strength."""
    options = {} if skill is None else {"Skill Level": skill}

    def engine_move(board: chess.Board, random: Random) -> chess.Move:
        # Each game has its own `random`, so a new one tells the engine to forget the last game.
        return engine.play(board, limit, game=random, options=options).move or chess.Move.null()

    return engine_move
