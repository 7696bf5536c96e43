"""`tiltyard chess train`: train a player from random weights, and save it as a challenge entry.

This file reads the games, builds the preset's model and objective, and hands them to the common training loop.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tiltyard.chess.data.games import read_games, split_holdout
from tiltyard.chess.data.teacher import TeacherEngine
from tiltyard.chess.models.entry import ENTRY_FILES, code_files, new_model, parameter_budget, save_entry
from tiltyard.chess.models.tokenizer import move_tokenizer, spelled_tokenizer
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.objectives import BoardObjective, TokenObjective
from tiltyard.chess.training.teacher_objective import TeacherObjective
from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.chess import stored_chess_defaults, stored_chess_steps
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.rows.holdout import holdout_size
from tiltyard.models.hardware import Hardware, bf16_is_fast, choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.objective import Objective
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE

# Settings that may differ on resuming. Games are compared by content and a teacher by its name, so both may move.
_RESUMABLE_KEYS = (*RESUMABLE, "data", "split", "max_games", "cache_dir", "max_params", "weights", "teacher")


@dataclass
class ChessResult(TrainResult):
    """A finished training run, with the size of its model and of its data."""

    parameters: int
    budget: dict[str, int]
    """The parameters in each part of the model."""
    games: int
    """Those trained on."""


def train(data: Any = None, out: str | Path | None = None, **options: Any) -> ChessResult:
    """Train on the games in `data`. Options are `tiltyard chess train`'s flags."""
    arguments = {name: value for name, value in {"data": data, "out": out}.items() if value is not None}
    settings = TrainSettings.parse(arguments | options)
    stored_defaults = stored_chess_defaults(settings.out, settings.overwrite, settings.preset)
    settings = TrainSettings.parse(stored_defaults | arguments | options)
    hardware = _choose_hardware(settings)

    # With a fixed vocabulary the model's size is known already, so a refusal need not wait for the games.
    if settings.tokenizer == "spelled":
        tokenizer = spelled_tokenizer(set_ups=settings.preset == "squares")
        model = _model_within_budget(settings, tokenizer.get_vocab_size())
    teacher = None
    if settings.teacher:
        teacher = TeacherEngine(settings.teacher, settings.teacher_depth, settings.teacher_moves, settings.cache_dir)

    source = read_games(settings.data, settings.split, settings.max_games, settings.cache_dir)
    games, held_out = split_holdout(source.games, holdout_size(settings.holdout, len(source.games)), settings.seed)
    if settings.tokenizer == "moves":
        tokenizer = move_tokenizer(games, settings.vocab_size)
        model = _model_within_budget(settings, tokenizer.get_vocab_size())
    if settings.keep_best and (not held_out or settings.eval_steps == 0):
        raise TiltyardError("--keep-best needs a held-out curve. Set --holdout and --eval-steps above 0.")
    say(f"Training on {counted(len(games), 'game')}; {len(held_out):,} held out.")
    model.to(hardware.device)

    max_steps = settings.max_steps or stored_chess_steps(settings.out, settings.overwrite, settings.epochs)

    def objective() -> Objective:
        if teacher:
            return TeacherObjective(model.network, teacher, games, held_out, settings, hardware)
        if settings.preset == "board":
            return BoardObjective(model.network, games, held_out, settings, hardware)
        return TokenObjective(model, tokenizer, games, held_out, settings, hardware)

    def save(run: Run, _: Any) -> None:
        if held_out:
            write_text(run.path / "holdout.jsonl", json_lines({"text": game} for game in held_out))
        Lineage({digest(game) for game in games}).write(run.path)
        ranks.on_main(lambda: save_entry(model, tokenizer, run.path, settings.weights))

    hashes = {"data": digest(source.games)}
    if teacher:
        hashes["teacher"] = digest(teacher.name)
    parameters = model.num_parameters()
    job = Job(
        kind="chess",
        out=settings.out,
        settings=settings,
        hashes=hashes,
        resumable_keys=_RESUMABLE_KEYS,
        facts={"rows": len(games), "held_out": len(held_out), "dropped": source.skipped, "parameters": parameters},
        loop=settings.changed(max_steps=max_steps),
        hub=settings,
        objective=objective,
        save=save,
        writes={*ENTRY_FILES, *code_files(model)},
    )
    return ChessResult(**vars(fit(job)), parameters=parameters, budget=parameter_budget(model), games=len(games))


def _choose_hardware(settings: TrainSettings) -> Hardware:
    """Return the usual choice of hardware, except that `auto` also means bf16 on a CPU that is fast at it."""
    hardware = choose_hardware(settings.cpu, settings.precision)
    if settings.precision == "auto" and hardware.device.type == "cpu" and bf16_is_fast(cpu=True):
        return choose_hardware(cpu=True, precision="bf16")
    return hardware


def _model_within_budget(settings: TrainSettings, vocab_size: int) -> Any:
    """Print the model's parameters by part, and return it. One over the cap is refused before it takes any memory."""
    with torch.device("meta"):
        budget = parameter_budget(new_model(settings, vocab_size))
    total = sum(budget.values())
    say("\n".join(f"{count:>11,}  {part}" for part, count in budget.items()))
    say(f"{total:>11,}  parameters, of {settings.max_params:,} allowed")
    if total > settings.max_params:
        raise TiltyardError(
            f"The model is {total - settings.max_params:,} parameters over the cap of {settings.max_params:,}. "
            "Lower --layers, --width or --mlp, or raise --max-params."
        )
    return new_model(settings, vocab_size)
