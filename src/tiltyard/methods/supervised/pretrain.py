"""`pretrain`: train a tokenizer, and a language model from random weights, on plain text.

There is no king to duel, so the run ends with the bits per byte of held-out text, and a few samples. Bits per byte do
not depend on the tokenizer, so they compare any two models.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.core.console import counted, say
from tiltyard.core.disk import TEMPORARY, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.migrations.runs import finds_near_duplicate_passages
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.corpus.bpe import END_OF_TEXT
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.data.corpus.passages import Passage, read_passages
from tiltyard.data.corpus.windows import Windows
from tiltyard.data.files.sources import for_eval
from tiltyard.data.read_report import ReadReport
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.methods.supervised.pretrain_clock import keep_to_time, tokens_per_second, training_seconds
from tiltyard.methods.supervised.pretrain_model import (
    new_config,
    new_model,
    new_tokenizer,
    vocabulary_size,
    with_optimizer,
    with_row_tokens,
)
from tiltyard.methods.supervised.pretrain_objective import PlannedPretraining, Pretraining, tokens_of
from tiltyard.methods.supervised.pretrain_plan import describe, plan_size, plan_training, sets_length, stored_plan
from tiltyard.methods.supervised.settings import DEFAULT_DATA, PretrainSettings
from tiltyard.models import scratch
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.models.saving import save_model
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE, LoopSettings

# The settings that may differ when a run is resumed. Inputs are compared by content, so they may move.
_RESUMABLE_KEYS = (*RESUMABLE, "data", "eval_data", "config", "tokenizer", "cache_dir")
_DEFAULT_CURVE_PASSAGES = 32
# The curve has a point before training, and by default four more.
_DEFAULT_CURVE_POINTS = 5

# A sample continues the first few tokens of a held-out passage.
_SAMPLES = 3
_OPENING_CHARACTERS = 200
_OPENING_TOKENS = 4
_SAMPLE_TOKENS = 64


@dataclass
class PretrainResult(TrainResult):
    """A finished pretraining run."""

    parameters: int
    bits_per_byte: float | None
    """On the held-out text, if there is any."""
    samples: list[str]
    """Text that the trained model wrote."""


def pretrain(data: Any = None, out: str | Path | None = None, **options: Any) -> PretrainResult:
    """Train a tokenizer and a new model on the text in `data`. Options are `tiltyard pretrain`'s flags."""
    began = time.perf_counter()
    paths = {name: value for name, value in (("data", data), ("out", out)) if value is not None}
    if options.get("minutes"):  # None leaves a choice open.
        options = {name: value for name, value in options.items() if value is not None}
    settings = PretrainSettings.parse(paths | options)
    if settings.data is DEFAULT_DATA and not Path(DEFAULT_DATA).exists():
        raise TiltyardError(f"{DEFAULT_DATA} does not exist. Name the text with --data, or set ALFA_DATA.")

    # 1. Open whatever the user named, before the slow pass over the text.
    hardware = choose_hardware(settings.cpu, settings.precision)
    named_config = scratch.read_config(settings.config).get_text_config() if settings.config else None
    tokenizer = scratch.read_tokenizer(settings.tokenizer, END_OF_TEXT) if settings.tokenizer else None
    eval_passages = _read_eval_passages(settings)
    settings = with_row_tokens(settings, named_config)
    row_tokens = settings.max_seq_len
    assert row_tokens is not None

    # 2. Read the text. None of it is held out if --eval-data can give the final figure.
    holdout = settings.holdout
    if eval_passages and holdout is None and not settings.keep_best:
        holdout = 0
    finds_near_duplicates = finds_near_duplicate_passages(settings.out, settings.overwrite)
    corpus = Corpus(settings.data, settings, holdout, settings.seed, settings.cache_dir, finds_near_duplicates)
    curve, held_out = _curve_and_held_out(corpus.held_out, eval_passages, settings)

    # 3. With --minutes, choose the model's size by timing some, unless the run has made its choices already.
    def measure(trial: PretrainSettings) -> float:
        size = len(tokenizer) if tokenizer else vocabulary_size(corpus, named_config, trial)
        return tokens_per_second(new_config(named_config, size, trial), trial, hardware)

    plan = None
    if settings.minutes:
        fixed_vocabulary = len(tokenizer) if tokenizer else settings.vocab_size
        plan = stored_plan(settings) or plan_size(settings, corpus.stats.size, fixed_vocabulary, measure)
        settings = plan.fill(settings)

    # 4. Make the tokenizer, the model and the rows.
    tokenizer = tokenizer or new_tokenizer(corpus, vocabulary_size(corpus, named_config, settings))
    config = new_config(named_config, len(tokenizer), settings)
    with writing(TEMPORARY):
        tokenizer = scratch.as_reloaded(tokenizer, config)
    scratch.set_special_tokens(config, tokenizer)
    settings = with_optimizer(settings, config, hardware)
    model = new_model(config, settings, hardware)
    rows = Windows(corpus.tokens(tokenizer), row_tokens, tokenizer)
    parameters = model.transformer.num_parameters()
    say(
        f"Training {parameters:,} parameters ({config.num_hidden_layers} layers, {config.hidden_size} wide, "
        f"{len(tokenizer):,} tokens) with {settings.optimizer} on {counted(len(rows.tokens) - 1, 'token')} "
        f"in {counted(len(rows), 'row')}; {counted(len(held_out), 'passage')} held out."
    )
    if not (settings.params or settings.config) and len(rows.tokens) < parameters:
        say(
            "Note: this text is far too little for the default model, which would learn it slowly and badly. "
            "Pass --minutes, as in --minutes 5, for a size and a training that suit it."
        )

    # 5. With --minutes, fill the time that is left with steps.
    if plan and plan.steps is None:
        scored_tokens = _scored_bytes(curve, held_out, settings) * len(rows.tokens) / corpus.stats.size
        seconds = training_seconds(settings, began, scored_tokens, plan.tokens_per_second)
        plan = plan_training(plan, settings, len(rows), seconds)
        settings = plan.fill(settings)
    objective: Callable[[], Pretraining]
    if plan:
        say(describe(plan, settings, len(rows)))
        objective = partial(PlannedPretraining, model, rows, curve, tokenizer, settings, plan)
    else:
        objective = partial(Pretraining, model, rows, curve, tokenizer, with_muon=settings.optimizer == "muon")

    # 6. Train. The final figures are taken as the model is saved, so that the report has them.
    figures: dict[str, Any] = {"parameters": parameters}

    def save(run: Run, trained: Pretraining) -> None:
        trained.finish()
        Lineage(set(corpus.stats.prompts)).write(run.path)
        save_model(model.network, tokenizer, tokenizer.chat_template, [tokenizer.eos_token_id], run.path)
        if held_out:
            write_text(run.path / "holdout.jsonl", json_lines({"text": passage.text} for passage in held_out))
        figures["bits_per_byte"] = Pretraining(model, rows, held_out, tokenizer).evaluate().get("eval_bits_per_byte")
        figures["samples"] = _samples(model, tokenizer, held_out, row_tokens, settings.seed)
        run.update(**figures)

    job = Job(
        kind="pretrain",
        out=settings.out,
        settings=settings,
        hashes=_input_hashes(corpus, eval_passages, tokenizer, config),
        resumable_keys=_RESUMABLE_KEYS,
        facts={
            "rows": len(rows),
            "held_out": len(held_out),
            "dropped": corpus.stats.dropped,
            "finds_near_duplicates": finds_near_duplicates,
            "plan": asdict(plan) if plan else None,
        },
        loop=settings,
        hub=settings,
        objective=objective,
        save=save,
        on_step=partial(keep_to_time, plan.seconds) if plan and not sets_length(settings) else None,
    )
    result = fit(job)
    return PretrainResult(**vars(result), **figures)


