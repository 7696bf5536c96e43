"""A model on this machine, as a contestant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.contestants.grammar.masker import TokenMasker
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.contestants.thinking import opened_tag
from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_model, open_renderer
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.prefix_cache import History
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.models.load import context_length, embedding_rows
from tiltyard.models.locate import ModelRef
from tiltyard.targets.choose import saved_target
from tiltyard.targets.target import FREE_TEXT, Target

_TAG_TOKENS = 32


class LocalModel(Contestant):
    """`source` is loaded when it is first needed, unless it is in memory already. `extra` is the rest of `Sampling`."""

    def __init__(
        self,
        source: ModelRef | LanguageModel,
        settings: AnswerSettings,
        tools: bool = False,
        target: Target | None = None,
        **extra: Any,
    ) -> None:
        self.target = target or FREE_TEXT
        self.source, self.settings, self.tools, self.extra = source, settings, tools, extra
        self._notes = ReadReport()
        self.name = source.name if isinstance(source, ModelRef) else "the model in memory"

    @property
    def identity(self) -> str:
        assert isinstance(self.source, ModelRef), "weights in memory may change at any time"
        return self.source.fingerprint

    @cached_property
    def renderer(self) -> Renderer:
        """It needs no weights."""
        if not isinstance(self.source, ModelRef):
            return self.source.renderer
        return open_renderer(self.source, self.settings, self.settings.trust_remote_code, self.tools)

    @cached_property
    def model(self) -> LanguageModel:
        own = self.source
        return open_model(own, self.renderer, self.settings) if isinstance(own, ModelRef) else own

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model)

    @cached_property
    def vocabulary(self) -> int:
        own, trusted = self.source, self.settings.trust_remote_code
        return embedding_rows(own, trusted) if isinstance(own, ModelRef) else int(own.config.vocab_size)

    @cached_property
    def masker(self) -> TokenMasker:
        if not isinstance(self.source, ModelRef):  # It is being trained, under any schema that it is given.
            return TokenMasker(self.renderer, self.vocabulary)
        trained_on = saved_target(self.source.folder).json_schema
        return TokenMasker(self.renderer, self.vocabulary, keeps_order=lambda schema: repr(schema) == repr(trained_on))

    @property
    def limit(self) -> int:
        return min(context_length(self.model.config), self.settings.max_seq_len or 2**31)

    @property
    def sampling(self) -> Sampling:
        own, stops = self.settings, self.model.renderer.stop_ids
        return Sampling(own.max_new_tokens, stops, own.temperature, own.top_k, own.top_p, **self.extra)

    def request(self, row: Row) -> Request:
        return Request(self.model.renderer.prompt(row.prompt, row.tools, row.where), 0, self.sampling)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        renderer, limit = self.model.renderer, self.limit
        once = {
            key: self._rendered(row) for key, row in {id(row): row for row in rows}.items()
        }  # A group repeats a row.
        requests = {}
        for index, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            if isinstance(made := once[id(row)], str):
                yield Answer(index, None, failure=made)
            elif len((request := self._guided(replace(made, seed=seed), row)).prompt) >= limit:
                yield Answer(index, None)
            else:
                requests[index] = request
        fitting = list(requests)
        with self.model.in_step():
            for at, tokens in complete(self.sampler, [requests[index] for index in fitting]):
                prompt, ids = requests[fitting[at]].prompt, [token.id for token in tokens]
                opened, cut_short = opened_tag(renderer.spell(prompt[-_TAG_TOKENS:])), ids[-1] not in renderer.stop_ids
                measured = [token.logprob for token in tokens], sum(token.entropy for token in tokens)
                said = Answer(fitting[at], renderer.decode(ids), cut_short, opened, Branch.of(prompt, ids), *measured)
                yield replace(said, tokens=(len(prompt), len(ids)))

    def load(self) -> None:
        self.model  # noqa: B018
        if self.target.json_schema or self.target.checks_calls:
            self.masker.tokens  # noqa: B018

    @property
    def leaves_room(self) -> bool:
        return "model" in vars(self) and not self.model.route.lockstep and self.model.has_room_for_copies()

    def release(self) -> None:
        """The sampler goes too, so the next answer comes from the weights as they are then."""
        for name in ("sampler", "model"):
            self.__dict__.pop(name, None)

    def _rendered(self, row: Row) -> Request | str:
        """Or why not, where the model's own earlier turn is what the template refuses, as some do two calls at once."""
        try:
            request = self.request(row)
        except TiltyardError as error:
            if not row.notes:
                raise
            self._notes.note("an episode ends where the template refuses its next turn.", row.where)
            return str(error)
        return request if row.notes is None else replace(request, history=row.notes.setdefault("history", History()))

    def _guided(self, request: Request, row: Row) -> Request:
        allowed = None if self.target.is_free_text else self.masker.allowed(row, self.target)
        if not allowed:
            return request
        return replace(request, prompt=[*request.prompt, *self.renderer.lead_in], allowed=allowed)
