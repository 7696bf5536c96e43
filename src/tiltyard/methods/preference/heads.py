"""The two bodies that a reward's head sits on: a language model, which reads a pair as one tree, and an encoder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from tiltyard.core import owned, ranks
from tiltyard.data.examples import Example
from tiltyard.engine.model import LanguageModel
from tiltyard.generation.classifier import BATCH_TOKENS, like_lengths
from tiltyard.methods.row_loss import RowLoss
from tiltyard.models.adapters import merged
from tiltyard.models.encoder import Encoder
from tiltyard.models.stock import build_from_config
from tiltyard.training.objective import Objective, Step, Tally
from tiltyard.training.optimizers import with_quick_head
from tiltyard.training.settings import LoopSettings

# From rewards shaped [pair, side] to each pair's loss and figures.
PairLoss = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]


class OnDecoder(RowLoss):
    def __init__(self, loss: PairLoss, model: LanguageModel, rows: Sequence[Example], curve: Sequence[Example]) -> None:
        width = model.transformer.get_output_embeddings().weight.shape[1]
        self.head = model.reward_head = nn.Linear(width, 1, bias=False, device=model.hardware.device)
        nn.init.zeros_(self.head.weight)

        def of_pairs(model: LanguageModel, pairs: Sequence[Example]) -> Any:
            states = model.states([branch for pair in pairs for branch in pair.branches])
            return loss(self.head(states.float()).view(-1, 2))

        super().__init__(of_pairs, model, rows, curve)

    def save(self, tokenizer: Any, out: Path) -> None:
        """Merged, so that transformers loads it without PEFT."""

        def write() -> None:
            network = self.model.network.float()
            body = (merged(network) if network is not self.model.transformer else network).base_model
            config, tokenizer.chat_template = self.model.transformer.config, self.model.renderer.template
            config.update({"id2label": {0: "reward"}, "label2id": {"reward": 0}})
            config.get_text_config().pad_token_id = tokenizer.pad_token_id
            with torch.device("meta"):
                scorer = build_from_config(AutoModelForSequenceClassification, config, dtype=torch.float32)
            setattr(scorer, scorer.base_model_prefix, body)
            scorer.score = self.head
            with owned.scratch(out) as scratch:
                scorer.save_pretrained(scratch)
                tokenizer.save_pretrained(scratch)
                owned.install(scratch, out)

        ranks.on_main(write)


class OnEncoder(Objective):
    module: Encoder

    def __init__(self, loss: PairLoss, encoder: Encoder, rows: Sequence[Example], curve: Sequence[Example]) -> None:
        self.module, self.hardware, self.size = encoder.train(), encoder.hardware, len(rows)
        self.function, self.pairs = loss, [[side.ids[:-1].tolist() for side in one.branches] for one in [*rows, *curve]]

    def step(self, number: int, rows: Sequence[int]) -> Step:
        lengths = [2 * max(map(len, self.pairs[at])) for at in rows]
        return Step([[rows[at] for at in cut] for cut in like_lengths(lengths, BATCH_TOKENS)], len(rows), sum(lengths))

    def loss(self, batch: list[int]) -> tuple[Tensor, Tally]:
        losses, figures = self.function(self.module([side for at in batch for side in self.pairs[at]]).view(-1, 2))
        return losses.sum(), {name: (part.sum().item(), len(batch)) for name, part in figures.items()}

    def evaluate(self) -> dict[str, float]:
        self.module.eval()
        found = [self.loss([at]) for at in range(self.size, len(self.pairs))]
        self.module.train()
        totals = {"loss": sum(loss.item() for loss, _ in found), "accuracy": sum(x["accuracy"][0] for _, x in found)}
        return {f"eval_{name}": total / len(found) for name, total in totals.items() if found}

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        return with_quick_head(self.module, self.module.head, settings)

    def save(self, tokenizer: Any, out: Path) -> None:
        self.module.save(tokenizer, 1.0, out)
