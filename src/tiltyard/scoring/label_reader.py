"""Tell which label an answer gives, for the metric `label`."""

from collections.abc import Iterable, Sequence

from tiltyard.data.answers.labels import label_key
from tiltyard.data.files.class_names import names_by_number
from tiltyard.data.rows.row import Row
from tiltyard.scoring.reading import final_answer


class LabelReader:
    """Reads answers in the light of the labels that are known: the references of `rows`, and any further `labels`."""

    def __init__(self, rows: Sequence[Row] = (), labels: Iterable[str] = ()) -> None:
        references = [final_answer(row.answer) for row in rows]
        labels = [final_answer(label) for label in labels]
        self._known = {self._key(label) for label in {*references, *labels}}
        self._class_names = names_by_number(rows[0].fields, rows[0].answer) if rows else {}

    def matches(self, answer: str, reference: str) -> float:
        """Return 1 if the answer gives the reference's label."""
        return float(self.read(answer) == self.read(reference))

    def read(self, answer: str) -> str:
        """Return a key for the label that an answer gives. Two answers give one label if their keys are equal."""
        text = final_answer(answer)
        key = self._key(text)
        if key in self._known:
            return key
        if key in self._class_names:
            return self._key(final_answer(self._class_names[key]))
        return key

    def _key(self, text: str) -> str:
        return label_key(text)
