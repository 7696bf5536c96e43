"""A side's scores beside the true ones: the points of a scatter plot, and their correlations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

PEARSON = "Pearson's r"
SPEARMAN = "Spearman's rho"
# Any two points lie on a line.
_FEWEST_TO_CORRELATE = 3


@dataclass
class Scatter:
    """The true and the given score of each item for which a side gave one."""

    truths: list[float]
    given: list[float]

    @classmethod
    def of(cls, details: Iterable[Mapping[str, Any]]) -> Self | None:
        """Return the scores in the details of a side's outcomes, or None if they hold none."""
        scored = [one for one in details if one.get("given_score") is not None]
        if not scored:
            return None
        return cls([one["true_score"] for one in scored], [one["given_score"] for one in scored])

    def correlations(self) -> dict[str, float]:
        """Return Pearson's and Spearman's correlations, by name. Scores that are all the same have none."""
        from scipy.stats import rankdata  # It takes half a second to import.

        if len(self.truths) < _FEWEST_TO_CORRELATE or len(set(self.truths)) == 1 or len(set(self.given)) == 1:
            return {}
        return {
            PEARSON: float(np.corrcoef(self.truths, self.given)[0, 1]),
            SPEARMAN: float(np.corrcoef(rankdata(self.truths), rankdata(self.given))[0, 1]),
        }
