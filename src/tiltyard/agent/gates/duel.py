"""`agent duel`: both sides continue the same held-out prefixes, and the competition's rule gives go or no-go."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.agent.datasets.dataset import TrajectoryDataset
from tiltyard.agent.datasets.samples import Sample, draw_samples
from tiltyard.agent.envs.player import AgentContestant
from tiltyard.agent.envs.shell import ShellEnvironment, play_shells, terminal_factory
from tiltyard.agent.gates.proxy import HEALTH, proxy_score, rollout_faults
from tiltyard.agent.profile import Profile
from tiltyard.agent.results import new_folder, transcript
from tiltyard.agent.settings import DuelSettings, PlaySettings, TerminalSettings
from tiltyard.agent.turns.protocol import opening_length
from tiltyard.arena.duel import run_duel
from tiltyard.arena.fairness import broken_weights
from tiltyard.arena.play import read_outcomes
from tiltyard.arena.result import DuelResult
from tiltyard.arena.task import Item, Outcome, Side, Task
from tiltyard.arena.text import duel as text_duel
from tiltyard.arena.verdict import NothingScored
from tiltyard.core.console import counted, progress
from tiltyard.core.contents import AGENT_DUEL
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import append_log, json_lines, write_record, write_text
from tiltyard.generation.settings import AnswerSettings

Outcomes = dict[Side, dict[str, Outcome]]
_LABEL = "proxy score (a local heuristic, not the official score)"


@dataclass
class AgentDuelResult:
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
    summary: str
    out: Path
    solved: DuelResult | None = None
    """The duel on --tasks, in which a score is the share of them that a side solves."""


class AgentTask(Task):
    metric, bounds, writes = _LABEL, (0, 1), AGENT_DUEL

    def __init__(
        self,
        players: dict[Side, AgentContestant],
        samples: list[Sample],
        settings: DuelSettings,
        profile: Profile,
        out: Path,
    ) -> None:
        self.players, self.settings, self.profile, self.out = players, settings, profile, out
        self.names = {side: player.name for side, player in players.items()}
        self.samples = {sample.id: sample for sample in samples}
        self.items = [Item(one.id, one.instance_id, task_of(one)) for one in samples]
        self.open_terminal = terminal_factory(settings, profile, settings.workspace / "cache")

    def identity(self, side: Side) -> str:
        own = self.settings
        world = own.only(TerminalSettings).identity(), own.environment == "llm" and (own.url, own.judge_model)
        return digest(
            self.players[side].identity, own.turns, own.seed, world, self.profile, list(self.samples.values())
        )

    def unfair(self) -> str | None:
        king = self.players["king"]
        return broken_weights(king.inner.source) if king.kind == "model" else None

    def stands(self, outcome: Outcome) -> bool:
        return not outcome.details["error"]  # The terminal may have been down, so that rollout is played again.

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        own = self.settings
        shells = [ShellEnvironment(self.samples[item.id], own.turns, self.open_terminal) for item in items]
        for episode in play_shells(self.players[side], shells, own.seed, own.concurrency):
            one, error = shells[episode.index], episode.error
            event = {"side": side, "sample_id": one.sample.id, "turns": one.played, "error": error}
            append_log(self.out / "progress.jsonl", event)
            score = None if error else proxy_score(one.sample, one.turns, self.profile)
            flags = ["error"] if error else rollout_faults(one.sample, one.turns, self.profile)
            yield Outcome(one.sample.id, score, transcript(one.turns), flags, {"turns": one.turns, "error": error})


def task_of(sample: Sample) -> str:
    return str(sample.messages[opening_length(sample.messages) - 1]["content"])


def duel(**options: Any) -> AgentDuelResult:
    """Play a challenger against the king. Options are `tiltyard agent duel`'s flags."""
    settings = DuelSettings.parse(options)
    profile, out = settings.rules(), settings.out or new_folder(settings.workspace / "eval-runs")
    samples = draw_samples(TrajectoryDataset(settings.dataset, profile), settings.samples, settings.seed, profile)
    names: dict[Side, str | Path] = {"challenger": settings.challenger or settings.exported("sft", "--challenger")}
    if not settings.skip_king:
        names["king"] = settings.king or settings.genesis_model("--king")
    players = {side: AgentContestant(name, side, settings, profile.duel, profile) for side, name in names.items()}
    task = AgentTask(players, samples, settings, profile, out)
    outcomes, paired = _alone(task) if settings.skip_king else _both(task)
    result = _decide(outcomes, paired, task)
    result = _with_tasks(result, names, settings) if settings.tasks else result
    _write_artefacts(task, outcomes, result)
    return result


def _with_tasks(result: AgentDuelResult, names: dict[Side, str | Path], own: DuelSettings) -> AgentDuelResult:
    """The proxy score measures form, so it gives no go to a challenger that is shown to solve less."""
    asking = {key: x for key, x in own.only(PlaySettings).part(AnswerSettings).items() if x is not None}
    limits = {name: getattr(own, name) for name in ("command_seconds", "memory_mb", "output_chars")}
    asking |= {"environment": "tiltyard.agent:Repair", "environment_kwargs": limits, "max_turns": own.turns}
    asking = {"max_new_tokens": own.rules().duel.max_new_tokens, "overwrite": own.overwrite} | asking
    solved = text_duel(names["challenger"], names["king"], own.tasks, result.out / "tasks", **asking)
    lines = [
        *result.summary.splitlines(),
        f"Tasks solved: {solved.challenger:.1%} against {solved.king:.1%}. {solved.summary}",
    ]
    reasons = result.reasons + ["the king solves more of the tasks"] * (solved.verdict == "no-go")
    lines[0] = f"no-go: {'; '.join(reasons)}." if reasons else lines[0]
    return replace(result, go=not reasons, reasons=reasons, summary="\n".join(lines), solved=solved)


