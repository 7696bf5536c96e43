"""Training on a teacher engine's labels, as an objective for the common loop. A row is a labelled position.

From about a third of the way on, training stops now and then for a round of self-play (the flag is `--practice`). The
positions that the model reaches are labelled too, and join every later step.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from tiltyard.chess.data.boards import Array, plies_of
from tiltyard.chess.data.positions import (
    FLIP_FILES,
    POSITION,
    castling_rights,
    distinct,
    has_special_move,
    mirrored,
    near_misses,
    positions_in,
    sample_positions,
)
from tiltyard.chess.data.teacher import MATE, PAIR, VALUE, TeacherEngine
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.objectives import ChessObjective
from tiltyard.chess.training.self_play import self_play
from tiltyard.chess.training.teacher_losses import TeacherBatch, TeacherLoss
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
# Of this many positions in a step, one is drawn from those with a mate.
_POSITIONS_PER_MATE = 12
_MIRROR_RATE = 0.5
_HIDE_LAST_PLY_RATE = 0.05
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
        self.positions = sample_positions(game_plies, wanted, settings.seed)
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
        return self._label(self.positions)

    @cached_property
    def held_out_labels(self) -> Array:
        """The labels of `held_out`."""
        return self._label(self.held_out)

    @cached_property
    def mate_indices(self) -> Array:
        """The indices of the positions in which the side to move has a mate."""
        return np.flatnonzero(self.labels[:, VALUE, 0] > MATE // 2)

    def _label(self, positions: Array) -> Array:
        return ranks.on_main(lambda: self.teacher.label(positions))

    def start(self, run: Run, settings: LoopSettings) -> None:
        say(f"{len(self.labels):,} positions are labelled, and {len(self.mate_indices):,} of them have a mate.")

    def schedule(self, settings: LoopSettings, steps: int) -> Callable[[int], float]:
        """Return the usual schedule, and note the length of the run, which times the rounds of self-play."""
        self.total_steps = steps
        return super().schedule(settings, steps)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        rounds_due = sum(number >= share * self.total_steps for share in _SELF_PLAY_AT)
        while self.positions_per_round and len(self.round_sizes) < rounds_due:
            self._add_round(ranks.on_main(self._play_round))

        # A step keeps its size: self-play replaces some of the first rows, and mates a few of the last.
        generator = np.random.default_rng([self.settings.seed, number])
        indices = np.array(rows)
        if len(self.positions) > self.size:
            self_play_count = round(len(rows) * self.settings.practice)
            indices[:self_play_count] = generator.integers(self.size, len(self.positions), self_play_count)
        if len(self.mate_indices):
            mate_count = len(rows) // _POSITIONS_PER_MATE
            indices[len(rows) - mate_count :] = generator.choice(self.mate_indices, mate_count)

        # The board memory trains on positions of its own. Half have a special move, and half of those are altered.
        memory_positions = self.positions[indices]
        if len(self.special_positions):
            memory_positions[::2] = generator.choice(self.special_positions, len(memory_positions[::2]))
            memory_positions[::4] = near_misses(memory_positions[::4], generator)

        positions, labels = augment(self.positions[indices], self.labels[indices], generator)
        return self._step_of(positions, labels, memory_positions)

    def _step_of(self, positions: Array, labels: Array, memory_positions: Array) -> Step:
        """Split a step's positions into micro-batches, at least one for each rank."""
        count = len(positions)
        size = min(self.micro_batch_size, math.ceil(count / ranks.size()))
        slices = [slice(start, start + size) for start in range(0, count, size)]
        batches = [TeacherBatch(positions[part], labels[part], memory_positions[part]) for part in slices]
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
        self.labels = np.concatenate([self.labels, self._label(positions)])
        self.positions = np.concatenate([self.positions, positions])
        vars(self).pop("mate_indices", None)  # So that the cached property is computed again.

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
        return self.eval_metrics(self._step_of(self.held_out, self.held_out_labels, memory_positions=self.held_out))

    def shrink(self) -> str | None:
        self.micro_batch_size //= 2
        return f"{self.micro_batch_size:,} positions in a pass" if self.micro_batch_size else None

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return muon(self.module, settings, self.network.value, self.network.ending, self.network.memory.writes)


def augment(positions: Array, labels: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """Return copies in which some positions are mirrored, and a few lack their last ply as a set-up position does."""
    positions = positions.copy()
    labels = labels.copy()

    nobody_may_castle = ~castling_rights(positions).any(axis=1)
    mirror = nobody_may_castle & (generator.random(len(positions)) < _MIRROR_RATE)
    positions[mirror] = mirrored(positions[mirror])
    mirror_move = mirror[:, None] & (labels[:, PAIR] >= 0)
    labels[:, PAIR] ^= np.where(mirror_move, FLIP_FILES * 64 + FLIP_FILES, 0).astype(labels.dtype)

    # En passant shows only in the last ply, so there it stays.
    hide = (positions["en_passant"] < 0) & (generator.random(len(positions)) < _HIDE_LAST_PLY_RATE)
    positions["last_ply"][hide] = 0
    return positions, labels
