"""An encoder, such as BERT, as a contestant.

One with a classification head answers from the logits of that head. One with none stays frozen, and fits a linear head
to the features of some worked examples.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from tiltyard.contestants.label_scoring import LabelPicker, require_finite
from tiltyard.contestants.language_model import NO_LENGTH_LIMIT
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.character_renderer import CharacterRenderer
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer, are_pairs, prompt_texts
from tiltyard.data.rows.row import Row
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.models.bi_encoder import BiEncoder, is_bi_encoder
from tiltyard.models.encoder import Encoder, head_labels
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import load_config, load_tokenizer
from tiltyard.models.locate import ModelRef, is_ngram_model, read_json
from tiltyard.models.onnx_encoder import OnnxEncoder
from tiltyard.models.windows import window_length
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE, Calibration
from tiltyard.targets.choose import encoder_target, target_from_rows
from tiltyard.targets.familiarity import Familiarity, is_blank
from tiltyard.targets.label import Label
from tiltyard.targets.linear import LinearFit, fold_count
from tiltyard.targets.score import Score
from tiltyard.targets.target import LinearLayer, Target

BATCH_TOKENS = 2048
"""The most tokens in an encoder's batch, counting its padding."""
# The none label's logit is put this far above the rest for an unfamiliar text, which makes it barely likelier than not.
NONE_LEAD = 0.01


def encoder_renderer(model: ModelRef, settings: AnswerSettings) -> EncoderRenderer:
    """Return the renderer of an encoder, which keeps a whole text unless --max-seq-len is given or was trained with."""
    if is_ngram_model(model):
        return CharacterRenderer()
    tokenizer = load_tokenizer(model, settings.trust_remote_code)
    limit = min(window_length(load_config(model, settings.trust_remote_code)), tokenizer.model_max_length)
    text_limit = settings.max_seq_len or tokenizer.init_kwargs.get("max_text_tokens")
    if text_limit:
        # Both are saved with the tokenizer, so that a model goes on reading what it was trained and duelled on.
        tokenizer.init_kwargs["max_text_tokens"] = text_limit
        tokenizer.model_max_length = limit = min(limit, text_limit)
    return EncoderRenderer(tokenizer, limit, text_limit or NO_LENGTH_LIMIT)


def usable_head(model: ModelRef, requested: Target | None, trust_remote_code: bool) -> Target | None:
    """Return the target of an encoder's head, or None if it has none for the kind of answer that is requested.

    A head for labels gives no scores, and a reward model's are on no scale.
    """
    trained = encoder_target(model, trust_remote_code)
    if isinstance(requested, Score):
        return trained if trained == Score() else None
    return None if requested and isinstance(trained, Score) else trained


def batches_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Yield indices in batches that need little padding, and hold at most `budget` tokens with it."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@torch.no_grad()
def in_batches(compute: Callable[[list[list[int]]], Tensor], texts: list[list[int]]) -> Tensor:
    """Return what `compute` gives for each text, in order, calling it on batches of similar length."""
    batches = list(batches_by_length(list(map(len, texts)), BATCH_TOKENS))
    outputs = torch.cat([compute([texts[index] for index in batch]).cpu() for batch in batches])
    sorted_order = torch.tensor([index for batch in batches for index in batch])
    return outputs[sorted_order.argsort()]


def give_none_label(logits: Tensor, unfamiliar: Tensor, column: int) -> None:
    """Raise the logit in `column` until it wins on each unfamiliar row. `logits` is shaped [row, label]."""
    is_outvoted = unfamiliar & (logits.argmax(1) != column)
    logits[is_outvoted, column] = logits[is_outvoted].logsumexp(1) + NONE_LEAD


