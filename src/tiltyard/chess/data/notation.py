"""The challenge's notation for moves, such as WPe2e4 and BQd8d1(x+). A game is its moves with spaces between.

A move is its colour, piece, origin and target, then flags in brackets: x for a capture, E for en passant, o and O for
castling short and long, + for check and +* for mate.

The challenge's data set and its two evaluators (the arena, and the one in the starter template) differ on promotion,
castling and en passant. All three dialects are read.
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
# The arena looks for a promotion in this many characters after a move's squares.
_PROMOTION_WINDOW = 3


def spell_and_push(board: chess.Board, move: chess.Move, dialect: Dialect = "dataset") -> str:
    """Make a legal move on `board`, and return its spelling."""
    colour = "W" if board.turn == chess.WHITE else "B"
    piece = chess.piece_symbol(board.piece_type_at(move.from_square) or 0).upper()
    word = f"{colour}{piece}{move.uci()[:4]}"
    promotion = chess.piece_symbol(move.promotion).upper() if move.promotion else ""
    capture = "x" if board.is_capture(move) else ""
    en_passant = "E" if board.is_en_passant(move) else ""
    castling = ""
    if board.is_castling(move):
        castling = "o" if move.to_square > move.from_square else "O"

    board.push(move)
    check = ""
    if board.is_check():
        check = "+*" if board.is_checkmate() else "+"

    if dialect == "dataset":
        flags = capture + en_passant + promotion + castling + check
    else:
        if promotion:
            word += f"={promotion}"
        flags = castling if castling and dialect == "template" else capture + check
    return f"{word}({flags})" if flags else word


def spell(moves: Iterable[chess.Move], dialect: Dialect = "dataset", start: chess.Board | None = None) -> str:
    """Return the text of a game that begins at `start`, or at the usual position."""
    board = start.copy() if start else chess.Board()
    return " ".join(spell_and_push(board, move, dialect) for move in moves)


@cache
def parse_move(word: str) -> tuple[chess.Piece, chess.Move, bool]:
    """Return a word's piece, its move, and whether it is marked as a check. Flags may come in any order."""
    match = _MOVE.fullmatch(word)
    if not match:
        raise ValueError(f"{word[:20]!r} is not a move like WPe2e4 (a file of PGN must be named .pgn)")
    flags = match["flags"] or ""
    promotion = match["promotion"] or next((flag for flag in flags if flag in "NBRQ"), "")
    symbol = match["piece"] if match["colour"] == "W" else match["piece"].lower()
    move = chess.Move.from_uci(match["origin"] + match["target"] + promotion.lower())
    gives_check = "+" in flags or "*" in flags
    return chess.Piece.from_symbol(symbol), move, gives_check


def moves_of(game: str) -> list[chess.Move]:
    """Return the moves of a game in any dialect, without checking that they are legal."""
    return [parse_move(word)[1] for word in game.split()]


def normalise_game(game: str) -> str:
    """Replay a game in any dialect, and return it as the data set spells it. Raises ValueError for a broken one."""
    board = chess.Board()
    words = []
    for word in game.split():
        piece, move, _ = parse_move(word)
        # python-chess would also take a king's move onto its own rook as castling.
        onto_own_piece = board.color_at(move.to_square) == board.turn
        if onto_own_piece or board.piece_at(move.from_square) != piece or not board.is_legal(move):
            raise ValueError(f"{word} is not legal at move {board.fullmove_number}")
        words.append(spell_and_push(board, move))
    return " ".join(words)


def read_as_arena(text: str) -> tuple[str | None, bool]:
    """Return the UCI move that the arena finds in a model's text, and whether more text could no longer change it."""
    squares = _SQUARE.findall(text)
    if len(squares) < 2:
        return None, False
    following = text.partition(squares[1])[2][:_PROMOTION_WINDOW]
    promotion = next((letter for letter in following.lower() if letter in "qrbn"), "")
    return squares[0] + squares[1] + promotion, len(following) == _PROMOTION_WINDOW


def read_as_template(text: str) -> tuple[str | None, bool]:
    """Return the same for the template's evaluator, which reads squares by position and a promotion only after `=`."""
    word = "".join(text.split()[:1])
    word_has_ended = word != text.lstrip()
    if len(word) < len("WPe2e4"):
        return None, word_has_ended
    promotion = word.partition("=")[2][:1].lower()
    return word[2:6] + promotion, word_has_ended
