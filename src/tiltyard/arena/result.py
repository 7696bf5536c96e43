"""A duel's result, and its words."""

from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.arena.breakdown import Usage
from tiltyard.arena.statistics.paired import Verdict
from tiltyard.arena.statistics.slices import Slice
from tiltyard.arena.task import SIDES
from tiltyard.core.console import counted
from tiltyard.data.read_report import listed
from tiltyard.report.wording import lead_unit, lead_words, limit_words, metric_words, score_words

_SHOWN_SLICES = 20


@dataclass
class DuelResult:
    verdict: Verdict
    n: int
    """Independent items: repeats of one count once."""
    challenger: float
    king: float
    difference: float
    """Positive favours the challenger, also where lower scores are better."""
    interval: tuple[float | None, float | None]
    p_value: float
    margin: float
    metric: str
    items_needed: int | None
    flags: dict[str, dict[str, int]]
    """For each side, how many outcomes were cut short, held no answer, and so on."""
    warnings: list[str]
    summary: str
    out: Path
    tolerance: float | None = field(default=None, kw_only=True)
    withheld: str | None = field(default=None, kw_only=True)
    """Why scores that would have given `go` did not, and what to change."""
    seeds: list[float] = field(default_factory=list, kw_only=True)
    """With several trainings, each one's score. The first is the saved model's, and `challenger` is their mean."""
    slices: list[Slice] = field(default_factory=list, kw_only=True)
    figures: dict[str, dict[str, float]] = field(default_factory=dict, kw_only=True)
    """For each side, what the metric measures besides its score, such as macro-F1."""
    usage: dict[str, Usage] = field(default_factory=dict, kw_only=True, compare=False)

    def lines(self) -> list[str]:
        """The summary, and then whatever else was measured."""
        lines = [self.summary]
        for side in SIDES:
            own = {name: value for name, value in self.figures.get(side, {}).items() if not name.startswith("field ")}
            parts = [", ".join(f"{name} {value:.3f}" for name, value in own.items()), _spent(self.usage.get(side))]
            lines += [f"  {side}: {'; '.join(filter(None, parts))}"] * any(parts)
        for one in self.slices[:_SHOWN_SLICES]:
            scores = f"{score_words(self.metric, one.challenger)} against {score_words(self.metric, one.king)}"
            scores += f" on {counted(one.n, 'item')}"
            lines.append(f"  {one.value[:60]}: {scores}{' (worse)' * one.worse}")
        return lines + [f"  The report has all {len(self.slices)} slices."] * (len(self.slices) > _SHOWN_SLICES)


def summarise(result: DuelResult, lower_is_better: bool, remarks: list[str]) -> str:
    """Return the verdict and its evidence, in a few sentences."""
    sentences = [f"{result.verdict}: {_claim(result)}", _evidence(result, lower_is_better)]
    if seeds := result.seeds:
        worst, best, first = (score_words(result.metric, score) for score in (min(seeds), max(seeds), seeds[0]))
        sentences.append(
            f"The interval covers {len(seeds)} training seeds, which score {worst} to {best}. "
            f"The saved model is the first, with {first}."
        )
        sentences += ["More seeds may decide it."] * (result.verdict == "inconclusive" and not result.items_needed)
    if worse := [one.value for one in result.slices if one.worse]:
        sentences.append(f"It is worse on {len(worse)} of {counted(len(result.slices), 'slice')}: {listed(worse)}.")
    return " ".join(sentences + remarks)


def _claim(result: DuelResult) -> str:
    if result.withheld:
        return f"the scores favour the challenger, but the king had no fair attempt: {result.withheld}"
    if result.verdict == "inconclusive":
        return "these items do not settle it."
    if result.tolerance is not None:
        tolerance = limit_words(result.metric, result.tolerance)
        if result.verdict == "go":
            return f"the challenger is no worse than the king by more than {tolerance}."
        return f"the king is better by more than {tolerance}."
    if result.verdict == "go":
        return "the challenger beats the king."
    if result.margin:
        return f"the challenger's lead is below the margin of {limit_words(result.metric, result.margin)}."
    return "the king is better."


def _evidence(result: DuelResult, lower_is_better: bool) -> str:
    metric = result.metric
    name = metric_words(metric) + (" (lower is better)" if lower_is_better else "")
    scores = f"{score_words(metric, result.challenger)} against {score_words(metric, result.king)}"
    lead = lead_words(metric, result.difference) + lead_unit(metric)
    low, high = result.interval
    interval = "too few items for an interval"
    if low is not None and high is not None:
        interval = f"95% interval {lead_words(metric, low)} to {lead_words(metric, high)}"
    return f"On {counted(result.n, 'item')}, {name} is {scores}: a lead of {lead} ({interval})."


def _spent(usage: Usage | None) -> str:
    if not usage:
        return ""
    tokens = "" if usage.tokens_in is None else f", {usage.tokens_in:,.0f} tokens in and {usage.tokens_out:,.0f} out"
    cost = "" if usage.cost is None else f"; 1,000 items cost {1000 * usage.cost:.3g}"
    return f"an item takes {1000 * usage.seconds:,.{0 if usage.seconds > 0.01 else 1}f} ms{tokens}{cost}"
