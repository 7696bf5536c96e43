"""What an endpoint's reply means. Providers agree on little beyond a plain success, so their wordings are here."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import message_text

# An ending that is in none of these, such as `error` or `abort`, leaves no answer to trust.
_WHOLE = re.compile(r"stop(_sequence)?|eos(_token)?|end(_turn)?|completed?|tool_(calls?|use)|function_call")
_CUT = re.compile(r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded|repetition")
_FILTERED = re.compile(r"content_filter.*|refusal|safety|sensitive|recitation|prohibited_content|guardrail_intervened")

_ACCOUNT = re.compile(
    r"credit balance|insufficient.(quota|credit|balance|funds)"
    r"|(account|organization|resource) (is|was|has been) (temporarily )?(blocked|deactivated|flagged|suspended)"
)
_MODERATED = re.compile(r"moderation|flagged|content.(filter|policy|management)|usage polic|safety system")
_TOO_LONG = re.compile(
    r"context.(length|size|window|limit)|maximum (model|prompt) length|(prompt|input)\b.{0,30} too long"
    r"|request.too.large|string.(too.long|above.max)|input token.{0,30} exceed"
)
_OUT_OF_TOKENS = re.compile(r"output limit was reached|max_tokens_exceeded")
# Where an error quotes the request or the model, whose words say nothing about the fault.
_ECHOES = ("input", "flagged_input", "failed_generation")
_OLLAMA_CONTEXT = 2048  # The smallest of its defaults.


class CallFailed(Exception):
    """One call came to nothing. Others may still succeed."""


class BadReply(CallFailed):
    """The endpoint answered, but never with something usable."""


class TooLong(CallFailed):
    """The prompt does not fit the model."""


class Unanswered(CallFailed):
    """The call alone does not show whether it or the endpoint is at fault."""


class Refused(TiltyardError):
    """The endpoint is down, or turned down the key, the account or the model, so no call can succeed."""


@dataclass
class Completion:
    text: str
    cut_short: bool = False
    refused: bool = False
    reasoning: str = ""
    """What the server kept apart from the text."""
    tokens: tuple[int, int] | None = field(default=None, compare=False)
    seconds: float | None = field(default=None, compare=False)
    extra_content: list[Any] = field(default_factory=list, compare=False)
    """For each tool call, what the server wants back with it, or None. Gemini keeps its thought signature there."""


@dataclass
class ErrorResponse:
    status: int
    """0 where no status says what went wrong."""
    words: str
    passing: bool = False
    """It came in place of a success, which the openai package does not ask for again."""

    def __str__(self) -> str:
        return f"status {self.status}, {self.words or 'with no reason'}" if self.status else self.words

    @classmethod
    def of(cls, status: int, text: str, passing: bool = False) -> "ErrorResponse":
        with suppress(ValueError, RecursionError):
            body = json.loads(text, object_hook=lambda part: {k: "" if k in _ECHOES else x for k, x in part.items()})
            text = json.dumps(body.get("error") or body if isinstance(body, dict) else body, ensure_ascii=False)
        return cls(status, " ".join(text.split()), passing)

    @property
    def fatal(self) -> bool:
        """An empty balance is a 400 at Anthropic, and a 429 at OpenAI."""
        return self.status in (401, 402) or (self.status in (400, 403, 429) and self._says(_ACCOUNT))

    @property
    def too_long(self) -> bool:
        """A server error that names the context is no verdict on the prompt: other calls may have filled it."""
        return self.status == 413 or (self.status < 500 and self._says(_TOO_LONG))

    @property
    def said(self) -> Completion | None:
        """Some providers send as an error what others send as the ending of an answer."""
        if self.status in (400, 403, 422, 451) and self._says(_MODERATED) and not self.fatal:
            return Completion("", refused=True)
        return Completion("", cut_short=True) if self._says(_OUT_OF_TOKENS) else None

    def _says(self, wording: re.Pattern[str]) -> bool:
        return bool(wording.search(self.words.lower()))


def read_completion(body: Any, limit: int, size: int) -> Completion | ErrorResponse:
    """The body of a reply whose status was a success. `size` estimates the prompt's tokens."""
    try:
        if error := body.get("error") or body["choices"][0].get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            return ErrorResponse.of(code if isinstance(code, int) else 0, json.dumps(error), passing=True)
        choice = body["choices"][0]
        ending = str(choice.get("finish_reason")).lower()
        message = choice.get("message") or {} if _FILTERED.fullmatch(ending) else choice["message"]
        text, reasoning, refusal = message_parts(message)
        read, spent = ((body.get("usage") or {}).get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
        # Ollama shortens a prompt that is over its context, and only its count of tokens shows it.
        if body.get("system_fingerprint") == "fp_ollama" and read and size > max(_OLLAMA_CONTEXT, 1.5 * read):
            return ErrorResponse(0, f"the prompt is too long, so Ollama read only {read:,} tokens of it")
        tokens = (read, spent) if read and isinstance(read, int) and isinstance(spent, int) else None
        if refusal or _FILTERED.fullmatch(ending):
            return Completion(text or refusal, refused=True)
        if _CUT.fullmatch(ending) or _WHOLE.fullmatch(ending):
            cut_short = bool(_CUT.fullmatch(ending)) or (not text and spent >= limit)
            extra_content = [call.get("extra_content") for call in message.get("tool_calls") or ()]
            return Completion(text, cut_short, reasoning=reasoning, tokens=tokens, extra_content=extra_content)
    except (AttributeError, LookupError, TypeError, RecursionError):
        return ErrorResponse(0, "the reply is no chat completion", passing=True)
    return ErrorResponse(0, f"the reply did not finish, but ended with {choice.get('finish_reason')!r}", passing=True)


def message_parts(message: dict[str, Any]) -> list[str]:
    """The answer with its tool calls, the reasoning, and the words of a refusal."""
    content = message.get("content") or ""
    calls = [call["function"] for call in message.get("tool_calls") or ()] or [message.get("function_call")]
    text = message_text({"content": _typed(content, "text"), "tool_calls": [_call(call) for call in calls if call]})
    apart = (message.get(key) for key in ("reasoning_content", "reasoning"))
    reasoning = next((one for one in apart if one and isinstance(one, str)), "") or _typed(content, "thinking")
    parts = text, reasoning, message.get("refusal") or _typed(content, "refusal")
    return [part.encode(errors="replace").decode() for part in parts]  # JSON can spell half of a character.


def _typed(content: Any, kind: str) -> str:
    """Content is a text, or a list of typed parts. Mistral's thinking part holds such a list in turn."""
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(_typed(part.get(kind) or "", "text") for part in content if part.get("type") == kind)


def _call(function: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON are the model's mistake, and stay as it wrote them."""
    arguments = function.get("arguments")
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    return {"function": {"name": function.get("name") or "", "arguments": arguments or {}}}
