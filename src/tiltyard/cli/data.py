"""The commands that show or answer a file of rows."""

import sys
from typing import Annotated

from rich.console import Console
from rich.text import Text

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show
from tiltyard.contestants.settings import PredictSettings
from tiltyard.core.console import counted, printable
from tiltyard.methods.settings import InspectSettings


def inspect(*, settings: Annotated[InspectSettings, FLAGS], json: Json = False) -> None:
    """Print rows as the model sees them, with the trained tokens in green and in double brackets."""
    result = tiltyard.inspect(**settings.given())
    if not json:
        console = Console(file=sys.stdout, soft_wrap=True)
        for row in result.shown:
            spans = [(f"[[{printable(text)}]]", "green") if trained else printable(text) for text, trained in row.spans]
            heading = (f"--- {printable(row.where)}\n", "bold")
            console.print(Text.assemble(heading, *spans, "\n"))
    trained = f"of which {result.trained_tokens:,} are trained (those in [[ ]])"
    if result.for_encoder:
        trained = "from which a head learns the answers in [[ ]]"
    summary = (
        f"{counted(result.rows, 'row')}, {result.dropped:,} dropped. {result.tokens:,} tokens, {trained}. "
        f"The longest row has {result.longest:,}."
    )
    show(result, json, [summary])


def predict(*, settings: Annotated[PredictSettings, FLAGS], json: Json = False) -> None:
    """Write a model's answers to a file of prompts."""
    result = tiltyard.predict(**settings.given())
    show(result, json, [f"Wrote {counted(result.rows, 'row')} to {result.out}; {result.cut_short:,} cut short."])
