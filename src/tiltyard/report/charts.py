"""Charts as inline SVG. Axes take the page's text colour, so they suit a light and a dark window."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_INK = "#010203"
_COLOURS = ("#3b82d6", "#e07b29", "#2f9e68", "#b65cc4", "#d14f5a", "#8a8f98")
_STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "text.parse_math", "legend.frameon"], False),
    **{"svg.fonttype": "none", "svg.hashsalt": "tiltyard", "font.size": 9},
}
Series = Mapping[str, Sequence[tuple[float, float]]]


def curves(series: Series) -> Markup:
    with rc_context(_STYLE):
        figure = Figure((4.6, 2.4))
        axes = figure.add_axes((0.14, 0.18, 0.83, 0.78))
        for number, (name, points) in enumerate(series.items()):
            marker = "o" if len(points) < 12 else None
            axes.plot(*zip(*points, strict=True), label=name, color=_COLOURS[number % 6], marker=marker, ms=3, lw=1.2)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(series) > 1:
            axes.legend()
        return _svg(figure)


def interval(result: Mapping[str, Any]) -> Markup:
    """The lead and its interval, against zero and the margin."""
    (low, high), lead, margin = result["interval"], result["difference"], result["margin"]
    with rc_context(_STYLE):
        figure = Figure((5.5, 1.15))
        axes = figure.add_axes((0.04, 0.38, 0.92, 0.44), ylim=(-1, 1), yticks=[])
        axes.spines["left"].set_visible(False)
        for at, label in {0: "no difference", **({margin: "margin"} if margin else {})}.items():
            axes.axvline(at, color=_INK, lw=0.8, ls="--" if at else "-")
            axes.text(at, 1.1, label, ha="left" if at else "center", va="bottom")
        if low is not None:
            axes.plot([low, high], [0, 0], color=_COLOURS[0], lw=6, alpha=0.5, solid_capstyle="butt")
        axes.plot([lead], [0], "o", color=_COLOURS[0], ms=8)
        axes.margins(x=0.12)
        axes.set_xlabel("the challenger's lead" + (", with its 95% interval" if low is not None else ""))
        return _svg(figure)


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    svg = text.getvalue()
    return Markup(svg[svg.index("<svg") :].replace(_INK, "currentColor"))
