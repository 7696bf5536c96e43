"""Tell a source's columns by what a sample of its records holds, and plan how to read them.

`text_columns` finds the texts, and `label_columns` the answers. Whatever was assumed is said in a note, which names the
flag that corrects it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from tiltyard.core.errors import TiltyardError
from tiltyard.data.answers.labels import label_key
from tiltyard.data.answers.scores import read_score
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.files.splits import are_split_names
from tiltyard.data.read_report import ReadReport, listed
from tiltyard.data.rows import column_names
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.column_contents import MISSING_VALUES, Column, columns_of, read_indicator
from tiltyard.data.rows.column_plan import ColumnPlan
from tiltyard.data.rows.joined_tags import find_separator, split_tags
from tiltyard.data.rows.label_columns import AnswerColumns, choose_answers, find_answers
from tiltyard.data.rows.messages import BadRow
from tiltyard.data.rows.span_rows import SkippedAnnotation, span_row
from tiltyard.data.rows.text_columns import TextColumns, find_texts, text_candidates, with_passage
from tiltyard.data.settings import ReadSettings

# The sample is long, since a file that is sorted by label starts with a single one.
_SAMPLE_RECORDS = 50_000
_SAMPLE_CHARS = 2**23
_RECORDS_FOR_SPANS = 100
# Indicator columns that never share a row are a one-hot label, if the rows are at least this many.
_ROWS_TO_ASSUME_ONE_HOT = 20
_OTHER_LAYOUTS = {*column_names.MESSAGES, *column_names.CHOSEN, "request", "input_ids"}


def plan_columns(
    records: Iterator[Record], settings: ReadSettings, dropped: ReadReport
) -> tuple[ColumnPlan, Iterator[Record]]:
    """Return the plan for these records, and an iterator over all of them, since planning reads the first ones."""
    sample: list[Record] = []
    chars = 0
    needs_plan = not (settings.reads_tasks or settings.messages_column or getattr(settings, "task", None) == "spans")
    while needs_plan and (record := next(records, None)):
        sample.append(record)
        has_spans = len(sample) <= _RECORDS_FOR_SPANS and _has_spans(record, settings)
        needs_plan = not (has_spans or _has_usual_layout(record, settings))
        chars += sum(len(cell) if isinstance(cell, str | bytes) else len(str(cell)) for cell in record.fields.values())
        # A duel keeps all its rows in memory anyway, and each logged number must find its label's name.
        if (len(sample) == _SAMPLE_RECORDS or chars > _SAMPLE_CHARS) and not settings.logged_columns():
            break
    readable = [record for record in sample if not record.fault]
    plan = _make_plan(readable, settings, dropped) if needs_plan and readable else None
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
    except SkippedAnnotation:
        return True
    except BadRow:  # It is reported when the record is read. Broken spans are spans too, but a missing column is not.
        return not settings.answer_column


def _make_plan(sample: Sequence[Record], settings: ReadSettings, dropped: ReadReport) -> ColumnPlan | None:
    """Return the plan for records like these, or None if they are to be read by their columns' names alone."""
    logged_keys = set(map(column_key, settings.logged_columns())) - {column_key(settings.answer_column)}
    every_column = columns_of(sample)
    columns = [column for column in every_column if column.key not in logged_keys]
    logged = [column for column in every_column if column.key in logged_keys]
    where = sample[0].where
    if not settings.split and (splits := next(filter(_holds_splits, columns), None)):
        names = listed(splits.counts)
        dropped.note(f"the column {splits.name} names splits ({names}), and all are read. --split chooses one.", "")
    columns = [column for column in columns if not _holds_splits(column)]

    # In a small file, labels need not come back, and may look like texts. A list of them shows their column.
    labels = getattr(settings, "labels", None)
    known = [Column("labels", labels)] if isinstance(labels, list) else []
    unlabelled = [column for column in columns if not (known and column.recognise_labels(known[0]))]

    texts = find_texts(unlabelled, settings) or _unnamed_pair(columns, unlabelled, settings, where)
    if not texts or texts.first.is_nested:
        return None

    # The answer is among the other columns.
    rest = [column for column in columns if column not in texts.all()]
    answers = choose_answers(rest, texts, logged, known, settings)
    if answers.chosen and answers.chosen[0].key not in column_names.ANSWER and not settings.pair_column:
        texts = with_passage(texts, [column for column in rest if column not in answers.chosen])
    is_usual = texts.first.key in (*column_names.PROMPT, "text") and not texts.second
    if answers.conflicting and is_usual and not settings.wants_labels:
        return None  # A metric or a reward may read such columns itself.
    if answers.conflicting and settings.needs_true_answers:
        conflicting = [column for column in rest if column in answers.chosen + answers.conflicting]
        raise TiltyardError(
            f"{where}: the columns {_names(conflicting)} could each be the answer. "
            "Name the true one with --answer-column."
        )
    if not (answers.chosen or settings.answer_column or settings.may_lack_answers) and settings.wants_labels:
        _refuse_broken_scores(rest, sample)
    if is_usual and not (answers.chosen or settings.answer_column):
        return None

    # The plan fills in the flags that would name these columns.
    plan = ColumnPlan(settings, texts.first.key, title=texts.title.key if texts.title else None)
    plan.second_text = texts.second.key if texts.second else None
    if len(answers.chosen) > 1:
        _plan_indicators(plan, answers.chosen)
    elif answers.chosen:
        answers.chosen = [_plan_answer(plan, answers.chosen[0], rest, dropped)]
    elif column_key(settings.answer_column) == "none":
        plan.answer = "none"
    # A column such as `response` is left to the layouts, which check it against the others that could be the answer.
    names_answer = plan.answer and plan.answer not in column_names.ANSWER
    plan.settings = settings.changed(
        prompt_column=plan.text,
        pair_column=plan.second_text or settings.pair_column,
        answer_column=plan.answer if names_answer else settings.answer_column,
        text_column=None,
    )
    _note_plan(plan, texts, answers, settings, dropped)
    return plan


