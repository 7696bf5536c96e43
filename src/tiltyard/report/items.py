"""The items of a finished duel, in the order worth reading them."""

import base64
import math
import mimetypes
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from tiltyard.core.filenames import IMAGES
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_log
from tiltyard.report.classes import Classes

_SIDES = ("challenger", "king")
# These keep a page small enough to open and to send.
_ITEMS, _MISTAKES, _PICTURE_BYTES = 500, 8, 2**24
_MARK = re.compile("<image [0-9a-f]{16}>")
_KINDS = ("loss", "both-wrong", "win", "tie", "both-right", "unscored")
# These score one side against the other or against nothing, so no score is a right answer.
_RELATIVE = ("preference", "win rate", "score as White", "rubric grade", "reward", "feedback")


@dataclass
class Items:
    shown: list[dict[str, Any]]
    counts: Counter[str]
    """Of all items, shown or not, by kind."""
    pictures_left_out: int
    mistakes: list[dict[str, Any]]
    """A few, for the top of the page."""
    right_or_wrong: bool
    """Whether every score is 0 or 1, so that a mean is the share that is right."""
    classes: Classes | None
    prompts: dict[str, str]


def read_items(folder: Path, lower_is_better: bool, metric: str) -> Items:
    outcomes = {side: {row["id"]: row for row in read_log(folder / f"{side}.jsonl")} for side in _SIDES}
    items = [
        item | {side: outcomes[side][item["id"]] for side in _SIDES}
        for item in read_log(folder / "items.jsonl")
        if all(item["id"] in outcomes[side] for side in _SIDES)
    ]
    scores = {item[side]["score"] for item in items for side in _SIDES} - {None}
    solved = scores <= {0, 1} and any("turns" in item["king"]["details"].get("parts", ()) for item in items)
    marked = (
        not lower_is_better
        and (solved or metric.partition(":")[0] not in _RELATIVE)
        and all(0 <= score <= 1 for score in scores)
    )
    binary = marked and scores <= {0, 1}
    items = [_compared(item, lower_is_better, marked) for item in items]
    kinds = [
        sorted((one for one in items if one["kind"] == kind), key=lambda one: -abs(one["lead"])) for kind in _KINDS
    ]
    # Each kind gets its turn within the limit, so that none is buried under another.
    kept = {id(one) for one in [*filter(None, chain.from_iterable(zip_longest(*kinds)))][:_ITEMS]}
    shown = [one for one in chain(*kinds) if id(one) in kept]
    left_out = _embed_pictures([item[side] for item in shown for side in _SIDES], folder.resolve())
    left_out += _embed_images(shown, folder) if any(_MARK.search(one["prompt"]) for one in shown) else 0
    # A file is often sorted by kind, so these are drawn from all over it.
    drawn = (sorted(kind, key=lambda one: (-abs(one["lead"]), digest(one["id"]))) for kind in kinds[:2])
    mistakes = [*filter(None, chain.from_iterable(zip_longest(*drawn)))][:_MISTAKES]
    classes, prompts = Classes.of(one["challenger"] for one in items), {one["id"]: one["prompt"] for one in items}
    return Items(shown, Counter(item["kind"] for item in items), left_out, mistakes, binary, classes, prompts)


def _compared(item: dict[str, Any], lower_is_better: bool, marked: bool) -> dict[str, Any]:
    """Where scores are `marked`, 1 is right and anything less has a mistake in it."""
    ours, theirs = (item[side]["score"] for side in _SIDES)
    if theirs is None:
        return item | {"kind": "unscored", "lead": 0}
    if ours is None:
        return item | {"kind": "both-wrong" if marked and not theirs else "loss", "lead": 0}
    if math.isclose(ours, theirs, rel_tol=1e-5):  # As in the verdict, rounding is no difference.
        return item | {"kind": "tie" if not marked else "both-right" if ours == 1 else "both-wrong", "lead": 0}
    lead = theirs - ours if lower_is_better else ours - theirs
    return item | {"kind": "win" if lead > 0 else "loss", "lead": lead}


def _embed_pictures(outcomes: list[dict[str, Any]], folder: Path) -> int:
    """An outcome may name an image in the duel's folder as `picture` in its details. Returns how many did not fit."""
    room, left_out = _PICTURE_BYTES, 0
    for outcome in outcomes:
        file = (folder / (outcome["details"].get("picture") or "")).resolve()
        kind = mimetypes.guess_type(file)[0] or ""
        if not (kind.startswith("image/") and file.is_relative_to(folder) and file.is_file()):
            continue
        if (room := room - file.stat().st_size) < 0:
            left_out += 1
        else:  # In an <img>, even an SVG runs no script.
            outcome["picture"] = f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
    return left_out


def _embed_images(items: list[dict[str, Any]], folder: Path) -> int:
    """Each item gains the `images` whose marks are in its prompt. Returns how many did not fit."""
    urls, room, left_out = {one["mark"]: one["url"] for one in read_log(folder / IMAGES)}, _PICTURE_BYTES, 0
    for item in items:
        for mark in (one for one in _MARK.findall(item["prompt"]) if one in urls):
            if (room := room - len(urls[mark])) < 0:
                left_out += 1
            else:
                item |= {"images": [*item.get("images", ()), urls[mark]], "prompt": item["prompt"].replace(mark, "")}
    return left_out
