"""Reports, drawn again from what a folder holds."""

import json as json_text
from pathlib import Path

import tiltyard
from tiltyard.cli.output import Json


def report(*folders: Path, out: Path | None = None, json: Json = False) -> None:
    """
    Parameters
    ----------
    folders
        One run or duel, or several runs to overlay.
    out
        The page to write. Default: report.html in the one folder, or comparison.html here.
    """
    page = tiltyard.write_report(*folders, out=out)
    print(json_text.dumps({"report": str(page)}) if json else page)