class EncoderModel(LabelPicker):
    """An encoder that answers from its head's logits or, with no head, from a linear one that it fits to examples."""

    kind = "encoder"

    def __init__(
        self, source: ModelRef, settings: AnswerSettings, requested: Target | None, examples: Sequence[Row] = ()
    ) -> None:
        """With a `requested` target, it answers only with labels that both it and that target have."""
        self.source = source
        self.settings = settings
        self.name = source.name
        self.examples = examples
        trained = usable_head(source, requested if examples else None, settings.trust_remote_code)
        if trained and examples:
            raise TiltyardError(
                f"{self.name} has a classification head, so it takes no worked examples. Leave them out."
            )
        if not trained and not examples:
            raise TiltyardError(
                f"{self.name} is an encoder with no classification head. Train it with `tiltyard sft`, or give "
                "it worked examples in a duel, such as --king-shots 1000."
            )
        if trained is None:
            trained = requested if requested and requested.head() else target_from_rows(examples, for_encoder=True)
        self.target = trained.restricted_to(requested) if requested else trained
        self._all_outputs = self.head_of(trained).outputs
        if not self.head.outputs or (isinstance(trained, Label) and len(self._all_outputs) < 2):
            first = self._all_outputs[0]
            raise TiltyardError(f"{self.name} cannot choose among these labels. Its own start with {first!r}.")
        kept = set(self.head.outputs)
        self._kept_columns = [column for column, name in enumerate(self._all_outputs) if name in kept]

    @property
    def identity(self) -> str:
        return digest(self.source.fingerprint, "linear head") if self.examples else self.source.fingerprint

    @cached_property
    def renderer(self) -> EncoderRenderer:
        """Turns a prompt into this encoder's tokens."""
        return encoder_renderer(self.source, self.settings)

    @cached_property
    def encoder(self) -> Encoder:
        """The weights, loaded when they are first needed."""
        if self.source.graph:  # It has a head, so it is only ever called.
            return cast(Encoder, OnnxEncoder(self.source.graph))
        hardware = choose_hardware(self.settings.cpu, self.settings.precision)
        if self.head.problem_type == "regression" and self.settings.precision == "auto":
            hardware = replace(hardware, dtype=torch.float32)  # In bf16, a score would have under three digits.
        new_outputs = self._all_outputs if self.examples else None
        # A frozen encoder compares two texts far better by their own embeddings than by reading them together.
        is_pretrained = not head_labels(self.source, self.settings.trust_remote_code)
        reads_apart = are_pairs(self.examples) if is_pretrained else is_bi_encoder(self.source)
        encoder_class = BiEncoder if reads_apart else Encoder
        encoder = encoder_class(self.source, hardware, self.settings.trust_remote_code, new_outputs)
        return with_fast_path(encoder.reading_pairs(self.renderer.tokenizer)).requires_grad_(False)

    @cached_property
    def _linear_head(self) -> tuple[LinearLayer, Calibration]:
        """The head's linear solution on the examples, and its calibration by cross-validation."""
        rows = list(self.target.normalised_rows(self.examples, ReadReport(quiet=True)))
        features, _ = self._compute(self.encoder.frozen_features, rows)
        # Worked examples have no near-duplicates, so any of them may be in different folds.
        folds = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)) % fold_count(len(rows))
        fit = LinearFit(self.head, require_finite(features, self.name), self.head.encode(rows), folds)
        logits, truths = fit.out_of_fold(every_fold=False)
        can_calibrate = self.target.has_confidence and len(truths) >= FEWEST_TO_CALIBRATE
        return fit.layer, self.head.calibration(logits, truths) if can_calibrate else Calibration()

    def load(self) -> None:
        # Reading a cached property computes it.
        _ = self.renderer
        _ = self._linear_head if self.examples else self.encoder

    @cached_property
    def _needs_pairs(self) -> bool:
        return bool(read_json(self.source.weights.folder / "config.json").get("text_pairs"))

    @cached_property
    def _familiarity(self) -> Familiarity | None:
        return Familiarity.load(self.source.folder)

    def _require_pairs_if_trained_on_them(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if self._needs_pairs and not are_pairs([row]):
                raise TiltyardError(
                    f"{row.where or 'A prompt'} has one text, and the model was trained on two. Name the second with "
                    "--pair-column or, in a message, write 'Text 1: ...' and on a new line 'Text 2: ...'."
                )

    def row_logits(self, rows: Sequence[Row]) -> list[tuple[Tensor, int] | None]:
        self._require_pairs_if_trained_on_them(rows)
        if self.examples:
            layer, calibration = self._linear_head
            features, lengths = self._compute(self.encoder.frozen_features, rows)
            return self._kept(calibration(layer(features)), lengths)
        return self._kept(*self._compute(self.encoder, rows))

    def marked_logits(self, rows: Sequence[Row]) -> tuple[list[tuple[Tensor, int] | None], list[bool]]:
        """Return the logits, and which rows are unfamiliar. Those get the none label, if the model has one."""
        familiarity = self._familiarity
        if familiarity is None:
            return super().marked_logits(rows)
        self._require_pairs_if_trained_on_them(rows)
        if self.source.graph:  # It holds all that follows.
            texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
            logits, marks = cast(OnnxEncoder, self.encoder).marked_logits(texts)
            return self._kept(logits, list(map(len, texts))), marks
        features, lengths = self._compute(self.encoder.head_inputs, rows)
        logits = LinearLayer(self.encoder.head.weight.cpu(), self.encoder.head.bias.cpu())(features)
        blank = torch.tensor([is_blank("".join(prompt_texts(row.prompt))) for row in rows])
        unfamiliar = blank | (familiarity.distances(features) > familiarity.threshold)
        if familiarity.none_label:
            give_none_label(logits, unfamiliar, self._all_outputs.index(familiarity.none_label))
        return self._kept(logits, lengths), unfamiliar.tolist()

    def _kept(self, logits: Tensor, lengths: list[int]) -> list[tuple[Tensor, int] | None]:
        """Return each row's logits of the labels that it may give, with the row's length."""
        kept_logits = require_finite(logits, self.name)[:, self._kept_columns]
        return list(zip(kept_logits, lengths, strict=True))

    def truncates(self, row: Row) -> bool:
        return self.renderer.truncates(prompt_texts(row.prompt))

    def release(self) -> None:
        self.__dict__.pop("encoder", None)

    def _compute(self, compute: Callable[[list[list[int]]], Tensor], rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        """Return what `compute` gives for each row's prompt, and each prompt's length in tokens."""
        texts = [self.renderer.prompt(row.prompt, where=row.where) for row in rows]
        return in_batches(compute, texts), list(map(len, texts))
