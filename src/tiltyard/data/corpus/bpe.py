"""Train a byte-level BPE tokenizer. It can encode any text, so no character is ever unknown."""

import math
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_OF_TEXT = "<|endoftext|>"
"""The tokenizer's one special token, which ends a document."""
MIN_VOCABULARY = 512
"""The fewest tokens in a vocabulary."""
MAX_VOCABULARY = 32_000
"""The most tokens in a vocabulary whose size is chosen from the corpus."""
_VOCABULARY_MULTIPLE = 256
# The trainer's time grows with the square of a word's length, so no word may be longer than this.
_PIECE_CHARS = 2048


def vocabulary_for(corpus_bytes: int) -> int:
    """Return the size of vocabulary that suits a corpus: 2,048 tokens for a megabyte, and the most from 256 megabytes.

    A token needs many uses to be learnt, so a small corpus gets a small vocabulary.
    """
    size = round(2 * math.sqrt(corpus_bytes) / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    return max(MIN_VOCABULARY, min(MAX_VOCABULARY, size))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """Return a tokenizer of `size` tokens that is trained on `texts`, or of fewer if they have few distinct words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_training_pieces(texts), trainer)
    return tokenizer


def _training_pieces(texts: Iterable[str]) -> Iterator[str]:
    """Yield the texts in short pieces. `END_OF_TEXT` is left out, or the trainer would learn merges that spell it."""
    for text in texts:
        for document in text.split(END_OF_TEXT):
            for start in range(0, len(document), _PIECE_CHARS):
                yield document[start : start + _PIECE_CHARS]
