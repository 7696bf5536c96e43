"""Decide which requests a served model answers, and go on testing that it may.

The threshold starts as the one that was proven when the model was trained. An audit sends some of the model's answers
to the fallback too. If the two disagree more often than was proven, the threshold rises.
"""

import random
from collections import deque
from collections.abc import Sequence
from statistics import median

from tiltyard.arena.cascade import characters_in
from tiltyard.arena.proof import saved_proof
from tiltyard.arena.statistics.audit import DisagreementTest, ShareWatch
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CASCADE
from tiltyard.data.rows.logged_jobs import job_of
from tiltyard.models.locate import locate
from tiltyard.serving.choices import Choice
from tiltyard.serving.notices import Notice
from tiltyard.serving.requests import TOKEN_IDS, CompletionRequest
from tiltyard.serving.settings import ServeSettings

_DEFAULT_AUDIT_RATE = 0.05
# No confidence reaches this threshold.
_NEVER = 2.0
# After an alarm, the threshold passes the median confidence of this many of the latest disagreements.
_DISAGREEMENTS_KEPT = 10


class Cascade:
    """The threshold of one served model, and its audit. Its audit is used only from the event loop."""

    def __init__(self, model: str, settings: ServeSettings) -> None:
        self._model = model
        self._settings = settings
        source = locate(model)
        self._fingerprint = source.fingerprint
        self._proof_file = source.folder / CASCADE
        self._proof_time = self._time_of_proof()
        self.proof = proof = saved_proof(model)
        threshold = proof.threshold if proof and settings.min_confidence is None else settings.min_confidence
        if threshold is None:
            raise TiltyardError(
                f"{model} has no proven threshold. `tiltyard distill --tolerance` finds one, or give --min-confidence."
            )
        self.threshold = threshold
        self.price = settings.fallback_price or (proof.price if proof else None)

        # Without a limit on disagreement there is nothing to test, so no call is paid for unless the user asks.
        self.limit = proof.max_disagreement if proof and settings.tolerance is None else settings.tolerance
        default_rate = 0.0 if self.limit is None else _DEFAULT_AUDIT_RATE
        self._usual_rate = default_rate if settings.audit is None else settings.audit
        self._test = None
        if self.limit is not None and self._usual_rate:
            self._test = DisagreementTest(self.limit, self._usual_rate)
        self._shares = ShareWatch()
        self._wrong_confidences = deque[float](maxlen=_DISAGREEMENTS_KEPT)
        self._notice = Notice()
        self.alarms = 0
        """How often the guarantee was found broken."""
        self.traffic_changes = 0
        """How often the model's share of the requests has dropped."""

    def with_newest_proof(self) -> "Cascade":
        """Return this cascade or, if a review has since changed the model's threshold, one that keeps to that.

        After an alarm or a change of traffic, that proof no longer holds, so the threshold then never falls.
        """
        proof_time = self._time_of_proof()
        if proof_time == self._proof_time or self._settings.min_confidence is not None:
            return self
        self._proof_time = proof_time
        proof = saved_proof(self._model)
        # Training may have put other weights in the folder, and their proof says nothing of those that are loaded.
        if locate(self._model).fingerprint != self._fingerprint:
            return self
        threshold = proof.threshold if proof and proof.threshold is not None else _NEVER
        is_in_doubt = self.alarms or self.traffic_changes
        if threshold == self.threshold or (is_in_doubt and threshold < self.threshold):
            return self
        if proof is None:
            self._notice.warn("the model's threshold is no longer proven, so every request is passed on.")
        if proof is None or is_in_doubt:
            self.threshold = threshold
            return self
        say(f"The model's proven threshold is now {threshold:g}.")
        return Cascade(self._model, self._settings)

    def _time_of_proof(self) -> int | None:
        return self._proof_file.stat().st_mtime_ns if self._proof_file.exists() else None

    @property
    def is_tested(self) -> bool:
        """Whether audits test a guarantee."""
        return self._test is not None

    def takes(self, request: CompletionRequest) -> bool:
        """Return whether a request is of the job that the model learnt."""
        return not (self.proof and self.proof.job) or job_of(request.body) == self.proof.job

    def why_pass_on(self, request: CompletionRequest, choices: Sequence[Choice]) -> str | None:
        """Return why the fallback should answer in place of the model's `choices`, or None if they may stand."""
        lengths = [characters_in(row) for row in request.rows if TOKEN_IDS not in row.fields]
        if 0 in lengths:
            return "empty"
        is_long = self.proof and any(length > self.proof.max_characters for length in lengths)
        if is_long or any(choice.truncated for choice in choices):
            return "too long"
        if any(choice.unfamiliar for choice in choices):
            return "unfamiliar"
        return "unsure" if confidence_of(choices) < self.threshold else None

    def draw_audit(self, answered: bool) -> float | None:
        """Count a request that the model has `answered` or passed on. If it is to be audited, return the audit rate."""
        if drop := self._shares.add(answered):
            self.traffic_changes += 1
            self._notice.warn(
                f"the traffic has changed: the model answered {drop[0]:.0%} of requests, and now {drop[1]:.0%}. "
                "Train it again on the log."
            )
            self._count_every_disagreement()
            if self._test:
                self._test.doubt()
        rate = self._test.rate if self._test else self._usual_rate
        if answered and random.random() < rate:
            return rate
        if self._test:
            self._test.add(rate, disagreed=False)
        return None

    def add_audit(self, rate: float, confidence: float, agreed: bool) -> None:
        """Count the result of an audit, and raise the threshold if the guarantee is broken."""
        # An answer that the present threshold would pass on says nothing against that threshold.
        disagreed = not agreed and confidence >= self.threshold
        if disagreed:
            self._wrong_confidences.append(confidence)
        if not (self._test and self._test.add(rate, disagreed)):
            return
        self.alarms += 1
        typical = median(self._wrong_confidences)
        # A model that is wrong with a confidence of 1 gets a threshold above that, and answers nothing.
        self.threshold = max((1 + self.threshold) / 2, typical + 1e-6)
        self._wrong_confidences.clear()
        broken_limit = self._test.limit
        self._count_every_disagreement()
        self._notice.warn(
            f"the guarantee is broken: the model differs from the fallback on more than {broken_limit:.1%} of "
            f"requests. It now answers only at a confidence of {self.threshold:.6g}. Train it again on the log."
        )

    def _count_every_disagreement(self) -> None:
        """Keep to the threshold and the limit that need no true answers, unless the user has set either.

        True answers showed that the model was often right where it differed. On other traffic, nothing shows that.
        """
        proof = self.proof
        is_set_by_user = self._settings.min_confidence is not None or self._settings.tolerance is not None
        if proof is None or is_set_by_user or self.limit == proof.tolerance:
            return
        self.limit = proof.tolerance
        self.threshold = max(self.threshold, _NEVER if proof.strict_threshold is None else proof.strict_threshold)
        if self._test:
            self._test = DisagreementTest(self.limit, self._usual_rate)
            self._test.doubt()


def confidence_of(choices: Sequence[Choice]) -> float:
    """Return the lowest confidence among a request's answers."""
    return min((choice.confidence for choice in choices if choice.confidence is not None), default=1.0)
