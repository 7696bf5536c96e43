"""When a race passes a candidate over: because it cannot plausibly win, or does not fit the time that is left."""

from typing import Any

from tiltyard.search.comparison import ROWS_TO_TELL
from tiltyard.search.lineup import COST_OF_LARGE, Candidate
from tiltyard.search.record import Search
from tiltyard.search.validation import Validation

# A best candidate that makes no more than this share of mistakes leaves nothing to gain.
_NEGLIGIBLE_ERROR = 0.005
# A larger frozen encoder takes about a fifth off the errors, so it cannot catch up from further behind than this.
_LARGEST_GAP_TO_CLOSE = 1.3
# An epoch takes about as long as reading the rows this many times, and a run begins by reading them once.
_PASSES_AN_EPOCH = 3.5
# Fewer epochs than these leave a small or a large encoder behind the candidates that there are.
_FEWEST_EPOCHS = {1: 1, 2: 3}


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

    small = next((trial for trial in search.finished if trial["name"] == "frozen"), None)
    if small is None:
        return "the small encoder did not run either"
    is_far_behind = "frozen" in errors and errors["frozen"] > _LARGEST_GAP_TO_CLOSE * (least_error or 0)
    if candidate.kind == "frozen" and is_far_behind:
        return "a frozen encoder is too far behind on this task"
    return why_too_slow(candidate, COST_OF_LARGE[candidate.model] * small["seconds_per_item"], search, validation)


def why_too_slow(candidate: Candidate, seconds_per_row: float, search: Search, validation: Validation) -> str | None:
    """Return a reason if a candidate that reads a row in this time cannot be trained in what is left, or else None."""
    passes = 1 + _PASSES_AN_EPOCH * _FEWEST_EPOCHS[candidate.size] if candidate.kind == "fine-tuned" else 1
    seconds = passes * seconds_per_row * len(validation.rows)
    if seconds <= search.seconds_left:
        return None
    needed_minutes = search.minutes + (seconds - search.seconds_left) / 60
    return f"it needs --minutes {needed_minutes + 0.5:.0f} or more"


def _error(trial: dict[str, Any], validation: Validation) -> float:
    """Return how far a trial's score is from the best that there can be."""
    scorer = validation.scorer
    if scorer.lower_is_better:
        return float(trial["score"])
    return float(scorer.bounds[1] - trial["score"]) if scorer.bounds else 1.0
