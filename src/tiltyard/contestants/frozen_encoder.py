"""The features that a pretrained encoder gives to rows, on which a linear head can be fitted without training it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tiltyard.contestants.encoder import BATCH_TOKENS, batches_by_length, encoder_renderer, in_batches
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rows.row import Row
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import ModelRef


class FrozenEncoder:
    """An encoder without its head. It reads each row's prompt, and gives fp32 features on the CPU."""

    def __init__(self, model: ModelRef, settings: AnswerSettings | None = None) -> None:
        settings = settings or AnswerSettings()
        self.renderer = encoder_renderer(model, settings)
        hardware = choose_hardware(settings.cpu, settings.precision)
        # Naming labels lets a model load that has no head. The new one is never read.
        encoder = Encoder(model, hardware, settings.trust_remote_code, labels=("no", "yes"))
        self.encoder = with_fast_path(encoder.reading_pairs(self.renderer.tokenizer)).requires_grad_(False)

    def features(self, rows: Sequence[Row]) -> Tensor:
        """Return the mean of each row's last hidden states, shaped [row, width]."""
        return in_batches(self.encoder.means, self._texts(rows))

    @torch.no_grad()
    def token_features(self, rows: Sequence[Row]) -> list[Tensor]:
        """Return each row's last hidden states, shaped [token, width]. Special tokens have theirs too."""
        texts = self._texts(rows)
        lengths = list(map(len, texts))
        states: dict[int, Tensor] = {}
        for batch in batches_by_length(lengths, BATCH_TOKENS):
            packed = self.encoder.states([texts[index] for index in batch]).cpu()
            states.update(zip(batch, packed.split([lengths[index] for index in batch]), strict=True))
        return [states[index] for index in range(len(texts))]

    def _texts(self, rows: Sequence[Row]) -> list[list[int]]:
        return [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
