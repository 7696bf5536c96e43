"""From the text of an answer to its spans, with each type spelt as the references spell it."""

from collections.abc import Iterable

from tiltyard.data.answers.labels import cased_in_list, label_key
from tiltyard.data.spans.locate import Located, locate
from tiltyard.data.spans.mentions import read_mentions

# The usual names of CoNLL's four types.
_SYNONYMS = (
    ("per", "person", "people"),
    ("org", "organization", "organisation"),
    ("loc", "location", "place"),
    ("misc", "miscellaneous"),
)


class SpanReader:
    """Reads answers, knowing the types that exist. Any other type is kept as it was written."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self.labels = set(labels)
        self._cased = cased_in_list(self.labels)
        self._by_key = {label_key(label, self._cased): label for label in sorted(self.labels, reverse=True)}
        for names in _SYNONYMS:
            known = [self._by_key[name] for name in names if name in self._by_key]
            if len(known) == 1:
                self._by_key |= dict.fromkeys(names, known[0])

    def read(self, answer: str, text: str) -> Located | None:
        """Return the spans that an answer gives in `text`, or None if it is in no known form."""
        mentions = read_mentions(answer, text, is_label=lambda word: self.known_label(word) in self.labels)
        if mentions is None:
            return None
        return locate([mention._replace(label=self.known_label(mention.label)) for mention in mentions], text)

    def known_label(self, word: str) -> str:
        """Return the known type that a word names, or else the word."""
        if word in self.labels:
            return word
        key = label_key(word, self._cased)
        return self._by_key.get(key) or self._by_key.get(key.removesuffix("s"), word)


def types_in(answer: str) -> list[str]:
    """Return the type of each mention in a reference."""
    return [mention.label for mention in read_mentions(answer, text="", is_label=lambda _: False) or ()]
