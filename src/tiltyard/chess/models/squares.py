"""The squares model: a chess player whose transformer has a position for each square.

Like model.py, this file is copied into a saved model, and its modules' attribute names are those of the saved tensors.

Weights that all squares share learn a pattern once for the whole board, so they need far fewer examples than a flat
network does. The geometry of the board is given: which squares lie on a line, between two others, or close by. Which
pieces block a line, how each moves and what is legal are learned, and nothing here masks a move.

Shapes: N positions, 64 squares, D the model's width.
A board is as in model.py, but a rook that has not moved is 7, and a king that has not moved is 8.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .model import CHECK, FLIP_RANKS, ORIGIN, PAIRS, TARGET, TOKENS, BoardConfig, BoardModel, Ending, Memory, norm

# A game from a set-up position opens with one of these for each square, from a1 to h8. White moves first.
CELL_TOKENS = [f"<{name}>" for name in ("k0", "r0", *"kqrbnp.PNBRQK", "R0", "K0")]
_CELL_KINDS = len(CELL_TOKENS)
# A cell's class is its value plus this, which is the class of an empty square.
_EMPTY = _CELL_KINDS // 2
# Four lines (a rank, a file and two diagonals), a knight's jump, a king's step, and each side's pawn captures.
_RELATIONS = 8
# From one square to another, the rank and the file each change by -7 to 7.
_OFFSETS = 15 * 15
HEAD_WIDTH = 16
_PAIR_WIDTH = 32
_VALUE_WIDTH = 32
_PROMOTION_WIDTH = 32


class SquaresConfig(BoardConfig):
    """The squares model's shape. Its vocabulary also has the tokens of a set-up position."""

    model_type = "tiltyard_chess_squares"
    tokens = len(TOKENS) + _CELL_KINDS

    def __init__(self, **options: Any) -> None:
        """Call the parent's. Without this method, transformers 5 would write one that passes over it."""
        super().__init__(**options)


class Geometry:
    """Fixed tables over pairs of squares. They are not buffers, since some versions of transformers load those empty.

    offsets        (64, 64)      which of the 225 offsets leads from an origin to a target
    relations      (64, 8, 64)   whether an origin has each relation to a target
    between        (64, 64 * 64) whether a square lies between an origin and a target
    pairs          (pairs,)      `PAIRS`, as a tensor
    between_pairs  (64, pairs)   `between`, for those pairs alone
    outputs        (pairs,)      each pair as origin * 64 + the number of its offset among those that a piece can make
    """

    def __init__(self, device: torch.device) -> None:
        squares = torch.arange(64, device=device)
        rank = squares // 8
        file = squares % 8
        # These are indexed by origin and target.
        up = rank[None] - rank[:, None]
        right = file[None] - file[:, None]
        distance = torch.maximum(up.abs(), right.abs())
        self.offsets = (up + 7) * 15 + right + 7

        lines = torch.stack([up == 0, right == 0, up == right, up == -right], dim=1) & (distance[:, None] > 0)
        knight_jump = (up * right).abs() == 2
        next_file = right.abs() == 1
        nearby = torch.stack([knight_jump, distance == 1, next_file & (up == 1), next_file & (up == -1)], dim=1)
        self.relations = torch.cat([lines, nearby], dim=1)

        # A square is between two others if it lies in the target's direction from the origin, and is closer.
        direction = torch.where(lines.any(dim=1), up.sign() * 3 + right.sign(), 0)
        same_direction = (direction[:, :, None] == direction[:, None]) & (direction[:, None] != 0)
        closer = distance[:, :, None] < distance[:, None]
        self.between = (same_direction & closer).transpose(0, 1).flatten(1).float()

        self.pairs = torch.tensor(PAIRS, device=device)
        self.between_pairs = self.between[:, self.pairs]
        # Pieces make exactly 64 of the offsets, so a square has an output for each.
        _, offset_numbers = self.offsets.flatten()[self.pairs].unique(return_inverse=True)
        self.outputs = self.pairs // 64 * 64 + offset_numbers


