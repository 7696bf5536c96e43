"""Training on human games, as objectives for the common loop. A row is a game.

`BoardObjective` trains the board model, and `TokenObjective` the template's GPT. The squares model learns from an
engine instead, in teacher_objective.py.
"""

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

from tiltyard.chess.data.boards import Array, plies_of, random_games
from tiltyard.chess.models.model import TOKENS, Network
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.board_losses import BoardLoss, GameBatch
from tiltyard.core import ranks
from tiltyard.models.hardware import Hardware
from tiltyard.training.gradients import sum_tallies
from tiltyard.training.muon import muon
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.settings import LoopSettings

_RANDOM_GAME_PLIES = 80
_RANDOM_POOL_GAMES = 512
# Sequence positions in a forward pass. The template pays for padding everywhere, and the board model only in attention.
_CPU_MICRO_BATCH = {"board": 4096, "template": 1024}
_GPU_MICRO_BATCH = 65536
_PAD_ID = TOKENS.index("[PAD]")
_EOS_ID = TOKENS.index("[EOS]")


class ChessObjective(Objective):
    """What the objectives of all three presets share."""

    def eval_metrics(self, step: Step) -> dict[str, float]:
        """Return the mean loss and metrics of a step's batches in evaluation mode, named `eval_*`."""
        self.module.eval()
        tallies = []
        for batch in step.batches:
            loss, tally = self.loss(batch)
            tallies.append(tally | {"loss": (loss.item(), 0)})
        self.module.train()
        return {f"eval_{name}": total / step.count for name, (total, _) in sum_tallies(tallies).items()}


class _GameObjective(ChessObjective):
    """An objective whose rows are whole games, which it groups into micro-batches by length."""

    def __init__(self, games: list[str], held_out: list[str], settings: TrainSettings, hardware: Hardware) -> None:
        self.games = games
        self.held_out = held_out
        self.settings = settings
        self.hardware = hardware
        self.size = len(games)
        default = _CPU_MICRO_BATCH[settings.preset] if hardware.device.type == "cpu" else _GPU_MICRO_BATCH
        self.micro_batch_size = settings.micro_batch_tokens or default

    @abstractmethod
    def _step_of(self, games: list[str]) -> Step:
        """Encode games, and split them into micro-batches."""

    def step(self, number: int, rows: Sequence[int]) -> Step:
        return self._step_of([self.games[row] for row in rows])

    def evaluate(self) -> dict[str, float]:
        return self.eval_metrics(self._step_of(self.held_out))

    def shrink(self) -> str | None:
        self.micro_batch_size //= 2
        if self.micro_batch_size < self.settings.context:
            return None
        return f"{self.micro_batch_size:,} positions in a pass"

    def _micro_batches(self, games: Sequence[Any]) -> Iterator[list[Any]]:
        """Yield groups of games of like length that fit a pass with their padding, and at least one for each rank."""
        games_per_rank = math.ceil(len(games) / ranks.size())
        remaining = sorted(games, key=len, reverse=True)
        while remaining:
            fitting = max(1, self.micro_batch_size // len(remaining[0]))
            count = min(games_per_rank, fitting)
            yield remaining[:count]
            remaining = remaining[count:]


class BoardObjective(_GameObjective):
    """Trains the board model. A micro-batch is a list of games' plies, and whether humans played them.

    Human games teach what to play. Random ones, never seen twice, teach the rules in positions that no human reaches.
    """

    def __init__(
        self, network: Network, games: list[str], held_out: list[str], settings: TrainSettings, hardware: Hardware
    ) -> None:
        super().__init__(games, held_out, settings, hardware)
        self.network = network
        self.module = BoardLoss(network, hardware).train()
        self._random_pool = lru_cache(maxsize=1)(self._generate_random_pool)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        step = super().step(number, rows)
        random_count = math.ceil(self.settings.random_games * len(rows))
        if not random_count:
            return step
        # Games are far quicker to generate by the hundred, so consecutive steps share one pool.
        steps_per_pool = max(1, _RANDOM_POOL_GAMES // random_count)
        pool_number, offset = divmod(number, steps_per_pool)
        generated = self._random_pool(pool_number, steps_per_pool * random_count)[offset::steps_per_pool]
        random_batches = [(games, False) for games in self._micro_batches(generated)]
        positions = step.tokens + sum(map(len, generated))
        return Step([*step.batches, *random_batches], count=positions, tokens=positions)

    def _generate_random_pool(self, pool_number: int, size: int) -> list[Array]:
        generator = np.random.default_rng([self.settings.seed, pool_number])
        return random_games(size, min(_RANDOM_GAME_PLIES, self.settings.context), generator)

    def _step_of(self, games: list[str]) -> Step:
        plies = [plies_of(game)[: self.settings.context] for game in games]
        positions = sum(map(len, plies))
        return Step([(group, True) for group in self._micro_batches(plies)], count=positions, tokens=positions)

    def loss(self, batch: tuple[list[Array], bool]) -> tuple[Tensor, Tally]:
        games, human = batch
        return self.module(GameBatch.of(games, human, self.hardware.device))

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return muon(self.module, settings, self.network.head, self.network.ending, self.network.memory.writes)


class TokenObjective(_GameObjective):
    """Trains the template's GPT by next-token loss. A micro-batch is a list of games' token ids."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        games: list[str],
        held_out: list[str],
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        super().__init__(games, held_out, settings, hardware)
        self.module = model.train()
        self.tokenizer = tokenizer
        self.max_length = model.config.n_ctx

    def _step_of(self, games: list[str]) -> Step:
        encodings = self.tokenizer.encode_batch_fast([f"[BOS] {game}" for game in games])
        sequences = [torch.tensor([*encoding.ids, _EOS_ID][: self.max_length]) for encoding in encodings]
        targets = sum(len(sequence) - 1 for sequence in sequences)
        return Step(list(self._micro_batches(sequences)), count=targets, tokens=targets)

    def loss(self, batch: list[Tensor]) -> tuple[Tensor, Tally]:
        ids = nn.utils.rnn.pad_sequence(batch, batch_first=True).to(self.hardware.device)
        # The inputs are padded to a multiple of 16, since shapes that repeat are quicker in bf16.
        ids = F.pad(ids, (0, (1 - ids.shape[1]) % 16))[:, : self.max_length + 1]
        inputs = ids[:, :-1]
        targets = ids[:, 1:]
        attention_mask = torch.ones_like(inputs)  # Padding comes last, where no real token sees it.
        with self.hardware.autocast():
            logits = self.module(input_ids=inputs, attention_mask=attention_mask, use_cache=False).logits.float()
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_PAD_ID, reduction="sum"), {}
