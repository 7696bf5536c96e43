"""The items of a finished duel, in the order worth reading them: the challenger's mistakes first.

An item here is a row of items.jsonl. It gains each side's outcome under "challenger" and "king", a "kind" that says who
won, and the challenger's "lead".
"""

import base64
import math
import mimetypes
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from tiltyard.core.filenames import IMAGES
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_log
from tiltyard.report.classes import Classes, ClassScores, class_scores
from tiltyard.report.marked_text import marked_texts
from tiltyard.report.scatter import Scatter

Item = dict[str, Any]

_SIDES = ("challenger", "king")
# These keep a page small enough to open and to send.
_MAX_ITEMS = 500
_MAX_MISTAKES = 8
_MAX_IMAGE_BYTES = 2**24
# What stands for an image in a stored prompt.
_IMAGE_PLACEHOLDER = re.compile("<image [0-9a-f]{16}>")
# The kinds of item, in the page's order.
_KINDS = ("loss", "both-wrong", "win", "tie", "both-right", "unscored")
_MISTAKE_KINDS = ("loss", "both-wrong")
# These score one side against the other or against nothing, so no score means a right answer.
_RELATIVE_METRICS = ("preference", "win rate", "score as White", "rubric grade", "reward", "feedback")


@dataclass
class Items:
    """What the page shows of a duel's items."""

    shown: list[Item]
    """The items that are listed at the end of the page."""
    counts: Counter[str]
    """The number of items of each kind, shown or not."""
    images_left_out: int
    """The number of images that did not fit in the page."""
    mistakes: list[Item]
    """A few of the challenger's mistakes, for the top of the page."""
    right_or_wrong: bool
    """Whether every score is 0 or 1, so that a mean is the share that is right."""
    classes: Classes | None
    """The challenger's classification metrics, if the answers are labels."""
    class_scores: dict[str, dict[str, ClassScores]]
    """Each side's scores for each label, if the answers are labels, tags or spans."""
    scatters: dict[str, Scatter]
    """Each side's scores beside the true ones, if the answers are scores."""
    prompts: dict[str, str]
    """Each item's prompt, by its id."""


def read_items(folder: Path, lower_is_better: bool, metric: str) -> Items:
    """Read the items in a duel's folder, and choose those to show."""
    items = items_with_outcomes(folder)

    # Decide whether a score measures correctness, so that 1 is right and anything less has a mistake in it.
    scores = {item[side]["score"] for item in items for side in _SIDES} - {None}
    is_binary = scores <= {0, 1}
    has_episodes = any("turns" in item["king"]["details"].get("parts", ()) for item in items)
    is_relative = metric.partition(":")[0] in _RELATIVE_METRICS
    # An environment whose reward is always 0 or 1 says whether its task was solved.
    is_absolute = not is_relative or (is_binary and has_episodes)
    measures_correctness = is_absolute and not lower_is_better and all(0 <= score <= 1 for score in scores)

    # Group the items by kind, with the largest difference between the sides first.
    by_kind: dict[str, list[Item]] = {kind: [] for kind in _KINDS}
    for item in items:
        item["kind"], item["lead"] = _kind_and_lead(item, lower_is_better, measures_correctness)
        by_kind[item["kind"]].append(item)
    for group in by_kind.values():
        group.sort(key=lambda item: -abs(item["lead"]))

    # Each kind gets its turn within the limit, so that none is crowded out by another.
    chosen = {id(item) for item in _round_robin(by_kind.values())[:_MAX_ITEMS]}
    shown = [item for item in chain(*by_kind.values()) if id(item) in chosen]
    images_left_out = _embed_outcome_images(shown, folder.resolve()) + _embed_prompt_images(shown, folder)

    # A file is often sorted by its labels, so ties are broken by a hash, which draws mistakes from all over it.
    mistakes_by_kind = [
        sorted(by_kind[kind], key=lambda item: (-abs(item["lead"]), digest(item["id"]))) for kind in _MISTAKE_KINDS
    ]
    scored = [item for item in items if item["kind"] != "unscored"]
    scatters = {side: Scatter.of(item[side]["details"] for item in items) for side in _SIDES}
    mistakes = _round_robin(mistakes_by_kind)[:_MAX_MISTAKES]
    for item in (*shown, *mistakes):
        item["marked"] = marked_texts(item)
    return Items(
        shown=shown,
        counts=Counter(item["kind"] for item in items),
        images_left_out=images_left_out,
        mistakes=mistakes,
        right_or_wrong=measures_correctness and is_binary,
        classes=Classes.of(item["challenger"] for item in items),
        class_scores={side: class_scores(item[side]["details"] for item in scored) for side in _SIDES},
        scatters={side: scatter for side, scatter in scatters.items() if scatter},
        prompts={item["id"]: item["prompt"] for item in items},
    )