class Attention(nn.Module):
    """Attention over the whole board, with a learned relative position bias (`leanings`) for each head and offset."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        width = config.n_head * HEAD_WIDTH
        self.q = nn.Linear(config.n_embd, width, bias=False)
        self.k = nn.Linear(config.n_embd, width, bias=False)
        self.v = nn.Linear(config.n_embd, width, bias=False)
        self.mix = nn.Linear(width, config.n_embd, bias=False)
        self.leanings = nn.Parameter(torch.zeros(config.n_head * _OFFSETS))

    def forward(self, hidden: Tensor, offsets: Tensor) -> Tensor:
        """Map (N, 64, D) to the same shape."""
        query = _split_heads(self.q(hidden))
        key = _split_heads(self.k(hidden))
        value = _split_heads(self.v(hidden))
        scores = (query * HEAD_WIDTH**-0.5) @ key.transpose(-1, -2)
        scores = scores + self.position_bias(offsets).to(query.dtype)
        attended = scores.softmax(-1).to(value.dtype) @ value
        return self.mix(attended.transpose(1, 2).flatten(2))

    def position_bias(self, offsets: Tensor) -> Tensor:
        """Return (heads, 64, 64), which is added to the scores."""
        return 4 * self.leanings.view(-1, _OFFSETS).index_select(1, offsets.flatten()).view(-1, 64, 64)


def _split_heads(projected: Tensor) -> Tensor:
    """Reshape (N, 64, heads * head width) to (N, heads, 64, head width)."""
    return projected.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)


class SquareBlock(nn.Module):
    """Message passing between squares, an MLP, and perhaps attention.

    Each square sends a message (`say`), and reads the sum of those that reach it by each relation (`hear`). Messages
    are added where a softmax would average, since an exchange turns on counts. Full attention costs as much as the
    rest, so only every second block has it.
    """

    def __init__(self, config: BoardConfig, attends: bool) -> None:
        super().__init__()
        message_width = config.n_embd // 4
        self.say = nn.Linear(config.n_embd, message_width, bias=False)
        self.hear = nn.Linear(message_width * _RELATIONS, config.n_inner, bias=False)
        self.up = nn.Linear(config.n_embd, config.n_inner, bias=False)
        self.down = nn.Linear(config.n_inner, config.n_embd, bias=False)
        self.attention = Attention(config) if attends else None

    def forward(self, hidden: Tensor, adjacency: Tensor, offsets: Tensor) -> Tensor:
        """Update `hidden` (N, 64, D). `adjacency` (N, 64 * relations, 64) weighs each message that a square gets."""
        normed = norm(hidden)
        messages = (adjacency @ self.say(normed)).view(len(hidden) * 64, -1)
        # relu(up(normed) + hear(messages)), with fewer temporary tensors.
        inner = torch.addmm(self.up(normed).flatten(0, 1), messages, self.hear.weight.T).relu_()
        hidden = self.down(inner).view(hidden.shape) + hidden
        if self.attention:
            hidden = hidden + self.attention(normed, offsets)
        return hidden


def run_blocks(blocks: nn.ModuleList, hidden: Tensor, opacity: Tensor, geometry: Geometry) -> Tensor:
    """Return `hidden` after all blocks. A message along a line fades with the `opacity` (N, 64) of what it crosses."""
    visibility = (-opacity @ geometry.between).exp_().view(-1, 64, 1, 64)
    adjacency = (visibility * geometry.relations.to(visibility.dtype)).flatten(1, 2)
    for block in blocks:
        hidden = block(hidden, adjacency, geometry.offsets)
    return hidden


class PieceSquareTable(nn.Module):
    """An embedding for each kind of cell on each square. It holds many parameters, and takes no time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.zeros(_CELL_KINDS * 64 * width))

    def forward(self, boards: Tensor) -> Tensor:
        """Map (N, 64) to (N, 64, D)."""
        rows = (boards + _EMPTY) * 64 + torch.arange(64, device=boards.device)
        return self.vectors.view(_CELL_KINDS * 64, -1).index_select(0, rows.flatten()).view(*boards.shape, -1)


