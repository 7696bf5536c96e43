"""The squares model's loss at each position: the teacher's moves, the position's value, and which moves are legal.

Shapes: N positions, K moves that the teacher valued.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from chess import QUEEN
from torch import Tensor, nn

from tiltyard.chess.data.boards import CHECK, PROMOTION, Array, Boards
from tiltyard.chess.data.positions import boards_of, cells_with_castling
from tiltyard.chess.data.teacher import PAIR, VALUE
from tiltyard.chess.models.model import PAIRS
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.training.board_losses import ROW_OF_PAIR, from_other_side, memory_loss
from tiltyard.models.hardware import Hardware
from tiltyard.training.objective import Tally

# The target distribution averages two softmaxes of the teacher's values, at these temperatures in centipawns. The sharp
# one finds the best move, and the soft one tells sound moves from unsound.
_SHARP_TEMPERATURE = 15
_SOFT_TEMPERATURE = 80
# The chance of winning is taken to be sigmoid(centipawns / this).
_VALUE_SCALE = 300
_VALUE_WEIGHT = 1.0
_LEGALITY_WEIGHT = 0.15
# The starting board counts once for this many positions.
_POSITIONS_PER_START = 16


@dataclass
class TeacherBatch:
    """Labelled positions for one forward pass."""

    positions: Array
    labels: Array
    """(N, 2, K), as `TeacherEngine.label` returns them."""
    memory_positions: Array
    """As many other positions, whose plies the memory learns from."""


class TeacherLoss(nn.Module):
    """The squares model's network, wrapped so that a forward pass returns a batch's summed loss and its metrics."""

    def __init__(self, network: SquareNetwork, hardware: Hardware) -> None:
        super().__init__()
        self.network = network
        self.hardware = hardware

    def forward(self, batch: TeacherBatch) -> tuple[Tensor, Tally]:
        boards = boards_of(batch.positions)
        last_plies = self._tensor(batch.positions["last_ply"])
        with self.hardware.autocast():
            hidden, move_logits, legality_logits = self.network(last_plies, self._tensor(cells_with_castling(boards)))
        hidden = hidden.float()

        # The teacher's moves, as (N, K) rows of the move head. An unused column has the row -1.
        rows = self._tensor(ROW_OF_PAIR[batch.labels[:, PAIR]])
        values = self._tensor(batch.labels[:, VALUE]).float().masked_fill(rows < 0, -1e6)
        sharp = (values / _SHARP_TEMPERATURE).softmax(-1)
        soft = (values / _SOFT_TEMPERATURE).softmax(-1)
        teacher_probs = (sharp + soft) / 2 * (rows >= 0)
        move_loss = -(teacher_probs * move_logits.log_softmax(-1).gather(1, rows.clamp_min(0))).sum()

        win_chance = (values[:, 0] / _VALUE_SCALE).sigmoid()
        value_loss = F.binary_cross_entropy_with_logits(self.network.value(hidden)[:, 0], win_chance, reduction="sum")

        plies = self._tensor(batch.positions["ply"])
        promotion_logits, check_logits = self.network.ending(hidden.detach(), plies)
        promotions = QUEEN * (plies[:, PROMOTION] > 0)  # The teacher values no other promotion.
        is_legal = self._legality_targets(boards)

        loss = move_loss + _VALUE_WEIGHT * value_loss + self._memory_loss(batch.memory_positions)
        loss = loss + _LEGALITY_WEIGHT * F.binary_cross_entropy_with_logits(legality_logits, is_legal, reduction="sum")
        loss = loss + F.cross_entropy(promotion_logits, promotions, reduction="sum")
        loss = loss + F.cross_entropy(check_logits, plies[:, CHECK], reduction="sum")

        chosen = move_logits.argmax(dim=1, keepdim=True)
        ties_for_best = values == values[:, :1]
        totals = {
            "move_loss": move_loss,
            "value_loss": value_loss,
            "legal": is_legal.gather(1, chosen).sum(),
            "best_move": ((rows == chosen) & ties_for_best).sum(),
        }
        return loss, {name: (total.item(), len(hidden)) for name, total in totals.items()}

    @torch.no_grad()
    def move_logits(self, last_plies: Array, cells: Array, micro_batch_size: int) -> Array:
        """Return the network's (N, pairs) logits for playing each move, for self-play."""
        count = len(cells)
        # A CPU compiles its bf16 products anew for each shape, so shapes must repeat.
        padding = (0, 0, 0, -count % 32)
        ply_batches = F.pad(self._tensor(last_plies), padding).split(micro_batch_size)
        cell_batches = F.pad(self._tensor(cells), padding).split(micro_batch_size)
        with self.hardware.autocast():
            logits = [self.network(*inputs)[1] for inputs in zip(ply_batches, cell_batches, strict=True)]
            return torch.cat(logits)[:count].cpu().numpy()

    def _legality_targets(self, boards: Boards) -> Tensor:
        """Return (N, pairs): 1 for each legal move, and 0 for the other pairs."""
        position, origin, target = boards.legal_moves()
        is_legal = np.zeros((len(boards.cells), len(PAIRS)), np.float32)
        is_legal[position, ROW_OF_PAIR[origin * 64 + target]] = 1
        return torch.from_numpy(is_legal).to(self.hardware.device)

    def _memory_loss(self, positions: Array) -> Tensor:
        """Return the memory's loss on each position's ply, and on the starting board."""
        memory = self.network.memory
        start_cells = self._tensor(cells_with_castling(Boards.start(1)))[0]
        start_loss = F.cross_entropy(memory.start.weight, start_cells + memory.empty)

        before = boards_of(positions)
        after = before.after(positions["ply"].astype(np.int64))
        ply_loss = memory_loss(
            memory,
            plies=self._tensor(positions["ply"]),
            last_plies=self._tensor(positions["last_ply"]),
            boards=self._tensor(cells_with_castling(before)),
            boards_after=self._tensor(from_other_side(cells_with_castling(after))),
        )
        return ply_loss + start_loss * len(positions) / _POSITIONS_PER_START

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.hardware.device)
