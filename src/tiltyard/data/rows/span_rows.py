"""The layouts of rows whose answers are spans. Each becomes a prompt, and an answer that lists the spans as JSON.

text, spans          offsets, as objects or as [start, end, label]. spaCy, Prodigy, Presidio and doccano write these
tokens, ner_tags     a tag for each token, as in Hugging Face data sets and CoNLL files
data, annotations    Label Studio's export
"""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tiltyard.data.answers.label_files import labels_in_file
from tiltyard.data.rows import column_names
from tiltyard.data.rows.cells import Cells
from tiltyard.data.rows.messages import BadRow, as_text, unpack
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings
from tiltyard.data.spans.locate import is_inside_word
from tiltyard.data.spans.mentions import as_mention
from tiltyard.data.spans.references import checked_spans, tagged_spans, token_list
from tiltyard.data.spans.span import Span, as_answer
from tiltyard.data.spans.tags import OUTSIDE, is_tag, join_tokens

_TEXT = ("text", "full_text", "source_text", "sentence", "content", *column_names.PROMPT)
_SPANS = ("spans", "entities", "ents", "privacy_mask")
_TOKENS = ("tokens", "words")
_NER_TAGS = ("ner_tags", "ner", "ner_labels", "bio_tags", "iob_tags")
# These hold spans or a token's tags in some files, and a whole text's labels in others.
_ANY_ANSWER = ("labels", "label", "tags", "annotations")
SPAN_COLUMNS = {"full_text", *_SPANS, *_TOKENS, *_NER_TAGS}
"""The names by which a table of spans is recognised."""
# Label Studio's short export has only these beside the text, when an annotator found nothing in it.
_LABEL_STUDIO = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


class SkippedAnnotation(Exception):
    """An annotator skipped the row, or marked its spans as wrong."""


class SpanOptions(NamedTuple):
    """What a command's settings say of spans. Cached rows depend on it."""

    allowed: bool
    """False if the answers were said to be something else."""
    requested: bool
    """Whether --task says that they are spans."""
    tag_names: tuple[str, ...]
    """What --labels lists, if that is tags and not only types. They name the tags that are numbers."""

    @classmethod
    def of(cls, settings: ReadSettings) -> "SpanOptions":
        # Only some commands have these settings.
        task, labels, schema = map(vars(settings).get, ("task", "labels", "schema"))
        if isinstance(labels, str | Path) and (path := Path(labels).expanduser()).is_file():
            labels = _listed_in(path, path.stat().st_mtime_ns)
        names = tuple(map(str, labels)) if isinstance(labels, list | tuple) and OUTSIDE in labels else ()
        is_other = task or schema is not None or settings.text_column or settings.messages_column
        return cls(task == "spans" or not (is_other or settings.reads_tasks), task == "spans", names)


@lru_cache(maxsize=1)
def _listed_in(path: Path, _modified: int) -> list[Any]:
    return labels_in_file(path)


def span_row(cells: Cells, settings: ReadSettings) -> Row | None:
    """Return the row that a record's cells make, or None if they have none of these layouts."""
    if _has_other_answer(cells) and not (settings.answer_column or getattr(settings, "task", None) == "spans"):
        return None
    options = SpanOptions.of(settings)
    if not options.allowed:
        return None
    found = _from_label_studio(cells) or _from_offsets(cells, settings, options) or _from_tags(cells, settings, options)
    if found is None:
        return None
    text, spans = found
    row = Row(cells.record.where, [{"role": "user", "content": text}], start=1, fields=cells.record.fields)
    if spans is not None:
        row.messages.append({"role": "assistant", "content": as_answer(spans, text)})
        row.answer_column = "spans"
    return row


# A text and its spans, which are None if nobody has labelled it.
_Found = tuple[str, list[Span] | None]


def _has_other_answer(cells: Cells) -> bool:
    """Return whether the record has a conversation, a written answer or a label, which goes before any spans."""
    if _prodigy_decision(cells):
        return False
    if cells.find(column_names.MESSAGES + column_names.CHOSEN):
        return True
    if any(cells.filled(name) for name in column_names.ANSWER):
        return True
    labels = (as_text(cells.values.get(name)).strip() for name in column_names.LABEL)
    return any(label and label[0] != "[" and not _are_tags(label.split()) for label in labels)


def _are_tags(values: list[Any]) -> bool:
    """Return whether these can only be the tags of several tokens, unlike the labels "O" and "E-mail"."""
    return len(values) > 1 and all(map(is_tag, values)) and any(tag == OUTSIDE or tag[0] == "B" for tag in values)


def _prodigy_decision(cells: Cells) -> str | None:
    """Return `accept`, `reject` or `ignore` for a record from Prodigy, and None for any other."""
    decision = cells.values.get("answer")
    is_prodigy = "spans" in cells.values or str(cells.values.get("_view_id")).startswith(("ner", "spans"))
    return decision if is_prodigy and decision in ("accept", "reject", "ignore") else None


