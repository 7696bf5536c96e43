"""The challenge's spelling of moves, such as WPe2e4 and BQd8d1(x+). A game is its moves with spaces between.

Its data set and its two evaluators differ on promotion, castling and en passant. All three dialects are read.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal

import chess

Dialect = Literal["dataset", "template", "arena"]
_MOVE = re.compile(
    r"(?P<colour>[WB])(?P<piece>[PNBRQK])(?P<origin>[a-h][1-8])(?P<target>[a-h][1-8])"
    r"(=(?P<promotion>[NBRQ]))?(\((?P<flags>[xE+*oONBRQ]{1,5})\))?"
)
_SQUARE = re.compile(r"[a-h][1-8]")


def push(board: chess.Board, move: chess.Move, dialect: Dialect = "dataset") -> str:
    """Make a legal move, and return its spelling."""
    piece = chess.piece_symbol(board.piece_type_at(move.from_square) or 0).upper()
    word = f"{'W' if board.turn else 'B'}{piece}{move.uci()[:4]}"
    promotion = chess.piece_symbol(move.promotion).upper() if move.promotion else ""
    capture, en_passant = "x" * board.is_capture(move), "E" * board.is_en_passant(move)
    castles = ("o" if move.to_square > move.from_square else "O") * board.is_castling(move)
    board.push(move)
    check = "+" + "*" * board.is_checkmate() if board.is_check() else ""
    if dialect == "dataset":
        flags = capture + en_passant + promotion + castles + check
    else:
        word += promotion and f"={promotion}"
        flags = castles if castles and dialect == "template" else capture + check
    return f"{word}({flags})" if flags else word


def spell(moves: Iterable[chess.Move], dialect: Dialect = "dataset", start: chess.Board | None = None) -> str:
    board = start.copy() if start else chess.Board()
    return " ".join(push(board, move, dialect) for move in moves)


@cache
def parse(word: str) -> tuple[chess.Piece, chess.Move, bool]:
    """The piece, its move, and whether it is marked as a check. The order of flags is free."""
    found = _MOVE.fullmatch(word)
    if not found:
        raise ValueError(f"{word[:20]!r} is not a move like WPe2e4 (a file of PGN must be named .pgn)")
    flags = found["flags"] or ""
    promotion = found["promotion"] or next((flag for flag in flags if flag in "NBRQ"), "")
    piece = chess.Piece.from_symbol(found["piece"] if found["colour"] == "W" else found["piece"].lower())
    return piece, chess.Move.from_uci(found["origin"] + found["target"] + promotion.lower()), bool({*flags} & {*"+*"})


def moves_of(game: str) -> list[chess.Move]:
    return [parse(word)[1] for word in game.split()]


def checked(game: str) -> str:
    """A game in any dialect, replayed and spelled as the data set does. Raises ValueError for a broken one."""
    board, words = chess.Board(), []
    for word in game.split():
        piece, move, _ = parse(word)
        # python-chess would also take a king's move onto its own rook as castling.
        onto_own = board.color_at(move.to_square) == board.turn
        if onto_own or board.piece_at(move.from_square) != piece or not board.is_legal(move):
            raise ValueError(f"{word} is not legal at move {board.fullmove_number}")
        words.append(push(board, move))
    return " ".join(words)


def as_the_arena_reads(text: str) -> tuple[str | None, bool]:
    """The UCI move that the arena finds in a model's text, and whether more text could no longer change it."""
    squares = _SQUARE.findall(text)
    if len(squares) < 2:
        return None, False
    after = text.partition(squares[1])[2][:3]
    promotion = next((letter for letter in after.lower() if letter in "qrbn"), "")
    return squares[0] + squares[1] + promotion, len(after) == 3


def as_the_template_reads(text: str) -> tuple[str | None, bool]:
    """The same for the template's evaluator, which takes the squares by position and wants `=` before a promotion."""
    word = "".join(text.split()[:1])
    move = word[2:6] + word.partition("=")[2][:1].lower()
    return move if len(word) >= 6 else None, word != text.lstrip()
