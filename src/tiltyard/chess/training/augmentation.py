"""Vary labelled positions in ways that need no new search."""

import numpy as np
from chess import PAWN

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.positions import FLIP_FILES, castling_rights, mirrored
from tiltyard.chess.data.teacher import PAIR, REPLY

_MIRROR_RATE = 0.5
_HIDE_LAST_PLY_RATE = 0.05
_REPETITION_RATE = 0.2
# A move that repeats is one of this many best.
_REPEATING_MOVES = 3


def augment(positions: Array, labels: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """Return copies in which some positions are mirrored, and a few lack their last ply as a set-up position does."""
    positions = positions.copy()
    labels = labels.copy()

    nobody_may_castle = ~castling_rights(positions).any(axis=1)
    mirror = nobody_may_castle & (generator.random(len(positions)) < _MIRROR_RATE)
    positions[mirror] = mirrored(positions[mirror])
    for row in (PAIR, REPLY):
        mirror_move = mirror[:, None] & (labels[:, row] >= 0)
        labels[:, row] ^= np.where(mirror_move, FLIP_FILES * 64 + FLIP_FILES, 0).astype(labels.dtype)

    # En passant shows only in the last ply, so there it stays.
    hide = (positions["en_passant"] < 0) & (generator.random(len(positions)) < _HIDE_LAST_PLY_RATE)
    positions["last_ply"][hide] = 0
    return positions, labels


def pretend_repetitions(positions: Array, labels: Array, generator: np.random.Generator) -> Array:
    """Return (N, moves): the labelled moves that are taken to bring back an earlier position.

    A table holds no history, so some are drawn. A capture or a pawn's move can never repeat a position.
    """
    origins, targets = np.divmod(labels[:, PAIR].clip(0), 64)
    cells = positions["cells"]
    pieces = np.take_along_axis(cells, origins, axis=1)
    is_reversible = (labels[:, PAIR] >= 0) & (pieces != PAWN) & (np.take_along_axis(cells, targets, axis=1) == 0)
    drawn = generator.integers(_REPEATING_MOVES, size=(len(labels), 1)) == np.arange(labels.shape[2])
    return np.asarray(is_reversible & drawn & (generator.random((len(labels), 1)) < _REPETITION_RATE))
