"""The report's charts, as inline SVG. Axes take the page's text colour, so they suit a light and a dark window."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tiltyard.report.classes import ClassScores, CoveragePoint
from tiltyard.report.curves import Line
from tiltyard.report.scatter import Scatter
from tiltyard.report.wording import score_words

# A placeholder that nothing else is drawn in. `_to_svg` replaces it with CSS's `currentColor`.
_TEXT_COLOUR = "#010203"
_COLOURS = ("#3b82d6", "#e07b29", "#2f9e68", "#b65cc4", "#d14f5a", "#8a8f98", "#20a8b8", "#b09a1c")
_BLUE = _COLOURS[0]
_GREY = _COLOURS[5]
# It starts from the defaults, so that a user's matplotlibrc changes nothing.
_STYLE = [
    "default",
    {
        "text.color": _TEXT_COLOUR,
        "axes.edgecolor": _TEXT_COLOUR,
        "axes.labelcolor": _TEXT_COLOUR,
        "xtick.color": _TEXT_COLOUR,
        "ytick.color": _TEXT_COLOUR,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.useoffset": False,
        "axes.linewidth": 0.6,
        "font.size": 9,
        "svg.fonttype": "none",
        "svg.hashsalt": "tiltyard",
    },
]
_CHART_INCHES = (4.6, 2.3)
# A held-out line has a dot at each measurement, if there are no more than this.
_MAX_HELD_OUT_DOTS = 40
# The same for the coverage curve, which is also thinned to about `_COVERAGE_POINTS`.
_MAX_COVERAGE_DOTS = 8
_COVERAGE_POINTS = 300
# The accuracy on a smaller share of the items says little, and would stretch the axis.
_MIN_COVERAGE = 0.05
# A scatter plot is thinned to this many dots. Its axes reach beyond the true scores by this share of their range.
_MAX_SCATTER_DOTS = 1500
_SCATTER_PADDING = 0.08


def colour(run: int) -> str:
    """Return the colour of the run with this index on the page."""
    return _COLOURS[run % len(_COLOURS)]


def curves(lines: Sequence[Line]) -> Markup:
    """Draw one metric against the step, with a colour for each run. Held-out lines are dashed."""
    with style.context(_STYLE):
        figure = Figure(_CHART_INCHES)
        axes = figure.add_axes((0.14, 0.18, 0.825, 0.79), xlabel="step")
        for line in lines:
            line_style: dict[str, Any]
            if line.held_out:
                line_style = {"linestyle": "--", "linewidth": 1.4}
                has_dots = len(line.points) <= _MAX_HELD_OUT_DOTS
            else:
                line_style = {"linewidth": 1.1, "alpha": 0.75}
                has_dots = len(line.points) == 1  # A lone point would be invisible.
            steps, values = zip(*line.points, strict=True)
            marker = "o" if has_dots else None
            axes.plot(steps, values, color=colour(line.run), marker=marker, markersize=4, **line_style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.yaxis.set_major_formatter(_number_tick)
        axes.grid(axis="y", color=_TEXT_COLOUR, alpha=0.1)
        return _to_svg(figure)


def trial_losses(trials: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> Markup:
    """Draw the validation loss of each trial of a search, up to where it was stopped.

    The winner's line stands out. It is the trial that has most of the run's `settings`.
    """
    finished = [trial for trial in trials if trial["ending"] == "finished"]
    winner = max(finished, key=lambda trial: sum(settings[name] == value for name, value in trial["settings"].items()))
    with style.context(_STYLE):
        figure = Figure(_CHART_INCHES)
        axes = figure.add_axes((0.14, 0.18, 0.825, 0.79), xlabel="share of the trial's steps", yscale="log")
        for trial in [*trials, winner]:  # The winner is drawn again, on top.
            line_style: dict[str, Any]
            if trial is winner:
                line_style = {"color": _BLUE, "linewidth": 2}
            else:
                line_style = {"color": _GREY, "linewidth": 0.8, "alpha": 0.7}
            shares = [(index + 1) / len(winner["losses"]) for index in range(len(trial["losses"]))]
            axes.plot(shares, trial["losses"], marker="o", markersize=3, **line_style)
        axes.yaxis.set_major_formatter(_number_tick)
        # A logarithmic axis that spans less than a decade may have no major tick to label.
        bottom, top = axes.get_ylim()
        axes.yaxis.set_minor_formatter(_number_tick if top < 10 * bottom else "")
        return _to_svg(figure)


def quality_against_cost(trials: Sequence[Mapping[str, Any]], winner: str, metric: str, cost: str) -> Markup:
    """Draw each candidate's score and its interval against `cost`, which is "seconds_per_item" or "bytes".

    A point is marked with its candidate's place in the race, counted from 1.
    """
    axis_label, unit = ("megabytes", 1e6) if cost == "bytes" else ("milliseconds an item", 1e-3)
    costs = [trial[cost] / unit for trial in trials]
    limits = (min(costs) / 4, max(costs) * 4)  # That is over a decade, so some tick has a label.
    with style.context(_STYLE):
        figure = Figure(_CHART_INCHES)
        axes = figure.add_axes((0.16, 0.18, 0.805, 0.79), xlabel=axis_label, xscale="log", xlim=limits)
        for place, trial in enumerate(trials, start=1):
            if not trial["rows"]:
                continue
            point = (trial[cost] / unit, trial["score"])
            point_colour = _BLUE if trial["name"] == winner else _GREY
            axes.vlines(point[0], *trial["interval"], color=point_colour, linewidth=1, alpha=0.5)
            axes.plot(*point, "o", color=point_colour, markersize=6, zorder=3 if point_colour == _BLUE else 2)
            # Up to four candidates have the same encoder and so the same cost. Each number gets its own place.
            same_cost_before = sum(other["size"] == trial["size"] for other in trials[: place - 1])
            offset = (-9, 9, -17, 17)[same_cost_before]
            axes.annotate(str(place), point, (offset, 0), textcoords="offset points", ha="center", va="center")
        axes.xaxis.set_major_formatter(_number_tick)
        axes.xaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(lambda score, _position: score_words(metric, score))
        axes.grid(axis="y", color=_TEXT_COLOUR, alpha=0.1)
        return _to_svg(figure)


def coverage(points: Sequence[CoveragePoint]) -> Markup:
    """Draw a classifier's accuracy against the share of items that it answers, from its most confident item on."""
    stride = max(1, len(points) // _COVERAGE_POINTS)
    # Thinning from the end keeps the point at which every item is answered.
    drawn = [point for point in points[::-stride] if point.answered >= _MIN_COVERAGE]
    with style.context(_STYLE):
        figure = Figure(_CHART_INCHES)
        axes = figure.add_axes((0.15, 0.18, 0.81, 0.79), xlabel="answered", ylabel="right", xlim=(0, 1))
        marker = "o" if len(drawn) <= _MAX_COVERAGE_DOTS else ""
        axes.plot([point.answered for point in drawn], [point.accuracy for point in drawn], color=_BLUE, marker=marker)
        axes.xaxis.set_major_formatter(_percent_tick)
        axes.yaxis.set_major_formatter(_percent_tick)
        axes.grid(axis="y", color=_TEXT_COLOUR, alpha=0.1)
        return _to_svg(figure)


def scatter(points: Scatter, run: int) -> Markup:
    """Draw a side's scores against the true ones. Right answers lie on the diagonal.

    The axes depend on the true scores alone, so both sides have the same. A score beyond them is drawn at the edge.
    """
    padding = _SCATTER_PADDING * (max(points.truths) - min(points.truths)) or 1
    limits = (min(points.truths) - padding, max(points.truths) + padding)
    stride = math.ceil(len(points.truths) / _MAX_SCATTER_DOTS)
    truths = points.truths[::stride]
    given = np.clip(points.given[::stride], *limits)
    with style.context(_STYLE):
        figure = Figure((4.2, 3.6))
        axes = figure.add_axes((0.18, 0.13, 0.78, 0.84), xlabel="true score", ylabel="given", xlim=limits, ylim=limits)
        axes.plot(limits, limits, color=_TEXT_COLOUR, linewidth=0.6, alpha=0.5)
        opacity = min(0.8, max(0.2, 100 / len(truths)))
        axes.plot(truths, given, "o", color=colour(run), alpha=opacity, markersize=4, mew=0, clip_on=False, gid="dots")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(_number_tick)
        return _to_svg(figure)


def precision_recall(
    points: Sequence[tuple[float, float]], challenger: ClassScores | None, king: ClassScores | None
) -> Markup:
    """Draw one label's precision against its recall, with a dot where each side stands."""
    stride = max(1, len(points) // _COVERAGE_POINTS)
    with style.context(_STYLE):
        figure = Figure(_CHART_INCHES)
        axes = figure.add_axes((0.15, 0.18, 0.81, 0.7), xlabel="recall", ylabel="precision")
        axes.plot(*zip(*points[::-stride], strict=True), color=_BLUE)
        for name, scores, dot_colour in (("challenger", challenger, _BLUE), ("king", king, _COLOURS[1])):
            if scores:
                axes.plot(scores.recall, scores.precision, "o", color=dot_colour, label=name, clip_on=False)
        axes.set(xlim=(0, 1.01), ylim=(0, 1.03))
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=2)
        axes.xaxis.set_major_formatter(_percent_tick)
        axes.yaxis.set_major_formatter(_percent_tick)
        axes.grid(axis="y", color=_TEXT_COLOUR, alpha=0.1)
        return _to_svg(figure)


def interval(result: Mapping[str, Any]) -> Markup:
    """Draw a duel's lead and its confidence interval, against zero and against the margin or the tolerance."""
    lead = result["difference"]
    low, high = result["interval"]
    # What the lead must exceed: a margin above zero, or a tolerance below it.
    threshold = result["margin"] or -(result.get("tolerance") or 0)
    with style.context(_STYLE):
        figure = Figure((3.8, 1.1))
        axes = figure.add_axes((0.04, 0.38, 0.92, 0.42), ylim=(-1, 1), yticks=[])
        axes.spines["left"].set_visible(False)

        def draw_vertical(position: float, label: str, align: str, linestyle: str) -> None:
            axes.axvline(position, color=_TEXT_COLOUR, linewidth=0.8, linestyle=linestyle)
            axes.text(position, 1.15, label, ha=align, va="bottom")

        # Each label leans away from the other line, which may be very near.
        if threshold > 0:
            draw_vertical(0, " equal ", align="right", linestyle="-")
            draw_vertical(threshold, " margin", align="left", linestyle="--")
        elif threshold < 0:
            draw_vertical(0, " equal ", align="left", linestyle="-")
            draw_vertical(threshold, "tolerance ", align="right", linestyle="--")
        else:
            draw_vertical(0, " equal ", align="center", linestyle="-")

        positions = [0, threshold, lead]
        axis_label = "the challenger's lead"
        if low is not None:
            axes.plot([low, high], [0, 0], color=_BLUE, linewidth=6, alpha=0.5, solid_capstyle="butt", gid="interval")
            positions += [low, high]
            axis_label += ", with its 95% interval"
        axes.plot([lead], [0], "o", color=_BLUE, markersize=8)

        padding = 0.15 * (max(positions) - min(positions)) or 1
        left_padding = 2.5 * padding if threshold < 0 else padding  # Room for the word "tolerance".
        axes.set_xlim(min(positions) - left_padding, max(positions) + padding)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(_number_tick)
        axes.set_xlabel(axis_label)
        return _to_svg(figure)


def _number_tick(value: float, _position: float) -> str:
    """Return a label that is short enough to stand beside the axis, from a learning rate to a GPU's throughput."""
    value = round(value, 12) + 0.0  # Adding zero turns -0.0 into 0.0.
    if value and not 1e-3 <= abs(value) < 1e5:
        mantissa, exponent = f"{value:.3e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.5g}"


def _percent_tick(share: float, _position: float) -> str:
    return f"{round(100 * share, 1):g}%"


def _to_svg(figure: Figure) -> Markup:
    """Return a figure as an `<svg>` element. It has no date or other metadata, so the same data gives the same text."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    document = buffer.getvalue()
    element = document[document.index("<svg") :]
    return Markup(element.replace(_TEXT_COLOUR, "currentColor"))
