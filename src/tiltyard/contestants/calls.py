"""Read the tool calls in an answer, however the model's template spells them."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tiltyard.contestants.thinking import after_thinking
from tiltyard.core.syntax import literal
from tiltyard.data.answers.tool_schemas import argument_types
from tiltyard.data.rows.row import Message

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "call_id", "type", *_ARGUMENTS}
TAGGED = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
# The start of JSON that cannot be read: its name, and the key after it.
_BROKEN = re.compile(r'\{\s*"name"\s*:\s*"([^"]{0,200})(?:"\s*,\s*"(\w*))?')
_XML_CALL = re.compile(r"<function=([^>\n]{1,200})>((?:(?!<function=).)*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]{1,200})>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}
# An answer is searched for JSON from at most this many braces.
_STARTS = 200


class Call(NamedTuple):
    name: str
    arguments: Any
    accepts: bool = False
    """As in BFCL, each argument lists the values that are right, and "" among them lets it be left out."""


_UNREADABLE = Call("", None)


def read_calls(text: str, tools: Any = None) -> list[Call]:
    """Return the calls in an answer: in tags, in a list or bare.

    An attempt that cannot be read is a call with no name, and so is never taken for "no call". The `tools` that were
    offered give the types of arguments in XML, and tell a bare call from other JSON that has a name.
    """
    functions = _functions(tools)
    text = after_thinking(text)
    calls = [Call(name, _xml_arguments(body, functions.get(name))) for name, body in _XML_CALL.findall(text)]
    rest = _XML_CALL.sub("", text)
    tags = rest.count("<tool_call>")
    attempted = bool(TAGGED.search(text))
    for start, end, value in _json_objects(rest):
        if value is None:
            attempted = attempted or _starts_as_call(rest, start, functions)
        else:
            calls += _calls_in(value, functions)
            tags -= rest.count("<tool_call>", start, end)  # An argument may quote the tag.
    return calls + [_UNREADABLE] * (max(tags, attempted) - len(calls))


def as_message(text: str, tools: Any) -> Message:
    """Return an answer as a message. Its calls are taken out of its text if each of them names one of the `tools`."""
    calls = read_calls(text, tools) if tools else []
    names = _functions(tools).keys()
    if not calls or not all(call.name in names and isinstance(call.arguments, dict) for call in calls):
        return {"role": "assistant", "content": text}
    return with_calls(text, calls)


def with_calls(text: str, calls: list[Call]) -> Message:
    """Return the message that makes `calls`, with the words that `text` has before the first of them."""
    answer = text.rpartition("</think>")[2]
    called: dict[str, Any] = {call.name: {} for call in calls}
    starts = [start for start, _, value in _json_objects(answer) if value and _calls_in(value, called)]
    if tag := TAGGED.search(answer):
        starts.append(tag.start())
    words = text[: len(text) - len(answer) + min(starts, default=0)]
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": words.rstrip("[ \n"), "tool_calls": made}


def _functions(tools: Any) -> dict[str, dict[str, Any]]:
    """Return the description of each tool by its name."""
    described = (tool.get("function") for tool in tools or ())
    return {one["name"]: one for one in described if isinstance(one, dict) and isinstance(one.get("name"), str)}


def _json_objects(text: str) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
    """Yield (start, end, value) for each outermost JSON object. The value is None for a brace that opens none."""
    end = 0
    for _ in range(_STARTS):
        start = text.find("{", end)
        if start < 0:
            return
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError):
            value = None
            end = start + 1
        yield start, end, value


def _starts_as_call(text: str, start: int, functions: dict[str, Any]) -> bool:
    """Return whether the broken JSON at `start` names a tool, or goes on from a name to arguments."""
    found = _BROKEN.match(text, start)
    return found is not None and (found[1] in functions or found[2] in _ARGUMENTS)


def _calls_in(value: dict[str, Any], functions: dict[str, Any]) -> list[Call]:
    """Return the calls that a JSON object makes. A record that merely has a `name` among its keys makes none."""
    if isinstance(value.get("tool_calls"), list):
        return [call for one in value["tool_calls"] if isinstance(one, dict) for call in _calls_in(one, functions)]
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name = value.get("name")
    if not isinstance(name, str):
        return []
    key = next((key for key in _ARGUMENTS if key in value), None)
    arguments = _parsed(value.get(key) or {}) if key else {}
    if name in functions:
        return [Call(name, arguments) if key or len(value) == 1 else _UNREADABLE]
    if key is None:
        return [Call(name, {})] if len(value) == 1 and not functions else []
    has_the_shape = value.keys() <= _CALL_KEYS and isinstance(arguments, dict)
    return [Call(name, arguments)] if key == "arguments" or has_the_shape else []


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _xml_arguments(body: str, function: dict[str, Any] | None) -> Any:
    if body.lstrip().startswith("{"):
        return _parsed(body)
    types = argument_types(function) if function else {}
    return {key: _xml_value(text, types.get(key)) for key, text in _XML_ARGUMENT.findall(body)}


def _xml_value(text: str, types: set[str] | None) -> Any:
    """Return the value of an argument in XML, which is bare text whatever its type.

    Templates print it as JSON or as Python does. It is read as a type that the tool declares, or else by its look.
    """
    if not types:
        return _parsed(text)
    if types != {"string"}:
        for value in (_parsed(text), _python_value(text)):
            if types & _JSON_TYPES.get(type(value), set()):
                return value
    return text if "string" in types else _parsed(text)


def _python_value(text: str) -> Any:
    """Return the JSON value that Python would print as `text`, or else the text."""
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return json.loads(json.dumps(literal(text.strip()), allow_nan=False))
    return text
