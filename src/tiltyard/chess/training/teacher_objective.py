"""Training on a teacher engine's labels, as an objective for the common loop. A row is a labelled position.

From about a third of the way on, training stops now and then for a round of self-play (the flag is `--practice`). The
positions that the model reaches are labelled too, and join every later step. Those in which it blundered get a deep
search.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from tiltyard.chess.data.boards import ORIGIN, TARGET, Array, plies_of
from tiltyard.chess.data.positions import POSITION, distinct, has_special_move, near_misses, positions_in
from tiltyard.chess.data.selection import sample_positions
from tiltyard.chess.data.teacher import MATE, PAIR, VALUE, TeacherEngine
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.augmentation import augment, pretend_repetitions
from tiltyard.chess.training.objectives import ChessObjective
from tiltyard.chess.training.self_play import self_play
from tiltyard.chess.training.teacher_losses import VALUE_SCALE, TeacherBatch, TeacherLoss
from tiltyard.core import ranks
from tiltyard.core.console import say
from tiltyard.models.hardware import Hardware
from tiltyard.training.muon import muon
from tiltyard.training.objective import Step, Tally
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# The shares of the run after which the model plays.
_SELF_PLAY_AT = (0.3, 0.42, 0.54, 0.66, 0.78)
# A position counts as won above this value, in centipawns.
_WON_VALUE = 400
# A move is a blunder if it lowers the chance of winning by this much.
_BLUNDER = 0.1
# This share of a step is drawn from the critical positions.
_CRITICAL_SHARE = 0.2
_MAX_HELD_OUT = 4096
# Positions in a forward pass.
_CPU_MICRO_BATCH = 128
_GPU_MICRO_BATCH = 8192


class TeacherObjective(ChessObjective):
    """Trains the squares model. The first `size` of its positions are the rows, and those of self-play follow."""

    def __init__(
        self,
        network: SquareNetwork,
        teacher: TeacherEngine,
        games: list[str],
        held_out: list[str],
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        self.network = network
        self.teacher = teacher
        self.settings = settings
        self.hardware = hardware
        self.teacher_loss = TeacherLoss(network, hardware).train()
        self.module = self.teacher_loss
        default = _CPU_MICRO_BATCH if hardware.device.type == "cpu" else _GPU_MICRO_BATCH
        self.micro_batch_size = settings.micro_batch_tokens or default

        game_plies = [plies_of(game)[: settings.context] for game in games]
        wanted = settings.positions - round(settings.positions * settings.practice)
        ordinary, tactical = sample_positions(game_plies, wanted, settings.seed)
        self.positions = np.concatenate([ordinary, tactical])
        self.ordinary_count = len(ordinary)
        self.size = len(self.positions)
        self.special_positions = self.positions[has_special_move(self.positions)]

        # Few games yield fewer positions than were asked for, and self-play keeps its share of those there are.
        self_play_total = self.size * settings.practice / (1 - settings.practice)
        self.positions_per_round = math.ceil(self_play_total / len(_SELF_PLAY_AT))
        self.round_sizes: list[int] = []

        held_out_plies = [plies_of(game)[: settings.context] for game in held_out]
        unseen = distinct(positions_in(held_out_plies)) if held_out_plies else np.empty(0, POSITION)
        self.held_out = np.random.default_rng(0).permutation(unseen)[:_MAX_HELD_OUT]

    @cached_property
    def labels(self) -> Array:
        """The labels of `positions`. They are made on first use, so that a refused folder costs no labelling."""
        ordinary, tactical = np.split(self.positions[: self.size], [self.ordinary_count])
        return np.concatenate([self._label(ordinary), self._label(tactical, deep=True)])

    @cached_property
    def held_out_labels(self) -> Array:
        """The labels of `held_out`."""
        return self._label(self.held_out)

    @cached_property
    def critical_indices(self) -> Array:
        """The indices of the positions with a mate, and of the tactical ones in which only one move will do."""
        best, second = self.labels[:, VALUE, :2].T
        has_only_move = (expit(best / VALUE_SCALE) - expit(second / VALUE_SCALE) > _BLUNDER) & (second > -MATE)
        return np.flatnonzero((best > MATE // 2) | has_only_move & (np.arange(len(best)) >= self.ordinary_count))

    def _label(self, positions: Array, deep: bool = False) -> Array:
        return ranks.on_main(lambda: self.teacher.label(positions, deep))

    def start(self, run: Run, settings: LoopSettings) -> None:
        critical = len(self.critical_indices)
        say(f"{len(self.labels):,} positions are labelled, and {critical:,} of them have a mate or only one good move.")

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        """Return the usual schedule, and note the length of the run, which times the rounds of self-play."""
        self.total_steps = steps
        return super().schedule(settings, steps)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        rounds_due = sum(number >= share * self.total_steps for share in _SELF_PLAY_AT)
        while self.positions_per_round and len(self.round_sizes) < rounds_due:
            self._add_round(ranks.on_main(self._play_round))

        # A step keeps its size: self-play replaces some of the first rows, and critical positions some of the last.
        generator = np.random.default_rng([self.settings.seed, number])
        indices = np.array(rows)
        if len(self.positions) > self.size:
            self_play_count = round(len(rows) * self.settings.practice)
            indices[:self_play_count] = generator.integers(self.size, len(self.positions), self_play_count)
        if len(self.critical_indices):
            critical_count = int(len(rows) * _CRITICAL_SHARE)
            indices[len(rows) - critical_count :] = generator.choice(self.critical_indices, critical_count)

        # The board memory trains on positions of its own. Half have a special move, and half of those are altered.
        memory_positions = self.positions[indices]
        if len(self.special_positions):
            memory_positions[::2] = generator.choice(self.special_positions, len(memory_positions[::2]))
            memory_positions[::4] = near_misses(memory_positions[::4], generator)

        positions, labels = augment(self.positions[indices], self.labels[indices], generator)
        repeats = pretend_repetitions(positions, labels, generator)
        return self._step_of(TeacherBatch(positions, labels, repeats, memory_positions))

    def _step_of(self, whole: TeacherBatch) -> Step:
        """Split a step's positions into micro-batches, at least one for each rank."""
        count = len(whole.positions)
        size = min(self.micro_batch_size, math.ceil(count / ranks.size()))
        slices = [slice(start, start + size) for start in range(0, count, size)]
        batches = [TeacherBatch(*(array[part] for array in vars(whole).values())) for part in slices]
        return Step(batches, count=count, tokens=count)

    def _play_round(self) -> Array:
        """Return the positions of the next round of self-play."""
        generator = np.random.default_rng([self.settings.seed, len(self.round_sizes), 1])
        policy = partial(self.teacher_loss.move_logits, micro_batch_size=self.micro_batch_size)
        is_won = self.labels[:, VALUE, 0] > _WON_VALUE
        reached = self_play(policy, self.positions, is_won, self.positions_per_round, generator)
        say(f"The model played, and reached {len(reached):,} positions for the teacher.")
        return reached

    def _add_round(self, positions: Array) -> None:
        self.round_sizes.append(len(positions))
        labels = self._label(positions)
        has_blundered = is_blunder(positions["ply"], labels)
        labels[has_blundered] = self._label(positions[has_blundered], deep=True)
        self.labels = np.concatenate([self.labels, labels])
        self.positions = np.concatenate([self.positions, positions])
        vars(self).pop("critical_indices", None)  # So that the cached property is computed again.

    def state(self) -> dict[str, Tensor]:
        """Return the positions of self-play, as bytes. Their labels are in the cache, or can be made again."""
        return {
            "rounds": torch.tensor(self.round_sizes, dtype=torch.long),
            # Checkpoints store the positions under this name.
            "places": torch.from_numpy(self.positions[self.size :].view(np.uint8)),
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        reached = np.frombuffer(state["places"].numpy().tobytes(), POSITION)
        start = 0
        for round_size in state["rounds"].tolist():
            self._add_round(reached[start : start + round_size])
            start += round_size

    def loss(self, batch: TeacherBatch) -> tuple[Tensor, Tally]:
        return self.module(batch)

    def evaluate(self) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        no_repeats = np.zeros_like(self.held_out_labels[:, PAIR], bool)
        whole = TeacherBatch(self.held_out, self.held_out_labels, no_repeats, memory_positions=self.held_out)
        return self.eval_metrics(self._step_of(whole))

    def shrink(self) -> str | None:
        self.micro_batch_size //= 2
        return f"{self.micro_batch_size:,} positions in a pass" if self.micro_batch_size else None

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return muon(self.module, settings, self.network.value, self.network.ending, self.network.memory.writes)


def is_blunder(plies: Array, labels: Array) -> Array:
    """Return (N,): whether each ply is far worse than the best. One that has no label counts as the worst that has."""
    values = labels[:, VALUE]
    is_played = labels[:, PAIR] == (64 * plies[:, ORIGIN].astype(int) + plies[:, TARGET])[:, None]
    worst = np.where(labels[:, PAIR] >= 0, values, MATE).min(axis=1)
    played = np.where(is_played.any(axis=1), (values * is_played).sum(axis=1), worst)
    return np.asarray(expit(values[:, 0] / VALUE_SCALE) - expit(played / VALUE_SCALE) > _BLUNDER)
