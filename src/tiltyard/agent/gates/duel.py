"""`agent duel`: both sides continue the same held-out prefixes, and the competition's rule gives go or no-go.

The common duel plays the rollouts and runs the paired test. The competition's rule is another: it needs a lead of the
margin, significant or not, and no more faults than the king has. The result gives both.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.agent.datasets.dataset import TrajectoryDataset
from tiltyard.agent.datasets.samples import Sample, draw_samples
from tiltyard.agent.envs.player import AgentContestant, answer_options
from tiltyard.agent.envs.shell import ShellEnvironment, play_rollouts
from tiltyard.agent.envs.terminals import terminal_factory
from tiltyard.agent.gates.proxy import HEALTH_FAULTS, proxy_score, rollout_faults
from tiltyard.agent.profile import EPSILON, Profile
from tiltyard.agent.results import competition_transcript, new_folder
from tiltyard.agent.settings import DuelSettings, TerminalSettings
from tiltyard.arena.duel import run_duel
from tiltyard.arena.fairness import broken_weights
from tiltyard.arena.play import read_outcomes
from tiltyard.arena.result import DuelResult
from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.arena.text import duel as text_duel
from tiltyard.arena.verdict import NothingScored
from tiltyard.core.console import counted, progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import AGENT_DUEL
from tiltyard.core.hashing import digest
from tiltyard.core.storage import append_log, json_lines, write_record, write_text

# Each side's outcomes, by sample id.
Outcomes = dict[Side, dict[str, Outcome]]
# What the competition's files call the sides, and what their keys for errors do.
SIDE_NAMES: dict[Side, str] = {"king": "previous_king", "challenger": "challenger"}
ERROR_KEYS: dict[Side, str] = {"king": "king_error", "challenger": "chal_error"}
_METRIC = "proxy score (a local heuristic, not the official score)"


@dataclass
class AgentDuelResult:
    """A duel's verdict by the competition's rule, with the paired test of the same scores."""

    go: bool
    """By the competition's rule, applied to the proxy score."""
    reasons: list[str]
    """Why not."""
    metric: str
    n: int
    """Samples that every side played without an error."""
    challenger: float | None
    king: float | None
    difference: float | None
    interval: tuple[float | None, float | None]
    verdict: str | None
    """What the paired test makes of the same scores."""
    margin: float
    resolved: bool
    """Whether these samples can tell a lead of the margin from none."""
    health: dict[Side, dict[str, int]]
    """For each side, how many of its rollouts have each of `HEALTH_FAULTS`."""
    summary: str
    out: Path
    solved: DuelResult | None = None
    """The duel on --tasks, in which a score is the share of them that a side solves."""


class AgentTask(Task):
    """The common duel's task for coding agents: an item is a sample, and an outcome is a rollout's proxy score."""

    metric = _METRIC
    bounds = (0, 1)
    writes = AGENT_DUEL

    def __init__(
        self,
        contestants: dict[Side, AgentContestant],
        samples: list[Sample],
        settings: DuelSettings,
        profile: Profile,
        out: Path,
    ) -> None:
        self.contestants = contestants
        self.settings = settings
        self.profile = profile
        self.out = out
        self.names = {side: contestant.name for side, contestant in contestants.items()}
        self.samples = {sample.id: sample for sample in samples}
        self.items = [Item(sample.id, sample.instance_id, sample.task) for sample in samples]
        self.open_terminal = terminal_factory(settings, profile, settings.workspace / "cache")

    def identity(self, side: Side) -> str:
        """Return a hash of all that decides a side's outcomes."""
        settings = self.settings
        simulator = (settings.url, settings.judge_model) if settings.environment == "llm" else False
        terminal = (settings.only(TerminalSettings).identity(), simulator)
        samples = list(self.samples.values())
        return digest(self.contestants[side].identity, settings.turns, settings.seed, terminal, self.profile, samples)

    def unfair(self) -> str | None:
        """Return why the king had no fair attempt, or None if it had one."""
        king = self.contestants["king"]
        return broken_weights(king.inner.source) if king.kind == "model" else None

    def is_reusable(self, outcome: Outcome) -> bool:
        """Return whether a stored outcome is kept. One with an error is not, since the terminal may have been down."""
        return not outcome.details["error"]

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        """Yield a side's outcome for each item, as its rollout ends."""
        settings = self.settings
        environments = [ShellEnvironment(self.samples[item.id], settings.turns, self.open_terminal) for item in items]
        for episode in play_rollouts(self.contestants[side], environments, settings.seed, settings.concurrency):
            environment = environments[episode.index]
            sample = environment.sample
            rollout = environment.rollout
            event = {"side": side, "sample_id": sample.id, "turns": environment.turn_count, "error": episode.error}
            append_log(self.out / "progress.jsonl", event)
            score = None if episode.error else proxy_score(sample, rollout, self.profile)
            flags = ["error"] if episode.error else rollout_faults(sample, rollout, self.profile)
            yield Outcome(
                sample.id, score, competition_transcript(rollout), flags, {"turns": rollout, "error": episode.error}
            )


