"""Bring conversations in OpenAI's, Anthropic's, ShareGPT's and other trainers' spellings to the one shape of `Message`.

Here a *turn* is a message as the file spells it. Its content is either text or a list of typed *parts*, such as
{"type": "text", "text": "Hello"}. Whatever is not understood gets an error or a note, and is never lost in silence.
"""

import json
import math
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.syntax import literal_eval
from tiltyard.data.files.records import MAX_DEPTH, column_key, too_deep
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.row import Message

# A turn from one of these speakers is the assistant's, and its content is a tool call.
_TOOL_CALL_SPEAKERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", *_TOOL_CALL_SPEAKERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
"""The role for each name that a speaker may have in a file."""

# The keys of a turn.
_ALWAYS_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Each is false on a turn that is not trained, except `masked`, which is the reverse.
_MASK_KEYS = (
    "weight",
    "loss",
    "train",
    "trainable",
    "training",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
    "masked",
)
_TRUE_SPELLINGS = ("1", "1.0", "true")
_FALSE_SPELLINGS = ("0", "0.0", "false")

# The types of a part. Reasoning has the same names here as among the keys.
TEXT_PARTS = ("text", "input_text", "output_text")
_TOOL_CALL_PARTS = (*_TOOL_CALL_SPEAKERS, "tool_use")
_IMAGE_PARTS = ("image", "image_url", "input_image")

IMAGE_PLACEHOLDER = "\ufffc"
"""The placeholder for an image in a message's content, until `Attacher` has read the image."""


class BadRow(ValueError):
    """Why a row cannot be used, and the remedy. The reader adds the file and line."""


def as_text(value: Any) -> str:
    """Return a cell as text. Numbers stay as typed, nulls are empty, and a list or object becomes its JSON.

    Raises BadRow for a value that could not be written out again as UTF-8, so it also serves as a check.
    """
    if value is None or is_nan(value):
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


def is_nan(value: Any) -> bool:
    """Return whether a value is NaN, which is how pandas writes a missing one."""
    return isinstance(value, float) and math.isnan(value)


def is_blank(value: Any) -> bool:
    """Return whether a value holds nothing: it is null, white space, or an empty list or object, even as text."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list | dict):
        return not value
    return value is None or is_nan(value)


def unpack(value: Any, what: str) -> Any:
    """Parse a value that is stored as text, and return any other as it is. `what` names it in an error.

    Tables and some data sets keep lists and objects as JSON text, or in Python's spelling if pandas wrote them.
    """
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        parsed = _parse_python_literal(value.strip())
        if parsed is None:
            raise BadRow(f"{what} is not valid JSON ({error}). Fix or remove the row.") from error
    if isinstance(parsed, dict | list) and too_deep(parsed):
        raise BadRow(f"{what} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    return parsed


def _parse_python_literal(text: str) -> Any:
    """Return the list or dict that Python printed as this text, as JSON values, or None if it is not one."""
    if not text.startswith(("[", "{")):
        return None
    # NumPy separates an array's objects with a line break and no comma. A string's own line breaks are escaped.
    with_commas = re.sub(r"\}\n +\{", "}, {", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(literal_eval(with_commas)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _unpack_objects(values: Any, what: str) -> list[Any]:
    """Return a list, or a lone value in a list, with each object that is stored as JSON text parsed."""
    items = values if isinstance(values, list) else [values]
    return [unpack(item, what) if isinstance(item, str) and item.startswith("{") else item for item in items]


def tool_list(value: Any) -> list[dict[str, Any]] | None:
    """Return the tools in a cell in OpenAI's shape, or None if it has none."""
    tools = unpack(value, "the list of tools")
    if not tools:
        return None
    tools = _unpack_objects(tools, "a tool")
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("each tool must be a JSON object with a name and parameters.")
    as_text(tools)  # Refuses what cannot be written as UTF-8.
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def conversation(value: Any, dropped: ReadReport | None = None, where: str = "", images: bool = False) -> list[Message]:
    """Return a list of turns, or its JSON text, as messages.

    `dropped` gets a note for every key and part that is not used. Images are refused unless `images` is set, and the
    caller must then attach them.
    """
    dropped = dropped or ReadReport(quiet=True)
    turns = unpack(value, "the conversation")
    if isinstance(turns, list):
        turns = _unpack_objects(turns, "a message")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow('a conversation must be a list of messages, such as [{"role": "user", "content": "..."}].')

    messages = []
    for turn in turns:
        messages += _read_turn({column_key(key): item for key, item in turn.items()}, dropped, where)
    for message in messages:
        if "images" in message and (not images or message["role"] == "assistant"):
            raise BadRow("a message holds an image where only text can be trained. Remove that part.")
    return messages