def _refuse_broken_scores(columns: Sequence[Column], sample: Sequence[Record]) -> None:
    """Raise at the first cell that keeps a column of scores from being the answer, if there is one."""
    for column in columns:
        if not column_names.is_score_name(column.name):
            continue
        no_numbers = [index for index, text in enumerate(column.texts) if text and read_score(text) is None]
        stray = [index for index in no_numbers if column.texts[index].casefold() not in MISSING_VALUES]
        if not no_numbers or 2 * len(stray) > column.counts.total():  # A column of words was never one of scores.
            continue
        first = (stray or no_numbers)[0]
        raise TiltyardError(
            f"{sample[first].where}: the column {column.name} holds {column.texts[first][:40]!r}, which is no number. "
            "Write a number there, or leave the cell empty."
        )


def _holds_splits(column: Column) -> bool:
    return "train" in column.keys and are_split_names(column.counts) and len(column.counts) > 1


def _unnamed_pair(
    columns: Sequence[Column], unlabelled: Sequence[Column], settings: ReadSettings, where: str
) -> TextColumns | None:
    """Return two texts as a pair if a label stands beside them. Otherwise several texts are an error."""
    if settings.prompt_column or settings.text_column:
        return None
    candidates = [column for column in text_candidates(unlabelled) if column.is_prose]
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


def _plan_indicators(plan: ColumnPlan, columns: Sequence[Column]) -> None:
    """Make the answer from columns of 0 and 1: a single label if each row has exactly one, and otherwise tags."""
    plan.indicators = {column.key: str(column.name).strip() for column in columns}
    tags_in_row = [sum(map(bool, map(read_indicator, row))) for row in zip(*(c.cells for c in columns), strict=True)]
    task = getattr(plan.settings, "task", None)
    has_one_each = set(tags_in_row) == {1} and len(tags_in_row) >= _ROWS_TO_ASSUME_ONE_HOT
    plan.has_tags = task == "multi-label" or not (has_one_each or task == "label")
    plan.answer = "marked_tags" if plan.has_tags else "marked_label"


def _plan_answer(plan: ColumnPlan, column: Column, columns: Sequence[Column], dropped: ReadReport) -> Column:
    """Plan to read one column of answers, and return it. A column that names its numbers takes its place."""
    settings = plan.settings
    task = getattr(settings, "task", None)
    if not settings.answer_column and task != "score":
        column = next((other for other in columns if other.could_be_answers and other.names_of(column)), column)
    plan.answer = column.key
    plan.missing_values = _missing_values(column, settings)
    plan.names = next(filter(None, map(column.names_of, columns)), {}) if settings.logged_columns() else {}

    is_written = column.key in column_names.ANSWER or column.key in column_names.PROMPT
    if task not in (None, "multi-label") or column.is_nested or (is_written and not task):
        return column
    are_tags = bool(task) or column_names.is_tags_name(column.name) or column.key == "labels"
    if not column.is_lists and (are_tags or not column.is_numbers):
        plan.separator = find_separator(column.counts, are_tags)
    has_blanks = column.counts.total() < len(column.cells)
    is_plural = column_names.is_tags_name(column.name)
    plan.has_tags = bool(task or column.is_lists or plan.separator or (is_plural and has_blanks))
    if plan.has_tags and settings.logged_columns():
        plan.tag_keys = {label_key(str(tag)) for text in column.counts for tag in split_tags(text, plan.separator)}
    # Where some rows say [] for no tags, a blank means something else.
    plan.blank_has_no_tags = has_blanks and [] not in column.lists and not settings.may_lack_answers
    if plan.separator and not task:
        note = f"{column.name} is read as tags joined by {plan.separator!r}. --task label keeps each cell whole."
        dropped.note(note, where="")
    return column


def _missing_values(answers: Column, settings: ReadSettings) -> set[str]:
    """Return the words that count as a blank in the column of answers."""
    task = getattr(settings, "task", None)
    if task == "score":
        return MISSING_VALUES
    if task == "label":  # `N/A` may be one of the labels.
        return answers.missing_values & {"nan"}
    is_free_text = task is not None or (answers.key in column_names.ANSWER and not settings.wants_labels)
    return set() if is_free_text else answers.missing_values


def _note_plan(
    plan: ColumnPlan, texts: TextColumns, answers: AnswerColumns, given: ReadSettings, dropped: ReadReport
) -> None:
    """Say what was assumed, unless flags or usual names said it all."""
    text_names = _names(texts.all(), " and ")
    is_text_known = given.prompt_column or given.text_column or plan.text in (*column_names.PROMPT, "text")
    is_answer_known = given.answer_column or not answers.chosen or plan.answer in column_names.ANSWER
    is_only_label = plan.answer in (*column_names.LABEL, "tags", "score") and not answers.others
    if is_text_known and (is_answer_known or is_only_label) and not texts.second:
        return
    part = "a pair of texts" if texts.second else "the prompt"
    note = f"{text_names} {'are' if len(texts.all()) > 1 else 'is'} read as {part}"
    if plan.indicators and given.needs_true_answers:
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
