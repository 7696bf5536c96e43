"""A chess player whose transformer has a position for each square. Like model.py, it is copied into a saved model.

Weights that all squares share learn a pattern once for the whole board, so they need far fewer examples than a flat
network does. The geometry of the board is given: which squares lie on a line, between two others, or close by. Which
pieces block a line, how each moves and what is legal are learned, and nothing here masks a move.

Shapes: N positions, 64 squares, H heads. A board is as in model.py, but a rook or king that has not moved is 7 or 8.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .model import PAIRS, TOKENS, TURN, BoardConfig, BoardModel, Ending, Memory, norm

# A game from a set-up position opens with one of these for each square, from a1 to h8. White moves first.
CELL_TOKENS = [f"<{name}>" for name in ("k0", "r0", *"kqrbnp.PNBRQK", "R0", "K0")]
_CELLS, _RELATIONS, _HEAD_WIDTH, _PAIRED = len(CELL_TOKENS), 8, 16, 32


class SquaresConfig(BoardConfig):
    model_type = "tiltyard_chess_squares"
    tokens = len(TOKENS) + _CELLS

    def __init__(self, **options: Any) -> None:
        """Without this, transformers 5 would write one that passes over the parent's."""
        super().__init__(**options)


class Geometry:
    """Tables over pairs of squares. They are no buffers, since some versions of transformers load those empty."""

    def __init__(self, device: torch.device) -> None:
        squares = torch.arange(64, device=device)
        ranks, files = (line[None] - line[:, None] for line in (squares // 8, squares % 8))
        self.steps, far = (ranks + 7) * 15 + files + 7, torch.maximum(ranks.abs(), files.abs())
        lines = torch.stack([ranks == 0, files == 0, ranks == files, ranks == -files], 1) & (far[:, None] > 0)
        beside = files.abs() == 1
        near = torch.stack([(ranks * files).abs() == 2, far == 1, beside & (ranks == 1), beside & (ranks == -1)], 1)
        self.relations = torch.cat([lines, near], 1)
        way = torch.where(lines.any(1), ranks.sign() * 3 + files.sign(), 0)
        on_the_way = (way[:, :, None] == way[:, None]) & (way[:, None] != 0) & (far[:, :, None] < far[:, None])
        self.between = on_the_way.transpose(0, 1).flatten(1).float()
        self.pairs = torch.tensor(PAIRS, device=device)
        # Some piece makes each of exactly 64 steps, so a square has an output for each.
        self.outputs = self.pairs // 64 * 64 + self.steps.flatten()[self.pairs].unique(return_inverse=True)[1]
        self.between_pairs = self.between[:, self.pairs]


class Attention(nn.Module):
    """Over the whole board, with a learned leaning for each step from one square to another."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(config.n_embd, config.n_head * _HEAD_WIDTH, bias=False) for _ in "qkv")
        self.mix = nn.Linear(config.n_head * _HEAD_WIDTH, config.n_embd, bias=False)
        self.leanings = nn.Parameter(torch.zeros(config.n_head * 225))

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in (self.q, self.k, self.v))
        scores = (q * _HEAD_WIDTH**-0.5) @ k.transpose(-1, -2) + (4 * self.leanings.view(-1, 225)[:, steps]).to(q.dtype)
        return self.mix((scores.softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2))


class SquareBlock(nn.Module):
    """Each square hears from those that it sees, relation by relation. These heads add where a softmax would average,
    since an exchange turns on counts. Full attention costs as much as the rest, so only every second block has it.
    """

    def __init__(self, config: BoardConfig, attends: bool) -> None:
        super().__init__()
        self.say = nn.Linear(config.n_embd, config.n_embd // 4, bias=False)
        self.hear = nn.Linear(config.n_embd // 4 * _RELATIONS, config.n_inner, bias=False)
        self.up = nn.Linear(config.n_embd, config.n_inner, bias=False)
        self.down = nn.Linear(config.n_inner, config.n_embd, bias=False)
        self.attention = Attention(config) if attends else None

    def forward(self, x: Tensor, sight: Tensor, steps: Tensor) -> Tensor:
        own = norm(x)
        heard = (sight @ self.say(own)).view(len(x) * 64, -1)
        inner = torch.addmm(self.up(own).flatten(0, 1), heard, self.hear.weight.T).relu_()
        x = self.down(inner).view(x.shape) + x
        return x + self.attention(own, steps) if self.attention else x


class MoveHead(nn.Module):
    """A logit for each pair: from its origin for that step, and from its two ends together."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.steps, self.origins, self.targets = (nn.Linear(width, size, bias=False) for size in (64, _PAIRED, _PAIRED))
        self.bias = nn.Parameter(torch.zeros(len(PAIRS)))

    def forward(self, x: Tensor, geometry: Geometry) -> Tensor:
        alone, together = self.steps(x).flatten(1), (self.origins(x) @ self.targets(x).transpose(1, 2)).flatten(1)
        alone, together = (
            alone.gather(1, geometry.outputs.expand(len(x), -1)),
            together.gather(1, geometry.pairs.expand(len(x), -1)),
        )
        return alone.add(together, alpha=0.25).float() + self.bias


class SquareNetwork(nn.Module):
    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.memory = Memory(_CELLS)
        # After the cells: the last move's origin, its target, and whether it gave check.
        self.cells, self.places = nn.Embedding(_CELLS + 3, config.n_embd), nn.Embedding(64, config.n_embd)
        self.opacity = nn.Parameter(torch.zeros(_CELLS))
        self.blocks = nn.ModuleList(SquareBlock(config, at % 2 == 1) for at in range(config.n_layer))
        self.head, self.rules = MoveHead(config.n_embd), MoveHead(config.n_embd)
        self.value = nn.Sequential(nn.Linear(config.n_embd, 32), nn.ReLU(), nn.Linear(32, 1))
        self.ending = Ending(config.n_embd)
        nn.init.normal_(self.places.weight, std=0.3)
        nn.init.constant_(self.rules.bias, -4)  # About one pair in sixty is legal.
        self._geometry: dict[torch.device, Geometry] = {}

    def forward(self, last_plies: Tensor, boards: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A summary of each position, and two logits for each pair of squares: to play it, and that it is legal."""
        if boards.device not in self._geometry:
            with torch.inference_mode(False):
                self._geometry[boards.device] = Geometry(boards.device)
        geometry, squares = self._geometry[boards.device], torch.arange(64, device=boards.device)
        cells = self.opacity.new_zeros(*boards.shape, _CELLS).scatter_(-1, boards[..., None] + _CELLS // 2, 1)
        ends = (squares[:, None] == last_plies[:, None, 1:3] ^ TURN) & (last_plies[:, None, :1] > 0)
        marks = torch.cat([ends, last_plies[:, None, 4:].expand(-1, 64, -1) > 0], -1)
        x = torch.cat([cells, marks.to(cells.dtype)], -1) @ self.cells.weight
        x = x + self.places.weight.to(x.dtype)
        opaque = 8 * (self.opacity - self.opacity.min())[boards + _CELLS // 2]
        sight = (-opaque.detach() @ geometry.between).exp_().view(-1, 64, 1, 64)
        sight = (sight * geometry.relations.to(sight.dtype)).flatten(1, 2)
        for block in self.blocks:
            x = block(x, sight, geometry.steps)
        x = norm(x)
        legal = self.rules(x, geometry) - opaque @ geometry.between_pairs
        return x.mean(1), self.head(x, geometry) + F.logsigmoid(legal), legal


class SquaresModel(BoardModel):
    config_class = SquaresConfig
    network_class: Any = SquareNetwork
    _no_split_modules = ["SquareNetwork"]  # noqa: RUF012

    def think(self, input_ids: Tensor, plies: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        is_cell = input_ids >= len(TOKENS)
        start = self.network.memory.first_board().repeat(len(plies), 1)
        set_up = is_cell.sum(1) == 64
        start[set_up] = input_ids[is_cell & set_up[:, None]].view(-1, 64) - len(TOKENS) - _CELLS // 2
        boards = self.network.memory.boards(plies, start)[:, first:]
        x, logits, legal = self.network(plies[:, first:].flatten(0, 1), boards.flatten(0, 1))
        # In play, a doubt about a move's legality counts for more than it does in training.
        x, logits = (part.unflatten(0, boards.shape[:2]) for part in (x, logits + 2 * F.logsigmoid(legal)))
        return torch.where(boards.abs() > 6, 2 * boards - 10 * boards.sign(), boards), x, logits

    def share(self, moves: Tensor) -> Tensor:
        """A token is as likely as the best move that it begins, so the likeliest tokens spell the likeliest move."""
        return moves.amax(-1)
