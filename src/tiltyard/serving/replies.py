"""Choices in OpenAI's shapes, whole or as the chunks of a stream."""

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


class Reply:
    """The reply to one request."""

    def __init__(self, asked: CompletionRequest, model: str) -> None:
        self.asked, self.chat = asked, asked.rows[0].text is None
        name = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self.head = {"id": name, "created": int(time.time()), "model": model, "answered_by": "model"}
        self._begun, self._messages = set[int](), dict[int, dict[str, Any]]()

    def whole(self, choices: Sequence[Choice]) -> dict[str, Any]:
        parts = [
            self._ended(one) | ({"message": self._message(one)} if self.chat else {"text": one.text}) for one in choices
        ]
        kind = "chat.completion" if self.chat else "text_completion"
        return self.head | {"object": kind, "choices": parts, "usage": self._usage(choices)}

    def chunk(self, choice: Choice, piece: str, last: bool) -> str:
        part = self._ended(choice) if last else {"index": choice.index, "finish_reason": None, "logprobs": None}
        if not self.chat:
            return self._event([part | {"text": piece}])
        delta: dict[str, Any] = {"content": piece} | ({} if choice.index in self._begun else {"role": "assistant"})
        if last and (calls := self._message(choice).get("tool_calls")):
            delta |= {"content": self._message(choice)["content"]}
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        self._begun.add(choice.index)
        return self._event([part | {"delta": delta}])

    def closing(self, choices: Sequence[Choice]) -> str:
        counted = (
            self._event([], usage=self._usage(choices))
            if self.asked.options.stream_options.get("include_usage")
            else ""
        )
        return counted + "data: [DONE]\n\n"

    def _event(self, parts: list[dict[str, Any]], **more: Any) -> str:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return f"data: {json.dumps(self.head | {'object': kind, 'choices': parts} | more)}\n\n"

    def _message(self, choice: Choice) -> dict[str, Any]:
        if choice.index not in self._messages:  # A call's id must be the same wherever it is shown.
            said = as_message(choice.text, self.asked.callable)
            if self.asked.one_call and "tool_calls" in said:  # No grammar binds a fallback, or a call in XML.
                del said["tool_calls"][1:]
            for call in said.get("tool_calls", ()):
                call["id"], said["content"] = f"call_{secrets.token_hex(8)}", said["content"] or None
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            self._messages[choice.index] = said
        return self._messages[choice.index]

    def _ended(self, choice: Choice) -> dict[str, Any]:
        calls = self.chat and choice.ending == "stop" and "tool_calls" in self._message(choice)
        part: dict[str, Any] = {"index": choice.index, "finish_reason": "tool_calls" if calls else choice.ending}
        part |= {"confidence": choice.confidence} if self.head["answered_by"] == "model" else {}
        return part | {"logprobs": None if self.asked.alternatives is None else self._logprobs(choice.logprobs)}

    def _logprobs(self, entries: list[dict[str, Any]]) -> dict[str, Any]:
        if self.chat:
            return {"content": entries}
        return {
            "tokens": [one["token"] for one in entries],
            "token_logprobs": [one["logprob"] for one in entries],
            "top_logprobs": [{other["token"]: other["logprob"] for other in one["top_logprobs"]} for one in entries],
            "text_offset": _text_offsets(entries),
        }

    def _usage(self, choices: Sequence[Choice]) -> dict[str, int]:
        read = sum(one.prompt_tokens for one in choices[:: self.asked.options.n])
        written = sum(one.tokens for one in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _text_offsets(entries: list[dict[str, Any]]) -> list[int]:
    """Return where each token starts in the text. Tokens that share a character share its offset."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    lengths = (len(decoder.decode(bytes(one["bytes"]))) for one in entries)
    return [0, *accumulate(lengths)][:-1]
