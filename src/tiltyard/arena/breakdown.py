"""What a duel measures beside its verdict: subscores such as macro-F1, and each side's time, tokens and cost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from tiltyard.arena.task import SIDES, Item, Outcome, Side
from tiltyard.core.filenames import USAGE
from tiltyard.core.storage import read_log
from tiltyard.report.classes import Classes
from tiltyard.report.scatter import Scatter

_MAX_SUBSCORES = 64
_TOKENS_PER_PRICE = 1e6


@dataclass
class Usage:
    """What one side takes for an item, on average. None is what could not be measured."""

    seconds: float
    """An endpoint's wait for one reply. A local model's rows share a batch, so this is its time over their number."""
    tokens_in: float | None
    tokens_out: float | None
    cost: float | None
    """In the currency of the price that was given."""


def mean_subscores(
    items: Sequence[Item], outcomes: Mapping[Side, Mapping[str, Outcome]]
) -> dict[Side, dict[str, float]]:
    """Return each side's mean of each subscore, by name. It is empty if the metric has none.

    A subscore applies to an item if either side has it there. A side that lacks it then counts as 0.
    """
    item_counts = Counter[str]()
    for item in items:
        applicable = _subscores(outcomes["challenger"][item.id]) | _subscores(outcomes["king"][item.id])
        item_counts.update(applicable.keys())

    means = {}
    for side in SIDES:
        side_outcomes = [outcomes[side][item.id] for item in items]
        classes = Classes.of(map(asdict, side_outcomes))
        side_means = dict(classes.figures()) if classes else {}
        if scatter := Scatter.of(outcome.details for outcome in side_outcomes):
            side_means |= scatter.correlations()
        for name, count in item_counts.most_common(_MAX_SUBSCORES):
            side_means[name] = sum(_subscores(outcome).get(name, 0) for outcome in side_outcomes) / count
        means[side] = side_means
    return means if any(means.values()) else {}


def _subscores(outcome: Outcome) -> dict[str, float]:
    subscores: dict[str, float] = outcome.details.get("parts", {})
    return subscores


def mean_usage(
    items: Sequence[Item], out: Path, prices: Mapping[Side, tuple[float, float] | None]
) -> dict[Side, Usage]:
    """Return the usage of each side for which the duel in `out` has logged any."""
    # An item that was played twice counts with its latest row.
    latest = {(row["side"], row["id"]): row for row in read_log(out / USAGE)}
    usage = {}
    for side in SIDES:
        rows = [latest[side, item.id] for item in items if (side, item.id) in latest]
        if not rows:
            continue
        seconds = fmean(row["seconds"] for row in rows)
        token_counts = [row["tokens"] for row in rows if row["tokens"]]
        if token_counts:
            tokens_in = fmean(read for read, _ in token_counts)
            tokens_out = fmean(written for _, written in token_counts)
            usage[side] = Usage(seconds, tokens_in, tokens_out, cost_of(tokens_in, tokens_out, prices.get(side)))
        else:
            usage[side] = Usage(seconds, tokens_in=None, tokens_out=None, cost=None)
    return usage


def cost_of(read: float, written: float, price: tuple[float, float] | None) -> float | None:
    """Return what these numbers of tokens cost, or None with no price. `price` is for a million tokens in and out."""
    if price is None:
        return None
    price_in, price_out = price
    return (read * price_in + written * price_out) / _TOKENS_PER_PRICE
