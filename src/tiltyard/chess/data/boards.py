"""The rules of chess for many boards at once, in NumPy.

Training needs every legal move of every position that it sees, and python-chess would take as long to list them as the
model takes to learn them.

Boards and plies are encoded as in models/model.py. Squares count from 0 (a1) to 63 (h8). A board is flipped after each
ply, so the side to move always plays up the board and there is one colour's worth of code. A bitboard is a uint64 with
one bit for each square.

Shapes: N boards, B games, T plies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import chess
import numpy as np
from chess import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK
from numpy.typing import NDArray

from tiltyard.chess.data.notation import parse_move

Array = NDArray[Any]

# The columns of a ply.
PLY_FIELDS = 5
PIECE, ORIGIN, TARGET, PROMOTION, CHECK = range(PLY_FIELDS)
# A square XOR this is the same square seen from the other side.
FLIP_RANKS = 56


def _attacks_on_empty_board(piece: int) -> list[int]:
    """Return the bitboard that a white piece attacks from each square."""
    attacks = []
    for square in chess.SQUARES:
        board = chess.BaseBoard.empty()
        board.set_piece_at(square, chess.Piece(piece, chess.WHITE))
        attacks.append(board.attacks_mask(square))
    return attacks


# By square: its own bit.
_BIT = np.array(chess.BB_SQUARES, np.uint64)
# By origin and target: the bitboard of the squares between them.
_BETWEEN = np.array([[chess.between(start, end) for end in chess.SQUARES] for start in chess.SQUARES], np.uint64)
# By piece and origin: the bitboard that it attacks on an empty board. Row 0 stands for no piece.
_ATTACKS = np.array([[0] * 64, *map(_attacks_on_empty_board, chess.PIECE_TYPES)], np.uint64)
_ATTACKED_SQUARES = _ATTACKS[..., None] & _BIT != 0
# By piece, origin and target: whether such a move can ever be legal.
_REACH = _ATTACKED_SQUARES.copy()
_REACH[PAWN, range(8, 56), range(16, 64)] = True  # A single step.
_REACH[PAWN, range(8, 16), range(24, 32)] = True  # A double step.
_REACH[KING, chess.E1, [chess.C1, chess.G1]] = True  # Castling.

_BACK_RANK = np.array([ROOK, KNIGHT, BISHOP, QUEEN, KING, BISHOP, KNIGHT, ROOK])
_START = np.concatenate([_BACK_RANK, [PAWN] * 8, [0] * 32, [-PAWN] * 8, -_BACK_RANK]).astype(np.int8)


@dataclass
class Boards:
    """A batch of positions, each seen from the side to move."""

    cells: Array
    """(N, 64): the piece on each square. The mover's are positive, the opponent's negative, and 0 is empty."""
    touched: Array
    """(N,): the bitboard of the squares that a move has left or reached, which settles the right to castle."""
    en_passant: Array
    """(N,): the square that a pawn has just passed over, or -1."""

    @classmethod
    def start(cls, count: int) -> "Boards":
        """Return `count` copies of the starting position."""
        return cls(np.tile(_START, (count, 1)), np.zeros(count, np.uint64), np.full(count, -1))

    def __getitem__(self, index: Any) -> "Boards":
        return Boards(self.cells[index], self.touched[index], self.en_passant[index])

    def after(self, plies: Array) -> "Boards":
        """Return the boards after one of the (N, 5) plies on each, flipped for the other side."""
        piece, origin, target, promotion = plies.T[:CHECK]
        cells = self.cells.copy()
        rows = np.arange(len(plies))
        cells[rows, origin] = 0
        cells[rows, target] = np.where(promotion, promotion, piece)

        takes_en_passant = (piece == PAWN) & (target == self.en_passant)
        cells[takes_en_passant, target[takes_en_passant] - 8] = 0

        castles = is_castling(piece, origin, target)
        if castles.any():
            cells[castles, _castling_rook(target[castles])] = 0
            cells[castles, (origin + target)[castles] // 2] = ROOK

        double_step = (piece == PAWN) & (target - origin == 16)
        return Boards(
            cells=-cells.reshape(-1, 8, 8)[:, ::-1].reshape(-1, 64),
            # A byte is a rank, so swapping the bytes flips a bitboard.
            touched=(self.touched | _BIT[origin] | _BIT[target]).byteswap(),
            en_passant=np.where(double_step, (origin + 8) ^ FLIP_RANKS, -1),
        )

    def play(self, origin: Array, target: Array, promotion: Array | int = QUEEN) -> tuple[Array, "Boards"]:
        """Make a legal move on each board. Return the (N, 5) plies, and the boards after them."""
        piece = self.cells[np.arange(len(origin)), origin]
        promotes = (piece == PAWN) & (target >= chess.A8)
        plies = np.stack([piece, origin, target, promotion * promotes, np.zeros_like(origin)], axis=1)
        after = self.after(plies)
        plies[:, CHECK] = after.in_check()
        return plies, after

    def play_random(self, generator: np.random.Generator) -> tuple[Array, Array, "Boards"]:
        """Make a random move on each board that has one. Return those boards' indices, their plies and new boards."""
        board, origin, target = self.legal_moves()
        can_move, first_move, move_counts = np.unique(board, return_index=True, return_counts=True)
        chosen = first_move + generator.integers(move_counts)
        promotion = generator.integers(KNIGHT, KING, len(can_move))
        plies, after = self[can_move].play(origin[chosen], target[chosen], promotion)
        return can_move, plies, after

    def passed(self) -> "Boards":
        """Return the boards as they would be if the side to move could pass."""
        cells = -self.cells.take(np.arange(64) ^ FLIP_RANKS, axis=1)
        return Boards(cells, self.touched.byteswap(), np.full(len(cells), -1))

    def attackers(self) -> Array:
        """Return (N, 64, 6): whether each kind of the mover's pieces attacks, or defends, each square."""
        board, origin = np.nonzero(self.cells > 0)
        piece = self.cells[board, origin]
        mover, target = np.nonzero(attacks_of(piece, origin))
        is_clear = _BETWEEN[origin[mover], target] & _bitboards(self.cells != 0)[board[mover]] == 0
        mover = mover[is_clear]
        attackers = np.zeros((len(self.cells), 64, 6), bool)
        attackers[board[mover], target[is_clear], piece[mover] - 1] = True
        return attackers

    def in_check(self) -> Array:
        """Return (N,): whether the side to move is in check."""
        return _is_attacked(self._kings(), _bitboards(self.cells != 0), self._enemies())

    def legal_moves(self) -> tuple[Array, Array, Array]:
        """Return the board's index, the origin and the target of every legal move, in order of board.

        A promotion appears once, and not once for each piece that the pawn may become.
        """
        # Step 1: every move that the mover's pieces could make on an empty board. `>> 6` and `& 63` are a quick
        # divmod by 64, which splits an index into a flattened (rows, 64) array.
        flat_cells = self.cells.ravel()
        movers = np.flatnonzero(self.cells > 0)
        candidates = np.flatnonzero(_REACH[flat_cells[movers], movers & 63])
        mover = movers[candidates >> 6]
        board = mover >> 6
        origin = mover & 63
        target = candidates & 63
        piece = flat_cells[mover]

        # Step 2: keep the pseudo-legal ones. The path is clear, and a pawn changes file exactly when it captures.
        victim = self.cells[board, target]
        occupied = _bitboards(self.cells != 0)[board]
        takes_en_passant = (piece == PAWN) & (target == self.en_passant[board])
        keeps_file = (target - origin) & 7 == 0
        pawn_may = keeps_file != ((victim < 0) | takes_en_passant)
        path_is_clear = _BETWEEN[origin, target] & occupied == 0
        kept = np.flatnonzero((victim <= 0) & path_is_clear & ((piece != PAWN) | pawn_may))
        board = board[kept]
        origin = origin[kept]
        target = target[kept]
        piece = piece[kept]
        occupied = occupied[kept]

        # Step 3: the king must not be attacked after the move.
        captured = _BIT[target - 8 * takes_en_passant[kept]]
        enemies = self._enemies()
        king = np.where(piece == KING, target, self._kings()[board])
        occupied_after = occupied & ~_BIT[origin] & ~captured | _BIT[target]
        legal = ~_is_attacked(king, occupied_after, enemies[:, board] & ~captured)

        # Step 4: castling needs an unmoved king and rook with nothing between them, and may not leave or cross a check.
        castles = np.flatnonzero(is_castling(piece, origin, target))
        castling_boards = board[castles]
        rook = _castling_rook(target[castles])
        legal[castles] &= self.touched[castling_boards] & (_BIT[chess.E1] | _BIT[rook]) == 0
        legal[castles] &= occupied[castles] & _BETWEEN[chess.E1, rook] == 0
        for square in (origin[castles], (origin + target)[castles] // 2):
            legal[castles] &= ~_is_attacked(square, occupied[castles], enemies[:, castling_boards])
        return board[legal], origin[legal], target[legal]

    def _kings(self) -> Array:
        """Return (N,): the square of the mover's king."""
        return np.asarray((self.cells == KING).argmax(axis=1))

    def _enemies(self) -> Array:
        """Return (6, N): the bitboard of each kind of enemy piece."""
        return np.stack([_bitboards(self.cells == -piece) for piece in chess.PIECE_TYPES])


def attacks_of(piece: Array | int, origin: Array) -> Array:
    """Return (N, 64): the squares that each of the mover's pieces would attack on an empty board."""
    return np.asarray(_ATTACKED_SQUARES[piece, origin])


def is_castling(piece: Array, origin: Array, target: Array) -> Array:
    """Return whether each move castles, which is written as a king's move of two files."""
    return np.asarray((piece == KING) & (abs(target - origin) == 2))


def _castling_rook(king_target: Array) -> Array:
    """Return the square of the rook with which the king castles."""
    return np.where(king_target == chess.G1, chess.H1, chess.A1)


def _bitboards(mask: Array) -> Array:
    """Pack an (N, 64) mask into N bitboards."""
    return np.packbits(mask, axis=1, bitorder="little").view("<u8")[:, 0]


def _is_attacked(square: Array, occupied: Array, enemies: Array) -> Array:
    """Return whether an enemy attacks each of N squares, given (N,) and (6, N) bitboards.

    An enemy attacks a square if our piece of its kind, standing there, would attack it back. The loop takes one such
    enemy from each board at a time, and looks whether anything stands between.
    """
    attackers = np.bitwise_or.reduce(_ATTACKS[1:, square] & enemies)
    attacked = np.zeros(len(square), bool)
    pending = np.flatnonzero(attackers)
    while len(pending):
        lowest_bit = attackers[pending] & -attackers[pending]
        attacker_square = np.frexp(lowest_bit)[1] - 1  # The exponent of a power of two is the bit's index.
        attacked[pending] |= _BETWEEN[square[pending], attacker_square] & occupied[pending] == 0
        attackers[pending] ^= lowest_bit
        pending = pending[attackers[pending] != 0]
    return attacked


def plies_of(game: str) -> Array:
    """Return the (T, 5) plies of a game in the challenge's notation."""
    return np.array([_ply_of(word) for word in game.split()])


@cache
def _ply_of(word: str) -> tuple[int, ...]:
    piece, move, gives_check = parse_move(word)
    flip = 0 if piece.color == chess.WHITE else FLIP_RANKS
    return piece.piece_type, move.from_square ^ flip, move.to_square ^ flip, move.promotion or 0, gives_check


def pad_games(games: Sequence[Array]) -> Array:
    """Stack games as (B, 1 + T, 5). A blank ply of zeros opens each game, and more of them fill it to the longest."""
    padded = np.zeros((len(games), 1 + max(map(len, games)), PLY_FIELDS), np.int64)
    for row, game in zip(padded, games, strict=True):
        row[1 : 1 + len(game)] = game
    return padded


def replay(plies: Array) -> Boards:
    """Return the (B, T + 1) boards that games of (B, T, 5) plies pass through. After a blank ply they mean nothing."""
    history = [Boards.start(len(plies))]
    for ply in plies.swapaxes(0, 1):
        history.append(history[-1].after(ply))
    return Boards(
        cells=np.stack([boards.cells for boards in history], axis=1),
        touched=np.stack([boards.touched for boards in history], axis=1),
        en_passant=np.stack([boards.en_passant for boards in history], axis=1),
    )


def random_games(count: int, length: int, generator: np.random.Generator) -> list[Array]:
    """Return games of random legal moves, each of `length` plies unless mate or stalemate comes first."""
    games = np.zeros((count, length, PLY_FIELDS), np.int64)
    boards = Boards.start(count)
    unfinished = np.arange(count)
    for ply_number in range(length):
        can_move, plies, boards = boards.play_random(generator)
        unfinished = unfinished[can_move]
        games[unfinished, ply_number] = plies
    return [game[game[:, PIECE] > 0] for game in games]
