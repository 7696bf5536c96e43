"""`reward`: train a reward model, which gives a pair's chosen answer the higher number.

It may start from an encoder or from a language model. The closing duel counts the held-out pairs it orders rightly,
against another reward model or a rule that looks only at length.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from tiltyard.arena.duel import run_duel
from tiltyard.arena.pair_accuracy import LengthRule, PairAccuracyTask
from tiltyard.arena.result import DuelResult
from tiltyard.contestants.reward_model import RewardModel, both_answers, reward_renderer, reward_tokens
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import awaiting_headline, counted, headline, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import may_round
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import Example, render_rows, require_examples, require_pair, too_long, uses_tools
from tiltyard.data.rendering.renderer import Branch, Renderer
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size, set_aside
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_trainable, training_limit
from tiltyard.engine.tree import tree_size
from tiltyard.methods.encoder_objective import EncoderObjective, training_hardware
from tiltyard.methods.eval_rows import long_rows_for_duel, share_of
from tiltyard.methods.finetune import require_own_folder, write_lineage
from tiltyard.methods.holdout_plan import DuelQuestion, answers_cheaply, plan_split, say_if_too_few
from tiltyard.methods.preference.decoder_reward import DecoderReward
from tiltyard.methods.preference.settings import RewardSettings
from tiltyard.methods.readability import require_readable
from tiltyard.models.encoder import Encoder, head_labels, is_encoder
from tiltyard.models.load import load_config
from tiltyard.models.locate import ModelRef, locate
from tiltyard.models.settings import TrainableSettings
from tiltyard.targets.score import PreferenceHead
from tiltyard.targets.summary import summarise
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE

# The settings that may differ when a run is resumed. Inputs are compared by content, so they may move.
_RESUMABLE_KEYS = (*RESUMABLE, "model", "data", "chat_template", "king")
_DEFAULT_CURVE_PAIRS = 32
_DUMMY_TOKEN = 0


@dataclass
class _Pairs:
    """The pairs after the split."""

    train: list[Example]
    curve: list[Example]
    held_out: list[Example]


def reward(model: str | Path, data: Any, out: str | Path, **options: Any) -> TrainResult:
    """Train a reward model on pairs, then duel a rule on held-out ones. Options are `tiltyard reward`'s flags."""
    return fit(reward_job(RewardSettings.parse({"model": model, "data": data, "out": out, **options})))


def reward_job(settings: RewardSettings) -> Job:
    """Return the job of `reward`, with its data read and checked."""
    start = locate(settings.model)
    require_own_folder(settings.out, start)
    _require_supported(start, settings)
    encoder = is_encoder(start)
    duel_settings = settings.only(AnswerSettings, chat_template=None)  # In the duel, each side has its own template.
    king = RewardModel(locate(settings.king), duel_settings) if settings.king else None
    settings = settings.changed(lr=settings.lr or _default_rate(encoder, settings.full))

    dropped = ReadReport()
    with awaiting_headline():
        rows = read_rows(settings.data, settings, dropped)
        headline(summarise(rows, target=None))
    require_readable(start, rows, settings)
    renderer = reward_renderer(start, settings.only(AnswerSettings), uses_tools(rows))
    limit = training_limit(start, settings.max_seq_len, settings.trust_remote_code)
    encode_row = partial(_encode_pair, encoder)
    examples = render_rows(rows, renderer, limit, dropped, encode_row)
    require_examples(examples, dropped)
    question = DuelQuestion(items_are_cheap=encoder and answers_cheaply(settings.king))
    run_folder = None if settings.overwrite else settings.out
    split = plan_split([example.row for example in examples], settings.holdout, settings, question, run_folder)
    pairs = _split(examples, split, settings)
    train_rows = [example.row for example in pairs.train]
    held_out = [example.row for example in pairs.held_out]
    candidates = share_of(rows, held_out, len(examples), split, settings.seed)
    held_out += long_rows_for_duel(candidates, encode_row, renderer, limit, dropped)
    held_out = duel_rows(held_out, train_rows, split, settings.system is None, dropped)
    dropped.report()
    say(f"Training on {counted(len(train_rows), 'pair')}; {len(held_out):,} held out.")
    say_if_too_few(held_out, train_rows, split, question)

    rounds = may_round(settings.out, settings.overwrite)

    def load_objective() -> DecoderReward | EncoderObjective:
        if encoder:
            return _encoder_objective(start, renderer, pairs, settings)
        largest_pair = max(tree_size(example.branches) for example in examples)
        model = open_trainable(start, renderer, settings, settings.seed, largest_pair, may_round=rounds)
        return DecoderReward(PreferenceHead(settings.centring), model, pairs.train, pairs.curve)

    def save(run: Run, objective: DecoderReward | EncoderObjective) -> None:
        write_lineage(start, train_rows, run)
        if isinstance(objective, DecoderReward):
            objective.save(renderer.tokenizer, run.path)
        else:
            objective.module.save(renderer.tokenizer, temperature=1.0, out=run.path)

    def duel(run: Run) -> DuelResult | None:
        if not held_out:
            say("No pairs were held out, so there is no verdict.")
            return None
        write_text(run.path / "holdout.jsonl", json_lines(row.fields for row in held_out))
        challenger = RewardModel(locate(run.path), duel_settings)
        grouping = settings.changed(group=split.duel_group(settings.group))
        task = PairAccuracyTask(held_out, challenger, king or LengthRule(train_rows), grouping)
        return run_duel(task, run.path / "duel", settings, warnings=list(task.overlap()), refresh=True)

    return Job(
        kind="reward",
        out=settings.out,
        settings=settings,
        hashes={
            "data": digest([digest(row.content) for row in rows]),
            "model": start.fingerprint,
            "chat template": digest(renderer.template),
        },
        resumable_keys=_RESUMABLE_KEYS,
        facts={
            "rows": len(train_rows),
            "held_out": len(held_out),
            "dropped": dropped.lines(),
            **split.facts(),
            "commit": start.weights.commit,
        },
        loop=settings,
        hub=settings,
        objective=load_objective,
        save=save,
        duel=duel,
    )


