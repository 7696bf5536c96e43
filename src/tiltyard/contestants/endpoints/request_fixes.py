"""Fit a request to an endpoint that rejects a part of it. The endpoint's own complaint says which part."""

import re
from collections.abc import Collection
from typing import Any

from tiltyard.contestants.endpoints.replies import ErrorResponse
from tiltyard.data.rows.row import Message

# Of two that a complaint names, the earlier goes: Anthropic takes either of top_p and temperature, but not both.
_OPTIONAL = ("seed", "top_k", "top_p", "temperature", "response_format", "reasoning", "plugins")
_LIMITS = ("max_tokens", "max_completion_tokens")
_RENAMED, _NO_SYSTEM, _ANY_PROVIDER = "max_completion_tokens for max_tokens", "no system role", "no require_parameters"
ROOM = "no token limit, for a prompt that leaves less room than that"
"""The one change that suits a single call, and so is not remembered."""
_STAND_IN_SIGNATURE = "a stand-in thought signature on tool calls that this endpoint did not make"
# What Gemini takes in place of a signature, for a call from a row's own history or from a stored answer.
_SKIP_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_OVER_THE_CAP = re.compile(r"too large|at most|maximum|less than|valid range|cannot be greater|\d > \d")
_UNSUPPORTED = r"(?:not support|unsupported|not enabled)"
_SYSTEM = re.compile(rf"{_UNSUPPORTED}\W+system\b|(?:system role|developer instruction).{{0,9}}{_UNSUPPORTED}")


def change_for(request: dict[str, Any], fault: ErrorResponse) -> str | None:
    """What to try next, in words that also name the change."""
    words, limit = fault.words.lower(), _limit(request)
    if fault.status == 404 and "requested parameters" in words:  # OpenRouter does not say which.
        return _ANY_PROVIDER
    if fault.status not in (400, 422):
        return None
    if "missing a thought_signature" in words:
        return _STAND_IN_SIGNATURE
    if fault.too_long:  # With no limit, a server gives what is left of its context, which is less.
        return ROOM if limit and re.search(rf"\b{limit}\b", words) else None
    if limit and any(name in words for name in _LIMITS):
        if _OVER_THE_CAP.search(words):
            return f"no limit of {limit} tokens"
        if "max_tokens" in request and re.search(f"{_UNSUPPORTED}|max_completion_tokens", words):
            return _RENAMED
    named = (f"no {name}" for name in _OPTIONAL if name in request and re.search(rf"\b{name}\b", words))
    return next(named, _NO_SYSTEM if _SYSTEM.search(words) else None)


def changed(request: dict[str, Any], changes: Collection[str]) -> dict[str, Any]:
    unlimited = ROOM in changes or f"no limit of {_limit(request)} tokens" in changes
    sent = {key: x for key, x in request.items() if f"no {key}" not in changes and not (unlimited and key in _LIMITS)}
    if _RENAMED in changes and "max_tokens" in sent:
        sent["max_completion_tokens"] = sent.pop("max_tokens")
    if _ANY_PROVIDER in changes and "provider" in sent:
        sent["provider"] = {key: x for key, x in sent["provider"].items() if key != "require_parameters"}
    if _NO_SYSTEM in changes:
        sent["messages"] = _without_system(sent["messages"])
    if _STAND_IN_SIGNATURE in changes:
        sent["messages"] = [_signed(message) for message in sent["messages"]]
    return sent


def _limit(request: dict[str, Any]) -> int | None:
    return next((request[name] for name in _LIMITS if name in request), None)


def _signed(message: Message) -> Message:
    """Return a message whose first tool call has a signature. Gemini signs only the first of parallel calls."""
    if not message.get("tool_calls"):
        return message
    first, *rest = message["tool_calls"]
    return message | {"tool_calls": [{"extra_content": _SKIP_SIGNATURE} | first, *rest]}


def _without_system(messages: list[Message]) -> list[Message]:
    """The instructions lead the first message instead."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
