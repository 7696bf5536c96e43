"""A search within a budget of time, as `auto` makes among kinds of model and `tune` among one model's settings.

Both propose trials, and `Search` runs, times and records them. A repeated command goes on from that record.
"""

import gc
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiltyard.core import ranks, safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.settings import Settings
from tiltyard.core.storage import read_record, write_record
from tiltyard.training.run import changes


@dataclass
class Search:
    """A search's record in its folder, whose lock the caller holds. A *trial* is one model that was tried."""

    path: Path
    record: dict[str, Any]
    minutes: float
    """The budget of all trials together, over every command that has worked on the search."""

    @classmethod
    def open(
        cls,
        path: Path,
        minutes: float,
        settings: Settings,
        hashes: dict[str, str],
        may_change: Collection[str],
        overwrite: bool,
    ) -> Self:
        """Return the search that is recorded at `path`, or a new one. Fails if it had other settings or inputs."""
        safe_files.require_free(path)
        if overwrite or not path.exists():
            return cls(path, {"settings": settings.record(), "hashes": digest(hashes), "trials": []}, minutes)
        record = read_record(path)
        differences = changes(
            settings.comparable_record(record["settings"]), settings.record(), [*may_change, "minutes"]
        )
        if record["hashes"] != digest(hashes):
            differences.append("the data or the model changed")
        if differences:
            raise TiltyardError(
                f"{path.parent} holds a different search: {'; '.join(differences)}. Use another --out, or --overwrite."
            )
        return cls(path, record, minutes)

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Every trial that has ended, in order. Each has its `seconds`, and an `ending` such as "finished"."""
        return list(self.record["trials"])

    @property
    def finished(self) -> list[dict[str, Any]]:
        """The trials that ran to their end. Only these count, and only one of these can win."""
        return [trial for trial in self.trials if trial["ending"] == "finished"]

    @property
    def seconds_left(self) -> float:
        """What the trials have left of the budget."""
        return float(60 * self.minutes - sum(trial["seconds"] for trial in self.trials))

    def run_trial(self, train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Call `train`, which returns a trial with its `ending`. Record and return that, with the time that it took."""
        started = time.perf_counter()
        trial = train()
        gc.collect()  # Free its model, which is in a reference cycle, before another is loaded.
        self.update(trials=[*self.trials, trial | {"seconds": time.perf_counter() - started}])
        return self.trials[-1]

    def update(self, **fields: Any) -> None:
        """Set these fields of the record, and write it."""
        self.record |= fields
        write_record(self.path, self.record)


def require_one_real_process(command: str) -> None:
    """Refuse to search under a launcher or in a dry run. A search goes by its own clock."""
    if ranks.size() > 1:
        raise TiltyardError(f"{command} runs in one process. Start it without a launcher.")
    safe_files.require_real_run()
