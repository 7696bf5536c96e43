"""Choose the metric of a duel whose user named none, from the form of its references.

Labels, numbers, JSON, tool calls and short phrases can be marked right or wrong. Free text cannot, so a command then
keeps its own default, which is a likelihood or `f1`. That shows progress, and gives no `go`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tiltyard.arena.settings import ScoreSettings
from tiltyard.contestants.resolve import kind_of
from tiltyard.data.answers.labels import label_key, listed_labels
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.row import Row, message_text, sample_of
from tiltyard.scoring.json_metrics import parse_json
from tiltyard.scoring.label_scorers import is_imbalanced
from tiltyard.scoring.reading import extract_code, final_answer
from tiltyard.scoring.tool_calls import expected_calls

ScoreSettingsT = TypeVar("ScoreSettingsT", bound=ScoreSettings)

_SAMPLE_ROWS = 5000
# `json` and `number` leave out a row whose reference they cannot read, so nearly all must have their form.
_SHARE_READABLE = 0.99
# `label` and `exact` score every row, so a few references may be longer than the rest.
_SHARE_SHORT = 0.9
# Lengths are in bytes of UTF-8, so that a Chinese sentence is not taken for a phrase.
_MAX_LABEL_BYTES = 100
_MAX_PHRASE_BYTES = 40
_MAX_PHRASE_WORDS = 5
# The share of answers that occur once estimates how often a new row has a new answer (Good and Turing).
_MAX_SHARE_SEEN_ONCE = 0.2
# Numbers that take more values than this are results, and no classes.
_MAX_NUMBERED_LABELS = 5
# A whole answer, or the last line of a solution as GSM8K writes it. A leading zero marks a code, such as 007.
_NUMBER = re.compile(r"(?:.*\n#### *)?-?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?", re.DOTALL)
# An answer gets a token for every two bytes of the longest reference, up to this many.
_BYTES_PER_TOKEN = 2
_MAX_NEW_TOKENS = 2048

# The commands' own defaults, each with why it cannot decide.
_PROGRESS_METRICS = {
    "loss": "a lower loss does not show better answers",
    "preference": "a wider margin between chosen and rejected answers does not show better ones",
    "feedback": "a wider margin between good and bad answers does not show better ones",
    "f1": "f1 passes an answer that lacks a minus sign or a 'not'",
}


def with_metric(settings: ScoreSettingsT, suited: str | None, rows: Sequence[Row]) -> ScoreSettingsT:
    """Return the settings with their metric decided.

    Unless the user named one, it is the environment's reward, the one that is `suited` to the target, or the one that
    the references of `rows` call for.
    """
    is_decided = is_named(settings) or settings.metric not in _PROGRESS_METRICS
    if is_decided:
        return settings
    if settings.has_environment:
        return settings.with_defaults(metric="reward")

    sample = sample_of(rows, _SAMPLE_ROWS)
    bad_answers = BadAnswers(sample)
    sample = [row for row in sample if row.has_answer and not bad_answers.column(row)]
    # An answer that was marked good is only one of many that would be, so it is no reference.
    metric = suited or (None if settings.metric == "feedback" else metric_for(sample))
    if metric is None:
        # Only a model on this machine gives a likelihood.
        sides = [getattr(settings, side, None) for side in ("challenger", "king")]
        are_models = all(kind_of(name) == "model" for name in sides if name)
        return settings if are_models else settings.with_defaults(metric="f1")
    if metric == "label" and is_imbalanced(label_key(row.answer) for row in sample):
        metric = "macro-f1"
    settings = settings.with_defaults(metric=metric)
    return settings if suited else _with_room_for(sample, settings)


def is_named(settings: ScoreSettings) -> bool:
    """Return whether the user chose the metric."""
    return "metric" in settings.model_fields_set


def why_only_progress(settings: ScoreSettings, rows: Sequence[Row]) -> str | None:
    """Return why the metric only shows progress and how to get a verdict, or None if it can give a `go`."""
    metric = settings.metric
    if is_named(settings) or metric not in _PROGRESS_METRICS:
        return None
    if metric == "loss" and all(row.text is not None and not row.rejected for row in rows):
        return None  # A plain text has no answer, so predicting it is the whole job.
    has_answers = metric == "f1"
    by_judge = "run `tiltyard judge` or `tiltyard review`"
    if not has_answers:
        by_judge = f"repeat it with --metric answered and {by_judge}"
    return (
        f"The answers are free text, and {_PROGRESS_METRICS[metric]}. For a verdict, repeat the command with a "
        f"--metric that suits them, or {by_judge}. --metric {metric} lets this figure decide."
    )


def metric_for(rows: Sequence[Row]) -> str | None:
    """Return the metric that marks answers like these rows' right or wrong, or None if they are free text."""
    if 2 * sum(bool(expected_calls(row)) for row in rows if _may_call(row)) > len(rows):
        return "tool-calls"

    # Every answer of a conversation counts, since its last alone may be "You're welcome".
    references = [final_answer(message_text(row.messages[turn])).strip() for row in rows for turn in row.answer_indices]
    if not references:
        return None

    def share(has_form: Callable[[str], object]) -> float:
        return sum(bool(has_form(reference)) for reference in references) / len(references)

    if share(_is_json) >= _SHARE_READABLE:
        if _are_lists_of_tags(references):
            return "micro-f1"
        return "json" if share(_has_short_strings) >= _SHARE_SHORT else None
    are_numbers = share(_NUMBER.fullmatch) >= _SHARE_READABLE
    are_labels = share(_fits_a_label) >= _SHARE_SHORT and _come_back(references)
    if are_numbers and not (are_labels and len(set(references)) <= _MAX_NUMBERED_LABELS):
        return "number"
    if are_labels:
        return "label"
    return "exact" if share(_is_phrase) >= _SHARE_SHORT else None


