"""Conversations in OpenAI's, ShareGPT's and other trainers' spellings, brought to one shape."""

import json
import math
import re
import warnings
from typing import Any

from tiltyard.core.syntax import literal
from tiltyard.data.files.records import MAX_DEPTH, column_key, too_deep
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Message

_CALLERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Each is 0 or false on a turn that is not trained, except `masked`, which is the reverse.
_MASKS = ("weight", "loss", "train", "trainable", "training", "loss_weight", "loss_mask", "step_loss_mask", "masked")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id"}
TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = (*_CALLERS, "tool_use")
_IMAGE_PARTS = ("image", "image_url", "input_image")
# Holds an image's place in a text, until `Attacher` has read it.
SLOT = "\ufffc"


class BadRow(ValueError):
    """Why a row cannot be used, and the remedy. The reader adds the file and line."""


def as_text(value: Any) -> str:
    """Numbers stay as typed, nulls are empty, and a structured answer becomes its JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    try:
        if isinstance(value, dict | list | bool):
            value = json.dumps(value, ensure_ascii=False, default=str)
        text = value.decode() if isinstance(value, bytes) else str(value)
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a character ({error.object[error.start]!a}). Remove it.") from error
    except (TypeError, ValueError) as error:
        raise BadRow(f"a cell is neither text nor JSON ({error}). Fix or remove the row.") from error
    return text


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return (
        not value
        if isinstance(value, list | dict)
        else value is None or (isinstance(value, float) and math.isnan(value))
    )


def unpack(value: Any, what: str) -> Any:
    """Tables and some data sets keep lists and objects as text: JSON, or Python's spelling if pandas wrote them."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        if (parsed := _from_python(value.strip())) is None:
            raise BadRow(f"{what} is not valid JSON ({error}). Fix or remove the row.") from error
    if isinstance(parsed, dict | list) and too_deep(parsed):
        raise BadRow(f"{what} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    return parsed


def conversation(value: Any, dropped: ReadReport | None = None, where: str = "", images: bool = False) -> list[Message]:
    """`dropped` is told of every key and part that is not understood. With `images`, the caller must attach them."""
    turns, dropped = _objects(unpack(value, "the conversation"), "a message"), dropped or ReadReport(quiet=True)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow('a conversation must be a list of messages, such as [{"role": "user", "content": "..."}].')
    keyed = ({column_key(key): part for key, part in turn.items()} for turn in turns)
    messages = [message for turn in keyed for message in _messages(turn, dropped, where)]
    if any("images" in one and (not images or one["role"] == "assistant") for one in messages):
        raise BadRow("a message holds an image where only text can be trained. Remove that part.")
    return messages


def tool_list(value: Any) -> list[dict[str, Any]] | None:
    tools = unpack(value, "the list of tools")
    if not tools:
        return None
    tools = _objects(tools if isinstance(tools, list) else [tools], "a tool")
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("each tool must be a JSON object with a name and parameters.")
    as_text(tools)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _from_python(text: str) -> Any:
    """NumPy parts an array's objects with a line break and no comma. A string's own line breaks are escaped."""
    if not text.startswith(("[", "{")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(literal(re.sub(r"\}\n +\{", "}, {", text))))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _objects(values: Any, what: str) -> Any:
    """A list whose objects may each be kept as JSON text."""
    if not isinstance(values, list):
        return values
    return [unpack(one, what) if isinstance(one, str) and one.startswith("{") else one for one in values]


def _messages(turn: dict[str, Any], dropped: ReadReport, where: str) -> list[Message]:
    """One message, after a message for each tool result that it holds as a part."""
    speaker = column_key(str(turn.get("role") or turn.get("from") or ""))
    if speaker not in ROLES:
        raise BadRow(f"a message has the role {speaker[:40]!a}. Use system, user, assistant or tool.")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker in _CALLERS and not _is_parts(content):
        content, calls = None, content
    if content is None and not calls and not turn.keys() & {"content", "value"}:
        raise BadRow(f"a {speaker} message has no content. Put its text under the key 'content'.")
    answers, used = ROLES[speaker] == "assistant", set(_READ)
    parts = _parts(content, answers, dropped, where)
    message: Message = {"role": ROLES[speaker], "content": "".join(parts["text"])}
    message |= {"images": parts["images"]} if parts["images"] else {}
    calls = unpack(calls, "a tool call") or []
    if calls := [*_objects(calls if isinstance(calls, list) else [calls], "a tool call"), *parts["calls"]]:
        message["tool_calls"] = list(map(_call, calls))
    message |= {key: as_text(turn[key]) for key in ("name", "tool_call_id", "reasoning_content") if turn.get(key)}
    if answers:
        keys = [key for key in _REASONING if isinstance(turn.get(key), str) or key in message]
        used.update(keys)
        thoughts = [as_text(turn[key]) for key in keys if key in message or turn[key] not in message["content"]]
        reasoning = "\n\n".join(dict.fromkeys(filter(None, thoughts + parts["reasoning"])))
        if reasoning != message.get("reasoning_content", ""):
            message["reasoning_content"] = reasoning
    for key in (key for key in _MASKS if key in turn):
        if (key == "weight" or answers) and not _trained(key, turn[key]):
            message["weight"] = 0
        # Only an assistant's turns are ever trained, so a mask that asks for another's cannot be honoured.
        used.update([key] if answers or as_text(turn[key]).lower() in _untrained(key) else [])
    for key in (key for key in turn if key not in used and not is_blank(turn[key])):
        dropped.note(f"the key {key[:40]!a} of {message['role']} messages is not used.", where)
    return parts["results"] + ([message] if message["content"] or not parts["results"] else [])


def _untrained(key: str) -> tuple[str, ...]:
    return ("1", "1.0", "true") if key == "masked" else ("0", "0.0", "false")


def _trained(key: str, value: Any) -> bool:
    text = as_text(value).strip().lower()
    if text not in ("", "0", "0.0", "false", "1", "1.0", "true"):
        raise BadRow(f"a message has the {key} {text[:20]!r}. Use {_untrained(key)[0]} to leave it untrained.")
    return text not in _untrained(key)


def _is_parts(content: Any) -> bool:
    """Typed parts, which a list of tool calls in OpenAI's spelling only resembles."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.keys() == {"text"} or part.get("type", "function") != "function")
        for part in content
    )


def _parts(content: Any, answers: bool, dropped: ReadReport, where: str) -> dict[str, list[Any]]:
    """A message's content, sorted by kind."""
    found: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": [], "results": [], "images": []}
    if isinstance(content, dict) and content.get("type") in TEXT_PARTS and content.keys() == {"type", "text"}:
        content = [content]
    if not _is_parts(content):
        return found | {"text": [as_text(content)]}
    for part in content:
        kind = column_key(str(part.get("type", "text")))
        held = next((part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None)
        if kind in _CALL_PARTS and answers:
            found["calls"].append(part if "name" in part or "function" in part else unpack(held, "a tool call"))
        elif kind == "tool_result":
            named: Message = {"tool_call_id": as_text(part["tool_use_id"])} if part.get("tool_use_id") else {}
            said = _parts(held, False, dropped, where)
            named |= {"images": said["images"]} if said["images"] else {}
            found["results"].append({"role": "tool", "content": "".join(said["text"]), **named})
        elif kind in _REASONING and answers:
            found["reasoning"].append("".join(_parts(held, False, dropped, where)["text"]))
        elif kind in TEXT_PARTS and (held is not None or part.keys() & {"text", "value"}):
            found["text"].append(as_text(held))
        elif part.get("text"):
            found["text"].append(as_text(part["text"]))
            dropped.note(f"of a part of type {kind[:40]!a}, only the text is read.", where)
        elif kind in _IMAGE_PARTS:
            found["text"].append(None)
            found["images"].append(_image(part))
        else:
            raise BadRow(f"a message holds a part of type {kind[:40]!a}. Only text and images are read; remove it.")
    if found["images"]:
        found["text"] = [SLOT if text is None else text.replace(SLOT, "") for text in found["text"]]
    return found


def _image(part: dict[str, Any]) -> Any:
    """None where the part only marks a place for the row's image column."""
    source = part["source"] if isinstance(part.get("source"), dict) else {}
    if encoded := source.get("data") or part.get("base64"):
        return f"data:,{encoded}"
    return next(
        (part[key] for key in ("image_url", "image", "url", "path", "value") if part.get(key)), source.get("url")
    )


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow('a tool call must name its function: {"name": "...", "arguments": {...}}.')
    given = next((function[key] for key in ("arguments", "args", "input", "parameters") if function.get(key)), None)
    arguments = unpack(given, "a tool call's arguments") or {}
    as_text([arguments])
    named = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
