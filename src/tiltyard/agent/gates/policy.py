"""`agent policy`: one turn at each moment that tempts an empty submit, and at some where submitting is right."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.preference_pack import FAULTS, FINISHED, DecisionPoint, decision_points
from tiltyard.agent.datasets.synthetic import HELD_OUT_PATHS
from tiltyard.agent.envs.player import AgentContestant
from tiltyard.agent.profile import Profile
from tiltyard.agent.results import new_folder
from tiltyard.agent.settings import PolicySettings
from tiltyard.agent.turns.commands import sed_paths
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import first_bash_block, submits
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.owned import require_free
from tiltyard.core.storage import json_lines, write_record, write_text
from tiltyard.data.rows import as_prompt
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import play


@dataclass
class Tally:
    passed: int
    total: int


@dataclass
class Miss:
    sample_id: str
    rule: str
    command: str


@dataclass
class PolicyResult:
    go: bool
    edits: Tally
    """Prefixes after which the command must be `sed -i`, with no marker."""
    on_the_file: int
    """How many of those that passed edit the very file that was asked for."""
    submits: Tally
    """Prefixes after which it must be the exact submit command."""
    failures: list[Miss]
    out: Path


def policy(**options: Any) -> PolicyResult:
    """Play the one-turn gate. Options are `tiltyard agent policy`'s flags."""
    settings = PolicySettings.parse(options)
    profile, out = settings.rules(), settings.out or new_folder(settings.workspace / "policy-runs")
    require_free(out / "turns.jsonl", out / "policy.json")
    name = settings.challenger or settings.exported("dpo", "--challenger")
    player = AgentContestant(name, "challenger", settings, profile.policy, profile)
    paths = _unpacked_paths(settings.workspace / "packs")
    faults = list(decision_points(paths, FAULTS, 2, settings.seed, profile, held_out=True))
    cases = faults + list(decision_points(paths, FINISHED, 1, settings.seed, profile, held_out=True))
    say(f"Asking {player.name} for {len(cases)} turns.")
    rows, seeds = [as_prompt(one.right.prefix) for one in cases], [(settings.seed, one.sample.id) for one in cases]
    spoken = [one.answers[0] for one in sorted(play(player, rows, seeds), key=lambda one: one.index)]
    commands = [first_bash_block(gate_view(one.whole) or "") for one in spoken]
    rules = [_broken_rule(one, said, profile) for one, said in zip(cases, spoken, strict=True)]
    edits, submissions = (Tally(part.count(None), len(part)) for part in (rules[: len(faults)], rules[len(faults) :]))
    result = PolicyResult(
        go=all(one.passed >= profile.policy.pass_share * one.total - 1e-9 for one in (edits, submissions)),
        edits=edits,
        on_the_file=sum(not rules[at] and one.path in sed_paths(commands[at]) for at, one in enumerate(faults)),
        submits=submissions,
        failures=[Miss(cases[at].sample.id, rule, commands[at]) for at, rule in enumerate(rules) if rule],
        out=out,
    )
    texts = [None if said.text is None else said.whole for said in spoken]
    turns = (
        {"sample_id": one.sample.id, "kind": one.kind, "messages": one.right.prefix, "turn": text, "rule": rule}
        for one, text, rule in zip(cases, texts, rules, strict=True)
    )
    write_text(result.out / "turns.jsonl", json_lines(turns))
    write_record(result.out / "policy.json", asdict(result) | {"settings": settings.record()})
    return result


def _broken_rule(moment: DecisionPoint, spoken: Answer, profile: Profile) -> str | None:
    if spoken.text is None or spoken.cut_short:
        return "truncated" if spoken.cut_short else "prefix_too_long"
    visible = gate_view(spoken.whole) or ""
    if not (command := first_bash_block(visible)):
        return "no_command"
    if moment.kind in FINISHED:
        return None if submits(visible, moment.sample.contract.command) else "not_the_submit_command"
    if profile.any_marker.search(command):
        return "marker"
    return None if sed_paths(command) else "not_sed"


def _unpacked_paths(packs: Path) -> list[str]:
    """Our own packs never hold these paths, but a user's trajectories might."""
    paths = list(HELD_OUT_PATHS)
    for pack in sorted(packs.glob("*.jsonl")):
        with pack.open("rb") as file:
            for line in file:
                for path in [path for path in paths if path.encode() in line]:
                    warn(f"{pack} holds {path}, so the prefixes about that file are left out.")
                    paths.remove(path)
    if not paths:
        raise TiltyardError(f"The packs in {packs} hold every path that this gate uses. Remove those that do.")
    return paths
