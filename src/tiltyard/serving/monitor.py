"""Count what the server does, for /metrics, which Prometheus reads, and for the page at /status."""

from collections import Counter, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

import jinja2
import prometheus_client as prometheus

from tiltyard.arena.breakdown import cost_of
from tiltyard.serving.cascade import Cascade
from tiltyard.serving.choices import Choice

_LATEST_REQUESTS = 1000
_LATEST_DISAGREEMENTS = 20
_SHOWN_CHARS = 300
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_PACKAGE = Path(__file__).parents[1]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_PACKAGE / "serving", _PACKAGE / "report" / "assets"]), autoescape=True
)


@dataclass
class Disagreement:
    """An audited request to which the model and the fallback gave different answers."""

    time: datetime
    prompt: str
    model: str
    confidence: float
    fallback: str


class Monitor:
    """The server's figures since it started. Its methods run on the event loop."""

    def __init__(self) -> None:
        self._started = datetime.now(UTC)
        self._answered = Counter[str]()
        self._reasons = Counter[str]()
        self._unsure_count = 0
        self._audited = Counter[bool]()
        self._tokens = Counter[str]()
        self._latest = deque[tuple[str, float]](maxlen=_LATEST_REQUESTS)
        self._disagreements = deque[Disagreement](maxlen=_LATEST_DISAGREEMENTS)

        registry = self._registry = prometheus.CollectorRegistry()
        common: dict[str, Any] = {"namespace": "tiltyard", "registry": registry}
        self._requests = prometheus.Counter("requests", "Answered requests.", ["answered_by"], **common)
        self._passed_on = prometheus.Counter("passed_on", "Requests that the fallback answered.", ["reason"], **common)
        self._unsure = prometheus.Counter("unsure_answers", "Answers sent because the fallback failed.", **common)
        self._audits = prometheus.Counter("audits", "The model's answers that were checked.", ["result"], **common)
        self._seconds = prometheus.Histogram(
            "request_seconds", "The time to a whole answer.", ["answered_by"], buckets=_SECONDS_BUCKETS, **common
        )
        self._threshold = prometheus.Gauge("min_confidence", "The present threshold.", **common)
        self._alarms = prometheus.Gauge("alarms", "How often this model has broken its guarantee.", **common)
        self._changes = prometheus.Gauge("traffic_changes", "How often this model's share has dropped.", **common)
        self._saved = prometheus.Gauge("money_saved", "What the model's answers would have cost.", **common)

    def count_request(self, answered_by: str, seconds: float, reason: str | None = None) -> None:
        """Count an answer of the "model" or the "fallback". `reason` says why it was not the model's."""
        self._answered[answered_by] += 1
        self._latest.append((answered_by, seconds))
        self._requests.labels(answered_by).inc()
        self._seconds.labels(answered_by).observe(seconds)
        if reason:
            self._reasons[reason] += 1
            self._passed_on.labels(reason).inc()

    def count_unsure_answer(self) -> None:
        """Count an answer of the model that should have been the fallback's, and so has no guarantee."""
        self._unsure_count += 1
        self._unsure.inc()

    def count_tokens(self, choice: Choice) -> None:
        """Count the tokens of one of the fallback's answers to the model's job, from which its cost is known."""
        if choice.prompt_tokens:
            self._tokens.update(calls=1, read=choice.prompt_tokens, written=choice.completion_tokens)

    def count_audit(self, agreed: bool, prompt: str, own: str, confidence: float, fallbacks: str) -> None:
        """Count an audit, and keep its texts if the two disagreed."""
        self._audited[agreed] += 1
        self._audits.labels("agreed" if agreed else "disagreed").inc()
        if not agreed:
            prompt, own, fallbacks = (text[:_SHOWN_CHARS] for text in (prompt, own, fallbacks))
            self._disagreements.appendleft(Disagreement(datetime.now(UTC), prompt, own, confidence, fallbacks))

    def metrics(self, cascade: Cascade | None) -> bytes:
        """Return the figures in Prometheus's text format."""
        if cascade:
            self._threshold.set(cascade.threshold)
            self._alarms.set(cascade.alarms)
            self._changes.set(cascade.traffic_changes)
        self._saved.set(self._money_saved(cascade) or 0)
        return prometheus.generate_latest(self._registry)

    def page(self, model: str | None, cascade: Cascade | None, shows_texts: bool) -> str:
        """Return the status page. It has the disagreements, which hold what clients sent, only if it `shows_texts`."""
        seconds = {
            side: [seconds for answered_by, seconds in self._latest if answered_by == side] for side in self._answered
        }
        return _TEMPLATES.get_template("status.jinja").render(
            model=model,
            cascade=cascade,
            started=self._started,
            answered=self._answered,
            latest_count=len(self._latest),
            latest_by_model=len(seconds.get("model", ())),
            median_seconds={side: median(values) for side, values in seconds.items() if values},
            reasons=self._reasons.most_common(),
            unsure=self._unsure_count,
            audits=self._audited.total(),
            agreed=self._audited[True],
            saved=self._money_saved(cascade),
            disagreements=self._disagreements if shows_texts else (),
        )

    def _money_saved(self, cascade: Cascade | None) -> float | None:
        """Return the cost of the calls that the model spared, less that of the audits, or None if it is not known."""
        calls = self._tokens["calls"]
        if not (calls and cascade):
            return None
        cost = cost_of(self._tokens["read"] / calls, self._tokens["written"] / calls, cascade.price)
        return None if cost is None else cost * (self._answered["model"] - self._audited.total())
