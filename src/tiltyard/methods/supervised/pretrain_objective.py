"""The objectives of pretraining: the plain one, and that of a run which `--minutes` has planned."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.core.hashing import seed_of
from tiltyard.data.corpus.nonce_words import NonceWords
from tiltyard.data.corpus.passages import Passage
from tiltyard.data.corpus.stutters import with_stutters
from tiltyard.data.corpus.windows import Windows, encode
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.supervised.objective import LanguageModelling, step_of_branches
from tiltyard.methods.supervised.pretrain_plan import Plan
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.training.muon import muon
from tiltyard.training.objective import Step
from tiltyard.training.optimizers import adamw
from tiltyard.training.settings import LoopSettings

_BETAS = (0.9, 0.95)
# A run of a thousand steps gains from less momentum than Muon's default, and needs one iteration less.
_SHORT_RUN_MUON = {"momentum": 0.9, "ns_steps": 4}
# Embeddings learn faster than the layers, and decay less, since most tokens are missing from most batches.
_EMBEDDING_RATE_FACTOR = 2
_MAX_EMBEDDING_DECAY = 0.1


class Pretraining(LanguageModelling):
    """Next-token prediction on windows of a corpus, with the optimisers that suit a new model."""

    def __init__(
        self, model: LanguageModel, rows: Windows, held_out: Sequence[Passage], tokenizer: Any, with_muon: bool = False
    ) -> None:
        held_out_tokens = tokens_of(held_out, tokenizer)
        super().__init__(model, rows, Windows(held_out_tokens, rows.stride + 1, tokenizer))
        predicted_tokens = len(held_out_tokens) - 1
        self.tokens_per_byte = predicted_tokens / max(1, sum(passage.size for passage in held_out))
        self.with_muon = with_muon

    def evaluate(self) -> dict[str, float]:
        """Return the held-out loss, in nats per token and in bits per byte."""
        figures = super().evaluate()
        if figures:
            figures["eval_bits_per_byte"] = figures["eval_loss"] * self.tokens_per_byte / math.log(2)
        return figures

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        """Return Muon's optimisers, or AdamW with the betas that are usual in pretraining."""
        if self.with_muon:
            return muon(self.module, settings, self.model.transformer.get_output_embeddings())
        return [adamw(self.module.parameters(), settings, betas=_BETAS)]

    def finish(self) -> None:
        """Leave the weights to save in the model."""


class PlannedPretraining(Pretraining):
    """Pretraining that gets more from many passes over a small corpus.

    Each pass cuts the corpus into other windows, rows get nonce words and stutters, and the saved weights are a moving
    average.
    """

    rows: Windows

    def __init__(
        self,
        model: LanguageModel,
        rows: Windows,
        held_out: Sequence[Passage],
        tokenizer: Any,
        settings: PretrainSettings,
        plan: Plan,
    ) -> None:
        super().__init__(model, rows, held_out, tokenizer, with_muon=settings.optimizer == "muon")
        self._seed = settings.seed
        self._steps_per_pass = math.ceil(len(rows) / settings.batch_size)
        self._nonce_words = NonceWords(rows.tokens, len(tokenizer), tokenizer.all_special_ids, plan.nonce_rate)
        self._stutters = settings.has_planned_shape
        self._averaged_steps = plan.averaged_steps
        # --keep-best asks for the weights of one step.
        self._weights = (
            {} if settings.keep_best else {name: weight.detach() for name, weight in model.named_parameters()}
        )
        self._average = {name: weight.clone() for name, weight in self._weights.items()}

    def step(self, number: int, rows: Sequence[int]) -> Step:
        """Cut the rows, as this pass places them and with their nonce words and stutters, into micro-batches."""
        shift = seed_of(self._seed, "shift", number // self._steps_per_pass) % self.rows.stride
        random = np.random.default_rng(seed_of(self._seed, "nonce words", number))
        branches = [branch for row in rows for branch in self.rows.shifted(row, shift)]
        branches = [self._nonce_words.apply(branch, random) for branch in branches]
        if self._stutters:
            branches = [with_stutters(branch, random) for branch in branches]
        return step_of_branches(self.model, branches)

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        """Return the optimisers of a short run."""
        return short_run_optimizers(self.model, settings, self.with_muon)

    def after_step(self, done: int) -> None:
        """Update the moving average of the weights."""
        for name, average in self._average.items():
            average.lerp_(self._weights[name], 1 / min(done, self._averaged_steps))

    def finish(self) -> None:
        """Replace the weights with their average. The checkpoints keep both."""
        for name, average in self._average.items():
            self._weights[name].copy_(average)

    def state(self) -> dict[str, Tensor]:
        """Return the average of the weights."""
        return self._average

    def restore(self, state: dict[str, Tensor]) -> None:
        """Load the average of the weights."""
        for name, average in self._average.items():
            average.copy_(state[name])


def short_run_optimizers(model: LanguageModel, settings: LoopSettings, with_muon: bool) -> list[torch.optim.Optimizer]:
    """Return Muon's optimisers as they suit a run of minutes, or else AdamW."""
    if not with_muon:
        return [adamw(model.parameters(), settings, betas=_BETAS)]
    of_layers, of_others = muon(model, settings, model.transformer.get_output_embeddings(), **_SHORT_RUN_MUON)
    embeddings = of_others.param_groups[0]
    embeddings["lr"] *= _EMBEDDING_RATE_FACTOR
    embeddings["weight_decay"] = min(settings.weight_decay, _MAX_EMBEDDING_DECAY)
    return [of_layers, of_others]


def tokens_of(passages: Sequence[Passage], tokenizer: Any) -> NDArray[Any]:
    """Return the passages as one stream of token ids."""
    return np.concatenate(list(encode(passages, tokenizer)))
