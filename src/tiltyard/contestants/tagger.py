"""An encoder that finds spans, as a contestant. Its head gives every token logits, which `SpanHead` reads."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tiltyard.contestants.encoder import BATCH_TOKENS, EncoderModel, batches_by_length, encoder_renderer
from tiltyard.contestants.label_scoring import require_finite
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import listed
from tiltyard.data.rendering.tagger_renderer import TaggerRenderer
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.reader import SpanReader
from tiltyard.data.spans.tags import types_of
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import ModelRef
from tiltyard.models.tagger import Tagger, saved_tags, tags_every_token
from tiltyard.targets.span_head import SpanHead, WordHead
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import Target


def tagger_renderer(model: ModelRef, settings: AnswerSettings) -> TaggerRenderer:
    """Return the renderer of an encoder that finds spans."""
    if settings.max_seq_len:
        raise TiltyardError("An encoder looks for spans in the whole of every text. Leave out --max-seq-len.")
    renderer = encoder_renderer(model, settings)
    return TaggerRenderer(renderer.tokenizer, renderer.limit, renderer.text_limit)


@torch.no_grad()
def of_each_token(compute: Callable[[list[list[int]]], Tensor], texts: list[list[int]]) -> list[Tensor]:
    """Return for each text the rows that `compute` gives its tokens, calling it on batches of similar length."""
    lengths = list(map(len, texts))
    results: dict[int, Tensor] = {}
    for batch in batches_by_length(lengths, BATCH_TOKENS):
        packed = compute([texts[index] for index in batch]).cpu()
        results.update(zip(batch, packed.split([lengths[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(texts))]


class TaggerModel(EncoderModel):
    """A token classifier, whether Tiltyard trained it or not."""

    def __init__(
        self, source: ModelRef, settings: AnswerSettings, requested: Target | None, examples: Sequence[Row] = ()
    ) -> None:
        """With `requested` spans, it gives only the types that both it and that target have."""
        self.source = source
        self.settings = settings
        self.name = source.name
        tags = saved_tags(source, settings.trust_remote_code)
        if not tags:
            raise TiltyardError(
                f"{self.name} is an encoder that has not learnt to find spans. Train it with `tiltyard sft`, or duel "
                "a list of the training names, with --king names."
            )
        if examples:
            raise TiltyardError(f"{self.name} has a head for spans, so it takes no worked examples. Leave them out.")

        types = types_of(tags)
        if isinstance(requested, Spans) and requested.labels:
            reader = SpanReader(requested.labels)
            types = tuple(label for label in types if reader.known_label(label) in requested.labels)
        if not types:
            raise TiltyardError(f"{self.name} finds none of these types. Its own are {listed(types_of(tags))}.")
        self.target = Spans(types)
        self._types = types
        self._tags = tags

    @cached_property
    def head(self) -> SpanHead:
        head_class = SpanHead if tags_every_token(self.source) else WordHead
        return head_class(self._tags, self._types).with_tokenizer(self.renderer.tokenizer)

    @cached_property
    def renderer(self) -> TaggerRenderer:
        return tagger_renderer(self.source, self.settings.changed(max_seq_len=None))  # It may be for the other side.

    @cached_property
    def encoder(self) -> Encoder:
        if self.source.graph:
            return super().encoder
        hardware = choose_hardware(self.settings.cpu, self.settings.precision)
        tagger = Tagger(self.source, hardware, self.settings.trust_remote_code)
        with_fast_path(tagger).requires_grad_(False)
        return tagger

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
        return [(require_finite(logits, self.name), len(logits)) for logits in of_each_token(self.encoder, texts)]

    def truncates(self, row: Row) -> bool:
        return False
