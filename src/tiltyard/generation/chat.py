"""A conversation with one model, or with two that are asked the same things."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.endpoints.endpoint import Endpoint
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import ChatSettings
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.attachments import Attacher
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.row import Message, Row, as_prompt, message_text
from tiltyard.engine.sampling.request import Request
from tiltyard.environments.episodes import OUT_OF_TURNS, Environment, play
from tiltyard.environments.factory import Environments
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.targets.choose import requested_target
from tiltyard.targets.target import Target


@dataclass
class ChatReply:
    model: str
    text: str
    cut_short: bool
    refused: bool = False
    """An endpoint declined the message. It and the reply are then left out of that conversation."""
    confidence: float | None = None
    """The probability of a label."""


def chat(model: str | Path, **options: Any) -> "Chat":
    """Load a model to talk to, and a second as `against`. Options are `tiltyard chat`'s flags."""
    return Chat(ChatSettings.parse({"model": model, **options}))


class Chat:
    """Each model remembers its own answers, and never sees the other's."""

    _histories: list[list[Message]]

    def __init__(self, settings: ChatSettings) -> None:
        named = {role: str(name) for role in ("model", "against") if (name := getattr(settings, role))}
        self.names, self._seed, self._asked = list(named.values()), settings.seed, 0
        asked = requested_target(settings)
        self._environments, self._open = Environments(settings), list[_Lasting]()
        tools = bool(self._environments.schemas or (asked and asked.checks_calls))
        sides = [open_contestant(name, role, settings, tools, asked) for role, name in named.items()]
        self._sides = [
            _Streaming(name, settings, side.target) if type(side) is LocalModel and not settings.plays else side
            for name, side in zip(self.names, sides, strict=True)
        ]
        self.clear()

    def ask(
        self, message: str, on_text: Callable[[int, str], None] = lambda side, text: None, images: Sequence[Any] = ()
    ) -> list[ChatReply]:
        """Each model's reply. As they are written, `on_text` gets a model's index and each new piece of its text."""
        try:
            asked = Row(messages=[{"role": "user", "content": as_text(message)}])
            Attacher(files=True).attach(asked, [images] if isinstance(images, str | Path) else list(images))
        except BadRow as error:
            raise TiltyardError(f"The message is not valid: {error}") from error
        talks = [history + asked.messages for history in self._histories]
        for at, side in enumerate(self._sides):  # If either refuses it, neither hears it.
            if isinstance(side, _Streaming):
                talks[at], side.on_text, side.shown = side.fitted(talks[at]), partial(on_text, at), 0
        self._asked, replies, histories = self._asked + 1, [], []
        for at, (side, talk) in enumerate(zip(self._sides, talks, strict=True)):
            (episode,) = play(side, [as_prompt(talk)], [(self._seed, self._asked)], self._open[at : at + 1])
            # Of an episode that ran out of turns, every message is a call or a result.
            said, ended = episode.answers[-1], episode.messages[-1:] and not episode.counts.pop(OUT_OF_TURNS, 0)
            between = episode.messages[:-1] if ended else episode.messages
            talk = episode.row.prompt + between if self._open else talk
            for one in between:
                on_text(at, f"[{one['role']}] {message_text(one)}\n")
            if said.text is None:
                raise TiltyardError(f"The conversation is too long for {side.name}. Clear it, or shorten the message.")
            if said.failure:
                raise TiltyardError(f"{side.name} gave no answer. Send the message again, or reword it.")
            if not (ended or said.refused):
                warn(f"{side.name} was still calling tools when it ran out of turns. Raise --max-turns.")
                said = replace(said, text="")
            assert said.text is not None
            if rest := said.text[side.shown if isinstance(side, _Streaming) else 0 :]:
                on_text(at, rest)
            if said.refused:  # A filter would stop every later message too, if this one stayed.
                warn(f"{side.name} refused the message, and will not remember it.")
            # Strict servers reject an empty turn, which a model leaves when it spends all its tokens on reasoning.
            kept = not said.refused and (said.text.strip() or not isinstance(side, Endpoint))
            kept = kept and not side.target.classifies  # Each text is labelled alone.
            histories.append([*talk, {"role": "assistant", "content": said.text}] if kept else self._histories[at])
            replies.append(ChatReply(self.names[at], said.text, said.cut_short, said.refused, said.confidence))
        self._histories = histories  # After an error, neither side has heard the message.
        return replies

    def clear(self) -> None:
        """Forget the conversation."""
        self._histories = [[] for _ in self._sides]
        for one in self._open:
            one.end()
        self._open = [
            _Lasting(self._environments.new(Row(), (self._seed, self._asked)))
            for _ in self._sides
            if self._environments
        ]


class _Lasting(Environment):
    """One environment for a whole conversation, in which each message starts an episode."""

    def __init__(self, inner: Environment) -> None:
        self.inner, self.max_turns, self.first = inner, inner.max_turns, list[Row]()

    def reset(self, row: Row) -> Row:
        if self.first:
            return replace(row, tools=self.first[0].tools)
        self.first.append(self.inner.reset(replace(row, where="The chat", fields={"prompt": row.messages})))
        return self.first[0]

    def read(self, said: Answer) -> Message:
        return self.inner.read(said)

    def step(self, said: Answer) -> list[Message] | None:
        return self.inner.step(said)

    def end(self) -> None:
        if self.first:
            self.inner.close()


class _Streaming(LocalModel):
    on_text: Callable[[str], None]
    shown = 0

    def __init__(self, name: str, settings: ChatSettings, target: Target) -> None:
        found, told = locate(name), settings.chat_template or settings.system is not None
        self.talks = bool(told or load_tokenizer(found, settings.trust_remote_code).chat_template)
        if not self.talks:
            say(f"{name} has no chat template, so it continues what you type. --chat-template builtin gives it one.")
            settings = settings.model_copy(update={"chat_template": "builtin"})  # Unused, and so not announced.
        super().__init__(found, settings, target=target)
        self.name, self.renderer = name, self.model.renderer

    def fitted(self, talk: list[Message]) -> list[Message]:
        """The latest messages that leave room for an answer."""
        kept, limit = talk if self.talks else talk[-1:], self.limit
        while (size := len(self._tokens(kept))) + min(self.settings.max_new_tokens, limit // 2) > limit and kept[1:]:
            kept = kept[2:]
        if size >= limit:
            raise TiltyardError(f"The message takes {size:,} tokens, and {self.name} reads {limit:,}. Shorten it.")
        if self.talks and len(kept) < len(talk):
            say(f"{self.name} has forgotten the oldest turns, to stay within {limit:,} tokens.")
        return kept

    def request(self, row: Row) -> Request:
        prompt, ids = self._tokens(row.messages), list[int]()

        def stream(token: int) -> None:
            ids.append(token)
            # A token may end inside a character, which then waits for the next.
            if piece := self.renderer.decode(ids).rstrip("\ufffd")[self.shown :]:
                self.shown += len(piece)
                self.on_text(piece)

        length = min(self.settings.max_new_tokens, self.limit - len(prompt))
        return Request(prompt, 0, replace(self.sampling, max_new_tokens=length), on_token=stream)

    def _tokens(self, talk: list[Message]) -> list[int]:
        return self.renderer.prompt(talk) if self.talks else self.renderer.opening(talk[-1]["content"])
