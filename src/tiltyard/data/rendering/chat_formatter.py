"""From messages to text, through the chat template. This is the first half of rendering, before any token is made.

Special tokens in a message are escaped first (see `turn_markers.py`), so every text here may hold `ESCAPE`.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.data.images.image_tokens import ImageTokens, with_content_parts, with_longest_text
from tiltyard.data.rendering.template import apply, choose_template, keeps_tools
from tiltyard.data.rendering.template_check import TemplateCheck
from tiltyard.data.rendering.turn_markers import TurnMarkers
from tiltyard.data.rows.row import Message, Row, images_in, message_text, with_system
from tiltyard.data.settings import RenderSettings


@dataclass
class TurnText:
    """One answer of a conversation, as text in the chat template."""

    prompt: str
    """All that comes before the answer, from the start of the conversation."""
    answer: str
    """The answer, with its terminator."""


class ChatFormatter:
    """Writes conversations in one chat template, and checks that the template leaves nothing out.

    An argument called `where` is a row's file and line, for messages to the user.
    """

    image_tokens: ImageTokens
    """The tokens that stand for images. It is set through the renderer."""

    def __init__(
        self,
        tokenizer: Any,
        settings: RenderSettings,
        check: TemplateCheck,
        stop_ids: Collection[int],
        uses_tools: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.system = settings.system
        self._check = check
        self.template, self.template_with_system = choose_template(
            tokenizer, settings.chat_template, settings.system, uses_tools
        )
        # The built-in template for tools lists them in a system message.
        if self.system is not None or (uses_tools and not keeps_tools(tokenizer, self.template)):
            self.allow_system_messages()

        self.markers = TurnMarkers(tokenizer, self.template, extra_stop_ids=stop_ids)

    def prompt(self, messages: list[Message], tools: Any, where: str) -> str:
        """Return the text after which a model writes its answer to these messages."""
        messages = self._prepare_messages(messages, where)
        return self._apply_template(messages, self.markers.escape_tools(tools), where, add_generation_prompt=True)

    def conversation(self, messages: list[Message], tools: Any, where: str) -> str:
        """Return the text of a finished conversation, whose last message may be a model's own answer."""
        messages = self._prepare_messages(messages)
        return self._apply_template(messages, self.markers.escape_tools(tools), where, add_generation_prompt=False)

    def turns(self, row: Row) -> Iterator[TurnText]:
        """Yield the prompt and the answer of each turn that the row trains."""
        messages = self._prepare_messages(row.messages, row.where)
        tools = self.markers.escape_tools(row.tools)
        shift = len(messages) - len(row.messages)  # It is 1 where a system message was put in front.
        for index_in_row in row.answer_indices:
            index = index_in_row + shift
            prompt = self._apply_template(messages[:index], tools, row.where, add_generation_prompt=True)
            conversation = self._apply_template(messages[: index + 1], tools, row.where, add_generation_prompt=False)
            yield TurnText(prompt, self._answer_text(prompt, conversation, messages[index]))

    def _answer_text(self, prompt: str, conversation: str, message: Message) -> str:
        """Return the text to train after `prompt`, given the templated `conversation` that ends with `message`.

        That is the template's own wording of the turn, provided that it follows from the prompt and loses nothing.
        """
        body, stop_token = self.markers.split_answer(conversation[len(prompt) :])
        # A template may lay out the thinking block in its own way, so each part is looked for separately.
        reasoning = message.get("reasoning_content", "")
        parts = re.split("</?think>", reasoning + "</think>" + message["content"])
        if conversation.startswith(prompt) and all(part.strip() in body for part in parts):
            return body + stop_token
        return _answer_without_template(prompt, message) + self.markers.terminator

    def _prepare_messages(self, messages: list[Message], where: str = "") -> list[Message]:
        """Return the messages under the run's system message, with their special tokens escaped.

        Messages from the user's data, which have a `where`, are refused if they are already in the chat template.
        """
        if where:
            for message in messages:
                fault = self.markers.already_templated(message)
                if fault:
                    raise TiltyardError(
                        f"{where}: {fault}, which would be applied twice. Give the bare text, or messages."
                    )
        return [self.markers.escape_message(message) for message in with_system(messages, self.system)]

    def _apply_template(self, messages: list[Message], tools: Any, where: str, *, add_generation_prompt: bool) -> str:
        """Return the text of escaped messages, once it is checked that the template has left none out.

        The generation prompt is the text that opens the assistant's turn.
        """

        def render(conversation: list[Message]) -> str:
            return apply(
                self.tokenizer, self.template, list(map(with_content_parts, conversation)), tools, add_generation_prompt
            )

        where = where or "A prompt"
        has_images = bool(images_in(messages))
        if has_images:
            self.image_tokens.require_processor()
        if any(message["role"] == "system" for message in messages):
            self.allow_system_messages()
        try:
            text = render(messages)
        except Exception as error:
            raise TiltyardError(
                f"{where}: the chat template refuses this conversation ({first_line(error)}). "
                "Fix the row, or use --chat-template builtin."
            ) from error
        self._check.check_messages(list(map(with_longest_text, messages)), text, render, add_generation_prompt, where)
        if has_images:
            return self.image_tokens.expand_placeholders(text, messages, where)
        return text

    def allow_system_messages(self) -> None:
        """Switch to the template that shows system messages, if the model's own does not.

        This waits until it is needed, so that a run without system messages saves the model's template unchanged.
        """
        if self.template != self.template_with_system:
            say("The chat template has no system role, so a system message is put at the head of the user's turn.")
            self.template = self.template_with_system


def _answer_without_template(prompt: str, message: Message) -> str:
    """Return the text of an answer, with its reasoning and tool calls, for a template whose wording cannot be used."""
    answer = message_text(message)
    reasoning = message.get("reasoning_content", "")
    if reasoning:
        answer = f"<think>\n{reasoning}\n</think>\n\n{answer}"
    if not prompt.rstrip().endswith("<think>"):
        return answer
    # The prompt has opened a thinking block, so the answer must not open another, and must close this one.
    rest = answer.lstrip().removeprefix("<think>").lstrip("\n")
    if "</think>" in answer:
        return rest
    return f"\n</think>\n\n{rest}"
