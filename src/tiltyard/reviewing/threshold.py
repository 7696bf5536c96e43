"""Apply a review's choices to the threshold of a student, and say which choices could lower that threshold."""

from pathlib import Path
from typing import Self

from tiltyard.arena.proof import Proof, ProofItem, ProofItems, item_key
from tiltyard.arena.unreferenced.choices import Disagreement
from tiltyard.arena.unreferenced.review import Review


class ThresholdReview:
    """The items that prove the threshold of the student in `run`, beside the review of its disagreements."""

    def __init__(self, run: Path, proof_items: ProofItems, review: Review) -> None:
        self._run = run
        self._proof_items = proof_items
        self._review = review
        self._by_item_key = {_item_key(disagreement): disagreement for disagreement in review.by_key.values()}

    @classmethod
    def of(cls, run: Path, review: Review) -> Self | None:
        """Return it for a run that was trained with a tolerance, and None for any other."""
        proof_items = ProofItems.load(run)
        return cls(run, proof_items, review) if proof_items else None

    def questions(self) -> list[Disagreement]:
        """Return every unjudged disagreement that a threshold could depend on, the most confident first."""
        return self._disagreements(self._judged().open_items())

    def next_question(self) -> Disagreement | None:
        """Return the disagreement to judge next, or None if no choice could lower the threshold."""
        items = self._judged()
        return next(iter(self._disagreements(items.blocking_items(items.threshold()))), None)

    def proof(self) -> Proof:
        """Return what the choices so far prove."""
        return self._judged().prove()

    def save(self) -> Proof:
        """Store that with the student, and return it. The caller holds the run's lock."""
        return self._judged().save(self._run)

    def _judged(self) -> ProofItems:
        """Return the items with the choices so far."""
        differences = self._review.differences
        for item in self._proof_items.items:
            disagreement = self._disagreement(item)
            item.judged = differences.get(disagreement.key) if disagreement else None
        return self._proof_items

    def _disagreement(self, item: ProofItem) -> Disagreement | None:
        return next((self._by_item_key[key] for key in item.keys if key in self._by_item_key), None)

    def _disagreements(self, items: list[ProofItem]) -> list[Disagreement]:
        """Return those that the review has of these items, each once."""
        found = filter(None, map(self._disagreement, items))
        return list({disagreement.key: disagreement for disagreement in found}.values())


def _item_key(disagreement: Disagreement) -> str:
    return item_key(disagreement.item.prompt, disagreement.answers["challenger"], disagreement.answers["king"])
