"""What a model is shown of a conversation, in training and in play alike.

Earlier turns lose their reasoning, whether or not the chat template would strip it. A prefix that is too long loses its
middle: the opening, with the task and the way to submit, always stays whole. So does the latest request, and the latest
edit is kept, since whether to submit depends on both.
"""

from functools import lru_cache
from itertools import pairwise

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import Turn, assistant_indices, bash, first_bash_block, opening_length
from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import clipped
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.row import Message

_MIN_MESSAGE_CHARS = 64
# A longer message that names a marker is a command's output, and not a request.
_MAX_REQUEST_CHARS = 2000


def opens_reasoning(renderer: Renderer) -> bool:
    """Return whether the chat template writes the opening think tag itself, so that a sampled turn lacks it."""
    return renderer.prompt_text([{"role": "user", "content": "q"}]).rstrip().endswith("<think>")


def without_reasoning(messages: list[Message]) -> list[Message]:
    """Return the role and text of each message, without the agent's reasoning unless that is all that a turn has."""
    stripped = []
    for message in messages:
        text = str(message["content"])
        if message["role"] == "assistant":
            text = Turn.parse(text).visible or text.replace("<think>", "")
        stripped.append({"role": message["role"], "content": text})
    return stripped


class ContextWindow:
    """Shortens conversations to fit one model's context, and counts those that it `shortened`."""

    def __init__(self, renderer: Renderer, profile: Profile) -> None:
        self.renderer = renderer
        self.any_marker = profile.any_marker
        self.shortened = 0
        self._count_tokens = lru_cache(maxsize=4096)(lambda text: len(renderer.document(text)))
        try:
            renderer.prompt([{"role": "user", "content": "a"}] * 2)
            self._roles_must_alternate = False
        except TiltyardError:
            self._roles_must_alternate = True

    def fit(self, messages: list[Message], limit: int) -> list[Message] | None:
        """Return the conversation in `limit` tokens, or None if even the opening and a clipped last turn are more."""
        messages = without_reasoning(messages)
        if self._estimate_tokens(messages) <= limit:
            whole = self._merge_repeated_roles(messages)
            if self._fits(whole, limit):
                return whole

        # Here a turn is one of the agent's messages with all that answers it.
        opening = messages[: opening_length(messages)]
        turns = [messages[start:end] for start, end in pairwise([*assistant_indices(messages), len(messages)])]
        requests = [index for index, turn in enumerate(turns) if any(map(self._is_request, turn))]
        edits = [index for index, turn in enumerate(turns) if turn_edits(turn[0]["content"])]
        always_kept = {*requests[-1:], *edits[-1:]}
        budget = limit - self._estimate_tokens(opening)

        # As a power of two, the length of a message is the same for neighbouring rows, which share a prefix tree.
        max_chars = 2 ** max(budget, 0).bit_length() // 2
        while turns and max_chars >= _MIN_MESSAGE_CHARS:
            clipped_turns = [[self._clip(message, max_chars) for message in turn] for turn in turns]
            for start in range(self._earliest_turn_within(clipped_turns, budget), len(turns)):
                kept = sorted(always_kept.union(range(start, len(turns))))
                head = _with_omission_note(opening) if len(kept) < len(turns) else opening
                tail = [message for index in kept for message in clipped_turns[index]]
                candidate = self._merge_repeated_roles(head + tail)
                if self._fits(candidate, limit):
                    self.shortened += 1
                    return candidate
            max_chars //= 2
        return None

    def _earliest_turn_within(self, turns: list[list[Message]], budget: int) -> int:
        """Return the first of the latest turns that are estimated to fit. The last turn is always among them."""
        first = len(turns) - 1
        remaining = budget - self._estimate_tokens(turns[first])
        while first > 0:
            remaining -= self._estimate_tokens(turns[first - 1])
            if remaining <= 0:
                break
            first -= 1
        return first

    def _estimate_tokens(self, messages: list[Message]) -> int:
        """Return the tokens of the messages' text. It leaves out the template's, so it is a little low."""
        return sum(self._count_tokens(message["content"]) for message in messages)

    def _fits(self, messages: list[Message], limit: int) -> bool:
        return len(self.renderer.prompt(messages)) <= limit

    def _is_request(self, message: Message) -> bool:
        text = message["content"]
        return message["role"] == "user" and len(text) < _MAX_REQUEST_CHARS and bool(self.any_marker.search(text))

    def _clip(self, message: Message, max_chars: int) -> Message:
        """Return a message cut to length. A turn loses its prose before any of its command."""
        text = message["content"]
        if len(text) <= max_chars or self._is_request(message):
            return message
        command = first_bash_block(text) if message["role"] == "assistant" else ""
        if command:
            return message | {"content": bash(clipped(command, 2 * max_chars))}
        return message | {"content": clipped(text, max_chars)}

    def _merge_repeated_roles(self, messages: list[Message]) -> list[Message]:
        """Join neighbouring messages of one role, for a template that refuses a request right after an observation."""
        merged: list[Message] = []
        for message in messages:
            if self._roles_must_alternate and merged and merged[-1]["role"] == message["role"]:
                merged[-1] = message | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
            else:
                merged.append(message)
        return merged


def _with_omission_note(opening: list[Message]) -> list[Message]:
    if not opening:
        return opening
    *earlier, last = opening
    return [*earlier, last | {"content": f"{last['content']}\n\n[Some earlier turns are left out.]"}]
