"""The command that asks a person about a duel's disagreements."""

from typing import Annotated

import tiltyard
from tiltyard.cli.output import FLAGS, NOT_WON, Json, show, show_duel
from tiltyard.core.console import say
from tiltyard.reviewing.settings import ReviewSettings


def review(*, settings: Annotated[ReviewSettings, FLAGS], json: Json = False) -> int:
    """Choose the right answer where a duel's sides disagree, until that gives a verdict."""
    result = tiltyard.review(**settings.given())
    proof = result.review.cascade if result.review else None
    if proof and settings.threshold:
        show(proof, json, [proof.summary])
        return NOT_WON if proof.threshold is None else 0
    if proof:
        say(proof.summary)
    return show_duel(result, json)
