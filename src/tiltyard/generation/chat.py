"""`tiltyard chat`: a conversation with one model, or with two that are asked the same things.

Each message starts an episode for each model. A local model streams its answer as it writes. With `--environment` or
`--tools`, one environment lasts for the whole conversation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.contestants.contestant import Answer, Contestant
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
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.targets.choose import requested_target
from tiltyard.targets.target import Target


@dataclass
class ChatReply:
    """One model's reply to a message."""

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
    """A conversation with one or two models, its sides. Each remembers its own answers, and never sees the other's."""

    def __init__(self, settings: ChatSettings) -> None:
        names = {"model": settings.model, "against": settings.against}
        name_by_role = {role: str(name) for role, name in names.items() if name}
        self.names = list(name_by_role.values())
        self._seed = settings.seed
        self._message_count = 0
        target = requested_target(settings)
        self._environment_factory = EnvironmentFactory(settings)
        uses_tools = bool(self._environment_factory.schemas or (target and target.checks_calls))

        # Each of these lists has an entry for each side, but `_environments` is empty if the settings name none.
        self._sides = [open_contestant(name, role, settings, uses_tools, target) for role, name in name_by_role.items()]
        self._histories: list[list[Message]] = []
        self._environments: list[_ConversationEnvironment] = []
        for index, side in enumerate(self._sides):
            if (
                type(side) is LocalModel and not settings.has_environment
            ):  # Its subclass that scores labels writes no text.
                self._sides[index] = _StreamingModel(self.names[index], settings, side.target)
        self.clear()

    def ask(
        self, message: str, on_text: Callable[[int, str], None] = lambda side, text: None, images: Sequence[Any] = ()
    ) -> list[ChatReply]:
        """Return each model's reply. As they are written, `on_text` gets a model's index and each new piece of text."""
        new_messages = _user_messages(message, images)
        conversations = [history + new_messages for history in self._histories]
        # A message that is too long for either side raises here, before the other has answered it.
        for index, side in enumerate(self._sides):
            if isinstance(side, _StreamingModel):
                conversations[index] = side.truncated(conversations[index])
                side.start_stream(partial(on_text, index))

        self._message_count += 1
        replies = []
        histories = []
        for index, side in enumerate(self._sides):
            answer, conversation = self._answer(index, conversations[index], partial(on_text, index))
            assert answer.text is not None
            if _is_remembered(side, answer):
                histories.append([*conversation, {"role": "assistant", "content": answer.text}])
            else:
                histories.append(self._histories[index])
            reply = ChatReply(self.names[index], answer.text, answer.cut_short, answer.refused, answer.confidence)
            replies.append(reply)
        self._histories = histories  # This comes last, so that after an error neither side remembers the message.
        return replies

    def clear(self) -> None:
        """Forget the conversation."""
        self._histories = [[] for _ in self._sides]
        for environment in self._environments:
            environment.end_conversation()
        factory = self._environment_factory
        if factory:
            salt = (self._seed, self._message_count)
            self._environments = [_ConversationEnvironment(factory.new(Row(), salt)) for _ in self._sides]

    def _answer(
        self, index: int, conversation: list[Message], on_text: Callable[[str], None]
    ) -> tuple[Answer, list[Message]]:
        """Play one side's episode, and pass its text to `on_text`.

        Return its final answer, and the conversation up to that answer, with any tool calls and their results.
        """
        side = self._sides[index]
        seeds = [(self._seed, self._message_count)]
        environments = self._environments[index : index + 1]
        [episode] = play(side, [as_prompt(conversation)], seeds, environments)
        answer = episode.answers[-1]

        # If the episode ran out of turns, it has no final answer: every message is a call or a result. The count is
        # taken out, because the environment and its counts last into the next episode.
        has_final_answer = bool(episode.messages) and not episode.counts.pop(OUT_OF_TURNS, 0)
        tool_messages = episode.messages[:-1] if has_final_answer else episode.messages
        if environments:
            conversation = episode.row.prompt + tool_messages
        for message in tool_messages:
            on_text(f"[{message['role']}] {message_text(message)}\n")

        if answer.text is None:
            raise TiltyardError(f"The conversation is too long for {side.name}. Clear it, or shorten the message.")
        if answer.failure:
            raise TiltyardError(f"{side.name} gave no answer. Send the message again, or reword it.")
        if not has_final_answer and not answer.refused:
            warn(f"{side.name} was still calling tools when it ran out of turns. Raise --max-turns.")
            return replace(answer, text=""), conversation

        already_streamed = side.streamed_characters if isinstance(side, _StreamingModel) else 0
        if rest := answer.text[already_streamed:]:
            on_text(rest)
        if answer.refused:
            warn(f"{side.name} refused the message, and will not remember it.")
        return answer, conversation


