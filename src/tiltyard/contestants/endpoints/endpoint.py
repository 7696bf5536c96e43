"""An OpenAI-compatible endpoint as a contestant, named as `URL#MODEL`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from tiltyard.contestants.contestant import Answer, Contestant, openai_messages
from tiltyard.contestants.endpoints.connection import ChatCall, Connection
from tiltyard.contestants.endpoints.replies import Completion, TooLong
from tiltyard.contestants.endpoints.settings import EndpointSettings, is_address
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.tool_schemas import for_openai
from tiltyard.data.rows.row import Message, Row
from tiltyard.targets.target import FREE_TEXT, Target

# Some servers take a seed only as a signed 32-bit integer.
_SEED_LIMIT = 2**31


class Endpoint(Contestant):
    """A model behind an API. Each role has a key of its own, so that one provider never sees another's."""

    kind = "endpoint"

    def __init__(
        self,
        name: str,
        role: str,
        settings: AnswerSettings,
        target: Target | None = None,
        thinks: bool = False,
        **connection_options: Any,
    ) -> None:
        """With `thinks`, reasoning that the server sends apart is put before the answer, as a thinking block.

        `connection_options` are fields of `EndpointSettings`, such as `concurrency`.
        """
        url, _, model = name.partition("#")
        if not model or not is_address(url):  # The name is not quoted, since it may hold a password.
            raise TiltyardError(
                f"Name the {role}'s endpoint as URL#MODEL, such as http://localhost:8080/v1#my-model. "
                f"A key goes in TILTYARD_{role.upper()}_API_KEY."
            )
        self.name = name
        self.settings = settings
        self.target = target or FREE_TEXT
        self.thinks = thinks
        self._warned_of_failure = False
        options = {"base_url": url, "judge_model": model, "reply_tokens": settings.max_new_tokens}
        self.connection = Connection(EndpointSettings.parse(options | connection_options), role)
        self.connection.connect()  # A missing key is reported now, before the other side of a duel has played.

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Yield answers as they arrive. An outage raises after them, so that a rerun asks for the rest alone."""
        calls = [self._call_for(row, seed) for row, seed in zip(rows, seeds, strict=True)]
        for index, result in self.connection.sweep(self.connection.answer, calls):
            if isinstance(result, Completion):
                _keep_extra_content(rows[index], result)
                yield self._as_answer(result, index)
            elif isinstance(result, TooLong):
                yield Answer(index, text=None)
            else:
                if not self._warned_of_failure:
                    warn(f"{self.name} is up, but fails on {rows[index].where or 'a prompt'} ({result}).")
                    self._warned_of_failure = True
                yield Answer(index, text="", failure=str(result))

    def ask(self, row: Row, seed: int, options: dict[str, Any]) -> Answer:
        """Return the answer to one row, or raise. `options` are further fields of the request. Any thread may call."""
        call = self._call_for(row, seed)
        call = replace(call, max_tokens=self.settings.max_new_tokens, options=call.options | options)
        return self._as_answer(self.connection.answer(call), index=0)

    def _call_for(self, row: Row, seed: int) -> ChatCall:
        """Return the call for a row. Every sampling setting is sent, since a server has defaults of its own."""
        settings = self.settings
        options: dict[str, Any] = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": seed % _SEED_LIMIT,
        }
        if settings.top_k:
            options["top_k"] = settings.top_k
        if row.tools:
            options["tools"] = [for_openai(tool) for tool in row.tools]
        if json_schema := self.target.response_format():
            options["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        messages = endpoint_messages(row, settings.system, self.target)
        _restore_extra_content(row, messages)
        return ChatCall(with_call_ids(messages), options=options)

    def _as_answer(self, completion: Completion, index: int) -> Answer:
        thinking = ""
        if self.thinks and completion.reasoning:
            thinking = f"<think>\n{completion.reasoning.strip()}\n</think>\n\n"
        return Answer(
            index=index,
            text=self.target.from_response(completion.text),
            cut_short=completion.cut_short,
            opened=thinking,
            refused=completion.refused,
            tokens=completion.tokens,
            seconds=completion.seconds,
        )


def endpoint_messages(row: Row, system: str | None, target: Target) -> list[Message]:
    """Return the messages that an endpoint is sent for a row. `system` is the user's own prompt for it, if any.

    Without one, the system message gives the labels or the schema, since a server may ignore or refuse
    `response_format`. A row's own system message comes first: it may be one that only a trained model understands.
    """
    instruction = _instruction_for(target)
    if system is None and instruction:
        own = [message["content"] for message in row.prompt[:1] if message["role"] == "system"]
        system = "\n\n".join([*own, instruction]).lstrip()
    return openai_messages(row, system)


def _instruction_for(target: Target) -> str:
    """Return the words that ask for a target's kind of answer, or an empty text if any answer will do."""
    if instruction := target.instruction():
        return instruction
    if target.choices:
        return "\n".join(["Answer with exactly one of these labels, and nothing else:", *target.choices])
    if target.json_schema is not None:
        schema = json.dumps(target.json_schema, ensure_ascii=False)
        return f"Answer with JSON that is valid under this schema, with no code fence and nothing else:\n{schema}"
    return ""


