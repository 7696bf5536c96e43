"""An agent's turns come from any contestant. A local model is shown only what fits its window."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.agent.profile import Decoding, Profile
from tiltyard.agent.settings import PlaySettings
from tiltyard.agent.turns.context_window import ContextWindow, opens_reasoning, without_reasoning
from tiltyard.core.hashing import digest
from tiltyard.data.rows import Row, as_prompt
from tiltyard.generation.contestant import Answer, Contestant
from tiltyard.generation.naming import kind_of, open_contestant
from tiltyard.generation.settings import AnswerSettings


class AgentContestant(Contestant):
    def __init__(self, name: str | Path, role: str, given: PlaySettings, decoding: Decoding, profile: Profile) -> None:
        chosen = {key: x for key, x in given.only(PlaySettings).part(AnswerSettings).items() if x is not None}
        self.settings = AnswerSettings.parse(decoding.part(Decoding) | chosen)
        pace = {key: x for key, x in given if key in ("concurrency", "retries", "timeout")}
        # The rules fault a turn without reasoning, so what a server keeps apart is put back.
        self.inner: Any = open_contestant(name, role, self.settings.model_copy(), thinks=True, **pace)
        self.name, self.kind, self.profile = self.inner.name, kind_of(name), profile

    @property
    def identity(self) -> str:
        own: str = self.inner.identity
        return own if self.kind == "function" else digest(own, self.settings.identity())

    @cached_property
    def _window(self) -> ContextWindow:
        return ContextWindow(self.inner.model.renderer, self.profile)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        if self.kind != "model":
            shown = [as_prompt(without_reasoning(row.messages)) for row in rows] if self.kind == "endpoint" else rows
            for said in self.inner.answer(shown, seeds):  # What an endpoint withheld is no empty turn of the model's.
                why = said.failure or "the endpoint refused the conversation" * said.refused
                yield replace(said, text=None, failure=why) if why else said
            return
        self.inner.settings.max_new_tokens = length = min(self.settings.max_new_tokens, self.inner.limit // 2)
        fitted = [self._window.fit(row.messages, self.inner.limit - length) or [] for row in rows]
        yield from (Answer(at, None) for at, talk in enumerate(fitted) if not talk)
        fitting, opened = [at for at, talk in enumerate(fitted) if talk], opens_reasoning(self._window.renderer)
        asked = [replace(as_prompt(fitted[at]), notes=rows[at].notes) for at in fitting]
        for said in self.inner.answer(asked, [seeds[at] for at in fitting]):
            yield replace(said, index=fitting[said.index], opened="<think>\n" * opened)

    def release(self) -> None:
        self.inner.release()
