"""Decide, before training, which rows a run holds out and how many.

The default size follows from three things:

- **The question.** A small tolerance needs many items, and so does a metric that turns on a rare label.
- **The cost of an item.** An encoder answers thousands in seconds. A language model is slow, and an endpoint is paid.
- **What training can spare.** That is a tenth of the rows, or up to a fifth where plenty remain.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tiltyard.arena.statistics.paired import FEWEST_ITEMS, TAIL, Z_FOR_POWER, rounded_up
from tiltyard.contestants.resolve import kind_of
from tiltyard.core.console import counted, say
from tiltyard.core.migrations.runs import stored_split
from tiltyard.data.answers.labels import label_key, listed_labels
from tiltyard.data.rows.dates import time_column
from tiltyard.data.rows.groups import group_column, group_ids
from tiltyard.data.rows.holdout import Split, holdout_size
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import SplitSettings
from tiltyard.data.spans.reader import types_in
from tiltyard.models.encoder import is_encoder
from tiltyard.models.locate import locate
from tiltyard.scoring.score_metric import scale_of
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.label import LabelSet
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import FREE_TEXT, Target

# Sizes are planned for two equally good models that score differently on this share of the items.
_SHARE_DIFFERING = 0.1
# On a score, their errors on an item differ by about this many standard deviations of the scores. That is so if each
# explains two thirds of the variance, and their errors are independent.
_SPREAD_OF_ERRORS = 0.5
# The test adds the worst possible item, which costs about this many spans, divided by the number of items.
_COST_OF_WORST_ITEM = 1.5
# With no tolerance, these many items are wanted. They show a lead of about 3 points, and of about 7.
_CHEAP_ITEMS = 1000
_COSTLY_ITEMS = 200
# Where a tenth of the rows allows it, cheap items are enough to prove this tolerance later.
_USUAL_TOLERANCE = 0.02
# More slow or paid answers than these are never asked for by default: with a tolerance, and without.
_MOST_COSTLY_ROWS = 2500
_MOST_COSTLY_ROWS_FOR_A_LEAD = 500
# To see that a label has collapsed takes about this many of its items. A label with fewer rows in all sets no size.
_ITEMS_PER_LABEL = 5
# The holdout grows from a tenth to a fifth of the rows only while training keeps this many, in all and for each label.
_LARGEST_SHARE = 0.2
_TRAINING_ROWS = 500
_TRAINING_ROWS_PER_LABEL = 20
# With fewer items, only a rout can be shown.
_FEW_ITEMS = 30


@dataclass(frozen=True)
class DuelQuestion:
    """What a run's closing duel will ask, as far as that decides the size of its holdout."""

    metric: str = ""
    span: float | None = None
    """The width of the metric's range, if that is known."""
    tolerance: float | None = None
    labels_of: Callable[[Row], Sequence[str]] | None = None
    """Returns a row's labels, if the answers are labels."""
    items_are_cheap: bool = False
    spread: float = math.sqrt(_SHARE_DIFFERING)
    """The standard deviation of the difference between two equally good models on an item, as a share of `span`."""

    @property
    def items_for_tolerance(self) -> int | None:
        """The items that prove the tolerance, or None if there is none or the metric's range is not known."""
        if not (self.tolerance and self.span):
            return None
        return items_to_prove(self.tolerance / self.span, self.spread)

    @classmethod
    def of(
        cls, scorer: Scorer, tolerance: float | None, target: Target | None, rows: Sequence[Row], cheap: bool = False
    ) -> "DuelQuestion":
        """Return the question of a duel by this scorer, on answers of this kind, about some of these rows."""
        if scorer.scale and tolerance:  # An error has no bounds, so its test takes the range of the references.
            scale = scale_of(rows, FREE_TEXT)
            if span := replace(scorer, scale=scale).span:
                spread = _SPREAD_OF_ERRORS * scale.deviation / span
                return cls(scorer.name, span, tolerance, items_are_cheap=cheap, spread=spread)

        labels_of = None
        if isinstance(target, MultiLabel):
            labels_of = _tags_of
        elif isinstance(target, Spans):
            labels_of = _types_of
        elif isinstance(target, LabelSet) or (scorer.set_metric and not scorer.count):
            labels_of = _label_of
        span = scorer.bounds[1] - scorer.bounds[0] if scorer.bounds else None
        return cls(scorer.name, span, tolerance, labels_of, cheap)


def answers_cheaply(king: str | Path | None) -> bool:
    """Return whether an encoder's --king answers at next to no cost. A function may call anything, so it does not."""
    if not king:
        return True
    kind = kind_of(king)
    return kind in ("column", "list") or (kind == "model" and is_encoder(locate(king)))


def plan_split(
    rows: Sequence[Row],
    holdout: float | None,
    settings: SplitSettings,
    question: DuelQuestion,
    run_folder: Path | None,
    logged_columns: Sequence[str] = (),
) -> Split:
    """Return how to split the rows, and say what was understood. A run that has begun in `run_folder` keeps its own."""
    stored = stored_split(run_folder) if run_folder else None
    if stored and stored["rule"] != "related":
        return Split(stored["rule"], holdout_size(holdout, len(rows)))
    if stored:
        split = Split(**stored, labels_of=question.labels_of)
    else:
        group = group_column(rows, settings.group, logged_columns)
        time = time_column(rows, settings.time, logged_columns)
        split = Split(size=holdout_size(holdout, len(rows)), group=group, time=time, labels_of=question.labels_of)
        if holdout is None:
            split = replace(split, size=_default_size(rows, split, question))

    if split.group and split.size:
        say(f"Rows with the same {split.group} are held out together, and count as one item. --group changes that.")
    if split.time and split.size:
        say(f"The latest rows by {split.time} are held out. --time changes that.")
    return split


