"""The scorers of labels and tags: `label`, which is accuracy, and the metrics of a whole set.

How an answer is read depends on the labels that exist. So a scorer is made twice: first from its name alone, and then
with `knowing_labels` once the rows have been read.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tiltyard.contestants.contestant import Answer
from tiltyard.data.rows.row import Row
from tiltyard.scoring.label_reader import LabelReader
from tiltyard.scoring.reading import final_answer
from tiltyard.scoring.scorer import Scorer, by_last_answer
from tiltyard.scoring.set_metrics import Counts, SetMetric, count_matches, item_f1

# A label is rare if the commonest has this many times its rows.
_TIMES_RARER = 4
# Labels are imbalanced if at least this share of them are rare.
_SHARE_OF_RARE_LABELS = 0.25
# With fewer rows of the commonest label, even labels may look that uneven by chance.
_FEWEST_OF_COMMONEST = 20


def label_scorer(set_metric: SetMetric | None = None) -> Scorer:
    """Return the scorer of accuracy or, with a `set_metric`, of that. It knows no labels yet."""
    name = set_metric.name if set_metric else "label"
    return Scorer(
        name,
        identity=name,
        score=by_last_answer(
            lambda answer, row: LabelReader(labels=[row.answer]).matches(answer.full_text, row.answer)
        ),
        usable=lambda row: bool(row.prompt and final_answer(row.answer).strip()),
        bounds=(0, 1),
        label_reader=LabelReader(),
        set_metric=set_metric,
    )


def knowing_labels(scorer: Scorer, rows: Sequence[Row], labels: Sequence[str]) -> Scorer:
    """Return a scorer of labels that knows those of the rows' references, and any further `labels`."""
    reader = LabelReader(rows, labels)
    scorer = replace(scorer, label_reader=reader)
    # Under `label`, a list of tags is one answer, which is wholly right or wrong.
    if not (scorer.set_metric and reader.has_tags):
        return replace(scorer, score=by_last_answer(lambda answer, row: reader.matches(answer.full_text, row.answer)))

    def count_tags(answer: str, row: Row) -> Counts | None:
        given = reader.read_tags(answer)
        return None if given is None else count_matches(given, reader.read_tags(row.answer) or ())

    def score_tags(answer: Answer, row: Row) -> float | None:
        counts = count_tags(answer.full_text, row)
        return None if counts is None else item_f1(counts)

    return replace(scorer, score=by_last_answer(score_tags), count=count_tags)


def is_imbalanced(labels: Iterable[str]) -> bool:
    """Return whether these labels, one for each row, are so uneven that accuracy would hide the rare ones."""
    sizes = Counter(labels).values()
    commonest = max(sizes, default=0)
    rare = sum(_TIMES_RARER * size <= commonest for size in sizes)
    return commonest >= _FEWEST_OF_COMMONEST and rare >= _SHARE_OF_RARE_LABELS * len(sizes)
