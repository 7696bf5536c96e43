"""`agent chain-pack` and `chain-gold`: rows that teach editing, submitting, being rejected, and editing again.

Recordings hold no rejections, so the scripted agent plays them out after a real or synthetic prefix. One prefix gives a
group of conversations, one for each salt, and each of the agent's turns is a row. A gold conversation is longer: it
starts before the file is displayed, goes on after the second submit, and is kept only if it passes the chain's rules.
"""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.chain_rules import ChainConversation, evaluate_chain
from tiltyard.agent.datasets.dataset import TrajectoryDataset
from tiltyard.agent.datasets.packs import BottomK, KeyedRow, PackResult, pack_row, read_pack, shortfall, write_pack
from tiltyard.agent.datasets.requests import Requester, TargetFile, viewed_targets
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.datasets.sft_pack import gold_completion, gold_turns
from tiltyard.agent.datasets.synthetic import synthetic_sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import ChainGoldSettings, ChainPackSettings, GroupSettings
from tiltyard.agent.turns import templates
from tiltyard.agent.turns.commands import turn_edits
from tiltyard.core.console import say
from tiltyard.core.hashing import seed_of
from tiltyard.data.rows.layouts import ReadReport

_DEFAULT_MIX_PACK = "sft-4000-sft-pack.jsonl"
# `chain-pack` makes one group about a gate file for every so many trajectories.
_TRAJECTORIES_PER_GATE_GROUP = 4
# The share of gold conversations that end with one more request, and not with a return to the recorded task.
_FOLLOW_UP_SHARE = 0.5


def chain_pack(**options: Any) -> PackResult:
    """Pack an edit, a submit, an edit after a rejection and a second submit. Options are `agent chain-pack`'s flags."""
    settings = ChainPackSettings.parse(options)
    mixes_by_kind = settings.mix_edit_n or settings.mix_submit_n
    mix_quotas = {} if mixes_by_kind else {"mixed rows": settings.mix_n}
    return _pack("chain-pack", settings, mix_quotas, smoke_groups=8, gold=False)


def chain_gold(**options: Any) -> PackResult:
    """Pack whole conversations that pass the chain's rules, a row a turn. Options are `agent chain-gold`'s flags."""
    return _pack("chain-gold", ChainGoldSettings.parse(options), mix_quotas={}, smoke_groups=4, gold=True)


def _pack(name: str, settings: GroupSettings, mix_quotas: dict[str, int], smoke_groups: int, gold: bool) -> PackResult:
    mix_quotas = mix_quotas | {"mixed edit rows": settings.mix_edit_n, "mixed submit rows": settings.mix_submit_n}
    if settings.smoke:
        settings = settings.model_copy(update={"max_groups": smoke_groups, "seed": "smoke"})
        mix_quotas = {}
    seed = settings.seed
    profile = settings.load_profile()
    dataset = TrajectoryDataset(settings.dataset, profile)
    dropped = ReadReport()
    written: Counter[str] = Counter()

    def groups() -> Iterator[list[KeyedRow]]:
        for starts in _group_starts(dataset, seed, settings.n_salts, profile, dropped, gold):
            rows: list[KeyedRow] = []
            for sample, target in starts:
                if agent := _script_conversation(sample, target, profile, dropped, gold):
                    rows += _conversation_rows(agent, seed)
            if rows:
                written["groups"] += 1
                yield rows

    mix_pack = settings.mix_pack or settings.packs / _DEFAULT_MIX_PACK
    if any(mix_quotas.values()) and not settings.mix_pack and not mix_pack.is_file():
        say(f"Nothing is mixed in, since there is neither --mix-pack nor {mix_pack}.")
        mix_quotas = {}
    scripted_rows = chain.from_iterable(islice(groups(), settings.max_groups))
    mixed_rows = _mixed_rows(mix_pack, mix_quotas, seed, written) if any(mix_quotas.values()) else ()
    path = settings.packs / f"{name}-{settings.max_groups}-{seed}.jsonl"
    result = write_pack(path, chain(scripted_rows, mixed_rows), settings.overwrite)
    dropped.report()
    quotas = {"groups": settings.max_groups, **mix_quotas}
    return replace(result, shortfall=shortfall(quotas, written), dropped=dropped.lines())


