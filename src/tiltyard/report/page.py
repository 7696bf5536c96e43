"""One self-contained page for a run, a duel or several runs, drawn from their folders alone."""

import base64
import mimetypes
from collections import defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from tiltyard.errors import TiltyardError
from tiltyard.runs import read_log, read_record, write_text

_CHARTS = {
    "loss": "Loss",
    "reward": "Reward",
    "margin": "Preference margin",
    "accuracy": "Preference accuracy",
    "length": "Tokens in an answer",
    "entropy": "Entropy",
    "kl": "KL from the reference",
    "tokens_per_second": "Tokens a second",
    "lr": "Learning rate",
}
_POINTS, _ITEMS, _CHARS, _PICTURE_BYTES = 400, 300, 4000, 2**23


def write_report(*folders: str | Path, out: str | Path | None = None) -> Path:
    """Draw the report of a run or a duel, or overlay several runs. Returns the page's path."""
    from tiltyard.report import charts

    paths = [Path(folder) for folder in folders]
    if not paths:
        raise TiltyardError("Name the folder of a run or a duel.")
    for path in paths:
        if not (path / "run.json").exists() and not (path / "duel.json").exists():
            raise TiltyardError(f"{path} holds neither run.json nor duel.json. Give the --out of a run or a duel.")
    runs = {str(path): read_record(path / "run.json") for path in paths if (path / "run.json").exists()}
    duels = {str(path): duel for path in paths if (duel := _duel(path / "duel" if str(path) in runs else path))}
    page = Environment(loader=PackageLoader("tiltyard.report", "assets"), autoescape=True).get_template("page.jinja")
    text = page.render(
        title=" against ".join(path.resolve().name for path in paths),
        several=len(paths) > 1,
        runs=runs,
        duels=duels,
        interval=charts.interval,
        charts={title: charts.curves(series) for title, series in _series(runs).items()},
        limit=_CHARS,
    )
    target = Path(out) if out else paths[0] / "report.html" if len(paths) == 1 else Path("comparison.html")
    write_text(target, text)
    return target


def _series(runs: dict[str, dict[str, Any]]) -> dict[str, dict[str, list[tuple[float, float]]]]:
    found: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(dict)
    for name, record in runs.items():
        rows = [{"step": 0, **record.get("before", {})}, *read_log(Path(name) / "metrics.jsonl")]
        for key, title in _CHARTS.items():
            for column, label in ((key, "training"), (f"eval_{key}", "held out")):
                if points := [(row["step"], row[column]) for row in rows if column in row]:
                    found[title][f"{Path(name).name}: {label}" if len(runs) > 1 else label] = _thinned(points)
    return found


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _POINTS)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]


def _duel(folder: Path) -> dict[str, Any] | None:
    """A finished duel, with the items on which the sides differ most."""
    record = read_record(folder / "duel.json") if (folder / "duel.json").exists() else {}
    if "result" not in record:
        return None
    ours, theirs = ({row["id"]: row for row in read_log(folder / f"{side}.jsonl")} for side in ("challenger", "king"))
    items: list[dict[str, Any]] = []
    for item in read_log(folder / "items.jsonl"):
        if item["id"] in ours and item["id"] in theirs:
            one, other = ours[item["id"]], theirs[item["id"]]
            lead = 0 if None in (one["score"], other["score"]) else one["score"] - other["score"]
            items.append(
                item | {"challenger": one, "king": other, "lead": -lead if record["lower_is_better"] else lead}
            )
    # Wins and losses alternate, largest first, so that a few losses are not buried under many wins.
    ranked = [
        sorted((one for one in items if one["lead"] * sign > 0), key=lambda one: -abs(one["lead"])) for sign in (1, -1)
    ]
    mixed = [side[rank] for rank in range(len(items)) for side in ranked if rank < len(side)]
    shown = (mixed + [one for one in items if not one["lead"]])[:_ITEMS]
    _embed_pictures([one[side] for one in shown for side in ("challenger", "king")], folder)
    counts = {"wins": len(ranked[0]), "losses": len(ranked[1]), "ties": len(items) - len(mixed)}
    return record | {"shown": shown, "counts": counts, "total": len(items)}


def _embed_pictures(outcomes: list[dict[str, Any]], folder: Path) -> None:
    """An outcome may name an image in the duel's folder as `picture` in its details."""
    room = _PICTURE_BYTES
    for outcome in outcomes:
        file = (folder / outcome["details"].get("picture", "")).resolve()
        kind = mimetypes.guess_type(file)[0] or ""
        if kind.startswith("image/") and file.is_relative_to(folder.resolve()) and file.is_file():
            room -= file.stat().st_size
            if room >= 0:
                outcome["picture"] = f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
