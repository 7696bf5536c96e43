"""Set up a duel on text: what both sides share, and each side with its own system prompt and worked examples.

All of it is checked here, before any model answers or trains.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tiltyard.arena.default_metric import with_metric
from tiltyard.arena.references import with_true_references
from tiltyard.arena.settings import DuelSettings, ScoreSettings
from tiltyard.arena.statistics.slices import slice_names
from tiltyard.arena.task import SIDES, Side
from tiltyard.arena.unreferenced.scorer import AGREEMENT, lacks_references
from tiltyard.arena.verdict import check_tolerance
from tiltyard.contestants.contestant import Column, Contestant
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import any_accepts_images, kind_of, open_contestant, trained_target
from tiltyard.contestants.runtime import runs_in_int8
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.duels import Prompt, took_first_rows
from tiltyard.core.migrations.hashes import SideInputs
from tiltyard.core.text import read_small
from tiltyard.data.answers.labels import cased_in_data, cased_in_list, label_key, listed_labels
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.template import read_override
from tiltyard.data.rows.dedup import image_keys, near_duplicate_keys
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.label_names import refuse_numbers_for_names
from tiltyard.data.rows.layouts import ReadReport, read_rows, require_rows
from tiltyard.data.rows.row import Message, Row, transcript, without_answer
from tiltyard.data.settings import ReadSettings
from tiltyard.data.spans.reader import types_in
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.models.locate import ModelRef, locate
from tiltyard.scoring.reading import final_answer
from tiltyard.scoring.resolve import find_scorer, for_rows
from tiltyard.scoring.score_metric import scale_of
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.targets.choose import reading_for, requested_target, shown_target
from tiltyard.targets.label import LabelSet
from tiltyard.targets.multi_label import MultiLabel
from tiltyard.targets.score import Score
from tiltyard.targets.settings import TargetSettings
from tiltyard.targets.spans import Spans
from tiltyard.targets.summary import summarise
from tiltyard.targets.target import FREE_TEXT, Target


@dataclass
class DuelSide:
    """A contestant, with the settings and the worked examples (`shots`) that it answers with."""

    contestant: Contestant
    settings: AnswerSettings
    shots: Sequence[Row] = ()

    def asked(self, row: Row) -> Row:
        """Return the row as this side is asked it, with the worked examples.

        They come straight after the system message, so that all rows share them as a prefix.
        """
        shot_messages = self._shot_messages
        if not shot_messages:
            return row
        if row.text is None:
            messages = row.messages
            start = row.start
        else:  # A plain text becomes a prompt of one message.
            messages = row.prompt
            start = 1
        position = 1 if messages[0]["role"] == "system" else 0
        messages = [*messages[:position], *shot_messages, *messages[position:]]
        return replace(row, messages=messages, text=None, start=len(shot_messages) + start)

    @cached_property
    def _shot_messages(self) -> list[Message]:
        """The worked examples as earlier turns. Their weight is 0, so that a likelihood never scores them."""
        if self.contestant.examples:  # It was given them in another way, as an encoder is.
            return []
        messages = []
        for row in self.shots:
            through_last_answer = row.messages[: row.answer_indices[-1] + 1]
            messages += [message | {"weight": 0} for message in through_last_answer if message["role"] != "system"]
        return messages

    def inputs(self) -> SideInputs:
        """Return the plain values that decide this side's answers, from which its stored hash is made."""
        # Sharding changes no answer, and the labels and the schema count through the target.
        ignored = ("fsdp", *TargetSettings.model_fields)
        settings = {name: value for name, value in self.settings.identity().items() if name not in ignored}
        settings["chat_template"] = read_override(self.settings.chat_template)
        return SideInputs(
            contestant=self.contestant.identity,
            settings=settings,
            constraint=self.contestant.target.identity,
            shots=[row.content for row in self.shots],
        )


