"""A conversation in the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show
from tiltyard.contestants.settings import ChatSettings
from tiltyard.core.console import printable, say, warn
from tiltyard.core.errors import TiltyardError


@dataclass
class _Transcript:
    turns: list[dict[str, Any]]


def chat(
    *,
    settings: Annotated[ChatSettings, FLAGS],
    prompt: str | None = None,
    image: Sequence[str] = (),
    json: Json = False,
) -> None:
    """
    Parameters
    ----------
    prompt
        Answer this one message and stop. Otherwise each line of standard input is a message.
    image
        An image file that goes with the first message. `/image FILE` adds one to the next.
    """
    talk, turns = tiltyard.chat(**settings.given()), []
    typing = prompt is None and sys.stdin.isatty()
    ask, images = type(talk).ask if json else _beside if settings.against else _alone, list(image)
    for message in _typed(typing) if prompt is None else [prompt]:
        if message.strip() == "/clear" and prompt is None:
            talk.clear()
            say("The conversation is forgotten.")
            continue
        if message.startswith("/image ") and prompt is None:
            images.append(message.removeprefix("/image ").strip().strip("'\""))
            continue
        shown, images = images, []
        try:
            replies = ask(talk, message, images=shown)
        except TiltyardError as error:
            if not typing:
                raise
            warn(str(error))
            continue
        turns.append({"message": message, "replies": replies})
        for name in (reply.model for reply in replies if reply.cut_short):
            warn(f"the answer of {name} was cut short. Raise --max-new-tokens.")
    if json:
        show(_Transcript(turns), True, [])


def _typed(typing: bool) -> Iterator[str]:
    """A line that ends with a backslash goes on in the next."""
    if typing:
        say("Type a message. End a line with \\ to go on in the next. /clear starts again, and /exit or Ctrl-D leaves.")
        with suppress(ImportError):  # Where it exists, importing it gives `input` line editing.
            import readline  # noqa: F401
    prompting, message = typing and sys.stdout.isatty(), ""
    with suppress(EOFError):
        while (line := input(("... " if message else ">>> ") * prompting).strip("\ufeff\r")).strip() != "/exit":
            if line.endswith("\\"):
                message += line[:-1] + "\n"
            elif (message + line).strip():
                yield message + line
                message = ""
    if message.strip():
        yield message.removesuffix("\n")


def _alone(talk: Any, message: str, images: list[str]) -> Any:
    replies = talk.ask(message, lambda _, piece: print(printable(piece), end="", flush=True), images)
    print("" if (sure := replies[0].confidence) is None else f" ({sure:.0%} sure)", flush=True)
    return replies


def _beside(talk: Any, message: str, images: list[str]) -> Any:
    texts, console = ["", ""], Console(file=sys.stdout)

    def table() -> Table:
        columns = (Column(Text(printable(name)), ratio=1, overflow="fold") for name in talk.names)
        drawn = Table(*columns, box=box.MINIMAL, expand=True)
        drawn.add_row(*(Text(printable(text)) for text in texts))
        return drawn

    def write(side: int, piece: str) -> None:
        texts[side] += piece

    with Live(console=console, get_renderable=table, refresh_per_second=8, transient=True):
        replies = talk.ask(message, write, images)
    console.print(table())
    return replies
