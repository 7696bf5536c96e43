"""The duel by a likelihood, such as `loss`, in which neither side writes anything. `likelihoods.py` has the scores."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from tiltyard.arena.fairness import (
    source_of,
)
from tiltyard.arena.likelihoods import feedback_weights, likelihood_outcomes, lossy_round_trips, why_incomparable
from tiltyard.arena.task import Outcome, Side
from tiltyard.arena.text_task import TextTask
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.migrations.records import was_checked_for_lost_text
from tiltyard.data.rows.row import Row
from tiltyard.models.load import context_length, load_config


class LikelihoodTask(TextTask):
    """Each side is scored by the probability that it gives to the row's own text. Both must be local models."""

    writes_answers = False
    assumed_range = ()  # Scores of 0 and 1 mean nothing special for a likelihood.
    # In bits a byte, about what a text costs a model that knows only how common each letter is.
    least_span = 4.0

    def _outcomes(self, side: Side, asked_rows: Mapping[str, Row]) -> Iterator[Outcome]:
        contestant = self._local_model(side)
        king = self._local_model("king")
        with contestant.model.lockstep():
            yield from likelihood_outcomes(contestant, asked_rows, self.metric, king.renderer, self._item_weights)

    @cached_property
    def _item_weights(self) -> dict[str, float]:
        """The weight of each item, which only the metric `feedback` has. They are the same for both sides."""
        if self.metric != "feedback":
            return {}
        king = self._local_model("king")
        source = source_of(king)
        assert source  # The sides of a duel are always loaded from files.
        max_tokens = context_length(load_config(source, self.settings.trust_remote_code))
        if self.settings.max_seq_len:
            max_tokens = min(max_tokens, self.settings.max_seq_len)
        asked_rows = {item_id: self.duel_sides["king"].asked(row) for item_id, row in self.rows.items()}
        return feedback_weights(self.items, asked_rows, king.renderer, max_tokens)

    def identity(self, side: Side) -> str:
        return self._outcomes_hash([side], scoring=[self.inputs().scorer])

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the stored outcomes, except any that was scored without a check that the tokenizer kept its text."""
        model = self._local_model(side)
        return [
            outcome
            for outcome in stored
            if was_checked_for_lost_text(outcome.details)
            or not lossy_round_trips(model.renderer, self.rows[outcome.id])
        ]

    def _unfair_metric(self) -> str | None:
        if self.metric not in ("preference", "feedback"):  # `loss` is in bits per byte, whatever the tokenizer.
            return None
        renderers = [self._local_model(side).renderer for side in self.sides]
        return why_incomparable(self.metric, self.items, self.rows, renderers)

    def _templated_rows(self) -> Iterable[Row]:
        return [row for row in self.rows.values() if row.text is None]  # A plain text is read as it is.

    def _local_model(self, side: Side) -> LocalModel:
        contestant = self.duel_sides[side].contestant
        assert isinstance(contestant, LocalModel)  # `DuelSetup.open_side` has refused any other.
        return contestant
