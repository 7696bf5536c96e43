"""Fit a request to an endpoint that rejects a part of it. The endpoint's own error message says which part.

A fix is a phrase, such as "no seed". It both identifies the change and completes the warning "so it is sent ...".
"""

import re
from collections.abc import Collection
from typing import Any

from tiltyard.contestants.endpoints.replies import ErrorResponse
from tiltyard.data.rows.row import Message

NO_LIMIT_FOR_LONG_PROMPT = "no token limit, for a prompt that leaves less room than that"
"""The one fix that suits a single call, and so is not remembered."""
_RENAME_LIMIT = "max_completion_tokens for max_tokens"
_NO_SYSTEM_ROLE = "no system role"
_ANY_PROVIDER = "no require_parameters"
_STAND_IN_SIGNATURE = "a stand-in thought signature on tool calls that this endpoint did not make"

# If an error names two of these, the earlier is dropped: Anthropic takes either of top_p and temperature, but not both.
_OPTIONAL_FIELDS = ("seed", "top_k", "top_p", "temperature", "response_format", "reasoning", "plugins")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
# What Gemini takes in place of a signature, for a call from a row's own history or from a stored answer.
_SKIP_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

# How providers word their errors.
_LIMIT_TOO_HIGH = re.compile(r"too large|at most|maximum|less than|valid range|cannot be greater|\d > \d")
_UNSUPPORTED = r"(?:not support|unsupported|not enabled)"
_SYSTEM_ROLE_UNSUPPORTED = re.compile(
    rf"{_UNSUPPORTED}\W+system\b|(?:system role|developer instruction).{{0,9}}{_UNSUPPORTED}"
)


def fix_for(request: dict[str, Any], error: ErrorResponse) -> str | None:
    """Return the fix that an error suggests for the request that caused it, or None if it suggests none."""
    message = error.message.lower()
    limit = _token_limit(request)
    if error.status == 404 and "requested parameters" in message:  # OpenRouter does not say which.
        return _ANY_PROVIDER
    if error.status not in (400, 422):
        return None
    if "missing a thought_signature" in message:
        return _STAND_IN_SIGNATURE
    if error.too_long:
        # If the error counts our limit, dropping that helps: the server then gives what is left of its context.
        quotes_the_limit = limit and re.search(rf"\b{limit}\b", message)
        return NO_LIMIT_FOR_LONG_PROMPT if quotes_the_limit else None
    if limit and any(name in message for name in _LIMIT_FIELDS):
        if _LIMIT_TOO_HIGH.search(message):
            return _drop_limit(limit)
        if "max_tokens" in request and re.search(f"{_UNSUPPORTED}|max_completion_tokens", message):
            return _RENAME_LIMIT
    for name in _OPTIONAL_FIELDS:
        if name in request and re.search(rf"\b{name}\b", message):
            return _drop_field(name)
    return _NO_SYSTEM_ROLE if _SYSTEM_ROLE_UNSUPPORTED.search(message) else None


def apply_fixes(request: dict[str, Any], fixes: Collection[str]) -> dict[str, Any]:
    """Return a copy of a request with these fixes made."""
    fixed = {name: value for name, value in request.items() if _drop_field(name) not in fixes}
    if NO_LIMIT_FOR_LONG_PROMPT in fixes or _drop_limit(_token_limit(request)) in fixes:
        fixed = {name: value for name, value in fixed.items() if name not in _LIMIT_FIELDS}
    if _RENAME_LIMIT in fixes and "max_tokens" in fixed:
        fixed["max_completion_tokens"] = fixed.pop("max_tokens")
    if _ANY_PROVIDER in fixes and "provider" in fixed:
        fixed["provider"] = {name: value for name, value in fixed["provider"].items() if name != "require_parameters"}
    if _NO_SYSTEM_ROLE in fixes:
        fixed["messages"] = _without_system_role(fixed["messages"])
    if _STAND_IN_SIGNATURE in fixes:
        fixed["messages"] = [_signed(message) for message in fixed["messages"]]
    return fixed


def _drop_field(name: str) -> str:
    """Return the fix that leaves a field out."""
    return f"no {name}"


def _drop_limit(limit: int | None) -> str:
    """Return the fix that leaves out the limit on tokens, in only those requests where it has this value."""
    return f"no limit of {limit} tokens"


def _token_limit(request: dict[str, Any]) -> int | None:
    return next((request[name] for name in _LIMIT_FIELDS if name in request), None)


def _signed(message: Message) -> Message:
    """Return a message whose first tool call has a signature. Gemini signs only the first of parallel calls."""
    if not message.get("tool_calls"):
        return message
    first, *rest = message["tool_calls"]
    return message | {"tool_calls": [{"extra_content": _SKIP_SIGNATURE} | first, *rest]}


def _without_system_role(messages: list[Message]) -> list[Message]:
    """Return the messages with the system prompt moved to the start of the user's first one."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