def _with_room_for(rows: Sequence[Row], settings: ScoreSettingsT) -> ScoreSettingsT:
    """Return the settings with enough new tokens for answers like these rows', unless the user set that limit."""
    longest = max(len(row.answer.encode()) for row in rows)
    needed = min(longest // _BYTES_PER_TOKEN, _MAX_NEW_TOKENS)
    return settings.with_defaults(max_new_tokens=max(needed, settings.max_new_tokens))


def _may_call(row: Row) -> bool:
    return bool(row.tools) or any(message.get("tool_calls") for message in row.messages)


def _is_json(reference: str) -> bool:
    """Return whether a reference is a JSON object or list, bare or in a code block, with no other words."""
    text = extract_code(reference).strip() if reference.startswith("```") else reference
    return text.startswith(("{", "[")) and parse_json(text) is not None


def _has_short_strings(reference: str) -> bool:
    """Return whether a JSON reference holds no free text, such as a summary, which no answer would equal."""
    return all(len(text.encode()) <= _MAX_LABEL_BYTES for text in _strings_in(parse_json(reference)))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(part)


def _are_lists_of_tags(references: list[str]) -> bool:
    lists = [listed_labels(reference) for reference in references]
    tags = [tag for listed in lists for tag in listed or ()]
    # Lists of numbers are results, whose order counts.
    return None not in lists and not all(map(_NUMBER.fullmatch, tags)) and _come_back(tags)


def _come_back(answers: list[str]) -> bool:
    """Return whether the answers are drawn from a fixed set."""
    seen_once = sum(count == 1 for count in Counter(map(label_key, answers)).values())
    return seen_once <= _MAX_SHARE_SEEN_ONCE * len(answers)


def _fits_a_label(reference: str) -> bool:
    return "\n" not in reference and len(reference.encode()) <= _MAX_LABEL_BYTES


def _is_phrase(reference: str) -> bool:
    is_short = len(reference.encode()) <= _MAX_PHRASE_BYTES and len(reference.split()) <= _MAX_PHRASE_WORDS
    return is_short and "\n" not in reference