@dataclass
class DuelSetup:
    """All that the sides of a duel share. It also opens each side, and refuses one that cannot play this duel."""

    rows: list[Row]
    scorer: Scorer
    settings: ScoreSettings
    tools: bool
    """Whether the rows or the environment offer tools."""
    target: Target | None = None
    """The kind of answer that is asked of both sides. With None, each keeps to what it was trained for."""
    shot_rows: Sequence[Row] = ()
    """Rows that may serve as worked examples, unless --shots-data names others."""
    side_targets: dict[Side, Target] = field(default_factory=dict)
    """What is asked of one side in place of `target`."""
    summary: str = ""
    """A line that says what the rows were understood to be."""

    def __post_init__(self) -> None:
        settings = self.settings
        self.environments = EnvironmentFactory(settings)
        self.rows = [self.environments.task(row) for row in self.rows]
        self.scorer = for_rows(self.scorer, self.rows, self.target or FREE_TEXT)
        if self.environments.schemas:
            self.tools = True
        _require_scorable(self.scorer, self.environments)
        check_tolerance(settings.tolerance, self.scorer.name, self.scorer.bounds, self.scorer.span)
        self.slices = slice_names(self.rows, settings.by) if settings.by else []
        # Distilling opens its teacher as a third side.
        self.system_prompts = {
            side: read_system_prompt(getattr(settings, f"{side}_system", None), side) for side in (*SIDES, "teacher")
        }
        if settings.shots_data is not None:
            read_settings = settings.only(ReadSettings, split=None)
            read_report = ReadReport(quiet=True)
            has_images = any(image_keys(row) for row in self.rows)
            self.shot_rows = read_rows(settings.shots_data, read_settings, read_report, accepts_images=has_images)
            read_report.report()

    def open_side(self, side: Side, name: str | Path | ModelRef, **changes: Any) -> DuelSide:
        """Return the contestant that `name` stands for, as this side. `changes` are to its answer settings."""
        system = self.system_prompts[side]
        shots = self.shots(side)
        if not shots and isinstance(name, str) and kind_of(name) == "list":  # More examples cost it nothing.
            items = {row.prompt_key for row in self.rows}
            shots = [row for row in self.shot_rows if row.has_answer and row.prompt_key not in items]
        if system is not None:
            changes["system"] = system
        changes["int8"] = False  # A rounded king would be easier to beat.
        if side == "challenger" and (isinstance(name, ModelRef) or kind_of(name) == "model"):
            changes["int8"] = runs_in_int8(name if isinstance(name, ModelRef) else locate(name), self.settings)
        settings = self.settings.only(AnswerSettings, **changes)
        target = self.side_targets.get(side, self.target)
        contestant = open_contestant(name, side, settings, self.tools, target, shots)

        kind = contestant.kind
        reads_no_prompt = kind in ("column", "encoder", "reward model", "list")
        if self.scorer.needs_local_model and not isinstance(contestant, LocalModel):
            raise TiltyardError(
                f"The {side}'s {kind} gives no {self.scorer.name}. Choose a --metric on text, such as f1."
            )
        if reads_no_prompt and (system is not None or (shots and not contestant.examples)):
            raise TiltyardError(f"The {side}'s {kind} reads no prompt. Drop --{side}-system and its shots.")
        if shots and not self.scorer.score and any(row.text is not None for row in self.rows):
            raise TiltyardError(f"The loss of a plain text has no place for examples. Drop --{side}-shots.")
        if reads_no_prompt and self.environments:
            raise TiltyardError(f"The {side}'s {kind} cannot play an environment. Name another {side}.")
        if isinstance(contestant, Column):
            contestant.check(self.rows, is_challenger=side == "challenger")
        return DuelSide(contestant, settings, shots)

    def shots(self, side: Side) -> list[Row]:
        """Return a side's worked examples. They are the same for every item, and never one of the items."""
        count = getattr(self.settings, f"{side}_shots")
        if not count:
            return []
        if len(self.shot_candidates) < count:
            raise TiltyardError(
                f"--{side}-shots {count} needs answered rows that are not among the items, and found "
                f"{len(self.shot_candidates):,}. Give them with --shots-data."
            )
        return self.shot_candidates[:count]

    @cached_property
    def shot_candidates(self) -> list[Row]:
        """Every row that may be a worked example, in the order in which they are taken."""
        return self.as_shots(self.shot_rows)

    def as_shots(self, rows: Sequence[Row]) -> list[Row]:
        """Return those of the rows that may be worked examples, with their answers normalised.

        The order is random, but labels take turns, so that a few examples show many labels.
        """
        target = self.target or FREE_TEXT
        has_labels = bool(target.choices) or self.scorer.label_reader is not None
        good = BadAnswers(rows).without((row for row in rows if row.has_answer), ReadReport(quiet=True))
        answered = target.normalised_rows(good, ReadReport())
        shuffled = sorted(answered, key=lambda row: digest(self.settings.seed, row.prompt_key))

        # No example may be a near-duplicate of an item, or of an earlier example.
        taken_keys = {key for row in self.rows for key in _duplicate_keys(row)}
        rows_by_label = defaultdict(list)
        for row in shuffled:
            keys = _duplicate_keys(row)
            if taken_keys.isdisjoint(keys):
                taken_keys |= keys
                rows_by_label[row.answer if has_labels else ""].append(row)

        candidates = []
        for one_of_each_label in zip_longest(*rows_by_label.values()):
            candidates += [row for row in one_of_each_label if row is not None]
        return candidates


