"""What the squares model is asked about each position: the teacher's moves and value, and which moves are legal."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from chess import QUEEN
from torch import Tensor, nn

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.positions import boards_of, marked, mirrored, rights
from tiltyard.chess.models.model import PAIRS, TURN
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.training.board_losses import ROW_OF_PAIR, memory_loss
from tiltyard.models.hardware import Hardware
from tiltyard.training.objective import Tally

# In hundredths of a pawn. The sharp half of the target finds the best move, and the soft half tells sound from unsound.
_SHARP, _SOFT, _EVEN = 15, 80, 300
_SET_WEIGHT, _VALUE_WEIGHT = 0.15, 1.0


def varied(places: Array, labels: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """Mirror some positions, and hide the last move of a few, as a set-up position does."""
    places, labels = places.copy(), labels.copy()
    turned = ~rights(places).any(1) & (generator.random(len(places)) < 0.5)
    places[turned] = mirrored(places[turned])
    labels[:, 0] ^= np.where(turned[:, None] & (labels[:, 0] >= 0), 7 * 64 + 7, 0).astype(labels.dtype)
    places["last"][(places["passed"] < 0) & (generator.random(len(places)) < 0.05)] = 0
    return places, labels


@dataclass
class Lesson:
    places: Array
    labels: Array
    moves: Array
    """Other places, whose plies the memory learns from."""


class Taught(nn.Module):
    def __init__(self, network: SquareNetwork, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.hardware = network, hardware

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.hardware.device)

    @torch.no_grad()
    def logits(self, last: Array, cells: Array, room: int) -> Array:
        # A processor compiles its bf16 products anew for each shape, so shapes must repeat.
        parts = (F.pad(self._tensor(part), (0, 0, 0, -len(part) % 32)).split(room) for part in (last, cells))
        with self.hardware.autocast():
            return torch.cat([self.network(*some)[1] for some in zip(*parts, strict=True)])[: len(last)].cpu().numpy()

    def forward(self, lesson: Lesson) -> tuple[Tensor, Tally]:
        places, boards = lesson.places, boards_of(lesson.places)
        with self.hardware.autocast():
            x, logits, legal = self.network(self._tensor(places["last"]), self._tensor(marked(boards)))
        position, origin, target = boards.moves()
        allowed = np.zeros((len(places), len(PAIRS)), np.float32)
        allowed[position, ROW_OF_PAIR[origin * 64 + target]] = 1
        is_legal = torch.from_numpy(allowed).to(x.device)
        rows, values = self._tensor(ROW_OF_PAIR[lesson.labels[:, 0]]), self._tensor(lesson.labels[:, 1]).float()
        values, x = values.masked_fill(rows < 0, -1e6), x.float()
        wanted = ((values / _SHARP).softmax(-1) + (values / _SOFT).softmax(-1)) / 2 * (rows >= 0)
        move_loss = -(wanted * logits.log_softmax(-1).gather(1, rows.clamp_min(0))).sum()
        chances = (values[:, 0] / _EVEN).sigmoid()
        value_loss = F.binary_cross_entropy_with_logits(self.network.value(x)[:, 0], chances, reduction="sum")
        plies = self._tensor(places["ply"])
        promotion, check = self.network.ending(x.detach(), plies)
        loss = move_loss + _VALUE_WEIGHT * value_loss + self._memory(lesson.moves)
        loss = loss + _SET_WEIGHT * F.binary_cross_entropy_with_logits(legal, is_legal, reduction="sum")
        loss = loss + F.cross_entropy(promotion, QUEEN * (plies[:, 3] > 0), reduction="sum")
        loss = loss + F.cross_entropy(check, plies[:, 4], reduction="sum")
        chosen = logits.argmax(1, keepdim=True)
        figures = {"move_loss": move_loss, "value_loss": value_loss, "legal": is_legal.gather(1, chosen).sum()}
        figures["best_move"] = ((rows == chosen) & (values == values[:, :1])).sum()
        return loss, {name: (total.item(), len(x)) for name, total in figures.items()}

    def _memory(self, places: Array) -> Tensor:
        before, memory = boards_of(places), self.network.memory
        after = -marked(before.after(places["ply"].astype(np.int64)))[:, np.arange(64) ^ TURN]
        start = F.cross_entropy(memory.start.weight, self._tensor(marked(before.start(1)))[0] + memory.empty)
        given = map(self._tensor, (places["ply"], places["last"], marked(before), after))
        return memory_loss(memory, *given) + start * len(places) / 16
