"""A bi-encoder: each text of a pair is embedded alone, and a linear head reads how the two embeddings compare.

transformers has no such class. So a saved model carries a copy of this file, which imports nothing of Tiltyard's, and
`pipeline("text-classification", folder, trust_remote_code=True)` runs it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

# A penalty on the head's weights holds back small features most. So with few rows the head reads little but the cosine.
_COSINE_GAIN = 4.0
_EMBEDDING_GAIN = 0.3


def pair_features(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine of two embeddings, their absolute difference and both of them, side by side."""
    first = nn.functional.normalize(first)
    second = nn.functional.normalize(second)
    cosine = (first * second).sum(1, keepdim=True)
    embeddings = _EMBEDDING_GAIN * torch.cat([first, second], dim=1)
    return torch.cat([_COSINE_GAIN * cosine, (first - second).abs(), embeddings], dim=1)


def split_pairs(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first texts' mask, and the second texts' ids and mask. All are shaped [pair, token].

    BERT's `[CLS] a [SEP] b [SEP]` becomes `[CLS] a [SEP]` and `[CLS] b [SEP]`. RoBERTa doubles the middle one.
    """
    positions = torch.arange(ids.shape[1], device=ids.device)
    lengths = mask.sum(1, keepdim=True)
    is_separator = ((ids == ids.gather(1, lengths - 1)) & (positions > 0)).long() * mask
    first_mask = is_separator.cumsum(1) - is_separator == 0
    # The second text is moved left until the last separator before it lies under the opening token.
    shift = first_mask.sum(1, keepdim=True) + is_separator.sum(1, keepdim=True) - 3
    sources = (positions + shift).clamp(0, ids.shape[1] - 1) * (positions > 0)
    return first_mask.long() * mask, ids.gather(1, sources), (positions < lengths - shift).long()


class BiEncoderForSequenceClassification(PreTrainedModel):
    """Any encoder as a bi-encoder. It takes a pair as its tokenizer gives it, padded on the right."""

    _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        body = AutoModel.from_config(config)
        self.base_model_prefix = body.base_model_prefix  # So its weights keep their usual names.
        setattr(self, body.base_model_prefix, body)
        self.classifier = nn.Linear(3 * config.hidden_size + 1, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> SequenceClassifierOutput:
        """Return the logits of each pair."""
        first_mask, second_ids, second_mask = split_pairs(input_ids, attention_mask)
        features = pair_features(self._embed(input_ids, first_mask), self._embed(second_ids, second_mask))
        return SequenceClassifierOutput(logits=self.classifier(features))

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.base_model(input_ids=ids, attention_mask=mask)[0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


BiEncoderForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
