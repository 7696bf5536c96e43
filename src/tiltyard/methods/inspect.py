"""`inspect`: rows as the model will see them, with the trained tokens marked. No weights are loaded."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, encode_any, render_rows, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import read_rows
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.methods.settings import InspectSettings
from tiltyard.models.locate import locate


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


def inspect(model: str | Path, data: Any, **options: Any) -> InspectResult:
    """Count and show what training would read. Options are `tiltyard inspect`'s flags."""
    settings = InspectSettings.parse({"model": model, "data": data, **options})
    dropped = ReadReport()
    rows = read_rows(settings.data, settings, dropped, accepts_images=any_accepts_images(settings.model))
    model_ref = locate(settings.model)
    renderer = open_renderer(model_ref, settings, settings.trust_remote_code, uses_tools(rows))
    limit = training_limit(model_ref, settings.max_seq_len, settings.trust_remote_code)
    rows = list(BadAnswers(rows).without(rows, dropped))
    examples = render_rows(rows, renderer, limit, dropped, encode_any)
    dropped.report()

    branches = [branch for example in examples for branch in example.branches]
    return InspectResult(
        rows=len(examples),
        dropped=dropped.counts.total(),
        reasons=dict(dropped.counts),
        tokens=sum(map(len, branches)),
        trained_tokens=sum(branch.count for branch in branches),
        longest=max(map(len, branches), default=0),
        shown=[text for example in examples[: settings.show] for text in _texts(example, renderer)],
    )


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
