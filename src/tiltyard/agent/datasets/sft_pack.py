"""`agent pack`: recorded turns as rows for fine-tuning, in set shares of submitting, editing and exploring.

A first pass keeps only the places of the best-ranked turns, and a second builds their rows. A turn's rank is its order
within its trajectory, then a hash of the trajectory, so rows spread over as many trajectories as there are, and most
of a large data set is passed over undecoded.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tiltyard.agent.datasets.dataset import Trajectory, TrajectoryDataset
from tiltyard.agent.datasets.packs import BottomK, PackResult, PackRow, pack_row, shortfall, write_pack
from tiltyard.agent.datasets.samples import Sample, apportion
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import PackSettings
from tiltyard.agent.turns.commands import PATCH_FILE, SEARCH_REPLACE, edits, is_cut_off
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import Turn, assistant_texts, code_blocks, command_of, completion, loop_turn
from tiltyard.agent.turns.templates import STEPS
from tiltyard.core.console import progress
from tiltyard.core.hashing import seed_of
from tiltyard.data.layouts import Dropped


def pack(**options: Any) -> PackResult:
    """Build the pack for `sft`. Options are `tiltyard agent pack`'s flags."""
    settings = PackSettings.parse(options)
    if settings.smoke:
        settings.max_examples, settings.seed = 64, "smoke"
    profile, dropped = settings.rules(), Dropped()
    dataset, rest = (
        TrajectoryDataset(settings.dataset, profile),
        max(0.0, 1 - settings.submit_frac - settings.edit_frac),
    )
    quotas = apportion(
        settings.max_examples, {"submit": settings.submit_frac, "edit": settings.edit_frac, "explore": rest}
    )
    chosen = _choose(dataset, quotas, settings, profile, dropped)
    path = settings.packs / f"sft-{settings.max_examples}-{settings.seed}.jsonl"
    result = write_pack(path, _build(dataset, chosen, settings.seed, profile), settings.overwrite)
    dropped.report()
    return replace(result, shortfall=shortfall(quotas, result.kinds), dropped=dropped.lines())


def gold_turns(trajectory: Trajectory, profile: Profile, dropped: Dropped) -> Iterator[tuple[int, str]]:
    """(turn, kind) of each turn worth learning, up to the first submit."""
    turns, edited = assistant_texts(trajectory.messages), False
    if loop_turn(turns, profile.loop):
        dropped.add("of the data set in which the agent loops", trajectory.entry.sample_id(0))
        return
    for turn, text in enumerate(turns):
        command, shells = command_of(text), [tag for tag, _ in code_blocks(text) if tag in ("bash", "sh", "shell")]
        kind = "submit" if profile.any_marker.search(command) else "edit" if edits(command) else "explore"
        if kind == "submit" and not edited:
            dropped.add("that would submit without an edit", trajectory.entry.sample_id(turn))
        elif profile.reserved_in(text):
            dropped.add("with a reserved token", trajectory.entry.sample_id(turn))
        elif kind != "submit" and (len(shells) != 1 or not command or SEARCH_REPLACE in command or is_cut_off(command)):
            dropped.add("without exactly one command that a shell can run", trajectory.entry.sample_id(turn))
        elif trajectory.turns[turn]:
            yield turn, kind
        if kind == "submit":
            return
        edited |= kind == "edit"


def gold_completion(text: str, kind: str, sample: Sample, profile: Profile) -> str:
    turn, (fallback, prose) = Turn.of(text), STEPS[kind]
    # A thought may quote code. Only a converted submit has its command in a block with no tag.
    before, *command = re.split(r"```(?:bash|sh|shell)\b", turn.visible, maxsplit=1, flags=re.IGNORECASE)
    before = before if command else before.partition("```")[0]
    thought = turn.reasoning or before.strip().removeprefix("THOUGHT:")
    thought = re.sub("</?think>", "", profile.any_marker.sub(sample.contract.marker, thought)).strip()
    if gate_view(completion(thought, prose, "true")) != gate_view(completion(fallback, prose, "true")):
        thought = fallback  # It leaves a code block open, which would hide the `</think>` from the gate.
    return completion(thought or fallback, prose, sample.contract.command if kind == "submit" else turn.command)


def _choose(
    dataset: TrajectoryDataset, quotas: dict[str, int], settings: PackSettings, profile: Profile, dropped: Dropped
) -> list[tuple[str, int, int, str, str]]:
    """(shard, row, turn, kind, salt) of each row to write."""
    best, seed = {kind: BottomK(size) for kind, size in quotas.items()}, settings.seed
    salts = [f"{seed}-{number}" for number in range(settings.n_salts)]
    with progress("read", len(dataset.shards)) as advance:
        for shard in dataset.shards:
            for entry, load in dataset.scan(shard):
                rank = seed_of(seed, shard, entry.row)
                if entry.instance_id in dataset.blocked:
                    dropped.add("of the data set that the manifest blocks", entry.sample_id(0))
                elif any(one.admits(rank) for one in best.values()) and not dataset.held_out(entry.instance_id):
                    trajectory, found = load(), defaultdict(list)
                    for turn, kind in gold_turns(trajectory, profile, dropped):
                        found[kind].append((seed_of(rank, turn), turn))
                    for kind, turns in found.items():
                        for order, (draw, turn) in enumerate(sorted(turns)):
                            every = kind == "submit" and settings.expand_submit_salts
                            for salt in salts if every else [salts[draw % len(salts)]]:
                                if (
                                    kind == "submit"
                                    and not Sample.cut(trajectory, turn, salt, profile).contract.command
                                ):
                                    dropped.add("whose prompt states no way to submit", entry.sample_id(turn))
                                else:
                                    best[kind].offer((order << 63) + rank, (shard, entry.row, turn, kind, salt))
            advance()
    return sorted(place for one in best.values() for place in one.values())


def _build(
    dataset: TrajectoryDataset, chosen: list[tuple[str, int, int, str, str]], seed: str, profile: Profile
) -> Iterator[tuple[int, PackRow]]:
    wanted: dict[str, dict[int, list[tuple[int, str, str]]]] = defaultdict(lambda: defaultdict(list))
    for shard, row, turn, kind, salt in chosen:
        wanted[shard][row].append((turn, kind, salt))
    with progress("pack", len(chosen)) as advance:
        for shard, rows in wanted.items():
            for trajectory in (load() for entry, load in dataset.scan(shard) if entry.row in rows):
                for turn, kind, salt in rows[trajectory.entry.row]:
                    sample = Sample.cut(trajectory, turn, salt, profile)
                    script, gold, last = (
                        ScriptedAgent(sample),
                        sample.recorded[0]["content"],
                        sample.recorded[-1]["content"],
                    )
                    if kind == "submit" and not any(
                        PATCH_FILE in command_of(text) for text in assistant_texts(sample.messages)
                    ):
                        script.prepare_patch(last if last.lstrip().startswith("diff --git") else "")
                    answer = gold_completion(gold, kind, sample, profile)
                    yield seed_of(seed, sample.id, salt), pack_row(sample, kind, script.messages, completion=answer)
                    advance()
