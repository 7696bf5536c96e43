"""`pretrain`: train a tokenizer, and a language model from random weights, on plain text.

There is no king to duel, so the run ends with the bits per byte of held-out text, and a few samples. Bits per byte do
not depend on the tokenizer, so they compare any two models.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.disk import TEMPORARY, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.corpus.bpe import END_OF_TEXT, MIN_VOCABULARY, vocabulary_for
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.data.corpus.passages import Passage, read_passages
from tiltyard.data.corpus.windows import Windows, encode
from tiltyard.data.files.sources import for_eval
from tiltyard.data.read_report import ReadReport
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe import probed
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.methods.defaults import rounded
from tiltyard.methods.supervised.objective import LanguageModelling
from tiltyard.methods.supervised.settings import DEFAULT_DATA, PretrainSettings
from tiltyard.models import scratch
from tiltyard.models.hardware import Hardware, bf16_is_fast, choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import context_length
from tiltyard.models.saving import save_model
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.muon import muon
from tiltyard.training.optimizers import adamw
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE, LoopSettings

# The settings that may differ when a run is resumed. Inputs are compared by content, so they may move.
_RESUMABLE_KEYS = (*RESUMABLE, "data", "eval_data", "config", "tokenizer", "cache_dir")
_DEFAULT_ROW_TOKENS = 512
_DEFAULT_CURVE_PASSAGES = 32

# Each optimiser's learning rate up to the base width. Wider models take less.
_BASE_RATES = {"muon": 1e-2, "adamw": 3e-3}
_BASE_WIDTH = 128
_WIDTH_EXPONENT = 0.75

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
    paths = {name: value for name, value in (("data", data), ("out", out)) if value is not None}
    settings = PretrainSettings.parse(paths | options)
    if settings.data is DEFAULT_DATA and not Path(DEFAULT_DATA).exists():
        raise TiltyardError(f"{DEFAULT_DATA} does not exist. Name the text with --data, or set ALFA_DATA.")

    # 1. Open whatever the user named, before the slow pass over the text.
    hardware = choose_hardware(settings.cpu, settings.precision)
    config = scratch.read_config(settings.config).get_text_config() if settings.config else None
    tokenizer = scratch.read_tokenizer(settings.tokenizer, END_OF_TEXT) if settings.tokenizer else None
    eval_passages = _read_eval_passages(settings)

    # 2. Read the text. None of it is held out if --eval-data can give the final figure.
    holdout = settings.holdout
    if eval_passages and holdout is None and not settings.keep_best:
        holdout = 0
    corpus = Corpus(settings.data, settings, holdout, settings.seed, settings.cache_dir)
    curve, held_out = _curve_and_held_out(corpus.held_out, eval_passages, settings)

    # 3. Make the tokenizer, the model and the rows.
    tokenizer = tokenizer or _new_tokenizer(corpus, config, settings)
    config = config or _new_config(len(tokenizer), settings)
    with writing(TEMPORARY):
        tokenizer = scratch.as_reloaded(tokenizer, config)
    row_tokens = _row_tokens(settings.max_seq_len, config)
    settings = _with_optimizer(settings, config, hardware).changed(max_seq_len=row_tokens)
    shards = ranks.size() if settings.fsdp else 1
    network = scratch.new_model(config, tokenizer, hardware, settings.seed, shards)
    model = probed(network, hardware, fsdp=settings.fsdp)
    model.memory.plan(row_tokens, settings)
    rows = Windows(corpus.tokens(tokenizer), row_tokens, tokenizer)
    parameters = model.transformer.num_parameters()
    say(
        f"Training {parameters:,} parameters ({config.num_hidden_layers} layers, {config.hidden_size} wide, "
        f"{len(tokenizer):,} tokens) with {settings.optimizer} on {counted(len(rows.tokens) - 1, 'token')} "
        f"in {counted(len(rows), 'row')}; {counted(len(held_out), 'passage')} held out."
    )

    # 4. Train. The final figures are taken as the model is saved, so that the report has them.
    figures: dict[str, Any] = {"parameters": parameters}

    def save(run: Run, _: Any) -> None:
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
        facts={"rows": len(rows), "held_out": len(held_out), "dropped": corpus.stats.dropped},
        loop=settings,
        hub=settings,
        objective=partial(Pretraining, model, rows, curve, tokenizer, with_muon=settings.optimizer == "muon"),
        save=save,
    )
    result = fit(job)
    return PretrainResult(**vars(result), **figures)


class Pretraining(LanguageModelling):
    """Next-token prediction on windows of a corpus, with the optimisers that suit a new model."""

    def __init__(
        self, model: LanguageModel, rows: Windows, held_out: Sequence[Passage], tokenizer: Any, with_muon: bool = False
    ) -> None:
        held_out_tokens = _tokens(held_out, tokenizer)
        super().__init__(model, rows, Windows(held_out_tokens, rows.stride + 1, tokenizer))
        predicted_tokens = len(held_out_tokens) - 1
        self.tokens_per_byte = predicted_tokens / max(1, sum(passage.size for passage in held_out))
        self.with_muon = with_muon

    def evaluate(self) -> dict[str, float]:
        """Return the held-out loss, in nats per token and in bits per byte."""
        figures = super().evaluate()
        if figures:
            figures["eval_bits_per_byte"] = figures["eval_loss"] * self.tokens_per_byte / math.log(2)
        return figures

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        """Return Muon's optimisers, or AdamW with the betas that are usual in pretraining."""
        if self.with_muon:
            return muon(self.module, settings, self.model.transformer.get_output_embeddings())
        return [adamw(self.module.parameters(), settings, betas=(0.9, 0.95))]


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


