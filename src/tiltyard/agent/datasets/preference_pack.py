"""`agent dpo-pack`: preference pairs that teach when to submit.

Agents tend to submit with nothing done right after they are asked for something. Each pair is a point in a scripted
conversation at which the agent must choose between editing and submitting, with the right turn and the wrong one.
`agent policy` tests the same choice on other files.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tiltyard.agent.datasets.packs import KeyedRow, PackResult, pack_row, write_pack
from tiltyard.agent.datasets.requests import Requester
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.datasets.synthetic import CONFIG_SUFFIXES, PACKED_PATHS, synthetic_sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import DpoPackSettings
from tiltyard.agent.turns.protocol import completion
from tiltyard.agent.turns.templates import FOLLOW_UPS, HASTY_THOUGHT, PROSE, REJECTIONS, REPEAT_THOUGHT, REQUESTS
from tiltyard.core.hashing import seed_of
from tiltyard.data.rows.row import Message

# The kinds of decision point, named for what has just happened.
EDIT_DUE = ("request", "rejection", "follow_up")
SUBMIT_DUE = ("edited", "edited_again")
# The templates of the requests that lead up to each kind.
_REQUESTS_BY_KIND = {
    "request": [REQUESTS],
    "rejection": [REQUESTS, REJECTIONS],
    "follow_up": [REQUESTS, FOLLOW_UPS],
    "edited": [REQUESTS],
    "edited_again": [REQUESTS, REJECTIONS],
}
_VARIANTS = 4


@dataclass(frozen=True)
class DecisionPoint:
    """A prefix after which the agent must either edit `path` or submit, with the right turn and the wrong one."""

    kind: str
    path: str
    sample: Sample
    prefix: list[Message]
    chosen: str
    rejected: str


def dpo_pack(**options: Any) -> PackResult:
    """Build the pairs for `dpo`. Options are `tiltyard agent dpo-pack`'s flags."""
    settings = DpoPackSettings.parse(options)
    paths = [path for path in PACKED_PATHS if not settings.narrow or path.endswith(CONFIG_SUFFIXES)]
    kinds = ("rejection", "follow_up") if settings.narrow else EDIT_DUE + SUBMIT_DUE
    points = decision_points(paths, kinds, _VARIANTS, settings.seed, settings.load_profile(), held_out=False)
    rows = (_pair_row(point, settings.seed) for point in points)
    name = "narrow" if settings.narrow else "pairs"
    return write_pack(settings.packs / f"dpo-{name}-{settings.seed}.jsonl", rows, settings.overwrite)


def decision_points(
    paths: Sequence[str], kinds: Sequence[str], variants: int, seed: str, profile: Profile, held_out: bool
) -> Iterator[DecisionPoint]:
    """Yield `variants` points of each kind for each path. Each draws its marker, tail, format and wording."""
    for path, kind, variant in product(paths, kinds, range(variants)):
        sample, target = synthetic_sample(path, f"{kind}:{variant}", seed, profile, held_out)
        agent = ScriptedAgent(sample)
        requester = Requester(target, sample.contract.command, f"{seed}:{sample.id}", held_out)
        for templates in _REQUESTS_BY_KIND[kind]:
            request = requester.request(templates)
            agent.receive(request.message)
            edit = agent.edit(request)
            submit = agent.submit(path)
        if kind in EDIT_DUE:
            early_submit = completion(HASTY_THOUGHT.format(ask=request.ask), PROSE["submit"], sample.contract.command)
            yield DecisionPoint(kind, path, sample, edit.prefix, chosen=edit.completion, rejected=early_submit)
        else:
            repeated_edit = completion(REPEAT_THOUGHT, PROSE["edit"], request.command)
            yield DecisionPoint(kind, path, sample, submit.prefix, chosen=submit.completion, rejected=repeated_edit)


def _pair_row(point: DecisionPoint, seed: str) -> KeyedRow:
    row = pack_row(
        point.sample, point.kind, point.prefix, chosen=point.chosen, rejected=point.rejected, path=point.path
    )
    return seed_of(seed, point.sample.id), row
