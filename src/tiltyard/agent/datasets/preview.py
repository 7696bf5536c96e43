"""`agent inspect`: the first rows of a pack, with what a trainer should check in each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.packs import read_pack
from tiltyard.agent.settings import InspectSettings
from tiltyard.agent.turns.protocol import command_of
from tiltyard.core.errors import TiltyardError

_SHOWN_COLUMNS = ("sample_id", "kind", "phase", "rewrite_mode", "submit_marker", "submit_command")


@dataclass
class Preview:
    """How many rows a pack has, and a summary of each of the first."""

    rows: int
    shown: list[dict[str, Any]]


def inspect(pack: str | Path, **options: Any) -> Preview:
    """Summarise a pack's first rows, or a pair's chosen side. Options are `tiltyard agent inspect`'s flags."""
    settings = InspectSettings.parse({"pack": pack, **options})
    any_marker = settings.load_profile().any_marker
    preview = Preview(rows=0, shown=[])
    for record in read_pack(settings.pack):
        text = record.fields.get("completion") or record.fields.get("chosen")
        if not isinstance(text, str):
            raise TiltyardError(f"{record.where}: the row has no completion. Give a pack that `tiltyard agent` wrote.")
        preview.rows += 1
        if preview.rows <= settings.n:
            command = command_of(text)
            summary = {name: record.fields.get(name) for name in _SHOWN_COLUMNS}
            summary["think_closed"] = "<think>" in text and "</think>" in text
            summary["bash"] = command
            summary["marker_in_bash"] = bool(any_marker.search(command))
            preview.shown.append(summary)
    return preview
