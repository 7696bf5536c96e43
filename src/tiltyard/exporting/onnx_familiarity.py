"""The part of an ONNX graph that tells an unfamiliar text, and gives it the none label, as `EncoderModel` does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.contestants.encoder import NONE_LEAD
from tiltyard.targets.familiarity import Familiarity, is_blank


class FamiliarityGraph(nn.Module):
    """From texts' tokens, features and logits to the logits that answer them, and whether each is unfamiliar."""

    centres: Tensor
    whitening: Tensor
    has_content: Tensor
    is_none_label: Tensor

    def __init__(self, familiarity: Familiarity, labels: Sequence[str], tokenizer: Any) -> None:
        super().__init__()
        self._threshold = familiarity.threshold
        self.register_buffer("centres", familiarity.centres)
        self.register_buffer("whitening", familiarity.whitening)
        self.register_buffer("is_none_label", torch.tensor([label == familiarity.none_label for label in labels]))
        # The graph never sees the text, so it tells a blank one by its tokens.
        markers = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        has_content = [token not in markers and not is_blank(piece) for token, piece in enumerate(pieces)]
        self.register_buffer("has_content", torch.tensor(has_content))

    def forward(self, ids: Tensor, mask: Tensor, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        offsets = (features @ self.whitening)[:, None] - self.centres
        distances = offsets.square().sum(2).sqrt().min(1).values
        is_blank_text = (self.has_content[ids].long() * mask).sum(1) == 0
        unfamiliar = (distances > self._threshold) | is_blank_text
        return with_none_label(logits, unfamiliar, self.is_none_label), unfamiliar


def with_none_label(logits: Tensor, unfamiliar: Tensor, is_none_label: Tensor) -> Tensor:
    """Return the logits that `give_none_label` makes. `is_none_label` is shaped [label], and may be all false."""
    is_outvoted = unfamiliar & ~is_none_label[logits.argmax(1)]
    raised = logits.logsumexp(1, keepdim=True) + NONE_LEAD
    return torch.where(is_outvoted[:, None] & is_none_label, raised, logits)
