"""Rows as the model sees them. No weights are loaded."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from tiltyard.contestants.resolve import any_accepts_images
from tiltyard.data.rendering.examples import fit_any, render_rows, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.methods.settings import InspectSettings
from tiltyard.models.locate import locate


@dataclass
class Shown:
    where: str
    spans: list[tuple[str, bool]]
    """The text in runs, each with whether it is trained."""


@dataclass
class InspectResult:
    rows: int
    """Rows that training would use."""
    dropped: int
    reasons: dict[str, int]
    tokens: int
    trained_tokens: int
    longest: int
    shown: list[Shown]


def inspect(model: str | Path, data: Any, **options: Any) -> InspectResult:
    """Count and show what training would read. Options are `tiltyard inspect`'s flags."""
    settings, dropped = InspectSettings.parse({"model": model, "data": data, **options}), ReadReport()
    rows, located = (
        read_rows(settings.data, settings, dropped, accepts_images=any_accepts_images(settings.model)),
        locate(settings.model),
    )
    renderer = open_renderer(located, settings, settings.trust_remote_code, uses_tools(rows))
    limit = training_limit(located, settings.max_seq_len, settings.trust_remote_code)
    rows = list(BadAnswers(rows).without(rows, dropped))
    examples = render_rows(rows, renderer, limit, dropped, fit_any)
    dropped.report()
    branches = [branch for example in examples for branch in example.branches]
    shown = [
        Shown(example.row.where + label, _spans(branch, renderer))
        for example in examples[: settings.show]
        for label, side in zip(("", " (rejected)"), example.sides, strict=False)
        for branch in side
    ]
    return InspectResult(
        rows=len(examples),
        dropped=dropped.counts.total(),
        reasons=dict(dropped.counts),
        tokens=sum(map(len, branches)),
        trained_tokens=sum(branch.count for branch in branches),
        longest=max(map(len, branches), default=0),
        shown=shown,
    )


def _spans(branch: Branch, renderer: Renderer) -> list[tuple[str, bool]]:
    runs = groupby(zip(branch.ids.tolist(), branch.trained.tolist(), strict=True), key=lambda pair: pair[1])
    return [(renderer.spell([token for token, _ in run]), trained) for trained, run in runs]
