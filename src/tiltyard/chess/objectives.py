"""What each kind of model is trained on, for the common loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiltyard.chess.boards import Array, random_games, replay
from tiltyard.chess.model import PAIRS, TOKENS, TURN, Network
from tiltyard.chess.notation import parse
from tiltyard.models.hardware import Hardware
from tiltyard.training.muon import muon
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.settings import LoopSettings

_ROW_OF_PAIR = np.full(64 * 64, -1)
_ROW_OF_PAIR[PAIRS] = range(len(PAIRS))
_RANDOM_PLIES, _RANDOM_POOL = 80, 512
_LEGAL_WEIGHT, _SET_WEIGHT = 2.0, 0.1


def _micro_batches(games: Sequence[Any], room: int) -> Iterator[list[Any]]:
    """Games of like length, at most `room` places with their padding."""
    games = sorted(games, key=len, reverse=True)
    while games:
        count = max(1, room // len(games[0]))
        yield games[:count]
        games = games[count:]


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
        padded = np.zeros((len(games), 1 + max(map(len, games)), 5), np.int64)
        for row, game in zip(padded, games, strict=True):
            row[1 : 1 + len(game)] = game
        real, boards = padded[:, 1:, 0] > 0, replay(padded[:, 1:])
        before, plies = boards[:, :-1][real], padded[:, 1:][real]
        after = -boards.cells[:, 1:][real][:, np.arange(64) ^ TURN]
        position, origin, target = before.moves()
        legal = np.stack([position, _ROW_OF_PAIR[origin * 64 + target]])
        parts = (padded[:, :-1][real], before.cells, plies, after, _ROW_OF_PAIR[plies[:, 1] * 64 + plies[:, 2]], legal)
        last, cells, made, result, played, moves = (torch.from_numpy(part).to(device, torch.long) for part in parts)
        return cls(torch.from_numpy(real).to(device), last, cells, made, result, played, moves, human)


class Losses(nn.Module):
    """The blocks read the true board in training, so the memory learns beside them and nothing runs ply by ply."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Positions) -> tuple[Tensor, Tally]:
        x, logits = self.network(batch.last_plies, batch.boards, batch.real)
        position, row = batch.legal
        places = position * len(PAIRS) + row
        legal, log_p = (part.flatten().index_select(0, places).float() for part in (logits, logits.log_softmax(-1)))
        legal_share = log_p.new_zeros(len(x)).index_add(0, position, log_p.exp())
        promotion, check = self.network.ending(x, batch.plies)
        loss = F.cross_entropy(promotion, batch.plies[:, 3], reduction="sum")
        loss = loss + F.cross_entropy(check, batch.plies[:, 4], reduction="sum") + self._memory(batch)
        loss = loss - _LEGAL_WEIGHT * (legal_share + 1e-9).log().sum()
        if HINGE:
            loss = loss + _SET_WEIGHT * (F.relu(logits).sum(-1).float().sum() - F.relu(legal).sum() + F.relu(HINGE - legal).sum())
        else:
            loss = loss + _SET_WEIGHT * (F.softplus(logits).sum(-1).float().sum() - legal.sum())
        name = "legal_share" if batch.human else "legal_share_random"
        tally: Tally = {name: (legal_share.sum().item(), len(x))}
        if batch.human:  # A random game teaches the rules, and its choice of moves is not worth copying.
            surprise = -(log_p * (row == batch.played[position])).sum()
            loss, tally["move_loss"] = loss + surprise, (surprise.item(), len(x))
        return loss, tally

    def _memory(self, batch: Positions) -> Tensor:
        memory = self.network.memory
        choices, cells = memory(batch.plies, batch.last_plies)
        changed = batch.boards != batch.boards_after
        position, square = changed.nonzero().T
        written = choices[position, 1:, square] + cells[position, :, batch.boards_after[changed] + 6]
        start = F.cross_entropy(memory.start.weight, batch.boards[0] + 6) * len(batch.real)
        return start - (choices[:, 0] * ~changed).sum() - written.logsumexp(-1).sum()


class _Games(Objective):
    """A row is a game."""

    def __init__(self, module: nn.Module, games: list[str], held_out: list[str], hardware: Hardware, room: int) -> None:
        self.module, self.games, self.held_out, self.hardware, self.room = module, games, held_out, hardware, room
        self.size = len(games)

    def _evaluate(self, work: Step) -> dict[str, float]:
        self.module.eval()
        results = [self.loss(batch) for batch in work.batches]
        self.module.train()
        if not results:
            return {}
        figures = {name: sum(tally[name][0] for _, tally in results) for name in results[0][1]}
        figures["loss"] = sum(loss.item() for loss, _ in results)
        return {f"eval_{name}": total / work.count for name, total in figures.items()}


class BoardObjective(_Games):
    """Human games teach what to play. Random ones, never seen twice, teach the rules in positions no human reaches."""

    def __init__(self, network: Network, *shared: Any, random_per_game: float, context: int, seed: int) -> None:
        super().__init__(Losses(network), *shared)
        self.network, self.random_per_game, self.context, self.seed = network, random_per_game, context, seed
        self._pool = lru_cache(maxsize=1)(self._new_pool)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        work = self._human([self.games[row] for row in rows])
        if count := round(self.random_per_game * len(rows)):
            # Games are far quicker to generate by the hundred, so a run of steps shares one pool.
            steps = max(1, _RANDOM_POOL // count)
            made = self._pool(number // steps, steps * count)[number % steps :: steps]
            work.batches = [*work.batches, *((games, False) for games in _micro_batches(made, self.room))]
            work.count = work.tokens = work.tokens + sum(map(len, made))
        return work

    def _new_pool(self, number: int, size: int) -> list[Array]:
        return random_games(size, min(_RANDOM_PLIES, self.context), np.random.default_rng([self.seed, number]))

    def _human(self, games: list[str]) -> Step:
        plies = [plies_of(game)[: self.context] for game in games]
        count = sum(map(len, plies))
        return Step([(some, True) for some in _micro_batches(plies, self.room)], count, count)

    def loss(self, batch: tuple[list[Array], bool]) -> tuple[Tensor, Tally]:
        with self.hardware.autocast():
            return self.module(Positions.of(*batch, self.hardware.device))

    def evaluate(self) -> dict[str, float]:
        return self._evaluate(self._human(self.held_out))

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        network = self.network
        return muon(self.module, settings, network.head, network.ending, network.memory.writes)


class TokenObjective(_Games):
    """Next-token loss, for the template."""

    def __init__(self, model: nn.Module, *shared: Any, tokenizer: Any, length: int) -> None:
        super().__init__(model.train(), *shared)
        self.tokenizer, self.length = tokenizer, length

    def step(self, number: int, rows: Sequence[int]) -> Step:
        return self._work([self.games[row] for row in rows])

    def _work(self, games: list[str]) -> Step:
        encoded = self.tokenizer.encode_batch_fast([f"[BOS] {game}" for game in games])
        rows = [torch.tensor([*one.ids, TOKENS.index("[EOS]")][: self.length]) for one in encoded]
        count = sum(len(row) - 1 for row in rows)
        return Step(list(_micro_batches(rows, self.room)), count, count)

    def loss(self, batch: list[Tensor]) -> tuple[Tensor, Tally]:
        ids = nn.utils.rnn.pad_sequence(batch, batch_first=True).to(self.hardware.device)
        with self.hardware.autocast():
            logits = self.module(input_ids=ids[:, :-1], use_cache=False).logits.float()
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0, reduction="sum"), {}

    def evaluate(self) -> dict[str, float]:
        return self._evaluate(self._work(self.held_out))
