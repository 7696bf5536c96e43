"""The moments at which agents submit with nothing done, and those at which submitting is right: `dpo-pack`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tiltyard.agent.datasets.packs import PackResult, pack_row, write_pack
from tiltyard.agent.datasets.requests import Requester
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent, ScriptedTurn
from tiltyard.agent.datasets.synthetic import CONFIG_SUFFIXES, PACKED_PATHS, synthetic_sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import DpoPackSettings
from tiltyard.agent.turns.protocol import completion
from tiltyard.agent.turns.templates import FOLLOW_UPS, HASTY_THOUGHT, REJECTIONS, REPEAT_THOUGHT, REQUESTS, STEPS
from tiltyard.core.hashing import seed_of

FAULTS = ("request", "rejection", "follow_up")
FINISHED = ("edited", "edited_again")
_VARIANTS = 4


@dataclass(frozen=True)
class DecisionPoint:
    kind: str
    path: str
    sample: Sample
    right: ScriptedTurn
    wrong: str


def dpo_pack(**options: Any) -> PackResult:
    """Build the pairs for `dpo`. Options are `tiltyard agent dpo-pack`'s flags."""
    settings = DpoPackSettings.parse(options)
    paths = [path for path in PACKED_PATHS if not settings.narrow or path.endswith(CONFIG_SUFFIXES)]
    kinds = FAULTS[1:] if settings.narrow else FAULTS + FINISHED
    rows = (
        (
            seed_of(settings.seed, one.sample.id),
            pack_row(
                one.sample, one.kind, one.right.prefix, chosen=one.right.completion, rejected=one.wrong, path=one.path
            ),
        )
        for one in decision_points(paths, kinds, _VARIANTS, settings.seed, settings.rules(), held_out=False)
    )
    name = f"dpo-{'narrow' if settings.narrow else 'pairs'}-{settings.seed}.jsonl"
    return write_pack(settings.packs / name, rows, settings.overwrite)


def decision_points(
    paths: Sequence[str], kinds: Sequence[str], variants: int, seed: str, profile: Profile, held_out: bool
) -> Iterator[DecisionPoint]:
    """Each draws its own marker, tail, observation format and wording."""
    for path, kind, variant in product(paths, kinds, range(variants)):
        sample, target = synthetic_sample(path, f"{kind}:{variant}", seed, profile, held_out)
        script = ScriptedAgent(sample)
        requester = Requester(target, sample.contract.command, f"{seed}:{sample.id}", held_out)
        later = {"rejection": [REJECTIONS], "follow_up": [FOLLOW_UPS], "edited_again": [REJECTIONS]}.get(kind, [])
        for wordings in [REQUESTS, *later]:
            request = requester.request(wordings)
            script.hear(request.message)
            edit, submit = script.edit(request), script.submit(path)
        if kind in FAULTS:
            hasty = completion(HASTY_THOUGHT.format(ask=request.ask), STEPS["submit"][1], sample.contract.command)
            yield DecisionPoint(kind, path, sample, edit, hasty)
        else:
            yield DecisionPoint(
                kind, path, sample, submit, completion(REPEAT_THOUGHT, STEPS["edit"][1], request.command)
            )
