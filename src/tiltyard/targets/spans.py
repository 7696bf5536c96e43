"""An answer that is any number of spans of the prompt's text, each with one of a fixed set of types."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tiltyard.data.answers.labels import read_labels
from tiltyard.data.answers.schema import Schema
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.locate import locate
from tiltyard.data.spans.mentions import Mention
from tiltyard.data.spans.reader import SpanReader, types_in
from tiltyard.data.spans.span import Span, as_json, text_of
from tiltyard.data.spans.tags import OUTSIDE, bio_tags, types_of
from tiltyard.targets.label import LabelSet, strict_object
from tiltyard.targets.settings import is_word
from tiltyard.targets.span_head import SpanHead


@dataclass(frozen=True)
class Spans(LabelSet):
    """Spans whose types are the `labels`. With none, as when a teacher is to decide them, any type will do.

    A normalised answer quotes each span, as a language model can: `[{"text": "Ada", "label": "PER"}]`. It gives their
    starts too only where the quotes alone would be found at other places, so it always stands for the same offsets.
    """

    spans: bool = field(default=True, init=False)
    """Marks the saved record, so that `saved_target` can tell it from a `Label`'s."""

    streams = False
    metric = "span-f1"
    violation = "was no list of spans in the text"

    @classmethod
    def of(cls, labels: Any, answers: Iterable[str]) -> Spans:
        """Return the target for --labels, which may list types or tags, or for the answers' types if it is `auto`."""
        listed = read_labels(labels, (label for answer in answers for label in types_in(answer)), fewest=1)
        return cls(types_of(listed) if OUTSIDE in listed and not is_word(labels, "auto") else listed)

    @cached_property
    def _reader(self) -> SpanReader:
        return SpanReader(self.labels)

    @property
    def json_schema(self) -> Schema:
        label = {"type": "string", "enum": list(self.labels)} if self.labels else {"type": "string"}
        fields = {"text": {"type": "string"}, "label": label}
        span = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"type": "array", "items": span}

    def describe(self) -> str:
        return f"spans of {len(self.labels):,} type{'s' if len(self.labels) > 1 else ''}"

    def instruction(self) -> str:
        types = f"span of these types: {', '.join(self.labels)}" if self.labels else "named entity"
        return (
            f"In the user's text, find every {types}.\n"
            'Answer with a JSON list such as [{"text": "...", "label": "..."}], and nothing else. Copy each span '
            "exactly as the text has it, and list the spans in the text's order. If there are none, answer []."
        )

    def spans_in(self, answer: str, row: Row) -> list[Span]:
        """Return the spans of a valid answer. Raises ValueError, with a remedy, for any other."""
        located = self._reader.read(answer, text_of(row))
        if located is None:
            example = '[{"start": 0, "end": 3, "label": "PER"}]'
            raise ValueError(f"the answer {answer[:60]!r} is no list of spans. Write it as {example}")
        if located.missing:
            mention = located.missing[0]
            stated = repr(mention.text[:60]) if mention.text else f"from {mention.start} to {mention.end}"
            raise ValueError(f"the span {stated} is not in the text. Correct or remove it")
        if not self.labels:
            return located.spans
        return [span._replace(label=self.find_label(span.label)) for span in located.spans]

    def normalise(self, answer: str, row: Row) -> str:
        text = text_of(row)
        spans = self.spans_in(answer, row)
        quotes = [Mention(span.label, text[span.start : span.end]) for span in spans]
        objects: list[dict[str, Any]] = [{"text": quote.text, "label": quote.label} for quote in quotes]
        if [span[:3] for span in locate(quotes, text).spans] != [span[:3] for span in spans]:
            objects = [quoted | {"start": span.start} for quoted, span in zip(objects, spans, strict=True)]
        return json.dumps(objects, ensure_ascii=False)

    def value(self, answer: str, row: Row) -> Any:
        """Return the spans that are found in the text, or the answer itself if it lists none in any known form."""
        text = text_of(row)
        located = self._reader.read(answer, text)
        return answer if located is None else [as_json(span, text) for span in located.spans]

    def served(self, answer: str, row: Row) -> str:
        value = self.value(answer, row)
        return answer if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def response_format(self) -> dict[str, Any]:
        return strict_object("spans", self.json_schema)

    def head(self) -> SpanHead:
        return SpanHead(bio_tags(self.labels))

    def as_settings(self) -> dict[str, Any]:
        return super().as_settings() | {"task": "spans"}
