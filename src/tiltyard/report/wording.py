"""A metric and its scores in a person's words: "accuracy is 94.3%", and not "label is 0.9425"."""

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
    "answered": "the share that is answered",
}


def metric_words(metric: str) -> str:
    """Return what a sentence calls a metric."""
    return _SHARES.get(metric, metric)


def score_words(metric: str, score: float) -> str:
    """Return a mean score: a share as a percentage, and any other as a number."""
    return f"{score:.1%}" if metric in _SHARES else f"{score:.4g}"


def lead_words(metric: str, lead: float) -> str:
    """Return a signed difference of scores, without its unit. A difference of shares is in percentage points."""
    return f"{100 * lead:+.3g}" if metric in _SHARES else f"{lead:+.4g}"


def limit_words(metric: str, limit: float) -> str:
    """Return a tolerance or a margin, with its unit."""
    return f"{100 * limit:g} points" if metric in _SHARES else f"{limit:g}"


def lead_unit(metric: str) -> str:
    """Return what follows a lead in a sentence."""
    return " points" if metric in _SHARES else ""