def _read_eval_passages(settings: PretrainSettings) -> list[Passage]:
    if settings.eval_data is None:
        return []
    dropped = ReadReport()
    passages = list(read_passages(settings.eval_data, for_eval(settings), dropped))
    dropped.report()
    if not passages:
        raise TiltyardError("--eval-data holds no text. Give another file, or leave it out.")
    return passages


def _curve_and_held_out(
    set_aside: list[Passage], eval_passages: list[Passage], settings: LoopSettings
) -> tuple[list[Passage], list[Passage]]:
    """Return the text of the loss curve, and that of the final figure. `set_aside` was taken from the corpus.

    With --keep-best the two share no passage, because text that chose the best step would flatter it.
    """
    if not settings.keep_best:
        default_curve = set_aside if settings.eval_steps else set_aside[:_DEFAULT_CURVE_PASSAGES]
        return eval_passages or default_curve, set_aside or eval_passages
    curve = eval_passages or set_aside[1::2]
    held_out = set_aside if eval_passages else set_aside[::2]
    if not curve or settings.eval_steps == 0:
        raise TiltyardError("--keep-best needs a held-out curve. Give --eval-data, and --eval-steps above 0.")
    return curve, held_out


def _scored_bytes(curve: list[Passage], held_out: list[Passage], settings: LoopSettings) -> int:
    """Return about how much text a run scores, for its curve and its final figure."""
    points = 0 if settings.eval_steps == 0 else _DEFAULT_CURVE_POINTS
    return points * sum(passage.size for passage in curve) + sum(passage.size for passage in held_out)


def _input_hashes(corpus: Corpus, eval_passages: list[Passage], tokenizer: Any, config: Any) -> dict[str, str]:
    architecture = {key: value for key, value in config.to_diff_dict().items() if key != "transformers_version"}
    return {
        "data": corpus.key,
        "held-out data": digest([passage.text for passage in eval_passages]),
        "tokenizer": digest(tokenizer.backend_tokenizer.to_str()),
        "model's config": digest(architecture),
    }


def _samples(model: LanguageModel, tokenizer: Any, held_out: list[Passage], row_tokens: int, seed: int) -> list[str]:
    """Return the model's continuations of the first few tokens of held-out passages, or else of the start token."""
    if held_out:
        openings = [Passage(passage.text.lstrip()[:_OPENING_CHARACTERS], ends=False) for passage in held_out[:_SAMPLES]]
        prompt_tokens = 1 + _OPENING_TOKENS
    else:
        openings = [Passage("\n")] * _SAMPLES
        prompt_tokens = 1
    prompts = []
    for opening in openings:
        first_row = Windows(tokens_of([opening], tokenizer), row_tokens, tokenizer)[0]
        prompts.append(first_row[0].ids[:prompt_tokens].tolist())

    sampling = Sampling(min(_SAMPLE_TOKENS, row_tokens), [tokenizer.eos_token_id], temperature=0.8, top_p=0.95)
    requests = [Request(prompt, seed_of(seed, index), sampling) for index, prompt in enumerate(prompts)]
    with model.lockstep():
        completions = sorted(complete(Sampler(model), requests))
    samples = []
    for index, tokens in completions:
        ids = prompts[index] + [token.id for token in tokens]
        samples.append(tokenizer.decode(ids, skip_special_tokens=True))
    return samples
