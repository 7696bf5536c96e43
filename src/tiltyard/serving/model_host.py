"""Load the served model. For a recipe's folder that is its king, and a new one takes over with no request lost."""

import gc
import threading
from pathlib import Path

from tiltyard.contestants.resolve import kind_of, open_contestant
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.recipes.ledger import Ledger, full_name
from tiltyard.serving.notices import Notice
from tiltyard.serving.pending import PendingRequest
from tiltyard.serving.requests import CompletionRequest
from tiltyard.serving.settings import ServeSettings
from tiltyard.serving.worker import Worker
from tiltyard.targets.choose import requested_target
from tiltyard.targets.target import Target

_POLL_SECONDS = 0.5
# No client is left when the server closes, so a king that is still loading after this long is not waited for.
_CLOSE_SECONDS = 2.0


class ModelHost:
    """Holds the worker of the model that is being served."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._folder = Path(settings.model).expanduser()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        is_recipe = (self._folder / "ledger.json").exists()
        self.model = self._king() if is_recipe else str(settings.model)
        self.worker = self._load(self.model)
        self._watcher = threading.Thread(target=self._follow_king if is_recipe else None, daemon=True)
        self._watcher.start()

    @property
    def name(self) -> str:
        """The model's name for clients. Of a path they see only the last part, since the rest tells of this machine."""
        return Path(self.model).resolve().name if Path(self.model).expanduser().is_dir() else self.model

    def submit(self, request: CompletionRequest, pending: PendingRequest) -> tuple[str, Target]:
        """Prepare a request and queue it. Returns the name and the target of the model that will answer."""
        while True:
            worker = self.worker
            job = worker.prepare(request, pending)
            with self._lock:
                if worker is self.worker:  # Otherwise a new king has come meanwhile, with a tokenizer of its own.
                    worker.submit(job)
                    return self.name, worker.target

    def close(self) -> None:
        """Stop watching for a new king, and end the model's thread."""
        self._closed.set()
        self._watcher.join(_CLOSE_SECONDS)
        self.worker.stop()

    def _king(self) -> str:
        kings = Ledger.read(self._folder).kings
        if not kings:
            raise TiltyardError(f"No challenger has won in {self._folder} yet. Serve a model's own folder.")
        return full_name(kings[-1], self._folder)

    def _load(self, name: str) -> Worker:
        if kind_of(name) != "model":
            raise TiltyardError("Only a model can be served. An endpoint can stand behind one, as --fallback.")
        contestant = open_contestant(name, "model", self.settings, target=requested_target(self.settings))
        if self.settings.fallback and not contestant.target.has_confidence:
            raise TiltyardError(f"{name} gives scores, which have no confidence to fall back on. Leave out --fallback.")
        return Worker(contestant)

    def _follow_king(self) -> None:
        """Load each new king beside the old one, which then finishes its own requests. It runs in a thread."""
        tried = self.model
        notice = Notice()
        while not self._closed.wait(_POLL_SECONDS):
            try:
                king = self._king()
                if king == tried:
                    continue
                tried = king
                new_worker = self._load(king)
            except Exception as error:  # A king that does not load must not hide the next one.
                notice.warn(f"{self.name} goes on serving. {first_line(error)}")
                continue
            with self._lock:
                old_worker = self.worker
                self.worker = new_worker
                self.model = king
            say(f"Now serving {self.name}.")
            old_worker.close()
            del old_worker, new_worker
            gc.collect()  # A worker and its scheduler refer to each other, and they hold the old model's memory.
