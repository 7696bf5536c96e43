"""Batch the requests to a model that picks labels, so that a large one cannot keep a small one waiting."""

from collections import deque
from dataclasses import dataclass, replace

from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.label_scoring import LabelPicker
from tiltyard.contestants.language_model import LocalModel
from tiltyard.data.rows.row import Row, message_text
from tiltyard.serving.choices import pick_labels, too_long
from tiltyard.serving.pending import PendingRequest, Piece
from tiltyard.serving.requests import TOKEN_IDS, ApiError, CompletionRequest

BATCH_ROWS = 64
BATCH_CHARACTERS = 16_384
# No tokenizer averages more, so a text with more characters for each token of the context cannot fit.
CHARACTERS_PER_TOKEN = 32
# An encoder reads the start of a text that does not fit. Up to this length, finding that start is quick.
ENCODER_CHARACTERS = 65_536


@dataclass(eq=False)
class _Job:
    """A request, with the rows that have no label yet."""

    ticket: PendingRequest
    asked: CompletionRequest
    waiting: deque[tuple[int, list[str]]]
    """Each row's index, and the texts that the model reads of it."""
    characters: int
    """Of all those texts together."""


class LabelBatcher:
    """Labels rows a small batch at a time. Only `prepare` may be called from outside the model's thread."""

    def __init__(self, side: LabelPicker) -> None:
        self._side = side
        self._jobs: list[_Job] = []
        self._steps = 0

    @property
    def tickets(self) -> list[PendingRequest]:
        """The requests that are not finished."""
        return [job.ticket for job in self._jobs]

    def prepare(self, asked: CompletionRequest, ticket: PendingRequest) -> _Job:
        """Refuse a text that is far too long, before it is tokenised."""
        texts = [self._texts(row) for row in asked.rows]
        sizes = [sum(map(len, own)) for own in texts]
        if isinstance(self._side, EncoderModel):
            most = max(ENCODER_CHARACTERS, CHARACTERS_PER_TOKEN * self._side.renderer.limit)
            if max(sizes) > most:
                message = f"The text is over the limit of {most:,} characters. This model reads only its start."
                raise ApiError(f"{message} Send that alone.", code="context_length_exceeded", param="messages")
        elif isinstance(self._side, LocalModel):
            limit = self._side.limit
            if max(sizes) > CHARACTERS_PER_TOKEN * limit:
                raise too_long(limit)
            # Tokenising here spares the model's thread a prompt that turns out not to fit.
            for row, size in zip(asked.rows, sizes, strict=True):
                if (
                    size > BATCH_CHARACTERS
                    and len(self._side.renderer.prompt(row.prompt, row.tools, row.where)) > limit
                ):
                    raise too_long(limit)
        return _Job(ticket, asked, deque(enumerate(texts)), sum(sizes))

    def add(self, job: _Job) -> None:
        self._jobs.append(job)

    def step(self) -> None:
        self._steps += 1
        if batch := self._take_batch():
            self._label(batch)
        self._jobs = [job for job in self._jobs if job.waiting and not job.ticket.cancelled]

    def _texts(self, row: Row) -> list[str]:
        """Return what the model reads of a row. Token ids, written out, stand for a text of about their length."""
        if TOKEN_IDS in row.fields:
            return [str(row.fields[TOKEN_IDS])]
        messages = row.prompt
        if isinstance(self._side, EncoderModel):
            messages = [message for message in messages if message["role"] != "system"]
        return [message_text(one) + one.get("reasoning_content", "") for one in messages]

    def _take_batch(self) -> list[tuple[_Job, int]]:
        """Return the next rows, each as its request and its index.

        Every other batch starts with the smallest requests, and the rest with the oldest, so that neither starves.
        """
        jobs = sorted(self._jobs, key=lambda job: job.characters) if self._steps % 2 else self._jobs
        batch: list[tuple[_Job, int]] = []
        seen: set[str] = set()
        characters = 0
        for job in jobs:
            while job.waiting and not job.ticket.cancelled:
                index, texts = job.waiting[0]
                # A system prompt that rows share is computed once.
                characters += sum(len(text) for text in texts[:-1] if text not in seen) + len("".join(texts[-1:]))
                if batch and (len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS):
                    return batch
                seen.update(texts[:-1])
                job.waiting.popleft()
                batch.append((job, index))
        return batch

    def _label(self, batch: list[tuple[_Job, int]]) -> None:
        requests = [replace(job.asked, rows=[job.asked.rows[index]]) for job, index in batch]
        try:
            picked = pick_labels(self._side, requests)
        except Exception as error:
            self._blame(batch, error)
            return
        for (job, index), choices in zip(batch, picked, strict=True):
            for choice in choices:
                choice.index += index * len(choices)
                job.ticket.emit(Piece(choice, choice.text, last=True))

    def _blame(self, batch: list[tuple[_Job, int]], error: Exception) -> None:
        """Fail only the request that is at fault, by labelling each one's rows apart."""
        jobs = list(dict.fromkeys(job for job, _ in batch))
        if len(jobs) == 1:
            jobs[0].ticket.fail(error)
            return
        for job in jobs:
            self._label([row for row in batch if row[0] is job])
