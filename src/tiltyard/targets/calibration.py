"""Temperature scaling: one number divides a model's logits, so that its confidence matches its accuracy."""

import math
from collections.abc import Callable

# With fewer rows, the fitted temperature is mostly noise.
FEWEST_TO_CALIBRATE = 20
_LOG_TEMPERATURES = (-3, 3)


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
