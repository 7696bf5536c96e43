"""What the board model is asked about each position: the move played, the legal moves, and what the move changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiltyard.chess.data.boards import Array, replay, side_by_side
from tiltyard.chess.data.notation import parse
from tiltyard.chess.models.model import PAIRS, TURN, Memory, Network
from tiltyard.models.hardware import Hardware
from tiltyard.training.objective import Tally

ROW_OF_PAIR = np.full(64 * 64, -1)
ROW_OF_PAIR[PAIRS] = range(len(PAIRS))
_LEGAL_WEIGHT, _SET_WEIGHT = 2.0, 0.1


@cache
def _ply(word: str) -> tuple[int, ...]:
    piece, move, check = parse(word)
    turn = 0 if piece.color else TURN
    return piece.piece_type, move.from_square ^ turn, move.to_square ^ turn, move.promotion or 0, check


def plies_of(game: str) -> Array:
    return np.array([_ply(word) for word in game.split()])


@dataclass
class Positions:
    """The N positions of some games, with all that is true of them."""

    real: Tensor
    """(B, T): which places hold a position."""
    last_plies: Tensor
    boards: Tensor
    plies: Tensor
    boards_after: Tensor
    """Seen from the side that moved."""
    played: Tensor
    """The row of the head for each ply."""
    legal: Tensor
    """(2, moves): the position and the row of the head of each legal move."""
    human: bool

    @classmethod
    def of(cls, games: Sequence[Array], human: bool, device: torch.device) -> "Positions":
        padded = side_by_side(games)
        real, boards = padded[:, 1:, 0] > 0, replay(padded[:, 1:])
        before, plies = boards[:, :-1][real], padded[:, 1:][real]
        after = -boards.cells[:, 1:][real][:, np.arange(64) ^ TURN]
        position, origin, target = before.moves()
        legal = np.stack([position, ROW_OF_PAIR[origin * 64 + target]])
        parts = (padded[:, :-1][real], before.cells, plies, after, ROW_OF_PAIR[plies[:, 1] * 64 + plies[:, 2]], legal)
        last, cells, made, result, played, moves = (torch.from_numpy(part).to(device, torch.long) for part in parts)
        return cls(torch.from_numpy(real).to(device), last, cells, made, result, played, moves, human)


class Losses(nn.Module):
    """The blocks read the true board in training, so the memory learns beside them and nothing runs ply by ply."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.hardware = network, hardware

    def forward(self, batch: Positions) -> tuple[Tensor, Tally]:
        with self.hardware.autocast():
            x, logits = self.network(batch.last_plies, batch.boards, batch.real)
        position, row = batch.legal
        places = position * len(PAIRS) + row
        legal, log_p = (part.flatten().index_select(0, places).float() for part in (logits, logits.log_softmax(-1)))
        legal_share = log_p.new_zeros(len(x)).index_add(0, position, log_p.exp())
        promotion, check = self.network.ending(x, batch.plies)
        loss = F.cross_entropy(promotion, batch.plies[:, 3], reduction="sum")
        loss = loss + F.cross_entropy(check, batch.plies[:, 4], reduction="sum") + self._memory(batch)
        loss = loss - _LEGAL_WEIGHT * (legal_share + 1e-9).log().sum()
        # Each pair of squares is also asked whether it is legal, which says far more than one move does.
        loss = loss + _SET_WEIGHT * (F.softplus(logits).sum(-1).float().sum() - legal.sum())
        name = "legal_share" if batch.human else "legal_share_random"
        tally: Tally = {name: (legal_share.sum().item(), len(x))}
        if batch.human:  # A random game teaches the rules, and its choice of moves is not worth copying.
            surprise = -(log_p * (row == batch.played[position])).sum()
            loss, tally["move_loss"] = loss + surprise, (surprise.item(), len(x))
        return loss, tally

    def _memory(self, batch: Positions) -> Tensor:
        memory = self.network.memory
        start = F.cross_entropy(memory.start.weight, batch.boards[0] + memory.empty) * len(batch.real)
        return memory_loss(memory, batch.plies, batch.last_plies, batch.boards, batch.boards_after) + start


def memory_loss(memory: Memory, plies: Tensor, last_plies: Tensor, boards: Tensor, boards_after: Tensor) -> Tensor:
    changes, roles, moved = memory(plies, last_plies)
    changed = boards != boards_after
    position, square = changed.nonzero().T
    cells = memory.cells(roles[position, square], moved[position])
    which = F.binary_cross_entropy_with_logits(changes, changed.float(), reduction="sum")
    return which + F.cross_entropy(cells, boards_after[changed] + memory.empty, reduction="sum")
