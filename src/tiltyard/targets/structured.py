"""Answers with a structure that constrained decoding enforces: JSON under a schema, and tool calls."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tiltyard.data.answers.schema import Checker, Schema
from tiltyard.data.rows.row import Row
from tiltyard.targets.target import Target


@dataclass(frozen=True)
class Json(Target):
    """A JSON value that is valid under a schema."""

    schema: Schema

    metric = "json"
    violation = "broke the schema"

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.schema)

    @property
    def json_schema(self) -> Schema:
        return self.schema

    def normalise(self, answer: str, row: Row) -> str:
        if fault := self._checker.fault(answer):
            raise ValueError(f"the answer breaks the schema: {fault}. Fix the row or the schema")
        return self._checker.in_schema_order(answer)

    def subscores(self, answer: str) -> dict[str, float]:
        return {"fits the schema": float(not self._checker.fault(answer))}

    def response_format(self) -> dict[str, Any]:
        # OpenAI's strict mode refuses a schema with an optional key.
        return {"name": "answer", "strict": False, "schema": self.schema}

    def as_settings(self) -> dict[str, Any]:
        return {"schema": self.schema}


@dataclass(frozen=True)
class ToolCalls(Target):
    """Free text, in which each tool call must fit one of the row's own tools."""

    calls: bool = field(default=True, init=False)
    """Marks the saved record, so that `saved_target` can tell it from free text."""

    metric = "tool-calls"
    checks_calls = True

    def as_settings(self) -> dict[str, Any]:
        return {"schema": "tools"}