@dataclass(slots=True)
class _Content:
    """A turn's content, sorted by the type of its parts."""

    text: str = ""
    """The text parts, joined, with an `IMAGE_PLACEHOLDER` where each image belongs."""
    images: list[Any] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[Any] = field(default_factory=list)
    tool_results: list[Message] = field(default_factory=list)


def _read_turn(turn: dict[str, Any], dropped: ReadReport, where: str) -> list[Message]:
    """Return a turn as one message, after a message for each tool result that it holds as a part."""
    speaker = column_key(str(turn.get("role") or turn.get("from") or ""))
    if speaker not in ROLES:
        raise BadRow(f"a message has the role {speaker[:40]!a}. Use system, user, assistant or tool.")
    role = ROLES[speaker]

    # Find the content and the tool calls, under whichever keys they have.
    raw_content = turn.get("value") if turn.get("content") is None else turn["content"]
    raw_calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker in _TOOL_CALL_SPEAKERS and not _is_list_of_parts(raw_content):
        raw_calls = raw_content
        raw_content = None
    if raw_content is None and not raw_calls and not turn.keys() & {"content", "value"}:
        raise BadRow(f"a {speaker} message has no content. Put its text under the key 'content'.")
    content = _read_content(raw_content, dropped, where, is_assistant=role == "assistant")

    message: Message = {"role": role, "content": content.text}
    if content.images:
        message["images"] = content.images
    calls = _unpack_objects(unpack(raw_calls, "a tool call") or [], "a tool call") + content.tool_calls
    if calls:
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    for key in ("name", "tool_call_id", "reasoning_content"):
        if turn.get(key):
            message[key] = as_text(turn[key])

    used_keys = set(_ALWAYS_READ_KEYS)
    if role == "assistant":
        used_keys.update(_add_reasoning(message, turn, content.reasoning))
    used_keys.update(_apply_masks(message, turn))
    for key, value in turn.items():
        if key not in used_keys and not is_blank(value):
            dropped.note(f"the key {key[:40]!a} of {role} messages is not used.", where)

    if content.tool_results and not content.text:
        return content.tool_results
    return [*content.tool_results, message]


def _add_reasoning(message: Message, turn: dict[str, Any], reasoning_parts: list[str]) -> list[str]:
    """Gather all of a turn's reasoning in the message's `reasoning_content`. Return the keys that were read."""
    keys = [key for key in _REASONING_KEYS if isinstance(turn.get(key), str) or key in message]
    # Under the other keys, some data sets repeat reasoning that is already in the content.
    texts = [as_text(turn[key]) for key in keys if key in message or turn[key] not in message["content"]]
    distinct_texts = dict.fromkeys(text for text in texts + reasoning_parts if text)
    if distinct_texts:
        message["reasoning_content"] = "\n\n".join(distinct_texts)
    return keys


def _apply_masks(message: Message, turn: dict[str, Any]) -> list[str]:
    """Give the message a weight of 0 if a key of its turn leaves it untrained. Return the keys that were honoured."""
    is_assistant = message["role"] == "assistant"
    honoured_keys = []
    for key in _MASK_KEYS:
        if key not in turn:
            continue
        if (key == "weight" or is_assistant) and _is_masked(key, turn[key]):
            message["weight"] = 0
        # Only an assistant's turns are ever trained, so a mask that asks to train another's cannot be honoured.
        if is_assistant or as_text(turn[key]).lower() in _masking_values(key):
            honoured_keys.append(key)
    return honoured_keys


