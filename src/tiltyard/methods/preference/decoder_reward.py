"""Train a reward's head on a language model, which reads both sides of a pair as one prefix tree."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from tiltyard.core import ranks, safe_files
from tiltyard.data.rendering.examples import Example
from tiltyard.engine.model import LanguageModel
from tiltyard.methods.row_loss import RowLoss
from tiltyard.models.adapters import merged
from tiltyard.models.stock import build_from_config
from tiltyard.targets.score import PreferenceHead


class DecoderReward(RowLoss):
    """The pair loss of a linear layer on the hidden state at each side's last token."""

    def __init__(
        self, head: PreferenceHead, model: LanguageModel, train: Sequence[Example], curve: Sequence[Example]
    ) -> None:
        width = model.transformer.get_output_embeddings().weight.shape[1]
        self.linear = nn.Linear(width, 1, bias=False, device=model.hardware.device)
        nn.init.zeros_(self.linear.weight)
        model.reward_head = self.linear  # As a part of the model, it is trained and checkpointed with the rest.

        def pair_losses(model: LanguageModel, pairs: Sequence[Example]) -> tuple[Tensor, dict[str, Tensor]]:
            states = model.states([branch for pair in pairs for branch in pair.branches])  # [pair * side, width]
            rewards = self.linear(states.float()).view(-1, 2)  # [pair, side]
            return head.loss(rewards)

        super().__init__(pair_losses, model, train, curve)

    def save(self, tokenizer: Any, out: Path) -> None:
        """Save a sequence classifier with one output. An adapter is merged, so transformers loads it without PEFT."""
        ranks.on_main(lambda: self._write(tokenizer, out))

    def _write(self, tokenizer: Any, out: Path) -> None:
        network = self.model.network.float()
        has_adapter = network is not self.model.transformer
        if has_adapter:
            network = merged(network)
        tokenizer.chat_template = self.model.renderer.template
        config = self.model.transformer.config
        config.update({"id2label": {0: "reward"}, "label2id": {"reward": 0}, "problem_type": "regression"})
        config.get_text_config().pad_token_id = tokenizer.pad_token_id

        # The classifier is built without weights, and then given the trained ones.
        with torch.device("meta"):
            classifier = build_from_config(AutoModelForSequenceClassification, config, dtype=torch.float32)
        setattr(classifier, classifier.base_model_prefix, network.base_model)
        classifier.score = self.linear
        with safe_files.scratch(out) as scratch:
            classifier.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            safe_files.install(scratch, out)
