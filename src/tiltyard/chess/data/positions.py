"""Tables of positions, and what training reads from them or changes in them.

A table is a NumPy array of N records of the type `POSITION`. As in boards.py, the side to move plays up the board.
"""

import re
from collections.abc import Sequence

import numpy as np
from chess import A1, A8, E1, E8, H1, H8, KING, KNIGHT, PAWN, ROOK, SQUARE_NAMES

from tiltyard.chess.data.boards import (
    FLIP_RANKS,
    ORIGIN,
    PIECE,
    PLY_FIELDS,
    PROMOTION,
    TARGET,
    Array,
    Boards,
    is_castling,
    pad_games,
    replay,
)

# Checkpoints hold these records as bytes, so their layout must not change.
POSITION = np.dtype(
    [
        # The fields of `Boards`.
        ("cells", "i1", 64),
        ("touched", "<u8"),
        ("en_passant", "i1"),
        # The ply that led to the position.
        ("last_ply", "i1", PLY_FIELDS),
        # Some legal ply from the position, which shows the model's memory what moves do.
        ("ply", "i1", PLY_FIELDS),
    ]
)
# A square XOR this is its mirror image, left for right.
FLIP_FILES = 7
ALL_SQUARES = 2**64 - 1

# The king's and the rook's square for each right to castle, by its letter in a FEN.
_CASTLING_SQUARES = {"K": (E1, H1), "Q": (E1, A1), "k": (E8, H8), "q": (E8, A8)}
# By a cell's value plus 6.
_FEN_LETTERS = np.frombuffer(b"kqrbnp1PNBRQK", np.uint8)


def position_table(boards: Boards, last_plies: Array, plies: Array) -> Array:
    """Return a table of N boards, each with the ply that led to it and a ply from it."""
    positions = np.empty(len(last_plies), POSITION)
    positions["cells"] = boards.cells
    positions["touched"] = boards.touched
    positions["en_passant"] = boards.en_passant
    positions["last_ply"] = last_plies
    positions["ply"] = plies
    return positions


def boards_of(positions: Array) -> Boards:
    """Return the boards of a table."""
    return Boards(
        cells=np.ascontiguousarray(positions["cells"]),
        touched=positions["touched"].copy(),
        en_passant=positions["en_passant"].astype(np.int64),
    )


def cells_with_castling(boards: Boards) -> Array:
    """Return the (N, 64) cells as the squares model reads them: a rook that has not moved is 7, and such a king 8."""
    untouched_bytes = (~boards.touched).astype("<u8")[:, None].view(np.uint8)
    unmoved = np.unpackbits(untouched_bytes, axis=1, bitorder="little")
    pieces = abs(boards.cells)
    increase = (7 - ROOK) * (pieces == ROOK) + (8 - KING) * (pieces == KING)
    return np.asarray(boards.cells + np.sign(boards.cells) * unmoved * increase)


def castling_rights(positions: Array) -> Array:
    """Return (N, 4): who may still castle, in the order KQkq."""
    bitboards = np.array([(1 << king) | (1 << rook) for king, rook in _CASTLING_SQUARES.values()], np.uint64)
    return np.asarray(positions["touched"][:, None] & bitboards == 0)


def fens(positions: Array) -> list[str]:
    """Return each position's FEN. The side to move is always White, so an engine names its moves as the model does."""
    # All boards are written as one text: eight letters and a slash for each rank, and a space after each board.
    letters = np.full((len(positions), 8, 9), ord("/"), np.uint8)
    letters[:, :, :8] = _FEN_LETTERS[positions["cells"] + 6].reshape(-1, 8, 8)[:, ::-1]
    letters[:, 7, 8] = ord(" ")
    placements = re.sub("11+", lambda empty_run: str(len(empty_run[0])), letters.tobytes().decode()).split()

    result = []
    rows = zip(placements, castling_rights(positions).tolist(), positions["en_passant"].tolist(), strict=True)
    for placement, rights, passed_square in rows:
        castling = "".join(letter for letter, allowed in zip(_CASTLING_SQUARES, rights, strict=True) if allowed)
        en_passant = SQUARE_NAMES[passed_square] if passed_square >= 0 else "-"
        result.append(f"{placement} w {castling or '-'} {en_passant} 0 1")
    return result


def mirrored(positions: Array) -> Array:
    """Return the positions mirrored left for right. The rules are symmetric once nobody may castle."""
    result = positions.copy()
    result["cells"] = positions["cells"][:, np.arange(64) ^ FLIP_FILES]
    result["touched"] = ALL_SQUARES
    result["en_passant"] = np.where(positions["en_passant"] < 0, -1, positions["en_passant"] ^ FLIP_FILES)
    for name in ("last_ply", "ply"):
        result[name][:, ORIGIN : TARGET + 1] ^= FLIP_FILES
    return result


def has_special_move(positions: Array) -> Array:
    """Return (N,): whether `ply` promotes, castles, or moves a pawn to the rank that an enemy pawn has just passed."""
    piece, origin, target, promotion, _ = positions["ply"].T
    like_en_passant = (piece == PAWN) & (positions["en_passant"] >= 0) & (target // 8 == 5)
    return np.asarray((promotion > 0) | is_castling(piece, origin, target) | like_en_passant)


def near_misses(positions: Array, generator: np.random.Generator) -> Array:
    """Return the positions with one detail changed, so that the memory learns where a special rule stops.

    Each gets one of five changes. Changes 0 to 2 redraw the piece, origin or target of `last_ply`. Change 3 has another
    piece make `ply`, and change 4 also starts that piece from another square.

    Real games hold too few of these, and one move taken for en passant spoils the board for the rest of a game.
    """
    result = positions.copy()
    change = generator.integers(5, size=len(positions))

    for field, low, high in ((PIECE, PAWN, KING + 1), (ORIGIN, 0, 64), (TARGET, 0, 64)):
        redrawn = change == field
        result["last_ply"][redrawn, field] = generator.integers(low, high, redrawn.sum())
    piece, origin, target = result["last_ply"].T[:PROMOTION]
    double_step = (piece == PAWN) & (origin // 8 == 1) & (target - origin == 16)
    result["en_passant"] = np.where(double_step, (origin + 8) ^ FLIP_RANKS, -1)

    plies = result["ply"]
    gets_new_piece = (change >= 3) & (plies[:, PROMOTION] == 0)
    plies[gets_new_piece, PIECE] = generator.integers(KNIGHT, KING, gets_new_piece.sum())
    new_origin = generator.integers(64, size=len(positions))
    gets_new_origin = gets_new_piece & (change == 4) & (new_origin != plies[:, TARGET])
    plies[gets_new_origin, ORIGIN] = new_origin[gets_new_origin]
    result["cells"][np.arange(len(positions)), plies[:, ORIGIN]] = plies[:, PIECE]
    return result


def distinct(positions: Array) -> Array:
    """Return the first of each set of positions with equal pieces, rights to castle and en passant square, in order."""
    keys = np.column_stack([positions["cells"], castling_rights(positions), positions["en_passant"]]).astype(np.int8)
    _, first_indices = np.unique(keys.view(f"V{keys.shape[1]}"), return_index=True)
    return positions[np.sort(first_indices)]


def positions_in(games: Sequence[Array]) -> Array:
    """Return the position before each ply of the games."""
    padded = pad_games(games)
    plies = padded[:, 1:]
    last_plies = padded[:, :-1]
    mask = plies[:, :, PIECE] > 0
    boards_before = replay(plies)[:, :-1]
    return position_table(boards_before[mask], last_plies[mask], plies[mask])
