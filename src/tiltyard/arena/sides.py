"""A side of a text duel: a contestant with its own instructions and worked examples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, TypeVar

from tiltyard.arena.settings import ScoreSettings
from tiltyard.arena.statistics.slices import slice_names
from tiltyard.arena.task import SIDES, Side
from tiltyard.contestants.contestant import Contestant, Logged
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.text import read_small
from tiltyard.data.rows.dedup import image_keys, near_duplicate_keys
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Message, Row
from tiltyard.data.settings import ReadSettings
from tiltyard.environments.factory import Environments
from tiltyard.models.locate import ModelRef
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.scorer import Scorer
from tiltyard.targets.target import FREE_TEXT, Target

Scoring = TypeVar("Scoring", bound=ScoreSettings)


@dataclass
class DuelSide:
    contestant: Contestant
    settings: AnswerSettings
    shots: Sequence[Row] = ()

    @cached_property
    def _examples(self) -> list[Message]:
        """With a weight of 0, so that a likelihood never scores them."""
        said = (one for row in self.shots for one in row.messages[: row.turns[-1] + 1] if one["role"] != "system")
        return [] if self.contestant.examples else [one | {"weight": 0} for one in said]

    def asked(self, row: Row) -> Row:
        """The row as this side sees it. Examples come after the system message, so all rows share them as a prefix."""
        if not self._examples:
            return row
        messages = row.messages if row.text is None else row.prompt
        at = int(messages[0]["role"] == "system")
        start = len(self._examples) + (row.start if row.text is None else 1)
        return replace(row, messages=[*messages[:at], *self._examples, *messages[at:]], text=None, start=start)


@dataclass
class DuelSetup:
    """All that the sides of a duel share. `spare` holds rows that may serve as examples."""

    rows: list[Row]
    scorer: Scorer
    settings: ScoreSettings
    tools: bool
    target: Target | None = None
    spare: Sequence[Row] = ()

    def __post_init__(self) -> None:
        own = self.settings
        self.environments = Environments(own)
        self.rows = list(map(self.environments.task, self.rows))
        self.tools |= bool(self.environments.schemas)
        _require_scorable(self.scorer, self.environments)
        self.slices = slice_names(self.rows, own.by) if own.by else []
        self.systems = {side: text_or_file(getattr(own, f"{side}_system", None), side) for side in (*SIDES, "teacher")}
        if own.shots_data is not None:
            reading, accepts_images = own.only(ReadSettings, split=None), any(map(image_keys, self.rows))
            self.spare = read_rows(
                own.shots_data, reading, dropped := ReadReport(quiet=True), accepts_images=accepts_images
            )
            dropped.report()

    def open_side(self, side: Side, name: str | Path | ModelRef, **changes: Any) -> DuelSide:
        system, shots = self.systems[side], self.shots(side)
        settings = self.settings.only(AnswerSettings, **{} if system is None else {"system": system}, **changes)
        contestant = open_contestant(name, side, settings, self.tools, self.target, shots)
        if self.scorer.local and not isinstance(contestant, LocalModel):
            raise TiltyardError(
                f"The {side}'s {contestant.kind} gives no {self.scorer.name}. Choose a --metric on text, such as f1."
            )
        if contestant.kind in ("column", "encoder") and (system is not None or (shots and not contestant.examples)):
            raise TiltyardError(f"The {side}'s {contestant.kind} reads no prompt. Drop --{side}-system and its shots.")
        if shots and not self.scorer.score and any(row.text is not None for row in self.rows):
            raise TiltyardError(f"The loss of a plain text has no place for examples. Drop --{side}-shots.")
        if self.environments and contestant.kind in ("column", "encoder"):
            raise TiltyardError(f"The {side}'s {contestant.kind} cannot play an environment. Name another {side}.")
        if isinstance(contestant, Logged):
            contestant.check(self.rows)
        return DuelSide(contestant, settings, shots)

    def shots(self, side: Side) -> list[Row]:
        """The same for every item, and never one of them."""
        if not (count := getattr(self.settings, f"{side}_shots")):
            return []
        if len(self.examples) < count:
            raise TiltyardError(
                f"--{side}-shots {count} needs answered rows that are not among the items, and found "
                f"{len(self.examples):,}. Give them with --shots-data."
            )
        return self.examples[:count]

    @cached_property
    def examples(self) -> list[Row]:
        """Every row that may be one. Labels take turns, so that few examples show many."""
        seen, kinds = {key for row in self.rows for key in _keys(row)}, defaultdict(list)
        target = self.target or FREE_TEXT
        usable = target.normalised_rows((row for row in self.spare if row.turns), ReadReport())
        for row in sorted(usable, key=lambda row: digest(self.settings.seed, row.prompt_key)):
            if seen.isdisjoint(keys := _keys(row)):
                seen |= keys
                kinds[row.answer if target.choices or self.scorer.name == "label" else ""].append(row)
        return list(filter(None, chain.from_iterable(zip_longest(*kinds.values()))))


def _keys(row: Row) -> set[str]:
    return {*near_duplicate_keys(row, False), *image_keys(row)}


def with_metric(settings: Scoring, suited: str | None) -> Scoring:
    """Return the settings with their metric decided.

    Unless the user named one, it is the environment's reward, or else the one that is `suited` to the answers.
    """
    if "metric" in settings.model_fields_set:
        return settings
    if settings.plays:
        return settings.changed(metric="reward")
    return settings.changed(metric=suited) if suited else settings


def find_metric(own: ScoreSettings) -> Scorer:
    """A reward model is loaded as the sides are."""
    loading = {"cpu": own.cpu, "precision": own.precision, "trust_remote_code": own.trust_remote_code}
    return find_scorer(own.metric, own.max_new_tokens, loading=loading)


def _require_scorable(scorer: Scorer, environments: Environments) -> None:
    if scorer.identity == "reward" and not environments.rewarded:
        raise TiltyardError("There is no environment with a get_reward method. Choose a --metric, such as exact.")
    if environments and not scorer.score:
        raise TiltyardError(f"An episode has no {scorer.name}. Choose another --metric, such as reward.")


def text_or_file(given: str | None, side: Side) -> str | None:
    if given is None or not given.startswith("@"):
        return given
    return read_small(Path(given[1:]).expanduser(), f"--{side}-system takes a text, or @ and a file's path.").strip()
