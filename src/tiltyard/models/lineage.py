"""lineage.json, which records what a model was trained on and made from.

With it, `duel` can tell that a model has seen the rows that it is tested on, and `check` what an export has changed.
"""

from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.core.storage import read_record, write_record
from tiltyard.models.locate import ModelRef


@dataclass
class Lineage:
    """The contents of one folder's lineage.json."""

    prompts: set[str] = field(default_factory=set)
    """Hashes of the prompts, images and groups trained on, and of the reward models trained against, in all stages."""
    replaced: dict[str, str] = field(default_factory=dict)
    """Metadata files that an export had to change, with their SHA-256."""
    source: str = ""
    """A hash of what an export was made from."""
    base: str = ""
    """The `weights_sample` of the weights that training began on or, for an export, of genesis's."""

    @classmethod
    def read(cls, folder: Path) -> "Lineage":
        """Return a folder's lineage, which is empty if it has no such file."""
        if not (folder / "lineage.json").exists():
            return cls()
        record = read_record(folder / "lineage.json")
        return cls(
            prompts=set(record["prompts"].split()),
            replaced=record["replaced"],
            source=record["source"],
            base=record.get("base", ""),
        )

    @classmethod
    def of(cls, model: ModelRef) -> "Lineage":
        """Return a lineage that holds only the prompts that a model, or its base, was trained on."""
        return cls(prompts=cls.read(model.folder).prompts | cls.read(model.weights.folder).prompts)

    def write(self, folder: Path) -> None:
        """Write lineage.json into a model's folder."""
        prompts = " ".join(sorted(self.prompts))
        record = {"source": self.source, "replaced": self.replaced, "prompts": prompts, "base": self.base}
        write_record(folder / "lineage.json", record)
