"""When a race passes a candidate over: because it cannot plausibly win, or does not fit the time that is left."""

import math
from typing import Any

from tiltyard.search.comparison import ROWS_TO_TELL
from tiltyard.search.lineup import COST_OF_LARGE, Candidate
from tiltyard.search.record import Search
from tiltyard.search.validation import Validation

# A best candidate that makes no more than this share of mistakes leaves nothing to gain.
_NEGLIGIBLE_ERROR = 0.005
# A larger frozen encoder is not expected to catch up if the small one has this many times the best one's errors.
_LARGEST_GAP_TO_CLOSE = 1.3
# Fitting a linear model takes about as long as reading the rows this many times.
_PASSES_TO_FIT = 1.5
# Fine-tuning needs an epoch, which takes as long as reading the rows this many times.
_FEWEST_PASSES_TO_FINE_TUNE = 3
# By default a large encoder is fine-tuned on about this share of the tokens that the small one is, but for spans.
_TOKENS_OF_LARGE = 0.5


def why_hopeless(candidate: Candidate | None, search: Search, validation: Validation) -> str | None:
    """Return why a candidate need not even be downloaded, or None. With no `candidate`, it answers for them all."""
    if search.seconds_left <= 0:
        return "no time is left"
    errors = {trial["name"]: _error(trial, validation) for trial in search.finished if trial["rows"] >= ROWS_TO_TELL}
    least_error = min(errors.values(), default=None)
    is_nearly_perfect = least_error is not None and least_error <= _NEGLIGIBLE_ERROR
    needs_an_encoder = validation.untrained_none_column is not None and len(search.finished) == 1
    if validation.scorer.bounds == (0, 1) and is_nearly_perfect and not needs_an_encoder:
        return "there are hardly any mistakes left to correct"
    if candidate is None:
        return None
    if candidate.kind == "fine-tuned" and validation.data.settings.frozen:
        return "the rows are few, or --frozen was given"
    if candidate.size <= 1:
        return None

    small = next((trial for trial in search.finished if trial["name"] == candidate.kind), None)
    if small is None:
        return "the small encoder did not run either"
    if candidate.kind == "fine-tuned":
        seconds = (1 if validation.finds_spans else _TOKENS_OF_LARGE) * small["seconds"] / small["share_of_steps"]
        return _why_over_time(COST_OF_LARGE[candidate.model] * seconds, search)
    if "frozen" in errors and errors["frozen"] > _LARGEST_GAP_TO_CLOSE * (least_error or 0):
        return "a frozen encoder is too far behind on this task"
    return why_too_slow(candidate, COST_OF_LARGE[candidate.model] * small["seconds_per_item"], search, validation)


def why_too_slow(candidate: Candidate, seconds_per_row: float, search: Search, validation: Validation) -> str | None:
    """Return a reason if a candidate that reads a row in this time cannot be trained in what is left, or else None."""
    if validation.finds_spans and candidate.size == 1:  # Even a few steps beat the frozen encoder.
        return None
    passes = _FEWEST_PASSES_TO_FINE_TUNE if candidate.kind == "fine-tuned" else _PASSES_TO_FIT
    return _why_over_time(passes * seconds_per_row * len(validation.rows), search)


def _why_over_time(seconds: float, search: Search) -> str | None:
    if seconds <= search.seconds_left:
        return None
    return f"it needs --minutes {math.ceil(search.minutes + (seconds - search.seconds_left) / 60)} or more"


def _error(trial: dict[str, Any], validation: Validation) -> float:
    """Return how far a trial's score is from the best that there can be."""
    scorer = validation.scorer
    if scorer.lower_is_better:
        return float(trial["score"])
    return float(scorer.bounds[1] - trial["score"]) if scorer.bounds else 1.0
