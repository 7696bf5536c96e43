"""Choose the positions that a teacher labels.

*Ordinary* positions stand in games, one random move away from them, or in random play. *Tactical* ones are near a
combination, and get a deeper search. The games show where those are at no cost: a few plies later, the mover has won
material or has ended the game.
"""

from collections.abc import Sequence

import numpy as np
from chess import A7, A8, KING, KNIGHT, PAWN

from tiltyard.chess.data.boards import CHECK, PIECE, TARGET, Array, Boards, attacks_of, random_games
from tiltyard.chess.data.positions import boards_of, distinct, has_special_move, position_table, positions_in

# The largest share of tactical positions. Games with few combinations yield less.
_TACTICAL_SHARE = 0.4
_RANDOM_PLAY_SHARE = 0.1
# Games that are rich in combinations begin one in this many plies.
_PLIES_PER_COMBINATION = 16
_COMBINATIONS_PER_PROMOTION = 12
_MOST_VARIATIONS = 6
# In pawns, by piece.
_MATERIAL = np.array([0, 1, 3, 3, 5, 9, 0])
_LEAST_GAIN = 2
# A check within this many plies of a game's end may begin a mate.
_LAST_PLIES = 5
_RANDOM_GAME_PLIES = 160
_POSITIONS_PER_RANDOM_GAME = 32
_GAMES_AT_ONCE = 512


def sample_positions(games: Sequence[Array], count: int, seed: int) -> tuple[Array, Array]:
    """Return ordinary positions and tactical ones, each shuffled. They are distinct, and at most `count` in all."""
    generator = np.random.default_rng([seed, count])
    plies_in_all = sum(map(len, games))
    tactical_count = int(_TACTICAL_SHARE * count)
    # Each position that is kept yields two, and a little more is kept since games share their openings.
    combination_rate = 0.6 * tactical_count * _PLIES_PER_COMBINATION / plies_in_all
    # Where the games have too few combinations, each is varied more often.
    extra_variations = min(_MOST_VARIATIONS, int(2 * (combination_rate - 1)))
    ordinary_rate = 0.55 * count / plies_in_all

    ordinary = []
    tactical = []
    for start in range(0, len(games), _GAMES_AT_ONCE):
        some_games = games[start : start + _GAMES_AT_ONCE]
        positions = positions_in(some_games)
        special_pawn_move = has_special_move(positions) & (positions["ply"][:, PIECE] == PAWN)
        kept, branch_points, combinations = generator.random((3, len(positions)))
        ordinary.append(positions[special_pawn_move | (kept < ordinary_rate)])
        ordinary.append(after_random_move(positions[branch_points < ordinary_rate], generator))
        is_chosen = begins_combination(positions, list(map(len, some_games))) & (combinations < combination_rate)
        indices = np.flatnonzero(is_chosen)
        tactical += _around_combinations(positions, indices, generator)
        tactical += [after_random_move(positions[indices - 1], generator) for _ in range(extra_variations)]

    tactical_positions = generator.permutation(distinct(np.concatenate(tactical)))[:tactical_count]
    ordinary += _random_play(int(_RANDOM_PLAY_SHARE * count), generator)
    together = distinct(np.concatenate([tactical_positions, *ordinary]))
    ordinary_positions = generator.permutation(together[len(tactical_positions) :])
    return ordinary_positions[: count - len(tactical_positions)], tactical_positions


def begins_combination(positions: Array, game_lengths: list[int]) -> Array:
    """Return (N,): whether the mover goes on to win material in two or three moves, or gives one of the last checks.

    `positions` are those of whole games, in order.
    """
    index: Array = np.arange(len(positions))
    last: Array = np.repeat(np.cumsum(game_lengths) - 1, game_lengths)
    first: Array = last + 1 - np.repeat(game_lengths, game_lengths)
    cells: Array = positions["cells"]
    material = (np.sign(cells) * _MATERIAL[np.abs(cells)]).sum(axis=1)

    def lead_after(plies: int) -> Array:
        later = np.clip(index + plies, first, last)
        return np.where((later - index) % 2, -material[later], material[later])

    def has_gained_by(move: int) -> Array:
        # To take back what was just taken is no gain, and nor is what the opponent then takes back.
        kept = np.minimum(lead_after(2 * move - 1), lead_after(2 * move))
        return np.asarray(kept - np.maximum(material, lead_after(-1)) >= _LEAST_GAIN)

    gives_check = positions["ply"][:, CHECK] > 0
    is_forcing = gives_check | (cells[index, positions["ply"][:, TARGET]] < 0)
    wins_material = ~has_gained_by(1) & (has_gained_by(2) | is_forcing & has_gained_by(3))
    return np.asarray((index > first) & (wins_material | gives_check & (last - index < _LAST_PLIES)))


def _around_combinations(positions: Array, indices: Array, generator: np.random.Generator) -> list[Array]:
    """Return the positions at these indices, some in which the threat could still be met, and variations of both."""
    combinations = positions[indices]
    threats = positions[indices - 1]
    promotions = with_knight_promotion(combinations[::_COMBINATIONS_PER_PROMOTION], generator)
    return [combinations, threats[::2], after_random_move(threats[1::2], generator), promotions]


def after_random_move(positions: Array, generator: np.random.Generator) -> Array:
    """Return each position after a random move, unless that ends the game. It often leaves a piece or mate to take."""
    _, last_plies, boards = boards_of(positions).play_random(generator)
    return _with_random_ply(boards, last_plies, generator)


def with_knight_promotion(positions: Array, generator: np.random.Generator) -> Array:
    """Return those positions in which a pawn can be placed so that it would give check by becoming a knight.

    Games hold too few promotions to anything but a queen for a model to learn when one is right.
    """
    cells: Array = positions["cells"]
    enemy_king = (cells == -KING).argmax(axis=1)
    is_free = (cells[:, A8:] == 0) & (cells[:, A7:A8] == 0)
    good_files = is_free & attacks_of(KNIGHT, enemy_king)[:, A8:]
    is_possible = good_files.any(axis=1) & (cells == PAWN).any(axis=1)

    positions = positions[is_possible]
    boards = boards_of(positions)
    rows = np.arange(len(positions))
    file = (good_files[is_possible] * generator.random((len(rows), 8))).argmax(axis=1)
    boards.cells[rows, (boards.cells == PAWN).argmax(axis=1)] = 0
    boards.cells[rows, A7 + file] = PAWN
    boards.en_passant[:] = -1
    is_quiet = ~boards.in_check() & ~boards.passed().in_check() & (positions["last_ply"][:, CHECK] == 0)
    return _with_random_ply(boards[is_quiet], positions["last_ply"][is_quiet], generator)


def _with_random_ply(boards: Boards, last_plies: Array, generator: np.random.Generator) -> Array:
    """Return a table of those boards that have a legal move."""
    can_move, plies, _ = boards.play_random(generator)
    return position_table(boards[can_move], last_plies[can_move], plies)


def _random_play(count: int, generator: np.random.Generator) -> list[Array]:
    """Return tables of `count` positions in all, from games of random moves."""
    tables = []
    positions_at_once = _POSITIONS_PER_RANDOM_GAME * _GAMES_AT_ONCE
    for start in range(0, count, positions_at_once):
        wanted = min(count - start, positions_at_once)
        generated = random_games(1 + wanted // _POSITIONS_PER_RANDOM_GAME, _RANDOM_GAME_PLIES, generator)
        tables.append(generator.permutation(positions_in(generated))[:wanted])
    return tables
