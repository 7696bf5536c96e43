"""The upload of a finished model."""

import json as json_text
from pathlib import Path

import tiltyard
from tiltyard.cli.output import Json


def publish(
    folder: Path, *, repo: str, public: bool = False, made_from: Path | None = None, json: Json = False
) -> None:
    """
    Parameters
    ----------
    folder
        The folder of a finished run or of an export.
    repo
        The Hub repository, as NAME or OWNER/NAME.
    public
        Make a new repository public, or upload to one that is.
    made_from
        The run behind an export, whose settings and verdict go on the card.
    """
    address = tiltyard.publish(folder, repo, public=public, made_from=made_from)
    print(json_text.dumps({"url": address}) if json else address)