def duel(**options: Any) -> AgentDuelResult:
    """Play a challenger against the king. Options are `tiltyard agent duel`'s flags."""
    settings = DuelSettings.parse(options)
    profile = settings.load_profile()
    out = settings.out or new_folder(settings.workspace / "eval-runs")
    samples = draw_samples(TrajectoryDataset(settings.dataset, profile), settings.samples, settings.seed, profile)
    names: dict[Side, str | Path] = {"challenger": settings.challenger or settings.exported("sft", "--challenger")}
    if not settings.skip_king:
        names["king"] = settings.king or settings.genesis_model("--king")
    contestants = {side: AgentContestant(name, side, settings, profile.duel, profile) for side, name in names.items()}
    task = AgentTask(contestants, samples, settings, profile, out)

    paired = None
    if settings.skip_king:
        outcomes = _play_challenger_alone(task)
    else:
        with suppress(NothingScored):  # The competition's rule reports that as too few valid samples.
            paired = run_duel(task, out, settings, profile.duel.margin, overwrite=settings.overwrite)
        outcomes = {}
        for side in contestants:
            outcomes[side] = {outcome.id: outcome for outcome in read_outcomes(out / f"{side}.jsonl")}

    result = _apply_competition_rule(outcomes, paired, task)
    if settings.tasks:
        result = _add_repair_duel(result, names, settings, profile)
    _write_competition_files(task, outcomes, result)
    return result


def _play_challenger_alone(task: AgentTask) -> Outcomes:
    if (task.out / "duel.json").exists():
        raise TiltyardError(f"{task.out} holds a duel of two sides. Use another --out.")
    task.out.mkdir(parents=True, exist_ok=True)
    by_sample = {}
    with progress("challenger", len(task.items)) as advance:
        for outcome in task.play("challenger", task.items):
            by_sample[outcome.id] = outcome
            advance()
    return {"challenger": by_sample}


def _is_valid(sample_id: str, outcomes: Outcomes) -> bool:
    """Return whether every side played a sample without an error."""
    return all(by_sample[sample_id].score is not None for by_sample in outcomes.values())


def _apply_competition_rule(outcomes: Outcomes, paired: DuelResult | None, task: AgentTask) -> AgentDuelResult:
    """Return the duel's result. `paired` is the common duel's, if two sides were scored."""
    rules = task.profile.duel
    valid_ids = [sample_id for sample_id in outcomes["challenger"] if _is_valid(sample_id, outcomes)]
    means: dict[Side, float | None] = {}
    health: dict[Side, dict[str, int]] = {}
    for side, by_sample in outcomes.items():
        valid_outcomes = [by_sample[sample_id] for sample_id in valid_ids]
        means[side] = fmean(outcome.score or 0 for outcome in valid_outcomes) if valid_outcomes else None
        flag_counts = Counter(flag for outcome in valid_outcomes for flag in outcome.flags)
        health[side] = {fault: flag_counts[fault] for fault in HEALTH_FAULTS}

    reasons = []
    total = len(task.items)
    if not valid_ids or len(valid_ids) < rules.valid_share * total - EPSILON:
        all_outcomes = [outcome for by_sample in outcomes.values() for outcome in by_sample.values()]
        first_error = next(outcome.details["error"] for outcome in all_outcomes if outcome.score is None)
        reasons.append(
            f"insufficient_valid_samples: only {len(valid_ids)} of {total} were played without error ({first_error})"
        )
    if paired:
        if paired.difference < rules.margin - EPSILON:
            reasons.append(f"the lead of {paired.difference:+.4f} is below {rules.margin:g}")
        # The rule needs no significant lead, so it cannot wait for the paired test to withhold one.
        faults = [check.sentence for check in paired.checks if not check.passed]
        reasons += [fault[0].lower() + fault[1:].rstrip(".") for fault in faults]
    for fault, count in health["challenger"].items():
        king_count = health["king"][fault] if "king" in health else 0
        if count > king_count:
            comparison = f", against the king's {king_count}" if "king" in health else ""
            reasons.append(f"{fault}: {counted(count, 'rollout')}{comparison}")

    resolved = bool(paired and paired.verdict != "inconclusive")
    lines = [_headline(reasons)]
    if paired:
        lines.append(f"The paired test says {paired.summary}")
        if not resolved:
            lines.append(f"{counted(paired.n, 'sample')} cannot resolve a lead of {rules.margin:g}.")
    elif valid_ids:
        lines.append(f"With no king, only health counts. The {_METRIC} is {means['challenger']:.4f}.")
    return AgentDuelResult(
        go=not reasons,
        reasons=reasons,
        metric=_METRIC,
        n=len(valid_ids),
        challenger=means["challenger"],
        king=means.get("king"),
        difference=paired.difference if paired else None,
        interval=paired.interval if paired else (None, None),
        verdict=paired.verdict if paired else None,
        margin=rules.margin,
        resolved=resolved,
        health=health,
        summary="\n".join(lines),
        out=task.out,
    )