def say_if_too_few(held: Sequence[Row], trained: Sequence[Row], split: Split, question: DuelQuestion) -> None:
    """Say so if the duel's rows are too few for its question, and how many it would take."""
    if not held:
        return
    item_count = _item_count(held, split.group)
    if items := question.items_for_tolerance:
        rarity = _rarity(_label_counts(trained, question), len(trained), question.metric)
        needed = math.ceil(rarity * items)
        aim = f"to prove a tolerance of {question.tolerance:g}"
    else:
        needed = _FEW_ITEMS
        aim = "for any verdict" if item_count < FEWEST_ITEMS else "to show any but a very large lead"
    if item_count >= (1 - _SHARE_DIFFERING) * needed:
        return

    needed_rows = math.ceil(needed * len(held) / item_count)
    file_rows = max(needed_rows / _LARGEST_SHARE, min(10 * needed_rows, needed_rows + _TRAINING_ROWS))
    if split.size and file_rows <= len(held) + len(trained):
        remedy = f"--holdout {rounded_up(needed_rows)} gives them."
    else:
        remedy = f"Give about {rounded_up(needed_rows):,} rows as --eval-data, or {rounded_up(file_rows):,} as --data."
    shortfall = f"the duel will have {counted(item_count, 'item')}, and needs about {rounded_up(needed):,} {aim}."
    say(f"Note: {shortfall} {remedy}")


def items_to_prove(tolerance: float, spread: float = DuelQuestion.spread) -> int:
    """Return the items with which equal models pass a tolerance four times in five.

    Scores run from 0 to 1, and `spread` is the standard deviation of the models' difference on an item.
    """
    # This solves tolerance = noise / sqrt(n) + cost / n.
    noise = Z_FOR_POWER * spread
    root = (noise + math.sqrt(noise**2 + 4 * tolerance * _COST_OF_WORST_ITEM)) / (2 * tolerance)
    return math.ceil(max(root**2, -math.log(TAIL) / tolerance))


def _default_size(rows: Sequence[Row], split: Split, question: DuelQuestion) -> int:
    """Return the rows that the question needs, as far as their cost and training allow."""
    label_counts = _label_counts(rows, question)
    rarity = _rarity(label_counts, len(rows), question.metric)
    items = fewest = _CHEAP_ITEMS if question.items_are_cheap else _COSTLY_ITEMS
    if question.tolerance:
        # Without a known range, nothing says how small the tolerance is.
        items = question.items_for_tolerance or _CHEAP_ITEMS
    rows_per_item = len(rows) / _item_count(rows, split.group)
    rarest = min((count for count in label_counts.values() if count >= _ITEMS_PER_LABEL), default=len(rows))
    wanted = max(fewest, items * max(rarity, rows_per_item), _ITEMS_PER_LABEL * len(rows) / rarest)

    tenth = len(rows) // 10
    if question.items_are_cheap:
        wanted = max(wanted, min(tenth, items_to_prove(_USUAL_TOLERANCE)))
    else:
        wanted = min(wanted, _MOST_COSTLY_ROWS if question.tolerance else _MOST_COSTLY_ROWS_FOR_A_LEAD)
    if not (question.items_are_cheap or question.tolerance or split.group):
        return min(math.ceil(wanted), tenth)
    spare = len(rows) - max(_TRAINING_ROWS, _TRAINING_ROWS_PER_LABEL * len(label_counts))
    return min(math.ceil(wanted), max(tenth, min(spare, int(_LARGEST_SHARE * len(rows)))))


def _rarity(label_counts: Counter[str], row_count: int, metric: str) -> float:
    """Return how many times more items a metric needs than accuracy does, because it turns on rare labels."""
    name, _, label = metric.partition(":")
    if name in ("recall", "f1") and label:
        count = sum(count for other, count in label_counts.items() if label_key(other) == label_key(label))
        return row_count / count if count else 1.0
    counts = [count for count in label_counts.values() if count >= _ITEMS_PER_LABEL]
    if name == "macro-f1" and counts:
        # The variance of a mean over labels, each of which has its own share of the items.
        return max(1.0, sum(row_count / count for count in counts) / len(counts) ** 2)
    return 1.0


def _item_count(rows: Sequence[Row], group: str | None) -> int:
    if not group:
        return len(rows)
    ids = group_ids(rows, group)
    return len(set(ids) - {""}) + ids.count("")


def _label_counts(rows: Sequence[Row], question: DuelQuestion) -> Counter[str]:
    if not question.labels_of:
        return Counter()
    return Counter(label for row in rows for label in question.labels_of(row))


def _label_of(row: Row) -> Sequence[str]:
    return (row.answer,) if row.has_answer else ()


def _types_of(row: Row) -> Sequence[str]:
    return sorted(set(types_in(row.answer)))


def _tags_of(row: Row) -> Sequence[str]:
    return listed_labels(row.answer) or ()
