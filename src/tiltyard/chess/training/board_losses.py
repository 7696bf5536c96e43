"""The board model's loss at each position: the move played, the set of legal moves, and what the move changes.

The blocks read the true board in training, so the memory learns beside them and nothing has to run ply by ply.

Shapes: B games, T plies, N positions in all, M legal moves in all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiltyard.chess.data.boards import CHECK, FLIP_RANKS, ORIGIN, PIECE, PROMOTION, TARGET, Array, pad_games, replay
from tiltyard.chess.models.model import PAIRS, Memory, Network
from tiltyard.models.hardware import Hardware
from tiltyard.training.objective import Tally

# By origin * 64 + target: that pair's row in the move head, or -1 if no piece joins the squares.
ROW_OF_PAIR = np.full(64 * 64, -1)
ROW_OF_PAIR[PAIRS] = range(len(PAIRS))

_LEGAL_SHARE_WEIGHT = 2.0
_LEGALITY_WEIGHT = 0.1


@dataclass
class GameBatch:
    """The N positions of some games, with every target that the loss needs."""

    mask: Tensor
    """(B, T): where a game has a position, and not padding."""
    last_plies: Tensor
    """(N, 5): the ply that led to each position."""
    boards: Tensor
    """(N, 64)."""
    plies: Tensor
    """(N, 5): the ply played from each position."""
    boards_after: Tensor
    """(N, 64), seen from the side that moved."""
    played_rows: Tensor
    """(N,): the move head's row for each ply."""
    legal_moves: Tensor
    """(2, M): each legal move's position, and its row in the move head."""
    human: bool
    """False for games of random moves."""

    @classmethod
    def of(cls, games: Sequence[Array], human: bool, device: torch.device) -> "GameBatch":
        """Replay games, each of (T, 5) plies, and list the legal moves of every position."""
        padded = pad_games(games)
        mask = padded[:, 1:, PIECE] > 0
        plies = padded[:, 1:][mask]
        history = replay(padded[:, 1:])
        before = history[:, :-1][mask]
        position, origin, target = before.legal_moves()

        def to_tensor(array: Array) -> Tensor:
            return torch.from_numpy(array).to(device, torch.long)

        return cls(
            mask=torch.from_numpy(mask).to(device),
            last_plies=to_tensor(padded[:, :-1][mask]),
            boards=to_tensor(before.cells),
            plies=to_tensor(plies),
            boards_after=to_tensor(from_other_side(history.cells[:, 1:][mask])),
            played_rows=to_tensor(ROW_OF_PAIR[plies[:, ORIGIN] * 64 + plies[:, TARGET]]),
            legal_moves=to_tensor(np.stack([position, ROW_OF_PAIR[origin * 64 + target]])),
            human=human,
        )


def from_other_side(cells: Array) -> Array:
    """Return boards (N, 64) as the other side sees them."""
    return -cells[:, np.arange(64) ^ FLIP_RANKS]


class BoardLoss(nn.Module):
    """The board model's network, wrapped so that a forward pass returns a batch's summed loss and its metrics."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network = network
        self.hardware = hardware

    def forward(self, batch: GameBatch) -> tuple[Tensor, Tally]:
        with self.hardware.autocast():
            hidden, logits = self.network(batch.last_plies, batch.boards, batch.mask)
        count = len(hidden)

        # Gather the M legal moves, and add up the probability that each position puts on them.
        position, row = batch.legal_moves
        flat_indices = position * len(PAIRS) + row
        log_probs = logits.log_softmax(-1)
        legal_logits = logits.flatten().index_select(0, flat_indices).float()
        legal_log_probs = log_probs.flatten().index_select(0, flat_indices).float()
        legal_share = legal_log_probs.new_zeros(count).index_add(0, position, legal_log_probs.exp())

        promotion_logits, check_logits = self.network.ending(hidden, batch.plies)
        loss = F.cross_entropy(promotion_logits, batch.plies[:, PROMOTION], reduction="sum")
        loss = loss + F.cross_entropy(check_logits, batch.plies[:, CHECK], reduction="sum")
        loss = loss + self._memory_loss(batch)
        loss = loss - _LEGAL_SHARE_WEIGHT * (legal_share + 1e-9).log().sum()
        # Each pair of squares is also asked whether it is legal, which says far more than one move does. This is
        # binary cross-entropy, written so that it needs no dense table of targets.
        legality_loss = F.softplus(logits).sum(-1).float().sum() - legal_logits.sum()
        loss = loss + _LEGALITY_WEIGHT * legality_loss

        share_name = "legal_share" if batch.human else "legal_share_random"
        tally: Tally = {share_name: (legal_share.sum().item(), count)}
        if batch.human:  # A random game teaches the rules, and its choice of moves is not worth copying.
            was_played = row == batch.played_rows[position]
            move_loss = -(legal_log_probs * was_played).sum()
            loss = loss + move_loss
            tally["move_loss"] = (move_loss.item(), count)
        return loss, tally

    def _memory_loss(self, batch: GameBatch) -> Tensor:
        """Return the memory's loss on every ply, and on the starting board once for each game."""
        memory = self.network.memory
        start_loss = F.cross_entropy(memory.start.weight, batch.boards[0] + memory.empty) * len(batch.mask)
        return memory_loss(memory, batch.plies, batch.last_plies, batch.boards, batch.boards_after) + start_loss


def memory_loss(memory: Memory, plies: Tensor, last_plies: Tensor, boards: Tensor, boards_after: Tensor) -> Tensor:
    """Return the summed loss of predicting which squares each of N plies changes, and what those then hold."""
    change_logits, roles, ply_logits = memory(plies, last_plies)
    changed = boards != boards_after
    position, square = changed.nonzero().T
    cell_logits = memory.cell_logits(roles[position, square], ply_logits[position])
    change_loss = F.binary_cross_entropy_with_logits(change_logits, changed.float(), reduction="sum")
    cell_loss = F.cross_entropy(cell_logits, boards_after[changed] + memory.empty, reduction="sum")
    return change_loss + cell_loss
