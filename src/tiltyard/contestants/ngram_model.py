"""An n-gram model as a contestant. It is an encoder in all but where its logits come from."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.label_scoring import require_finite
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import ENCODER_PART
from tiltyard.core.storage import read_record
from tiltyard.data.rows.row import Row
from tiltyard.models.locate import ModelRef, encoder_part
from tiltyard.models.ngrams import NgramLayer, count_ngrams
from tiltyard.targets.target import Target


class NgramModel(EncoderModel):
    """A linear model on n-grams. A combined one adds a share of the logits of the encoder that is saved inside it."""

    def __init__(
        self, source: ModelRef, settings: AnswerSettings, requested: Target | None, examples: Sequence[Row] = ()
    ) -> None:
        super().__init__(source, settings, requested, examples)
        self._encoder_share = read_record(source.folder / "config.json").get("encoder_share", 0)
        part = encoder_part(source)
        if self._encoder_share and not part:
            raise TiltyardError(f"{self.name} lacks its folder {ENCODER_PART}. Copy the model with all that it holds.")
        self._encoder_part = EncoderModel(part, settings, requested) if part and self._encoder_share else None

    @cached_property
    def layer(self) -> NgramLayer:
        """The weights of the n-grams, loaded when they are first needed."""
        return NgramLayer.load(self.source.folder)

    def load(self) -> None:
        _ = self.layer
        if self._encoder_part:
            self._encoder_part.load()

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        self._require_pairs_if_trained_on_them(rows)
        texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
        all_logits = torch.from_numpy(self.layer.logits(count_ngrams(texts)))
        logits = require_finite(all_logits, self.name)[:, self._kept_columns]
        if not self._encoder_part:
            return list(zip(logits, map(len, texts), strict=True))
        of_encoder = filter(None, self._encoder_part.row_logits(rows))
        return [
            (own + self._encoder_share * other, tokens) for own, (other, tokens) in zip(logits, of_encoder, strict=True)
        ]

    def truncates(self, row: Row) -> bool:
        return super().truncates(row) or bool(self._encoder_part and self._encoder_part.truncates(row))

    def release(self) -> None:
        self.__dict__.pop("layer", None)
        if self._encoder_part:
            self._encoder_part.release()
