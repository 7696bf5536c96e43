"""The commands that run several stages in a row: a recipe and the demo. `king` shows who won a recipe's duels."""

from pathlib import Path
from textwrap import shorten

import tiltyard
from tiltyard.cli.output import NOT_WON, Changes, Json, report_line, show

_EXAMPLE_WIDTH = 110


def run(recipe: Path, /, *, changes: Changes = (), dry_run: bool = False, json: Json = False) -> int:
    """Run the stages of a recipe, and print a line for each.

    Parameters
    ----------
    recipe
        The YAML file.
    dry_run
        Check every stage and its data, and run none.
    """
    result = tiltyard.run(recipe, changes, plan_only=dry_run)
    lines = [f"{stage.name}: {stage.summary}" for stage in result.stages]
    if not result.passed:
        lines.append(f"Stopped at {result.stages[-1].name}.")
    if result.king:
        lines.append(f"King: {result.king}")
    show(result, json, lines)
    return 0 if result.passed else NOT_WON


def king(folder: Path, /, *, restore: bool = False, json: Json = False) -> None:
    """Print the duels and the king of a recipe's folder.

    Parameters
    ----------
    folder
        A recipe's `out`.
    restore
        Put back the king before the present one.
    """
    ledger = tiltyard.king(folder, restore)
    lines = []
    for event in ledger.events:
        if event["event"] == "duel":
            lines.append(f"{event['time']}  {event['challenger']} against {event['king']}: {event['summary']}")
            lines += [f"  {guard['summary']}" for guard in event["guards"]]
        elif event["event"] == "proof":
            lines.append(f"{event['time']}  {event['challenger']}: {event['summary']}")
        else:
            lines.append(f"{event['time']}  {event['king']} restored in place of {event['deposed']}.")
    lines.append(f"King: {ledger.kings[-1]}" if ledger.kings else "No challenger has won yet.")
    show(ledger, json, lines)


def demo(
    *, out: Path = Path("runs/demo"), model: str | None = None, overwrite: bool = False, json: Json = False
) -> int:
    """Run the demonstration, and print a few of its answers and the verdict.

    Parameters
    ----------
    out
        The folder for the data, the adapter, the export and the duel.
    model
        The model to start from. Default: SmolLM2-135M-Instruct.
    overwrite
        Discard an earlier demonstration in the folder.
    """
    options = {"model": model} if model else {}
    result = tiltyard.demo(out, overwrite=overwrite, **options)
    lines = [""]
    for example in result.examples:
        lines += [f"{name:>7}: {shorten(text, _EXAMPLE_WIDTH)}" for name, text in example.items()]
        lines.append("")
    show(result, json, [*lines, *result.duel.lines(), report_line(result.duel.out)])
    return 0 if result.duel.verdict == "go" else NOT_WON
