"""An n-gram model as a contestant. It is an encoder in all but where its logits come from."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from tiltyard.contestants.encoder import EncoderModel, give_none_label
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import ENCODER_PART
from tiltyard.core.storage import read_record
from tiltyard.data.rendering.encoder_renderer import prompt_texts
from tiltyard.data.rows.row import Row
from tiltyard.models.locate import ModelRef, encoder_part
from tiltyard.models.ngrams import NgramLayer, count_ngrams
from tiltyard.models.onnx_encoder import OnnxEncoder
from tiltyard.targets.familiarity import is_blank
from tiltyard.targets.target import Target


class NgramModel(EncoderModel):
    """A linear model on n-grams. A combined one adds a share of the logits of the encoder that is saved inside it."""

    def __init__(
        self, source: ModelRef, settings: AnswerSettings, requested: Target | None, examples: Sequence[Row] = ()
    ) -> None:
        super().__init__(source, settings, requested, examples)
        self.config = read_record(source.folder / "config.json")
        is_combined = bool(self.config["encoder_share"])
        part = encoder_part(source)
        if is_combined and not part:
            raise TiltyardError(f"{self.name} lacks its folder {ENCODER_PART}. Copy the model with all that it holds.")
        self.encoder_part = EncoderModel(part, settings, requested=None) if part and is_combined else None

    @cached_property
    def layer(self) -> NgramLayer:
        """The weights of the n-grams, loaded when they are first needed."""
        return NgramLayer.load(self.source.folder)

    def load(self) -> None:
        if self.source.graph:
            _ = self.encoder
            return
        _ = self.layer
        if self.encoder_part:
            self.encoder_part.load()

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        return self.marked_logits(rows)[0]

    def marked_logits(self, rows: Sequence[Row]) -> tuple[list[tuple[Tensor, int] | None], list[bool]]:
        """Return the logits, and which rows are unfamiliar: to its encoder, or else by their few known n-grams."""
        self._require_pairs_if_trained_on_them(rows)
        texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
        if self.source.graph:  # It holds all that follows.
            logits, unfamiliar = self._run_graph(rows, texts)
            return self._kept(logits, list(map(len, texts))), unfamiliar
        counts = count_ngrams(texts)
        logits = torch.from_numpy(self.layer.logits(counts))
        lengths = list(map(len, texts))
        unfamiliar = [False] * len(rows)
        if self.encoder_part:
            scored, unfamiliar = self.encoder_part.marked_logits(rows)
            logits += self.config["encoder_share"] * torch.stack([part for part, _ in filter(None, scored)])
            lengths = [tokens for _, tokens in filter(None, scored)]
        elif (least_known := self.config.get("least_known_share")) is not None:
            shares = self.layer.known_shares(counts).tolist()
            blanks = [is_blank("".join(prompt_texts(row.prompt))) for row in rows]
            unfamiliar = [blank or share < least_known for blank, share in zip(blanks, shares, strict=True)]
        if none_label := self.config.get("none_label"):
            give_none_label(logits, torch.tensor(unfamiliar), self._all_outputs.index(none_label))
        return self._kept(logits, lengths), unfamiliar

    def _run_graph(self, rows: Sequence[Row], texts: list[list[int]]) -> tuple[Tensor, list[bool]]:
        """Return the logits and the marks that the model's ONNX graph gives, which reads one text at a time."""
        results = []
        for row, characters in zip(rows, texts, strict=True):
            tokens = [self.encoder_part.renderer.prompt(row.prompt, where=row.where)] if self.encoder_part else []
            results += cast(OnnxEncoder, self.encoder).run(tokens, characters)
        return torch.cat([logits for logits, _ in results]), [unfamiliar for _, unfamiliar in results]

    def truncates(self, row: Row) -> bool:
        return super().truncates(row) or bool(self.encoder_part and self.encoder_part.truncates(row))

    def release(self) -> None:
        self.__dict__.pop("layer", None)
        if self.encoder_part:
            self.encoder_part.release()
