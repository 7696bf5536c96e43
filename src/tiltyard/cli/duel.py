"""The commands that duel two models, and that draw the report of a duel or a run again."""

from json import dumps
from pathlib import Path
from typing import Annotated

import tiltyard
from tiltyard.arena.settings import DuelSettings
from tiltyard.cli.output import FLAGS, Json, show_duel


def duel(*, settings: Annotated[DuelSettings, FLAGS], json: Json = False) -> int:
    """Decide whether a challenger beats the king."""
    return show_duel(tiltyard.duel(**settings.given()), json)


def report(*folders: Path, out: Path | None = None, json: Json = False) -> None:
    """Draw a report from what the folders hold, and print its path.

    Parameters
    ----------
    folders
        One run or duel, or several runs to overlay.
    out
        The page to write. Default: report.html in the one folder, or comparison.html here.
    """
    page = tiltyard.write_report(*folders, out=out)
    print(dumps({"report": str(page)}) if json else page)
