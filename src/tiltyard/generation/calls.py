"""Read the tool calls in an answer, however the model's template spells them."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from tiltyard.data.rows import Message
from tiltyard.generation.thinking import after_thinking

_ARGUMENTS = ("arguments", "parameters", "args", "input")
TAGGED = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
_ATTEMPT = re.compile(TAGGED.pattern + r'|\{\s*"name"\s*:')
_XML_CALL = re.compile(r"<function=([^>\n]{1,200})>((?:(?!<function=).)*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]{1,200})>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)
# An answer is searched for JSON from at most this many braces.
_STARTS = 200


class Call(NamedTuple):
    name: str
    arguments: Any
    accepts: bool = False
    """As in BFCL, each argument lists the values that are right, and "" among them lets it be left out."""


def read_calls(text: str) -> list[Call]:
    """In tags, in a list or bare. An attempt that cannot be read is a call with no name, and so is never "no call"."""
    text = after_thinking(text)
    calls = [Call(name, _xml_arguments(body)) for name, body in _XML_CALL.findall(text)]
    rest, at = _XML_CALL.sub("", text), 0
    for _ in range(_STARTS):
        if (at := rest.find("{", at)) < 0:
            break
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(rest, at)
        except (ValueError, RecursionError):
            at += 1
        else:
            calls, at = calls + _calls_in(value), end
    attempts = max(text.count("<tool_call>"), bool(_ATTEMPT.search(text)))
    return calls + [Call("", None)] * (attempts - len(calls))


def as_message(text: str, tools: Any) -> Message:
    """An answer as a message. Its calls are taken out of its text if every one of them names one of the `tools`."""
    calls, names = read_calls(text) if tools else [], {tool["function"].get("name") for tool in tools or ()}
    if not calls or not all(call.name in names and isinstance(call.arguments, dict) for call in calls):
        return {"role": "assistant", "content": text}
    return with_calls(text, calls)


def with_calls(text: str, calls: list[Call]) -> Message:
    start = len(text) - len(text.rpartition("</think>")[2])
    opening = _ATTEMPT.search(text, start)
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {
        "role": "assistant",
        "content": text[: opening.start() if opening else start].rstrip("[ \n"),
        "tool_calls": made,
    }


def _calls_in(value: Any) -> list[Call]:
    if isinstance(value.get("tool_calls"), list):
        return [call for one in value["tool_calls"] if isinstance(one, dict) for call in _calls_in(one)]
    value = value["function"] if isinstance(value.get("function"), dict) else value
    key = next((key for key in _ARGUMENTS if key in value), None)
    if not isinstance(value.get("name"), str) or not (key or len(value) == 1):
        return []
    return [Call(value["name"], _parsed(value.get(key) or {}))]


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _xml_arguments(body: str) -> Any:
    return _parsed(body) if body.lstrip().startswith("{") else {k: _parsed(x) for k, x in _XML_ARGUMENT.findall(body)}
