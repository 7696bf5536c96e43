"""Each preset's steps, for the common loop. A row is a game."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from tiltyard.chess.data.boards import Array, random_games
from tiltyard.chess.models.model import TOKENS, Network
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.board_losses import Losses, Positions, plies_of
from tiltyard.core import ranks
from tiltyard.models.hardware import Hardware
from tiltyard.training.gradients import added
from tiltyard.training.muon import muon
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.settings import LoopSettings

_RANDOM_PLIES, _RANDOM_POOL = 80, 512
# Places in a forward pass. The template pays for padding everywhere, and the board model only in attention.
_ROOM = {"board": 4096, "template": 1024, "gpu": 65536}


class ChessObjective(Objective):
    def figures(self, work: Step) -> dict[str, float]:
        self.module.eval()
        results = [tally | {"loss": (loss.item(), 0)} for loss, tally in map(self.loss, work.batches)]
        self.module.train()
        return {f"eval_{name}": total / work.count for name, (total, _) in added(results).items()}


class _Games(ChessObjective):
    def __init__(self, games: list[str], held_out: list[str], settings: TrainSettings, hardware: Hardware) -> None:
        self.games, self.held_out, self.settings, self.hardware = games, held_out, settings, hardware
        self.size = len(games)
        self.room = settings.micro_batch_tokens or _ROOM[settings.preset if hardware.device.type == "cpu" else "gpu"]

    @abstractmethod
    def _work(self, games: list[str]) -> Step: ...

    def step(self, number: int, rows: Sequence[int]) -> Step:
        return self._work([self.games[row] for row in rows])

    def evaluate(self) -> dict[str, float]:
        return self.figures(self._work(self.held_out))

    def shrink(self) -> str | None:
        self.room //= 2
        return f"{self.room:,} positions in a pass" if self.room >= self.settings.context else None

    def _micro_batches(self, games: Sequence[Any]) -> Iterator[list[Any]]:
        """Games of like length that fit the room with their padding, and a batch at least for each rank."""
        games, most = sorted(games, key=len, reverse=True), math.ceil(len(games) / ranks.size())
        while games:
            count = min(most, max(1, self.room // len(games[0])))
            yield games[:count]
            games = games[count:]


class BoardObjective(_Games):
    """Human games teach what to play. Random ones, never seen twice, teach the rules in positions no human reaches."""

    def __init__(self, network: Network, *shared: Any) -> None:
        super().__init__(*shared)
        self.network, self.module = network, Losses(network, self.hardware).train()
        self._pool = lru_cache(maxsize=1)(self._new_pool)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        work = super().step(number, rows)
        if count := math.ceil(self.settings.random_games * len(rows)):
            # Games are far quicker to generate by the hundred, so a run of steps shares one pool.
            steps = max(1, _RANDOM_POOL // count)
            made = self._pool(number // steps, steps * count)[number % steps :: steps]
            work.batches = [*work.batches, *((games, False) for games in self._micro_batches(made))]
            work.count = work.tokens = work.tokens + sum(map(len, made))
        return work

    def _new_pool(self, number: int, size: int) -> list[Array]:
        generator = np.random.default_rng([self.settings.seed, number])
        return random_games(size, min(_RANDOM_PLIES, self.settings.context), generator)

    def _work(self, games: list[str]) -> Step:
        plies = [plies_of(game)[: self.settings.context] for game in games]
        count = sum(map(len, plies))
        return Step([(some, True) for some in self._micro_batches(plies)], count, count)

    def loss(self, batch: tuple[list[Array], bool]) -> tuple[Tensor, Tally]:
        return self.module(Positions.of(*batch, self.hardware.device))

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return muon(self.module, settings, self.network.head, self.network.ending, self.network.memory.writes)


class TokenObjective(_Games):
    """Next-token loss, for the template."""

    def __init__(self, model: Any, tokenizer: Tokenizer, *shared: Any) -> None:
        super().__init__(*shared)
        self.module, self.tokenizer, self.length = model.train(), tokenizer, model.config.n_ctx

    def _work(self, games: list[str]) -> Step:
        encoded = self.tokenizer.encode_batch_fast([f"[BOS] {game}" for game in games])
        rows = [torch.tensor([*one.ids, TOKENS.index("[EOS]")][: self.length]) for one in encoded]
        count = sum(len(row) - 1 for row in rows)
        return Step(list(self._micro_batches(rows)), count, count)

    def loss(self, batch: list[Tensor]) -> tuple[Tensor, Tally]:
        ids = nn.utils.rnn.pad_sequence(batch, batch_first=True).to(self.hardware.device)
        ids = F.pad(ids, (0, (1 - ids.shape[1]) % 16))[:, : self.length + 1]  # Shapes that repeat are quicker in bf16.
        unmasked = torch.ones_like(ids[:, :-1])  # Padding comes last, where no real token sees it.
        with self.hardware.autocast():
            logits = self.module(input_ids=ids[:, :-1], attention_mask=unmasked, use_cache=False).logits.float()
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0, reduction="sum"), {}
