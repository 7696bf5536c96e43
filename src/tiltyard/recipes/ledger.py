"""The ledger of a recipe's folder: which models have been king, and every duel that was played.

One file holds both, so that a duel and the change of king that it causes are one write.
"""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tiltyard.core import ranks, safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.files import old_king_link
from tiltyard.core.storage import locked, read_record, write_record


@dataclass
class Ledger:
    """The contents of `ledger.json`. Models inside the recipe's folder are named relative to it."""

    kings: list[str] = field(default_factory=list)
    """Oldest first. The last one is the present king."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """Every duel, and every restoring of an earlier king."""

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        """Return a folder's ledger, which is empty before its first duel."""
        if not (folder / "ledger.json").exists():
            return cls()
        record = read_record(folder / "ledger.json")
        return cls(record["kings"], record["events"])

    def is_king(self, name: str) -> bool:
        """Return whether the model with this stored name is the present king."""
        return bool(self.kings) and self.kings[-1] == name

    def record(self, folder: Path, event: dict[str, Any]) -> None:
        """Add an event, and save it together with any change that was made to `kings`."""
        self.events.append({"time": datetime.now(UTC).isoformat(timespec="seconds"), **event})
        write_record(folder / "ledger.json", asdict(self))
        self.link(folder)

    def link(self, folder: Path) -> None:
        """Point the symbolic link `king` at the present king. A king on the Hub has no folder, and gets no link."""

        def update_link() -> None:
            link = folder / "king"
            safe_files.adopt(*old_king_link(link, self.kings, self.events))
            safe_files.require_free(link)
            if not self.kings or not (folder / self.kings[-1]).is_dir():
                safe_files.remove(link)
            elif not link.is_symlink() or str(link.readlink()) != self.kings[-1]:
                with safe_files.scratch(folder) as scratch:
                    (scratch / link.name).symlink_to(self.kings[-1], target_is_directory=True)
                    safe_files.install(scratch, folder)

        ranks.on_main(update_link)


def king(folder: str | Path, restore: bool = False) -> Ledger:
    """Return the ledger of a recipe's folder. With `restore`, first make the previous king the present one again."""
    folder = Path(folder).expanduser()
    if not (folder / "ledger.json").exists():
        raise TiltyardError(f"{folder} has no ledger.json. Give the `out` of a recipe that has played a duel.")
    if restore:
        with locked(folder):
            ledger = Ledger.read(folder)
            if len(ledger.kings) < 2:
                raise TiltyardError(f"{folder} has no earlier king to restore.")
            deposed = ledger.kings.pop()
            ledger.record(folder, {"event": "restore", "deposed": deposed, "king": ledger.kings[-1]})
    return Ledger.read(folder)


def stored_name(model: str, folder: Path) -> str:
    """Return a model's name as the ledger holds it: relative to the folder if it lies there, so that can be moved."""
    path = Path(model)
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else model


def full_name(stored: str, folder: Path) -> str:
    """Return the name by which a model in the ledger is loaded. This undoes `stored_name`."""
    return str(folder / stored) if (folder / stored).is_dir() else stored
