"""Steps under a teacher, for the common loop. A row is a labelled position.

From a third of the way on, the model stops now and then to play. The positions that it reaches are labelled too, and
join every later step.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.positions import PLACE, choose, distinct, in_games, near_misses, unusual
from tiltyard.chess.data.teacher import MATE, Teacher
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.board_losses import plies_of
from tiltyard.chess.training.objectives import ChessObjective
from tiltyard.chess.training.self_play import practise
from tiltyard.chess.training.teacher_losses import Lesson, Taught, varied
from tiltyard.core import ranks
from tiltyard.core.console import say
from tiltyard.models.hardware import Hardware
from tiltyard.training.muon import muon
from tiltyard.training.objective import Step, Tally
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# The shares of the run after which the model plays.
_ROUNDS = (0.3, 0.42, 0.54, 0.66, 0.78)
_ROOM, _HELD_OUT, _WON = {"cpu": 128, "other": 8192}, 4096, 400


class Course(ChessObjective):
    def __init__(
        self,
        network: SquareNetwork,
        teacher: Teacher,
        games: list[str],
        held_out: list[str],
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        self.network, self.teacher, self.settings, self.hardware = network, teacher, settings, hardware
        self.taught = self.module = Taught(network, hardware).train()
        self.room = settings.micro_batch_tokens or _ROOM["cpu" if hardware.device.type == "cpu" else "other"]
        plies, held = ([plies_of(game)[: settings.context] for game in some] for some in (games, held_out))
        own = round(settings.positions * settings.practice)
        self.places = choose(plies, settings.positions - own, settings.seed)
        # Few games yield fewer positions than were asked for, and practice keeps its share.
        self.a_round = math.ceil(len(self.places) * settings.practice / (1 - settings.practice) / len(_ROUNDS))
        self.size, self.rare = len(self.places), self.places[unusual(self.places)]
        unseen = distinct(in_games(held)) if held else self.places[:0]
        self.held = np.random.default_rng(0).permutation(unseen)[:_HELD_OUT]
        self.rounds: list[int] = []

    @cached_property
    def labels(self) -> Array:
        """Not made sooner, so that a folder which is refused costs no labelling."""
        return self._label(self.places)

    @cached_property
    def held_labels(self) -> Array:
        return self._label(self.held)

    @cached_property
    def mates(self) -> Array:
        return np.flatnonzero(self.labels[:, 1, 0] > MATE // 2)

    def _label(self, places: Array) -> Array:
        return ranks.on_main(lambda: self.teacher.label(places))

    def start(self, run: Run, settings: LoopSettings) -> None:
        say(f"{len(self.labels):,} positions are labelled, and {len(self.mates):,} of them have a mate.")

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        self.steps = steps
        return super().schedule(settings, steps)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        while self.a_round and len(self.rounds) < sum(number >= share * self.steps for share in _ROUNDS):
            self._add(ranks.on_main(self._play))
        generator, count = np.random.default_rng([self.settings.seed, number]), len(rows)
        chosen = np.array(rows)
        # A step keeps its size: practice takes some of the rows' places, and positions with a mate a few more.
        practised = round(count * self.settings.practice) if len(self.places) > self.size else 0
        chosen[:practised] = generator.integers(self.size, max(len(self.places), self.size + 1), practised)
        if len(self.mates):
            chosen[count - count // 12 :] = generator.choice(self.mates, count // 12)
        moves = self.places[chosen]
        if len(self.rare):
            moves[::2] = generator.choice(self.rare, len(moves[::2]))
            moves[::4] = near_misses(moves[::4], generator)
        return self._work(*varied(self.places[chosen], self.labels[chosen], generator), moves)

    def _work(self, *columns: Array) -> Step:
        count = len(columns[0])
        size = min(self.room, math.ceil(count / ranks.size()))
        return Step([Lesson(*(one[at : at + size] for one in columns)) for at in range(0, count, size)], count, count)

    def _play(self) -> Array:
        generator = np.random.default_rng([self.settings.seed, len(self.rounds), 1])
        won = self.labels[:, 1, 0] > _WON
        found = practise(partial(self.taught.logits, room=self.room), self.places, won, self.a_round, generator)
        say(f"The model played, and reached {len(found):,} positions for the teacher.")
        return found

    def _add(self, places: Array) -> None:
        self.rounds.append(len(places))
        self.labels = np.concatenate([self.labels, self._label(places)])
        self.places = np.concatenate([self.places, places])
        vars(self).pop("mates", None)

    def state(self) -> dict[str, Tensor]:
        """The labels are in the cache, or can be made again."""
        own = torch.from_numpy(self.places[self.size :].view(np.uint8))
        return {"rounds": torch.tensor(self.rounds, dtype=torch.long), "places": own}

    def restore(self, state: dict[str, Tensor]) -> None:
        own = np.frombuffer(state["places"].numpy().tobytes(), PLACE)
        for places in np.split(own, state["rounds"].cumsum(0).tolist())[:-1]:
            self._add(places)

    def loss(self, batch: Lesson) -> tuple[Tensor, Tally]:
        return self.module(batch)

    def evaluate(self) -> dict[str, float]:
        return self.figures(self._work(self.held, self.held_labels, self.held)) if len(self.held) else {}

    def shrink(self) -> str | None:
        self.room //= 2
        return f"{self.room:,} positions in a pass" if self.room else None

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return muon(self.module, settings, self.network.value, self.network.ending, self.network.memory.writes)