def _alone(task: AgentTask) -> tuple[Outcomes, None]:
    if (task.out / "duel.json").exists():
        raise TiltyardError(f"{task.out} holds a duel of two sides. Use another --out.")
    task.out.mkdir(parents=True, exist_ok=True)
    played = {}
    with progress("challenger", len(task.items)) as advance:
        for outcome in task.play("challenger", task.items):
            played[outcome.id] = outcome
            advance()
    return {"challenger": played}, None


def _both(task: AgentTask) -> tuple[Outcomes, DuelResult | None]:
    own, paired = task.settings, None
    with suppress(NothingScored):  # The rule has a name for that.
        paired = run_duel(task, task.out, own, task.profile.duel.margin, overwrite=own.overwrite)
    return {side: {one.id: one for one in read_outcomes(task.out / f"{side}.jsonl")} for side in task.players}, paired


def _decide(outcomes: Outcomes, paired: DuelResult | None, task: AgentTask) -> AgentDuelResult:
    rules, total, reasons = task.profile.duel, len(task.items), []
    valid = [name for name in outcomes["challenger"] if all(side[name].score is not None for side in outcomes.values())]
    means = {side: fmean(one[name].score or 0 for name in valid) if valid else None for side, one in outcomes.items()}
    counts = {side: Counter(flag for name in valid for flag in one[name].flags) for side, one in outcomes.items()}
    if len(valid) < rules.valid_share * total - 1e-9 or not valid:
        first = next(one.details["error"] for side in outcomes.values() for one in side.values() if one.score is None)
        reasons.append(f"insufficient_valid_samples: only {len(valid)} of {total} were played without error ({first})")
    if paired and paired.difference < rules.margin - 1e-9:
        reasons.append(f"the lead of {paired.difference:+.4f} is below {rules.margin:g}")
    # The rule needs no significant lead, so it cannot wait for the paired test to withhold one.
    if paired and (why := paired.withheld or task.unfair()):
        reasons.append(f"the king had no fair attempt: {why.rstrip('.')}")
    for fault in HEALTH:
        if (ours := counts["challenger"][fault]) > (theirs := counts.get("king", Counter())[fault]):
            against = f", against the king's {theirs}" * ("king" in counts)
            reasons.append(f"{fault}: {counted(ours, 'rollout')}{against}")
    resolved = bool(paired and paired.verdict != "inconclusive")
    lines = [f"no-go: {'; '.join(reasons)}." if reasons else "go: the challenger meets the competition's rule."]
    if paired:
        lines.append(f"The paired test says {paired.summary}")
        lines += [f"{counted(paired.n, 'sample')} cannot resolve a lead of {rules.margin:g}."] * (not resolved)
    elif valid:
        lines.append(f"With no king, only health counts. The {_LABEL} is {means['challenger']:.4f}.")
    return AgentDuelResult(
        go=not reasons,
        reasons=reasons,
        metric=_LABEL,
        n=len(valid),
        challenger=means["challenger"],
        king=means.get("king"),
        difference=paired.difference if paired else None,
        interval=paired.interval if paired else (None, None),
        verdict=paired.verdict if paired else None,
        margin=rules.margin,
        resolved=resolved,
        health={side: {fault: one[fault] for fault in HEALTH} for side, one in counts.items()},
        summary="\n".join(lines),
        out=task.out,
    )


def _write_artefacts(task: AgentTask, outcomes: Outcomes, result: AgentDuelResult) -> None:
    out, generated, scores, log = task.out, [], [], []
    for name, sample in task.samples.items():
        contract = sample.contract
        row: dict[str, Any] = {"eval_run_id": out.name, "sample_id": name, "prompt": transcript(sample.messages)}
        row |= {"submit_marker": contract.marker, "submit_command": contract.command, "rewrite_mode": contract.mode}
        scored: dict[str, Any] = {"sample_id": name, "scoring_mode": "proxy"}
        sides: dict[Side, tuple[str, str]] = {"king": ("previous_king", "king"), "challenger": ("challenger", "chal")}
        for side, (long, short) in sides.items():
            one = outcomes.get(side, {}).get(name)
            turns = sample.messages + one.details["turns"] if one else []
            row |= {f"{long}_output": transcript(turns), f"{long}_turns": turns}
            row[f"{short}_error"] = one.details["error"] if one else "skipped"
            scored |= {f"{side}_score": one and one.score, f"{side}_flags": one.flags if one else []}
            log += [f"{name} {side}: {one.details['error'] or ', '.join(one.flags) or 'ok'}\n"] if one else []
        generated.append(row)
        scores.append(scored | {"scored": all(side[name].score is not None for side in outcomes.values())})
    request = {"eval_run_id": out.name, "names": task.names, "settings": task.settings.record()}
    write_record(out / "request.json", request | {"samples": [asdict(one) for one in task.samples.values()]})
    write_text(out / "generated-samples.jsonl", json_lines(generated))
    write_text(out / "scoring-results.jsonl", json_lines(scores))
    write_text(out / "remote-logs.txt", "".join(log) + result.summary + "\n")
    write_record(out / "verdict.json", asdict(result))
