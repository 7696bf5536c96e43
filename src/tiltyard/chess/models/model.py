"""A chess player that spends one transformer position on a move, and keeps a learned memory of the squares.

This file is copied into every saved model, so it imports only torch and transformers, 4.40 or later.

A plain transformer spends most of a small budget on working out where the pieces stand. Here a small network learns
what each move writes to which square, and the blocks read the result. Every position is seen from the side to move, so
both colours train the same weights. The rules are learned too: nothing here masks a move.

Shapes: B games, T plies, N positions in all, L tokens. A ply is (piece, origin, target, promotion, check), with pieces
from 1 (pawn) to 6 (king). A board is 64 cells: those numbers for the side to move, their negatives for the other.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

TOKENS = [
    *("[PAD]", "[BOS]", "[EOS]", "[UNK]", " ", "(+)", "=N", "=B", "=R", "=Q"),
    *(colour + piece for colour in "WB" for piece in "PNBRQK"),
    *(file + rank for rank in "12345678" for file in "abcdefgh"),
]
CLOSE, CHECK, PROMOTIONS, PIECES, SQUARES = map(TOKENS.index, (" ", "(+)", "=N", "WP", "a1"))
# A square XOR this is the same square seen from the other side.
TURN = 56


def _on_a_line(origin: int, target: int) -> bool:
    ranks, files = abs(origin // 8 - target // 8), abs(origin % 8 - target % 8)
    return origin != target and (ranks == files or ranks * files in (0, 2))


# The 1,792 pairs of squares that some piece could join, as origin * 64 + target. Each has a row in the head.
PAIRS = [pair for pair in range(64 * 64) if _on_a_line(*divmod(pair, 64))]
_FIELD_STARTS, _FIELD_ROWS = (0, 7, 71, 135, 141), 143
_CELLS, _ROLES, _HEAD_WIDTH, _SMALL = 13, 3, 32, 64


class BoardConfig(PretrainedConfig):
    model_type = "tiltyard_chess"
    tokens = len(TOKENS)

    def __init__(
        self, n_embd: int = 160, n_layer: int = 3, n_head: int = 2, n_inner: int = 336, n_ctx: int = 2048, **rest: Any
    ) -> None:
        self.n_embd, self.n_layer, self.n_head, self.n_inner, self.n_ctx = n_embd, n_layer, n_head, n_inner, n_ctx
        self.num_hidden_layers = n_layer
        fixed = {"vocab_size": self.tokens, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        super().__init__(**rest | fixed | {"use_cache": False, "tie_word_embeddings": False})


class PlyEmbedding(nn.Embedding):
    """The sum of a vector for each of a ply's fields."""

    def __init__(self, width: int) -> None:
        super().__init__(_FIELD_ROWS, width)

    def forward(self, fields: Tensor) -> Tensor:
        rows = fields + fields.new_tensor(_FIELD_STARTS[: fields.shape[-1]])
        return self.weight.new_zeros(*rows.shape[:-1], _FIELD_ROWS).scatter_(-1, rows, 0.4) @ self.weight


