"""Decide how to read records whose columns have no usual layout, from a sample of them.

The result is a `ColumnPlan`: the flags that the user would otherwise have given, such as --prompt-column, and a few
changes to the cells, such as splitting `late|damaged` into a list. Whatever was assumed is said in a note, which names
the flag that corrects it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.labels import whole_value
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.files.splits import are_split_names
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.rows import column_names
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.column_contents import Column, columns_of, find_column, read_mark
from tiltyard.data.rows.joined_tags import find_separator, split_tags
from tiltyard.data.rows.label_columns import AnswerColumns, find_answers
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.rows.span_rows import Rejected, span_row
from tiltyard.data.rows.text_columns import TextColumns, find_texts, text_candidates, with_passage
from tiltyard.data.settings import ReadSettings

# The sample is long, since a file that is sorted by label starts with a single one.
_SAMPLE_RECORDS = 50_000
_SAMPLE_CHARS = 2**23
_RECORDS_FOR_SPANS = 100
# Columns of marks that never share a row are one label, if the rows are at least this many.
_ROWS_TO_ASSUME_ONE_MARK = 20
# A column such as `response` with this many different sentences gives way to a column of labels, if labels are wanted.
_DISTINCT_TEXTS_TO_DOUBT_LABELS = 100
_OTHER_LAYOUTS = {*column_names.MESSAGES, *column_names.CHOSEN, "request", "input_ids"}

Fields = dict[Any, Any]


@dataclass
class ColumnPlan:
    """How to read each record of a source. With no `text`, records are read as they are."""

    settings: ReadSettings
    text: str | None = None
    """The key of the column of texts. The fields below hold keys too."""
    title: str | None = None
    answer: str | None = None
    marks: dict[str, str] = field(default_factory=dict)
    """For each column of 0 and 1, the tag that it marks. Together they make the answer."""
    has_tags: bool = False
    separator: str | None = None
    """What joins the tags in a cell."""
    blank_has_no_tags: bool = False
    """Otherwise a blank cell means that the row is unlabelled."""
    names: dict[str, str] = field(default_factory=dict)
    """The name for each label's number, where the file has a column of each."""

    def applies_to(self, fields: Fields) -> bool:
        """Return whether a record is read by this plan. Among labelled texts, one with no label stays a plain text."""
        keys = set(map(column_key, fields))
        is_plain_text = self.text == "text" and self.answer in column_names.LABEL and self.answer not in keys
        return self.text in keys and not (is_plain_text and not self.has_tags)

    def rewrite(self, fields: Fields) -> Fields:
        """Return a record's fields with the title above the text, and the answer in one column."""
        names = {column_key(name): name for name in fields}
        fields = dict(fields)
        if self.title in names and self.text:
            paragraphs = [as_text(fields.pop(names[self.title])), as_text(fields[names[self.text]])]
            fields[names[self.text]] = "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())
        if self.answer:
            name = names.get(self.answer, self.answer)
            answer = fields.get(name)
            if self.marks:
                tags = [tag for key, tag in self.marks.items() if _is_marked(fields.pop(names.get(key), None), tag)]
                answer = tags if self.has_tags else _only_tag(tags)
            fields[name] = self._as_tags(answer)
        return fields

    def with_logged_answers(self, fields: Fields) -> Fields:
        """Return a record's fields with each contestant's logged answer in the same form as the row's own."""
        if not (self.names or self.has_tags):
            return fields
        logged = set(map(column_key, self.settings.logged_columns()))

        def respelt(cell: Any) -> Any:
            return self._as_tags(self.names.get(whole_value(as_text(cell)) or "", cell))

        return {name: respelt(cell) if column_key(name) in logged else cell for name, cell in fields.items()}

    def _as_tags(self, cell: Any) -> Any:
        if not self.has_tags or not (as_text(cell).strip() or self.blank_has_no_tags):
            return cell
        return split_tags(cell, self.separator)


