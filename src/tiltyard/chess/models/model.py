"""The board model: a chess player that spends one transformer position on a move, with a learned memory of the board.

This file is copied into every saved model, so it needs only torch and transformers, 4.40 or later. The attribute names
of its modules are the names of the saved tensors.

A plain transformer spends most of a small budget on working out where the pieces stand. Here a small network, `Memory`,
learns what each move writes to which square, and the blocks of `Network` read the result. Every position is seen from
the side to move, so both colours train the same weights. The rules are learned too: nothing here masks a move.

The challenge wants a language model, so `BoardModel` wraps the network as one. It folds tokens into plies, runs the
network once, and turns the resulting distribution over moves into one over the next token.

Shapes: B games, T plies, N positions in all, L tokens, D the model's width.
A ply is one side's move, as (piece, origin, target, promotion, check), with pieces from 1 (pawn) to 6 (king).
A board is 64 cells: those numbers for the side to move, their negatives for the other side, and 0 where it is empty.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

# A move is spelled as its piece, two squares, any promotion, any check, and a space: WP g7 g8 =Q (+) " ".
TOKENS = [
    *("[PAD]", "[BOS]", "[EOS]", "[UNK]", " ", "(+)", "=N", "=B", "=R", "=Q"),
    *(colour + piece for colour in "WB" for piece in "PNBRQK"),
    *(file + rank for rank in "12345678" for file in "abcdefgh"),
]
SPACE_ID = TOKENS.index(" ")
CHECK_ID = TOKENS.index("(+)")
FIRST_PROMOTION_ID = TOKENS.index("=N")
FIRST_PIECE_ID = TOKENS.index("WP")
FIRST_SQUARE_ID = TOKENS.index("a1")

# The fields of a ply. A token that spells none of them, such as a space, has NO_FIELD.
PIECE, ORIGIN, TARGET, PROMOTION, CHECK, NO_FIELD = range(6)
# A square XOR this is the same square seen from the other side.
FLIP_RANKS = 56


def _some_piece_joins(origin: int, target: int) -> bool:
    """Return whether two squares lie on one line, or a knight's jump apart."""
    ranks = abs(origin // 8 - target // 8)
    files = abs(origin % 8 - target % 8)
    return origin != target and (ranks == files or ranks * files in (0, 2))


# The 1,792 pairs of squares that some piece could join, as origin * 64 + target. Each has a row in the move head.
PAIRS = [pair for pair in range(64 * 64) if _some_piece_joins(*divmod(pair, 64))]

# A ply's fields share one embedding table, in which they take 7, 64, 64, 6 and 2 rows.
_FIELD_STARTS = (0, 7, 71, 135, 141)
_FIELD_ROWS = 143
_FIELD_SCALE = 0.4
# Six pieces of each side, and an empty square.
_CELL_KINDS = 13
# How many parts a square can learn to play in a move, such as being left or being reached.
_ROLES = 3
_HEAD_WIDTH = 32
_MEMORY_WIDTH = 128
_ENDING_WIDTH = 64


class BoardConfig(PretrainedConfig):
    """The board model's shape, under GPT-2's names. `n_inner` is the MLP's width, and `n_ctx` the most tokens."""

    model_type = "tiltyard_chess"
    tokens = len(TOKENS)

    def __init__(
        self, n_embd: int = 160, n_layer: int = 3, n_head: int = 2, n_inner: int = 336, n_ctx: int = 2048, **rest: Any
    ) -> None:
        self.n_embd = n_embd
        self.n_layer = n_layer
        self.n_head = n_head
        self.n_inner = n_inner
        self.n_ctx = n_ctx
        self.num_hidden_layers = n_layer
        fixed = {
            "vocab_size": self.tokens,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "use_cache": False,
            "tie_word_embeddings": False,
        }
        super().__init__(**rest | fixed)


class PlyEmbedding(nn.Embedding):
    """Embeds a ply as the sum of a vector for each of its fields."""

    def __init__(self, width: int) -> None:
        super().__init__(_FIELD_ROWS, width)

    def forward(self, fields: Tensor) -> Tensor:
        """Map plies (..., 5), or just their first fields, to (..., width)."""
        rows = fields + fields.new_tensor(_FIELD_STARTS[: fields.shape[-1]])
        multi_hot = self.weight.new_zeros(*rows.shape[:-1], _FIELD_ROWS).scatter_(-1, rows, _FIELD_SCALE)
        return multi_hot @ self.weight


class Memory(nn.Module):
    """Learns the starting board, and what a ply does to a board: which squares change, and to what."""

    def __init__(self, cell_kinds: int = _CELL_KINDS) -> None:
        super().__init__()
        # A cell's class is its value plus this, which is the class of an empty square.
        self.empty = cell_kinds // 2
        self.start = nn.Embedding(64, cell_kinds)
        self.ply = PlyEmbedding(_MEMORY_WIDTH)
        self.ply_before = PlyEmbedding(_MEMORY_WIDTH)  # En passant shows only in the ply before.
        self.output_sizes = [64, 64 * _ROLES, cell_kinds]
        self.writes = nn.Linear(_MEMORY_WIDTH, sum(self.output_sizes))
        self.roles = nn.Embedding(_ROLES, cell_kinds)
        nn.init.zeros_(self.start.weight)
        nn.init.zeros_(self.ply_before.weight)

    def forward(self, plies: Tensor, plies_before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits that each square changes (..., 64), and the two arguments of `cell_logits`.

        Those are each square's role in the ply (..., 64, roles), and logits for the ply as a whole (..., cell kinds).
        """
        logits = 2 * self.writes(F.relu(self.ply(plies) + self.ply_before(plies_before)))
        change_logits, roles, ply_logits = logits.split(self.output_sizes, dim=-1)
        return change_logits, roles.unflatten(-1, (64, _ROLES)), ply_logits

    def cell_logits(self, roles: Tensor, ply_logits: Tensor) -> Tensor:
        """Return the logits of what a changed square now holds, from its role and from the ply as a whole."""
        return roles @ self.roles.weight + ply_logits

    def first_board(self) -> Tensor:
        """Return the starting board (64,), as it was learned."""
        return self.start.weight.argmax(-1) - self.empty

    def boards(self, plies: Tensor, start: Tensor | None = None) -> Tensor:
        """Return the boards (B, T, 64) after plies (B, T, 5), the first of which is blank. `start` is (B, 64)."""
        change_logits, roles, ply_logits = self(plies[:, 1:], plies[:, :-1])
        unchanged = change_logits < 0
        new_cells = self.cell_logits(roles, ply_logits[..., None, :]).argmax(-1) - self.empty
        flipped_squares = torch.arange(64, device=plies.device) ^ FLIP_RANKS

        if start is None:
            start = self.first_board().expand(len(plies), 64)
        boards = [start]
        for keep, written in zip(unchanged.unbind(1), new_cells.unbind(1), strict=True):
            board = torch.where(keep, boards[-1], written)
            boards.append(-board.index_select(1, flipped_squares))  # It is now the other side's turn.
        return torch.stack(boards, dim=1)


def norm(hidden: Tensor) -> Tensor:
    """Layer normalisation with no weights."""
    return F.layer_norm(hidden, hidden.shape[-1:])


class Block(nn.Module):
    """A transformer block over the positions of a game.

    Attention is narrow and has no positional encoding: with the board in hand, little of the past still matters.
    """

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_head * _HEAD_WIDTH, bias=False)
        self.mix = nn.Linear(config.n_head * _HEAD_WIDTH, config.n_embd, bias=False)
        self.up = nn.Linear(config.n_embd, config.n_inner)
        self.down = nn.Linear(config.n_inner, config.n_embd)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Update `hidden` (N or more, D), whose first rows are the N positions that `mask` (B, T) marks.

        Positions are packed, and are spread out to (B, T) only for attention, so nothing else pays for padding.
        """
        qkv = self.qkv(norm(hidden))
        slots = mask.flatten().nonzero()[:, 0]
        count = len(slots)
        padded = hidden.new_zeros(mask.numel(), qkv.shape[1]).index_copy(0, slots, qkv[:count].to(hidden.dtype))
        query, key, value = padded.view(*mask.shape, 3, -1, _HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        with torch.autocast("cpu", enabled=False):  # A CPU's bf16 attention is slower than its fp32.
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            attended = attended.transpose(1, 2).reshape(mask.numel(), -1)
        packed = F.pad(attended.index_select(0, slots), (0, 0, 0, len(hidden) - count))
        hidden = hidden + self.mix(packed)
        return hidden + self.down(F.relu(self.up(norm(hidden))).square())


class Ending(nn.Module):
    """Predicts how a move's spelling ends after its squares: its promotion piece, and whether it gives check."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = nn.Linear(width, _ENDING_WIDTH)
        self.move = PlyEmbedding(_ENDING_WIDTH)
        self.out = nn.Linear(_ENDING_WIDTH, 6 + 2)

    def forward(self, hidden: Tensor, plies: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits of the promotion (..., 6), where 0 is none, and of check (..., 2)."""
        features = F.relu(self.position(hidden) + self.move(plies[..., :PROMOTION]))
        return self.out(features).split([6, 2], dim=-1)


class Network(nn.Module):
    """The board model's weights: the memory, a transformer that reads boards, and the heads that choose a move."""

    def __init__(self, config: BoardConfig) -> None:
        super().__init__()
        self.memory = Memory()
        self.last_ply = PlyEmbedding(config.n_embd)
        self.board = nn.Linear(64 * _CELL_KINDS, config.n_embd, bias=False)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.head = nn.Linear(config.n_embd, len(PAIRS))
        self.ending = Ending(config.n_embd)
        nn.init.normal_(self.last_ply.weight, std=0.2)
        nn.init.normal_(self.board.weight, std=0.1)
        nn.init.constant_(self.head.bias, -4)  # About one pair in sixty is legal.

    def forward(self, last_plies: Tensor, boards: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last hidden states (N, D), and a logit for each pair of squares (N, pairs).

        `last_plies` (N, 5) and `boards` (N, 64) belong to the N positions that `mask` (B, T) marks.
        """
        count = len(boards)
        if self.training:  # A CPU compiles its bf16 products anew for each shape, so shapes must repeat.
            padding = (0, 0, 0, -count % 128)
            last_plies = F.pad(last_plies, padding)
            boards = F.pad(boards, padding)
        classes = boards[..., None] + self.memory.empty
        one_hot = self.board.weight.new_zeros(*boards.shape, _CELL_KINDS).scatter_(-1, classes, 1)
        hidden = self.last_ply(last_plies).to(one_hot.dtype) + self.board(one_hot.flatten(1))
        for block in self.blocks:
            hidden = block(hidden, mask)
        hidden = norm(hidden)
        return hidden[:count], self.head(hidden)[:count]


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
        """Do nothing, since each module has initialised its own weights."""

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Tensor]:
        """Pass the whole sequence at every step, since there is no key-value cache."""
        return {"input_ids": input_ids}

    def run_network(self, input_ids: Tensor, plies: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return boards (B, T', 64), hidden states (B, T', D) and logits (B, T', pairs), from position `first` on."""
        boards = self.network.memory.boards(plies)
        mask = torch.ones_like(plies[..., PIECE], dtype=torch.bool)
        hidden, logits = self.network(plies[mask], boards[mask], mask)
        hidden = hidden.unflatten(0, mask.shape)
        logits = logits.unflatten(0, mask.shape)
        return boards[:, first:], hidden[:, first:], logits[:, first:]

    def ending_logits(self, hidden: Tensor, plies: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of each ply's promotion and check, from the hidden state of its position."""
        return self.network.ending(hidden, plies)

    def token_weight(self, move_weights: Tensor) -> Tensor:
        """Return a token's weight, from those of the moves that it begins, which lie along the last dimension."""
        return move_weights.sum(-1)

    def _move_weights(self, input_ids: Tensor, plies: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return hidden states, weights by origin and target (B, T', 64, 64), and by piece and origin (B, T', 12, 64).

        Pieces 0 to 5 are the mover's, and 6 to 11 the opponent's.
        """
        boards, hidden, logits = self.run_network(input_ids, plies, first)
        by_squares = logits.new_zeros(*boards.shape, 64)
        by_squares.flatten(2)[..., PAIRS] = logits.softmax(-1)
        # An origin's weight goes to the piece remembered there. An empty origin keeps its weight, as a pawn's.
        piece_on_square = torch.where(boards < 0, 5 - boards, (boards - 1).clamp_min(0))
        by_piece = F.one_hot(piece_on_square, 12).transpose(-1, -2) * self.token_weight(by_squares)[..., None, :]
        return hidden, by_squares, by_piece

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        move_cache: dict[Any, Any] | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """Return the next token's log-probabilities (B, L, vocabulary), or only the last `logits_to_keep` of them.

        Padding on either side is passed over, so the mask is not needed. Calls that spell one move of one game may
        share a dict as `move_cache`. The network then runs once for them all.
        """
        # Step 1: find the position whose move the next token helps to spell. Within a move, it is the one before.
        plies, plies_begun, field = fold(input_ids)
        ids = input_ids[:, -logits_to_keep:]
        plies_begun = plies_begun[:, -logits_to_keep:]
        field = field[:, -logits_to_keep:]
        within_move = (field < NO_FIELD) & (plies_begun > 0)
        position = plies_begun - within_move.long()

        # Step 2: run the network on those positions.
        first = int(position.min())
        last = int(position.max())
        if move_cache is None:
            move_cache = {}
        if (first, last) not in move_cache:
            move_cache[first, last] = self._move_weights(input_ids, plies[:, : last + 1], first)
        hidden, by_squares, by_piece = move_cache[first, last]

        # Step 3: tokens name colours and squares as White sees them, and the network as the mover does.
        is_black = (position % 2)[..., None]
        piece_order = (torch.arange(12, device=ids.device) + 6 * is_black) % 12
        square_order = torch.arange(64, device=ids.device) ^ (FLIP_RANKS * is_black)
        spelled_piece = (ids - FIRST_PIECE_ID + 6 * is_black[..., 0]) % 12

        # Step 4: weigh the tokens that can follow each token's field, given what has been spelled of the move.
        game = torch.arange(len(plies), device=ids.device)[:, None]
        row = position - first
        ply = plies[game, plies_begun]
        promotion_logits, check_logits = self.ending_logits(hidden[game, row], ply)
        promotion = promotion_logits.softmax(-1)
        check = check_logits.softmax(-1)
        # `after[f]` is true where the latest token spelled field f.
        after = [(field == number)[..., None] for number in range(NO_FIELD + 1)]

        pieces = self.token_weight(by_piece)[game, row].gather(-1, piece_order)
        origins = by_piece[game, row, spelled_piece]
        targets = by_squares[game, row, ply[..., ORIGIN]]
        squares = (after[PIECE] * origins + after[ORIGIN] * targets).gather(-1, square_order)
        space_or_check = (after[TARGET] * promotion[..., :1] + after[PROMOTION]) * check

        weights = by_squares.new_zeros(*ids.shape, self.config.vocab_size)
        weights[..., FIRST_PIECE_ID:FIRST_SQUARE_ID] = after[NO_FIELD] * pieces
        weights[..., FIRST_SQUARE_ID : len(TOKENS)] = squares
        weights[..., FIRST_PROMOTION_ID:FIRST_PIECE_ID] = after[TARGET] * promotion[..., 2:]
        weights[..., SPACE_ID:FIRST_PROMOTION_ID] = space_or_check
        weights[..., SPACE_ID:CHECK_ID] += after[CHECK]
        return CausalLMOutput(logits=weights.clamp_min(1e-30).log().log_softmax(-1))


def fold(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fold tokens (B, L) into plies (B, T, 5), the first of which is blank.

    Also return, for each token (B, L), how many plies have begun so far, and which field of its ply it spells.
    """
    is_piece = (ids >= FIRST_PIECE_ID) & (ids < FIRST_SQUARE_ID)
    is_square = (ids >= FIRST_SQUARE_ID) & (ids < len(TOKENS))
    is_promotion = (ids >= FIRST_PROMOTION_ID) & (ids < FIRST_PIECE_ID)
    follows_piece = F.pad(is_piece, (1, -1))
    plies_begun = is_piece.cumsum(1)
    is_black = 1 - plies_begun % 2
    square = (ids - FIRST_SQUARE_ID) ^ (FLIP_RANKS * is_black)

    field = torch.full_like(ids, NO_FIELD)
    value = torch.zeros_like(ids)
    for number, spells_field, field_value in (
        (PIECE, is_piece, (ids - FIRST_PIECE_ID) % 6 + 1),
        (ORIGIN, is_square & follows_piece, square),
        (TARGET, is_square & ~follows_piece, square),
        (PROMOTION, is_promotion, ids - FIRST_PROMOTION_ID + 2),
        (CHECK, ids == CHECK_ID, torch.ones_like(ids)),
    ):
        field = field.masked_fill(spells_field, number)
        value = torch.where(spells_field, field_value, value)

    # Each ply gets a spare column, which takes the tokens that have no field and is then cut off.
    columns = NO_FIELD + 1
    length = int(plies_begun.max()) + 1
    plies = ids.new_zeros(len(ids), length * columns).scatter_(1, plies_begun * columns + field, value)
    return plies.unflatten(1, (-1, columns))[..., :NO_FIELD], plies_begun, field