class Memory(nn.Module):
    """Learns the starting board, and what a ply does to it: which squares change, and to what."""

    def __init__(self, cells: int = _CELLS) -> None:
        super().__init__()
        self.start, self.empty = nn.Embedding(64, cells), cells // 2
        # En passant shows only in the ply before.
        self.ply, self.ply_before = PlyEmbedding(2 * _SMALL), PlyEmbedding(2 * _SMALL)
        self.writes = nn.Linear(2 * _SMALL, 64 + 64 * _ROLES + cells)
        self.roles = nn.Embedding(_ROLES, cells)
        nn.init.zeros_(self.start.weight)
        nn.init.zeros_(self.ply_before.weight)

    def forward(self, plies: Tensor, plies_before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits that each square changes (..., 64), and two parts of what it becomes, for `cells`."""
        logits = 2 * self.writes(F.relu(self.ply(plies) + self.ply_before(plies_before)))
        changes, roles, moved = logits.split([64, 64 * _ROLES, 2 * self.empty + 1], -1)
        return changes, roles.unflatten(-1, (64, _ROLES)), moved

    def cells(self, roles: Tensor, moved: Tensor) -> Tensor:
        """Logits of a square's new cell, from its part in the ply (such as being left) and from the ply as a whole."""
        return roles @ self.roles.weight + moved

    def first_board(self) -> Tensor:
        return self.start.weight.argmax(-1) - self.empty

    def boards(self, plies: Tensor, start: Tensor | None = None) -> Tensor:
        """The board after each of (B, T) plies, of which the first is blank."""
        changes, roles, moved = self(plies[:, 1:], plies[:, :-1])
        kept, written = changes < 0, self.cells(roles, moved[..., None, :]).argmax(-1) - self.empty
        turned = torch.arange(64, device=plies.device) ^ TURN
        boards = [self.first_board().expand(len(plies), 64) if start is None else start]
        for keep, new in zip(kept.unbind(1), written.unbind(1), strict=True):
            boards.append(-torch.where(keep, boards[-1], new).index_select(1, turned))
        return torch.stack(boards, 1)


class Block(nn.Module):
    """Attention is narrow and has no position code: with the board in hand, little of the past still matters."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_head * _HEAD_WIDTH, bias=False)
        self.mix = nn.Linear(config.n_head * _HEAD_WIDTH, config.n_embd, bias=False)
        self.up, self.down = nn.Linear(config.n_embd, config.n_inner), nn.Linear(config.n_inner, config.n_embd)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        """`x` opens with the N positions that `real` (B, T) marks, so only attention sees padding."""
        qkv, places = self.qkv(norm(x)), real.flatten().nonzero()[:, 0]
        padded = x.new_zeros(real.numel(), qkv.shape[1]).index_copy(0, places, qkv[: len(places)].to(x.dtype))
        q, k, v = padded.view(*real.shape, 3, -1, _HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        with torch.autocast("cpu", enabled=False):  # A processor's bf16 attention is slower than its fp32.
            seen = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(real.numel(), -1)
        x = x + self.mix(F.pad(seen.index_select(0, places), (0, 0, 0, len(x) - len(places))))
        return x + self.down(F.relu(self.up(norm(x))).square())


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Ending(nn.Module):
    """What follows a move's squares: its promotion piece (0 for none), and whether it gives check."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position, self.move, self.out = nn.Linear(width, _SMALL), PlyEmbedding(_SMALL), nn.Linear(_SMALL, 8)

    def forward(self, x: Tensor, plies: Tensor) -> tuple[Tensor, Tensor]:
        return self.out(F.relu(self.position(x) + self.move(plies[..., :3]))).split([6, 2], -1)


class Network(nn.Module):
    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.memory = Memory()
        self.last_ply, self.board = PlyEmbedding(config.n_embd), nn.Linear(64 * _CELLS, config.n_embd, bias=False)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.head, self.ending = nn.Linear(config.n_embd, len(PAIRS)), Ending(config.n_embd)
        nn.init.normal_(self.last_ply.weight, std=0.2)
        nn.init.normal_(self.board.weight, std=0.1)
        nn.init.constant_(self.head.bias, -4)  # About one pair in sixty is legal.

    def forward(self, last_plies: Tensor, boards: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """For N positions: the last hidden state, and a logit for each pair of squares."""
        count = len(boards)
        if self.training:  # A processor compiles its bf16 products anew for each shape, so shapes must repeat.
            last_plies, boards = (F.pad(part, (0, 0, 0, -count % 128)) for part in (last_plies, boards))
        cells = self.board.weight.new_zeros(*boards.shape, _CELLS).scatter_(-1, boards[..., None] + 6, 1)
        x = self.last_ply(last_plies).to(cells.dtype) + self.board(cells.flatten(1))
        for block in self.blocks:
            x = block(x, real)
        x = norm(x)
        return x[:count], self.head(x)[:count]


class BoardModel(PreTrainedModel, GenerationMixin):
    """The network as a language model: it folds tokens into plies, and spells its choice of move token by token."""

    config_class: Any = BoardConfig
    network_class: Any = Network
    base_model_prefix = "network"
    _no_split_modules = ["Network"]  # noqa: RUF012

    def __init__(self, config: BoardConfig) -> None:
        super().__init__(config)
        self.network = self.network_class(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Each part has set its own."""

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids}

    def think(self, input_ids: Tensor, plies: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """The network's one pass: boards, hidden states and logits, for the positions from ply `first` on."""
        boards, real = self.network.memory.boards(plies), torch.ones_like(plies[..., 0], dtype=torch.bool)
        x, logits = (part.unflatten(0, real.shape) for part in self.network(plies[real], boards[real], real))
        return boards[:, first:], x[:, first:], logits[:, first:]

    def share(self, moves: Tensor) -> Tensor:
        """A token's weight, from those of the moves that it begins."""
        return moves.sum(-1)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        thoughts: dict[Any, Any] | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """Padding on either side is passed over, so the mask is not needed.

        Calls that spell one move of one game may share a dict as `thoughts`. The network then runs once for them all.
        """
        plies, begun, field = fold(input_ids)
        ids, begun, field = (part[:, -logits_to_keep:] for part in (input_ids, begun, field))
        at = begun - ((field < 5) & (begun > 0)).long()  # The position whose move each token helps to spell.
        span, thoughts = (int(at.min()), int(at.max())), {} if thoughts is None else thoughts
        if span not in thoughts:
            boards, x, logits = self.think(input_ids, plies[:, : span[1] + 1], span[0])
            moves = logits.new_zeros(*boards.shape, 64)
            moves.flatten(2)[..., PAIRS] = logits.softmax(-1)
            # An origin's share goes to the piece remembered there. An empty origin keeps its share, as a pawn's.
            movers = torch.where(boards < 0, 5 - boards, (boards - 1).clamp_min(0))
            thoughts[span] = x, moves, F.one_hot(movers, 12).transpose(-1, -2) * self.share(moves)[..., None, :]
        (x, moves, origins), game = thoughts[span], torch.arange(len(plies), device=plies.device)[:, None]
        black, ply, at = (at % 2)[..., None], plies[game, begun], at - span[0]
        pieces = (torch.arange(12, device=at.device) + 6 * black) % 12
        squares = torch.arange(64, device=at.device) ^ TURN * black
        mover = (ids - PIECES + 6 * black[..., 0]) % 12
        promotion, check = (part.softmax(-1) for part in self.network.ending(x[game, at], ply))
        after = [(field == number)[..., None] for number in range(6)]

        p = moves.new_zeros(*ids.shape, self.config.vocab_size)
        p[..., PIECES:SQUARES] = after[5] * self.share(origins)[game, at].gather(-1, pieces)
        square = after[0] * origins[game, at, mover] + after[1] * moves[game, at, ply[..., 1]]
        p[..., SQUARES : len(TOKENS)] = square.gather(-1, squares)
        p[..., PROMOTIONS:PIECES] = after[2] * promotion[..., 2:]
        p[..., CLOSE:PROMOTIONS] = (after[2] * promotion[..., :1] + after[3]) * check
        p[..., CLOSE:CHECK] += after[4]
        return CausalLMOutput(logits=p.clamp_min(1e-30).log().log_softmax(-1))


def fold(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Plies (B, T, 5), the first blank; and for each token, the plies begun so far and its field (5 for none)."""
    piece, square = (ids >= PIECES) & (ids < SQUARES), (ids >= SQUARES) & (ids < len(TOKENS))
    begun, origin = piece.cumsum(1), square & F.pad(piece, (1, -1))
    field, value = torch.full_like(ids, 5), torch.zeros_like(ids)
    seen_from_mover = (ids - SQUARES) ^ TURN * (1 - begun % 2)
    kinds = (
        (piece, (ids - PIECES) % 6 + 1),
        (origin, seen_from_mover),
        (square & ~origin, seen_from_mover),
        ((ids >= PROMOTIONS) & (ids < PIECES), ids - PROMOTIONS + 2),
        (ids == CHECK, torch.ones_like(ids)),
    )
    for number, (found, meaning) in enumerate(kinds):
        field, value = field.masked_fill(found, number), torch.where(found, meaning, value)
    plies = ids.new_zeros(len(ids), (int(begun.max()) + 1) * 6).scatter_(1, begun * 6 + field, value)
    return plies.unflatten(1, (-1, 6))[..., :5], begun, field
