"""The settings of `tiltyard review`."""

from pathlib import Path

from pydantic import Field

from tiltyard.core.settings import Settings


class ReviewSettings(Settings):
    """The settings of `tiltyard review`."""

    run: Path
    """The folder of a duel in which both sides wrote answers, or of a training run that ended with one."""
    threshold: bool = False
    """Judge a student's most confident disagreements first, for as long as that can lower its proven threshold."""
    port: int = Field(0, ge=0, le=65535)
    """The page's port on 127.0.0.1. Default: any that is free."""
    sheet: Path | None = None
    """Write the disagreements to this CSV file and open no page. Run again, it reads the choices in the file."""
    browser: bool = True
    """Open the page in a browser, if the command runs in a terminal."""
