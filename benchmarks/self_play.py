"""Does self-play improve a chess entry that was trained with --teacher? It trains a copy by GRPO, then duels the two.

    python benchmarks/self_play.py ENTRY GAMES OUT [STEPS] [LR]

A group is eight games from one position of GAMES, against the entry as it was. A game's reward is its result or, after
40 plies, the balance of material. The legality head goes on learning, since without that the model forgets the rules.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from tiltyard.chess import duel
from tiltyard.chess.data.boards import plies_of
from tiltyard.chess.data.games import read_games
from tiltyard.chess.data.positions import boards_of, cells_with_castling, distinct, positions_in
from tiltyard.chess.models.entry import save_entry
from tiltyard.chess.models.model import PAIRS
from tiltyard.chess.models.tokenizer import spelled_tokenizer
from tiltyard.chess.playing.player import Player
from tiltyard.chess.training.board_losses import ROW_OF_PAIR
from tiltyard.chess.training.teacher_losses import TeacherLoss
from tiltyard.methods.rl.policy_loss import PolicyLoss
from tiltyard.methods.rl.settings import PolicyLossSettings
from tiltyard.models.hardware import bf16_is_fast, choose_hardware
from tiltyard.training.learner import Learner
from tiltyard.training.objective import Objective, Step
from tiltyard.training.settings import LoopSettings

GROUP, PLIES, ROOM = 8, 40, 128
WORTH = np.array([0, 1, 3, 3, 5, 9, 0])


class SelfPlay(Objective):
    def __init__(self, network, starts):
        self.hardware = choose_hardware(True, "bf16" if bf16_is_fast(cpu=True) else "fp32")
        self.module, self.starts, self.size = network, starts, len(starts)
        self.sides = TeacherLoss(network, self.hardware), TeacherLoss(copy.deepcopy(network), self.hardware)
        self.policy = PolicyLoss()
        self.policy.settings = PolicyLossSettings()

    def step(self, number, rows):
        generator, starts = np.random.default_rng(number), self.starts[np.repeat(rows, GROUP)]
        boards, last, games = boards_of(starts), starts["last_ply"], np.arange(len(starts))
        rewards, moves = np.zeros(len(starts)), []
        for ply in range(PLIES):
            (board, origin, target), cells = boards.legal_moves(), cells_with_castling(boards)
            pairs = ROW_OF_PAIR[origin * 64 + target]
            keys = self.sides[ply % 2].move_logits(last, cells, ROOM)[board, pairs]
            order = np.lexsort((-keys - generator.gumbel(size=len(keys)) * (ply % 2 == 0), board))
            alive, best = np.unique(board[order], return_index=True)
            rewards[games] = np.where(boards.in_check(), 1 if ply % 2 else -1, 0)  # It stands where no move is left.
            if ply % 2 == 0:
                legal = np.zeros((len(games), len(PAIRS)), bool)
                legal[board, pairs] = True
                moves.append((games[alive], last[alive], cells[alive], legal[alive], pairs[order[best]]))
            last, boards = boards[alive].play(origin[order[best]], target[order[best]])
            games = games[alive]
        rewards[games] = np.tanh((np.sign(boards.cells) * WORTH[abs(boards.cells)]).sum(1) / 8)
        advantages = self.policy.advantages(rewards.reshape(-1, GROUP, 1), np.ones(1)).flatten()
        game, *columns = (torch.from_numpy(np.concatenate(column)).long() for column in zip(*moves, strict=True))
        columns.append(torch.from_numpy(advantages)[game].float())
        # Whole batches only, since bf16 products are compiled for each shape.
        batches = list(zip(*(column.split(ROOM) for column in columns), strict=True))[: len(game) // ROOM]
        return Step(batches, ROOM * len(batches), tally={"reward": (rewards.sum(), len(rewards))})

    def loss(self, batch):
        last, cells, legal, played, advantages = batch
        with self.hardware.autocast():
            _, logits, rules = self.module(last, cells)
        logprobs = logits.masked_fill(legal == 0, -torch.inf).log_softmax(-1).gather(1, played[:, None])[:, 0]
        # One step a draw, so nothing is clipped and the loss is linear in the advantage.
        loss = (self.policy.token_losses(logprobs, logprobs.detach(), 1.0) * advantages).sum()
        return loss + 0.15 * F.binary_cross_entropy_with_logits(rules, legal.float(), reduction="sum"), {}


def main(entry, games, out, steps="60", lr="1e-4"):
    model, out = Player(entry, cpu=True).model, Path(out)
    starts = distinct(positions_in([plies_of(game)[:60] for game in read_games(games).games[:1000]]))
    settings = LoopSettings(max_steps=int(steps), batch_size=8, lr=float(lr), weight_decay=0)
    learner = Learner(SelfPlay(model.network, starts), settings)
    rows = [learner.step() for _ in range(int(steps))]
    first, last = (np.mean([row["reward"] for row in part]) for part in (rows[:10], rows[-10:]))
    print(f"{sum(row['seconds'] for row in rows):.0f} s. The reward went from {first:+.2f} to {last:+.2f}.")
    (out / "entry").mkdir(parents=True)
    save_entry(model, spelled_tokenizer(set_ups=True), out / "entry")
    print(*duel(out / "entry", entry, out / "duel", openings=Path(entry, "holdout.jsonl")).lines(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
