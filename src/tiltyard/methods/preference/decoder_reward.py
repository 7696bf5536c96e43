"""Train a reward's head on a language model, which reads both sides of a pair as one prefix tree."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from tiltyard.core import ranks, safe_files
from tiltyard.data.rendering.examples import Example
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.row_loss import RowLoss
from tiltyard.models.adapters import merged
from tiltyard.models.stock import build_from_config
from tiltyard.targets.score import PairScoreHead


class DecoderReward(RowLoss):
    """The pair loss of a linear head on the state at each side's last token."""

    def __init__(
        self, head: PairScoreHead, model: LanguageModel, rows: Sequence[Example], curve: Sequence[Example]
    ) -> None:
        width = model.transformer.get_output_embeddings().weight.shape[1]
        self.head = model.reward_head = nn.Linear(width, 1, bias=False, device=model.hardware.device)
        nn.init.zeros_(self.head.weight)

        def of_pairs(model: LanguageModel, pairs: Sequence[Example]) -> Any:
            states = model.states([branch for pair in pairs for branch in pair.branches])
            return head.loss(self.head(states.float()).view(-1, 2))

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
            with safe_files.scratch(out) as scratch:
                scorer.save_pretrained(scratch)
                tokenizer.save_pretrained(scratch)
                safe_files.install(scratch, out)

        ranks.on_main(write)
