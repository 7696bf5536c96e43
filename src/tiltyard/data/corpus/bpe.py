"""A byte-level BPE tokenizer: it can spell any text, so no character is ever unknown."""

import math
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
SMALLEST, LARGEST = 512, 32_000


def vocabulary_for(corpus_bytes: int) -> int:
    """A token needs many uses to be learnt: 2,048 tokens for a megabyte of text, and the most from 256 megabytes."""
    return max(SMALLEST, min(LARGEST, round(2 * math.sqrt(corpus_bytes) / 256) * 256))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A text with few distinct words gives fewer tokens than `size`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((part for text in texts for part in _parts(text)), trainer)
    return tokenizer


def _parts(text: str, size: int = 2048) -> Iterable[str]:
    """The trainer would learn to spell END, and its time grows with the square of a word's length."""
    return (part[at : at + size] for part in text.split(END) for at in range(0, len(part), size))