class MoveHead(nn.Module):
    """Scores each pair of squares: the origin's output for that offset, plus a dot product of the two ends."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.steps = nn.Linear(width, 64, bias=False)
        self.origins = nn.Linear(width, _PAIR_WIDTH, bias=False)
        self.targets = nn.Linear(width, _PAIR_WIDTH, bias=False)
        self.bias = nn.Parameter(torch.zeros(len(PAIRS)))

    def forward(self, hidden: Tensor, geometry: Geometry) -> Tensor:
        """Map (N, 64, D) to logits (N, pairs)."""
        from_origin = self.steps(hidden).flatten(1)
        from_both = (self.origins(hidden) @ self.targets(hidden).transpose(1, 2)).flatten(1)
        from_origin = from_origin.gather(1, geometry.outputs.expand(len(hidden), -1))
        from_both = from_both.gather(1, geometry.pairs.expand(len(hidden), -1))
        return from_origin.add(from_both, alpha=0.25).float() + self.bias


class SquareNetwork(nn.Module):
    """The squares model's weights: the memory, blocks over the squares, and heads for moves, legality and value."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.memory = Memory(_CELL_KINDS)
        # Three rows follow those of the cells: the last move's origin, its target, and whether it gave check.
        self.cells = nn.Embedding(_CELL_KINDS + 3, config.n_embd)
        self.places = nn.Embedding(64, config.n_embd)  # The positional embedding.
        self.opacity = nn.Parameter(torch.zeros(_CELL_KINDS))  # How much each kind of cell blocks a line.
        self.blocks = nn.ModuleList(SquareBlock(config, attends=layer % 2 == 1) for layer in range(config.n_layer))
        self.head = MoveHead(config.n_embd)
        self.rules = MoveHead(config.n_embd)  # The legality head.
        self.value = nn.Sequential(nn.Linear(config.n_embd, _VALUE_WIDTH), nn.ReLU(), nn.Linear(_VALUE_WIDTH, 1))
        self.ending = Ending(config.n_embd)
        self.piece_squares = PieceSquareTable(config.n_embd)
        self.promotion = nn.Sequential(
            nn.Linear(config.n_embd, _PROMOTION_WIDTH), nn.ReLU(), nn.Linear(_PROMOTION_WIDTH, 6)
        )
        self.repetition = nn.Linear(config.n_embd, 1)  # What it costs to bring back an earlier position.
        nn.init.constant_(self.repetition.bias, 2)
        nn.init.normal_(self.places.weight, std=0.3)
        nn.init.constant_(self.rules.bias, -4)  # About one pair in sixty is legal.
        self._geometries: dict[torch.device, Geometry] = {}

    def forward(
        self, last_plies: Tensor, boards: Tensor, repeats: Tensor, run_blocks: Callable[..., Tensor] = run_blocks
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the squares' states (N, 64, D), and logits (N, pairs) for playing each pair and for its being legal.

        `last_plies` (N, 5) are the plies that led to `boards` (N, 64). `repeats` (N, pairs) marks the pairs that would
        bring back an earlier position. Training may pass a faster `run_blocks`.
        """
        geometry = self._geometry_on(boards.device)
        hidden = self._embed(last_plies, boards)
        opacity = 8 * (self.opacity - self.opacity.min())[boards + _EMPTY]
        hidden = norm(run_blocks(self.blocks, hidden, opacity.detach(), geometry))

        # Opacity is learned here alone, from the moves that are blocked.
        legality_logits = self.rules(hidden, geometry) - opacity @ geometry.between_pairs
        repetition_cost = self.repetition(hidden.mean(dim=1)).relu()
        move_logits = self.head(hidden, geometry) + F.logsigmoid(legality_logits) - repeats * repetition_cost
        return hidden, move_logits, legality_logits

    def ending_logits(self, hidden: Tensor, plies: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `Ending` does, for states (..., 64, D). A promotion also depends on the state of its square."""
        promotion_logits, check_logits = self.ending(hidden.detach().mean(dim=-2), plies)
        target_state = hidden.take_along_dim(plies[..., TARGET, None, None], dim=-2).squeeze(-2)
        return promotion_logits + self.promotion(target_state), check_logits

    def _geometry_on(self, device: torch.device) -> Geometry:
        if device not in self._geometries:
            with torch.inference_mode(False):  # Tables that were made in play must also serve in training.
                self._geometries[device] = Geometry(device)
        return self._geometries[device]

    def _embed(self, last_plies: Tensor, boards: Tensor) -> Tensor:
        """Return (N, 64, D), from what each square holds, its part in the last move, and where it is."""
        one_hot = self.opacity.new_zeros(*boards.shape, _CELL_KINDS).scatter_(-1, boards[..., None] + _EMPTY, 1)
        squares = torch.arange(64, device=boards.device)[:, None]
        last_ply = last_plies[:, None]
        has_last_ply = last_ply[..., :ORIGIN] > 0
        is_origin_or_target = (squares == (last_ply[..., ORIGIN : TARGET + 1] ^ FLIP_RANKS)) & has_last_ply
        gave_check = last_ply[..., CHECK:].expand(-1, 64, -1) > 0
        last_ply_flags = torch.cat([is_origin_or_target, gave_check], dim=-1)
        hidden = torch.cat([one_hot, last_ply_flags.to(one_hot.dtype)], dim=-1) @ self.cells.weight
        return hidden + (self.places.weight + self.piece_squares(boards)).to(hidden.dtype)


def repeating_pairs(boards: Tensor, first: int) -> Tensor:
    """Return (B, T - first, pairs): whether each pair would bring back an earlier board of its game, (B, T, 64).

    That is so if the two boards differ only in that one of the mover's pieces stands on the target and not the origin.
    """
    plies = torch.arange(boards.shape[1], device=boards.device)
    plies_ago = plies[first:, None] - plies
    # These are indexed by game, present ply, earlier ply and square. The earlier side to move was the opponent.
    present = boards[:, first:, None]
    earlier = -boards[:, None, :, torch.arange(64, device=boards.device) ^ FLIP_RANKS]
    is_left = (present > 0) & (earlier == 0)
    is_reached = (present == 0) & (earlier > 0)
    one_move_apart = ((present != earlier).sum(-1) == 2) & (present.sum(-1) == earlier.sum(-1))
    matches = one_move_apart & (plies_ago > 0) & (plies_ago % 2 == 1)
    counts = (is_left & matches[..., None]).float().transpose(-1, -2) @ is_reached.float()
    return counts.flatten(-2)[..., PAIRS] > 0


class SquaresModel(BoardModel):
    """The squares network as a language model. Its prompt may open with a set-up position."""

    config_class = SquaresConfig
    network_class: Any = SquareNetwork
    _no_split_modules = ["SquareNetwork"]  # noqa: RUF012

    def run_network(self, input_ids: Tensor, plies: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `BoardModel.run_network` does, starting from the set-up position of each game that has one."""
        is_cell = input_ids >= len(TOKENS)
        has_set_up = is_cell.sum(dim=1) == 64
        start = self.network.memory.first_board().repeat(len(plies), 1)
        start[has_set_up] = input_ids[is_cell & has_set_up[:, None]].view(-1, 64) - len(TOKENS) - _EMPTY

        boards = self.network.memory.boards(plies, start)
        inputs = plies[:, first:], boards[:, first:], repeating_pairs(boards, first)
        hidden, logits, legality_logits = self.network(*(of_games.flatten(0, 1) for of_games in inputs))
        boards = boards[:, first:]
        # In play, a doubt about a move's legality counts for more than it does in training.
        logits = logits + 2 * F.logsigmoid(legality_logits)

        # An unmoved rook (7) or king (8) is spelled like any other rook (4) or king (6).
        plain_boards = torch.where(boards.abs() > 6, 2 * boards - 10 * boards.sign(), boards)
        return plain_boards, hidden.unflatten(0, boards.shape[:2]), logits.unflatten(0, boards.shape[:2])

    def ending_logits(self, hidden: Tensor, plies: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's logits of each ply's promotion and check."""
        return self.network.ending_logits(hidden, plies)

    def token_weight(self, move_weights: Tensor) -> Tensor:
        """Return the weight of the best move that a token begins, so the likeliest tokens spell the likeliest move."""
        return move_weights.amax(-1)
