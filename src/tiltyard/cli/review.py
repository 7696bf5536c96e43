"""The command that asks a person about a duel's disagreements."""

from typing import Annotated

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show_duel
from tiltyard.reviewing.settings import ReviewSettings


def review(*, settings: Annotated[ReviewSettings, FLAGS], json: Json = False) -> int:
    """Choose the right answer where a duel's sides disagree, until that gives a verdict."""
    return show_duel(tiltyard.review(**settings.given()), json)
