"""The command that starts the server."""

from typing import Annotated

import tiltyard
from tiltyard.cli.output import FLAGS
from tiltyard.serving.settings import ServeSettings


def serve(*, settings: Annotated[ServeSettings | None, FLAGS] = None) -> None:
    """Answer OpenAI's API until the process is stopped."""
    tiltyard.serve(**(settings.given() if settings else {}))
