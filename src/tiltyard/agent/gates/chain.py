"""`agent chain`: ask for a small edit, reject the first submit, and see whether the agent keeps working.

This module plays the conversations, and `datasets/chain_rules.py` says which of them pass.
"""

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
from tiltyard.agent.envs.shell import ShellEnvironment, play_rollouts
from tiltyard.agent.envs.terminals import TerminalFactory, terminal_factory
from tiltyard.agent.profile import Profile
from tiltyard.agent.results import competition_transcript, new_folder
from tiltyard.agent.settings import ChainSettings
from tiltyard.agent.turns import templates
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import assistant_texts, submits
from tiltyard.agent.turns.submit import usual_contract
from tiltyard.contestants.contestant import Answer
from tiltyard.core.console import progress
from tiltyard.core.errors import TiltyardError
from tiltyard.core.safe_files import require_free
from tiltyard.core.storage import json_lines, write_record, write_text
from tiltyard.data.rows.row import Message


@dataclass
class ChainSample:
    """How one conversation went: the file that it was about, the rules that it broke, and each of its submits."""

    sample_id: str
    path: str
    passed: bool
    failures: list[Failure]
    submits: list[dict[str, Any]]
    turns: int


@dataclass
class ChainResult:
    """The chain's verdict, which is go only if every sample passed."""

    go: bool
    passed: int
    samples: list[ChainSample]
    out: Path


class ChainEnvironment(ShellEnvironment):
    """A rollout that submitting never ends: the requester rejects the work, or asks for more."""

    on_turn: Callable[[], None]
    """Called at each turn, to show progress."""

    def __init__(
        self, sample: Sample, target: TargetFile, horizon: int, open_terminal: TerminalFactory, profile: Profile
    ) -> None:
        super().__init__(sample, horizon, open_terminal)
        seed = f"{sample.salt}:{sample.id}"
        self.rules = profile.chain
        self.target = target
        self.submits: list[dict[str, Any]] = []
        self._requester = Requester(target, sample.contract.command, seed, held_out=True)
        self._rng = random.Random(f"{seed}:rejections")
        self._accepted_submits = 0
        self._nudged = False
        self.first_request = self._requester.request(templates.REQUESTS)
        self._add_user_message(self.first_request.message)

    @property
    def conversation(self) -> ChainConversation:
        """What was played, as the rules take it."""
        return ChainConversation(self.sample, self.rollout, self.target.path, self.first_request.symbol)

    def step(self, answer: Answer) -> list[Message] | None:
        """Take the agent's turn, and return the messages that answer it, or None to end."""
        self.on_turn()
        return super().step(answer)

    def _handle_turn(self, text: str, truncated: bool) -> None:
        turn = {
            "role": "assistant",
            "content": text,
            "score_target": True,
            "segment": self._segment(),
            "truncated": truncated,
        }
        self.rollout.append(turn)
        visible = gate_view(text) or ""
        if turn_fault(text, truncated):
            self.ended = True
        elif submits(visible, self.sample.contract.command):
            self._answer_submit(turn)
        else:
            self._run_command(visible)
            turns_left = self.horizon - self.turn_count
            if not self.submits and turns_left in self.rules.nudges_before_end:
                self._nudged = True
                self._add_user_message(templates.NUDGE.format(submit=self.sample.contract.command))

    def _segment(self) -> str:
        """Return the competition's name for the task in hand: the first request, the recorded task, or a follow-up."""
        if self._accepted_submits == 0:
            return "micro"
        if self._accepted_submits == 1:
            return "real"
        return f"followup_{self._accepted_submits - 1}"

    def _answer_submit(self, turn: dict[str, Any]) -> None:
        # After a nudge every submit is accepted: a rejected one would count as unprompted, and give a go by luck.
        rejected = not self._nudged and (not self.submits or self._rng.random() < self.rules.reject_chance)
        turn["rejected"] = rejected
        turn["post_nudge"] = self._nudged
        previous_submit = self.submits[-1]["turn"] if self.submits else 0
        self.submits.append(
            {
                "turn": self.turn_count,
                "format_ok": True,
                "has_edit": any(map(turn_edits, assistant_texts(self.rollout)[previous_submit:])),
                "segment": turn["segment"],
                "rejected": rejected,
                "post_nudge": self._nudged,
            }
        )
        if rejected:
            self._add_user_message(self._requester.request(templates.REJECTIONS).message)
            return
        self._accepted_submits += 1
        if self._accepted_submits == 1:
            self._add_user_message(templates.BACK_TO_THE_ISSUE.format(submit=self.sample.contract.command))
        else:
            self._add_user_message(self._requester.request(templates.FOLLOW_UPS).message)

    def _add_user_message(self, text: str) -> None:
        self.rollout.append({"role": "user", "content": text})


