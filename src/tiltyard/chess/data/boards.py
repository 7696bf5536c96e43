"""The rules of chess for many boards at once, in NumPy. Training needs every legal move of every position it sees,
and python-chess would take as long to list them as the model takes to learn them.

Boards and plies are as in model.py. The side to move always plays up the board, so there is one colour's worth of code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import chess
import numpy as np
from chess import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK
from numpy.typing import NDArray

Array = NDArray[Any]
_BIT = np.array(chess.BB_SQUARES, np.uint64)
_BETWEEN = np.array([[chess.between(a, b) for b in chess.SQUARES] for a in chess.SQUARES], np.uint64)


def _attacks_alone(piece: int, square: int) -> int:
    board = chess.BaseBoard.empty()
    board.set_piece_at(square, chess.Piece(piece, chess.WHITE))
    return board.attacks_mask(square)


_ATTACKS = np.array([[0] * 64, *([_attacks_alone(p, s) for s in chess.SQUARES] for p in chess.PIECE_TYPES)], np.uint64)
_REACH = _ATTACKS[..., None] & _BIT != 0
_REACH[PAWN, range(8, 56), range(16, 64)] = _REACH[PAWN, range(8, 16), range(24, 32)] = True
_REACH[KING, chess.E1, [chess.C1, chess.G1]] = True
_BACK_RANK = np.array([ROOK, KNIGHT, BISHOP, QUEEN, KING, BISHOP, KNIGHT, ROOK])
_START = np.concatenate([_BACK_RANK, [PAWN] * 8, [0] * 32, [-PAWN] * 8, -_BACK_RANK]).astype(np.int8)


@dataclass
class Boards:
    cells: Array
    touched: Array
    """Bits of the squares that a move has left or reached, which settle the right to castle."""
    passed: Array
    """The square that a pawn has just passed over, or -1."""

    @classmethod
    def start(cls, count: int) -> "Boards":
        return cls(np.tile(_START, (count, 1)), np.zeros(count, np.uint64), np.full(count, -1))

    def __getitem__(self, which: Any) -> "Boards":
        return Boards(self.cells[which], self.touched[which], self.passed[which])

    def after(self, plies: Array) -> "Boards":
        """Make a ply on each board, and turn it round."""
        piece, origin, target, promotion = plies.T[:4]
        cells, each = self.cells.copy(), np.arange(len(plies))
        cells[each, origin], cells[each, target] = 0, np.where(promotion, promotion, piece)
        en_passant = (piece == PAWN) & (target == self.passed)
        cells[en_passant, target[en_passant] - 8] = 0
        if (castles := (piece == KING) & (abs(target - origin) == 2)).any():
            cells[castles, np.where(target[castles] == chess.G1, chess.H1, chess.A1)] = 0
            cells[castles, (origin + target)[castles] // 2] = ROOK
        return Boards(
            -cells.reshape(-1, 8, 8)[:, ::-1].reshape(-1, 64),
            (self.touched | _BIT[origin] | _BIT[target]).byteswap(),
            np.where((piece == PAWN) & (target - origin == 16), (origin + 8) ^ 56, -1),
        )

    def make(self, origin: Array, target: Array, promotion: Array | int = QUEEN) -> tuple[Array, "Boards"]:
        """The plies for a legal pair of squares on each board, and the boards after them."""
        piece = self.cells[np.arange(len(origin)), origin]
        plies = np.stack([piece, origin, target, promotion * ((piece == PAWN) & (target >= chess.A8)), 0 * origin], 1)
        after = self.after(plies)
        plies[:, 4] = after.in_check()
        return plies, after

    def wander(self, generator: np.random.Generator) -> tuple[Array, Array, "Boards"]:
        """Which boards have a legal move, and then as `make` for a random one on each of those."""
        board, origin, target = self.moves()
        alive, first, choices = np.unique(board, return_index=True, return_counts=True)
        chosen = first + generator.integers(choices)
        return alive, *self[alive].make(origin[chosen], target[chosen], generator.integers(KNIGHT, KING, len(alive)))

    def in_check(self) -> Array:
        return _attacked((self.cells == KING).argmax(1), _bits(self.cells != 0), self._enemies())

    def moves(self) -> tuple[Array, Array, Array]:
        """Every legal move as (board, origin, target), in order of board. A promotion appears once."""
        own = np.flatnonzero(self.cells > 0)
        reached = np.flatnonzero(_REACH[self.cells.ravel()[own], own & 63])
        start, target = own[reached >> 6], reached & 63
        board, origin = start >> 6, start & 63
        piece, victim, occupied = self.cells.ravel()[start], self.cells[board, target], _bits(self.cells != 0)[board]
        en_passant = (piece == PAWN) & (target == self.passed[board])
        pawn_may = ((target - origin) & 7 == 0) != ((victim < 0) | en_passant)
        free = np.flatnonzero((victim <= 0) & (_BETWEEN[origin, target] & occupied == 0) & ((piece != PAWN) | pawn_may))
        board, origin, target, piece, occupied, en_passant = (
            part[free] for part in (board, origin, target, piece, occupied, en_passant)
        )

        taken, enemies = _BIT[target - 8 * en_passant], self._enemies()
        king = np.where(piece == KING, target, (self.cells == KING).argmax(1)[board])
        legal = ~_attacked(king, occupied & ~_BIT[origin] & ~taken | _BIT[target], enemies[:, board] & ~taken)

        castles = np.flatnonzero((piece == KING) & (abs(target - origin) == 2))
        on, rook = board[castles], np.where(target[castles] == chess.G1, chess.H1, chess.A1)
        legal[castles] &= self.touched[on] & (_BIT[chess.E1] | _BIT[rook]) == 0
        legal[castles] &= occupied[castles] & _BETWEEN[chess.E1, rook] == 0
        for square in (origin[castles], (origin + target)[castles] // 2):
            legal[castles] &= ~_attacked(square, occupied[castles], enemies[:, on])
        return board[legal], origin[legal], target[legal]

    def _enemies(self) -> Array:
        """(6, N): the bits of each kind of enemy piece."""
        return np.stack([_bits(self.cells == -piece) for piece in chess.PIECE_TYPES])


def _bits(marked: Array) -> Array:
    return np.packbits(marked, axis=1, bitorder="little").view("<u8")[:, 0]


def _attacked(square: Array, occupied: Array, enemies: Array) -> Array:
    """An enemy attacks a square if our piece of its kind, standing there, would attack it back."""
    suspects = np.bitwise_or.reduce(_ATTACKS[1:, square] & enemies)
    found, left = np.zeros(len(square), bool), np.flatnonzero(suspects)
    while len(left):
        lowest = suspects[left] & -suspects[left]
        found[left] |= _BETWEEN[square[left], np.frexp(lowest)[1] - 1] & occupied[left] == 0
        suspects[left] ^= lowest
        left = left[suspects[left] != 0]
    return found


def side_by_side(games: Sequence[Array]) -> Array:
    """(B, 1 + T, 5). A blank ply opens each game, and others fill it to the longest."""
    padded = np.zeros((len(games), 1 + max(map(len, games)), 5), np.int64)
    for row, game in zip(padded, games, strict=True):
        row[1 : 1 + len(game)] = game
    return padded


def replay(plies: Array) -> Boards:
    """The boards (B, T + 1) before and after games of (B, T) plies. Those after a blank ply mean nothing."""
    seen = [Boards.start(len(plies))]
    for ply in plies.swapaxes(0, 1):
        seen.append(seen[-1].after(ply))
    return Boards(*(np.stack(parts, 1) for parts in zip(*((b.cells, b.touched, b.passed) for b in seen), strict=True)))


def random_games(count: int, length: int, generator: np.random.Generator) -> list[Array]:
    """Games of random legal moves, each of `length` plies unless mate or stalemate comes first."""
    games, boards, going = np.zeros((count, length, 5), np.int64), Boards.start(count), np.arange(count)
    for number in range(length):
        alive, plies, boards = boards.wander(generator)
        games[going := going[alive], number] = plies
    return [game[game[:, 0] > 0] for game in games]
