"""Train a language model from random weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.disk import TEMPORARY, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import json_lines, write_text
from tiltyard.data.corpus.bpe import END, SMALLEST, vocabulary_for
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.data.corpus.passages import Passage, read_passages
from tiltyard.data.corpus.windows import Windows, encode
from tiltyard.data.files.sources import for_eval
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe import probed
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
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

# Inputs are compared by content, so they may move.
_FREE = (*RESUMABLE, "data", "eval_data", "config", "tokenizer", "cache_dir")
_ROW_TOKENS, _CURVE_PASSAGES = 512, 32
_SAMPLES, _OPENING_TOKENS, _SAMPLE_TOKENS = 3, 4, 64
# At a width of 128. Wider models take less.
_RATES = {"muon": 1e-2, "adamw": 3e-3}


@dataclass
class PretrainResult(TrainResult):
    parameters: int
    bits_per_byte: float | None
    """On the held-out text, if there is any."""
    samples: list[str]


def pretrain(data: Any = None, out: str | Path | None = None, **options: Any) -> PretrainResult:
    """Train a tokenizer and a new model on the text in `data`. Options are `tiltyard pretrain`'s flags."""
    named = {name: value for name, value in (("data", data), ("out", out)) if value is not None}
    settings = PretrainSettings.parse(named | options)
    if settings.data is DEFAULT_DATA and not Path(DEFAULT_DATA).exists():
        raise TiltyardError(f"{DEFAULT_DATA} does not exist. Name the text with --data, or set ALFA_DATA.")
    hardware = choose_hardware(settings.cpu, settings.precision)
    config = scratch.read_config(settings.config).get_text_config() if settings.config else None
    tokenizer = scratch.read_tokenizer(settings.tokenizer, END) if settings.tokenizer else None
    given = _eval_passages(settings)
    holdout = 0 if given and settings.holdout is None and not settings.keep_best else settings.holdout
    corpus = Corpus(settings.data, settings, holdout, settings.seed, settings.cache_dir)
    curve, held_out = _measures(corpus.held_out, given, settings)

    tokenizer = tokenizer or _new_tokenizer(corpus, config, settings)
    config = config or _new_shape(len(tokenizer), settings)
    with writing(TEMPORARY):
        tokenizer = scratch.as_reloaded(tokenizer, config)
    settings, length = _resolved(settings, config, hardware)
    network = scratch.new_model(config, tokenizer, hardware, settings.seed, ranks.size() if settings.fsdp else 1)
    model = probed(network, hardware, fsdp=settings.fsdp)
    model.memory.plan(length, settings)
    rows, parameters = Windows(corpus.tokens(tokenizer), length, tokenizer), model.transformer.num_parameters()
    say(
        f"Training {parameters:,} parameters ({config.num_hidden_layers} layers, {config.hidden_size} wide, "
        f"{len(tokenizer):,} tokens) with {settings.optimizer} on {counted(len(rows.tokens) - 1, 'token')} "
        f"in {counted(len(rows), 'row')}; {counted(len(held_out), 'passage')} held out."
    )

    shape = {key: value for key, value in config.to_diff_dict().items() if key != "transformers_version"}
    hashes = {"data": corpus.key, "held-out data": digest([passage.text for passage in given])}
    hashes |= {"tokenizer": digest(tokenizer.backend_tokenizer.to_str()), "model's config": digest(shape)}
    found: dict[str, Any] = {"parameters": parameters}

    def save(run: Run, _: Any) -> None:
        Lineage(set(corpus.survey.prompts)).write(run.path)
        save_model(model.network, tokenizer, tokenizer.chat_template, [tokenizer.eos_token_id], run.path)
        if held_out:
            write_text(run.path / "holdout.jsonl", json_lines({"text": passage.text} for passage in held_out))
        found["bits_per_byte"] = Pretraining(model, rows, held_out, tokenizer).evaluate().get("eval_bits_per_byte")
        found["samples"] = _samples(model, tokenizer, held_out, length, settings.seed)
        run.update(**found)

    facts = {"rows": len(rows), "held_out": len(held_out), "dropped": corpus.survey.dropped}
    objective = partial(Pretraining, model, rows, curve, tokenizer, settings.optimizer == "muon")
    job = Job("pretrain", settings.out, settings, hashes, _FREE, facts, settings, settings, objective, save)
    return PretrainResult(**vars(fit(job)), **found)


