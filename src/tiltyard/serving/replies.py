"""Choices as the JSON objects of OpenAI's chat and completions APIs, whole or as the chunks of a stream."""

import codecs
import json
import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tiltyard.contestants.calls import as_message
from tiltyard.serving.choices import Choice
from tiltyard.serving.requests import CompletionRequest


class CompletionReply:
    """The reply to one request. `head` holds the fields that the whole reply and each of its chunks share."""

    def __init__(self, request: CompletionRequest, model: str) -> None:
        self.request = request
        self._is_chat = request.rows[0].text is None
        id_prefix = "chatcmpl" if self._is_chat else "cmpl"
        self.head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "answered_by": "model",
        }
        self._started_choices: set[int] = set()
        self._messages: dict[int, dict[str, Any]] = {}

    def whole(self, choices: Sequence[Choice]) -> dict[str, Any]:
        """Return the reply as one object, with every finished choice."""
        entries = []
        for choice in choices:
            content = {"message": self._message(choice)} if self._is_chat else {"text": choice.text}
            entries.append(self._final_fields(choice) | content)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self.head | {"object": kind, "choices": entries, "usage": self._usage(choices)}

    def chunk(self, choice: Choice, text: str, last: bool) -> dict[str, Any]:
        """Return the chunk that streams more `text` of one choice."""
        entry = self._final_fields(choice) if last else {"index": choice.index, "finish_reason": None, "logprobs": None}
        content = {"delta": self._delta(choice, text, last)} if self._is_chat else {"text": text}
        return self._chunk_of([entry | content])

    def usage_chunk(self, choices: Sequence[Choice]) -> dict[str, Any]:
        """Return the chunk that ends a stream with its token counts."""
        return self._chunk_of([]) | {"usage": self._usage(choices)}

    def _chunk_of(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self.head | {"object": kind, "choices": entries}

    def _delta(self, choice: Choice, text: str, last: bool) -> dict[str, Any]:
        """Return what a chunk adds to a chat message. The first one names the role, and the last has any calls."""
        delta: dict[str, Any] = {"content": text}
        if choice.index not in self._started_choices:
            self._started_choices.add(choice.index)
            delta["role"] = "assistant"
        if last:
            message = self._message(choice)
            if message.get("tool_calls"):
                delta["content"] = message["content"]
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
        return delta

    def _message(self, choice: Choice) -> dict[str, Any]:
        """Return a finished choice as a message. It is made once, since a call's id must be the same everywhere."""
        if choice.index in self._messages:
            return self._messages[choice.index]
        message = as_message(choice.text, self.request.callable_tools)
        if message.get("tool_calls"):
            message["content"] = message["content"] or None
            if self.request.one_call:  # No grammar binds a fallback, or a call in XML.
                del message["tool_calls"][1:]
            for call in message["tool_calls"]:
                call["id"] = f"call_{secrets.token_hex(8)}"
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        self._messages[choice.index] = message
        return message

    def _final_fields(self, choice: Choice) -> dict[str, Any]:
        """Return the fields of a finished choice, other than its text."""
        finish_reason = choice.finish_reason
        if self._is_chat and finish_reason == "stop" and "tool_calls" in self._message(choice):
            finish_reason = "tool_calls"
        fields: dict[str, Any] = {"index": choice.index, "finish_reason": finish_reason}
        if self.head["answered_by"] == "model":
            fields["confidence"] = choice.confidence
        if choice.truncated:
            fields["truncated"] = True
        if choice.unfamiliar:
            fields["unfamiliar"] = True
        fields["logprobs"] = None if self.request.alternatives is None else self._logprobs(choice.logprobs)
        return fields

    def _logprobs(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        if self._is_chat:
            return {"content": entries}
        top_logprobs = []
        for entry in entries:
            top_logprobs.append({other["token"]: other["logprob"] for other in entry["top_logprobs"]})
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": _text_offsets(entries),
        }

    def _usage(self, choices: Sequence[Choice]) -> dict[str, int]:
        """Return the token counts. A prompt counts once, however many choices it has."""
        prompt_tokens = sum(choice.prompt_tokens for choice in choices[:: self.request.options.n])
        completion_tokens = sum(choice.completion_tokens for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _text_offsets(entries: list[dict[str, Any]]) -> list[int]:
    """Return where each token starts in the text. Tokens that share a character share its offset."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    lengths = (len(decoder.decode(bytes(entry["bytes"]))) for entry in entries)
    return [0, *accumulate(lengths)][:-1]
