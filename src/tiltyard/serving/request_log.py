"""The log of requests and responses that `--log` keeps, for `distill` and `sft` to read."""

import json
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any, BinaryIO

from tiltyard.core import safe_files
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.storage import append_log
from tiltyard.serving.notices import Notice


class RequestLog:
    """A JSON Lines file that any thread may add to. A line that cannot be written is counted, and stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures = 0
        self._lock = threading.Lock()
        self._notice = Notice()
        safe_files.require_free(path)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            return
        with path.open("rb+") as file:
            start = file.readline(64)
            if not start:
                return
            if not start.startswith(b'{"request":'):
                raise TiltyardError(f"{path} is not a log of requests. Name another file with --log.")
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                self._mend_last_line(file)

    def add(self, request: dict[str, Any], response: dict[str, Any]) -> None:
        """Append one request with its response."""
        with self._lock:
            try:
                append_log(self.path, {"request": request, "response": response})
            except (OSError, TiltyardError, ValueError) as error:
                self.failures += 1
                self._notice.warn(f"requests are answered and not logged: {first_line(error)}")
            else:
                self._notice.clear()

    def _mend_last_line(self, file: BinaryIO) -> None:
        """End the last line if it is whole, or else remove it. A crash leaves half a line, which nothing could read."""
        file.seek(0)
        (last,) = deque(file, maxlen=1)
        try:
            json.loads(last)
            file.write(b"\n")
        except ValueError:
            file.truncate(file.tell() - len(last))
            warn(f"the last line of {self.path} was cut short, and has been removed.")
