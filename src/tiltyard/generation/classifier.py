"""An encoder as a contestant. One with no head answers with the label whose worked examples lie nearest."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tiltyard.core.errors import TiltyardError
from tiltyard.data.labels import label_key
from tiltyard.data.plain import PlainRenderer
from tiltyard.data.rows import Row
from tiltyard.generation.constraint import Constraint
from tiltyard.generation.labelling import Ranker, finite
from tiltyard.generation.settings import AnswerSettings
from tiltyard.models.encoder import Encoder, head_labels
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import context_length, load_config, load_tokenizer
from tiltyard.models.locate import Located

BATCH_TOKENS = 2048
# Turns cosines into logits, as sentence encoders are trained.
_SHARPNESS = 20


def plain_renderer(model: Located, settings: AnswerSettings, labels: Sequence[str] = ()) -> PlainRenderer:
    tokenizer, config = (load(model, settings.trust_remote_code) for load in (load_tokenizer, load_config))
    # RoBERTa's positions start after its padding token's number.
    room = context_length(config) - 2 * (config.pad_token_id == 1)
    return PlainRenderer(tokenizer, min(room, tokenizer.model_max_length, settings.max_seq_len or 2**31), labels)


def like_lengths(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices in batches that need little padding, and hold at most `budget` tokens with it."""
    batch: list[int] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[at] > budget:
            yield batch
            batch = []
        batch.append(at)
    yield from [batch] * bool(batch)


class Classifier(Ranker):
    kind = "encoder"

    def __init__(
        self, source: Located, settings: AnswerSettings, asked: Constraint | None, examples: Sequence[Row] = ()
    ) -> None:
        """It chooses among those of its own labels that are `asked` for, or among all of them."""
        self.source, self.settings, self.name, self.examples = source, settings, source.name, examples
        self.own = head_labels(source, settings.trust_remote_code)
        if bool(self.own) == bool(examples):
            raise TiltyardError(
                f"{self.name} has a classification head, so it takes no worked examples. Leave them out."
                if self.own
                else f"{self.name} is an encoder with no classification head. Train it with `tiltyard sft`, or give "
                "it worked examples in a duel, such as --king-shots 1000."
            )
        self.own = self.own or tuple(sorted({row.answer for row in examples}))
        allowed = asked.spellings if asked else {}
        kept = [at for at, one in enumerate(self.own) if not allowed or label_key(one) in allowed]
        if not kept or len(self.own) < 2:
            raise TiltyardError(f"{self.name} cannot choose among these labels. Its own start with {self.own[0]!r}.")
        self.constraint, self._kept = Constraint(tuple(self.own[at] for at in kept)), kept

    @property
    def identity(self) -> str:
        return self.source.fingerprint

    @cached_property
    def renderer(self) -> PlainRenderer:
        return plain_renderer(self.source, self.settings)

    @cached_property
    def encoder(self) -> Encoder:
        own = self.settings
        labels = self.own if self.examples else None
        return Encoder(self.source, choose_hardware(own.cpu, own.precision), own.trust_remote_code, labels)

    @cached_property
    def _centres(self) -> Tensor:
        means = normalize(self._each(self.encoder.means, self.examples)[0])
        labels = torch.tensor([self.own.index(row.answer) for row in self.examples])
        return normalize(torch.zeros(len(self.own), means.shape[1]).index_add_(0, labels, means))

    def load(self) -> None:
        self.renderer, self._centres if self.examples else self.encoder  # noqa: B018

    def scores(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        found, lengths = self._each(self.encoder.means if self.examples else self.encoder, rows)
        logits = finite(_SHARPNESS * normalize(found) @ self._centres.T if self.examples else found, self.name)
        return list(zip(logits[:, self._kept], lengths, strict=True))

    def release(self) -> None:
        self.__dict__.pop("encoder", None)

    def _each(self, compute: Callable[[list[list[int]]], Tensor], rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
        return in_batches(compute, texts), list(map(len, texts))


@torch.no_grad()
def in_batches(compute: Callable[[list[list[int]]], Tensor], texts: list[list[int]]) -> Tensor:
    batches = list(like_lengths(list(map(len, texts)), BATCH_TOKENS))
    found = torch.cat([compute([texts[at] for at in batch]).cpu() for batch in batches])
    return found[torch.tensor([at for batch in batches for at in batch]).argsort()]
