"""Train a chess player from random weights into a challenge entry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tiltyard.chess.data.games import read_games, set_aside
from tiltyard.chess.data.teacher import Teacher
from tiltyard.chess.models.entry import OWN_FILES, budget, code_files, new_model, save_entry
from tiltyard.chess.models.tokenizer import move_tokenizer, spelled_tokenizer
from tiltyard.chess.settings import TrainSettings
from tiltyard.chess.training.objectives import BoardObjective, TokenObjective
from tiltyard.chess.training.teacher_objective import Course
from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.holdout import holdout_size
from tiltyard.models.hardware import bf16_is_fast, choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.objective import Objective
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE

# Games are compared by content and a teacher by its name, so they may move.
_FREE = (*RESUMABLE, "data", "split", "max_games", "cache_dir", "max_params", "weights", "teacher")


@dataclass
class ChessResult(TrainResult):
    parameters: int
    budget: dict[str, int]
    games: int
    """Those trained on."""


def train(data: Any = None, out: str | Path | None = None, **options: Any) -> ChessResult:
    """Train on the games in `data`. Options are `tiltyard chess train`'s flags."""
    named = {name: value for name, value in (("data", data), ("out", out)) if value is not None}
    settings = TrainSettings.parse(named | options)
    hardware = choose_hardware(settings.cpu, settings.precision)
    if settings.precision == "auto" and hardware.device.type == "cpu" and bf16_is_fast(cpu=True):
        hardware = choose_hardware(True, "bf16")
    spelled = settings.tokenizer == "spelled"
    if spelled:  # The size is known already, so a refusal need not wait for the games.
        tokenizer = spelled_tokenizer(set_ups=settings.preset == "squares")
        model = _within_budget(settings, tokenizer.get_vocab_size())
    search = settings.teacher_depth, settings.teacher_moves, settings.cache_dir
    teacher = Teacher(settings.teacher, *search) if settings.teacher else None
    read = read_games(settings.data, settings.split, settings.max_games, settings.cache_dir)
    games, held_out = set_aside(read.games, holdout_size(settings.holdout, len(read.games)), settings.seed)
    if not spelled:
        tokenizer = move_tokenizer(games, settings.vocab_size)
        model = _within_budget(settings, tokenizer.get_vocab_size())
    if settings.keep_best and (not held_out or settings.eval_steps == 0):
        raise TiltyardError("--keep-best needs a held-out curve. Set --holdout and --eval-steps above 0.")
    say(f"Training on {counted(len(games), 'game')}; {len(held_out):,} held out.")

    shared = games, held_out, settings, hardware
    model.to(hardware.device)

    def objective() -> Objective:
        if teacher:
            return Course(model.network, teacher, *shared)
        on_board = settings.preset == "board"
        return BoardObjective(model.network, *shared) if on_board else TokenObjective(model, tokenizer, *shared)

    def save(run: Run, _: Any) -> None:
        if held_out:
            write_text(run.path / "holdout.jsonl", json_lines({"text": game} for game in held_out))
        Lineage({digest(game) for game in games}).write(run.path)
        ranks.on_main(lambda: save_entry(model, tokenizer, run.path, settings.weights))

    hashes, size = {"data": digest(read.games)}, model.num_parameters()
    hashes |= {"teacher": digest(teacher.name)} if teacher else {}
    facts = {"rows": len(games), "held_out": len(held_out), "dropped": read.skipped, "parameters": size}
    job = Job("chess", settings.out, settings, hashes, _FREE, facts, settings, settings, objective, save)
    job.writes = {*OWN_FILES, *code_files(model)}
    return ChessResult(**vars(fit(job)), parameters=size, budget=budget(model), games=len(games))


def _within_budget(settings: TrainSettings, vocabulary: int) -> Any:
    with torch.device("meta"):
        parts = budget(new_model(settings, vocabulary))
    total = sum(parts.values())
    say("\n".join(f"{count:>11,}  {part}" for part, count in parts.items()))
    say(f"{total:>11,}  parameters, of {settings.max_params:,} allowed")
    if total > settings.max_params:
        raise TiltyardError(
            f"The model is {total - settings.max_params:,} parameters over the cap of {settings.max_params:,}. "
            "Lower --layers, --width or --mlp, or raise --max-params."
        )
    return new_model(settings, vocabulary)
