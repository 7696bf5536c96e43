"""The hashes under which earlier releases stored duels, paid answers and a recipe's stages.

A hash cannot be upgraded as a record is read, since it is made from the data. So these functions take today's plain
values, and compute what an earlier release would have made of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tiltyard.core.hashing import digest

# Hashed settings that an earlier release did not have, each with the value that does what that release did. A setting
# is left out of a hash while it has this value, so stored hashes still match. Add lines, and never change one.
_ADDED_SETTINGS: dict[str, Any] = {
    "fetch_images": False,
    "frozen": None,
    "group": None,
    "image_column": None,
    "image_options": {},
    "int8": False,
    "labels": None,
    "none_label": None,
    "none_share": 0.1,
    "pair_column": None,
    "precision_of": None,
    "recall": None,
    "reviewed": None,
    "schema": None,
    "task": None,
    "time": None,
}
# Both releases left a setting out of a duel's hash while it had its default, and these were the defaults.
_DUEL_DEFAULTS: dict[str, Any] = {
    "cpu": False,
    "load_in_4bit": False,
    "max_new_tokens": 256,
    "max_seq_len": None,
    "precision": "auto",
    "seed": 0,
    "system": None,
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "trust_remote_code": False,
}
# baec5b2 hashed a built-in environment by its source file, so any edit would orphan stored duels and stages. These
# hashes now stand for those environments. Change one only when its episodes would go differently.
BUILT_IN_ENVIRONMENTS = {
    "Database": "7da3864f430816fa96a7988c1fac6e5d4c78d5bf433308f6d8ada5221356f055",
    "Repair": "c171e77dfab65fb56219fb661c48cfe12e5f8d02178f09c471f7a7551852364a",
}
_SFT_DEFAULTS_OF_0C775CB = {"epochs": 1, "batch_size": 8}


def without_added_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as they are hashed: less those that were added since a release, unless they are in use."""
    return _without(values, _ADDED_SETTINGS)


@dataclass(frozen=True)
class SideInputs:
    """What decides one side's answers in a duel on text, as plain values."""

    contestant: str
    """The contestant's own hash."""
    settings: dict[str, Any]
    """With the text of the chat template in place of its path, and without fsdp, labels and schema."""
    constraint: list[Any]
    """The target as [labels, repr(schema), whether tool calls are checked, temperature], or [] for free text."""
    shots: list[Any]
    """The content of each worked example."""


@dataclass(frozen=True)
class DuelInputs:
    """What decides the outcomes of a duel on text, as plain values."""

    sides: dict[str, SideInputs]
    uses_tools: bool
    rows: list[Any]
    """Each item's content and fields."""
    prompt_keys: list[str]
    """Each item's exact prompt, as a hash."""
    scorer: str
    scorer_code: str
    scores_answers: bool
    """False for a likelihood."""
    environments: list[str]


def old_duel_hashes(side: str, duel: DuelInputs, items: list[dict[str, Any]]) -> list[str]:
    """Return each hash that an earlier release may have stored for this side of this duel."""

    def side_hash(name: str, scoring: str) -> str:
        inputs = duel.sides[name]
        settings = _without(inputs.settings, _DUEL_DEFAULTS)
        further = [*inputs.constraint, *inputs.shots]
        return digest(inputs.contestant, scoring, settings, duel.uses_tools, duel.rows, *further)

    if duel.environments:  # 0c775cb had none.
        scoring = digest(duel.scorer, duel.scorer_code, duel.environments)
        both = [side_hash(name, scoring) for name in ("challenger", "king")]
        return [digest(digest(side, both, side_hash(side, scoring)), items)]

    of_baec5b2 = digest(side_hash(side, "answers" if duel.scores_answers else duel.scorer), items)
    # 0c775cb hashed the metric too, and only items with equal prompts shared a cluster.
    exact_items = [item | {"cluster": key} for item, key in zip(items, duel.prompt_keys, strict=True)]
    of_0c775cb = digest(side_hash(side, duel.scorer), exact_items)
    return [of_baec5b2, of_0c775cb]


def stage_settings(kind: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the settings that a recipe's stage is named after, and a hash of the others, which may be empty.

    0c775cb left `sft`'s epochs and batch size out of the name while they had its defaults. They still count, as code
    does: a finished stage that had other values gives way to a new one.
    """
    if kind != "sft":
        return dict(given), ""
    named = _without(given, _SFT_DEFAULTS_OF_0C775CB)
    left_out = {name: value for name, value in _SFT_DEFAULTS_OF_0C775CB.items() if given.get(name) == value}
    return named, digest(left_out) if left_out else ""


def _without(values: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in implied or value != implied[name]}


def without_former_defaults(grpo_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that name a recipe's grpo stage, less a value that stored names left out as the default."""
    return _without(grpo_settings, {"storage": {"cache_dir": "cache"}})
