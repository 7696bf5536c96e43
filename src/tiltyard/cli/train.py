"""The commands that train a language model."""

from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import tiltyard
from tiltyard.cli.output import FLAGS, Changes, Json, show, show_training
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.preference.settings import DpoSettings, KtoSettings, RewardSettings
from tiltyard.methods.settings import FinetuneSettings, TuneSettings


def sft(*, settings: Annotated[FinetuneSettings, FLAGS], json: Json = False) -> None:
    show_training(tiltyard.sft(**settings.given()), json)


def dpo(*, settings: Annotated[DpoSettings, FLAGS], json: Json = False) -> None:
    show_training(tiltyard.dpo(**settings.given()), json)


def kto(*, settings: Annotated[KtoSettings, FLAGS], json: Json = False) -> None:
    show_training(tiltyard.kto(**settings.given()), json)


def reward(*, settings: Annotated[RewardSettings, FLAGS], json: Json = False) -> None:
    show_training(tiltyard.reward(**settings.given()), json)


def distill(*, settings: Annotated[DistillSettings, FLAGS], json: Json = False) -> None:
    result: Any = tiltyard.distill(**settings.given())
    if settings.dry_run:
        show(result, json, result.lines())
    else:
        show_training(result, json, *[result.agreement.summary] if result.agreement else ())


def tune(*, settings: Annotated[TuneSettings, FLAGS], json: Json = False) -> None:
    result = tiltyard.tune(**settings.given())
    show_training(result, json, f"The best of {len(result.trials)} trials, without a search: {result.command}")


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
    duel = {"king": king, "king_system": king_system, "king_shots": king_shots or None, "seeds": seeds}
    flags = {"overwrite": overwrite, "push_to_hub": push_to_hub, "public": public}
    flagged = [f"trainer.{key}={dumps(value)}" for key, value in flags.items() if value]
    flagged += [f"duel.{key}={dumps(value, ensure_ascii=False)}" for key, value in duel.items() if value is not None]
    show_training(tiltyard.grpo(config, [*changes, *flagged]), json)
