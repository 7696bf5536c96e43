"""`agent pack`: recorded turns as rows for fine-tuning, in set shares of submitting, editing and exploring.

A first pass keeps only the locations of the best-ranked turns, and a second builds their rows. A turn's rank is its
order within its trajectory, then a hash of the trajectory, so rows spread over as many trajectories as there are, and
most of a large data set is passed over undecoded.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tiltyard.agent.datasets.dataset import SEED_BITS, Trajectory, TrajectoryDataset
from tiltyard.agent.datasets.packs import BottomK, KeyedRow, PackResult, PackRow, pack_row, shortfall, write_pack
from tiltyard.agent.datasets.samples import Sample, apportion
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import PackSettings
from tiltyard.agent.turns.commands import PATCH_FILE, SEARCH_REPLACE, edits, is_cut_off
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.protocol import Turn, assistant_texts, code_blocks, command_of, completion, first_loop_turn
from tiltyard.agent.turns.templates import PROSE, REASONING
from tiltyard.core.console import progress
from tiltyard.core.hashing import seed_of
from tiltyard.data.rows.layouts import ReadReport

_SMOKE_ROWS = 64


class _ChosenTurn(NamedTuple):
    """Where a turn lies in the data set, and the kind and salt of the row to make of it."""

    shard: str
    row: int
    turn: int
    kind: str
    salt: str


def pack(**options: Any) -> PackResult:
    """Build the pack for `sft`. Options are `tiltyard agent pack`'s flags."""
    settings = PackSettings.parse(options)
    if settings.smoke:
        settings = settings.model_copy(update={"max_examples": _SMOKE_ROWS, "seed": "smoke"})
    profile = settings.load_profile()
    dataset = TrajectoryDataset(settings.dataset, profile)
    dropped = ReadReport()
    shares = {
        "submit": settings.submit_frac,
        "edit": settings.edit_frac,
        "explore": max(0.0, 1 - settings.submit_frac - settings.edit_frac),
    }
    quotas = apportion(settings.max_examples, shares)
    chosen = _choose_turns(dataset, quotas, settings, profile, dropped)
    path = settings.packs / f"sft-{settings.max_examples}-{settings.seed}.jsonl"
    result = write_pack(path, _build_rows(dataset, chosen, settings.seed, profile), settings.overwrite)
    dropped.report()
    return replace(result, shortfall=shortfall(quotas, result.kinds), dropped=dropped.lines())


def gold_turns(trajectory: Trajectory, profile: Profile, dropped: ReadReport) -> Iterator[tuple[int, str]]:
    """Yield the number and kind of each turn that is worth learning, up to the first submit."""
    texts = assistant_texts(trajectory.messages)
    if first_loop_turn(texts, profile.loop):
        dropped.add("of the data set in which the agent loops", trajectory.entry.sample_id(0))
        return
    edited = False
    for turn, text in enumerate(texts):
        command = command_of(text)
        kind = _kind_of(command, profile)
        sample_id = trajectory.entry.sample_id(turn)
        has_prefix = trajectory.turn_indices[turn] > 0
        if kind == "submit" and not edited:
            dropped.add("that would submit without an edit", sample_id)
        elif profile.reserved_in(text):
            dropped.add("with a reserved token", sample_id)
        elif kind != "submit" and not _has_one_runnable_command(text, command):
            dropped.add("without exactly one command that a shell can run", sample_id)
        elif has_prefix:
            yield turn, kind
        if kind == "submit":
            return
        edited |= kind == "edit"


def gold_completion(text: str, kind: str, sample: Sample, profile: Profile) -> str:
    """Return a recorded turn in the form that is trained: its thought as reasoning, one sentence, and its command."""
    turn = Turn.parse(text)
    # A thought may quote code. Only a converted submit has its command in a block with no tag.
    before_command, *rest = re.split(r"```(?:bash|sh|shell)\b", turn.visible, maxsplit=1, flags=re.IGNORECASE)
    if not rest:
        before_command = before_command.partition("```")[0]
    thought = turn.reasoning or before_command.strip().removeprefix("THOUGHT:")
    thought = profile.any_marker.sub(sample.contract.marker, thought)
    thought = re.sub("</?think>", "", thought).strip()

    # A thought that leaves a code block open would hide the `</think>` from the gate.
    prose = PROSE[kind]
    fallback = REASONING[kind]
    if gate_view(completion(thought, prose, command="true")) != gate_view(completion(fallback, prose, command="true")):
        thought = fallback
    command = sample.contract.command if kind == "submit" else turn.command
    return completion(thought or fallback, prose, command)


