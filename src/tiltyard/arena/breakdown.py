"""What a duel measured beside its verdict: the parts of a score, and what each side's answers took."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from tiltyard.arena.task import SIDES, Item, Outcome, Side
from tiltyard.core.filenames import USAGE
from tiltyard.core.storage import read_log
from tiltyard.report.classes import Classes

_MOST_PARTS = 64


@dataclass
class Usage:
    """Means over the items. None is what could not be measured."""

    seconds: float
    """An endpoint's wait for one reply. A local model's rows share a batch, so this is its time over their number."""
    tokens_in: float | None
    tokens_out: float | None
    cost: float | None
    """In the currency of the price that was given."""


def figures(items: Sequence[Item], outcomes: Mapping[Side, Mapping[str, Outcome]]) -> dict[str, dict[str, float]]:
    """For each side, by name. A part that applies to an item is 0 for a side that gave no answer to it."""
    played = {side: [outcomes[side][item.id] for item in items] for side in SIDES}
    pairs = zip(*played.values(), strict=True)
    names = [{**ours.details.get("parts", {}), **theirs.details.get("parts", {})}.keys() for ours, theirs in pairs]
    counts, found = Counter(name for own in names for name in own), dict[str, dict[str, float]]()
    for side, own in played.items():
        totals = {name: sum(one.details.get("parts", {}).get(name, 0) for one in own) for name in counts}
        found[side] = {name: totals[name] / count for name, count in counts.most_common(_MOST_PARTS)}
        if classes := Classes.of(map(asdict, own)):
            found[side] = classes.figures() | found[side]
    return found if any(found.values()) else {}


def usage(items: Sequence[Item], out: Path, prices: Mapping[Side, tuple[float, float] | None]) -> dict[str, Usage]:
    """`prices` are for a million tokens in and out."""
    latest, found = {(row["side"], row["id"]): row for row in read_log(out / USAGE)}, {}
    for side in SIDES:
        if rows := [latest[side, item.id] for item in items if (side, item.id) in latest]:
            counted = [row["tokens"] for row in rows if row["tokens"]]
            read, written = map(fmean, zip(*counted, strict=True)) if counted else (None, None)
            cost = None if read is None or written is None else cost_of(read, written, prices.get(side))
            found[side] = Usage(fmean(row["seconds"] for row in rows), read, written, cost)
    return found


def cost_of(read: float, written: float, price: tuple[float, float] | None) -> float | None:
    return price and (read * price[0] + written * price[1]) / 1e6
