"""What is done to a trained model's logits: offsets set its thresholds, and a temperature corrects its confidence."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tiltyard.core.console import say

if TYPE_CHECKING:
    from torch import Tensor

# With fewer rows, the fitted temperature is mostly noise.
FEWEST_TO_CALIBRATE = 20
_LOG_TEMPERATURES = (-3, 3)
# Calibration takes one training row in this many, up to a number that is enough for the one value that it fits.
_ROWS_PER_CALIBRATION_ROW = 10
_MAX_CALIBRATION_ROWS = 300


@dataclass(frozen=True)
class Calibration:
    """Turns logits into `(logits + offsets) / temperature`. That is linear, so it can be saved in the last layer."""

    temperature: float = 1.0
    offsets: tuple[float, ...] = ()
    """One for each output, or none at all."""

    def __call__(self, logits: Tensor) -> Tensor:
        """Return calibrated logits. The last dimension is the outputs'."""
        return (logits + logits.new_tensor(self.offsets or 0)) / self.temperature


def calibration_size(rows: int, quiet: bool = False) -> int:
    """Return how many of a run's training rows are set aside to calibrate its confidence. It says so if none are."""
    rows_needed = _ROWS_PER_CALIBRATION_ROW * FEWEST_TO_CALIBRATE
    if rows < rows_needed:
        if not quiet:
            say(f"Confidence is not calibrated, since that needs {rows_needed} rows to train on.")
        return 0
    return min(rows // _ROWS_PER_CALIBRATION_ROW, _MAX_CALIBRATION_ROWS)


def fit_temperature(loss_at: Callable[[float], float]) -> float:
    """Return the temperature at which `loss_at` is least."""
    from scipy.optimize import minimize_scalar  # It takes half a second to import.

    best = minimize_scalar(lambda log: loss_at(math.exp(log)), bounds=_LOG_TEMPERATURES, method="bounded")
    return math.exp(best.x)


def smoothing(count: int) -> float:
    """Return the label smoothing for `count` answers: the share that is assumed wrong, beyond the mistakes seen.

    Without it, rows with no mistake would give a confidence of 1. This is Laplace's rule: one more mistake in all.
    """
    return 1 / (count + 2)