class Pretraining(LanguageModelling):
    def __init__(
        self, model: LanguageModel, rows: Windows, held_out: Sequence[Passage], tokenizer: Any, with_muon: bool = False
    ) -> None:
        tokens = np.concatenate(list(encode(held_out, tokenizer)))
        super().__init__(model, rows, Windows(tokens, rows.stride + 1, tokenizer))
        self.tokens_per_byte = (len(tokens) - 1) / max(1, sum(passage.size for passage in held_out))
        self.with_muon = with_muon

    def evaluate(self) -> dict[str, float]:
        figures = super().evaluate()
        return figures and figures | {"eval_bits_per_byte": figures["eval_loss"] * self.tokens_per_byte / math.log(2)}

    def optimizers(self, settings: LoopSettings) -> list[torch.optim.Optimizer]:
        if self.with_muon:
            return muon(self.module, settings, self.model.transformer.get_output_embeddings())
        return [adamw(self.module.parameters(), settings, betas=(0.9, 0.95))]


def _eval_passages(settings: PretrainSettings) -> list[Passage]:
    if settings.eval_data is None:
        return []
    dropped = ReadReport()
    passages = list(read_passages(settings.eval_data, for_eval(settings), dropped))
    dropped.report()
    if not passages:
        raise TiltyardError("--eval-data holds no text. Give another file, or leave it out.")
    return passages


def _measures(
    held: list[Passage], given: list[Passage], settings: PretrainSettings
) -> tuple[list[Passage], list[Passage]]:
    """The text of the curve, and that of the closing figure. Text that chose the best step would flatter it."""
    if not settings.keep_best:
        return given or (held if settings.eval_steps else held[:_CURVE_PASSAGES]), held or given
    curve, rest = (given, held) if given else (held[1::2], held[::2])
    if not curve or settings.eval_steps == 0:
        raise TiltyardError("--keep-best needs a held-out curve. Give --eval-data, and --eval-steps above 0.")
    return curve, rest


def _new_tokenizer(corpus: Corpus, config: Any, settings: PretrainSettings) -> Any:
    size = vocabulary_for(corpus.survey.size)
    if settings.params:
        size = min(size, max(SMALLEST, scratch.vocabulary_within(int(settings.params))))
    elif config:
        size = min(size, config.vocab_size)
    core = corpus.tokenizer(settings.vocab_size or size)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)


def _new_shape(vocabulary: int, settings: PretrainSettings) -> Any:
    config = scratch.llama_of_size(int(settings.params), vocabulary) if settings.params else scratch.llama()
    config.max_position_embeddings = max(config.max_position_embeddings, settings.max_seq_len or 0)
    return config


def _resolved(settings: PretrainSettings, config: Any, hardware: Hardware) -> tuple[PretrainSettings, int]:
    """Return the settings with the defaults that depend on the model or the hardware, and the length of a row."""
    context = context_length(config)
    if (settings.max_seq_len or 0) > context:
        raise TiltyardError(f"--max-seq-len is more than the config's {context:,} positions. Lower it, or raise those.")
    length = settings.max_seq_len or min(_ROW_TOKENS, context)
    if settings.fsdp and (settings.optimizer == "muon" or hardware.dtype == torch.float16):
        raise TiltyardError("--fsdp works with --optimizer adamw, in bf16 or fp32. Choose those, or leave it out.")
    optimizer = settings.optimizer or ("muon" if bf16_is_fast(settings.cpu) and not settings.fsdp else "adamw")
    rate = settings.lr
    if rate is None:
        rate = float(f"{_RATES[optimizer] * min(1, (128 / config.hidden_size) ** 0.75):.2g}")
    return settings.changed(max_seq_len=length, optimizer=optimizer, lr=rate), length


def _samples(model: LanguageModel, tokenizer: Any, held_out: list[Passage], length: int, seed: int) -> list[str]:
    """The model's own continuations of the first few tokens of held-out passages."""
    openings = [Passage(passage.text.lstrip()[:200], ends=False) for passage in held_out[:_SAMPLES]]
    streams = [np.concatenate(list(encode([one], tokenizer))) for one in openings or [Passage("\n")] * _SAMPLES]
    prompts = [Windows(ids, length, tokenizer)[0][0].ids[: 1 + _OPENING_TOKENS * bool(openings)] for ids in streams]
    sampling = Sampling(min(_SAMPLE_TOKENS, length), [tokenizer.eos_token_id], temperature=0.8, top_p=0.95)
    requests = [Request(ids.tolist(), seed_of(seed, at), sampling) for at, ids in enumerate(prompts)]
    with model.in_step():
        said = sorted(complete(Sampler(model), requests))
    written = [[*prompts[at], *(one.id for one in tokens)] for at, tokens in said]
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
