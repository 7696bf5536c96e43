"""A student's proven threshold, and the held-out items that prove it. Both are saved in the student's folder.

An item with no reference counts as the student's mistake wherever it differs from its teacher, until a person has
judged it. Judging can only improve an item, and the test is monotone in its items. So whatever is proven with some of
them judged would also be proven with all of them, and neither the order of judging nor its end adds to the error rate.
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import TAIL
from tiltyard.arena.statistics.threshold import lowest_threshold, threshold_below
from tiltyard.core import safe_files
from tiltyard.core.console import counted
from tiltyard.core.filenames import CASCADE, CASCADE_ITEMS
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_record, write_record
from tiltyard.models.locate import locate


@dataclass
class Proof:
    """A student's threshold, with what was proven of it."""

    threshold: float | None
    """The student answers at this confidence or above. It is None if no threshold could be proven."""
    tolerance: float
    """The largest share of requests that the pair may get wrong beyond those that the teacher does."""
    share: float
    """The share of the held-out requests that the student answers."""
    n: int
    max_disagreement: float
    """The share of all requests on which a served student may differ from its teacher, which an audit tests."""
    max_characters: int
    """The longest prompt that the student answers."""
    job: str | None
    """The only job whose requests it answers, if it learnt from a request log."""
    price: tuple[float, float] | None
    """What a million of the teacher's tokens cost, in and out."""
    model: str
    """The fingerprint of the student that this is about."""
    summary: str
    awaits_review: bool = False
    """Whether judging more of the disagreements could lower the threshold."""
    strict_threshold: float | None = None
    """The threshold that holds even if every disagreement is the student's mistake, or None if there is none."""


@dataclass
class ProofItem:
    """How the student and its teacher did on one held-out row. It holds no text but a label."""

    keys: list[str]
    """Its `item_key` with the teacher's answer as it was given, and as the student would spell it."""
    confidence: float
    """The student's, or -1 if the server would pass the request on at any threshold."""
    disagrees: bool
    difference: int | None
    """The student's score less the teacher's, by the row's reference. It is None if the row has none."""
    cluster: str
    label: str | None
    judged: int | None = None
    """That difference by a person's choice in a review."""

    @property
    def is_open(self) -> bool:
        """Whether the two answers differ, and nothing says which is right."""
        return self.disagrees and self.difference is None and self.judged is None

    @property
    def least_difference(self) -> int:
        """The difference if it is known, and otherwise the worst that it can be."""
        if self.difference is not None:
            return self.difference
        if not self.disagrees:
            return 0
        return -1 if self.judged is None else self.judged


