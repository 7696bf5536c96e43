"""An OpenAI-compatible endpoint as a contestant, named as `URL#MODEL`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from tiltyard.contestants.contestant import Answer, Contestant, openai_messages
from tiltyard.contestants.endpoints.connection import Call, Connection
from tiltyard.contestants.endpoints.replies import Completion, TooLong
from tiltyard.contestants.endpoints.settings import EndpointSettings, is_address
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.tool_schemas import for_openai
from tiltyard.data.rows.row import Message, Row
from tiltyard.targets.target import FREE_TEXT, Target


class Endpoint(Contestant):
    """Each role has a key of its own, so that one provider never sees another's."""

    kind = "endpoint"

    def __init__(
        self,
        name: str,
        role: str,
        settings: AnswerSettings,
        target: Target | None = None,
        thinks: bool = False,
        **pace: Any,
    ) -> None:
        """With `thinks`, reasoning that the server keeps apart opens the answer. `pace` is for `EndpointSettings`."""
        url, _, model = name.partition("#")
        if not model or not is_address(url):  # The name is not quoted, since it may hold a password.
            raise TiltyardError(
                f"Name the {role}'s endpoint as URL#MODEL, such as http://localhost:8080/v1#my-model. "
                f"A key goes in TILTYARD_{role.upper()}_API_KEY."
            )
        self.name, self.settings, self.thinks, self._warned = name, settings, thinks, False
        self.target = target or FREE_TEXT
        where = {"base_url": url, "judge_model": model, "reply_tokens": settings.max_new_tokens}
        self.connection = Connection(EndpointSettings.parse(where | pace), role)
        self.connection.connect()  # A missing key is reported before the other side has played.

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Answers as they arrive. An outage raises after them, so that a rerun asks for the rest alone."""
        calls = [self._call(row, seed) for row, seed in zip(rows, seeds, strict=True)]
        for at, got in self.connection.sweep(self.connection.answer, calls):
            if isinstance(got, Completion):
                _keep_extra_content(rows[at], got)
                yield self._answer(at, got)
            elif isinstance(got, TooLong):
                yield Answer(at, None)
            else:
                if not self._warned:
                    warn(f"{self.name} is up, but fails on {rows[at].where or 'a prompt'} ({got}).")
                self._warned = True
                yield Answer(at, "", failure=str(got))

    def ask(self, row: Row, seed: int, options: dict[str, Any]) -> Answer:
        """One call, from any thread, with further fields for its request. It raises if there is no answer."""
        call = self._call(row, seed)
        call = replace(call, max_tokens=self.settings.max_new_tokens, options=call.options | options)
        return self._answer(0, self.connection.answer(call))

    def _answer(self, index: int, got: Completion) -> Answer:
        opened = f"<think>\n{got.reasoning.strip()}\n</think>\n\n" if self.thinks and got.reasoning else ""
        said = Answer(index, self.target.from_response(got.text), got.cut_short, opened, refused=got.refused)
        return replace(said, tokens=got.tokens, seconds=got.seconds)

    def _call(self, row: Row, seed: int) -> Call:
        """Every sampling setting is sent, since a server has defaults of its own."""
        own = self.settings
        options: dict[str, Any] = {"temperature": own.temperature, "top_p": own.top_p, "seed": seed % 2**31}
        if own.top_k:
            options["top_k"] = own.top_k
        if row.tools:
            options["tools"] = [for_openai(tool) for tool in row.tools]
        if shape := self.target.response_format():
            options["response_format"] = {"type": "json_schema", "json_schema": shape}
        messages = openai_messages(row, own.system)
        _restore_extra_content(row, messages)
        return Call(with_call_ids(messages), options=options)


def _keep_extra_content(row: Row, got: Completion) -> None:
    """Keep what an endpoint wants back with its tool calls, for the later turns of this episode.

    It goes in the episode's notes and not in its messages, so it is never trained on, hashed or sent to another side.
    """
    if row.notes is not None and any(got.extra_content):
        turn = sum(message["role"] == "assistant" for message in row.prompt)
        row.notes.setdefault("extra_content", {})[turn] = got.extra_content


def _restore_extra_content(row: Row, messages: list[Message]) -> None:
    """Give each tool call in `messages` the `extra_content` that it came with."""
    kept = (row.notes or {}).get("extra_content", {})
    for turn, message in enumerate(one for one in messages if one["role"] == "assistant"):
        for call, extra_content in zip(message.get("tool_calls", ()), kept.get(turn, ()), strict=False):
            if extra_content:
                call["extra_content"] = extra_content


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Strict servers want every tool call followed by one result with its id, and Mistral nine letters or digits.

    A result belongs to the call with its id, else to the first with its name, else to the first that is still open.
    """
    sent: list[Message] = []
    waiting: list[tuple[dict[str, Any], str]] = []
    ids = (f"call{number:05d}" for number in count(1))

    def close() -> None:
        sent.extend({"role": "tool", "content": "", "tool_call_id": name} for _, name in waiting)
        waiting.clear()

    for message in messages:
        if message["role"] == "tool" and waiting:
            by_id = (one for one in waiting if "id" in one[0] and one[0]["id"] == message.get("tool_call_id"))
            by_name = (one for one in waiting if one[0]["function"]["name"] == message.get("name"))
            waiting.remove(found := next(by_id, None) or next(by_name, waiting[0]))
            sent.append(message | {"tool_call_id": found[1]})
        elif message["role"] == "tool":  # Its call, if any, was written as text.
            sent.append({"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"})
        else:
            named = [(call, next(ids)) for call in message.get("tool_calls", ())]
            calls = [call | {"id": name} for call, name in named]
            if calls and not message["content"] and sent and "tool_calls" in sent[-1]:  # Parallel, a message each.
                sent[-1]["tool_calls"] += calls
            else:
                close()
                sent.append(message | {"tool_calls": calls} if calls else message)
            waiting += named
    close()
    return sent
