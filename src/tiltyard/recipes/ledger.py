"""A recipe folder's kings and duels. One file holds both, so that a duel and its crowning are one write."""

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
    """Models inside the folder are named relative to it."""

    kings: list[str] = field(default_factory=list)
    """Oldest first. The last one reigns."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """Every duel, and every restoring of an earlier king."""

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        if not (folder / "ledger.json").exists():
            return cls()
        record = read_record(folder / "ledger.json")
        return cls(record["kings"], record["events"])

    def record(self, folder: Path, event: dict[str, Any]) -> None:
        self.events.append({"time": datetime.now(UTC).isoformat(timespec="seconds"), **event})
        write_record(folder / "ledger.json", asdict(self))
        self.link(folder)

    def link(self, folder: Path) -> None:
        """Point `king` at the reigning model. A king on the Hub has no folder to point at."""

        def point() -> None:
            link = folder / "king"
            safe_files.adopt(*old_king_link(link, self.kings, self.events))
            safe_files.require_free(link)
            if not self.kings or not (folder / self.kings[-1]).is_dir():
                safe_files.remove(link)
            elif not link.is_symlink() or str(link.readlink()) != self.kings[-1]:
                with safe_files.scratch(folder) as made:
                    (made / link.name).symlink_to(self.kings[-1], target_is_directory=True)
                    safe_files.install(made, folder)

        ranks.on_main(point)


def king(folder: str | Path, restore: bool = False) -> Ledger:
    """The ledger of a recipe's folder. With `restore`, the king before the present one reigns again."""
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
    path = Path(model)
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else model


def full_name(stored: str, folder: Path) -> str:
    return str(folder / stored) if (folder / stored).is_dir() else stored