def _group_starts(
    dataset: TrajectoryDataset, seed: str, salt_count: int, profile: Profile, dropped: ReadReport, gold: bool
) -> Iterator[list[tuple[Sample, TargetFile]]]:
    """Yield, for each group, the sample that each of its conversations continues and the file that it is about."""
    salts = [f"{seed}-{number}" for number in range(salt_count)]
    gate_files = profile.chain.gate_files
    for index, entry in enumerate(dataset.entries(held_out=False, seed=seed)):
        if gate_files and not gold and index % _TRAJECTORIES_PER_GATE_GROUP == 0:
            variant = index // _TRAJECTORIES_PER_GATE_GROUP
            path = gate_files[variant % len(gate_files)]
            yield [synthetic_sample(path, str(variant), salt, profile) for salt in salts]

        trajectory = dataset.load(entry)
        learnable_turns = {turn for turn, kind in gold_turns(trajectory, profile, ReadReport()) if kind != "submit"}
        for view_turn, target in viewed_targets(trajectory):
            if not gold or view_turn in learnable_turns:
                turn = view_turn if gold else view_turn + 1
                yield [(Sample.cut(trajectory, turn, salt, profile), target) for salt in salts]
                break
        else:
            dropped.add("of the data set in which no file with a definition is displayed", entry.sample_id(0))


def _script_conversation(
    sample: Sample, target: TargetFile, profile: Profile, dropped: ReadReport, gold: bool
) -> ScriptedAgent | None:
    """Return the scripted agent after it has played one conversation, or None if the conversation is dropped."""
    submit_command = sample.contract.command
    if not submit_command:
        dropped.add("whose prompt states no way to submit", sample.id)
        return None
    seed = f"{sample.salt}:{sample.id}"
    agent = ScriptedAgent(sample)
    requester = Requester(target, submit_command, seed, held_out=False)

    request = requester.request(templates.REQUESTS)
    if gold:
        agent.receive(request.message + templates.READ_FIRST)
        agent.read(target, request.symbol)
    else:
        agent.receive(request.message)
    agent.edit(request)
    agent.submit(target.path)

    rejection = requester.request(templates.REJECTIONS)
    agent.receive(rejection.message)
    agent.edit(rejection)
    agent.submit(target.path)
    if not gold:
        return agent

    if random.Random(f"{seed}:ending").random() < _FOLLOW_UP_SHARE:
        follow_up = requester.request(templates.FOLLOW_UPS)
        agent.receive(follow_up.message)
        agent.edit(follow_up)
    else:
        agent.receive(templates.BACK_TO_THE_ISSUE.format(submit=submit_command))
        recorded_turn = sample.recorded[0]["content"]
        kind = "edit" if turn_edits(recorded_turn) else "explore"
        agent.add_turn(kind, gold_completion(recorded_turn, kind, sample, profile))

    (failures,) = evaluate_chain([ChainConversation(sample, agent.continuation, target.path, request.symbol)], profile)
    if failures:
        dropped.add(f"of the data set whose conversation breaks the rule {failures[0].rule}", sample.id)
        return None
    return agent


def _conversation_rows(agent: ScriptedAgent, seed: str) -> list[KeyedRow]:
    """Return a row for each turn. They share a key, so a batch taken in order computes their common prefix once."""
    sample = agent.sample
    key = seed_of(seed, sample.id, sample.salt)
    return [(key, pack_row(sample, turn.kind, turn.prefix, completion=turn.completion)) for turn in agent.turns]


def _mixed_rows(pack: Path, quotas: dict[str, int], seed: str, written: Counter[str]) -> Iterator[KeyedRow]:
    """Yield a seeded sample of another pack's rows within the quotas, and count them in `written`."""
    best = {name: BottomK(size) for name, size in quotas.items()}
    for index, record in enumerate(read_pack(pack, "messages", "completion")):
        for name in best.keys() & {"mixed rows", f"mixed {record.fields.get('kind')} rows"}:
            best[name].offer(seed_of(seed, index), index)
    written.update({name: len(kept.values()) for name, kept in best.items()})
    chosen = {index for kept in best.values() for index in kept.values()}
    for index, record in enumerate(read_pack(pack)):
        if index in chosen:
            row = record.fields
            yield seed_of(seed, "mixed", row.get("sample_id", index), row.get("salt")), row
