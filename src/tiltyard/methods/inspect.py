"""`inspect`: rows as the model will see them, with the trained tokens marked. No weights are loaded."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tiltyard.contestants.encoder import encoder_renderer
from tiltyard.contestants.language_model import NO_LENGTH_LIMIT
from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.contestants.tagger import tagger_renderer
from tiltyard.core.console import awaiting_headline, headline
from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, encode_answer_row, encode_any, render_rows, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.span import text_of
from tiltyard.data.spans.tags import token_spans
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.methods.settings import InspectSettings
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import locate
from tiltyard.targets.choose import target_from_rows
from tiltyard.targets.span_head import SpanHead
from tiltyard.targets.spans import Spans
from tiltyard.targets.summary import summarise


@dataclass
class RenderedText:
    """One sequence of a row's tokens, as text."""

    where: str
    """The row's file and line."""
    spans: list[tuple[str, bool]]
    """The text in pieces, each with whether it is trained."""


@dataclass
class InspectResult:
    """What training would read from some data."""

    rows: int
    """Rows that training would use."""
    dropped: int
    reasons: dict[str, int]
    """How many rows were dropped for each reason."""
    tokens: int
    trained_tokens: int
    longest: int
    """The tokens of the longest sequence."""
    shown: list[RenderedText]
    summary: str
    """What the rows were understood to be, as the first line of training says it."""
    for_encoder: bool
    """Whether the model is an encoder, whose head learns each answer from all the tokens of its text."""


def inspect(model: str | Path, data: Any, **options: Any) -> InspectResult:
    """Count and show what training would read. Options are `tiltyard inspect`'s flags."""
    settings = InspectSettings.parse({"model": model, "data": data, **options})
    dropped = ReadReport()
    model_ref = locate(settings.model)
    for_encoder = is_encoder(model_ref)
    with awaiting_headline():
        reading = settings.changed(labels="auto") if for_encoder and settings.labels is None else settings
        rows = read_rows(settings.data, reading, dropped, accepts_images=any_accepts_images(settings.model))
        rows = list(BadAnswers(rows).without(rows, dropped))
        if for_encoder and any(row.rejected for row in rows):
            raise TiltyardError("These rows are preference pairs, which `inspect` shows only for a language model.")
        target = target_from_rows(rows, settings, for_encoder)
        summary = summarise(rows, target)
        headline(summary)
    rows = list(target.normalised_rows(rows, dropped if settings.skip_bad_rows else None))

    renderer: Renderer
    if for_encoder and isinstance(target, Spans):
        renderer = tagger_renderer(model_ref, settings.only(AnswerSettings))
        examples = render_rows(rows, renderer, NO_LENGTH_LIMIT, dropped, encode_answer_row)
        head = target.head().with_tokenizer(renderer.tokenizer)
        shown = [_tagged_text(example.row, head) for example in examples[: settings.show]]
    elif for_encoder:
        renderer = encoder_renderer(model_ref, settings.only(AnswerSettings))
        examples = render_rows(rows, renderer, NO_LENGTH_LIMIT, dropped, encode_answer_row)
        shown = [_encoder_text(example, renderer) for example in examples[: settings.show]]
    else:
        renderer = open_renderer(model_ref, settings, settings.trust_remote_code, uses_tools(rows))
        limit = training_limit(model_ref, settings.max_seq_len, settings.trust_remote_code)
        examples = render_rows(rows, renderer, limit, dropped, encode_any)
        shown = [text for example in examples[: settings.show] for text in _texts(example, renderer)]
    dropped.report()

    branches = [branch for example in examples for branch in example.branches]
    return InspectResult(
        rows=len(examples),
        dropped=dropped.counts.total(),
        reasons=dict(dropped.counts),
        tokens=sum(map(len, branches)),
        trained_tokens=sum(branch.count for branch in branches),
        summary=summary,
        for_encoder=for_encoder,
        longest=max(map(len, branches), default=0),
        shown=shown,
    )


def _encoder_text(example: Example, renderer: Renderer) -> RenderedText:
    """Return the tokens that an encoder reads, with a space between each two, and then the answer for its head."""
    tokens = renderer.tokenizer.convert_ids_to_tokens(example.branches[0].ids.tolist())
    return RenderedText(example.row.where, [(" ".join(tokens) + "\n", False), (example.row.answer, True)])


def _tagged_text(row: Row, head: SpanHead) -> RenderedText:
    """Return the tokens that an encoder reads. Those that its head learns as one span are marked, with their type."""
    ids, truths = head.tagged(text_of(row), head.true_spans(row))
    tokens = head.tokenizer.convert_ids_to_tokens(ids)
    pieces = []
    position = 0
    for span in token_spans([head.outputs[max(truth, 0)] for truth in truths]):
        pieces.append((" ".join(["", *tokens[position : span.start], ""]), False))
        pieces.append((f"{span.label}: {' '.join(tokens[span.start : span.end])}", True))
        position = span.end
    pieces.append((" ".join(["", *tokens[position:]]), False))
    pieces[0] = (pieces[0][0].lstrip(), False)
    return RenderedText(row.where, pieces)


def _texts(example: Example, renderer: Renderer) -> list[RenderedText]:
    """Return each of an example's branches as text. The second side of a pair is marked as the rejected one."""
    texts = []
    for suffix, side in zip(("", " (rejected)"), example.sides, strict=False):
        texts += [RenderedText(example.row.where + suffix, _spans(branch, renderer)) for branch in side]
    return texts


def _spans(branch: Branch, renderer: Renderer) -> list[tuple[str, bool]]:
    tokens = zip(branch.ids.tolist(), branch.trained.tolist(), strict=True)
    spans = []
    for trained, span in groupby(tokens, key=itemgetter(1)):
        ids = [token for token, _ in span]
        spans.append((renderer.detokenize(ids), trained))
    return spans