def planned(
    records: Iterator[Record], settings: ReadSettings, dropped: ReadReport
) -> tuple[ColumnPlan, Iterator[Record]]:
    """Return the plan for these records, and the records again, since the first have been looked at."""
    sample: list[Record] = []
    chars = 0
    is_open = not (settings.reads_tasks or settings.messages_column or getattr(settings, "task", None) == "spans")
    while is_open and (record := next(records, None)):
        sample.append(record)
        has_spans = len(sample) <= _RECORDS_FOR_SPANS and _has_spans(record, settings)
        is_open = not (has_spans or _has_usual_layout(record, settings))
        chars += sum(len(cell) if isinstance(cell, str | bytes) else len(str(cell)) for cell in record.fields.values())
        # A duel keeps all its rows in memory anyway, and each logged number must find its label's name.
        if (len(sample) == _SAMPLE_RECORDS or chars > _SAMPLE_CHARS) and not settings.logged_columns():
            break
    whole = [record for record in sample if not record.fault]
    plan = _make_plan(whole, settings, dropped) if is_open and whole else None
    return plan or ColumnPlan(settings), chain(sample, records)


def _has_usual_layout(record: Record, settings: ReadSettings) -> bool:
    """Return whether names alone say how to read a record. Where labels are wanted, its answers may not be them."""
    keys = {column_key(name) for name, cell in record.fields.items() if cell is not None}
    if settings.prompt_column or settings.answer_column:
        return False
    if settings.text_column and not settings.wants_labels:
        return True
    is_answered_prompt = not (keys.isdisjoint(column_names.PROMPT) or keys.isdisjoint(column_names.ANSWER))
    return not keys.isdisjoint(_OTHER_LAYOUTS) or (is_answered_prompt and not settings.wants_labels)


def _has_spans(record: Record, settings: ReadSettings) -> bool:
    try:
        return span_row(Cells(record, ReadReport(quiet=True)), settings) is not None
    except Rejected:
        return True
    except BadRow:  # It is reported when the record is read. Broken spans are spans too, but a missing column is not.
        return not settings.answer_column


def _make_plan(sample: Sequence[Record], settings: ReadSettings, dropped: ReadReport) -> ColumnPlan | None:
    logged_keys = set(map(column_key, settings.logged_columns())) - {column_key(settings.answer_column)}
    every_column = columns_of(sample)
    columns = [column for column in every_column if column.key not in logged_keys]
    logged = [column for column in every_column if column.key in logged_keys]
    where = sample[0].where
    if not settings.split and (splits := next(filter(_holds_splits, columns), None)):
        note = (
            f"the column {splits.name} names splits ({listed(splits.counts)}), and all are read. --split chooses one."
        )
        dropped.note(note, where="")
    columns = [column for column in columns if not _holds_splits(column)]

    texts = find_texts(columns, settings) or _unnamed_pair(columns, settings, where)
    if not texts or texts.first.is_nested:
        return None
    rest = [column for column in columns if column not in texts.all()]
    answers = _choose_answers(rest, texts, logged, settings)
    if answers.chosen and answers.chosen[0].key not in column_names.ANSWER and not settings.pair_column:
        texts = with_passage(texts, [column for column in rest if column not in answers.chosen])
    if answers.rivals and settings.needs_true_answers:
        rivals = [column for column in rest if column in answers.chosen + answers.rivals]
        raise TiltyardError(
            f"{where}: the columns {_names(rivals)} could each be the answer. Name the true one with --answer-column."
        )

    is_usual = texts.first.key in (*column_names.PROMPT, "text") and not texts.second
    if is_usual and not (answers.chosen or settings.answer_column):
        return None

    plan = ColumnPlan(settings, texts.first.key, title=texts.title.key if texts.title else None)
    if len(answers.chosen) > 1:
        _plan_marks(plan, answers.chosen)
    elif answers.chosen:
        answers.chosen = [_plan_answer(plan, answers.chosen[0], rest, dropped)]
    elif column_key(settings.answer_column) == "none":
        plan.answer = "none"
    # A column such as `response` is left to the layouts, which check it against the others that could be the answer.
    names_answer = plan.answer and plan.answer not in column_names.ANSWER
    plan.settings = settings.changed(
        prompt_column=plan.text,
        pair_column=texts.second.key if texts.second else settings.pair_column,
        answer_column=plan.answer if names_answer else settings.answer_column,
        text_column=None,
    )
    _note_plan(plan, texts, answers, settings, dropped)
    return plan


