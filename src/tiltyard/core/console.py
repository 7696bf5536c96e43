"""Progress and notices. All of it goes to standard error, which leaves standard output for results."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tiltyard.core import ranks
from tiltyard.core.keys import redacted

_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not ranks.is_main())
# Every control character but the tab and the newline.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# How often progress is printed when standard error is no terminal.
_LOG_SECONDS = 15
# The notices that wait for a headline, each with its style. It is None while none is awaited.
_held_notices: ContextVar[list[tuple[str, str | None]] | None] = ContextVar("held_notices", default=None)


def printable(text: str) -> str:
    """Return text with its control characters escaped, so that a file or a model cannot steer the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    """Print a notice. Only rank 0 is heard."""
    _print(printable(text))


def warn(text: str) -> None:
    """Print a warning, without any key that it quotes."""
    _print(f"Warning: {printable(redacted(text))}", style="yellow")


def _print(text: str, style: str | None = None) -> None:
    held = _held_notices.get()
    if held is None:
        _stderr.print(text, style=style)
    else:
        held.append((text, style))


@contextmanager
def awaiting_headline() -> Iterator[None]:
    """Hold back notices until `headline` is called, or else until the block ends."""
    _held_notices.set(_held_notices.get() or [])
    try:
        yield
    finally:
        _release_notices()


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the notices of a block, which the caller says in its own words."""
    token = _held_notices.set([])
    try:
        yield
    finally:
        _held_notices.reset(token)


def headline(text: str) -> None:
    """Print a line that says what a command has understood, and then the notices that were held back for it."""
    _stderr.print(printable(text))
    _release_notices()


def _release_notices() -> None:
    held = _held_notices.get() or []
    _held_notices.set(None)
    for text, style in held:
        _stderr.print(text, style=style)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="", total=None)`. A terminal gets a bar; a log file gets a line now and then."""
    bar = Progress(
        TextColumn(label, markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=_stderr,
        disable=not _stderr.is_terminal,
        speed_estimate_period=600,
    )
    task = bar.add_task("", total=total, completed=done)
    last_log_time = time.monotonic()

    def advance(count: int = 1, note: str = "", total: int | None = None) -> None:
        nonlocal last_log_time
        bar.update(task, advance=count, description=note, total=total)
        state = bar.tasks[0]
        if bar.disable and (state.finished or time.monotonic() - last_log_time > _LOG_SECONDS):
            last_log_time = time.monotonic()
            parts = [f"{label} {state.completed:.0f}/{state.total:.0f}"]
            if note:
                parts.append(note)
            if state.time_remaining:
                parts.append(f"{timedelta(seconds=state.time_remaining)} left")
            say("  ".join(parts))

    with bar:
        yield advance


def silence_transformers() -> None:
    """Turn off transformers' notices, which are about classes and kernels that the user never chose."""
    from transformers import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # PEFT imports it wherever it is installed.
