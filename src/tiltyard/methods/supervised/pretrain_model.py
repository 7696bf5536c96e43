"""From the settings of `pretrain` to its new tokenizer, its new model and the optimiser that suits them."""

from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import may_round
from tiltyard.data.corpus.bpe import END_OF_TEXT, MIN_VOCABULARY, vocabulary_for
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe import probed
from tiltyard.engine.rounding import in_int16
from tiltyard.methods.defaults import rounded
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models import induction, scratch
from tiltyard.models.hardware import Hardware, bf16_is_fast
from tiltyard.models.load import context_length

_DEFAULT_ROW_TOKENS = 512
# Each optimiser's learning rate up to the base width. Wider models take less.
_BASE_RATES = {"muon": 1e-2, "adamw": 3e-3}
_BASE_WIDTH = 128
_WIDTH_EXPONENT = 0.75
# The model that --minutes builds normalises its queries and keys, and so bears a higher rate.
_NORMALISED_RATE_FACTOR = 1.2


def vocabulary_size(corpus: Corpus, named_config: Any, settings: PretrainSettings) -> int:
    """Return --vocab-size, or else a size that suits the text and fits the model. `named_config` is --config's."""
    if settings.vocab_size:
        return settings.vocab_size
    size = vocabulary_for(corpus.stats.size)
    if settings.params:
        return min(size, max(MIN_VOCABULARY, scratch.vocabulary_within(int(settings.params))))
    return min(size, named_config.vocab_size) if named_config else size


def new_tokenizer(corpus: Corpus, size: int) -> Any:
    """Return byte-level BPE of up to `size` tokens, trained on the corpus."""
    return PreTrainedTokenizerFast(
        tokenizer_object=corpus.tokenizer(size), eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )


def new_config(named_config: Any, vocab_size: int, settings: PretrainSettings) -> Any:
    """Return --config's config, or else one of about --params parameters with room for --max-seq-len positions."""
    if named_config:
        config = deepcopy(named_config)
    else:
        shape = scratch.qwen3 if settings.minutes else scratch.llama
        config = scratch.config_of_size(int(settings.params), vocab_size, shape) if settings.params else shape()
        config.max_position_embeddings = max(config.max_position_embeddings, settings.max_seq_len or 0)
    config.vocab_size = vocab_size
    return config


def with_row_tokens(settings: PretrainSettings, named_config: Any) -> PretrainSettings:
    """Return the settings with a --max-seq-len, which must fit the positions of a config that the user named."""
    if not named_config:
        return settings.changed(max_seq_len=settings.max_seq_len or _DEFAULT_ROW_TOKENS)
    context = context_length(named_config)
    if settings.max_seq_len and settings.max_seq_len > context:
        raise TiltyardError(f"--max-seq-len is more than the config's {context:,} positions. Lower it, or raise those.")
    return settings.changed(max_seq_len=settings.max_seq_len or min(_DEFAULT_ROW_TOKENS, context))


def with_optimizer(settings: PretrainSettings, config: Any, hardware: Hardware) -> PretrainSettings:
    """Return the settings with an optimiser and a rate, whose defaults depend on the hardware and the model."""
    if settings.fsdp and (settings.optimizer == "muon" or hardware.dtype == torch.float16):
        raise TiltyardError("--fsdp works with --optimizer adamw, in bf16 or fp32. Choose those, or leave it out.")
    muon_is_fast = settings.minutes or bf16_is_fast(settings.cpu)
    optimizer = settings.optimizer or ("muon" if muon_is_fast and not settings.fsdp else "adamw")
    rate = settings.lr
    if rate is None:
        rate = _BASE_RATES[optimizer] * min(1, (_BASE_WIDTH / config.hidden_size) ** _WIDTH_EXPONENT)
        rate = rounded(rate * _NORMALISED_RATE_FACTOR if settings.has_planned_shape else rate)
    return settings.changed(optimizer=optimizer, lr=rate)


def new_model(config: Any, settings: PretrainSettings, hardware: Hardware) -> LanguageModel:
    """Return an untrained model, on its fastest route."""
    assert settings.max_seq_len is not None
    shards = ranks.size() if settings.fsdp else 1
    network = scratch.new_model(config, hardware, settings.seed, shards)
    model = probed(network, hardware, fsdp=settings.fsdp)
    if may_round(settings.out, settings.overwrite):
        model = in_int16(model)
    if settings.has_planned_shape:  # Only now, since blocks that add nothing would pass any probe.
        induction.initialise(network)
    model.memory.plan(settings.max_seq_len, settings)
    return model
