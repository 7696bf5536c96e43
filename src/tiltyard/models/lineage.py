"""What a model's folder remembers of its making, so that `duel` and `check` can tell."""

from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.core.storage import read_record, write_record
from tiltyard.models.locate import ModelRef


@dataclass
class Lineage:
    prompts: set[str] = field(default_factory=set)
    """Hashes of the prompts and images trained on, and of the reward models trained against, in every stage so far."""
    replaced: dict[str, str] = field(default_factory=dict)
    """Metadata files that an export had to change, with their SHA-256."""
    source: str = ""
    """A hash of what an export was made from."""
    base: str = ""
    """A sample of the weights that training began on or, for an export, of genesis's."""

    @classmethod
    def read(cls, folder: Path) -> "Lineage":
        if not (folder / "lineage.json").exists():
            return cls()
        record = read_record(folder / "lineage.json")
        return cls(set(record["prompts"].split()), record["replaced"], record["source"], record.get("base", ""))

    @classmethod
    def of(cls, model: ModelRef) -> "Lineage":
        """The prompts that a model, or its base, was trained on."""
        return cls(cls.read(model.folder).prompts | cls.read(model.weights.folder).prompts)

    def write(self, folder: Path) -> None:
        record = {"source": self.source, "replaced": self.replaced, "prompts": " ".join(sorted(self.prompts))}
        write_record(folder / "lineage.json", record | {"base": self.base})
