"""Every field that a request may hold, at each of its levels.

A field is supported, or is known not to change the answer, or is refused by name. So a field that some other server
adds tomorrow is refused, and never passed over in silence. A null is the same as an absent field.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tiltyard.data.answers.tool_schemas import SCHEMA_KEYS


@dataclass(frozen=True)
class Level:
    """The fields of one kind of object in a request."""

    supported: tuple[str, ...] = ()
    """Fields that have their documented effect."""
    ignored: tuple[str, ...] = ()
    """Fields that do not change the answer."""
    defaults: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Fields that are not supported, with the values that ask for nothing and are therefore accepted."""
    inner: dict[str, "Level"] = field(default_factory=dict)
    """Supported fields that hold an object, or a list of them, with the fields of those."""


_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
# What clients copy from a reply into the history.
_COPIED_FROM_REPLIES = (
    "id",
    "index",
    "status",
    "annotations",
    "logprobs",
    "parsed",
    "extra_content",
    "provider_specific_fields",
)

_CALLED_FUNCTION = Level(supported=("name", "arguments"), ignored=("parsed_arguments",))
_TOOL_CALL = Level(
    supported=("id", "name", "arguments", "args"),
    ignored=_COPIED_FROM_REPLIES,
    defaults={"type": ("function", "tool_call")},
    inner={"function": _CALLED_FUNCTION},
)
_CONTENT_PART = Level(
    supported=(
        *("type", "text", "refusal", "thinking", "reasoning"),
        *("image", "url", "source", "base64"),
        *("id", "name", "input", "tool_use_id", "content"),
    ),
    ignored=(*_CACHE_MARKS, *_COPIED_FROM_REPLIES, "detail", "mime_type", "signature"),
    defaults={"is_error": (False,)},
    inner={"image_url": Level(supported=("url",), ignored=("detail",))},
)
_MESSAGE = Level(
    supported=(
        "role",
        "name",
        "tool_call_id",
        "refusal",
        "reasoning_content",
        "reasoning",
        "thinking",
        "from",
        "value",
    ),
    ignored=(*_CACHE_MARKS, *_COPIED_FROM_REPLIES, "weight"),
    defaults={"prefix": (False,), "partial": (False,), "type": ("message",)},
    inner={"content": _CONTENT_PART, "tool_calls": _TOOL_CALL, "function_call": _CALLED_FUNCTION},
)
_FUNCTION_FIELDS = ("name", "description", "strict", *SCHEMA_KEYS)
_TOOL = Level(
    supported=_FUNCTION_FIELDS,
    ignored=_CACHE_MARKS,
    defaults={"type": ("function",)},
    # The model is shown all of a function, and so reads what it returns.
    inner={"function": Level(supported=(*_FUNCTION_FIELDS, "return", "response", "output_schema"))},
)
_NAMED_TOOL = Level(supported=("type",), inner={"function": Level(supported=("name",))})
_TOOL_CHOICE = Level(
    supported=("type",), inner=_NAMED_TOOL.inner | {"allowed_tools": Level(supported=("mode",), inner={"tools": _TOOL})}
)
_RESPONSE_FORMAT = Level(
    supported=("type",), inner={"json_schema": Level(supported=("schema", "strict"), ignored=("name", "description"))}
)
_STREAM_OPTIONS = Level(
    supported=("include_usage",), ignored=("include_obfuscation",), defaults={"continuous_usage_stats": (False,)}
)

_SUPPORTED = (
    *("max_tokens", "max_completion_tokens", "n", "stop", "seed", "stream", "logprobs", "top_logprobs"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
)
_IGNORED = (
    *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "cache_salt"),
)
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
}
_INNER = {"response_format": _RESPONSE_FORMAT, "stream_options": _STREAM_OPTIONS}

COMPLETION = Level(supported=("prompt", *_SUPPORTED), ignored=_IGNORED, defaults=_DEFAULTS, inner=_INNER)
CHAT = Level(
    supported=("parallel_tool_calls", "reasoning_effort", *_SUPPORTED),
    ignored=_IGNORED,
    defaults={
        **_DEFAULTS,
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "chat_template_kwargs": ({},),
    },
    inner=_INNER | {"messages": _MESSAGE, "tools": _TOOL, "tool_choice": _TOOL_CHOICE},
)


def unsupported_fields(value: Any, level: Level, path: str = "") -> Iterator[str]:
    """Yield the path of each field that is neither supported nor harmless, such as `messages[0].audio`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unsupported_fields(item, level, f"{path}[{index}]")
    if not isinstance(value, dict):
        return
    for name, field_value in value.items():
        field_path = f"{path}.{name}" if path else name
        if name in level.inner:
            yield from unsupported_fields(field_value, level.inner[name], field_path)
        elif name not in level.supported and name not in level.ignored:
            asks_nothing = field_value in (None, *level.defaults.get(name, ()))
            if not asks_nothing:
                yield field_path
