"""Read the tool calls in the text of an answer, however the model's chat template writes them.

A call is either JSON with a name and arguments, bare or inside a tag such as `<tool_call>`, or XML of the form
`<function=NAME><parameter=KEY>VALUE</parameter></function>`.
"""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tiltyard.contestants.thinking import after_thinking
from tiltyard.core.syntax import literal_eval
from tiltyard.data.answers.tool_schemas import argument_types
from tiltyard.data.rows.row import Message

CALL_TAG = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
"""Matches the tags with which chat templates open a call."""
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "call_id", "type", *_ARGUMENT_KEYS}
# The start of a call whose JSON cannot be parsed: its name, and the key after that.
_BROKEN_CALL = re.compile(r'\{\s*"name"\s*:\s*"(?P<name>[^"]{0,200})(?:"\s*,\s*"(?P<next_key>\w*))?')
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
_MAX_JSON_STARTS = 200


class ToolCall(NamedTuple):
    """One call of a tool. Its arguments are a dict, unless the model wrote something else there."""

    name: str
    arguments: Any
    accepts: bool = False
    """Whether each argument is a list of the values that are right, as in BFCL's references.

    An empty text among them lets the argument be left out.
    """


_UNREADABLE = ToolCall(name="", arguments=None)


def read_calls(text: str, tools: Any = None) -> list[ToolCall]:
    """Return the calls in an answer: in tags, in a list or bare.

    An attempt that cannot be read is a call with no name, and so is never taken for "no call". The `tools` that were
    offered give the types of arguments in XML, and tell a bare call from other JSON that has a name.
    """
    functions = _functions_by_name(tools)
    text = after_thinking(text)
    calls = [ToolCall(name, _xml_arguments(body, functions.get(name))) for name, body in _XML_CALL.findall(text)]

    without_xml = _XML_CALL.sub("", text)
    tag_count = without_xml.count("<tool_call>")
    attempted = bool(CALL_TAG.search(text))
    for start, end, value in _json_objects(without_xml):
        if value is None:
            attempted = attempted or _starts_as_call(without_xml, start, functions)
        else:
            calls += _calls_in(value, functions)
            tag_count -= without_xml.count("<tool_call>", start, end)  # An argument may quote the tag.

    attempts = max(tag_count, 1 if attempted else 0)
    return calls + [_UNREADABLE] * (attempts - len(calls))


def as_message(text: str, tools: Any) -> Message:
    """Return an answer as a message. Its calls are taken out of its text if each of them names one of the `tools`."""
    calls = read_calls(text, tools) if tools else []
    names = _functions_by_name(tools).keys()
    if not calls or not all(call.name in names and isinstance(call.arguments, dict) for call in calls):
        return {"role": "assistant", "content": text}
    return with_calls(text, calls)


def with_calls(text: str, calls: list[ToolCall]) -> Message:
    """Return the message that makes `calls`. Its content is what `text` has before the first of them."""
    thinking, closing_tag, answer = text.rpartition("</think>")
    functions: dict[str, Any] = {call.name: {} for call in calls}
    call_starts = [start for start, _, value in _json_objects(answer) if value and _calls_in(value, functions)]
    if tag := CALL_TAG.search(answer):
        call_starts.append(tag.start())
    content = thinking + closing_tag + answer[: min(call_starts, default=0)]
    tool_calls = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content.rstrip("[ \n"), "tool_calls": tool_calls}


def _functions_by_name(tools: Any) -> dict[str, dict[str, Any]]:
    """Return the description of each tool, by its name."""
    functions = {}
    for tool in tools or ():
        function = tool.get("function")
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            functions[function["name"]] = function
    return functions


def _json_objects(text: str) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
    """Yield (start, end, value) for each outermost JSON object. The value is None for a brace that opens none."""
    end = 0
    for _ in range(_MAX_JSON_STARTS):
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
    match = _BROKEN_CALL.match(text, start)
    return match is not None and (match["name"] in functions or match["next_key"] in _ARGUMENT_KEYS)


def _calls_in(value: dict[str, Any], functions: dict[str, Any]) -> list[ToolCall]:
    """Return the calls that a JSON object makes. A record that merely has a `name` among its keys makes none."""
    # OpenAI's format wraps a list of calls in `tool_calls`, and each call in `function`.
    if isinstance(value.get("tool_calls"), list):
        calls = []
        for item in value["tool_calls"]:
            if isinstance(item, dict):
                calls += _calls_in(item, functions)
        return calls
    if isinstance(value.get("function"), dict):
        value = value["function"]

    name = value.get("name")
    if not isinstance(name, str):
        return []
    arguments_key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if arguments_key is None:
        has_only_a_name = len(value) == 1
        if name in functions:
            return [ToolCall(name, {}) if has_only_a_name else _UNREADABLE]
        return [ToolCall(name, {})] if has_only_a_name and not functions else []

    arguments = _parsed_if_json(value[arguments_key] or {})
    has_only_call_keys = value.keys() <= _CALL_KEYS and isinstance(arguments, dict)
    if name in functions or arguments_key == "arguments" or has_only_call_keys:
        return [ToolCall(name, arguments)]
    return []


def _parsed_if_json(value: Any) -> Any:
    """Return the value that a JSON text spells, and anything else as it is."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _xml_arguments(body: str, function: dict[str, Any] | None) -> Any:
    """Return the arguments inside a `<function=...>` element, which are `<parameter=...>` elements or JSON."""
    if body.lstrip().startswith("{"):
        return _parsed_if_json(body)
    types = argument_types(function) if function else {}
    return {key: _xml_value(text, types.get(key)) for key, text in _XML_ARGUMENT.findall(body)}


def _xml_value(text: str, types: set[str] | None) -> Any:
    """Return the value of an argument in XML, which is bare text whatever its type.

    Templates print it as JSON or as Python does. It is read as a type that the tool declares, or else by its look.
    """
    if not types:
        return _parsed_if_json(text)
    if types != {"string"}:
        for value in (_parsed_if_json(text), _python_value(text)):
            if types & _JSON_TYPES.get(type(value), set()):
                return value
    return text if "string" in types else _parsed_if_json(text)


def _python_value(text: str) -> Any:
    """Return the JSON value that Python would print as `text`, or else the text."""
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return json.loads(json.dumps(literal_eval(text.strip()), allow_nan=False))
    return text
