"""The disagreements that a person has judged, for the report of a duel with no references.

Those that are still to be judged are left out, since the report would tell which side gave which answer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiltyard.report.items import Item, items_with_outcomes

# Who was right, in the page's order: the challenger's mistakes come first.
_ORDER = ("king", "neither", "challenger", "both")


def judged_items(folder: Path, review: Mapping[str, Any]) -> list[Item]:
    """Return the judged items with both outcomes, and with who was "right" on each."""
    choices = review["choices"]
    items = [item | {"right": choices[item["id"]]} for item in items_with_outcomes(folder) if item["id"] in choices]
    return sorted(items, key=lambda item: _ORDER.index(item["right"]))
