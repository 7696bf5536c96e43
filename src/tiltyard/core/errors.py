"""Errors that are the user's to fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

from tiltyard.core.keys import redacted


class TiltyardError(Exception):
    """An error whose message says what is wrong, where, and what to do. Any key that it quotes is taken out."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work after it was saved."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or all of them when none is near."""
    names = sorted(choices)
    nearest = get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Return the part of another library's error that is worth quoting: its first line, or else its type."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TiltyardError(
            f"This needs the {extra!r} extra ({error}). In Tiltyard's checkout, run: pip install '.[{extra}]'"
        ) from error
