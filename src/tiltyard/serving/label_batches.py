"""Serve a model that picks labels. Its requests are batched so that a large one cannot keep a small one waiting.

Such a model is an encoder, a reward model, or a language model that scores each label. They differ only in which
prompts they can read, so each has a small subclass of `LabelBatcher`.
"""

import json
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.label_scoring import LabelPicker, LabelScoringModel
from tiltyard.contestants.reward_model import RewardContestant, shown_messages
from tiltyard.data.rows.row import Message, Row
from tiltyard.serving.choices import CHARACTERS_PER_TOKEN, Choice, decode_prompt_ids, logprob_entry, text_of, too_long
from tiltyard.serving.pending import PendingRequest, Piece
from tiltyard.serving.requests import TOKEN_IDS, ApiError, CompletionRequest
from tiltyard.targets.target import Target

BATCH_ROWS = 64
BATCH_CHARACTERS = 16_384
# An encoder reads a long text whole, while other requests wait. Up to this length, that takes a few seconds.
ENCODER_CHARACTERS = 65_536


@dataclass(eq=False)
class _LabelJob:
    """A request, with the rows that have no label yet."""

    pending: PendingRequest
    request: CompletionRequest
    waiting: deque[tuple[int, list[str]]]
    """Each row's index, and the texts that the model reads of it."""
    characters: int
    """The length of all those texts together."""


# Rows that are labelled together, each as its job and its index in that job's request.
_Batch = list[tuple[_LabelJob, int]]


class LabelBatcher(ABC):
    """Labels rows a small batch at a time. Only `prepare` may be called from outside the model's thread.

    The model reads at most `limit` tokens, whose ids are below `vocabulary`.
    """

    def __init__(self, contestant: LabelPicker, tokenizer: Any, limit: int, vocabulary: int) -> None:
        self._contestant = contestant
        self._tokenizer = tokenizer
        self._limit = limit
        self._vocabulary = vocabulary
        self._jobs: list[_LabelJob] = []
        self._steps = 0

    @property
    def unfinished_requests(self) -> list[PendingRequest]:
        """The requests that have been added, and still have rows to label."""
        return [job.pending for job in self._jobs]

    def prepare(self, request: CompletionRequest, pending: PendingRequest) -> _LabelJob:
        """Return the job for a request. A text that is far too long is refused before it is tokenised."""
        texts = [self._texts(row) for row in request.rows]
        sizes = [sum(map(len, row_texts)) for row_texts in texts]
        self._check_sizes(request.rows, sizes)
        return _LabelJob(pending, request, waiting=deque(enumerate(texts)), characters=sum(sizes))

    def add(self, job: _LabelJob) -> None:
        """Queue a job that `prepare` returned."""
        self._jobs.append(job)

    def step(self) -> None:
        """Label one batch, and send out its answers."""
        self._steps += 1
        if batch := self._take_batch():
            self._label(batch)
        self._jobs = [job for job in self._jobs if job.waiting and not job.pending.cancelled]

    @abstractmethod
    def _messages_read(self, row: Row) -> list[Message]:
        """Return the messages of a row that the model reads."""

    @abstractmethod
    def _check_sizes(self, rows: list[Row], sizes: list[int]) -> None:
        """Raise if a row is too long, given each one's number of characters."""

    def _texts(self, row: Row) -> list[str]:
        """Return what the model reads of a row. Token ids, written out, stand for a text of about their length."""
        if TOKEN_IDS in row.fields:
            return [str(row.fields[TOKEN_IDS])]
        return [text_of(message) for message in self._messages_read(row)]

    def _take_batch(self) -> _Batch:
        """Return the next rows to label.

        Every other batch starts with the smallest requests, and the rest with the oldest, so that neither starves.
        """
        jobs = sorted(self._jobs, key=lambda job: job.characters) if self._steps % 2 else self._jobs
        batch: _Batch = []
        seen: set[str] = set()
        characters = 0
        for job in jobs:
            while job.waiting and not job.pending.cancelled:
                index, texts = job.waiting[0]
                # A system prompt that rows share is computed once.
                unseen_texts = [text for text in texts[:-1] if text not in seen] + texts[-1:]
                characters += sum(map(len, unseen_texts))
                if batch and (len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS):
                    return batch
                seen.update(texts[:-1])
                job.waiting.popleft()
                batch.append((job, index))
        return batch

    def _label(self, batch: _Batch) -> None:
        """Score a batch's rows together, and send out each one's choices."""
        rows = [job.request.rows[index] for job, index in batch]
        try:
            for row in rows:
                if TOKEN_IDS in row.fields:
                    decode_prompt_ids(row, self._tokenizer, self._limit, self._vocabulary)
            scores, unfamiliar = self._contestant.marked_logits(rows)
            requests = [job.request for job, _ in batch]
            choices = list(map(self._choice, requests, rows, scores, unfamiliar))
        except Exception as error:
            self._fail_the_culprit(batch, error)
            return
        for (job, index), choice in zip(batch, choices, strict=True):
            copies = job.request.options.n  # A label is not sampled, so a row's choices are all the same.
            for choice_index in range(index * copies, (index + 1) * copies):
                job.pending.emit(Piece(replace(choice, index=choice_index), choice.text, last=True))

    def _choice(
        self, request: CompletionRequest, row: Row, scored: tuple[Tensor, int] | None, unfamiliar: bool
    ) -> Choice:
        """Return a row's answer, from what `LabelPicker.marked_logits` gave for it."""
        if scored is None:
            raise too_long(self._limit)
        logits, prompt_tokens = scored
        prediction = self._contestant.head.decode(logits, row, request.alternatives or 1)
        ranked = [logprob_entry(label.encode(), logprob) for label, logprob in prediction.alternatives]
        return Choice(
            index=0,
            prompt_tokens=prompt_tokens,
            text=formatted_label(prediction.answer, row, self._contestant.target, request),
            completion_tokens=self._contestant.answer_token_count(prediction.answer) or 1,
            logprobs=[best | {"top_logprobs": ranked[: request.alternatives or 0]} for best in ranked[:1]],
            confidence=prediction.confidence,
            truncated=self._contestant.truncates(row),
            unfamiliar=unfamiliar,
            finish_reason="stop",
        )

    def _fail_the_culprit(self, batch: _Batch, error: Exception) -> None:
        """Fail only the request that is at fault, by labelling each one's rows apart."""
        jobs = list(dict.fromkeys(job for job, _ in batch))
        if len(jobs) == 1:
            jobs[0].pending.fail(error)
            return
        for job in jobs:
            self._label([(owner, index) for owner, index in batch if owner is job])


