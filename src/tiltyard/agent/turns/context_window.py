"""What a model is shown of a conversation, in training and in play alike.

Earlier turns lose their reasoning, whether or not the chat template would strip it. A prefix that is too long loses its
middle: the opening, with the task and the way to submit, always stays whole. So does the latest request, and the latest
edit is kept, since whether to submit depends on both.
"""

from functools import lru_cache
from itertools import pairwise

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import Turn, bash, first_bash_block, opening_length
from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import clipped
from tiltyard.data.render import Renderer
from tiltyard.data.rows import Message

_SHORTEST = 64


def opens_reasoning(renderer: Renderer) -> bool:
    """Whether the template writes the opening think tag itself, so that a sampled turn lacks it."""
    return renderer.prompt_text([{"role": "user", "content": "q"}]).rstrip().endswith("<think>")


class ContextWindow:
    def __init__(self, renderer: Renderer, profile: Profile) -> None:
        self.renderer, self.marker = renderer, profile.any_marker
        self.shortened = 0
        self.tokens = lru_cache(4096)(lambda text: len(renderer.document(text)))
        try:
            renderer.prompt([{"role": "user", "content": "a"}] * 2)
            self.alternates = False
        except TiltyardError:
            self.alternates = True

    def fit(self, messages: list[Message], limit: int) -> list[Message] | None:
        """None where even the opening and a clipped last turn do not fit in `limit` tokens."""
        shown = without_reasoning(messages)
        if self._cost(shown) <= limit and self._fits(whole := self._joined(shown), limit):
            return whole
        starts = [at for at, message in enumerate(shown) if message["role"] == "assistant"]
        head, turns = shown[: opening_length(shown)], [shown[at:end] for at, end in pairwise([*starts, len(shown)])]
        asked = [at for at, turn in enumerate(turns) if any(map(self._is_request, turn))][-1:]
        edited = [at for at, turn in enumerate(turns) if turn_edits(turn[0]["content"])][-1:]
        room = limit - self._cost(head)
        # The most characters in a message. As a power of two it is the same for neighbouring rows, which share a tree.
        size = 2 ** max(room, 0).bit_length() // 2
        while turns and size >= _SHORTEST:
            cut = [[self._clip(message, size) for message in turn] for turn in turns]
            first, left = len(cut) - 1, room - self._cost(cut[-1])
            while first and (left := left - self._cost(cut[first - 1])) > 0:
                first -= 1
            for start in range(first, len(cut)):
                kept = sorted({*asked, *edited, *range(start, len(cut))})
                fitted = self._joined(_noted(head, len(cut) - len(kept)) + [one for at in kept for one in cut[at]])
                if self._fits(fitted, limit):
                    self.shortened += 1
                    return fitted
            size //= 2
        return None

    def _cost(self, messages: list[Message]) -> int:
        """Without the template's own tokens, so a little low."""
        return sum(self.tokens(message["content"]) for message in messages)

    def _fits(self, messages: list[Message], limit: int) -> bool:
        return len(self.renderer.prompt(messages)) <= limit

    def _is_request(self, message: Message) -> bool:
        return (
            message["role"] == "user"
            and len(message["content"]) < 2000
            and bool(self.marker.search(message["content"]))
        )

    def _clip(self, message: Message, size: int) -> Message:
        """A turn loses its prose before any of its command."""
        text = message["content"]
        if len(text) <= size or self._is_request(message):
            return message
        command = first_bash_block(text) if message["role"] == "assistant" else ""
        return message | {"content": bash(clipped(command, 2 * size)) if command else clipped(text, size)}

    def _joined(self, messages: list[Message]) -> list[Message]:
        """Some templates refuse a request that directly follows an observation."""
        joined: list[Message] = []
        for message in messages:
            if self.alternates and joined and joined[-1]["role"] == message["role"]:
                message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
            joined.append(message)
        return joined


def without_reasoning(messages: list[Message]) -> list[Message]:
    def shown(role: str, text: str) -> str:
        return Turn.of(text).visible or text.replace("<think>", "") if role == "assistant" else text

    return [{"role": one["role"], "content": shown(one["role"], str(one["content"]))} for one in messages]


def _noted(head: list[Message], left_out: int) -> list[Message]:
    if not left_out or not head:
        return head
    return [*head[:-1], head[-1] | {"content": f"{head[-1]['content']}\n\n[Some earlier turns are left out.]"}]
