"""The command that has a language model grade a duel's answers."""

from typing import Annotated, Any

import tiltyard
from tiltyard.arena.settings import JudgeSettings
from tiltyard.cli.output import FLAGS, Json, show, show_duel
from tiltyard.core.console import counted


def judge(*, settings: Annotated[JudgeSettings, FLAGS], json: Json = False) -> int:
    """Grade a duel's answers or, in a dry run, print the calls that this would take."""
    result = tiltyard.judge(**settings.given())
    return show_plan(result, json) if settings.dry_run else show_duel(result, json)


def show_plan(plan: Any, as_json: bool) -> int:
    """Print the calls that a judge would make, and return the exit code."""
    lines = [
        f"{entry.item}  {entry.purpose}: {counted(entry.calls, 'call')}, {entry.input_tokens:,} tokens"
        for entry in plan.planned
    ]
    total = (
        f"{counted(plan.calls, 'call')} to {plan.model}: about {plan.input_tokens:,} tokens in, "
        f"at most {plan.max_output_tokens:,} out. None was made."
    )
    show(plan, as_json, [*lines, total])
    return 0
