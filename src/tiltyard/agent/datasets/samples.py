"""A sample is the prefix of a trajectory, for an agent to continue, with the way to submit it.

A duel's samples are a stratified draw from the held-out instances. The profile sets quotas for the phase of the work at
which a prefix ends, the family of the task, its repository and its language.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tiltyard.agent.datasets.dataset import Trajectory, TrajectoryDataset
from tiltyard.agent.profile import EPSILON, Phase, Profile
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.agent.turns.protocol import Format, assistant_texts, observation_format, opening_length
from tiltyard.agent.turns.submit import Contract, draw_contract, rewrite_instructions, stated_contract
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Message

Key = TypeVar("Key", bound=str)
_MAX_COLD_TURNS = 2


@dataclass
class Sample:
    """A prefix for an agent to continue. Stored hashes hold the names of this class and its fields."""

    id: str
    instance_id: str
    messages: list[Message]
    """The prefix."""
    contract: Contract
    format: Format
    """The format of its observations."""
    salt: str
    """The seed that its contract was drawn with."""
    recorded: list[Message] = field(default_factory=list)
    """What the recorded agent went on to do."""

    @classmethod
    def cut(cls, trajectory: Trajectory, turn: int, salt: str, profile: Profile, untouched: bool = False) -> "Sample":
        """Return the sample that ends before a turn. Unless it is left `untouched`, it gets a drawn contract."""
        sample_id = trajectory.entry.sample_id(turn)
        prefix = trajectory.prefix(turn)
        if untouched:
            contract = stated_contract(prefix, profile, mode="original")
        else:
            prefix, contract = rewrite_instructions(prefix, draw_contract(profile, salt, sample_id), profile)
        return cls(
            id=sample_id,
            instance_id=trajectory.entry.instance_id,
            messages=prefix,
            contract=contract,
            format=observation_format(trajectory.messages, sample_id),
            salt=salt,
            recorded=trajectory.messages[len(prefix) :],
        )

    @classmethod
    def restore(cls, fields: Mapping[str, Any]) -> "Sample":
        """Return the sample that `asdict` stored."""
        return cls(**{**fields, "contract": Contract(**fields["contract"])})

    @property
    def task(self) -> str:
        """The last message before the agent's first, which states the task."""
        return str(self.messages[opening_length(self.messages) - 1]["content"])


def phase_of(prefix: list[Message]) -> Phase:
    """Return how far the work has come: it has an edit, has barely begun, or is between the two."""
    turns = assistant_texts(prefix)
    if any(map(turn_edits, turns)):
        return "at_edit"
    return "cold" if len(turns) <= _MAX_COLD_TURNS else "pre_edit"


def apportion(total: int, shares: Mapping[Key, float]) -> dict[Key, int]:
    """Return whole numbers in proportion to `shares` that sum to `total`, by the method of the largest remainder."""
    exact = {name: total * share / sum(shares.values()) for name, share in shares.items()}
    counts = {name: math.floor(value + EPSILON) for name, value in exact.items()}
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[: total - sum(counts.values())]:
        counts[name] += 1
    return counts


def draw_samples(dataset: TrajectoryDataset, count: int, seed: str, profile: Profile) -> list[Sample]:
    """Return `count` samples from distinct held-out instances, within the profile's quotas."""
    rng = random.Random(seed)
    cuts = _draw_cuts(dataset, count, seed, rng, profile)

    # Of the prompts that already use the canonical marker, a share keep their recorded instructions.
    canonical = []
    for index, (trajectory, _) in enumerate(cuts):
        opening = trajectory.messages[: opening_length(trajectory.messages)]
        if profile.markers["canonical"] in str(opening):
            canonical.append(index)
    untouched = set(rng.sample(canonical, math.floor(profile.duel.untouched_share * len(canonical) + 0.5)))

    samples = [
        Sample.cut(trajectory, turn, seed, profile, untouched=index in untouched)
        for index, (trajectory, turn) in enumerate(cuts)
    ]
    return sorted(samples, key=lambda sample: sample.id)


def _draw_cuts(
    dataset: TrajectoryDataset, count: int, seed: str, rng: random.Random, profile: Profile
) -> list[tuple[Trajectory, int]]:
    """Return trajectories that fill the quotas, each with the turn before which it is cut."""
    rules = profile.draw
    phases_left = list(Counter(apportion(count, rules.phases)).elements())
    rng.shuffle(phases_left)
    families_left = Counter(apportion(count, rules.families or {"any": 1}))
    non_python_left = math.floor(rules.non_python * count + EPSILON)
    drawn_by_repo: Counter[str] = Counter()

    entries = dataset.entries(held_out=True, seed=seed)
    cuts = []
    for entry in entries:
        family = entry.family if rules.families else "any"
        is_python = entry.language == "python"
        if not families_left[family] or drawn_by_repo[entry.repo] == rules.per_repo:
            continue
        if not is_python and not non_python_left:
            continue
        trajectory = dataset.load(entry)
        for phase in dict.fromkeys(phases_left):
            turn = _turn_for_phase(trajectory, phase, rng, rules.prefix_chars)
            if turn is None:
                continue
            cuts.append((trajectory, turn))
            phases_left.remove(phase)
            families_left[family] -= 1
            drawn_by_repo[entry.repo] += 1
            if not is_python:
                non_python_left -= 1
            break

    if phases_left:
        lacking = ", ".join(f"{left} of the family {name!r}" for name, left in families_left.items() if left > 0)
        detail = f" (lacking {lacking})" if rules.families else ""
        raise TiltyardError(
            f"The {len(entries)} held-out instances in {dataset.root} give only {len(cuts)} of {count} samples"
            f"{detail}. Lower --samples, or change `draw` in the profile; the profile `open` has no quotas."
        )
    return cuts


def _turn_for_phase(trajectory: Trajectory, phase: Phase, rng: random.Random, max_chars: int) -> int | None:
    """Return the turn before which to cut a trajectory for a phase, or None if it has no such prefix."""
    turn_count = len(trajectory.turn_indices)
    if phase == "cold":
        turn = min(rng.choice([1, _MAX_COLD_TURNS]), turn_count - 1)
        return turn if turn > 0 else None
    turn = max(1, trajectory.first_edit - 2 if phase == "pre_edit" else trajectory.first_edit)
    if turn >= turn_count:
        return None
    prefix_chars = sum(len(message["content"]) for message in trajectory.prefix(turn))
    return turn if prefix_chars <= max_chars else None
