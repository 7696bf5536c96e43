"""Load the served model. For a recipe's folder that is its king, and a new one takes over with no request lost."""

import gc
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tiltyard.arena.proof import saved_proof
from tiltyard.contestants.resolve import kind_of, open_contestant
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.recipes.ledger import Ledger, full_name
from tiltyard.serving.cascade import Cascade
from tiltyard.serving.notices import Notice
from tiltyard.serving.pending import PendingRequest
from tiltyard.serving.requests import ApiError, CompletionRequest
from tiltyard.serving.settings import ServeSettings
from tiltyard.serving.worker import Worker
from tiltyard.targets.choose import requested_target

# The code of the error for a request that the model was not trained for. The fallback answers it instead.
OTHER_JOB = "other_job"
_POLL_SECONDS = 0.5
# No client is left when the server closes, so a king that is still loading after this long is not waited for.
_CLOSE_SECONDS = 2.0


@dataclass
class Served:
    """A model that is loaded."""

    model: str
    worker: Worker
    cascade: Cascade | None
    """Its threshold and its audit, if there is a fallback."""

    @cached_property
    def name(self) -> str:
        """The model's name for clients. Of a path they see only the last part, since the rest tells of this machine."""
        return Path(self.model).resolve().name if Path(self.model).expanduser().is_dir() else self.model


class ModelHost:
    """Holds the model that is being served. With a fallback there may be none, until a recipe crowns one."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._folder = Path(settings.model or "").expanduser()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        is_recipe = settings.model is not None and self._is_recipe()
        model = self._king() if is_recipe else settings.model
        if model is None and not settings.fallback:
            raise TiltyardError(f"No challenger has won in {self._folder} yet. Serve a model's own folder.")
        self.served = None if model is None else self._load(str(model))
        self._watcher = threading.Thread(target=self._watch, args=(is_recipe,), daemon=True)
        self._watcher.start()

    @property
    def name(self) -> str | None:
        """The name of the model that is served, if one is."""
        return self.served.name if self.served else None

    def submit(self, request: CompletionRequest, pending: PendingRequest) -> Served:
        """Prepare a request and queue it. Returns the model that will answer."""
        while True:
            served = self.served
            assert served  # A model is replaced, and never taken away.
            if served.cascade and not served.cascade.takes(request):
                raise ApiError("The model did not learn this job.", code=OTHER_JOB)
            job = served.worker.prepare(request, pending)
            with self._lock:
                if served is self.served:  # Otherwise a new king has come meanwhile, with a tokenizer of its own.
                    served.worker.submit(job)
                    return served

    def close(self) -> None:
        """Stop watching for a new king, and end the model's thread."""
        self._closed.set()
        self._watcher.join(_CLOSE_SECONDS)
        if self.served:
            self.served.worker.stop()

    def _is_recipe(self) -> bool:
        """Return whether the folder is a recipe's. An empty one may become that."""
        folder = self._folder
        has_begun = (folder / "ledger.json").exists() or (folder / "stages").is_dir()
        return has_begun or (folder.is_dir() and not any(folder.glob("[!.]*")))

    def _king(self) -> str | None:
        kings = Ledger.read(self._folder).kings
        return full_name(kings[-1], self._folder) if kings else None

    def _load(self, name: str) -> Served:
        if kind_of(name) != "model":
            raise TiltyardError("Only a model can be served. An endpoint can stand behind one, as --fallback.")
        contestant = open_contestant(name, "model", self.settings, target=requested_target(self.settings))
        if not self.settings.fallback:
            if saved_proof(name):
                say(f"Note: {name} was proven only with a --fallback behind it. It now answers every request alone.")
            return Served(name, Worker(contestant), cascade=None)
        if not contestant.target.has_confidence:
            raise TiltyardError(f"{name} gives scores, which have no confidence to fall back on. Leave out --fallback.")
        cascade = Cascade(name, self.settings)
        return Served(name, Worker(contestant), cascade)

    def _watch(self, is_recipe: bool) -> None:
        """Follow the model's proof and, in a recipe, its king. It runs in a thread.

        Each new king is loaded beside the old one, which then finishes its own requests.
        """
        tried = self.served.model if self.served else None
        notice = Notice()
        while not self._closed.wait(_POLL_SECONDS):
            try:
                if self.served and self.served.cascade:
                    self.served.cascade = self.served.cascade.with_newest_proof()
                king = self._king() if is_recipe else None
                if king is None or king == tried:
                    continue
                tried = king
                new = self._load(king)
            except Exception as error:  # A king that does not load must not hide the next one.
                notice.warn(f"{self.name or 'the fallback'} goes on serving. {first_line(error)}")
                continue
            with self._lock:
                old = self.served
                self.served = new
            say(f"Now serving {self.name}.")
            if old:
                old.worker.close()
            del old, new
            gc.collect()  # A worker and its scheduler refer to each other, and they hold the old model's memory.
