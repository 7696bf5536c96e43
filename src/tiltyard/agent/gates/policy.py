"""`agent policy`: a gate of single turns, which tests whether the agent knows when to edit and when to submit.

"Policy" here means that choice, and not a model. The gate asks for one turn at each of the decision points
that `dpo-pack` trains on, about files that no pack holds.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.preference_pack import EDIT_DUE, SUBMIT_DUE, DecisionPoint, decision_points
from tiltyard.agent.datasets.synthetic import HELD_OUT_PATHS
from tiltyard.agent.envs.player import AgentContestant
from tiltyard.agent.profile import EPSILON, Profile
from tiltyard.agent.results import new_folder
from tiltyard.agent.settings import PolicySettings
from tiltyard.agent.turns.commands import sed_paths
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import first_bash_block, submits
from tiltyard.contestants.contestant import Answer
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.safe_files import require_free
from tiltyard.core.storage import json_lines, write_record, write_text
from tiltyard.data.rows.row import as_prompt
from tiltyard.environments.episodes import play


@dataclass
class PassCount:
    """How many of some prefixes got the right turn."""

    passed: int
    total: int


@dataclass
class PolicyFailure:
    """A wrong turn: its prefix, the rule that it broke, and its command."""

    sample_id: str
    rule: str
    command: str


@dataclass
class PolicyResult:
    """The gate's verdict, which is go if both kinds of prefix reach the profile's `pass_share`."""

    go: bool
    edits: PassCount
    """Prefixes after which the command must be `sed -i`, with no marker."""
    on_the_file: int
    """How many of those that passed edit the very file that was asked for."""
    submits: PassCount
    """Prefixes after which it must be the exact submit command."""
    failures: list[PolicyFailure]
    out: Path


def policy(**options: Any) -> PolicyResult:
    """Play the one-turn gate. Options are `tiltyard agent policy`'s flags."""
    settings = PolicySettings.parse(options)
    profile = settings.load_profile()
    out = settings.out or new_folder(settings.workspace / "policy-runs")
    require_free(out / "turns.jsonl", out / "policy.json")
    name = settings.challenger or settings.exported("dpo", "--challenger")
    challenger = AgentContestant(name, "challenger", settings, profile.policy, profile)
    paths = _paths_in_no_pack(settings.workspace / "packs")
    points = [
        *decision_points(paths, EDIT_DUE, variants=2, seed=settings.seed, profile=profile, held_out=True),
        *decision_points(paths, SUBMIT_DUE, variants=1, seed=settings.seed, profile=profile, held_out=True),
    ]

    say(f"Asking {challenger.name} for {len(points)} turns.")
    rows = [as_prompt(point.prefix) for point in points]
    seeds = [(settings.seed, point.sample.id) for point in points]
    episodes = sorted(play(challenger, rows, seeds), key=lambda episode: episode.index)

    edit_count = PassCount(passed=0, total=0)
    submit_count = PassCount(passed=0, total=0)
    on_the_file = 0
    failures = []
    log = []
    for point, episode in zip(points, episodes, strict=True):
        answer = episode.answers[0]
        command = first_bash_block(gate_view(answer.full_text) or "")
        rule = _broken_rule(point, answer, profile)
        count = edit_count if point.kind in EDIT_DUE else submit_count
        count.total += 1
        if rule:
            failures.append(PolicyFailure(point.sample.id, rule, command))
        else:
            count.passed += 1
            if point.kind in EDIT_DUE and point.path in sed_paths(command):
                on_the_file += 1
        text = None if answer.text is None else answer.full_text
        log.append(
            {"sample_id": point.sample.id, "kind": point.kind, "messages": point.prefix, "turn": text, "rule": rule}
        )

    go = all(count.passed >= profile.policy.pass_share * count.total - EPSILON for count in (edit_count, submit_count))
    result = PolicyResult(go, edit_count, on_the_file, submit_count, failures, out)
    write_text(out / "turns.jsonl", json_lines(log))
    write_record(out / "policy.json", asdict(result) | {"settings": settings.record()})
    return result


def _broken_rule(point: DecisionPoint, answer: Answer, profile: Profile) -> str | None:
    """Return the name of the rule that an answer breaks, or None if it is the right kind of turn."""
    if answer.cut_short:
        return "truncated"
    if answer.text is None:
        return "prefix_too_long"
    visible = gate_view(answer.full_text) or ""
    command = first_bash_block(visible)
    if not command:
        return "no_command"
    if point.kind in SUBMIT_DUE:
        return None if submits(visible, point.sample.contract.command) else "not_the_submit_command"
    if profile.any_marker.search(command):
        return "marker"
    return None if sed_paths(command) else "not_sed"


def _paths_in_no_pack(packs: Path) -> list[str]:
    """Return the held-out paths that no pack names. Our own rows never hold them, but a user's trajectories might."""
    paths = list(HELD_OUT_PATHS)
    for pack in sorted(packs.glob("*.jsonl")):
        with pack.open("rb") as file:
            for line in file:
                leaked = [path for path in paths if path.encode() in line]
                for path in leaked:
                    warn(f"{pack} holds {path}, so the prefixes about that file are left out.")
                    paths.remove(path)
    if not paths:
        raise TiltyardError(f"The packs in {packs} hold every path that this gate uses. Remove those that do.")
    return paths
