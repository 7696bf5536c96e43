"""Warnings from a server that goes on running."""

from contextlib import suppress

from tiltyard.core.console import warn


class Notice:
    """A warning that may come up at every request. It is printed only when it differs from the one before."""

    def __init__(self) -> None:
        self._last = ""

    def warn(self, text: str) -> None:
        """Print the warning, unless it was the last one printed."""
        if text == self._last:
            return
        self._last = text
        # Standard error may be a file on a full disk, or a closed pipe, at which rich exits.
        with suppress(OSError, SystemExit):
            warn(text)

    def clear(self) -> None:
        """Note that the trouble is over, so that its warning is printed again if it comes back."""
        self._last = ""
