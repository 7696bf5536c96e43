"""Translate a request to OpenAI's Responses API into the chat request that asks the same.

A field is translated, or known to have no bearing on the answer, or else refused by name. Values that both APIs share,
such as `temperature`, are checked where a chat request's are.
"""

from typing import Any

from tiltyard.serving.requests import ApiError

Json = dict[str, Any]

# These have one name and one meaning in both APIs. From `seed` on, they are other servers' additions to this one.
_SHARED = {"model", "stream", "temperature", "top_p", "parallel_tool_calls"}
_SHARED |= {"seed", "stop", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
_TRANSLATED = {"input", "instructions", "max_output_tokens", "tools", "tool_choice", "text", "reasoning"}
_TRANSLATED |= {"include", "top_logprobs", "truncation", "prompt_cache_options"}
# These concern storage, billing and caching. `max_tool_calls` counts only the calls of hosted tools.
_NO_BEARING = {"metadata", "user", "safety_identifier", "service_tier", "store", "storage_routing", "stream_options"}
_NO_BEARING |= {"prompt_cache_key", "prompt_cache_retention", "max_tool_calls"}

_STATELESS = "This server stores nothing, so send the whole conversation as input."
_REMEDIES = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "This server stores no prompts, so send the text as instructions or input.",
    "messages": "Send them as input, or call /v1/chat/completions.",
}
_ROLES = ("user", "assistant", "system", "developer")
_KINDS = {str: "a text", list: "a list", dict: "an object", int: "a whole number", bool: "true or false"}


def as_chat_request(body: Json) -> Json:
    """Return the body for /v1/chat/completions, or raise an `ApiError` that names the field at fault."""
    _refuse_others(body, _SHARED | _TRANSLATED | _NO_BEARING, "")
    _refuse_unsupported_values(body)
    _optional(body, "metadata", dict)
    chat = {name: value for name, value in body.items() if name in _SHARED and value is not None}
    chat["messages"] = _messages(body)

    limit = _optional(body, "max_output_tokens", int)
    if limit is not None:
        chat["max_completion_tokens"] = limit
    if tools := _optional(body, "tools", list):
        chat["tools"] = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    if body.get("tool_choice") is not None:
        chat["tool_choice"] = _tool_choice(body["tool_choice"])
    text = _optional(body, "text", dict) or {}
    if text_format := _optional(text, "format", dict, where="text"):
        chat["response_format"] = _response_format(text_format)
    effort = (body.get("reasoning") or {}).get("effort")
    if effort is not None:
        chat["reasoning_effort"] = effort

    # All else that `include` can name belongs to hosted tools, stored inputs or encrypted reasoning.
    alternatives = _optional(body, "top_logprobs", int)
    if alternatives or "message.output_text.logprobs" in (_optional(body, "include", list) or ()):
        chat["logprobs"] = True
        chat["top_logprobs"] = alternatives or 0
    return chat


def _refuse_unsupported_values(body: Json) -> None:
    """Refuse the settings that a served model has no control for, unless they ask for what it does anyway."""
    if body.get("truncation") not in (None, "disabled"):
        raise _unsupported("truncation", "A prompt that is too long is refused, so shorten it yourself.")
    if (_optional(body, "prompt_cache_options", dict) or {}).get("prewarm"):
        raise _unsupported("prompt_cache_options.prewarm")

    reasoning = _optional(body, "reasoning", dict) or {}
    _refuse_others(reasoning, {"effort", "summary", "generate_summary"}, "reasoning")

    text = _optional(body, "text", dict) or {}
    _refuse_others(text, {"format", "verbosity"}, "text")
    # OpenAI's Agents SDK sends "low" for every agent that names no model.
    if text.get("verbosity") not in (None, "low", "medium"):
        raise _unsupported("text.verbosity", "Ask for a longer answer in the instructions.")


