"""From files on disk to a language model with its renderer, for use or for training."""

from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.image_tokens import ImageTokens
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.settings import RenderSettings
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.probe import probed
from tiltyard.engine.rounding import in_int8, in_int16
from tiltyard.models.adapters import fold_whole_modules
from tiltyard.models.encoder import is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import (
    context_length,
    embedding_rows,
    load_config,
    load_model,
    load_tokenizer,
    stop_ids,
)
from tiltyard.models.locate import ModelRef, is_image_text_model
from tiltyard.models.settings import Int8Settings, TrainableSettings
from tiltyard.models.tokens import add_tokens
from tiltyard.models.trainable import load_trainable
from tiltyard.models.vision import load_processor

_DEFAULT_TRAINING_TOKENS = 4096


def open_renderer(start: ModelRef, settings: RenderSettings, trust_remote_code: bool, tools: bool = False) -> Renderer:
    """Return the renderer that turns rows into a model's tokens. It loads none of the model's weights."""
    if is_encoder(start):
        raise TiltyardError(f"{start.name} is an encoder, which picks labels and writes no text. Train it with `sft`.")
    tokenizer = load_tokenizer(start, trust_remote_code)
    added_ids = add_tokens(tokenizer, getattr(settings, "add_tokens", None) or "")
    saved_rows = embedding_rows(start, trust_remote_code) or len(tokenizer)
    rows = max([saved_rows, *(token + 1 for token in added_ids)])  # Training gives each added token a row.

    renderer = _EmbeddingCheckedRenderer(rows, tokenizer, settings, stop_ids(start), tools)
    renderer.added_tokens = added_ids
    renderer.context = max(context_length(load_config(start, trust_remote_code)), settings.max_seq_len or 0)
    renderer.image_tokens = ImageTokens(lambda: load_processor(start, settings.image_options, trust_remote_code))
    return renderer


def training_limit(start: ModelRef, max_seq_len: int | None, trust_remote_code: bool) -> int:
    """Return the most tokens that a row to train on may have."""
    return min(context_length(load_config(start, trust_remote_code)), max_seq_len or _DEFAULT_TRAINING_TOKENS)


def open_model(start: ModelRef, renderer: Renderer, settings: Int8Settings) -> LanguageModel:
    """Return a frozen model, for scoring and sampling."""
    hardware = choose_hardware(settings.cpu, settings.precision)
    network = load_model(start, settings, hardware, images=is_image_text_model(start))
    fold_whole_modules(network)
    model = probed(network.requires_grad_(False), hardware, renderer, settings.fsdp)
    return in_int8(model) if settings.int8 else model


def open_trainable(
    start: ModelRef,
    renderer: Renderer,
    settings: TrainableSettings,
    seed: int,
    largest: int = 0,
    used: LanguageModel | None = None,
    ends_answers: bool = False,
    may_round: bool = False,
) -> LanguageModel:
    """Return a model to train, in full or through an adapter, with its memory planned.

    `largest` is the most tokens that must be in one forward pass. `used` is a model that is no longer needed, whose
    base weights are taken in place of loading them again. `ends_answers` is for training that teaches the terminator.
    With `may_round`, `--precision auto` takes the fastest arithmetic that stays close to the exact one.
    """
    hardware = choose_hardware(settings.cpu, settings.precision)
    base = used.network.unload() if used else None
    terminator = (renderer.stop_ids[0], renderer.terminator) if ends_answers else None
    has_images = renderer.image_tokens.used
    network = load_trainable(
        start, settings, settings, hardware, seed, base, renderer.added_tokens, terminator, has_images
    )
    model = probed(network, hardware, renderer, settings.fsdp)
    if may_round:
        model = in_int16(model)
    if settings.int8:
        model = in_int8(model)
    model.memory.plan(largest, settings)
    return model


class _EmbeddingCheckedRenderer(Renderer):
    """A renderer that refuses any token for which the model's embeddings have no row.

    Such a token is refused only where it is used, since Gemma 3's own tokenizer has one to spare.
    """

    def __init__(self, embedding_rows: int, tokenizer: Any, *args: Any) -> None:
        self._embedding_rows = embedding_rows
        super().__init__(tokenizer, *args)
        self._checked([*self.bos, tokenizer.eos_token_id])

    def _tokenize(self, text: str) -> list[int]:
        return self._checked(super()._tokenize(text))

    def _checked(self, ids: list[int]) -> list[int]:
        highest = max(ids, default=0)
        if highest >= self._embedding_rows:
            raise TiltyardError(
                f"The tokenizer of {self.tokenizer.name_or_path} is longer than the model's embeddings: it has "
                f"{len(self.tokenizer):,} tokens for {self._embedding_rows:,} rows, and the text needs "
                f"{self.detokenize([highest])!r}, which has none. Train with --add-tokens and that token, or call "
                "model.resize_token_embeddings(len(tokenizer)) and save the model again."
            )
        return ids
