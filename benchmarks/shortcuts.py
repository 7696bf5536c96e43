"""Which ways of doing less work reach tuned TRL's held-out loss, and in what share of its time.

    python benchmarks/shortcuts.py ROWS.jsonl [WAY ...]

Every way trains SmolLM2-135M once on the same rows, with --int8. Its rate is chosen on validation rows, under one
seed, and it is then scored on other rows. TRL gets the rate that is best for the same adapter under AdamW.
"""

import sys
import tempfile
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
import workloads

from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.engine.load import open_model, open_renderer, open_trainable
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.models.locate import locate
from tiltyard.training.learner import Learner

TRAIN, VALIDATION, TEST = 64, 16, 48


def factors(model, name):
    return [part for key, part in model.named_parameters() if name in key and part.requires_grad]


def unequal(model, rate):
    groups = [{"params": factors(model, "lora_A"), "lr": rate / 8}, {"params": factors(model, "lora_B"), "lr": rate}]
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def muon(model, rate):
    return torch.optim.Muon(factors(model, "lora_"), rate, 0, adjust_lr_fn="match_rms_adamw")


# (the layers with an adapter, the optimiser, the rate to start the search from)
WAYS = {
    "all layers": (None, None, 8e-4),
    "upper half": (15, None, 1.6e-3),
    "upper quarter": (8, None, 1.6e-3),
    "B at 8 times A's rate": (None, unequal, 3.2e-3),
    "Muon": (None, muon, 3.2e-3),
    "upper half and Muon": (15, muon, 6.4e-3),
}


class Trial:
    def __init__(self, source):
        rows = read_rows(source, ReadSettings(), ReadReport(quiet=True))
        self.rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))[: TRAIN + VALIDATION + TEST]]
        self.start = locate(workloads.MODEL)
        self.renderer = open_renderer(self.start, self.settings(), False)
        self.branches = [self.renderer.branches(row) for row in self.rows]

    def settings(self, **own):
        usual = {"model": workloads.MODEL, "data": [], "out": "unused", "cpu": True, "batch_size": 4, "epochs": 1}
        return FinetuneSettings.parse(usual | own)

    def loss(self, model, held):
        exact = model.rerouted(int8=None, linears=None)
        return LanguageModelling(exact, [], self.branches[held]).evaluate()["eval_loss"]

    def ours(self, way, rate, seed, held):
        layers, optimizer, _ = WAYS[way]
        settings = self.settings(lr=rate, seed=seed, int8=True, lora_layers=layers)
        model = open_trainable(self.start, self.renderer, settings, seed, may_round=True)
        objective = LanguageModelling(model, self.branches[:TRAIN])
        if optimizer:
            objective.optimizers = lambda _: [optimizer(model, rate)]
        learner = Learner(objective, settings)
        seconds = sum(learner.step()["seconds"] for _ in range(learner.order.steps))
        return self.loss(model, held), seconds

    def theirs(self, rate, seed, held):
        rows = [{"prompt": row.prompt, "completion": workloads.said(row.answer)} for row in self.rows[:TRAIN]]
        changes = {"learning_rate": f"{rate:f}", "lr_scheduler_type": "cosine", "warmup_steps": "1", "seed": str(seed)}
        with tempfile.TemporaryDirectory() as out, redirect_stdout(StringIO()):
            changes |= {"save_strategy": "epoch", "save_only_model": "true", "gradient_accumulation_steps": "4"}
            seconds, _ = workloads.theirs("sft", workloads.MODEL, rows, "trl-tuned", out, changes)
            model = open_model(locate(next(Path(out).glob("checkpoint-*"))), self.renderer, self.settings())
            return self.loss(model, held), seconds

    def best_rate(self, way):
        """Doubled or halved until neither helps."""

        @cache
        def loss(rate):
            found, seconds = self.ours(way, rate, 0, slice(TRAIN, TRAIN + VALIDATION))
            print(f"{way} at {rate:g}: validation loss {found:.4f} in {seconds:.0f} s", file=sys.stderr, flush=True)
            return found

        rate = WAYS[way][2]
        for factor in (2, 0.5):
            while loss(rate * factor) < loss(rate):
                rate *= factor
        return rate


def main(source, *ways):
    trial, held, seeds = Trial(source), slice(-TEST, None), [1, 2, 3]

    def report(name, rate, runs):
        losses, seconds = zip(*runs, strict=True)
        spread = f"{min(losses):.4f} to {max(losses):.4f}"
        print(f"| {name} | {rate:g} | {fmean(losses):.4f} ({spread}) | {median(seconds):.1f} |", flush=True)

    print("| way | rate | held-out loss | seconds |")
    report("untrained", 0, [(trial.loss(open_model(trial.start, trial.renderer, trial.settings()), held), 0)])
    for way in ways or WAYS:
        rate = trial.best_rate(way)
        if way == "all layers":
            report("tuned TRL", rate, [trial.theirs(rate, seed, held) for seed in seeds])
        report(f"{way}, int8", rate, [trial.ours(way, rate, seed, held) for seed in seeds])


if __name__ == "__main__":
    main(*sys.argv[1:])
