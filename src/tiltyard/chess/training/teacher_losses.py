"""The squares model's loss at each position: the teacher's moves, the value, the legal moves and the threats.

Shapes: N positions, K moves that the teacher valued.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from chess import KNIGHT, PAWN
from torch import Tensor, nn

from tiltyard.chess.data.boards import CHECK, FLIP_RANKS, PROMOTION, Array, Boards
from tiltyard.chess.data.positions import boards_of, cells_with_castling
from tiltyard.chess.data.teacher import PAIR, PROMOTED, REPLY, VALUE
from tiltyard.chess.models.model import PAIRS
from tiltyard.chess.models.squares import SquareNetwork, run_blocks
from tiltyard.chess.training.board_losses import ROW_OF_PAIR, from_other_side, memory_loss
from tiltyard.chess.training.fused_blocks import can_fuse, run_fused
from tiltyard.chess.training.threat_losses import ThreatLoss
from tiltyard.models.hardware import Hardware
from tiltyard.training.objective import Tally

# The target distribution averages two softmaxes of the teacher's values, at these temperatures in centipawns. The sharp
# one finds the best move, and the soft one tells sound moves from unsound.
_SHARP_TEMPERATURE = 15
_SOFT_TEMPERATURE = 80
# The chance of winning is taken to be sigmoid(centipawns / this).
VALUE_SCALE = 300
_VALUE_WEIGHT = 1.0
_LEGALITY_WEIGHT = 0.15
_ATTACK_WEIGHT = 0.02
_REPLY_WEIGHT = 0.2
# The replies to at most this many moves of a position are learned.
_REPLIES = 8
# The starting board counts once for this many positions.
_POSITIONS_PER_START = 16


@dataclass
class TeacherBatch:
    """Labelled positions for one forward pass."""

    positions: Array
    labels: Array
    """(N, 4, K), as `TeacherEngine.label` returns them."""
    repeats: Array
    """(N, K): whether each of those moves would bring back an earlier position."""
    memory_positions: Array
    """As many other positions, whose plies the memory learns from."""


class TeacherLoss(nn.Module):
    """The squares model's network, wrapped so that a forward pass returns a batch's summed loss and its metrics."""

    def __init__(self, network: SquareNetwork, hardware: Hardware) -> None:
        super().__init__()
        self.network = network
        self.hardware = hardware
        self.threats = ThreatLoss(network.places.embedding_dim).to(hardware.device)
        self._run_blocks = run_fused if can_fuse(network, hardware) else run_blocks

    def forward(self, batch: TeacherBatch) -> tuple[Tensor, Tally]:
        boards = boards_of(batch.positions)
        labels = self._tensor(batch.labels)
        is_labelled = labels[:, PAIR] >= 0
        rows = self._tensor(ROW_OF_PAIR[batch.labels[:, PAIR]]).clamp_min(0)  # (N, K) rows of the move head.
        repeats = self._tensor(batch.repeats)
        repeating_pairs = rows.new_zeros(len(rows), len(PAIRS), dtype=torch.float32).scatter_add_(
            1, rows, repeats.float()
        )
        inputs = self._tensor(batch.positions["last_ply"]), self._tensor(cells_with_castling(boards)), repeating_pairs
        with self.hardware.autocast():
            states, move_logits, legality_logits = self.network(*inputs, self._run_blocks)
        states = states.float()

        # A repetition leads to a draw, so it is worth nothing to the side that is ahead.
        values = labels[:, VALUE].float().masked_fill(~is_labelled, -1e6)
        move_values = torch.where(repeats > 0, values.clamp_max(0), values)
        sharp = (move_values / _SHARP_TEMPERATURE).softmax(-1)
        soft = (move_values / _SOFT_TEMPERATURE).softmax(-1)
        teacher_probs = (sharp + soft) / 2 * is_labelled
        move_loss = -(teacher_probs * move_logits.log_softmax(-1).gather(1, rows)).sum()

        win_chance = (values[:, 0] / VALUE_SCALE).sigmoid()
        value_logits = self.network.value(states.mean(dim=1))[:, 0]
        value_loss = F.binary_cross_entropy_with_logits(value_logits, win_chance, reduction="sum")

        is_legal = self._legality_targets(boards)
        legality_loss = F.binary_cross_entropy_with_logits(legality_logits, is_legal, reduction="sum")

        loss = move_loss + _VALUE_WEIGHT * value_loss + _LEGALITY_WEIGHT * legality_loss
        loss = loss + self._threat_loss(states, boards, labels)
        loss = loss + self._ending_loss(states, batch)
        loss = loss + self._memory_loss(batch.memory_positions)

        chosen = move_logits.argmax(dim=1, keepdim=True)
        ties_for_best = is_labelled & (move_values == move_values.amax(dim=1, keepdim=True))
        totals = {
            "move_loss": move_loss,
            "value_loss": value_loss,
            "legal": is_legal.gather(1, chosen).sum(),
            "best_move": ((rows == chosen) & ties_for_best).sum(),
        }
        return loss, {name: (total.item(), len(states)) for name, total in totals.items()}

    def _threat_loss(self, states: Tensor, boards: Boards, labels: Tensor) -> Tensor:
        """Return the weighted losses of each square's attackers, and of the replies to some of the labelled moves."""
        enemies = boards.passed().attackers()[:, np.arange(64) ^ FLIP_RANKS]
        attackers = torch.from_numpy(np.concatenate([boards.attackers(), enemies], axis=2)).to(states.device)
        attack_loss = self.threats.attack_loss(states, attackers)

        # The best moves that have a reply are those that the model could be tempted by.
        columns = (labels[:, REPLY] < 0).byte().argsort(dim=1, stable=True)[:, :_REPLIES]
        moves, replies = (labels[:, row].gather(1, columns) for row in (PAIR, REPLY))
        return _ATTACK_WEIGHT * attack_loss + _REPLY_WEIGHT * self.threats.reply_loss(states, moves, replies)

    def _ending_loss(self, states: Tensor, batch: TeacherBatch) -> Tensor:
        """Return the loss of how two moves of each position end: its own ply, and the teacher's best promotion."""
        plies = self._tensor(batch.positions["ply"])
        promotion_logits, check_logits = self.network.ending_logits(states, plies)
        loss = F.cross_entropy(check_logits, plies[:, CHECK], reduction="sum")
        # Which piece a ply promotes to is chance, so it shows only whether there is a promotion.
        log_chance_of_none = promotion_logits.log_softmax(-1)[:, 0]
        log_chance_of_any = promotion_logits.log_softmax(-1)[:, KNIGHT:].logsumexp(-1)
        loss = loss - torch.where(plies[:, PROMOTION] > 0, log_chance_of_any, log_chance_of_none).sum()

        can_promote = np.flatnonzero(batch.labels[:, PROMOTED].any(axis=1))
        best = batch.labels[can_promote, :, (batch.labels[can_promote, PROMOTED] > 0).argmax(axis=1)]
        origins, targets = np.divmod(best[:, PAIR], 64)
        promotions = self._tensor(np.column_stack([np.full(len(best), PAWN), origins, targets, best[:, PROMOTED]]))
        promotion_logits, _ = self.network.ending_logits(states[self._tensor(can_promote)], promotions)
        return loss + F.cross_entropy(promotion_logits, promotions[:, PROMOTION], reduction="sum")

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
