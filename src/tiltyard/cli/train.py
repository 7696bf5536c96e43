"""The commands that train a model on text."""

from json import dumps
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

from cyclopts import Parameter

import tiltyard
from tiltyard.cli.output import FLAGS, Changes, Json, given, report_line, show, show_training
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.preference.settings import DpoSettings, KtoSettings, RewardSettings
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.search.settings import AutoSettings, TuneSettings


def auto(*, settings: Annotated[AutoSettings, FLAGS], json: Json = False) -> None:
    """Read the task, race models from the cheapest up, and keep the cheapest one that is not clearly behind."""
    result = tiltyard.auto(**settings.given())
    lines = [f"The winner is {result.model}, in {result.out}."]
    if result.duel:
        lines += result.duel.lines() if result.verdict else [result.summary]
    if result.cascade:
        lines.append(result.cascade.summary)
    show(result, json, [*lines, report_line(result.out)])


def pretrain(*, settings: Annotated[PretrainSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train a language model from nothing, and print some samples from it."""
    result = tiltyard.pretrain(**given(settings))
    lines = [f"Sample {number}:\n{indent(text.strip(), '    ')}\n" for number, text in enumerate(result.samples, 1)]
    lines.append(
        f"Trained {result.parameters:,} parameters for {result.steps:,} steps into {result.out}. "
        f"The last loss was {result.loss:.4f}."
    )
    if result.bits_per_byte is not None:
        lines.append(f"Held-out text takes {result.bits_per_byte:.3f} bits per byte.")
    lines.append(report_line(result.out))
    show(result, json, lines)


def sft(*, settings: Annotated[FinetuneSettings, FLAGS], json: Json = False) -> None:
    """Fine-tune a model on answers."""
    show_training(tiltyard.sft(**settings.given()), json)


def dpo(*, settings: Annotated[DpoSettings, FLAGS], json: Json = False) -> None:
    """Tune a model on pairs of a chosen and a rejected answer."""
    show_training(tiltyard.dpo(**settings.given()), json)


def kto(*, settings: Annotated[KtoSettings, FLAGS], json: Json = False) -> None:
    """Tune a model on answers that are marked good or bad."""
    show_training(tiltyard.kto(**settings.given()), json)


def reward(*, settings: Annotated[RewardSettings, FLAGS], json: Json = False) -> None:
    """Train a reward model on pairs."""
    show_training(tiltyard.reward(**settings.given()), json)


def distill(*, settings: Annotated[DistillSettings, FLAGS], json: Json = False) -> None:
    """Train a model on a teacher's answers or, in a dry run, print what that would take."""
    result: Any = tiltyard.distill(**settings.given())
    if settings.dry_run:
        show(result, json, result.lines())
    else:
        show_training(result, json, *(part.summary for part in (result.agreement, result.cascade) if part))


def tune(*, settings: Annotated[TuneSettings, FLAGS], json: Json = False) -> None:
    """Search for the best settings of sft, and train the winner."""
    result = tiltyard.tune(**settings.given())
    show_training(result, json, result.summary)


def grpo(
    config: Annotated[Path, Parameter(help="The YAML file.")],
    /,
    *,
    changes: Changes = (),
    overwrite: Annotated[bool, Parameter(negative=(), help="Discard the run in the folder and start again.")] = False,
    push_to_hub: Annotated[str | None, Parameter(help="Upload the result to this Hub repository.")] = None,
    public: Annotated[bool, Parameter(negative=(), help="Make a new Hub repository public.")] = False,
    king: Annotated[
        str | None, Parameter(help="What the trained model must beat. Default: its starting model.")
    ] = None,
    king_system: Annotated[str | None, Parameter(help="The king's own system prompt: a text, or @FILE.")] = None,
    king_shots: Annotated[int, Parameter(help="Worked examples before each of the king's prompts.")] = 0,
    seeds: Annotated[int | None, Parameter(help="Train this many times, for a verdict that covers seeds.")] = None,
    json: Json = False,
) -> None:
    """Train a model on rewards, as a YAML file says."""
    # Each flag is short for a `--set`. Its value is written as JSON, which is also YAML.
    trainer_flags = {"overwrite": overwrite, "push_to_hub": push_to_hub, "public": public}
    duel_flags = {"king": king, "king_system": king_system, "king_shots": king_shots or None, "seeds": seeds}
    all_changes = list(changes)
    for key, value in trainer_flags.items():
        if value:
            all_changes.append(f"trainer.{key}={dumps(value)}")
    for key, duel_value in duel_flags.items():
        if duel_value is not None:
            all_changes.append(f"duel.{key}={dumps(duel_value, ensure_ascii=False)}")
    show_training(tiltyard.grpo(config, all_changes), json)
