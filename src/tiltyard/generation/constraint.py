"""What an answer must be: one of some labels, valid under a schema, or well-formed where it calls a tool."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.core.contents import CONSTRAINT
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.dropped import Dropped
from tiltyard.data.labels import label_key, read_labels
from tiltyard.data.rows import Row
from tiltyard.data.schema import Checker, Schema, read_schema
from tiltyard.generation.settings import AnswerSettings


@dataclass(frozen=True)
class Constraint:
    labels: tuple[str, ...] = ()
    schema: Schema | None = None
    calls: bool = False
    """Each call must fit one of the row's own tools."""
    temperature: float = 1.0
    """Divides the labels' log-probabilities, which calibrates them. It belongs to one model."""

    def __bool__(self) -> bool:
        return bool(self.labels or self.schema or self.calls)

    @classmethod
    def asked(cls, settings: AnswerSettings, rows: Iterable[Row] = ()) -> "Constraint | None":
        """None where the settings leave it to the model."""
        if settings.labels is None and settings.schema is None:
            return None
        labels, schema = (None if _is(one, "none") else one for one in (settings.labels, settings.schema))
        if labels is not None and schema is not None:
            raise TiltyardError("An answer is a label or fits a schema. Give --labels or --schema, and not both.")
        if labels is not None:
            return cls(read_labels(labels, rows))
        return cls(calls=True) if _is(schema, "tools") else cls(schema=None if schema is None else read_schema(schema))

    @classmethod
    def saved(cls, folder: Path) -> "Constraint":
        if not (folder / CONSTRAINT).exists():
            return cls()
        record = read_record(folder / CONSTRAINT)
        return cls(tuple(record["labels"]), record["schema"], record["calls"], record["temperature"])

    def save(self, folder: Path) -> None:
        write_record(folder / CONSTRAINT, asdict(self))

    @property
    def metric(self) -> str | None:
        """The one that suits it."""
        return "label" if self.labels else "json" if self.schema else "tool-calls" if self.calls else None

    @property
    def identity(self) -> list[Any]:
        """The values that stored hashes hold of it, which are none if answers are free. A schema's order counts."""
        return [self.labels, repr(self.schema), self.calls, self.temperature] if self else []

    @cached_property
    def checker(self) -> Checker:
        assert self.schema
        return Checker(self.schema)

    @cached_property
    def spellings(self) -> dict[str, str]:
        return {label_key(label): label for label in self.labels}

    def conformed(self, rows: Iterable[Row], skipped: Dropped | None = None) -> Iterator[Row]:
        """Rows to learn from, with each answer as the model will have to write it. A row that breaks it is broken."""
        for row in rows:
            messages = list(row.messages)
            try:
                for at in row.turns if self.labels or self.schema else ():
                    messages[at] = messages[at] | {"content": self._spelt(messages[at]["content"])}
                    messages[at].pop("reasoning_content", None)
                if self and row.text is not None:
                    raise ValueError("it has a text and no answer. Name the answers with --answer-column")
            except ValueError as error:
                if skipped is None:
                    raise TiltyardError(f"{row.where}: {error}. (--skip-bad-rows leaves such rows out.)") from error
                skipped.add("with an answer that --labels or --schema rules out", row.where)
            else:
                yield replace(row, messages=messages)

    def _spelt(self, answer: str) -> str:
        if self.labels:
            if label_key(answer) not in self.spellings:
                near = suggest(answer, self.labels)[:200].rstrip(".")
                raise ValueError(f"the answer {answer[:60]!r} is not among the labels. {near}")
            return self.spellings[label_key(answer)]
        if fault := self.checker.fault(answer):
            raise ValueError(f"the answer breaks the schema: {fault}. Fix the row or the schema")
        return self.checker.spelt(answer)


def _is(given: Any, word: str) -> bool:
    return isinstance(given, str) and given.strip().lower() == word
