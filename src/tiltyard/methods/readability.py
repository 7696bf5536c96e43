"""Whether an encoder's tokenizer can read a job's texts. If it cannot, training only seems to work.

It fails in two ways. A script or an emoji that it lacks becomes the unknown token, so that different texts are equal.
And an English vocabulary splits the words of another language into pieces that mean nothing to the model.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rendering.encoder_renderer import prompt_texts
from tiltyard.data.rows.row import Row
from tiltyard.methods.defaults import has_begun
from tiltyard.models.encoder import is_encoder
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import ModelRef

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 1000
# Shares of the characters that are unknown. The first stops a run, and the second gives a warning.
_MOST_UNKNOWN = 0.25
_NOTABLE_UNKNOWN = 0.02
# An English vocabulary splits under a quarter of English words, half of a log's, and most Indonesian ones.
_MOST_SPLIT = 0.6
_FEWEST_WORDS = 100
_WORD = re.compile(r"[^\W\d_]{3,}")
# A vocabulary is English if it has all of these words, and is smaller than any multilingual one.
_ENGLISH_WORDS = ("although", "yesterday", "afraid", "throughout", "cheaper")
_SMALLEST_MULTILINGUAL_VOCABULARY = 100_000


class Readability(NamedTuple):
    """How well a tokenizer reads a sample of texts."""

    unknown: float
    """The share of the characters, other than spaces, that become the unknown token."""
    split: float
    """The share of the words that an English vocabulary splits. It is 0 for any other vocabulary."""

    @property
    def fault(self) -> str | None:
        """Why the texts cannot be read, or None if they can."""
        if self.unknown > _MOST_UNKNOWN:
            return f"{self.unknown:.0%} of their characters are unknown to its tokenizer"
        if self.split > _MOST_SPLIT:
            return f"they do not look like English, and its English vocabulary lacks {self.split:.0%} of their words"
        return None


def readability(tokenizer: Any, rows: Sequence[Row]) -> Readability:
    """Return how well a tokenizer reads the prompts of these rows, from a sample that is spread over all of them."""
    count = min(len(rows), _SAMPLE_ROWS)
    sample = [rows[len(rows) * index // count] for index in range(count)]
    texts = [text[:_SAMPLE_CHARACTERS] for row in sample for text in prompt_texts(row.prompt)]
    return Readability(_unknown_share(tokenizer, texts), _split_share(tokenizer, texts))


def require_readable(model: ModelRef, rows: Sequence[Row], settings: Any) -> None:
    """Raise, naming a better model, if a new run with these settings would train an encoder on what it cannot read."""
    if settings.skip_tokenizer_check or not is_encoder(model) or has_begun(settings):
        return
    tokenizer = load_tokenizer(model, settings.trust_remote_code)
    found = readability(tokenizer, rows)
    if len(tokenizer) < _SMALLEST_MULTILINGUAL_VOCABULARY:
        remedy = f"--model {MULTILINGUAL_ENCODER} reads over 50 languages"
    else:
        remedy = "A language model, such as Qwen/Qwen3-0.6B, reads any character"
    if found.fault:
        raise TiltyardError(
            f"{model.name} cannot read these texts: {found.fault}. {remedy}. "
            "To train this model all the same, pass --skip-tokenizer-check."
        )
    if found.unknown > _NOTABLE_UNKNOWN:
        warn(f"{found.unknown:.0%} of the texts' characters are unknown to {model.name}. {remedy}.")


def _unknown_share(tokenizer: Any, texts: list[str]) -> float:
    """Count characters and not tokens, since one unknown token can stand for a whole sentence of Thai."""
    characters = sum(len(word) for text in texts for word in text.split())
    if not characters or not tokenizer.is_fast:  # Only a fast tokenizer gives offsets.
        return 0.0
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    unknown_id = tokenizer.unk_token_id
    unknown = 0
    for text, ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        pieces = [text[start:end].strip() for id_, (start, end) in zip(ids, offsets, strict=True) if id_ == unknown_id]
        unknown += sum(map(len, pieces))
    return unknown / characters


def _split_share(tokenizer: Any, texts: list[str]) -> float:
    words = [word.lower() for text in texts for word in _WORD.findall(text)]
    is_english = len(tokenizer) < _SMALLEST_MULTILINGUAL_VOCABULARY and not _split_words(tokenizer, _ENGLISH_WORDS)
    if not is_english or len(words) < _FEWEST_WORDS:
        return 0.0
    split = _split_words(tokenizer, list(set(words)))
    return sum(word in split for word in words) / len(words)


def _split_words(tokenizer: Any, words: Sequence[str]) -> set[str]:
    """Return those of the words that are not one known token each, as they would stand inside a sentence."""
    encoded = tokenizer([f" {word}" for word in words], add_special_tokens=False, verbose=False)["input_ids"]
    return {word for word, ids in zip(words, encoded, strict=True) if len(ids) > 1 or tokenizer.unk_token_id in ids}