def _require_supported(start: ModelRef, settings: TrainableSettings) -> None:
    """Refuse a starting model that could not be saved as a reward model."""
    if settings.load_in_4bit or settings.fsdp:
        raise TiltyardError("A reward model is saved whole, from one device. Leave out --load-in-4bit and --fsdp.")
    config = load_config(start, settings.trust_remote_code)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or "vision_config" in config.sub_configs:
        raise TiltyardError(f"A {config.model_type} model cannot carry a reward's head. Choose another --model.")
    if not is_encoder(start) and head_labels(start, settings.trust_remote_code):
        raise TiltyardError(f"{start.name} has a head already. Start from the language model that it was made of.")


def _default_rate(encoder: bool, full: bool) -> float:
    if encoder:
        return 5e-5
    return 1e-5 if full else 3e-4


def _encode_pair(encoder: bool, row: Row, renderer: Renderer, limit: int) -> Example | str:
    """Return a pair as tokens, or the reason why it is dropped."""
    require_pair(row)
    chosen, rejected = (reward_tokens(renderer, row, answer) for answer in both_answers(row))
    if max(len(chosen), len(rejected)) > limit:
        return too_long(limit)
    if chosen == rejected:
        return "with two equal sides"
    # A language model gives hidden states only where it predicts a token, so each side ends with a dummy one.
    predicted = [] if encoder else [_DUMMY_TOKEN]
    return Example(row, [[Branch.of(chosen, predicted)], [Branch.of(rejected, predicted)]])


def _split(examples: list[Example], split: Split, settings: RewardSettings) -> _Pairs:
    rows = [example.row for example in examples]
    train, held_out = set_aside(rows, split.size, settings.seed, split, include_system=settings.system is None)
    if settings.keep_best:  # Pairs that choose the best step would flatter it in the duel.
        train, curve = set_aside(train, holdout_size(None, len(train)), settings.seed + 1, split)
    else:
        curve = held_out if settings.eval_steps else held_out[:_DEFAULT_CURVE_PAIRS]

    example_of = {id(example.row): example for example in examples}
    return _Pairs(
        train=[example_of[id(row)] for row in train],
        curve=[example_of[id(row)] for row in curve],
        held_out=[example_of[id(row)] for row in held_out],
    )


def _encoder_objective(
    start: ModelRef, renderer: Renderer, pairs: _Pairs, settings: RewardSettings
) -> EncoderObjective:
    torch.manual_seed(settings.seed)
    # An encoder that already gives one score keeps that head, which is known by its name.
    names = head_labels(start, settings.trust_remote_code)
    head = PreferenceHead(settings.centring, names[0] if len(names) == 1 else "reward")
    hardware = training_hardware(settings)
    encoder = Encoder(start, hardware, settings.trust_remote_code, head.outputs, head.problem_type)
    encoder = encoder.reading_pairs(renderer.tokenizer)
    return EncoderObjective(encoder, head, pairs.train, pairs.curve, sort_by_length=False)
