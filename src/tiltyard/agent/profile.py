"""A profile: every constant that a competition, or a user's own set-up, decides.

`profiles/albedo.yaml` gives each a value. Stored hashes hold the names of these classes and their fields.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tiltyard.core.errors import TiltyardError
from tiltyard.core.settings import Settings
from tiltyard.core.yaml_files import read_yaml

# Allows for rounding wherever a count or a lead is compared with a share or a margin.
EPSILON = 1e-9
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Word = Annotated[str, Field(min_length=1)]
# Where a prefix ends: in the first two turns, before the first edit, or after it.
Phase = Literal["cold", "pre_edit", "at_edit"]
QuestionClass = Literal["explore", "action", "verification", "grounding", "claims", "anchored_edit"]
_BUILT_IN = {path.stem: path for path in (Path(__file__).parent / "profiles").glob("*.yaml")}
_SECTIONS = ("draw", "loop", "duel", "chain", "policy", "terminal", "judge", "submission")


class Draw(Settings):
    """Which instances are held out, and the quotas by which a duel's samples are drawn from them."""

    held_out: Share
    phases: dict[Phase, Annotated[float, Field(gt=0)]] = Field(min_length=1)
    families: dict[str, Annotated[float, Field(gt=0)]]
    pr_sources: list[str]
    """The sources whose instances are all of the family `pr`."""
    per_repo: Count | None
    """The most samples from one repository."""
    non_python: Share
    """The largest share of samples in other languages."""
    prefix_chars: Count
    """The most characters in a prefix, unless its phase is `cold`."""


class Loop(Settings):
    """When an agent loops: this share of its commands are repeats, or one runs so many times in a row."""

    repeated_share: Share
    in_a_row: Count


class Decoding(Settings):
    """How a gate samples a turn."""

    temperature: float = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    max_new_tokens: Count


class Duel(Decoding):
    """The rules of `agent duel`."""

    margin: Share
    """The lead that a go needs."""
    valid_share: Share
    """The share of samples that must be played without an error."""
    untouched_share: Share
    """Of the prompts with the canonical marker, the share that keep their recorded instructions."""


class Chain(Decoding):
    """The rules of `agent chain`."""

    reject_chance: Share
    """The chance that a submit after the first is rejected."""
    nudges_before_end: list[Count]
    """How many turns are left when an agent that has not submitted is told to."""
    empty_submits: Count
    """How many submits with no new edit fail a sample."""
    gate_files: list[Annotated[str, Field(pattern=r"^\w[\w./-]*$")]]
    """The files that the chain's first samples are about. `chain-pack` trains on them too."""


class Policy(Decoding):
    """The rules of `agent policy`."""

    pass_share: Share
    """The share of turns that must be right, both where an edit is due and where a submit is."""


class Terminal(Settings):
    """Where the repository lies, the models that simulate a shell, and the commands that only the sandbox runs."""

    workdir: str = Field(pattern=r"^(/\w[\w.-]*)+$")
    models: list[Word] = Field(min_length=1)
    refused: dict[Word, str]


class Judge(Settings):
    """The rules of `agent judge`: who serves its model, and how questions are counted and weighted."""

    providers: list[str]
    quantizations: list[str]
    scored_share: Share
    weights: dict[str, Annotated[float, Field(ge=0)]]
    questions: dict[QuestionClass, Annotated[int, Field(ge=0)]]
    explore_caps: dict[Phase, Count]
    caps: dict[Literal["all", "opening", "negative", "hygiene", "size"], Count] = Field(min_length=5)
    fewest_questions: Count


class Submission(Settings):
    """The upload rules: the files, dtypes and configuration that an export may have."""

    required: list[str]
    weights: list[str]
    optional: list[str]
    dtypes: list[str]
    forbidden_keys: list[str]
    unchanged_share: Share
    lock: dict[str, bool | int | str | list[str]]
    """The values that config.json must have."""


class Profile(Settings):
    """The starting model, the ways to submit, the tokens that an agent may not write, and each command's rules."""

    genesis: str | None
    genesis_revision: str | None
    markers: dict[str, Annotated[str, Field(pattern=r"^\w+(\{hash\})?$")]]
    tails: dict[str, str] = Field(min_length=1)
    reserved: list[Word]
    draw: Draw
    loop: Loop
    duel: Duel
    chain: Chain
    policy: Policy
    terminal: Terminal
    judge: Judge
    submission: Submission | None

    @field_validator("markers")
    @classmethod
    def _has_canonical(cls, markers: dict[str, str]) -> dict[str, str]:
        if "{" in markers.get("canonical", "{"):
            raise ValueError("one fixed marker must be named canonical: the one that the recorded prompts use")
        return markers

    @cached_property
    def any_marker(self) -> re.Pattern[str]:
        """A pattern that matches every marker that a sample might draw."""
        spellings = (marker.replace("{hash}", "[0-9A-F]{8}") for marker in self.markers.values())
        return re.compile(rf"\b(?:{'|'.join(spellings)})\b")

    def reserved_in(self, text: str) -> str | None:
        """Return a reserved token that the text holds, or None."""
        return next((token for token in self.reserved if token in text), None)


def load_profile(name: str | Path) -> Profile:
    """Read a built-in profile by its name, or a YAML file."""
    return Profile.parse(_read_values(name), f"The profile {name}")


def _read_values(name: str | Path) -> dict[str, Any]:
    """Return a file's values laid over those of the built-in profile that it extends; within a section, key by key."""
    path = _BUILT_IN.get(str(name)) or Path(name)
    if not path.is_file():
        raise TiltyardError(f"There is no profile {name}. Give a YAML file, or one of: {', '.join(sorted(_BUILT_IN))}.")
    values = read_yaml(path)
    if name == "albedo":
        return values
    parent = values.pop("extends", "open")
    if parent not in list(_BUILT_IN):
        raise TiltyardError(f"{path}: `extends` must be one of: {', '.join(sorted(_BUILT_IN))}.")
    inherited = _read_values(parent)
    if "genesis" in values:  # The parent's revision is that of another model.
        inherited = inherited | {"genesis_revision": None}
    merged = inherited | values
    for section in _SECTIONS:
        if isinstance(values.get(section), dict):
            merged[section] = (inherited[section] or {}) | values[section]
    return merged