def _messages(body: Json) -> list[Json]:
    messages: list[Json] = []
    if instructions := _optional(body, "instructions", str):
        messages.append({"role": "system", "content": instructions})
    items = body.get("input")
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise ApiError("input must be a text, or a list of at least one item.", param="input")

    for index, item in enumerate(items):
        where = f"input[{index}]"
        _check(item, dict, where)
        kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
        if kind == "message":
            if item.get("role") not in _ROLES:
                raise ApiError(f"{where}.role must be one of {', '.join(_ROLES)}.", param=f"{where}.role")
            messages.append({"role": item["role"], "content": _content(item.get("content"), f"{where}.content")})
        elif kind == "function_call":
            # What a model said and called in one turn is several items here, and one message in a chat.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append(_call(item, where))
        elif kind == "function_call_output":
            call_id = _required(item, "call_id", str, where)
            output = _content(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        elif kind == "item_reference":
            remedy = f"{_STATELESS} With Vercel's AI SDK, set providerOptions.openai.store to false."
            raise _unsupported_type(where, kind, remedy)
        else:
            raise _unsupported_type(where, kind, "Send messages, function calls and their outputs.")
    return messages


def _call(item: Json, where: str) -> Json:
    if item.get("namespace"):
        raise _unsupported(f"{where}.namespace")
    function = {"name": _required(item, "name", str, where), "arguments": _required(item, "arguments", str, where)}
    return {"id": _required(item, "call_id", str, where), "type": "function", "function": function}


def _content(content: Any, where: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ApiError(f"{where} must be a text, or a list of parts.", param=where)
    return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, where: str) -> Json:
    _check(part, dict, where)
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text"):
        return {"type": "text", "text": _required(part, "text", str, where)}
    if kind == "refusal":
        return {"type": "text", "text": _required(part, "refusal", str, where)}
    if kind != "input_image":
        raise _unsupported_type(where, kind, "Send text or images.")
    if part.get("file_id"):
        raise _unsupported(f"{where}.file_id", "Send the image's bytes in a data: URL, as image_url.")
    return {"type": "image_url", "image_url": {"url": _required(part, "image_url", str, where)}}


def _tool(tool: Any, where: str) -> Json:
    _check(tool, dict, where)
    if tool.get("type") != "function":
        raise _unsupported_type(where, tool.get("type"), "This server has no hosted tools. Send functions.")
    _required(tool, "name", str, where)
    _optional(tool, "description", str, where)
    _optional(tool, "parameters", dict, where)
    _optional(tool, "strict", bool, where)
    keys = {"name", "description", "parameters", "strict", "output_schema"}
    _refuse_others(tool, keys | {"type"}, where)
    function = {key: value for key, value in tool.items() if key in keys and value is not None}
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> str | Json:
    if choice in ("auto", "none", "required"):
        return str(choice)
    if not isinstance(choice, dict):
        raise ApiError("tool_choice must be auto, none, required or an object.", param="tool_choice")
    if choice.get("type") != "allowed_tools":
        return _named_function(choice, "tool_choice")
    tools = _required(choice, "tools", list, "tool_choice")
    allowed = [_named_function(tool, f"tool_choice.tools[{index}]") for index, tool in enumerate(tools)]
    mode = _optional(choice, "mode", str, "tool_choice") or "auto"
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}


def _named_function(choice: Any, where: str) -> Json:
    _check(choice, dict, where)
    if choice.get("type") != "function":
        raise _unsupported_type(where, choice.get("type"), "Name a function.")
    return {"type": "function", "function": {"name": _required(choice, "name", str, where)}}


def _response_format(text_format: Json) -> Json:
    kind = text_format.get("type")
    if kind in ("text", "json_object"):
        return {"type": kind}
    if kind != "json_schema":
        raise _unsupported_type("text.format", kind, "Ask for text, json_object or json_schema.")
    _required(text_format, "schema", dict, "text.format")
    return {"type": kind, "json_schema": {key: value for key, value in text_format.items() if key != "type"}}


def _refuse_others(fields: Json, known: set[str], where: str) -> None:
    """Refuse any field that is not `known`, unless it is null, false or empty, and so asks for nothing."""
    for name, value in fields.items():
        asks_nothing = value is None or value is False or value in ([], {})
        if name not in known and not asks_nothing:
            path = _path(where, name[:80])
            raise _unsupported(path, _REMEDIES.get(path, "Leave it out."))


def _required(fields: Json, name: str, kind: type, where: str = "") -> Any:
    _check(fields.get(name), kind, _path(where, name))
    return fields[name]


def _optional(fields: Json, name: str, kind: type, where: str = "") -> Any:
    return None if fields.get(name) is None else _required(fields, name, kind, where)


def _check(value: Any, kind: type, path: str) -> None:
    if type(value) is not kind:  # To `isinstance`, true is a whole number.
        raise ApiError(f"{path} must be {_KINDS[kind]}.", param=path)


def _path(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def _unsupported(path: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(f"{path} is not supported. {remedy}", code="unsupported_parameter", param=path)


def _unsupported_type(where: str, kind: Any, remedy: str) -> ApiError:
    message = f"{where} has the type {str(kind)[:80]!r}, which is not supported. {remedy}"
    return ApiError(message, code="unsupported_value", param=f"{where}.type")
