"""A language model on this machine, as a contestant.

A row's prompt is rendered to tokens, the sampler completes it, and the new tokens are decoded to an `Answer`. If the
target is a schema or tool calls, a grammar limits which tokens the sampler may draw.
"""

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

NO_LENGTH_LIMIT = 2**31
"""Stands in for a `--max-seq-len` that is not set."""
# So many tokens at the end of a prompt are searched for a thinking tag that the chat template opened.
_TAG_TOKENS = 32


class LocalModel(Contestant):
    """A language model that answers by sampling. Its parts are each loaded when they are first needed."""

    def __init__(
        self,
        source: ModelRef | LanguageModel,
        settings: AnswerSettings,
        tools: bool = False,
        target: Target | None = None,
        **sampling_options: Any,
    ) -> None:
        """`source` is a model to load, or one that is in memory already, as during training.

        `tools` says that rows will offer tools. `sampling_options` are the fields of `Sampling` that no setting gives.
        """
        self.source = source
        self.settings = settings
        self.tools = tools
        self.target = target or FREE_TEXT
        self.sampling_options = sampling_options
        self.name = source.name if isinstance(source, ModelRef) else "the model in memory"
        self._warnings = ReadReport()

    @property
    def identity(self) -> str:
        assert isinstance(self.source, ModelRef), "weights in memory may change at any time"
        return self.source.fingerprint

    @cached_property
    def renderer(self) -> Renderer:
        """Turns messages into this model's tokens. It loads no weights."""
        if not isinstance(self.source, ModelRef):
            return self.source.renderer
        return open_renderer(self.source, self.settings, self.settings.trust_remote_code, self.tools)

    @cached_property
    def model(self) -> LanguageModel:
        """The model with its weights."""
        if not isinstance(self.source, ModelRef):
            return self.source
        return open_model(self.source, self.renderer, self.settings)

    @cached_property
    def sampler(self) -> Sampler:
        """Generates tokens from the model, and keeps its cache from one call of `answer` to the next."""
        return Sampler(self.model)

    @cached_property
    def vocabulary(self) -> int:
        """The number of logits, which may differ from the tokenizer's number of tokens."""
        if not isinstance(self.source, ModelRef):
            return int(self.source.config.vocab_size)
        return embedding_rows(self.source, self.settings.trust_remote_code)

    @cached_property
    def masker(self) -> TokenMasker:
        """Makes the masks for constrained decoding. Keys keep a schema's order only if the model learnt that order."""
        if not isinstance(self.source, ModelRef):  # It is being trained, under any schema that it is given.
            return TokenMasker(self.renderer, self.vocabulary)
        trained_on = saved_target(self.source.folder).json_schema
        return TokenMasker(self.renderer, self.vocabulary, keeps_order=lambda schema: repr(schema) == repr(trained_on))

    @property
    def limit(self) -> int:
        """The model's context length in tokens, or `--max-seq-len` if that is less."""
        return min(context_length(self.model.config), self.settings.max_seq_len or NO_LENGTH_LIMIT)

    @property
    def sampling(self) -> Sampling:
        """The sampling settings of every request."""
        settings = self.settings
        return Sampling(
            settings.max_new_tokens,
            self.model.renderer.stop_ids,
            settings.temperature,
            settings.top_k,
            settings.top_p,
            **self.sampling_options,
        )

    def request(self, row: Row) -> Request:
        """Return the sampler's request for a row, still without its seed or its grammar."""
        prompt = self.model.renderer.prompt(row.prompt, row.tools, row.where)
        return Request(prompt, seed=0, sampling=self.sampling)

    def answer(self, rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[Answer]:
        limit = self.limit
        # A GRPO group holds the same row many times, and it is rendered only once.
        distinct_rows = {id(row): row for row in rows}
        rendered = {key: self._request_or_failure(row) for key, row in distinct_rows.items()}

        requests = []
        row_indices = []
        for index, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            request = rendered[id(row)]
            if isinstance(request, str):
                yield Answer(index, text=None, failure=request)
                continue
            request = self._constrained(replace(request, seed=seed), row)
            if len(request.prompt) >= limit:
                yield Answer(index, text=None)
                continue
            requests.append(request)
            row_indices.append(index)

        renderer = self.model.renderer
        with self.model.lockstep():
            for position, tokens in complete(self.sampler, requests):
                prompt = requests[position].prompt
                ids = [token.id for token in tokens]
                yield Answer(
                    index=row_indices[position],
                    text=renderer.decode(ids),
                    cut_short=ids[-1] not in renderer.stop_ids,
                    opened=opened_tag(renderer.detokenize(prompt[-_TAG_TOKENS:])),
                    branch=Branch.of(prompt, ids),
                    logprobs=[token.logprob for token in tokens],
                    entropy=sum(token.entropy for token in tokens),
                    tokens=(len(prompt), len(ids)),
                )

    def load(self) -> None:
        # Reading a cached property loads it.
        _ = self.model
        if self.target.json_schema or self.target.checks_calls:
            _ = self.masker.tokens

    @property
    def can_stay_loaded(self) -> bool:
        is_loaded = "model" in vars(self)
        return is_loaded and not self.model.route.lockstep and self.model.has_room_for_copies()

    def release(self) -> None:
        """Drop the model and its sampler's cache, so that the next answer comes from the weights as they are then."""
        for name in ("sampler", "model"):
            self.__dict__.pop(name, None)

    def _request_or_failure(self, row: Row) -> Request | str:
        """Return a row's request or, if the chat template refuses a later turn of an episode, the reason.

        What it refuses then is the model's own earlier answer, such as two calls at once. That ends only the episode.
        """
        try:
            request = self.request(row)
        except TiltyardError as error:
            if not row.notes:  # An episode's notes are empty until its first turn has been rendered.
                raise
            self._warnings.note("an episode ends where the template refuses its next turn.", row.where)
            return str(error)
        if row.notes is None:
            return request
        return replace(request, history=row.notes.setdefault("history", History()))

    def _constrained(self, request: Request, row: Row) -> Request:
        """Return the request with the token mask that the target needs for this row, if it needs one."""
        mask = None if self.target.is_free_text else self.masker.allowed(row, self.target)
        if not mask:
            return request
        return replace(request, prompt=[*request.prompt, *self.renderer.answer_prefix], allowed=mask)