def _holds_splits(column: Column) -> bool:
    return "train" in column.keys and are_split_names(column.counts) and len(column.counts) > 1


def _unnamed_pair(columns: Sequence[Column], settings: ReadSettings, where: str) -> TextColumns | None:
    """Return two texts as a pair if a label stands beside them. Otherwise several texts are an error."""
    if settings.prompt_column or settings.text_column:
        return None
    candidates = [column for column in text_candidates(columns) if column.is_prose]
    rest = [column for column in columns if column not in candidates]
    has_label = settings.answer_column or find_answers(rest, "", True, None).chosen
    is_answer = any(column.key == column_key(settings.answer_column) for column in candidates)
    if len(candidates) == 2 and has_label and not (settings.pair_column or is_answer):
        return TextColumns(*candidates)
    if len(candidates) < 2:
        return None
    raise TiltyardError(
        f"{where}: several columns hold text: {_names(candidates)}. Name the one to read with --prompt-column, any "
        "second text with --pair-column, and the answer with --answer-column."
    )


def _choose_answers(
    columns: Sequence[Column], texts: TextColumns, logged: Sequence[Column], settings: ReadSettings
) -> AnswerColumns:
    """Return the answers' columns: the one that the user named, one of a usual name, or else by their contents."""
    if settings.answer_column:
        requested = find_column(columns, [column_key(settings.answer_column)])
        return AnswerColumns([requested] if requested else [])
    task = getattr(settings, "task", None)
    written = find_column([column for column in columns if column.counts], column_names.ANSWER)
    is_free_text = written and written.is_prose and len(written.counts) >= _DISTINCT_TEXTS_TO_DOUBT_LABELS
    if written and not (settings.wants_labels and is_free_text):
        return AnswerColumns([written])

    has_usual_text = texts.first.key in (*column_names.PROMPT, "text") and not texts.second
    by_contents = settings.wants_labels or not has_usual_text
    if task in ("text", "json", "tool-calls") and texts.first.key == "text":
        columns = [column for column in columns if column.key in column_names.LABEL]
    sorts_rows = column_key(getattr(settings, "by", None))
    columns = [column for column in columns if column.key != sorts_rows or column.key in column_names.LABEL]
    by_name = find_answers(columns, texts.first.key, False, task)
    if by_name.chosen or settings.may_lack_answers:
        return by_name
    if written:
        return AnswerColumns([written])
    # A column that shares no answer with a contestant or with a list of labels is no reference for them.
    labels = getattr(settings, "labels", None)
    known = [*logged, *([Column("labels", labels)] if isinstance(labels, list) else [])]
    if known and task not in ("multi-label", "score"):
        columns = [column for column in columns if _may_share_answers(column, known)]
    return find_answers(columns, texts.first.key, by_contents or bool(known), task)


def _may_share_answers(column: Column, known: Sequence[Column]) -> bool:
    names = {column.key}  # It may be the column of one tag.
    return any(not other.keys.isdisjoint(column.keys | names) for other in known)


def _plan_marks(plan: ColumnPlan, columns: Sequence[Column]) -> None:
    """Make the answer from columns of 0 and 1: a single label if each row has exactly one, and otherwise tags."""
    plan.marks = {column.key: str(column.name).strip() for column in columns}
    marks_in_row = [sum(map(bool, map(read_mark, row))) for row in zip(*(c.cells for c in columns), strict=True)]
    task = getattr(plan.settings, "task", None)
    has_one_each = set(marks_in_row) == {1} and (
        len(marks_in_row) >= _ROWS_TO_ASSUME_ONE_MARK or isinstance(getattr(plan.settings, "labels", None), list)
    )
    plan.has_tags = task == "multi-label" or not (has_one_each or task == "label")
    plan.answer = "marked_tags" if plan.has_tags else "marked_label"


