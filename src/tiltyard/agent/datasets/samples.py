"""A sample is a prefix with the way to submit it. Those for duels are drawn by strata from the held-out instances."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tiltyard.agent.datasets.dataset import Trajectory, TrajectoryDataset
from tiltyard.agent.profile import Phase, Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import Format, assistant_texts, observation_format, opening_length
from tiltyard.agent.turns.submit import Contract, as_stated, draw_contract, rewrite_instructions
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Message

Key = TypeVar("Key", bound=str)


@dataclass
class Sample:
    id: str
    instance_id: str
    messages: list[Message]
    contract: Contract
    format: Format
    salt: str
    recorded: list[Message] = field(default_factory=list)
    """What the recorded agent went on to do."""

    @classmethod
    def cut(cls, trajectory: Trajectory, turn: int, salt: str, profile: Profile, untouched: bool = False) -> "Sample":
        name, prefix = trajectory.entry.sample_id(turn), trajectory.prefix(turn)
        if untouched:
            contract = as_stated(prefix, profile, "original")
        else:
            prefix, contract = rewrite_instructions(prefix, draw_contract(profile, salt, name), profile)
        format, rest = observation_format(trajectory.messages, name), trajectory.messages[len(prefix) :]
        return cls(name, trajectory.entry.instance_id, prefix, contract, format, salt, rest)

    @classmethod
    def restore(cls, fields: Mapping[str, Any]) -> "Sample":
        return cls(**{**fields, "contract": Contract(**fields["contract"])})


def phase_of(prefix: list[Message]) -> Phase:
    turns = assistant_texts(prefix)
    return "at_edit" if any(map(turn_edits, turns)) else "cold" if len(turns) <= 2 else "pre_edit"


def apportion(total: int, shares: Mapping[Key, float]) -> dict[Key, int]:
    """Whole numbers that sum to `total`, by the largest remainder."""
    exact = {name: total * share / sum(shares.values()) for name, share in shares.items()}
    counts = {name: math.floor(value + 1e-9) for name, value in exact.items()}
    for name in sorted(exact, key=lambda name: counts[name] - exact[name])[: total - sum(counts.values())]:
        counts[name] += 1
    return counts


def draw_samples(dataset: TrajectoryDataset, count: int, seed: str, profile: Profile) -> list[Sample]:
    rules, draw = profile.draw, random.Random(seed)
    phases = list(Counter(apportion(count, rules.phases)).elements())
    draw.shuffle(phases)
    families = Counter(apportion(count, rules.families or {"any": 1}))
    entries, cuts = dataset.entries(held_out=True, seed=seed), []
    repos: Counter[str] = Counter()
    foreign = math.floor(rules.non_python * count + 1e-9)
    for entry in entries:
        family, python = entry.family if rules.families else "any", entry.language == "python"
        if not families[family] or repos[entry.repo] == rules.per_repo or not (python or foreign):
            continue
        trajectory = dataset.load(entry)
        for phase in dict.fromkeys(phases):
            edit = trajectory.first_edit
            turn = draw.choice([1, 2]) if phase == "cold" else max(1, edit - 2 if phase == "pre_edit" else edit)
            turn = min(turn, len(trajectory.turns) - 1) if phase == "cold" else turn
            if not 0 < turn < len(trajectory.turns):
                continue
            if phase == "cold" or sum(len(one["content"]) for one in trajectory.prefix(turn)) <= rules.prefix_chars:
                cuts.append((trajectory, turn))
                phases.remove(phase)
                families[family], repos[entry.repo] = families[family] - 1, repos[entry.repo] + 1
                foreign -= not python
                break
    if phases:
        lacking = ", ".join(f"{number} of the family {name!r}" for name, number in (+families).items())
        raise TiltyardError(
            f"The {len(entries)} held-out instances in {dataset.root} give only {len(cuts)} of {count} samples"
            f"{f' (lacking {lacking})' if rules.families else ''}. "
            "Lower --samples, or change `draw` in the profile; the profile `open` has no quotas."
        )
    marker = profile.markers["canonical"]
    native = [at for at, (one, _) in enumerate(cuts) if marker in str(one.messages[: opening_length(one.messages)])]
    untouched = set(draw.sample(native, math.floor(profile.duel.untouched_share * len(native) + 0.5)))
    samples = [Sample.cut(one, turn, seed, profile, at in untouched) for at, (one, turn) in enumerate(cuts)]
    return sorted(samples, key=lambda sample: sample.id)