def _from_offsets(cells: Cells, settings: ReadSettings, options: SpanOptions) -> _Found | None:
    """Return the text and spans of a record that lists its spans, or None if it does not."""
    decision = _prodigy_decision(cells)
    if decision and cells.take("answer") != "accept":
        raise SkippedAnnotation
    column = _spans_column(cells, settings, options)
    is_empty = decision or ("annotation_id" in cells.values and cells.values.keys() <= {*_LABEL_STUDIO, *_TEXT})
    text_column = _text_column(cells, settings, besides=column) if column or is_empty else None
    if not text_column:
        return None
    text = as_text(cells.take(text_column))
    items = unpack(cells.take(column), f"the column {column}") if column else None
    if items is None:
        return text, [] if is_empty else None
    if isinstance(items, dict) and "entities" in items:  # spaCy's annotations.
        items = items["entities"]
    spans = checked_spans(items, text)
    if any(is_inside_word(text, edge) for span in spans for edge in span[:2]):
        note = "a span begins or ends inside a word. Unless that is meant, check that text[start:end] is the span."
        cells.dropped.note(note, cells.record.where)
    return text, spans


def _spans_column(cells: Cells, settings: ReadSettings, options: SpanOptions) -> str | None:
    """Return the column that lists spans. It has a usual name, unless the user named it or asked for spans."""
    if settings.answer_column:
        names = [cells.find((), settings.answer_column) or ""]
    else:
        names = [name for name in (*_SPANS, *_ANY_ANSWER, *cells.values) if name in cells.values]
        names = [name for name in names if not column_names.is_logged_answer_name(name) and name not in _TOKENS]
    for name in names:
        items = cells.values[name]
        if isinstance(items, str) and items.lstrip().startswith(("[", "{")):
            with suppress(BadRow):
                items = unpack(items, name)
        if isinstance(items, dict) and "entities" in items:
            items = items["entities"]
        mention = as_mention(items[0]) if isinstance(items, list) and items else None
        is_blank = not items and (
            name in _SPANS or (options.requested and (settings.answer_column or name in _ANY_ANSWER))
        )
        may_quote = name in _SPANS and (options.requested or not settings.answer_column)
        has_offsets = mention and mention.end is not None
        is_expected = settings.answer_column or options.requested or name in _SPANS + _ANY_ANSWER
        if name == "spans" or is_blank or (mention and may_quote) or (has_offsets and is_expected):
            return name
    return None


def _text_column(cells: Cells, settings: ReadSettings, besides: str | None) -> str | None:
    """Return the column of the text: the one that the user named, one with a usual name, or the longest."""
    if column := cells.find(_TEXT, settings.prompt_column or settings.text_column):
        return column
    lengths = {name: len(value) for name, value in cells.values.items() if isinstance(value, str) and name != besides}
    return max(lengths, key=lengths.__getitem__, default=None)


def _from_tags(cells: Cells, settings: ReadSettings, options: SpanOptions) -> _Found | None:
    """Return the text and spans of a record with a tag for each token, or None if it has none."""
    tags_column = cells.find((*_NER_TAGS, *_ANY_ANSWER), settings.answer_column)
    tokens_column = cells.find((*_TOKENS, *_TEXT), settings.prompt_column)
    if not tokens_column or not (tags_column or tokens_column in _TOKENS):
        return None
    tokens = token_list(cells.values[tokens_column])
    tags = token_list(cells.values.get(tags_column or ""))
    if tokens is None or not all(isinstance(token, str | int | float) for token in tokens):
        return None
    tokens = list(map(as_text, tokens))
    are_words = not all(token.isdigit() for token in tokens)  # A model's token ids go by the same name.
    is_list = tokens_column in _TOKENS and are_words and as_text(cells.values[tokens_column]).startswith("[")
    text = as_text(cells.values.get(cells.find(_TEXT) or ""))

    if not tags and is_list and not text:
        cells.take(tokens_column)
        return join_tokens(tokens)[0], None
    if not tags_column or not tags:
        return None
    has_tag_each = len(tags) == len(tokens) and (is_list or (options.requested and all(map(is_tag, tags))))
    if not (tags_column in _NER_TAGS or has_tag_each or _are_tags(tags)):
        return None
    for column in (tokens_column, tags_column, cells.find(_TEXT) or ""):
        cells.take(column)
    if not (settings.needs_true_answers or options.tag_names) and as_text(tags[0]).isdigit():
        return tagged_spans(tokens, [OUTSIDE] * len(tokens), text, tag_names=())[0], None
    return tagged_spans(tokens, tags, text, options.tag_names)


def _from_label_studio(cells: Cells) -> _Found | None:
    """Return the text and spans of a task in Label Studio's export, or None for any other record."""
    data = cells.values.get("data")
    annotations = cells.values.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return None
    texts = [value for value in data.values() if isinstance(value, str)]
    if not texts or not all(isinstance(one, dict) and isinstance(one.get("result"), list) for one in annotations):
        return None
    text = data["text"] if isinstance(data.get("text"), str) else max(texts, key=len)
    cells.take("data")
    if not cells.take("annotations"):
        return text, None

    finished = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not finished:
        raise SkippedAnnotation
    if len(finished) > 1:
        note = "a text has several annotations, so the one marked as ground truth is read, or else the last."
        cells.dropped.note(note, cells.record.where)
    results = max(reversed(finished), key=lambda annotation: bool(annotation.get("ground_truth")))["result"]
    regions = [result for result in results if isinstance(result, dict) and result.get("type", "labels") == "labels"]
    return text, checked_spans(regions, text)
