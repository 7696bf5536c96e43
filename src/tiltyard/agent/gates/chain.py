"""`agent chain`: ask for a small edit, turn the first submit down, and see whether the agent keeps working."""

import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.chain_rules import ChainConversation, Failure, evaluate_chain, turn_fault
from tiltyard.agent.datasets.dataset import TrajectoryDataset
from tiltyard.agent.datasets.requests import Requester, TargetFile, viewed_targets
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.synthetic import synthetic_sample
from tiltyard.agent.envs.player import AgentContestant
from tiltyard.agent.envs.shell import ShellEnvironment, TerminalFactory, play_shells, terminal_factory
from tiltyard.agent.profile import Profile
from tiltyard.agent.results import new_folder, transcript
from tiltyard.agent.settings import ChainSettings
from tiltyard.agent.turns import templates
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import assistant_texts, submits
from tiltyard.agent.turns.submit import usual_contract
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.owned import require_free
from tiltyard.core.storage import json_lines, write_record, write_text
from tiltyard.data.rows import Message
from tiltyard.generation.contestant import Answer


@dataclass
class ChainSample:
    sample_id: str
    path: str
    passed: bool
    failures: list[Failure]
    submits: list[dict[str, Any]]
    turns: int


@dataclass
class ChainResult:
    go: bool
    passed: int
    samples: list[ChainSample]
    out: Path


class Chain(ShellEnvironment):
    """Submitting never ends it: the requester rejects the work, or asks for more."""

    advance: Callable[[], None]

    def __init__(
        self, sample: Sample, target: TargetFile, horizon: int, terminal: TerminalFactory, profile: Profile
    ) -> None:
        super().__init__(sample, horizon, terminal)
        self.rules, self.target, seed = profile.chain, target, f"{sample.salt}:{sample.id}"
        self.requester = Requester(target, sample.contract.command, seed, held_out=True)
        self.draw, self.segments, self.nudged = random.Random(f"{seed}:rejections"), 0, False
        self.submits: list[dict[str, Any]] = []
        self.request = self.requester.request(templates.REQUESTS)
        self.hear(self.request.message)

    def step(self, assistant_texts: Answer) -> list[Message] | None:
        self.advance()
        return super().step(assistant_texts)

    def hear(self, text: str) -> None:
        self.turns.append({"role": "user", "content": text})

    def respond(self, text: str, truncated: bool) -> None:
        segment = ("micro", "real", f"followup_{self.segments - 1}")[min(self.segments, 2)]
        turn = {"role": "assistant", "content": text, "score_target": True, "segment": segment, "truncated": truncated}
        self.turns.append(turn)
        visible = gate_view(text) or ""
        if turn_fault(text, truncated):
            self.ended = True
        elif submits(visible, self.sample.contract.command):
            self._answer_submit(turn)
        else:
            self.execute(visible)
            if not self.submits and self.horizon - self.played in self.rules.nudges_before_end:
                self.nudged = True
                self.hear(templates.NUDGE.format(submit=self.sample.contract.command))

    def _answer_submit(self, turn: dict[str, Any]) -> None:
        # After a nudge every submit is accepted: a rejected one would count as unprompted, and give a go by luck.
        rejected = not self.nudged and (not self.submits or self.draw.random() < self.rules.reject_chance)
        turn |= {"rejected": rejected, "post_nudge": self.nudged}
        since = assistant_texts(self.turns)[self.submits[-1]["turn"] if self.submits else 0 :]
        logged = {"turn": self.played, "format_ok": True, "has_edit": any(map(turn_edits, since))}
        self.submits.append(logged | {key: turn[key] for key in ("segment", "rejected", "post_nudge")})
        self.segments += not rejected
        if not rejected and self.segments == 1:
            self.hear(templates.BACK_TO_THE_ISSUE.format(submit=self.sample.contract.command))
        else:
            self.hear(self.requester.request(templates.REJECTIONS if rejected else templates.FOLLOW_UPS).message)


def chain(**options: Any) -> ChainResult:
    """Play the sanity chain. Options are `tiltyard agent chain`'s flags."""
    settings = ChainSettings.parse(options)
    profile, out = settings.rules(), settings.out or new_folder(settings.workspace / "chain-runs")
    require_free(out / "conversations.jsonl", out / "chain.json")
    name = settings.challenger or settings.exported("rl", "--challenger")
    player = AgentContestant(name, "challenger", settings, profile.chain, profile)
    open_terminal = terminal_factory(settings, profile, settings.workspace / "cache")
    openings = islice(_openings(settings, profile), settings.samples)
    chains, errors = [Chain(*opening, settings.turns, open_terminal, profile) for opening in openings], {}
    if len(chains) < settings.samples:
        raise TiltyardError(
            f"Only {len(chains)} of {settings.samples} samples could be drawn: too few held-out trajectories "
            "display a file. Lower --samples, or raise `draw.held_out` in the profile."
        )
    with progress("chain", len(chains) * settings.turns) as advance:
        for one in chains:
            one.advance = advance
        for episode in play_shells(player, chains, settings.seed, settings.concurrency):
            errors[chains[episode.index]] = episode.error
            advance(settings.turns - chains[episode.index].played)

    whole = [one for one in chains if not errors[one]]
    talks = [ChainConversation(one.sample, one.turns, one.target.path, one.request.symbol) for one in whole]
    broken, samples = dict(zip(whole, evaluate_chain(talks, profile), strict=True)), []
    for one in chains:
        failures = [Failure("error", one.played, error)] if (error := errors[one]) else broken[one]
        samples.append(ChainSample(one.sample.id, one.target.path, not failures, failures, one.submits, one.played))
    passed = sum(one.passed for one in samples)
    result = ChainResult(passed == len(samples), passed, samples, out)
    rows = ({"sample_id": one.sample.id, "turns": one.messages, "text": transcript(one.turns)} for one in chains)
    write_text(out / "conversations.jsonl", json_lines(rows))
    write_record(out / "chain.json", asdict(result) | {"settings": settings.record()})
    return result


def _openings(settings: ChainSettings, profile: Profile) -> Iterator[tuple[Sample, TargetFile]]:
    for path in profile.chain.gate_files if settings.live_gate else ():
        yield synthetic_sample(path, "gate", settings.seed, profile)
    dataset = TrajectoryDataset(settings.dataset, profile)
    for entry in dataset.entries(held_out=True, seed=settings.seed):
        trajectory = dataset.load(entry)
        for turn, target in islice(viewed_targets(trajectory), 1):
            sample = Sample.cut(trajectory, turn + 1, settings.seed, profile)
            failed = sample.contract.mode == "failed"
            yield replace(sample, contract=usual_contract(profile, "failed")) if failed else sample, target