def _kind_of(command: str, profile: Profile) -> str:
    if profile.any_marker.search(command):
        return "submit"
    return "edit" if edits(command) else "explore"


def _has_one_runnable_command(text: str, command: str) -> bool:
    shell_block_count = sum(tag in ("bash", "sh", "shell") for tag, _ in code_blocks(text))
    return shell_block_count == 1 and bool(command) and SEARCH_REPLACE not in command and not is_cut_off(command)


def _choose_turns(
    dataset: TrajectoryDataset, quotas: dict[str, int], settings: PackSettings, profile: Profile, dropped: ReadReport
) -> list[_ChosenTurn]:
    """The first pass: return the best-ranked turns of each kind, in the data set's order."""
    best = {kind: BottomK(size) for kind, size in quotas.items()}
    salts = [f"{settings.seed}-{number}" for number in range(settings.n_salts)]
    with progress("read", len(dataset.shards)) as advance:
        for shard in dataset.shards:
            for entry, decode in dataset.scan(shard):
                if entry.instance_id in dataset.blocked:
                    dropped.add("of the data set that the manifest blocks", entry.sample_id(0))
                    continue
                # No turn ranks below its trajectory's hash, so most trajectories need no decoding.
                trajectory_rank = seed_of(settings.seed, shard, entry.row)
                could_rank = any(kept.admits(trajectory_rank) for kept in best.values())
                if not could_rank or dataset.held_out(entry.instance_id):
                    continue
                candidates = _ranked_turns(
                    decode(), trajectory_rank, salts, settings.expand_submit_salts, profile, dropped
                )
                for rank, candidate in candidates:
                    best[candidate.kind].offer(rank, candidate)
            advance()
    return sorted(chosen for kept in best.values() for chosen in kept.values())


def _ranked_turns(
    trajectory: Trajectory,
    trajectory_rank: int,
    salts: list[str],
    expand_submit_salts: bool,
    profile: Profile,
    dropped: ReadReport,
) -> Iterator[tuple[int, _ChosenTurn]]:
    """Yield a trajectory's usable turns with their ranks. Those of each kind are in a seeded order."""
    entry = trajectory.entry
    turns_by_kind = defaultdict(list)
    for turn, kind in gold_turns(trajectory, profile, dropped):
        turns_by_kind[kind].append((seed_of(trajectory_rank, turn), turn))
    for kind, turns in turns_by_kind.items():
        every_salt = kind == "submit" and expand_submit_salts
        for order, (turn_hash, turn) in enumerate(sorted(turns)):
            rank = (order << SEED_BITS) + trajectory_rank
            for salt in salts if every_salt else [salts[turn_hash % len(salts)]]:
                if kind == "submit" and not Sample.cut(trajectory, turn, salt, profile).contract.command:
                    dropped.add("whose prompt states no way to submit", entry.sample_id(turn))
                else:
                    yield rank, _ChosenTurn(entry.shard, entry.row, turn, kind, salt)


def _build_rows(
    dataset: TrajectoryDataset, chosen_turns: list[_ChosenTurn], seed: str, profile: Profile
) -> Iterator[KeyedRow]:
    """The second pass: yield the row of each chosen turn, reading each shard once."""
    by_shard: dict[str, dict[int, list[_ChosenTurn]]] = defaultdict(lambda: defaultdict(list))
    for chosen in chosen_turns:
        by_shard[chosen.shard][chosen.row].append(chosen)
    with progress("pack", len(chosen_turns)) as advance:
        for shard, by_row in by_shard.items():
            for entry, decode in dataset.scan(shard):
                if entry.row not in by_row:
                    continue
                trajectory = decode()
                for chosen in by_row[entry.row]:
                    sample = Sample.cut(trajectory, chosen.turn, chosen.salt, profile)
                    yield seed_of(seed, sample.id, chosen.salt), _gold_row(sample, chosen.kind, profile)
                    advance()


def _gold_row(sample: Sample, kind: str, profile: Profile) -> PackRow:
    """Return the row that teaches a sample's next recorded turn."""
    agent = ScriptedAgent(sample)
    if kind == "submit" and not any(PATCH_FILE in command_of(text) for text in assistant_texts(sample.messages)):
        # The drawn contract may need a patch file that the recorded agent never wrote.
        last_message = sample.recorded[-1]["content"]
        agent.prepare_patch(diff=last_message if last_message.lstrip().startswith("diff --git") else "")
    answer = gold_completion(sample.recorded[0]["content"], kind, sample, profile)
    return pack_row(sample, kind, agent.messages, completion=answer)
