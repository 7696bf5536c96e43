"""The `tool-calls` metric: compare an answer's tool calls with the right ones, in any order.

A row gives the right calls either as an assistant's message, whose arguments must be matched exactly, or as the
Berkeley Function Calling Leaderboard (BFCL) does, with a list of accepted values for each argument.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from scipy.optimize import linear_sum_assignment

from tiltyard.contestants.calls import ToolCall, read_calls
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.thinking import after_thinking
from tiltyard.core.syntax import literal_eval
from tiltyard.data.rows.row import Row
from tiltyard.scoring.json_metrics import comparable
from tiltyard.scoring.reading import fold_case

_IGNORED_BY_BFCL = re.compile(r"[ ,./\-_*^]")


def calls_match(answer: Answer, row: Row) -> float:
    """Return 1 if the answer makes the right calls, or rightly makes none. It is the lowest of the subscores."""
    return min(call_subscores(answer.full_text, row).values())


def call_subscores(answer: str, row: Row) -> dict[str, float]:
    """Return an answer's subscores, each 0 or 1.

    `calling` is whether it calls a tool exactly when it should. Where it should, `name` is whether it calls the right
    tools, and `arguments` whether their arguments are right too.
    """
    calls = read_calls(answer, row.tools)
    expected = expected_calls(row) or []
    still_thinking = bool(answer.strip()) and not after_thinking(answer).strip()
    subscores = {"calling": float(bool(calls) == bool(expected) and not still_thinking)}
    if expected:
        same_names = Counter(call.name for call in calls) == Counter(call.name for call in expected)
        subscores["name"] = float(same_names)
        subscores["arguments"] = float(same_names and _can_pair_all(calls, expected))
    return subscores


def expected_calls(row: Row) -> list[ToolCall] | None:
    """Return the calls that a row expects, or None if it does not say.

    The list is empty, so that no call is right, where the row answers in words, with nothing, or with `[]`.
    """
    ground_truth = row.fields.get("ground_truth")
    bfcl_calls = _parse_bfcl(row.answer if ground_truth is None else ground_truth)
    if bfcl_calls is not None:
        return bfcl_calls

    if not row.has_answer and "ground_truth" not in row.fields:
        has_empty_answer = bool(row.messages) and row.messages[-1]["role"] == "assistant"
        return [] if row.tools and has_empty_answer else None

    calls = read_calls(row.answer or json.dumps(row.fields["ground_truth"]), row.tools)
    all_readable = all(call.name for call in calls)
    if all_readable and (calls or row.tools):
        return calls
    return None


def _parse_bfcl(reference: Any) -> list[ToolCall] | None:
    """Return the calls in BFCL's `[{name: {argument: [values]}}]`, or None for a reference in another form."""
    if isinstance(reference, str):
        # In a table, the list is text: JSON if its first key is in double quotes, and otherwise Python.
        is_json = '"' in reference[:4]
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            reference = json.loads(reference) if is_json else literal_eval(reference)
    if not isinstance(reference, list):
        return None
    calls = []
    for entry in reference:
        if not isinstance(entry, dict) or len(entry) != 1:
            return None
        [(name, arguments)] = entry.items()
        if not _lists_accepted_values(arguments):
            return None
        calls.append(ToolCall(name, arguments, accepts=True))
    return calls


def _lists_accepted_values(arguments: Any) -> bool:
    return isinstance(arguments, dict) and all(isinstance(values, list) for values in arguments.values())


def _can_pair_all(calls: list[ToolCall], expected: list[ToolCall]) -> bool:
    """Return whether the calls can be paired one to one with expected calls that they match.

    A call may match several, so taking the first match could miss a pairing that exists.
    """
    matches = [[_call_matches(call, expected_call) for expected_call in expected] for call in calls]
    call_indices, expected_indices = linear_sum_assignment(matches, maximize=True)
    return all(matches[i][j] for i, j in zip(call_indices, expected_indices, strict=True))


def _call_matches(call: ToolCall, expected: ToolCall) -> bool:
    if call.name != expected.name:
        return False
    try:
        if expected.accepts:
            return _bfcl_accepts(call.arguments, expected.arguments)
        return bool(comparable(call.arguments) == comparable(expected.arguments))
    except RecursionError:
        return False


def _bfcl_accepts(value: Any, expected: Any) -> bool:
    """Return whether a value is right by BFCL's rule, in which a text's case, spaces and some marks do not count."""
    if _lists_accepted_values(expected):
        if not isinstance(value, dict) or value.keys() - expected.keys():
            return False
        for name, accepted_values in expected.items():
            if name in value:
                is_right = any(_bfcl_accepts(value[name], accepted) for accepted in accepted_values)
            else:
                is_right = "" in accepted_values  # This marks an optional argument.
            if not is_right:
                return False
        return True
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_bfcl_accepts, value, expected))
    if isinstance(value, str) and isinstance(expected, str):
        return _bfcl_normalise(value) == _bfcl_normalise(expected)
    return bool(comparable(value) == comparable(expected))


def _bfcl_normalise(text: str) -> str:
    return _IGNORED_BY_BFCL.sub("", fold_case(text)).replace("'", '"')
