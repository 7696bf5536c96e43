"""An operating point: how readily a model gives one label, set so that its recall or its precision meets a goal.

A label's *margin* on a row is how far its logit is above what it takes to be given. Adding one number to that logit
moves every margin alike, and so trades the label's precision against its recall.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tiltyard.core.console import warn

if TYPE_CHECKING:
    from torch import Tensor

# A threshold beyond every row's margin lies this far beyond.
_CLEARANCE = 1.0


@dataclass(frozen=True)
class OperatingPoint:
    """The least recall or precision that a label should have."""

    label: str
    measure: Literal["recall", "precision"]
    goal: float

    def offset(self, margins: Tensor, is_label: Tensor) -> float:
        """Return what to add to the label's logit, from its margins on rows that were not trained on.

        Of the thresholds that meet the goal, it takes the one that is best by the other measure. Both arguments are
        shaped [row].
        """
        import torch

        if not is_label.any():
            warn(f"no calibration row has the label {self.label!r}, so its {self.measure} is not set. Add rows of it.")
            return 0.0
        margins, order = margins.double().sort(descending=True)
        is_label = is_label[order]
        found = is_label.cumsum(0)
        given = torch.arange(1, len(margins) + 1)
        # A threshold cannot part rows whose margins are equal.
        can_end = torch.cat([margins[:-1] > margins[1:], torch.tensor([True])])

        # A threshold that just meets the goal on these rows would miss it on most others. Counting one more mistake
        # than was seen makes up for that on average.
        if self.measure == "recall":
            needed = math.ceil(round(self.goal * (int(found[-1]) + 1), 9))
            if needed > found[-1]:
                self._warn_of_too_few(int(found[-1]))
            last = int(((found >= min(needed, int(found[-1]))) & can_end).nonzero()[0])
        else:
            precision = (found / (given + 1)).where(can_end, -1)
            if precision.max() < self.goal - 1e-6:
                warn(
                    f"no threshold shows a precision of {self.goal:g} for {self.label!r} on the calibration rows, so "
                    "the most precise one is taken. More rows of that label may help."
                )
            is_enough = precision >= min(self.goal - 1e-6, float(precision.max()))
            last = int(found.where(is_enough, -1).argmax())

        below = margins[last + 1] if last + 1 < len(margins) else margins[last] - 2 * _CLEARANCE
        return -float(margins[last] + below) / 2

    def _warn_of_too_few(self, rows: int) -> None:
        warn(
            f"only {rows:,} calibration rows have the label {self.label!r}, which is too few to show a recall of "
            f"{self.goal:g}. The threshold finds them all."
        )