def _headline(reasons: list[str]) -> str:
    return f"no-go: {'; '.join(reasons)}." if reasons else "go: the challenger meets the competition's rule."


def _add_repair_duel(
    result: AgentDuelResult, names: dict[Side, str | Path], settings: DuelSettings, profile: Profile
) -> AgentDuelResult:
    """Play the repair tasks of `--tasks` as well, and return the result with that duel in it.

    The proxy score measures form, so it gives no go to a challenger that is shown to solve less.
    """
    options: dict[str, Any] = {
        "max_new_tokens": profile.duel.max_new_tokens,
        "overwrite": settings.overwrite,
        **answer_options(settings),
        "environment": "tiltyard.agent:Repair",
        "environment_kwargs": {
            "command_seconds": settings.command_seconds,
            "memory_mb": settings.memory_mb,
            "output_chars": settings.output_chars,
        },
        "max_turns": settings.turns,
    }
    solved = text_duel(names["challenger"], names["king"], settings.tasks, result.out / "tasks", **options)
    reasons = list(result.reasons)
    if solved.verdict == "no-go":
        reasons.append("the king solves more of the tasks")
    lines = [
        _headline(reasons),
        *result.summary.splitlines()[1:],
        f"Tasks solved: {solved.challenger:.1%} against {solved.king:.1%}. {solved.summary}",
    ]
    return replace(result, go=not reasons, reasons=reasons, summary="\n".join(lines), solved=solved)


def _write_competition_files(task: AgentTask, outcomes: Outcomes, result: AgentDuelResult) -> None:
    """Write the files that the competition's evaluation writes, with its keys. `agent judge` reads them."""
    out = task.out
    generated_rows = []
    score_rows = []
    log_lines = []
    for sample in task.samples.values():
        generated: dict[str, Any] = {
            "eval_run_id": out.name,
            "sample_id": sample.id,
            "prompt": competition_transcript(sample.messages),
            "submit_marker": sample.contract.marker,
            "submit_command": sample.contract.command,
            "rewrite_mode": sample.contract.mode,
        }
        scores: dict[str, Any] = {"sample_id": sample.id, "scoring_mode": "proxy"}
        for side, side_name in SIDE_NAMES.items():
            outcome = outcomes.get(side, {}).get(sample.id)
            messages = sample.messages + outcome.details["turns"] if outcome else []
            generated[f"{side_name}_output"] = competition_transcript(messages)
            generated[f"{side_name}_turns"] = messages
            generated[ERROR_KEYS[side]] = outcome.details["error"] if outcome else "skipped"
            scores[f"{side}_score"] = outcome.score if outcome else None
            scores[f"{side}_flags"] = outcome.flags if outcome else []
            if outcome:
                status = outcome.details["error"] or ", ".join(outcome.flags) or "ok"
                log_lines.append(f"{sample.id} {side}: {status}\n")
        scores["scored"] = _is_valid(sample.id, outcomes)
        generated_rows.append(generated)
        score_rows.append(scores)

    request = {
        "eval_run_id": out.name,
        "names": task.names,
        "settings": task.settings.record(),
        "samples": [asdict(sample) for sample in task.samples.values()],
    }
    write_record(out / "request.json", request)
    write_text(out / "generated-samples.jsonl", json_lines(generated_rows))
    write_text(out / "scoring-results.jsonl", json_lines(score_rows))
    write_text(out / "remote-logs.txt", "".join(log_lines) + result.summary + "\n")
    write_record(out / "verdict.json", asdict(result))
