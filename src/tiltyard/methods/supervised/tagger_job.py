"""Supervised training of an encoder that finds spans. Each token is an example, of its tag."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tiltyard.contestants.encoder import BATCH_TOKENS, batches_by_length
from tiltyard.contestants.tagger import of_each_token
from tiltyard.core.console import counted, warn
from tiltyard.core.hashing import seed_of
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rendering.tagger_renderer import tokens_of
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.span import text_of, without_overlaps
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.methods.defaults import with_defaults
from tiltyard.methods.encoder_objective import EncoderObjective, training_hardware
from tiltyard.methods.finetune import build_job, write_lineage
from tiltyard.methods.prepare import Prepared
from tiltyard.methods.supervised.linear_start import start_from_linear_solution
from tiltyard.methods.supervised.span_augmentation import Marked, SpanAugmenter
from tiltyard.models.tagger import Tagger
from tiltyard.targets.calibration import FEWEST_TO_CALIBRATE
from tiltyard.targets.linear import LinearFit
from tiltyard.targets.span_head import MARKER, SpanHead
from tiltyard.training.job import Job
from tiltyard.training.objective import Step, Tally
from tiltyard.training.run import Run

# Taken from the logit of every B tag after training. Each token is trained alone, so a model that is unsure of a span's
# type begins a new one in its middle too readily.
_COST_OF_BEGINNING = 2.0
# With too few rows to calibrate on, this is about what calibration finds. Such a model is far too sure.
_TEMPERATURE_OF_FEW_ROWS = 2.0

# A text's token ids, and the number of each one's tag.
Tagged = tuple[list[int], list[int]]


class TaggerObjective(EncoderObjective):
    """The mean loss of a step's tokens. A row is tokenised each time, since it is varied."""

    module: Tagger
    head: SpanHead
    linear_fit: LinearFit | None = None
    """With --frozen, the linear solution that is the model."""

    def __init__(self, tagger: Tagger, head: SpanHead, data: Prepared, seed: int) -> None:
        self.module = tagger
        with_fast_path(tagger, training=True).train()
        self.hardware = tagger.hardware
        self.head = head
        self.seed = seed
        self.rows = data.train.rows
        self.size = len(self.rows)
        self.eval_examples = data.curve
        self.micro_batch_tokens = data.settings.micro_batch_tokens or BATCH_TOKENS
        self.augmenter = SpanAugmenter(map(self._marked, self.rows), head.tokenizer)

    def step(self, number: int, rows: Sequence[int]) -> Step:
        variants = self.augmenter.variants((self._marked(self.rows[row]) for row in rows), seed_of(self.seed, number))
        tagged = [self.head.tagged(text, spans) for text, spans in variants]
        lengths = [len(ids) for ids, _ in tagged]
        batches = [[tagged[index] for index in batch] for batch in batches_by_length(lengths, self.micro_batch_tokens)]
        trained = sum(truth != MARKER for _, truths in tagged for truth in truths)
        return Step(batches, count=max(trained, 1), tokens=sum(lengths))

    def loss(self, batch: list[Tagged]) -> tuple[Tensor, Tally]:  # type: ignore[override]
        truths = torch.tensor([truth for _, of_row in batch for truth in of_row], device=self.hardware.device)
        losses, _ = self.head.loss(self.module([ids for ids, _ in batch]), truths)
        return losses.sum(), {}

    def evaluate(self) -> dict[str, float]:
        if not self.eval_examples:
            return {}
        logits, truths = self.logits_and_truths(self.eval_examples)
        losses, _ = self.head.loss(logits, truths)
        mean_loss = losses.sum().item() / max(int((truths != MARKER).sum()), 1)
        return {"eval_loss": mean_loss, "eval_span_f1": self.head.span_f1(logits, truths)}

    def logits_and_truths(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        features, truths = self.features_and_truths(examples)
        with torch.no_grad():
            return self.module.head(features.to(self.hardware.device)).cpu(), truths

    def features_and_truths(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        texts = [example.branches[0].ids.tolist() for example in examples]
        features = torch.cat(of_each_token(self.module.eval().head_inputs, texts))
        self.module.train()
        return features, self.head.encode([example.row for example in examples])

    def _marked(self, row: Row) -> Marked:
        return text_of(row), without_overlaps(self.head.true_spans(row))


def tagger_job(kind: str, data: Prepared) -> Job:
    """Return the job that trains an encoder on prepared spans."""
    assert isinstance(data.head, SpanHead)
    head = data.head.with_tokenizer(data.renderer.tokenizer)
    _warn_of_unlearnable_spans(data.train.rows, head)
    data = with_defaults(data, kind)
    return build_job(kind, data, partial(_objective, data, head), partial(_save, data))


def _objective(data: Prepared, head: SpanHead, seed: int) -> TaggerObjective:
    settings = data.settings
    torch.manual_seed(seed)
    tagger = Tagger(data.start, training_hardware(settings), settings.trust_remote_code, head.outputs)
    tagger.network.get_input_embeddings().requires_grad_(False)
    if settings.frozen_layers:
        tagger.freeze_layers(settings.frozen_layers)
    objective = TaggerObjective(tagger, head, data, seed)
    if settings.frozen:
        tagger.requires_grad_(False).head.requires_grad_(True)
        objective.linear_fit = start_from_linear_solution(objective, data).fit
    return objective


def _save(data: Prepared, run: Run, objective: TaggerObjective) -> None:
    head = objective.head
    offsets = _offsets(head)
    temperature = _TEMPERATURE_OF_FEW_ROWS
    if objective.linear_fit or len(data.calibration) >= FEWEST_TO_CALIBRATE:
        fit = objective.linear_fit
        logits, truths = fit.out_of_fold(every_fold=False) if fit else objective.logits_and_truths(data.calibration)
        temperature = head.calibrate(logits + offsets, truths)
    run.update(temperature=temperature)
    write_lineage(data.start, data.train.rows, run)

    bias = objective.module.head.bias
    bias.data += offsets.to(bias.device)
    objective.module.save(data.renderer.tokenizer, temperature, run.path)


def _offsets(head: SpanHead) -> Tensor:
    return torch.tensor([-_COST_OF_BEGINNING if tag.startswith("B-") else 0.0 for tag in head.outputs])


def _warn_of_unlearnable_spans(rows: Sequence[Row], head: SpanHead) -> None:
    """Count the spans that tags cannot mark as they are."""
    overlapping = []
    inside_tokens = []
    for row in rows:
        spans = head.true_spans(row)
        kept = without_overlaps(spans)
        left_out = len(spans) - len(kept)
        overlapping += [row.where] * left_out
        offsets = tokens_of(text_of(row), head.tokenizer).offsets
        starts = {start for start, _ in offsets}
        ends = {end for _, end in offsets}
        inside_tokens += [row.where for span in kept if span.start not in starts or span.end not in ends]
    if overlapping:
        warn(
            f"an encoder gives a token one tag, so it does not learn {counted(len(overlapping), 'span')} that a longer "
            f"one overlaps (first: {overlapping[0]}). A language model can."
        )
    if inside_tokens:
        warn(
            f"an encoder marks whole tokens, so it learns {counted(len(inside_tokens), 'span')} with wider ends "
            f"(first: {inside_tokens[0]}). If that is many, check that text[start:end] is the whole span."
        )