def _plan_answer(plan: ColumnPlan, column: Column, columns: Sequence[Column], dropped: ReadReport) -> Column:
    """Plan to read one column of answers, and return it. A column that names its numbers takes its place."""
    settings = plan.settings
    task = getattr(settings, "task", None)
    if not settings.answer_column and task != "score":
        column = next((other for other in columns if other.could_be_answers and other.names_of(column)), column)
    plan.answer = column.key
    plan.names = next(filter(None, map(column.names_of, columns)), {}) if settings.logged_columns() else {}

    is_written = column.key in column_names.ANSWER or column.key in column_names.PROMPT
    if task not in (None, "multi-label") or column.is_nested or (is_written and not task):
        return column
    are_tags = bool(task) or column_names.names_tags(column.name) or column.key == "labels"
    if not column.is_lists and (are_tags or not column.is_numbers):
        plan.separator = find_separator(column.counts, are_tags)
    has_blanks = column.counts.total() < len(column.cells)
    is_plural = column_names.names_tags(column.name)
    plan.has_tags = bool(task or column.is_lists or plan.separator or (is_plural and has_blanks))
    # Where some rows say [] for no tags, a blank means something else.
    plan.blank_has_no_tags = has_blanks and [] not in column.lists and not settings.may_lack_answers
    if plan.separator and not task:
        note = f"{column.name} is read as tags joined by {plan.separator!r}. --task label keeps each cell whole."
        dropped.note(note, where="")
    return column


def _note_plan(
    plan: ColumnPlan, texts: TextColumns, answers: AnswerColumns, given: ReadSettings, dropped: ReadReport
) -> None:
    """Say what was assumed, unless flags or usual names said it all."""
    text_names = _names(texts.all(), " and ")
    is_text_known = given.prompt_column or given.text_column or plan.text in (*column_names.PROMPT, "text")
    is_answer_known = given.answer_column or not answers.chosen or plan.answer in column_names.ANSWER
    is_only_label = given.wants_labels and plan.answer in column_names.LABEL and not answers.others
    if is_text_known and (is_answer_known or is_only_label) and not texts.second:
        return
    part = "a pair of texts" if texts.second else "the prompt"
    note = f"{text_names} {'are' if len(texts.all()) > 1 else 'is'} read as {part}"
    if plan.marks and given.needs_true_answers:
        note += f", and these columns as its {'tags' if plan.has_tags else 'label'}: {_names(answers.chosen)}"
    elif answers.chosen and given.needs_true_answers:
        note += f", and {_names(answers.chosen)} as its answer"
    others = [column for column in answers.others if column not in answers.chosen]
    if others and given.needs_true_answers:
        note += f". If the answer is {_names(others, ' or ')}, name it with --answer-column"
    elif plan.text == "text" and not (given.wants_labels or texts.second):
        note += ". --text-column text reads the text alone"
    elif texts.second:
        note += ". --pair-column none reads one text"
    else:
        note += ". --prompt-column and --answer-column name others"
    dropped.note(f"{note}.", where="")


def _names(columns: Sequence[Column], last_joint: str = ", ") -> str:
    names = [column.name for column in columns]
    return last_joint.join(map(str, names)) if len(names) == 2 else listed(names)


def _is_marked(cell: Any, tag: str) -> bool:
    is_marked = read_mark(cell)
    if is_marked is None:
        raise BadRow(f"the column {tag} holds {as_text(cell)[:40]!r}, and earlier rows have 0 or 1. Fix the cell.")
    return is_marked


def _only_tag(tags: list[str]) -> str | None:
    if len(tags) > 1:
        raise BadRow(f"the row is marked {' and '.join(tags[:2])}. If a row may have several, pass --task multi-label.")
    return tags[0] if tags else None