def _keep_extra_content(row: Row, completion: Completion) -> None:
    """Keep what an endpoint wants back with its tool calls, for the later turns of this episode.

    It goes in the episode's notes and not in its messages, so it is never trained on, hashed or sent to another side.
    """
    if row.notes is not None and any(completion.extra_content):
        turn = sum(message["role"] == "assistant" for message in row.prompt)
        row.notes.setdefault("extra_content", {})[turn] = completion.extra_content


def _restore_extra_content(row: Row, messages: list[Message]) -> None:
    """Give each tool call in `messages` the `extra_content` that it came with."""
    content_by_turn = (row.notes or {}).get("extra_content", {})
    assistant_messages = [message for message in messages if message["role"] == "assistant"]
    for turn, message in enumerate(assistant_messages):
        for call, extra_content in zip(message.get("tool_calls", ()), content_by_turn.get(turn, ()), strict=False):
            if extra_content:
                call["extra_content"] = extra_content


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Return the messages with a new id on each tool call, and with exactly one result for each id.

    Strict servers reject anything else, and Mistral wants ids of nine letters or digits. A call that has no result
    gets an empty one.
    """
    new_ids = (f"call{number:05d}" for number in count(1))
    output: list[Message] = []
    open_calls: dict[str, dict[str, Any]] = {}  # The calls that have no result yet, by their new ids.

    def close_open_calls() -> None:
        output.extend({"role": "tool", "content": "", "tool_call_id": call_id} for call_id in open_calls)
        open_calls.clear()

    for message in messages:
        if message["role"] == "tool" and open_calls:
            call_id = _id_of_answered_call(message, open_calls)
            del open_calls[call_id]
            output.append(message | {"tool_call_id": call_id})
        elif message["role"] == "tool":  # Its call, if any, was written as text.
            output.append({"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"})
        else:
            calls_by_id = {next(new_ids): call for call in message.get("tool_calls", ())}
            tool_calls = [call | {"id": call_id} for call_id, call in calls_by_id.items()]
            if tool_calls and not message["content"] and output and "tool_calls" in output[-1]:
                output[-1]["tool_calls"] += tool_calls  # These are parallel calls, stored as a message each.
            else:
                close_open_calls()
                output.append(message | {"tool_calls": tool_calls} if tool_calls else message)
            open_calls.update(calls_by_id)
    close_open_calls()
    return output


def _id_of_answered_call(result: Message, open_calls: dict[str, dict[str, Any]]) -> str:
    """Return the new id of a result's call: the one with its old id, else the first with its name, else the first."""
    for new_id, call in open_calls.items():
        if "id" in call and call["id"] == result.get("tool_call_id"):
            return new_id
    for new_id, call in open_calls.items():
        if call["function"]["name"] == result.get("name"):
            return new_id
    return next(iter(open_calls))