@dataclass
class ProofItems:
    """All that a student's `Proof` is computed from. The fields that `Proof` has too mean the same."""

    items: list[ProofItem]
    tolerance: float
    max_characters: int
    job: str | None
    price: tuple[float, float] | None
    cost_of_call: float | None
    model: str

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return what was saved with a model, unless it has none or has been trained further since."""
        if not (folder / CASCADE_ITEMS).exists():
            return None
        record = read_record(folder / CASCADE_ITEMS)
        loaded = cls(**{name: record[name] for name in cls.__dataclass_fields__})
        loaded.items = [ProofItem(**item) for item in record["items"]]
        return loaded if loaded.model == locate(folder).fingerprint else None

    def keep_choices_of(self, earlier: "ProofItems") -> None:
        """Take over what a person has judged of the very same answers."""
        judged = {tuple(item.keys): item.judged for item in earlier.items}
        for item in self.items:
            item.judged = judged.get(tuple(item.keys))

    def threshold(self) -> float | None:
        """Return the lowest threshold that these items prove, if there is one."""
        return self._lowest_threshold([item.least_difference for item in self.items])

    def _lowest_threshold(self, differences: list[int]) -> float | None:
        return lowest_threshold(
            confidences=[item.confidence for item in self.items],
            differences=differences,
            tolerance=self.tolerance,
            clusters=[item.cluster for item in self.items],
            labels=[item.label for item in self.items if item.label is not None],
        )

    def open_items(self) -> list[ProofItem]:
        """Return the open items that the student might answer, the most confident first."""
        usable = [item for item in self.items if item.is_open and item.confidence >= 0]
        return sorted(usable, key=lambda item: -item.confidence)

    def blocking_items(self, proven: float | None) -> list[ProofItem]:
        """Return those of `open_items` that keep the threshold from falling below the `proven` one."""
        next_threshold = threshold_below(proven)
        return [item for item in self.open_items() if item.confidence >= next_threshold]

    def prove(self) -> Proof:
        """Return the proof."""
        threshold = self.threshold()
        awaits_review = bool(self.blocking_items(threshold))
        answered = [threshold is not None and item.confidence >= threshold for item in self.items]
        if not any(answered):
            threshold = None
        max_disagreement = self.tolerance
        if any(item.difference is not None or item.judged is not None for item in self.items):
            # The student may be known to be often right where the two differ. An audit cannot tell, so it allows that.
            seen = [is_answered and item.disagrees for is_answered, item in zip(answered, self.items, strict=True)]
            max_disagreement = max(self.tolerance, compare_bounded(seen, span=1, tolerance=0).interval[1] or 0)
        share = fmean(answered)
        n = len({item.cluster for item in self.items})
        return Proof(
            threshold=threshold,
            tolerance=self.tolerance,
            share=share,
            n=n,
            max_disagreement=max_disagreement,
            max_characters=self.max_characters,
            job=self.job,
            price=self.price,
            model=self.model,
            summary=self._summary(threshold, share, n, awaits_review),
            awaits_review=awaits_review,
            strict_threshold=self._lowest_threshold([-item.disagrees for item in self.items]),
        )

    def save(self, folder: Path) -> Proof:
        """Write the items and their proof into the student's folder, and return the proof."""
        proof = self.prove()
        write_record(folder / CASCADE_ITEMS, asdict(self))
        if proof.threshold is None:
            safe_files.remove(folder / CASCADE)
        else:
            write_record(folder / CASCADE, asdict(proof))
        return proof

    def _summary(self, threshold: float | None, share: float, n: int, awaits_review: bool) -> str:
        tolerance = self.tolerance
        items = counted(n, "held-out item")
        fewest = math.ceil(-math.log(TAIL) / tolerance) if tolerance else math.inf
        failure = f"No threshold keeps the loss within {tolerance:g} on {items}."
        if threshold is None and n < fewest < math.inf:
            return f"{failure} That takes at least {fewest:,}, so raise --holdout."
        if threshold is None:
            sentences = [failure, "Train on more rows, or allow more."]
        else:
            sentences = [
                f"At a confidence of {threshold:g} or more, the student answers {share:.1%} of calls.",
                f"With the teacher behind it for the rest, it is no worse than the teacher alone by more than "
                f"{100 * tolerance:g} points, on {items}.",
            ]
        if threshold is not None and self.cost_of_call:
            cost = 1000 * self.cost_of_call
            sentences.append(f"That saves {share * cost:.3g} of the {cost:.3g} that 1,000 calls cost.")
        if awaits_review:
            sentences.append(
                "Each disagreement that nobody has judged counts against the student, so judging some with "
                "`tiltyard review --threshold` may let it answer more."
            )
        return " ".join(sentences)


def item_key(transcript: str, students_answer: str, teachers_answer: str) -> str:
    """Return the hash by which a review finds an item. A choice holds only for the very answers that were judged."""
    return digest(transcript, students_answer, teachers_answer)


def saved_proof(model: str | Path) -> Proof | None:
    """Return the proof that was saved with a model, unless it has none or has been trained further since."""
    source = locate(model)
    if not (source.folder / CASCADE).exists():
        return None
    record = read_record(source.folder / CASCADE)
    proof = Proof(**{name: record[name] for name in Proof.__dataclass_fields__})
    return proof if proof.model == source.fingerprint else None
