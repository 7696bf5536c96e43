"""The one thread that owns a served model. Requests join its batch between steps, and leave it when they end."""

import ctypes
import threading
import time
from queue import SimpleQueue
from typing import Any

from tiltyard.contestants.label_scoring import LabelPicker
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.errors import first_line
from tiltyard.models.locate import ModelRef, is_image_text_model
from tiltyard.serving.label_batches import LabelBatcher
from tiltyard.serving.notices import Notice
from tiltyard.serving.pending import PendingRequest, unavailable
from tiltyard.serving.requests import CompletionRequest
from tiltyard.serving.scheduler import Scheduler

# A worker that has work, and finishes no step and no token in this time, counts as stuck.
STUCK_SECONDS = 30.0
_STOP_SECONDS = 2.0
_DEAD = "The model's thread has died. Restart the server."


class Worker:
    """Loads a model, and runs its batches in a thread of their own."""

    def __init__(self, side: LocalModel | LabelPicker) -> None:
        side.load()
        self.side = side
        self.accepts_images = (
            isinstance(side, LocalModel) and isinstance(side.source, ModelRef) and is_image_text_model(side.source)
        )
        self._inbox = SimpleQueue[Any]()  # Prepared requests, and None to close.
        self._batcher: LabelBatcher | Scheduler
        if isinstance(side, LabelPicker):
            self._batcher = LabelBatcher(side)
        else:
            self._batcher = Scheduler(side, self._note_progress, has_arrivals=lambda: not self._inbox.empty())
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

    def prepare(self, asked: CompletionRequest, ticket: PendingRequest) -> Any:
        """Do what a request needs before it meets the model, in the caller's thread. Returns what `submit` takes."""
        return self._batcher.prepare(asked, ticket)

    def submit(self, job: Any) -> None:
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
            tickets = self._batcher.tickets + [job.ticket for job in self._arrivals() if job]
            for ticket in tickets:
                ticket.fail(unavailable(_DEAD))

    def _work(self) -> None:
        closing = False
        while not closing or self._batcher.tickets:
            arrivals = []
            if not self._batcher.tickets:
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
        return [self._inbox.get() for _ in range(self._inbox.qsize())]
