"""Recipes, and the king of a recipe's folder."""

from pathlib import Path

import tiltyard
from tiltyard.cli.output import Changes, Json, show


def run(recipe: Path, /, *, changes: Changes = (), dry_run: bool = False, json: Json = False) -> int:
    """
    Parameters
    ----------
    recipe
        The YAML file.
    dry_run
        Check every stage and its data, and run none.
    """
    result = tiltyard.run(recipe, changes, plan_only=dry_run)
    lines = [f"{stage.name}: {stage.summary}" for stage in result.stages]
    lines += [] if result.passed else [f"Stopped at {result.stages[-1].name}."]
    show(result, json, lines + [f"King: {result.king}"] * bool(result.king))
    return 0 if result.passed else 2


def king(folder: Path, /, *, restore: bool = False, json: Json = False) -> None:
    """
    Parameters
    ----------
    folder
        A recipe's `out`.
    restore
        Put back the king before the present one.
    """
    ledger, lines = tiltyard.king(folder, restore), []
    for event in ledger.events:
        if event["event"] == "duel":
            lines.append(f"{event['time']}  {event['challenger']} against {event['king']}: {event['summary']}")
            lines += [f"  {guard['summary']}" for guard in event["guards"]]
        else:
            lines.append(f"{event['time']}  {event['king']} restored in place of {event['deposed']}.")
    show(ledger, json, [*lines, f"King: {ledger.kings[-1]}" if ledger.kings else "No challenger has won yet."])
