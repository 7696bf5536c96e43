"""Read an endpoint's response as a `Completion` or an `ErrorResponse`.

Providers agree on little beyond a plain success, so the ways in which they word everything else are gathered here.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import message_text

# Values of `finish_reason`. One that is in none of these, such as `error` or `abort`, leaves no answer to trust.
_FINISHED = re.compile(r"stop(_sequence)?|eos(_token)?|end(_turn)?|completed?|tool_(calls?|use)|function_call")
_CUT_SHORT = re.compile(r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded|repetition")
_FILTERED = re.compile(r"content_filter.*|refusal|safety|sensitive|recitation|prohibited_content|guardrail_intervened")

# Phrases in error messages.
_ACCOUNT_BLOCKED = re.compile(
    r"credit balance|insufficient.(quota|credit|balance|funds)"
    r"|(account|organization|resource) (is|was|has been) (temporarily )?(blocked|deactivated|flagged|suspended)"
)
_MODERATED = re.compile(r"moderation|flagged|content.(filter|policy|management)|usage polic|safety system")
_TOO_LONG = re.compile(
    r"context.(length|size|window|limit)|maximum (model|prompt) length|(prompt|input)\b.{0,30} too long"
    r"|request.too.large|string.(too.long|above.max)|input token.{0,30} exceed"
)
_OUT_OF_TOKENS = re.compile(r"output limit was reached|max_tokens_exceeded")
# The keys under which an error quotes the request or the model, whose words say nothing about what went wrong.
_QUOTING_KEYS = ("input", "flagged_input", "failed_generation")

_OLLAMA_CONTEXT = 2048  # The smallest of its defaults.
# A prompt counts as truncated if its estimated tokens are more than this many times those that Ollama read.
_OLLAMA_TRUNCATION_RATIO = 1.5


class CallFailed(Exception):
    """One call failed. Others may still succeed."""


class BadReply(CallFailed):
    """The endpoint answered, but never with something usable."""


class TooLong(CallFailed):
    """The prompt does not fit the model."""


class Unanswered(CallFailed):
    """A call got no answer, and its error does not show whether the call or the endpoint is at fault."""


class EndpointUnavailable(TiltyardError):
    """The endpoint is down, or turned down the key, the account or the model, so no call can succeed."""


@dataclass
class Completion:
    """An endpoint's answer to one call. Any tool calls are written out in its text."""

    text: str
    cut_short: bool = False
    refused: bool = False
    reasoning: str = ""
    """The model's thinking, if the server sent that apart from the text."""
    tokens: tuple[int, int] | None = field(default=None, compare=False)
    """The numbers of input and output tokens, if the server gave them."""
    seconds: float | None = field(default=None, compare=False)
    extra_content: list[Any] = field(default_factory=list, compare=False)
    """For each tool call, what the server wants back with it, or None. Gemini keeps its thought signature there."""


@dataclass
class ErrorResponse:
    """What came in place of a completion: an HTTP error, a lost connection, or a body that cannot be used."""

    status: int
    """The HTTP status, or 0 where no status says what went wrong."""
    message: str
    retryable: bool = False
    """Whether to ask again. It is so for an error that came as a success, which the openai package has not retried."""

    def __str__(self) -> str:
        if not self.status:
            return self.message
        return f"status {self.status}, {self.message or 'with no reason'}"

    @classmethod
    def parse(cls, status: int, text: str, retryable: bool = False) -> "ErrorResponse":
        """Return the error in the text of a response, on one line and without what it quotes of the request."""
        with suppress(ValueError, RecursionError):
            body = json.loads(text, object_hook=_without_quotations)
            if isinstance(body, dict) and body.get("error"):
                body = body["error"]
            text = json.dumps(body, ensure_ascii=False)
        return cls(status, " ".join(text.split()), retryable)

    @property
    def fatal(self) -> bool:
        """Whether the key or the account is turned down. An empty balance is a 400 at Anthropic and a 429 at OpenAI."""
        return self.status in (401, 402) or (self.status in (400, 403, 429) and self._mentions(_ACCOUNT_BLOCKED))

    @property
    def too_long(self) -> bool:
        """Whether the prompt does not fit. A server error does not count, as other calls may have filled a context."""
        return self.status == 413 or (self.status < 500 and self._mentions(_TOO_LONG))

    def as_completion(self) -> Completion | None:
        """Return the refused or cut-short answer that this error stands for, if any.

        Some providers send as an error what others send as a `finish_reason`.
        """
        if self.status in (400, 403, 422, 451) and self._mentions(_MODERATED) and not self.fatal:
            return Completion(text="", refused=True)
        if self._mentions(_OUT_OF_TOKENS):
            return Completion(text="", cut_short=True)
        return None

    def _mentions(self, phrases: re.Pattern[str]) -> bool:
        return bool(phrases.search(self.message.lower()))


