"""A contestant in the role of a coding agent.

Any contestant can write an agent's turns. A function is given the conversation as it was written, an endpoint is sent
it without the reasoning, and a local model is shown only what fits its context window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.agent.profile import Decoding, Profile
from tiltyard.agent.settings import PlaySettings
from tiltyard.agent.turns.context_window import ContextWindow, opens_reasoning, without_reasoning
from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.resolve import kind_of, open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.hashing import digest
from tiltyard.data.rows.row import Row, as_prompt

_CONNECTION_SETTINGS = ("concurrency", "retries", "timeout")


def answer_options(settings: PlaySettings) -> dict[str, Any]:
    """Return the command's settings for answering, without those that are left to the profile."""
    options = settings.only(PlaySettings).part(AnswerSettings)
    return {name: value for name, value in options.items() if value is not None}


class AgentContestant(Contestant):
    """Wraps the contestant that `name` stands for. It samples as `decoding` says, unless a flag says otherwise."""

    def __init__(
        self, name: str | Path, role: str, settings: PlaySettings, decoding: Decoding, profile: Profile
    ) -> None:
        self.settings = AnswerSettings.parse(decoding.part(Decoding) | answer_options(settings))
        connection = {key: value for key, value in settings if key in _CONNECTION_SETTINGS}
        # The rules fault a turn without reasoning, so what a server keeps apart is put back.
        self.inner: Any = open_contestant(name, role, self.settings.model_copy(), thinks=True, **connection)
        self.name = self.inner.name
        self.kind = kind_of(name)
        self.profile = profile

    @property
    def identity(self) -> str:
        """A hash of all that decides its answers. A function does not read the sampling settings."""
        inner_identity: str = self.inner.identity
        return inner_identity if self.kind == "function" else digest(inner_identity, self.settings.identity())

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Yield the next turn of each conversation."""
        if self.kind == "model":
            yield from self._answer_within_window(rows, seeds)
            return
        if self.kind == "endpoint":
            rows = [as_prompt(without_reasoning(row.messages)) for row in rows]
        for answer in self.inner.answer(rows, seeds):
            # What an endpoint withheld is a failure, and not an empty turn of the model's.
            if answer.failure or answer.refused:
                yield replace(answer, text=None, failure=answer.failure or "the endpoint refused the conversation")
            else:
                yield answer

    def release(self) -> None:
        """Free the wrapped contestant's memory."""
        self.inner.release()

    @cached_property
    def _window(self) -> ContextWindow:
        return ContextWindow(self.inner.model.renderer, self.profile)

    def _answer_within_window(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        """Yield a local model's turns. A conversation that cannot be made to fit gets an answer with no text."""
        max_new_tokens = min(self.settings.max_new_tokens, self.inner.limit // 2)
        self.inner.settings = self.inner.settings.changed(max_new_tokens=max_new_tokens)
        prompts = []
        row_indices = []
        too_long = []
        for index, row in enumerate(rows):
            if messages := self._window.fit(row.messages, self.inner.limit - max_new_tokens):
                prompts.append(replace(as_prompt(messages), notes=row.notes))
                row_indices.append(index)
            else:
                too_long.append(Answer(index, text=None))
        yield from too_long
        opening_tag = "<think>\n" if opens_reasoning(self._window.renderer) else ""
        for answer in self.inner.answer(prompts, [seeds[index] for index in row_indices]):
            yield replace(answer, index=row_indices[answer.index], opened=opening_tag)
