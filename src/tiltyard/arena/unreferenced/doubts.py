"""The fourth check with no references: find the labels and slices on which the challenger may have collapsed.

A challenger that never says "fraud" agrees with its king on 98% of the items. So each of the king's labels is also
looked at alone. Until a person has judged some of a label's disagreements, the king is taken to be right on them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import bdtr  # The distribution function of the binomial.

from tiltyard.arena.statistics.paired import FEWEST_ITEMS
from tiltyard.arena.statistics.slices import worse_by_holm
from tiltyard.arena.unreferenced.choices import Disagreement

# This many choices among a label's disagreements take the place of what was assumed of them.
_CHOICES_TO_TELL = 5
# A collapse is a loss of more than this share of a label's items.
_COLLAPSED_SHARE = 0.2
# Two equal models would differ on all of some label's few items by chance. This is the most that they may, in a duel.
_CHANCE_OF_A_MISSED_LABEL = 0.05


@dataclass
class Part:
    """The items that have one of the king's labels, or that are in one slice."""

    kind: str
    """`label` or `slice`."""
    name: str
    size: int
    may_lose: list[Disagreement]
    """Those that only the king gives this label. For a slice, all of its disagreements."""
    may_win: list[Disagreement]
    """Those that only the challenger gives this label. For a slice, all of its disagreements."""

    @property
    def agreement(self) -> float:
        """The share of its items on which the challenger agrees with the king."""
        return 1 - len(self.may_lose) / self.size

    def losses_and_wins(self, differences: Mapping[str, int]) -> tuple[int, int]:
        """Return about how many items the challenger loses and wins here, from the differences that are judged."""
        # A challenger that mostly agrees on a label is trusted where it alone gives it, as the king is.
        trust = float(self.kind == "label" and self.agreement >= 0.5)
        losses = len(self.may_lose) * _share(self.may_lose, differences, of=-1, assumed=1)
        wins = len(self.may_win) * _share(self.may_win, differences, of=1, assumed=trust)
        return round(losses), round(wins)

    def questions(self, differences: Mapping[str, int]) -> list[Disagreement]:
        """Return the disagreements that must still be judged before this part is known to have collapsed."""
        unjudged = []
        for disagreements in (self.may_lose, self.may_win):
            judged_count = sum(one.key in differences for one in disagreements)
            unjudged += [one for one in disagreements if one.key not in differences][
                : max(0, _CHOICES_TO_TELL - judged_count)
            ]
        return unjudged


def label_parts(king_labels: Counter[str], disagreements: Sequence[Disagreement]) -> list[Part]:
    """Return a part for each label that the king gives, with the least agreed first."""
    only_king = defaultdict(list)
    only_challenger = defaultdict(list)
    for disagreement in disagreements:
        challenger = set(disagreement.labels["challenger"])
        king = set(disagreement.labels["king"])
        for label in king - challenger:
            only_king[label].append(disagreement)
        for label in challenger - king:
            only_challenger[label].append(disagreement)
    parts = [
        Part("label", label, size, only_king[label], only_challenger[label]) for label, size in king_labels.items()
    ]
    return sorted(parts, key=lambda part: (part.agreement, -part.size, part.name))


def slice_parts(slices: Mapping[str, str], disagreements: Sequence[Disagreement]) -> list[Part]:
    """Return a part for each slice. `slices` has each item's, by its id."""
    by_slice = defaultdict(list)
    for disagreement in disagreements:
        by_slice[slices.get(disagreement.item.id)].append(disagreement)
    return [
        Part("slice", name, size, by_slice[name], by_slice[name]) for name, size in Counter(slices.values()).items()
    ]


def exception_parts(king_answers: Mapping[str, str], disagreements: Sequence[Disagreement]) -> list[Part]:
    """If the king gives most items one answer, such as an empty record, return the other items as a slice."""
    usual, count = Counter(king_answers.values()).most_common(1)[0]
    if 2 * count <= len(king_answers):
        return []
    name = f"the king's answers other than {usual[:60]}"
    return slice_parts({item_id: name for item_id, answer in king_answers.items() if answer != usual}, disagreements)


def doubted(parts: Sequence[Part], differences: Mapping[str, int], share_differing: float) -> list[Part]:
    """Return the parts that lose much, and more than chance explains. The tests are those of `collapse.py`."""
    p_values = {}
    missed = set()
    for index, part in enumerate(parts):
        losses, wins = part.losses_and_wins(differences)
        is_large = losses - wins > _COLLAPSED_SHARE * part.size
        if wins + losses >= FEWEST_ITEMS:
            p_values[str(index)] = float(bdtr(wins, wins + losses, 0.5)) if is_large else 1.0
        never_found = not part.agreement and not wins and losses >= 2
        if never_found and share_differing**part.size * len(parts) <= _CHANCE_OF_A_MISSED_LABEL:
            missed.add(str(index))
    found = missed | worse_by_holm(p_values)
    return [part for index, part in enumerate(parts) if str(index) in found]


def _share(disagreements: Sequence[Disagreement], differences: Mapping[str, int], of: int, assumed: float) -> float:
    """Return the share of these disagreements whose difference is `of`, or `assumed` while too few are judged."""
    judged = [differences[one.key] for one in disagreements if one.key in differences]
    if not judged or len(judged) < min(_CHOICES_TO_TELL, len(disagreements)):
        return assumed
    return fmean(difference == of for difference in judged)
