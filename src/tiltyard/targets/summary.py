"""The first line of a command's output, which says what the rows were understood to be."""

from collections.abc import Sequence
from itertools import islice

from tiltyard.core.console import counted
from tiltyard.data.answers.labels import listed_labels
from tiltyard.data.rows.row import Row, as_prompt
from tiltyard.data.rows.text_pairs import split_pair
from tiltyard.report.wording import metric_words
from tiltyard.targets.label import Label
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.target import Target

# Rows may be on disk, so only the first are read.
_ROWS_FOR_SHAPE = 200
_ROWS_FOR_TAGS = 50_000


def summarise(rows: Sequence[Row], target: Target | None, metric: str | None = None) -> str:
    """Return a line such as "9,200 texts with 0 to 4 of 48 tags each; scored by micro-F1."."""
    sample = list(islice(rows, _ROWS_FOR_SHAPE))
    described = _describe_target(rows, target) if target and any(row.has_answer for row in sample) else None
    line = _describe_rows(len(rows), sample, has_prompts=described is None)
    if answers := described or _describe_answers(sample):
        line += f" with {answers}"
    return f"{line}; scored by {metric_words(metric)}." if metric else f"{line}."


def summarise_questions(rows: Sequence[Row], target: Target | None) -> str:
    """Return a line such as "500 texts to answer with one of 77 labels each.", for rows whose answers are not read."""
    questions = [as_prompt(row.question) for row in islice(rows, _ROWS_FOR_SHAPE)]
    described = _describe_target([], target) if target else None
    line = f"{_describe_rows(len(rows), questions, has_prompts=described is None)} to answer"
    return f"{line} with {described}." if described else f"{line}."


def _describe_rows(count: int, sample: list[Row], has_prompts: bool) -> str:
    if any(row.rejected for row in sample):
        return counted(count, "preference pair")
    if all(row.text is not None for row in sample):
        return counted(count, "plain text")
    if any(len(row.answer_indices) > 1 for row in sample):
        return counted(count, "conversation")
    if any(split_pair(message["content"]) for row in sample for message in row.prompt[-1:]):
        return f"{counted(count, 'pair')} of texts"
    return counted(count, "prompt" if has_prompts else "text")


def _describe_target(rows: Sequence[Row], target: Target) -> str | None:
    if isinstance(target, Label):
        return f"one of {len(target.labels):,} labels each"
    if isinstance(target, MultiLabel):
        lists = (listed_labels(row.answer) for row in islice(rows, _ROWS_FOR_TAGS))
        if sizes := {len(set(tags)) for tags in lists if tags is not None}:
            how_many = f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else str(min(sizes))
            return f"{how_many} of {len(target.labels):,} tags each"
    return target.describe()


def _describe_answers(sample: list[Row]) -> str | None:
    """Return the words for answers that no target describes, or None for rows that need no answers."""
    if any(row.rejected for row in sample) or all(row.text is not None for row in sample):
        return None
    answers = [row.messages[turn] for row in sample for turn in row.answer_indices]
    if not answers:
        return "no answers"
    if any(answer.get("tool_calls") for answer in answers):
        return "tool calls"
    if all(answer["content"].lstrip().startswith(("{", "[")) for answer in answers):
        return "answers in JSON"
    return "answers in free text"