def build_setup(settings: DuelSettings, accepts_images: bool = False) -> tuple[DuelSetup, ReadReport]:
    """Read the rows of `tiltyard duel`, and choose its target and metric. The report counts the rows left out.

    Unless the settings name a target, both sides keep to the labels or the schema that either was saved with. A side
    that borrows the other's labels may also give those of the references, which the other may never have learnt.
    """
    find_metric(settings)  # A misspelt metric should not wait for the data.
    accepts_images = accepts_images or any_accepts_images(settings.challenger, settings.king)
    read_report = ReadReport()
    names = {"challenger": settings.challenger, "king": settings.king}
    saved = {side: trained_target(name, settings.trust_remote_code) for side, name in names.items() if name}
    trained = [saved_target for saved_target in saved.values() if saved_target]
    reading = reading_for(settings, next(iter(trained), None))
    rows = read_rows(settings.data, reading, read_report, accepts_images=accepts_images)
    rows = with_true_references(rows, settings, read_report)
    require_rows(rows, settings.data, reading, read_report)

    target = requested_target(settings, rows)
    borrower = None
    # Where both sides have one, each keeps its own, so that neither loses a label.
    if target is None and len(trained) == 1:
        target = trained[0]
        borrower = "king" if saved.get("challenger") else "challenger"
    kind_of_answer = target or next(iter(trained), None) or shown_target(rows)
    if kind_of_answer:
        refuse_numbers_for_names(rows, kind_of_answer.choices)

    if lacks_references(rows, settings, find_metric(settings), has_target=kind_of_answer is not None):
        settings = settings.with_defaults(metric=AGREEMENT.name).changed(stop_early=False)
        scorer = AGREEMENT
        rows = [row if row.text is None else without_answer(row) for row in rows]
    else:
        settings = with_metric(settings, kind_of_answer.metric if kind_of_answer else None, rows)
        scorer = find_metric(settings)
    rows = usable_rows(_within_limit(rows, settings, scorer), scorer, read_report)
    side_targets = {borrower: _with_labels_of(rows, target)} if borrower and target else {}
    setup = DuelSetup(rows, scorer, settings, uses_tools(rows), target, side_targets=side_targets)
    setup.summary = summarise(rows, kind_of_answer, scorer.name)
    return setup, read_report


def find_metric(settings: ScoreSettings) -> Scorer:
    """Return the scorer that --metric names. If it is a reward model, that is loaded as the sides are."""
    loading = {"cpu": settings.cpu, "precision": settings.precision, "trust_remote_code": settings.trust_remote_code}
    return find_scorer(settings.metric, settings.max_new_tokens, loading=loading)


def read_system_prompt(given: str | None, side: Side) -> str | None:
    """Return a side's system prompt, which is given as its text or as @FILE."""
    if given is None or not given.startswith("@"):
        return given
    path = Path(given.removeprefix("@")).expanduser()
    return read_small(path, f"--{side}-system takes a text, or @ and a file's path.").strip()


def _within_limit(rows: list[Row], settings: DuelSettings, scorer: Scorer) -> list[Row]:
    """Return a random sample of --limit rows, in the file's order. The first rows of a sorted file are of one kind.

    The sample follows from the seed, and a higher limit keeps the rows of a lower one.
    """
    limit = settings.limit
    if limit is None or limit >= len(rows):
        return rows
    shuffled = sorted(range(len(rows)), key=lambda index: digest(settings.seed, index))
    sampled = [rows[index] for index in sorted(shuffled[:limit])]
    if settings.overwrite:
        return sampled

    environments = EnvironmentFactory(settings)

    def prompts_of(chosen: list[Row]) -> list[Prompt]:
        tasks = [environments.task(row) for row in chosen if scorer.usable(row)]
        return [Prompt(transcript(task.prompt), task.prompt_key) for task in tasks]

    if took_first_rows(settings.out, limit, prompts_of(rows[:limit]), prompts_of(sampled)):
        warn(f"an earlier release began {settings.out} on the first {limit:,} rows. --overwrite takes a fair sample.")
        return rows[:limit]
    return sampled


def _with_labels_of(rows: Sequence[Row], target: Target) -> Target:
    """Return a target whose labels are followed by any others that the rows' references have.

    For scores, it is the range that covers the references'.
    """
    if isinstance(target, Score):
        return scale_of(rows, target)
    if not isinstance(target, LabelSet):
        return target
    references = [final_answer(row.answer) for row in rows if row.has_answer]
    if isinstance(target, Spans):
        references = [label for row in rows for label in types_in(row.answer)]
    if isinstance(target, MultiLabel):
        references = [label for reference in references for label in listed_labels(reference) or ()]
    cased = cased_in_list(target.labels) | cased_in_data(references)
    known_keys = {label_key(label, cased) for label in target.labels}
    new_labels = {label_key(text, cased): text.strip() for text in references if text.strip()}
    added = sorted(label for key, label in new_labels.items() if key not in known_keys)
    return replace(target, labels=(*target.labels, *added))


def _require_scorable(scorer: Scorer, environments: EnvironmentFactory) -> None:
    if scorer.identity == "reward" and not environments.gives_reward:
        raise TiltyardError("There is no environment with a get_reward method. Choose a --metric, such as exact.")
    if environments and not scorer.score:
        raise TiltyardError(f"An episode has no {scorer.name}. Choose another --metric, such as reward.")


def _duplicate_keys(row: Row) -> set[str]:
    """Return keys of which two rows share one if they have nearly the same prompt, or the same image."""
    return {*near_duplicate_keys(row, include_system=False), *image_keys(row)}
