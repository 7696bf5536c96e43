"""Compare an answer's tool calls with the right ones, in any order."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from scipy.optimize import linear_sum_assignment

from tiltyard.core.syntax import literal
from tiltyard.data.rows import Row
from tiltyard.generation.calls import Call, read_calls
from tiltyard.generation.thinking import after_thinking
from tiltyard.scoring.reading import caseless
from tiltyard.scoring.records import typed


def right_calls(row: Row) -> list[Call] | None:
    """None where the row does not say. No call is right where it answers in words, with nothing, or with []."""
    truth = next((cell for name, cell in row.fields.items() if name == "ground_truth" and cell is not None), row.answer)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        truth = (json.loads if '"' in truth[:4] else literal)(truth) if isinstance(truth, str) else truth
    if isinstance(truth, list) and all(isinstance(one, dict) and len(one) == 1 for one in truth):
        listed = [Call(name, accepted, True) for one in truth for name, accepted in one.items()]
        if all(_lists_values(call.arguments) for call in listed):
            return listed
    if not row.turns and "ground_truth" not in row.fields:
        return [] if row.tools and row.messages[-1:] and row.messages[-1]["role"] == "assistant" else None
    calls = read_calls(row.answer or json.dumps(row.fields["ground_truth"]), row.tools)
    return calls if all(call.name for call in calls) and (calls or row.tools) else None


def call_parts(answer: str, row: Row) -> dict[str, float]:
    """`name` and `arguments` exist only where a call is right. The score is the least of the parts."""
    ours = read_calls(answer, row.tools)
    theirs = right_calls(row) or []
    never_answered = bool(answer.strip()) and not after_thinking(answer).strip()  # It is still thinking.
    parts = {"calling": float(bool(ours) == bool(theirs) and not never_answered)}
    if not theirs:
        return parts
    named = Counter(call.name for call in ours) == Counter(call.name for call in theirs)
    fits = [[one.name == other.name and _fits(one, other) for other in theirs] for one in ours] if named else []
    matched = named and all(fits[at][to] for at, to in zip(*linear_sum_assignment(fits, maximize=True), strict=True))
    return parts | {"name": float(named), "arguments": float(matched)}


def _lists_values(accepted: Any) -> bool:
    return isinstance(accepted, dict) and all(isinstance(values, list) for values in accepted.values())


def _fits(ours: Call, theirs: Call) -> bool:
    try:
        return _accepted(ours.arguments, theirs.arguments) if theirs.accepts else typed(ours[1]) == typed(theirs[1])
    except RecursionError:
        return False


def _accepted(given: Any, right: Any) -> bool:
    """BFCL's rule, in which a text's case, spaces and some of its punctuation do not count."""
    if _lists_values(right):
        if not isinstance(given, dict) or given.keys() - right.keys():
            return False
        return all(any(_accepted(given[k], x) for x in xs) if k in given else "" in xs for k, xs in right.items())
    if isinstance(given, list) and isinstance(right, list):
        return len(given) == len(right) and all(map(_accepted, given, right))
    if isinstance(given, str) and isinstance(right, str):
        return len({re.sub(r"[ ,./\-_*^]", "", caseless(one)).replace("'", '"') for one in (given, right)}) == 1
    return bool(typed(given) == typed(right))
