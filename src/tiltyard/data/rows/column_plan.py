"""A `ColumnPlan` says how to read records whose columns have no usual layout. `column_guess` makes one.

It holds the flags that the user would otherwise have given, such as --prompt-column, and a few changes to the cells,
such as splitting `late|damaged` into a list.
"""

from dataclasses import dataclass, field
from typing import Any

from tiltyard.data.answers.labels import label_key, whole_value
from tiltyard.data.files.records import column_key
from tiltyard.data.rows import column_names
from tiltyard.data.rows.column_contents import read_indicator
from tiltyard.data.rows.joined_tags import split_tags
from tiltyard.data.rows.messages import BadRow, as_text
from tiltyard.data.settings import ReadSettings

Fields = dict[Any, Any]


@dataclass
class ColumnPlan:
    """How to read each record of a source. With no `text`, records are read as they are."""

    settings: ReadSettings
    text: str | None = None
    """The key of the column of texts. The fields below hold keys too."""
    second_text: str | None = None
    title: str | None = None
    answer: str | None = None
    indicators: dict[str, str] = field(default_factory=dict)
    """For each column of 0 and 1, the tag that it marks. Together they make the answer."""
    has_tags: bool = False
    separator: str | None = None
    """What joins the tags in a cell."""
    tag_keys: set[str] = field(default_factory=set)
    """Every tag of the references, as `label_key` spells it, if a contestant's answers are logged."""
    blank_has_no_tags: bool = False
    """Otherwise a blank cell means that the row is unlabelled."""
    missing_values: set[str] = field(default_factory=set)
    """The words, in lower case, that count as a blank answer, as `nan` does among scores."""
    names: dict[str, str] = field(default_factory=dict)
    """The name for each label's number, where the file has a column of each."""

    def applies_to(self, fields: Fields) -> bool:
        """Return whether a record is read by this plan. Among labelled texts, one with no label stays a plain text."""
        keys = set(map(column_key, fields))
        is_plain_text = self.text == "text" and self.answer in column_names.LABEL and self.answer not in keys
        has_texts = self.text in keys and self.second_text in (None, *keys)
        return has_texts and not (is_plain_text and not self.has_tags)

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
            if isinstance(answer, str) and answer.strip().casefold() in self.missing_values:
                answer = None
            if self.indicators:
                tags = [
                    tag for key, tag in self.indicators.items() if _is_marked(fields.pop(names.get(key), None), tag)
                ]
                answer = tags if self.has_tags else _only_tag(tags)
            fields[name] = self._as_tags(answer)
        return fields

    def with_logged_answers(self, fields: Fields) -> Fields:
        """Return a record's fields with each contestant's logged answer in the same form as the row's own.

        That is a name for a number, and a list for known tags that are joined. Any other answer is left to the metric.
        """
        if not (self.names or self.has_tags):
            return fields
        logged = set(map(column_key, self.settings.logged_columns()))

        def respelt(cell: Any) -> Any:
            if not self.has_tags:
                return self.names.get(whole_value(as_text(cell)) or "", cell)
            is_known = all(label_key(str(tag)) in self.tag_keys for tag in split_tags(cell, self.separator))
            return self._as_tags(cell) if is_known else cell

        return {name: respelt(cell) if column_key(name) in logged else cell for name, cell in fields.items()}

    def _as_tags(self, cell: Any) -> Any:
        if not self.has_tags or not (as_text(cell).strip() or self.blank_has_no_tags):
            return cell
        return split_tags(cell, self.separator)


def _is_marked(cell: Any, tag: str) -> bool:
    is_marked = read_indicator(cell)
    if is_marked is None:
        raise BadRow(f"the column {tag} holds {as_text(cell)[:40]!r}, and earlier rows have 0 or 1. Fix the cell.")
    return is_marked


def _only_tag(tags: list[str]) -> str | None:
    if len(tags) > 1:
        raise BadRow(f"the row is marked {' and '.join(tags[:2])}. If a row may have several, pass --task multi-label.")
    return tags[0] if tags else None
