"""The one thread that owns a served model. Requests join its batch between steps, and leave it when they end."""

import ctypes
import threading
import time
from queue import SimpleQueue
from typing import Any, Protocol

from tiltyard.contestants.contestant import Contestant
from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.label_scoring import LabelScoringModel
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.reward_model import RewardContestant
from tiltyard.core.errors import first_line
from tiltyard.models.locate import ModelRef, is_image_text_model
from tiltyard.serving.label_batches import EncoderBatcher, LabelScoringBatcher, RewardBatcher
from tiltyard.serving.notices import Notice
from tiltyard.serving.pending import PendingRequest, unavailable
from tiltyard.serving.requests import CompletionRequest
from tiltyard.serving.scheduler import Scheduler

# A worker that has work, and finishes no step and no token in this time, counts as stuck.
STUCK_SECONDS = 30.0
_STOP_SECONDS = 2.0
_DEAD = "The model's thread has died. Restart the server."


class Batcher(Protocol):
    """Answers the requests to one kind of model, in steps. Only `prepare` may be called from outside its thread."""

    @property
    def unfinished_requests(self) -> list[PendingRequest]:
        """The requests that have been added, and are not yet answered."""

    def prepare(self, request: CompletionRequest, pending: PendingRequest) -> Any:
        """Return a job, which has `pending` as an attribute, or raise if the model cannot answer the request."""

    def add(self, job: Any) -> None:
        """Queue a job that `prepare` returned."""

    def step(self) -> None:
        """Do one batch of work, and send out what it gives."""


class Worker:
    """Loads a model, and runs its batches in a thread of their own."""

    def __init__(self, contestant: Contestant) -> None:
        contestant.load()
        self.target = contestant.target
        self._inbox = SimpleQueue[Any]()  # Prepared jobs, and None to close.

        # This is the one place where the server asks what kind of model it has.
        self._batcher: Batcher
        match contestant:
            case EncoderModel():
                self._batcher = EncoderBatcher(contestant)
            case RewardContestant():
                self._batcher = RewardBatcher(contestant)
            case LabelScoringModel():
                self._batcher = LabelScoringBatcher(contestant)
            case LocalModel():
                self._batcher = Scheduler(contestant, self._note_progress, has_arrivals=lambda: not self._inbox.empty())
            case _:
                raise TypeError(f"{contestant.name} is no model that can be served")
        source = contestant.source if isinstance(contestant, LocalModel) else None
        self.is_encoder = isinstance(contestant, EncoderModel)
        self.accepts_images = isinstance(source, ModelRef) and is_image_text_model(source)

        self._last_progress: float | None = None  # None while there is no work.
        self._dead = False
        self._stopping = False
        self._submitting = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """Why a request would get no answer now, or None if it would get one."""
        if self._dead:
            return _DEAD
        last = self._last_progress
        if last is not None and (seconds := time.monotonic() - last) > STUCK_SECONDS:
            return f"The model has made no progress for {seconds:,.0f} seconds."
        return None

    def prepare(self, request: CompletionRequest, pending: PendingRequest) -> Any:
        """Do what a request needs before it meets the model, in the caller's thread. Returns what `submit` takes."""
        return self._batcher.prepare(request, pending)

    def submit(self, job: Any) -> None:
        """Hand a prepared job to the model's thread."""
        with self._submitting:
            if self._dead:
                raise unavailable(_DEAD)
            self._inbox.put(job)

    def close(self) -> None:
        """Return once all that was submitted has been answered, or the worker is stuck."""
        self._inbox.put(None)
        while self._thread.is_alive() and not self.fault:
            self._thread.join(1)

    def stop(self) -> None:
        """End the thread now, for a server that has no clients left.

        A step under way is interrupted, because a thread that is inside torch when Python exits aborts the process.
        """
        self._stopping = True
        self._inbox.put(None)
        self._thread.join(_STOP_SECONDS)
        if self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            self._thread.join(_STOP_SECONDS)

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _run(self) -> None:
        try:
            self._work()
        except BaseException as error:  # Nobody may be left waiting for a thread that is gone.
            with self._submitting:
                self._dead = True
            if not self._stopping:
                Notice().warn(f"the model's thread has died: {type(error).__name__}: {first_line(error)}.")
            not_yet_added = [job.pending for job in self._arrivals() if job]
            for pending in self._batcher.unfinished_requests + not_yet_added:
                pending.fail(unavailable(_DEAD))

    def _work(self) -> None:
        """Add the jobs that have arrived and make a step, until the worker is closed. With no work, it sleeps."""
        closing = False
        while not closing or self._batcher.unfinished_requests:
            arrivals = []
            if not self._batcher.unfinished_requests:
                self._last_progress = None
                arrivals.append(self._inbox.get())
            self._note_progress()
            for job in arrivals + self._arrivals():
                if job is None:
                    closing = True
                else:
                    self._batcher.add(job)
            self._batcher.step()

    def _arrivals(self) -> list[Any]:
        """Empty the inbox without waiting, and return what it held."""
        return [self._inbox.get() for _ in range(self._inbox.qsize())]
