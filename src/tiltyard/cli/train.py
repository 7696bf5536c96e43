"""The commands that train a language model."""

from typing import Annotated

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show_training
from tiltyard.stages.settings import SftSettings


def sft(*, settings: Annotated[SftSettings, FLAGS], json: Json = False) -> None:
    show_training(tiltyard.sft(**settings.given()), json)