def _new_tokenizer(corpus: Corpus, config: Any, settings: PretrainSettings) -> Any:
    """Return byte-level BPE trained on the corpus, with a vocabulary that suits the text and fits the model."""
    size = vocabulary_for(corpus.stats.size)
    if settings.params:
        size = min(size, max(MIN_VOCABULARY, scratch.vocabulary_within(int(settings.params))))
    elif config:
        size = min(size, config.vocab_size)
    bpe = corpus.tokenizer(settings.vocab_size or size)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)


def _new_config(vocab_size: int, settings: PretrainSettings) -> Any:
    """Return the config of a Llama with about --params parameters, and room for --max-seq-len positions."""
    config = scratch.llama_of_size(int(settings.params), vocab_size) if settings.params else scratch.llama()
    config.max_position_embeddings = max(config.max_position_embeddings, settings.max_seq_len or 0)
    return config


def _row_tokens(max_seq_len: int | None, config: Any) -> int:
    context = context_length(config)
    if max_seq_len and max_seq_len > context:
        raise TiltyardError(f"--max-seq-len is more than the config's {context:,} positions. Lower it, or raise those.")
    return max_seq_len or min(_DEFAULT_ROW_TOKENS, context)


def _with_optimizer(settings: PretrainSettings, config: Any, hardware: Hardware) -> PretrainSettings:
    """Return the settings with an optimiser and a rate, whose defaults depend on the hardware and the model."""
    if settings.fsdp and (settings.optimizer == "muon" or hardware.dtype == torch.float16):
        raise TiltyardError("--fsdp works with --optimizer adamw, in bf16 or fp32. Choose those, or leave it out.")
    optimizer = settings.optimizer or ("muon" if bf16_is_fast(settings.cpu) and not settings.fsdp else "adamw")
    rate = settings.lr
    if rate is None:
        rate = rounded(_BASE_RATES[optimizer] * min(1, (_BASE_WIDTH / config.hidden_size) ** _WIDTH_EXPONENT))
    return settings.changed(optimizer=optimizer, lr=rate)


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
        first_row = Windows(_tokens([opening], tokenizer), row_tokens, tokenizer)[0]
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


def _tokens(passages: Sequence[Passage], tokenizer: Any) -> NDArray[Any]:
    """Return the passages as one stream of token ids."""
    return np.concatenate(list(encode(passages, tokenizer)))
