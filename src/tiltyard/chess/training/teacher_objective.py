"""Training on a teacher engine's labels, as an objective for the common loop. A row is a labelled position."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from tiltyard.chess.data.boards import Array, plies_of
from tiltyard.chess.data.positions import POSITION, distinct, has_special_move, near_misses, positions_in
from tiltyard.chess.data.selection import sample_positions
from tiltyard.chess.data.teacher import MATE, PAIR, VALUE, TeacherEngine
from tiltyard.chess.models.squares import SquareNetwork
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.augmentation import augment, pretend_repetitions
from tiltyard.chess.training.objectives import ChessObjective
from tiltyard.chess.training.teacher_losses import VALUE_SCALE, TeacherBatch, TeacherLoss
from tiltyard.core import ranks
from tiltyard.core.console import say
from tiltyard.models.hardware import Hardware
from tiltyard.training.muon import muon
from tiltyard.training.objective import Step, Tally
from tiltyard.training.run import Run
from tiltyard.training.settings import LoopSettings

# A position has only one good move if the second best lowers the chance of winning by this much.
_ONLY_MOVE_GAP = 0.1
# This share of a step is drawn from the critical positions.
_CRITICAL_SHARE = 0.2
_MAX_HELD_OUT = 4096
# Positions in a forward pass.
_CPU_MICRO_BATCH = 128
_GPU_MICRO_BATCH = 8192


class TeacherObjective(ChessObjective):
    """Trains the squares model. Its ordinary positions come first, and its tactical ones follow."""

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
        ordinary, tactical = sample_positions(game_plies, settings.positions, settings.seed)
        self.positions = np.concatenate([ordinary, tactical])
        self.ordinary_count = len(ordinary)
        self.size = len(self.positions)
        self.special_positions = self.positions[has_special_move(self.positions)]

        held_out_plies = [plies_of(game)[: settings.context] for game in held_out]
        unseen = distinct(positions_in(held_out_plies)) if held_out_plies else np.empty(0, POSITION)
        self.held_out = np.random.default_rng(0).permutation(unseen)[:_MAX_HELD_OUT]

    @cached_property
    def labels(self) -> Array:
        """The labels of `positions`. They are made on first use, so that a refused folder costs no labelling."""
        ordinary, tactical = np.split(self.positions, [self.ordinary_count])
        return np.concatenate([self._label(ordinary), self._label(tactical, deep=True)])

    @cached_property
    def held_out_labels(self) -> Array:
        """The labels of `held_out`."""
        return self._label(self.held_out)

    @cached_property
    def critical_indices(self) -> Array:
        """The indices of the positions with a mate, and of the tactical ones in which only one move will do."""
        best, second = self.labels[:, VALUE, :2].T
        has_only_move = (expit(best / VALUE_SCALE) - expit(second / VALUE_SCALE) > _ONLY_MOVE_GAP) & (second > -MATE)
        return np.flatnonzero((best > MATE // 2) | has_only_move & (np.arange(len(best)) >= self.ordinary_count))

    def _label(self, positions: Array, deep: bool = False) -> Array:
        return ranks.on_main(lambda: self.teacher.label(positions, deep))

    def start(self, run: Run, settings: LoopSettings) -> None:
        critical = len(self.critical_indices)
        say(f"{len(self.labels):,} positions are labelled, and {critical:,} of them have a mate or only one good move.")

    def step(self, number: int, rows: Sequence[int]) -> Step:
        # A step keeps its size: critical positions replace its last rows.
        generator = np.random.default_rng([self.settings.seed, number])
        indices = np.array(rows)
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