class EncoderBatcher(LabelBatcher):
    """Serves an encoder, which reads no system prompt, and a long text in windows."""

    def __init__(self, contestant: EncoderModel) -> None:
        tokenizer = contestant.renderer.tokenizer
        super().__init__(contestant, tokenizer, contestant.renderer.limit, vocabulary=len(tokenizer))

    def _messages_read(self, row: Row) -> list[Message]:
        return [message for message in row.prompt if message["role"] != "system"]

    def _check_sizes(self, rows: list[Row], sizes: list[int]) -> None:
        most = max(ENCODER_CHARACTERS, CHARACTERS_PER_TOKEN * self._limit)
        if max(sizes) > most:
            message = f"The text is over the limit of {most:,} characters. Send it in parts."
            raise ApiError(message, code="context_length_exceeded", param="messages")


class LabelScoringBatcher(LabelBatcher):
    """Serves a language model that scores labels, in whose context the whole prompt must fit."""

    def __init__(self, contestant: LabelScoringModel) -> None:
        self._renderer = contestant.renderer
        tokenizer = contestant.renderer.tokenizer
        super().__init__(contestant, tokenizer, contestant.limit, vocabulary=min(contestant.vocabulary, len(tokenizer)))

    def _messages_read(self, row: Row) -> list[Message]:
        return row.prompt

    def _check_sizes(self, rows: list[Row], sizes: list[int]) -> None:
        if max(sizes) > CHARACTERS_PER_TOKEN * self._limit:
            raise too_long(self._limit)
        # Tokenising here spares the model's thread a long prompt that turns out not to fit.
        for row, size in zip(rows, sizes, strict=True):
            if size > BATCH_CHARACTERS and len(self._renderer.prompt(row.prompt, row.tools, row.where)) > self._limit:
                raise too_long(self._limit)


class RewardBatcher(LabelBatcher):
    """Serves a reward model, which reads the answer that a conversation ends with too."""

    def __init__(self, contestant: RewardContestant) -> None:
        tokenizer = contestant.model.renderer.tokenizer
        super().__init__(contestant, tokenizer, contestant.model.limit, vocabulary=len(tokenizer))

    def _messages_read(self, row: Row) -> list[Message]:
        return shown_messages(row)

    def _check_sizes(self, rows: list[Row], sizes: list[int]) -> None:
        if max(sizes) > CHARACTERS_PER_TOKEN * self._limit:
            raise too_long(self._limit)


def formatted_label(label: str, row: Row, target: Target, request: CompletionRequest) -> str:
    """Return a label as the request wants it. Under a `response_format`, it is the one field of an object."""
    if request.must_call:
        raise ApiError("This model picks a label, and cannot call a tool.", param="tool_choice")
    if not request.answer_format:
        return target.served(label, row)
    checker = request.answer_format.checker
    if label.startswith("{") and checker.fits(label):  # The model learnt whole objects as its labels.
        return label
    key = next(iter(checker.schema.get("properties", ())), "label")
    for value in ({key: target.value(label, row)}, target.value(label, row)):
        text = json.dumps(_within(value, checker.schema), ensure_ascii=False)
        if checker.fits(text):
            return text
    raise ApiError(f"This model picks a label, and the schema does not allow {label!r}.", param="response_format")


def _within(value: Any, schema: Any) -> Any:
    """Return a value without the keys that a schema forbids, such as the offsets of spans."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_within(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    listed = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False
    return {key: _within(item, listed.get(key)) for key, item in value.items() if key in listed or not is_closed}