def _without_quotations(json_object: dict[str, Any]) -> dict[str, Any]:
    return {key: "" if key in _QUOTING_KEYS else value for key, value in json_object.items()}


def read_completion(body: Any, max_tokens: int, estimated_input_tokens: int) -> Completion | ErrorResponse:
    """Return what the JSON body of a response holds. Its status was a success, but it may still be an error."""
    try:
        return _read_body(body, max_tokens, estimated_input_tokens)
    except (AttributeError, LookupError, TypeError, RecursionError):
        return ErrorResponse(status=0, message="the reply is no chat completion", retryable=True)


def _read_body(body: Any, max_tokens: int, estimated_input_tokens: int) -> Completion | ErrorResponse:
    error = body.get("error") or body["choices"][0].get("error")
    if error:
        code = error.get("code") if isinstance(error, dict) else None
        return ErrorResponse.parse(code if isinstance(code, int) else 0, json.dumps(error), retryable=True)

    choice = body["choices"][0]
    finish_reason = str(choice.get("finish_reason")).lower()
    is_filtered = bool(_FILTERED.fullmatch(finish_reason))
    message = (choice.get("message") or {}) if is_filtered else choice["message"]  # A filter may leave no message.
    text, reasoning, refusal = message_parts(message)
    usage = body.get("usage") or {}
    input_tokens = usage.get("prompt_tokens") or 0
    output_tokens = usage.get("completion_tokens") or 0

    # Ollama shortens a prompt that is over its context, and only its count of tokens shows it.
    if (
        body.get("system_fingerprint") == "fp_ollama"
        and input_tokens
        and estimated_input_tokens > max(_OLLAMA_CONTEXT, _OLLAMA_TRUNCATION_RATIO * input_tokens)
    ):
        reason = f"the prompt is too long, so Ollama read only {input_tokens:,} tokens of it"
        return ErrorResponse(status=0, message=reason)
    if refusal or is_filtered:
        return Completion(text or refusal, refused=True)

    if _CUT_SHORT.fullmatch(finish_reason):
        cut_short = True
    elif _FINISHED.fullmatch(finish_reason):
        cut_short = not text and output_tokens >= max_tokens  # All of its tokens went on reasoning.
    else:
        reason = f"the reply did not finish, but ended with {choice.get('finish_reason')!r}"
        return ErrorResponse(status=0, message=reason, retryable=True)

    has_counts = input_tokens and isinstance(input_tokens, int) and isinstance(output_tokens, int)
    tokens = (input_tokens, output_tokens) if has_counts else None
    extra_content = [call.get("extra_content") for call in message.get("tool_calls") or ()]
    return Completion(text, cut_short, reasoning=reasoning, tokens=tokens, extra_content=extra_content)


class MessageParts(NamedTuple):
    """The texts in an assistant's message. Any of them may be empty."""

    text: str
    """The answer, with its tool calls written out."""
    reasoning: str
    refusal: str


def message_parts(message: dict[str, Any]) -> MessageParts:
    """Return the texts in an assistant's message, wherever its provider puts them."""
    content = message.get("content") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if not functions and message.get("function_call"):  # The API's older field, for a single call.
        functions = [message["function_call"]]
    tool_calls = [_tool_call(function) for function in functions if function]
    text = message_text({"content": _text_of_type(content, "text"), "tool_calls": tool_calls})

    candidates = (message.get("reasoning_content"), message.get("reasoning"))
    reasoning = next((value for value in candidates if value and isinstance(value, str)), "")
    reasoning = reasoning or _text_of_type(content, "thinking")
    refusal = message.get("refusal") or _text_of_type(content, "refusal")
    # JSON can spell half of a character, which could be neither printed nor stored.
    return MessageParts(*(part.encode(errors="replace").decode() for part in (text, reasoning, refusal)))


def _text_of_type(content: Any, part_type: str) -> str:
    """Return the joined parts of one type in a message's content, which is a text or a list of typed parts."""
    if isinstance(content, str):
        return content if part_type == "text" else ""
    values = [part.get(part_type) or "" for part in content if part.get("type") == part_type]
    return "".join(_text_of_type(value, "text") for value in values)  # Mistral's thinking holds such a list in turn.


def _tool_call(function: dict[str, Any]) -> dict[str, Any]:
    """Return a call with its arguments parsed. Any that are not JSON are the model's mistake, and stay as written."""
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
    return {"function": {"name": function.get("name") or "", "arguments": arguments or {}}}
