"""What is done to a trained model's logits: offsets set its thresholds, and a temperature corrects its confidence."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError

if TYPE_CHECKING:
    from torch import Tensor

# With fewer rows, the fitted temperature is mostly noise.
FEWEST_TO_CALIBRATE = 20
_LOG_TEMPERATURES = (-3, 3)
# Calibration takes one training row in this many, up to a number that is enough for the one value that it fits.
_ROWS_PER_CALIBRATION_ROW = 10
_MAX_CALIBRATION_ROWS = 300
# An operating point rests on the rows of one label, which is often rare.
_MAX_ROWS_FOR_OPERATING_POINT = 2000
ROWS_TO_SPARE_SOME = _ROWS_PER_CALIBRATION_ROW * FEWEST_TO_CALIBRATE
"""The fewest training rows of which some are set aside."""


@dataclass(frozen=True)
class Calibration:
    """Turns logits into `(logits + offsets) / temperature`. That is linear, so it can be saved in the last layer."""

    temperature: float = 1.0
    offsets: tuple[float, ...] = ()
    """One for each output, or none at all."""

    def __call__(self, logits: Tensor) -> Tensor:
        """Return calibrated logits. The last dimension is the outputs'."""
        return (logits + logits.new_tensor(self.offsets or 0)) / self.temperature


def calibration_size(rows: int, quiet: bool = False, sets_operating_point: bool = False) -> int:
    """Return how many of a run's training rows are set aside to calibrate its confidence. It says so if none are."""
    if rows < ROWS_TO_SPARE_SOME:
        if sets_operating_point:
            raise TiltyardError(
                f"--recall and --precision-of need {ROWS_TO_SPARE_SOME} rows to train on, or an encoder with --frozen."
            )
        if not quiet:
            say(f"Confidence is not calibrated, since that needs {ROWS_TO_SPARE_SOME} rows to train on.")
        return 0
    most = _MAX_ROWS_FOR_OPERATING_POINT if sets_operating_point else _MAX_CALIBRATION_ROWS
    return min(rows // _ROWS_PER_CALIBRATION_ROW, most)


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
