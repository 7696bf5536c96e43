"""Collect the positions that a model reaches by itself, from many games played side by side."""

from collections.abc import Callable

import numpy as np

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.positions import boards_of, cells_with_castling, distinct, position_table
from tiltyard.chess.training.board_losses import ROW_OF_PAIR

# Maps last plies (N, 5) and cells (N, 64) to a logit for each row of the move head.
Policy = Callable[[Array, Array], Array]

_MAX_PLIES = 60
# The share of the model's turns that are kept, and about how many positions a game then yields.
_KEEP_RATE = 0.5
_POSITIONS_PER_GAME = 14
_TEMPERATURE = 0.5


def self_play(policy: Policy, starts: Array, is_won: Array, count: int, generator: np.random.Generator) -> Array:
    """Return about `count` distinct positions from games that begin at some of the positions `starts`.

    Half the games begin where `is_won` holds, and half have a random mover as the opponent. A game that the model fails
    to finish goes on longest, and so yields the most.
    """
    game_count = 2 + count // _POSITIONS_PER_GAME
    start_indices = generator.integers(len(starts), size=game_count)
    if is_won.any():
        start_indices[::2] = generator.choice(np.flatnonzero(is_won), len(start_indices[::2]))
    boards = boards_of(starts[start_indices])
    last_plies = starts["last_ply"][start_indices]
    has_random_opponent = generator.random(game_count) < 0.5

    tables = []
    for ply_number in range(_MAX_PLIES):
        # Score every legal move. The best of logits plus Gumbel noise is a sample, and noise alone is a random move.
        game, origin, target = boards.legal_moves()
        scores = generator.gumbel(0, _TEMPERATURE, len(game))
        is_models_turn = ~has_random_opponent | (ply_number % 2 == 0)
        is_models_move = is_models_turn[game]
        if is_models_move.any():
            logits = policy(last_plies[is_models_turn], cells_with_castling(boards[is_models_turn]))
            logits_row = is_models_turn.cumsum()[game[is_models_move]] - 1
            scores[is_models_move] += logits[logits_row, ROW_OF_PAIR[(origin * 64 + target)[is_models_move]]]

        # Play the best move of each game that has one.
        best_first = np.lexsort((-scores, game))
        can_move, first_of_game = np.unique(game[best_first], return_index=True)
        if not len(can_move):
            break
        chosen = best_first[first_of_game]
        plies, after = boards[can_move].play(origin[chosen], target[chosen])

        # A game's first position has been labelled already.
        kept = is_models_turn[can_move] & (generator.random(len(can_move)) < _KEEP_RATE) & (ply_number > 0)
        tables.append(position_table(boards[can_move], last_plies[can_move], plies)[kept])

        more_than_kings = (after.cells != 0).sum(axis=1) > 2
        boards = after[more_than_kings]
        last_plies = plies[more_than_kings]
        has_random_opponent = has_random_opponent[can_move][more_than_kings]
    return generator.permutation(distinct(np.concatenate(tables)))[:count]
