"""A metric and its scores in a person's words: "accuracy is 94.3%", and not "label is 0.9425"."""

AGREEMENT_METRIC = "agreement"
"""The metric of a duel whose rows have no references, which a person's choices decide."""

# The metrics whose mean is a share from 0 to 1, each with what people call that share.
_SHARES = {
    "label": "accuracy",
    "number": "accuracy",
    "math": "accuracy",
    "correctness": "accuracy",
    "exact": "exact match",
    "contains": "the share that contains the reference",
    "f1": "word F1",
    "set-f1": "label F1",
    "json": "the share of wholly right JSON",
    "fields": "the score on fields",
    "tool-calls": "the share of right tool calls",
    "sql": "the share of right queries",
    "tests": "the share that passes its tests",
    AGREEMENT_METRIC: "agreement",
    "answered": "the share that is answered",
}
_ERRORS = {"mae": "the mean absolute error"}
# The metrics of a whole set. They too run from 0 to 1.
_OF_WHOLE_SET = {"macro-f1": "macro-F1", "micro-f1": "micro-F1", "span-f1": "span F1"}
_OF_ONE_LABEL = {"f1": "the F1 of", "recall": "the recall of"}


def metric_words(metric: str) -> str:
    """Return what a sentence calls a metric."""
    kind, _, label = metric.partition(":")
    if label and kind in _OF_ONE_LABEL:
        return f"{_OF_ONE_LABEL[kind]} {label!r}"
    return _SHARES.get(metric) or _ERRORS.get(metric) or _OF_WHOLE_SET.get(metric, metric)


def is_of_whole_set(metric: str) -> bool:
    """Return whether a metric is a function of all the items' counts, and so is no share of the items."""
    kind, _, label = metric.partition(":")
    return kind in _OF_ONE_LABEL if label else metric in _OF_WHOLE_SET


def is_share(metric: str) -> bool:
    """Return whether a metric runs from 0 to 1, and is shown as a percentage."""
    return metric in _SHARES or is_of_whole_set(metric)


def score_words(metric: str, score: float) -> str:
    """Return a mean score: a share as a percentage, and any other as a number."""
    return f"{score:.1%}" if is_share(metric) else f"{score:.4g}"


def milliseconds(seconds: float) -> str:
    """Return a time in milliseconds, without its unit, to two significant digits."""
    return f"{float(f'{1000 * seconds:.2g}'):,g}"


def lead_words(metric: str, lead: float) -> str:
    """Return a signed difference of scores, without its unit. A difference of shares is in percentage points."""
    return f"{100 * lead:+.3g}" if is_share(metric) else f"{lead:+.4g}"


def limit_words(metric: str, limit: float) -> str:
    """Return a tolerance or a margin, with its unit."""
    return f"{100 * limit:g} points" if is_share(metric) else f"{limit:g}"


def lead_unit(metric: str) -> str:
    """Return what follows a lead in a sentence."""
    return " points" if is_share(metric) else ""
