"""Train a reward model: one that gives a pair's chosen answer the higher number."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from tiltyard.arena.duel import run_duel
from tiltyard.arena.pair_accuracy import LengthRule, PairAccuracyTask
from tiltyard.arena.result import DuelResult
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.rendering.examples import Example, render_rows, require_examples, require_pair, too_long, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.holdout import holdout_size, set_aside
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_trainable, training_limit
from tiltyard.engine.tree import tree_size
from tiltyard.methods.encoder_objective import EncoderObjective
from tiltyard.methods.finetune import require_own_folder, write_lineage
from tiltyard.methods.preference.decoder_reward import DecoderReward
from tiltyard.methods.preference.settings import RewardSettings
from tiltyard.models.encoder import Encoder, head_labels, is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import load_config
from tiltyard.models.locate import ModelRef, locate
from tiltyard.scoring.reward_model import RewardModel, both_answers, judged_tokens, reward_renderer
from tiltyard.targets.score import PairScoreHead
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE

_CURVE_PAIRS = 32


def reward(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train a reward model on pairs, then duel a rule on held-out ones. Options are `tiltyard reward`'s flags."""
    return fit(reward_job(RewardSettings.parse({"model": model, "data": data, "out": out, **options})))


def reward_job(settings: RewardSettings) -> Job:
    start, asking, trusted = locate(settings.model), settings.only(AnswerSettings), settings.trust_remote_code
    require_own_folder(settings.out, start)
    judging = asking.model_copy(update={"chat_template": None})  # In the duel, each side has its own.
    encoder, king = _is_encoder(start, settings), settings.king and RewardModel(locate(settings.king), judging)
    decoder_rate = 1e-5 if settings.full else 3e-4
    settings = settings.changed(lr=settings.lr or (5e-5 if encoder else decoder_rate))
    rows = read_rows(settings.data, settings, dropped := ReadReport())
    renderer = reward_renderer(start, asking, uses_tools(rows))
    limit = training_limit(start, settings.max_seq_len, trusted)
    pairs = render_rows(rows, renderer, limit, dropped, partial(_fit, encoder))
    require_examples(pairs, dropped)
    size, by_row = holdout_size(settings.holdout, len(pairs)), {id(one.row): one for one in pairs}
    trained, held = set_aside([one.row for one in pairs], size, settings.seed, "alike", settings.system is None)
    curve = held if settings.eval_steps else held[:_CURVE_PAIRS]
    if settings.keep_best:  # Pairs that choose the best step would flatter it in the duel.
        trained, curve = set_aside(trained, holdout_size(None, len(trained)), settings.seed + 1, "alike")
    dropped.report()
    say(f"Training on {counted(len(trained), 'pair')}; {len(held):,} held out.")

    def objective() -> DecoderReward | EncoderObjective:
        train_examples = [by_row[id(row)] for row in trained]
        curve_examples = [by_row[id(row)] for row in curve]
        if not encoder:
            largest = max(tree_size(pair.branches) for pair in pairs)
            network = open_trainable(start, renderer, settings, settings.seed, largest)
            return DecoderReward(PairScoreHead(settings.centring), network, train_examples, curve_examples)
        torch.manual_seed(settings.seed)
        # An encoder that already gives one score keeps that head, which is known by its name.
        names = head_labels(start, trusted)
        head = PairScoreHead(settings.centring, names[0] if len(names) == 1 else "reward")
        hardware = choose_hardware(settings.cpu, settings.precision)
        body = Encoder(start, hardware, trusted, head.outputs, head.problem_type).reading_pairs(renderer.tokenizer)
        return EncoderObjective(body, head, train_examples, curve_examples, sort_by_length=False)

    def save(run: Run, objective: DecoderReward | EncoderObjective) -> None:
        write_lineage(start, trained, run)
        if isinstance(objective, DecoderReward):
            objective.save(renderer.tokenizer, run.path)
        else:
            objective.module.save(renderer.tokenizer, temperature=1.0, out=run.path)

    def duel(run: Run) -> DuelResult | None:
        if not held:
            say("No pairs were held out, so there is no verdict.")
            return None
        write_text(run.path / "holdout.jsonl", json_lines(row.fields for row in held))
        task = PairAccuracyTask(held, RewardModel(locate(run.path), judging), king or LengthRule(trained))
        return run_duel(task, run.path / "duel", settings, warnings=[*task.overlap()], refresh=True)

    hashes = {"data": digest([digest(row.content) for row in rows]), "model": start.fingerprint}
    hashes["chat template"] = digest(renderer.template)
    facts = {"rows": len(trained), "held_out": len(held), "dropped": dropped.lines(), "commit": start.weights.commit}
    free = (*RESUMABLE, "model", "data", "chat_template", "king")
    return Job("reward", settings.out, settings, hashes, free, facts, settings, settings, objective, save, duel)


def _is_encoder(start: ModelRef, settings: RewardSettings) -> bool:
    """It refuses a start that could not be saved as a reward model."""
    if settings.load_in_4bit or settings.fsdp:
        raise TiltyardError("A reward model is saved whole, from one device. Leave out --load-in-4bit and --fsdp.")
    config = load_config(start, settings.trust_remote_code)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or "vision_config" in config.sub_configs:
        raise TiltyardError(f"A {config.model_type} model cannot carry a reward's head. Choose another --model.")
    if not is_encoder(start) and head_labels(start, settings.trust_remote_code):
        raise TiltyardError(f"{start.name} has a head already. Start from the language model that it was made of.")
    return is_encoder(start)


def _fit(encoder: bool, row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return a pair as tokens. In a language model each side predicts a dummy token, so a tree gives its last state."""
    require_pair(row)
    good, bad = (judged_tokens(renderer, row, answer) for answer in both_answers(row))
    if max(len(good), len(bad)) > limit:
        return too_long(limit)
    if good == bad:
        return "with two equal sides"
    sides = [[Branch.of(ids, [] if encoder else [0])] for ids in (good, bad)]
    return Example(row, sides)