def items_with_outcomes(folder: Path) -> list[Item]:
    """Return the items that both sides have answered, each with the two outcomes."""
    challenger = {outcome["id"]: outcome for outcome in read_log(folder / "challenger.jsonl")}
    king = {outcome["id"]: outcome for outcome in read_log(folder / "king.jsonl")}
    return [
        item | {"challenger": challenger[item["id"]], "king": king[item["id"]]}
        for item in read_log(folder / "items.jsonl")
        if item["id"] in challenger and item["id"] in king
    ]


def _kind_and_lead(item: Item, lower_is_better: bool, measures_correctness: bool) -> tuple[str, float]:
    """Return which of `_KINDS` an item is, and by how much the challenger did better."""
    challenger = item["challenger"]["score"]
    king = item["king"]["score"]
    if king is None:
        return "unscored", 0
    if challenger is None:
        return ("both-wrong" if measures_correctness and king == 0 else "loss"), 0
    if math.isclose(challenger, king, rel_tol=1e-5):  # As in the verdict, rounding is no difference.
        if not measures_correctness:
            return "tie", 0
        return ("both-right" if challenger == 1 else "both-wrong"), 0
    lead = king - challenger if lower_is_better else challenger - king
    return ("win" if lead > 0 else "loss"), lead


def _round_robin(groups: Iterable[list[Item]]) -> list[Item]:
    """Return the first item of each group, then the second of each, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*groups)) if item is not None]


def _embed_outcome_images(items: list[Item], folder: Path) -> int:
    """Give an outcome an "image" if its details name a file in the duel's folder, such as a chess game's last board.

    Return how many did not fit.
    """
    bytes_left = _MAX_IMAGE_BYTES
    left_out = 0
    for outcome in (item[side] for item in items for side in _SIDES):
        file = (folder / (outcome["details"].get("picture") or "")).resolve()
        mime_type = mimetypes.guess_type(file)[0] or ""
        if not (mime_type.startswith("image/") and file.is_relative_to(folder) and file.is_file()):
            continue
        bytes_left -= file.stat().st_size
        if bytes_left < 0:
            left_out += 1
        else:
            # In an <img>, even an SVG runs no script.
            outcome["image"] = f"data:{mime_type};base64,{base64.b64encode(file.read_bytes()).decode()}"
    return left_out


def _embed_prompt_images(items: list[Item], folder: Path) -> int:
    """Replace the placeholders in each item's prompt with a list of "images". Return how many did not fit."""
    if not any(_IMAGE_PLACEHOLDER.search(item["prompt"]) for item in items):
        return 0
    urls = {image["mark"]: image["url"] for image in read_log(folder / IMAGES)}
    bytes_left = _MAX_IMAGE_BYTES
    left_out = 0
    for item in items:
        for placeholder in _IMAGE_PLACEHOLDER.findall(item["prompt"]):
            if placeholder not in urls:
                continue
            bytes_left -= len(urls[placeholder])
            if bytes_left < 0:
                left_out += 1
            else:
                item.setdefault("images", []).append(urls[placeholder])
                item["prompt"] = item["prompt"].replace(placeholder, "")
    return left_out
