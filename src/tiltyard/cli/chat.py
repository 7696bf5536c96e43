"""The command that holds a conversation in the terminal, with one model or with two side by side."""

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
    """What --json prints: each message with its replies."""

    turns: list[dict[str, Any]]


def chat(
    *,
    settings: Annotated[ChatSettings, FLAGS],
    prompt: str | None = None,
    image: Sequence[str] = (),
    json: Json = False,
) -> None:
    """Answer each message, and keep the conversation as context for the next.

    Parameters
    ----------
    prompt
        Answer this one message and stop. Otherwise each line of standard input is a message.
    image
        An image file that goes with the first message. `/image FILE` adds one to the next.
    """
    conversation = tiltyard.chat(**settings.given())
    reads_input = prompt is None
    is_interactive = reads_input and sys.stdin.isatty()
    messages = _read_messages(is_interactive) if prompt is None else [prompt]

    turns = []
    pending_images = list(image)
    for message in messages:
        if reads_input and message.strip() == "/clear":
            conversation.clear()
            say("The conversation is forgotten.")
            continue
        if reads_input and message.startswith("/image "):
            pending_images.append(message.removeprefix("/image ").strip().strip("'\""))
            continue

        images = pending_images
        pending_images = []
        try:
            if json:
                replies = conversation.ask(message, images=images)
            elif settings.against:
                replies = _stream_side_by_side(conversation, message, images)
            else:
                replies = _stream_reply(conversation, message, images)
        except TiltyardError as error:
            if not is_interactive:
                raise
            warn(str(error))  # A person can try another message.
            continue

        turns.append({"message": message, "replies": replies})
        for reply in replies:
            if reply.cut_short:
                warn(f"the answer of {reply.model} was cut short. Raise --max-new-tokens.")
    if json:
        show(_Transcript(turns), as_json=True, lines=[])


def _read_messages(is_interactive: bool) -> Iterator[str]:
    """Yield each message on standard input. A line that ends with a backslash goes on in the next."""
    if is_interactive:
        say("Type a message. End a line with \\ to go on in the next. /clear starts again, and /exit or Ctrl-D leaves.")
        with suppress(ImportError):  # Where it exists, importing it gives `input` line editing.
            import readline  # noqa: F401
    shows_prompt = is_interactive and sys.stdout.isatty()

    unfinished = ""
    while True:
        prompt = "... " if unfinished else ">>> "
        try:
            line = input(prompt if shows_prompt else "")
        except EOFError:
            break
        line = line.strip("\ufeff\r")  # A file from Windows may have a byte-order mark and carriage returns.
        if line.strip() == "/exit":
            break
        if line.endswith("\\"):
            unfinished += line[:-1] + "\n"
        elif (unfinished + line).strip():
            yield unfinished + line
            unfinished = ""
    if unfinished.strip():
        yield unfinished.removesuffix("\n")


def _stream_reply(conversation: Any, message: str, images: list[str]) -> Any:
    """Print one model's reply as it is written, and then a classifier's confidence. Return the replies."""

    def write(_side: int, piece: str) -> None:
        print(printable(piece), end="", flush=True)

    replies = conversation.ask(message, write, images)
    confidence = replies[0].confidence
    print("" if confidence is None else f" ({confidence:.0%} sure)", flush=True)
    return replies


def _stream_side_by_side(conversation: Any, message: str, images: list[str]) -> Any:
    """Print two models' replies in two columns as they are written. Return the replies."""
    texts = ["", ""]

    def write(side: int, piece: str) -> None:
        texts[side] += piece

    def draw_table() -> Table:
        columns = [Column(Text(printable(name)), ratio=1, overflow="fold") for name in conversation.names]
        table = Table(*columns, box=box.MINIMAL, expand=True)
        table.add_row(*(Text(printable(text)) for text in texts))
        return table

    console = Console(file=sys.stdout)
    with Live(console=console, get_renderable=draw_table, refresh_per_second=8, transient=True):
        replies = conversation.ask(message, write, images)
    console.print(draw_table())
    return replies
