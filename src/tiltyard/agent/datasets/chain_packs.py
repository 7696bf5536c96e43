"""`chain-pack` and `chain-gold`: rows that teach editing, submitting, being turned down, and editing again."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.chain_rules import ChainConversation, evaluate_chain
from tiltyard.agent.datasets.dataset import Trajectory, TrajectoryDataset
from tiltyard.agent.datasets.packs import BottomK, PackResult, PackRow, pack_row, read_pack, shortfall, write_pack
from tiltyard.agent.datasets.requests import Requester, TargetFile, viewed_targets
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.datasets.sft_pack import gold_completion, gold_turns
from tiltyard.agent.datasets.synthetic import synthetic_sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import ChainGoldSettings, ChainPackSettings, GroupSettings
from tiltyard.agent.turns import templates
from tiltyard.agent.turns.commands import edits
from tiltyard.agent.turns.protocol import command_of
from tiltyard.core.console import say
from tiltyard.core.hashing import seed_of
from tiltyard.data.layouts import Dropped

_DEFAULT_MIX = "sft-4000-sft-pack.jsonl"
# Every so many groups of `chain-pack`, one is about a gate file.
_GATE_EVERY = 5
Opening = Callable[[str], tuple[Sample, TargetFile]]


def chain_pack(**options: Any) -> PackResult:
    """An edit, a submit, an edit after a rejection and a second submit. Options are `agent chain-pack`'s flags."""
    settings = ChainPackSettings.parse(options)
    by_kind = settings.mix_edit_n or settings.mix_submit_n
    return _pack("chain-pack", settings, 8, {} if by_kind else {"mixed rows": settings.mix_n}, gold=False)


def chain_gold(**options: Any) -> PackResult:
    """Whole conversations that pass the chain's rules, a row a turn. Options are `agent chain-gold`'s flags."""
    return _pack("chain-gold", ChainGoldSettings.parse(options), 4, {}, gold=True)


def _pack(name: str, settings: GroupSettings, smoke_groups: int, mix: dict[str, int], gold: bool) -> PackResult:
    mix = mix | {"mixed edit rows": settings.mix_edit_n, "mixed submit rows": settings.mix_submit_n}
    if settings.smoke:
        settings.max_groups, settings.seed, mix = smoke_groups, "smoke", {}
    profile, dropped, seed = settings.rules(), Dropped(), settings.seed
    dataset = TrajectoryDataset(settings.dataset, profile)
    got: Counter[str] = Counter()

    def groups() -> Iterator[list[tuple[int, PackRow]]]:
        for opening in _openings(dataset, seed, profile, dropped, gold):
            starts = [opening(f"{seed}-{number}") for number in range(settings.n_salts)]
            scripts = filter(None, (_converse(*start, profile, dropped, gold) for start in starts))
            if rows := [row for script in scripts for row in _rows(script, seed)]:
                got["groups"] += 1
                yield rows

    source = settings.mix_pack or settings.packs / _DEFAULT_MIX
    if any(mix.values()) and not (settings.mix_pack or source.is_file()):
        say(f"Nothing is mixed in, since there is neither --mix-pack nor {source}.")
        mix = {}
    mixed = _mixed(source, mix, seed, got) if any(mix.values()) else ()
    rows = chain(chain.from_iterable(islice(groups(), settings.max_groups)), mixed)
    result = write_pack(settings.packs / f"{name}-{settings.max_groups}-{seed}.jsonl", rows, settings.overwrite)
    dropped.report()
    return replace(result, shortfall=shortfall({"groups": settings.max_groups, **mix}, got), dropped=dropped.lines())


def _openings(
    dataset: TrajectoryDataset, seed: str, profile: Profile, dropped: Dropped, gold: bool
) -> Iterator[Opening]:
    """A gold conversation starts before the file is displayed, and a plain one after."""
    gates = profile.chain.gate_files

    def gate(number: int) -> Opening:
        return lambda salt: synthetic_sample(gates[number % len(gates)], str(number), salt, profile)

    def cut(trajectory: Trajectory, turn: int, target: TargetFile) -> Opening:
        return lambda salt: (Sample.cut(trajectory, turn, salt, profile), target)

    for number, entry in enumerate(dataset.entries(held_out=False, seed=seed)):
        if gates and not gold and number % (_GATE_EVERY - 1) == 0:
            yield gate(number // (_GATE_EVERY - 1))
        trajectory = dataset.load(entry)
        usable = {turn for turn, kind in gold_turns(trajectory, profile, Dropped()) if kind != "submit"}
        if found := next((one for one in viewed_targets(trajectory) if not gold or one[0] in usable), None):
            yield cut(trajectory, found[0] + (not gold), found[1])
        else:
            dropped.add("of the data set in which no file with a definition is displayed", entry.sample_id(0))


def _converse(
    sample: Sample, target: TargetFile, profile: Profile, dropped: Dropped, gold: bool
) -> ScriptedAgent | None:
    if not sample.contract.command:
        dropped.add("whose prompt states no way to submit", sample.id)
        return None
    script, submit, seed = ScriptedAgent(sample), sample.contract.command, f"{sample.salt}:{sample.id}"
    requester = Requester(target, submit, seed, held_out=False)
    request = requester.request(templates.REQUESTS)
    script.hear(request.message + templates.UNREAD * gold)
    if gold:
        script.read(target, request.symbol)
    script.edit(request)
    script.submit(target.path)
    script.hear((gap := requester.request(templates.REJECTIONS)).message)
    script.edit(gap)
    script.submit(target.path)
    if not gold:
        return script
    if random.Random(f"{seed}:ending").random() < 0.5:
        script.hear((more := requester.request(templates.FOLLOW_UPS)).message)
        script.edit(more)
    else:
        script.hear(templates.BACK_TO_THE_ISSUE.format(submit=submit))
        kind = "edit" if edits(command_of(recorded := sample.recorded[0]["content"])) else "explore"
        script.say(kind, gold_completion(recorded, kind, sample, profile))
    if failures := evaluate_chain([ChainConversation(sample, script.turns, target.path, request.symbol)], profile)[0]:
        dropped.add(f"of the data set whose conversation breaks the rule {failures[0].rule}", sample.id)
        return None
    return script


def _rows(script: ScriptedAgent, seed: str) -> Iterator[tuple[int, PackRow]]:
    """A conversation's rows stay together, so a batch taken in order computes their shared prefix once."""
    sample = script.sample
    for step in script.steps:
        yield (
            seed_of(seed, sample.id, sample.salt),
            pack_row(sample, step.kind, step.prefix, completion=step.completion),
        )


def _mixed(source: Path, wanted: dict[str, int], seed: str, got: Counter[str]) -> Iterator[tuple[int, PackRow]]:
    best = {name: BottomK(size) for name, size in wanted.items()}
    for at, record in enumerate(read_pack(source, "messages", "completion")):
        for name in best.keys() & {"mixed rows", f"mixed {record.fields.get('kind')} rows"}:
            best[name].offer(seed_of(seed, at), at)
    got.update({name: len(one.values()) for name, one in best.items()})
    chosen = {at for one in best.values() for at in one.values()}
    for at, record in enumerate(read_pack(source)):
        if at in chosen:
            yield seed_of(seed, "mixed", record.fields.get("sample_id", at), record.fields.get("salt")), record.fields
