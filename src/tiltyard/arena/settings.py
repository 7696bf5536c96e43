"""The settings of a text duel, and of its judge."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.contestants.settings import AnswerSettings, EnvironmentSettings
from tiltyard.core.settings import Settings
from tiltyard.data.settings import GroupSettings, ReadSettings, Source

_MAX_PRICE = 1e9


def _parse_price(given: Any) -> tuple[float, float] | None:
    """Return the price of a million tokens, in and out. One number serves for both."""
    if given is None:
        return None
    parts = given if isinstance(given, list | tuple) else re.split("[,;/]", str(given))
    with suppress(ValueError):
        prices = [float(str(part).strip(" $")) for part in parts]
        if len(prices) in (1, 2) and all(0 <= price < _MAX_PRICE for price in prices):
            return prices[0], prices[-1]
    raise ValueError("give the price of a million tokens in and out, such as 0.15,0.60")


def _parse_tolerance(given: Any) -> Any:
    """Return 0.02 for "2%", and anything else as it is."""
    if isinstance(given, str) and given.strip().endswith("%"):
        with suppress(ValueError):
            return float(given.strip().removesuffix("%")) / 100
    return given


Tolerance = Annotated[float | None, Field(ge=0), BeforeValidator(_parse_tolerance)]
Price = Annotated[Any, AfterValidator(_parse_price)]


class ScoreSettings(GroupSettings, EnvironmentSettings, AnswerSettings):
    """How a text duel is played."""

    metric: str = "loss"
    """loss, preference, feedback, exact, contains, f1, number, math, label, macro-f1, micro-f1, f1:LABEL, recall:LABEL,
    set-f1, span-f1, mae, json, fields, tool-calls, sql, tests, answered, reward, reward:MODEL, a GRPO reward, or
    `file.py:name`. Default: the one that suits the answers. For free text that is a loss, which shows progress and
    gives no `go`."""
    margin: float = Field(0, ge=0)
    """The least mean lead that counts as a win."""
    samples: int = Field(1, ge=1)
    """Answers drawn for each prompt, when the temperature is above 0. Their mean is one item."""
    stop_early: bool = False
    """Stop the duel once its answer is known. The test that allows this has a wider interval."""
    tolerance: Tolerance = None
    """Ask whether the challenger is no worse by more than this, such as 0.02 or 2%, instead of whether it is better."""
    strict_length: bool = False
    """The limits on tokens, turns and a tool's time are part of the task, so a king may run into them."""
    king_system: str | None = None
    """The king's own system prompt: a text, or @FILE."""
    challenger_system: str | None = None
    """The challenger's own system prompt: a text, or @FILE."""
    king_shots: int = Field(0, ge=0)
    """Worked examples before each of the king's prompts. A training command's default king gets as many as fit."""
    challenger_shots: int = Field(0, ge=0)
    """Worked examples before each of the challenger's prompts."""
    shots_data: Source = None
    """Where worked examples come from. A training command takes them from its training rows by default."""
    by: str | None = None
    """Break the result down by this column, and flag a slice that got worse."""
    king_price: Price = None
    """What a million of the king's tokens cost, as IN,OUT."""
    challenger_price: Price = None
    """What a million of the challenger's tokens cost, as IN,OUT."""

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.margin and self.tolerance is not None:
            raise ValueError("a margin asks for a lead, and a tolerance allows a loss. Give one of the two")
        if self.stop_early and self.metric.strip().lower() == "feedback":
            raise ValueError("feedback weighs good against bad answers over all items, so the duel cannot stop early")
        if self.fsdp and self.has_environment:
            raise ValueError("--fsdp cannot play episodes of unequal length. Leave it out")
        return self


class ClosingSettings(ScoreSettings):
    """How the duel that ends a training run is played."""

    king: str | Path | None = None
    """What the result must beat: a model, URL#MODEL, column:NAME or file.py:name.
    Default: its starting model, with worked examples from the training rows."""
    seeds: int = Field(1, ge=1, le=100)
    """Train this many times, so that the verdict covers the luck of training too. The first is the saved model."""

    @model_validator(mode="after")
    def _refuse_stopping_seeds_early(self) -> Self:
        if self.seeds > 1 and self.stop_early:
            raise ValueError("several seeds are compared on every item, so the duel cannot stop early")
        return self


class _Sides(Settings):
    """The flags that only `tiltyard duel` has. As the last base class, they come first among its fields."""

    challenger: str | Path
    """The new model: a Hub id, a folder, an endpoint as URL#MODEL, logged answers as column:NAME, or file.py:name."""
    king: str | Path
    """What it must beat, named in the same way."""
    data: Source
    """The items: a file, a folder, a quoted glob or a Hub data set."""
    out: Path
    """The duel's folder. Repeat the command to go on after an interruption."""
    limit: int | None = Field(None, ge=1)
    """Use a random sample of this many rows."""
    overwrite: bool = False
    """Discard the duel in the folder and start again."""


class DuelSettings(ReadSettings, ScoreSettings, _Sides):
    """The settings of `tiltyard duel`."""


class _Judging(Settings):
    """The flags that only `tiltyard judge` has. As the last base class, they come first among its fields."""

    run: Path
    """The folder of a finished duel in which both sides wrote answers, or of a training run that ended with one."""
    mode: Literal["pairwise", "rubric"] | None = None
    """Compare the two answers in both orders, or grade each alone. Default: rubric if one is given."""
    rubric: str | None = None
    """What makes an answer good: the text itself, or a file that holds it."""
    limit: int | None = Field(None, ge=1)
    """Judge a random sample of this many items."""
    margin: float = Field(0, ge=0)
    """The least mean lead that counts as a win."""
    out: Path | None = None
    """The folder for the judged duel. Default: judge, in the duel's folder."""
    dry_run: bool = False
    """List the calls and their tokens, and make none."""


class JudgeSettings(EndpointSettings, _Judging):
    """The settings of `tiltyard judge`."""
