"""The positions that a model reaches by itself, from many games played side by side."""

from collections.abc import Callable

import numpy as np

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.positions import boards_of, distinct, marked, table
from tiltyard.chess.training.board_losses import ROW_OF_PAIR

_PLIES, _KEPT, _NOISE = 60, 0.5, 0.5
# (last plies, marked cells) to a logit for each row of the head.
Policy = Callable[[Array, Array], Array]


def practise(policy: Policy, starts: Array, won: Array, count: int, generator: np.random.Generator) -> Array:
    """About `count` positions. Half the games begin where `won` holds, and half have a random mover as the opponent.

    A game that the model fails to finish goes on longest, and so yields the most.
    """
    games, found = 2 + count // 14, []
    first = generator.integers(len(starts), size=games)
    if won.any():
        first[::2] = generator.choice(np.flatnonzero(won), len(first[::2]))
    boards, last, careless = boards_of(starts[first]), starts["last"][first], generator.random(games) < 0.5
    for number in range(_PLIES):
        board, origin, target = boards.moves()
        thinks, keys = ~careless | (number % 2 == 0), generator.gumbel(0, _NOISE, len(board))
        if (asked := thinks[board]).any():
            logits = policy(last[thinks], marked(boards[thinks]))
            keys[asked] += logits[thinks.cumsum()[board[asked]] - 1, ROW_OF_PAIR[(origin * 64 + target)[asked]]]
        order = np.lexsort((-keys, board))
        alive, best = np.unique(board[order], return_index=True)
        if not len(alive):
            break
        plies, after = boards[alive].make(origin[order[best]], target[order[best]])
        kept = thinks[alive] & (generator.random(len(alive)) < _KEPT) & (number > 0)
        found.append(table(boards[alive], last[alive], plies)[kept])
        going = (after.cells != 0).sum(1) > 2
        boards, last, careless = after[going], plies[going], careless[alive][going]
    return generator.permutation(distinct(np.concatenate(found)))[:count]