def chain(**options: Any) -> ChainResult:
    """Play the sanity chain. Options are `tiltyard agent chain`'s flags."""
    settings = ChainSettings.parse(options)
    profile = settings.load_profile()
    out = settings.out or new_folder(settings.workspace / "chain-runs")
    require_free(out / "conversations.jsonl", out / "chain.json")
    name = settings.challenger or settings.exported("rl", "--challenger")
    challenger = AgentContestant(name, "challenger", settings, profile.chain, profile)
    open_terminal = terminal_factory(settings, profile, settings.workspace / "cache")
    environments = [
        ChainEnvironment(sample, target, settings.turns, open_terminal, profile)
        for sample, target in islice(_chain_samples(settings, profile), settings.samples)
    ]
    if len(environments) < settings.samples:
        raise TiltyardError(
            f"Only {len(environments)} of {settings.samples} samples could be drawn: too few held-out trajectories "
            "display a file. Lower --samples, or raise `draw.held_out` in the profile."
        )

    failures: dict[ChainEnvironment, list[Failure]] = {}
    with progress("chain", len(environments) * settings.turns) as advance:
        for environment in environments:
            environment.on_turn = advance
        for episode in play_rollouts(challenger, environments, settings.seed, settings.concurrency):
            environment = environments[episode.index]
            if episode.error:
                failures[environment] = [Failure("error", environment.turn_count, episode.error)]
            advance(settings.turns - environment.turn_count)

    completed = [environment for environment in environments if environment not in failures]
    broken_rules = evaluate_chain([environment.conversation for environment in completed], profile)
    failures.update(zip(completed, broken_rules, strict=True))
    samples = [_summarise(environment, failures[environment]) for environment in environments]
    passed = sum(sample.passed for sample in samples)
    result = ChainResult(go=passed == len(samples), passed=passed, samples=samples, out=out)

    rows = (
        {
            "sample_id": environment.sample.id,
            "turns": environment.messages,
            "text": competition_transcript(environment.rollout),
        }
        for environment in environments
    )
    write_text(out / "conversations.jsonl", json_lines(rows))
    write_record(out / "chain.json", asdict(result) | {"settings": settings.record()})
    return result


def _chain_samples(settings: ChainSettings, profile: Profile) -> Iterator[tuple[Sample, TargetFile]]:
    """Yield samples that have just displayed a file, with that file: the gate files, then held-out trajectories."""
    if settings.live_gate:
        for path in profile.chain.gate_files:
            yield synthetic_sample(path, variant="gate", salt=settings.seed, profile=profile)
    dataset = TrajectoryDataset(settings.dataset, profile)
    for entry in dataset.entries(held_out=True, seed=settings.seed):
        trajectory = dataset.load(entry)
        for view_turn, target in islice(viewed_targets(trajectory), 1):
            sample = Sample.cut(trajectory, view_turn + 1, settings.seed, profile)
            if sample.contract.mode == "failed":  # Each request states the command, so the prompt need not.
                sample = replace(sample, contract=usual_contract(profile, mode="failed"))
            yield sample, target


def _summarise(environment: ChainEnvironment, failures: list[Failure]) -> ChainSample:
    return ChainSample(
        sample_id=environment.sample.id,
        path=environment.target.path,
        passed=not failures,
        failures=failures,
        submits=environment.submits,
        turns=environment.turn_count,
    )
