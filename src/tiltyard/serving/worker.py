"""The one thread that owns a served model. Requests join its batch between steps, and leave it when they end."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.engine.sampler import Sampler
from tiltyard.generation.labelling import Ranker
from tiltyard.generation.local import LocalModel
from tiltyard.models.locate import Located, sees_images
from tiltyard.serving.choices import Choice, Writer, pick_labels
from tiltyard.serving.requests import Asked, Refusal

# A piece of a choice's text, with whether it is the last; or why the request failed.
Event = tuple[Choice, str, bool] | Refusal
_LABELLED_AT_ONCE = 64


@dataclass
class Ticket:
    asked: Asked
    emit: Callable[[Event], object]
    """Called in the worker's thread."""
    cancelled: bool = False


class Worker:
    def __init__(self, side: LocalModel | Ranker) -> None:
        side.load()
        self.sees = isinstance(side, LocalModel) and isinstance(side.source, Located) and sees_images(side.source)
        self.side, self._inbox = side, SimpleQueue[Ticket | None]()
        self._waiting, self._live = deque[tuple[Ticket, Choice]](), dict[int, tuple[Ticket, Choice]]()
        if not isinstance(side, Ranker):
            self._writer, self._sampler = Writer(side), Sampler(side.model, remember=True)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        self._inbox.put(ticket)

    def close(self) -> None:
        """Returns once all that was submitted has been answered."""
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        closing = False
        while not closing or self._live or self._waiting:
            new = [] if self._live or self._waiting else [self._inbox.get()]
            while not self._inbox.empty() and len(new) < _LABELLED_AT_ONCE:
                new.append(self._inbox.get())
            closing, tickets = closing or None in new, [one for one in new if one and not one.cancelled]
            try:
                self._label(tickets) if isinstance(self.side, Ranker) else self._write(tickets)
            except Exception as error:  # The server outlives any one batch.
                warn(f"a batch failed: {type(error).__name__}: {first_line(error)}.")
                for ticket in [*tickets, *(ticket for ticket, _ in [*self._live.values(), *self._waiting])]:
                    ticket.emit(Refusal("The model failed on this batch. Send the request again.", 500))
                self._live, self._waiting = {}, deque()
                if not isinstance(self.side, Ranker):
                    self._sampler = Sampler(self.side.model, remember=True)

    def _label(self, tickets: list[Ticket]) -> None:
        assert isinstance(self.side, Ranker)
        try:
            picked = pick_labels(self.side, [one.asked for one in tickets]) if tickets else []
        except (Refusal, TiltyardError) as error:
            for ticket in tickets:  # Only the one at fault is refused.
                self._label([ticket]) if len(tickets) > 1 else ticket.emit(_refusal(error))
            return
        for ticket, choices in zip(tickets, picked, strict=True):
            for choice in choices:
                ticket.emit((choice, choice.text, True))

    def _write(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            try:
                self._waiting += [(ticket, choice) for choice in self._writer.begin(ticket.asked)]
            except (Refusal, TiltyardError) as error:
                ticket.emit(_refusal(error))
        for number in [number for number, (ticket, _) in self._live.items() if ticket.cancelled]:
            self._sampler.cancel(number)
            del self._live[number]
        while self._waiting and (self._waiting[0][0].cancelled or self._sampler.has_room(self._waiting[0][1].request)):
            ticket, choice = self._waiting.popleft()
            if not ticket.cancelled:
                self._live[self._sampler.add(choice.request)] = ticket, choice
        for token in self._sampler.step():
            if token.request not in self._live:  # The plain path writes on past a stop string.
                continue
            ticket, choice = self._live[token.request]
            piece = self._writer.extend(choice, token)
            if choice.ending:
                self._sampler.cancel(token.request)
                del self._live[token.request]
            if choice.fault:
                ticket.emit(Refusal(choice.fault))
            elif choice.ending or (piece and ticket.asked.options.stream):
                ticket.emit((choice, piece, bool(choice.ending)))


def _refusal(error: Exception) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal(str(error))
