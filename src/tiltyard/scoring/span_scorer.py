"""The scorer of spans. A span is right if its start, its end and its type are all those of a true span.

`span-f1` is the F1 of all the items' spans together, which is what CoNLL reports and what nervaluate calls `strict`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.answers.labels import label_key
from tiltyard.data.rows.row import Row
from tiltyard.data.spans.locate import Located
from tiltyard.data.spans.reader import SpanReader, types_in
from tiltyard.data.spans.span import text_of
from tiltyard.scoring.scorer import Scorer, by_last_answer
from tiltyard.scoring.set_metrics import Counts, SetMetric, count_matches, item_f1

SPAN_F1 = "span-f1"


def span_scorer() -> Scorer:
    """Return the scorer of `span-f1`. It knows no types yet."""
    scorer = Scorer(SPAN_F1, SPAN_F1, score=None, usable=_has_true_spans, bounds=(0, 1))
    return knowing_types(replace(scorer, set_metric=SetMetric("micro-f1")), rows=(), labels=())


def knowing_types(scorer: Scorer, rows: Sequence[Row], labels: Sequence[str]) -> Scorer:
    """Return a scorer of a whole set that counts spans, knowing the references' types and any further `labels`."""
    true_types = {label for row in rows for label in types_in(row.answer)}
    true_keys = set(map(label_key, true_types))
    reader = SpanReader(true_types | {label for label in labels if label_key(label) not in true_keys})

    def read(answer: str, row: Row) -> Located | None:
        return reader.read(after_thinking(answer), text_of(row))

    def count(answer: str, row: Row) -> Counts | None:
        given = read(answer, row)
        true = read(row.answer, row)
        if given is None or true is None:
            return None
        return count_matches(_keys(given), _keys(true), label_of=lambda key: key[0])

    def score(answer: Answer, row: Row) -> float | None:
        counts = count(answer.full_text, row)
        return None if counts is None else item_f1(counts)

    def details(answer: str, row: Row) -> dict[str, Any]:
        """What the report needs to mark both lists of spans in the text, which ends the item's prompt."""
        given = read(answer, row)
        true = read(row.answer, row)
        return {
            "characters": len(text_of(row)),
            "true_spans": [list(span[:3]) for span in true.spans] if true else [],
            "spans": given and [list(span) for span in given.spans],
            "not_in_text": [[mention.text, mention.label] for mention in given.missing] if given else [],
        }

    return replace(scorer, score=by_last_answer(score), count=count, details=details, label_reader=None)


def _keys(located: Located) -> list[tuple[str, object, object]]:
    """Return what identifies each span. A mention that is not in the text counts too, and matches no true span."""
    keys: list[tuple[str, object, object]] = [(span.label, span.start, span.end) for span in located.spans]
    return keys + [(mention.label, mention.text, (mention.start, mention.end)) for mention in located.missing]


def _has_true_spans(row: Row) -> bool:
    located = SpanReader().read(row.answer, text_of(row)) if row.has_answer else None
    return located is not None and not located.missing