def _is_masked(key: str, value: Any) -> bool:
    """Return whether a mask leaves its turn untrained. Raises BadRow if it is not true, false or empty."""
    text = as_text(value).strip().lower()
    if text and text not in _TRUE_SPELLINGS + _FALSE_SPELLINGS:
        raise BadRow(f"a message has the {key} {text[:20]!r}. Use {_masking_values(key)[0]} to leave it untrained.")
    return text in _masking_values(key)


def _masking_values(key: str) -> tuple[str, ...]:
    """Return the values of this key that leave a turn untrained."""
    return _TRUE_SPELLINGS if key == "masked" else _FALSE_SPELLINGS


def _is_list_of_parts(content: Any) -> bool:
    """Return whether content is a list of typed parts, which a list of OpenAI's tool calls only resembles."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.keys() == {"text"} or part.get("type", "function") != "function")
        for part in content
    )


def _read_content(raw: Any, dropped: ReadReport, where: str, is_assistant: bool = False) -> _Content:
    """Sort a turn's content by the type of its parts. Only an assistant's may hold tool calls or reasoning."""
    if isinstance(raw, dict) and raw.get("type") in TEXT_PARTS and raw.keys() == {"type", "text"}:
        raw = [raw]
    if not _is_list_of_parts(raw):
        return _Content(text=as_text(raw))

    content = _Content()
    pieces: list[str | None] = []  # None stands for an image.
    for part in raw:
        kind = column_key(str(part.get("type", "text")))
        payload = next((part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None)
        if kind in _TOOL_CALL_PARTS and is_assistant:
            is_call_itself = "name" in part or "function" in part
            content.tool_calls.append(part if is_call_itself else unpack(payload, "a tool call"))
        elif kind == "tool_result":
            content.tool_results.append(_read_tool_result(part, payload, dropped, where))
        elif kind in _REASONING_KEYS and is_assistant:
            content.reasoning.append(_read_content(payload, dropped, where).text)
        elif kind in TEXT_PARTS and (payload is not None or part.keys() & {"text", "value"}):
            pieces.append(as_text(payload))
        elif part.get("text"):
            pieces.append(as_text(part["text"]))
            dropped.note(f"of a part of type {kind[:40]!a}, only the text is read.", where)
        elif kind in _IMAGE_PARTS:
            pieces.append(None)
            content.images.append(_image_source(part))
        else:
            raise BadRow(f"a message holds a part of type {kind[:40]!a}. Only text and images are read; remove it.")

    if content.images:
        # A placeholder that the text already has would be taken for one more image.
        pieces = [piece and piece.replace(IMAGE_PLACEHOLDER, "") for piece in pieces]
    content.text = "".join(IMAGE_PLACEHOLDER if piece is None else piece for piece in pieces)
    return content


def _read_tool_result(part: dict[str, Any], payload: Any, dropped: ReadReport, where: str) -> Message:
    """Return Anthropic's `tool_result` part as a message from the tool."""
    message: Message = {"role": "tool", "content": ""}
    if part.get("tool_use_id"):
        message["tool_call_id"] = as_text(part["tool_use_id"])
    result = _read_content(payload, dropped, where)
    message["content"] = result.text
    if result.images:
        message["images"] = result.images
    return message


def _image_source(part: dict[str, Any]) -> Any:
    """Return an image part's data, path or URL, or None if it only marks a place for the row's image column."""
    source = part["source"] if isinstance(part.get("source"), dict) else {}
    if encoded := source.get("data") or part.get("base64"):
        return f"data:,{encoded}"
    for key in ("image_url", "image", "url", "path", "value"):
        if part.get(key):
            return part[key]
    return source.get("url")


def _read_tool_call(call: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's shape, but with its arguments parsed."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow('a tool call must name its function: {"name": "...", "arguments": {...}}.')
    argument_keys = ("arguments", "args", "input", "parameters")
    raw_arguments = next((function[key] for key in argument_keys if function.get(key)), None)
    arguments = unpack(raw_arguments, "a tool call's arguments") or {}
    as_text([arguments])  # Refuses what cannot be written as UTF-8.
    call_id = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