def _user_messages(text: str, images: Sequence[Any]) -> list[Message]:
    """Return a list that holds the user's message, with its images attached."""
    try:
        row = Row(messages=[{"role": "user", "content": as_text(text)}])
        Attacher(files=True).attach(row, [images] if isinstance(images, str | Path) else list(images))
    except BadRow as error:
        raise TiltyardError(f"The message is not valid: {error}") from error
    return row.messages


def _is_remembered(side: Contestant, answer: Answer) -> bool:
    """Return whether an answer, and the message that it answers, stay in a side's history."""
    if answer.refused:  # A filter would stop every later message too, if this one stayed.
        return False
    # Strict servers reject an empty turn, which a model leaves when it spends all its tokens on reasoning.
    if isinstance(side, Endpoint) and not (answer.text or "").strip():
        return False
    return not side.target.classifies  # A classifier labels each text alone.


class _ConversationEnvironment(Environment):
    """Keeps one environment open for a whole conversation, though each message starts a new episode."""

    def __init__(self, inner: Environment) -> None:
        self.inner = inner
        self.max_turns = inner.max_turns
        self.first_row: Row | None = None

    def reset(self, row: Row) -> Row:
        if self.first_row is not None:
            return replace(row, tools=self.first_row.tools)
        self.first_row = self.inner.reset(replace(row, where="The chat", fields={"prompt": row.messages}))
        return self.first_row

    def read(self, said: Answer) -> Message:
        return self.inner.read(said)

    def step(self, answer: Answer) -> list[Message] | None:
        return self.inner.step(answer)

    def end_conversation(self) -> None:
        """Close the inner environment, which `close` leaves open at the end of each episode."""
        if self.first_row is not None:
            self.inner.close()


class _StreamingModel(LocalModel):
    """A local model that passes on its text as it writes. A base model continues the last message as plain text."""

    def __init__(self, name: str, settings: ChatSettings, target: Target) -> None:
        source = locate(name)
        asked_for_chat = settings.chat_template or settings.system is not None
        self.is_chat_model = bool(asked_for_chat or load_tokenizer(source, settings.trust_remote_code).chat_template)
        if not self.is_chat_model:
            say(f"{name} has no chat template, so it continues what you type. --chat-template builtin gives it one.")
            # The template is never used. Naming it keeps the renderer from announcing that it has chosen one.
            settings = settings.model_copy(update={"chat_template": "builtin"})
        super().__init__(source, settings, target=target)
        self.name = name
        self.renderer = self.model.renderer

    def start_stream(self, on_text: Callable[[str], None]) -> None:
        """Have `on_text` called with each new piece of the next answer."""
        self._on_text = on_text
        self.streamed_characters = 0

    def truncated(self, conversation: list[Message]) -> list[Message]:
        """Return as many of the latest messages as leave room for an answer."""
        limit = self.limit
        room_for_answer = min(self.settings.max_new_tokens, limit // 2)
        kept = conversation if self.is_chat_model else conversation[-1:]
        length = len(self._prompt_tokens(kept))
        while length + room_for_answer > limit and len(kept) > 1:
            kept = kept[2:]  # Drop the oldest message and its answer.
            length = len(self._prompt_tokens(kept))
        if length >= limit:
            raise TiltyardError(f"The message takes {length:,} tokens, and {self.name} reads {limit:,}. Shorten it.")
        if self.is_chat_model and len(kept) < len(conversation):
            say(f"{self.name} has forgotten the oldest turns, to stay within {limit:,} tokens.")
        return kept

    def request(self, row: Row) -> Request:
        prompt = self._prompt_tokens(row.messages)
        answer_ids: list[int] = []

        def stream(token: int) -> None:
            answer_ids.append(token)
            # A token may end inside a character, which then waits for the next token.
            text = self.renderer.decode(answer_ids).rstrip("\N{REPLACEMENT CHARACTER}")
            if piece := text[self.streamed_characters :]:
                self.streamed_characters += len(piece)
                self._on_text(piece)

        max_new_tokens = min(self.settings.max_new_tokens, self.limit - len(prompt))
        sampling = replace(self.sampling, max_new_tokens=max_new_tokens)
        return Request(prompt, seed=0, sampling=sampling, on_token=stream)

    def _prompt_tokens(self, conversation: list[Message]) -> list[int]:
        if self.is_chat_model:
            return self.renderer.prompt(conversation)
        return self.renderer.text_prompt(conversation[-1]["content"])
