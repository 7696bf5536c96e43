"""Tables of positions for a teacher to label: from games, a random move or two away from them, and from random play."""

import re
from collections.abc import Sequence

import numpy as np
from chess import KING, KNIGHT, PAWN, ROOK, SQUARE_NAMES

from tiltyard.chess.data.boards import Array, Boards, random_games, replay, side_by_side

# `last` led to the position, and `ply` is some legal move from it, which shows the memory what moves do.
PLACE = np.dtype([("cells", "i1", 64), ("touched", "<u8"), ("passed", "i1"), ("last", "i1", 5), ("ply", "i1", 5)])
# Of each ten positions, so many come from random play. Half of the others are a detour from a game.
_RANDOM_TENTHS, _RANDOM_PLIES, _GAMES_AT_ONCE = 1, 160, 512
_RIGHTS = {"K": (4, 7), "Q": (4, 0), "k": (60, 63), "q": (60, 56)}
_LETTERS = np.frombuffer(b"kqrbnp1PNBRQK", np.uint8)


def table(boards: Boards, last: Array, ply: Array) -> Array:
    places = np.empty(len(last), PLACE)
    for name, column in (vars(boards) | {"last": last, "ply": ply}).items():
        places[name] = column
    return places


def boards_of(places: Array) -> Boards:
    return Boards(np.ascontiguousarray(places["cells"]), places["touched"].copy(), places["passed"].astype(np.int64))


def marked(boards: Boards) -> Array:
    """The cells, with rooks and kings that have not moved told apart as squares.py does."""
    unmoved = np.unpackbits((~boards.touched).astype("<u8")[:, None].view(np.uint8), axis=1, bitorder="little")
    kinds = abs(boards.cells)
    return np.asarray(boards.cells + np.sign(boards.cells) * unmoved * (3 * (kinds == ROOK) + 2 * (kinds == KING)))


def rights(places: Array) -> Array:
    """(N, 4): who may still castle, in the order KQkq."""
    bits = np.array([sum(1 << square for square in squares) for squares in _RIGHTS.values()], np.uint64)
    return np.asarray(places["touched"][:, None] & bits == 0)


def fens(places: Array) -> list[str]:
    """The side to move is White, so an engine names its moves as the model does."""
    text = np.full((len(places), 8, 9), ord("/"), np.uint8)
    text[:, :, :8], text[:, 7, 8] = _LETTERS[places["cells"] + 6].reshape(-1, 8, 8)[:, ::-1], ord(" ")
    pieces = re.sub("11+", lambda run: str(len(run[0])), text.tobytes().decode()).split()
    castling = ("".join(name for name, may in zip(_RIGHTS, row, strict=True) if may) for row in rights(places).tolist())
    passed = (SQUARE_NAMES[square] if square >= 0 else "-" for square in places["passed"].tolist())
    return [f"{one} w {may or '-'} {square} 0 1" for one, may, square in zip(pieces, castling, passed, strict=True)]


def mirrored(places: Array) -> Array:
    """Left for right. The rules do not mind, once nobody may castle."""
    other = places.copy()
    other["cells"], other["touched"] = places["cells"][:, np.arange(64) ^ 7], 2**64 - 1
    other["passed"] = np.where(places["passed"] < 0, -1, places["passed"] ^ 7)
    for name in ("last", "ply"):
        other[name][:, 1:3] ^= 7
    return other


def unusual(places: Array) -> Array:
    """Where `ply` promotes, castles, or follows a pawn's double step with a pawn's move to the rank that it passed."""
    piece, origin, target, promotion, _ = places["ply"].T
    passing = (piece == PAWN) & (places["passed"] >= 0) & (target // 8 == 5)
    return np.asarray((promotion > 0) | ((piece == KING) & (abs(target - origin) == 2)) | passing)


def near_misses(places: Array, generator: np.random.Generator) -> Array:
    """With one field of `last` changed, or another piece making `ply`, so that the memory learns where a rule stops.

    Real games hold too few of these, and one move taken for en passant spoils the board for the rest of a game.
    """
    other, each, field = places.copy(), np.arange(len(places)), generator.integers(5, size=len(places))
    for number, (low, high) in enumerate(((PAWN, KING + 1), (0, 64), (0, 64))):
        other["last"][field == number, number] = generator.integers(low, high, (field == number).sum())
    piece, origin, target = other["last"].T[:3]
    other["passed"] = np.where((piece == PAWN) & (origin // 8 == 1) & (target - origin == 16), (origin + 8) ^ 56, -1)
    plies, cells = other["ply"], other["cells"]
    swapped = (field >= 3) & (plies[:, 3] == 0)
    plies[swapped, 0] = generator.integers(KNIGHT, KING, swapped.sum())
    elsewhere = generator.integers(64, size=len(places))
    moved = swapped & (field == 4) & (elsewhere != plies[:, 2])
    plies[moved, 1] = elsewhere[moved]
    cells[each, plies[:, 1]] = plies[:, 0]
    return other


def distinct(places: Array) -> Array:
    keys = np.column_stack([places["cells"], rights(places), places["passed"]]).astype(np.int8)
    return places[np.sort(np.unique(keys.view(f"V{keys.shape[1]}"), return_index=True)[1])]


def in_games(games: Sequence[Array]) -> Array:
    """The position before each ply."""
    padded = side_by_side(games)
    real = padded[:, 1:, 0] > 0
    return table(replay(padded[:, 1:])[:, :-1][real], padded[:, :-1][real], padded[:, 1:][real])


def detour(places: Array, generator: np.random.Generator) -> Array:
    """After a random move, unless that ends the game. It often leaves a piece or a mate to be taken."""
    _, plies, boards = boards_of(places).wander(generator)
    alive, onward, _ = boards.wander(generator)
    return table(boards[alive], plies[alive], onward)


def choose(games: Sequence[Array], count: int, seed: int) -> Array:
    """At most `count` distinct positions."""
    generator, found = np.random.default_rng([seed, count]), []
    at_random = count * _RANDOM_TENTHS // 10
    # A little more than is needed, since games share their openings.
    share = 0.55 * (count - at_random) / sum(map(len, games))
    for start in range(0, len(games), _GAMES_AT_ONCE):
        places = in_games(games[start : start + _GAMES_AT_ONCE])
        rare = unusual(places) & (places["ply"][:, 0] == PAWN)
        found.append(places[rare | (generator.random(len(places)) < share)])
        if len(some := places[generator.random(len(places)) < share]):
            found.append(detour(some, generator))
    for start in range(0, at_random, 32 * _GAMES_AT_ONCE):
        wanted = min(at_random - start, 32 * _GAMES_AT_ONCE)
        found.append(generator.permutation(in_games(random_games(1 + wanted // 32, _RANDOM_PLIES, generator)))[:wanted])
    places = distinct(np.concatenate(found))
    return places[generator.permutation(len(places))[:count]]
