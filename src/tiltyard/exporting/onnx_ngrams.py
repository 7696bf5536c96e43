"""Write an n-gram model as an ONNX graph, which hashes a text as `models/ngrams.py` does.

The graph takes `characters`, the code points of one text or of a pair with a newline between. A model that is
combined with an encoder takes that text's `input_ids` and `attention_mask` too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tiltyard.exporting.onnx_familiarity import with_none_label
from tiltyard.exporting.onnx_graph import EncoderGraph, as_scores, trace
from tiltyard.models.ngrams import BUCKETS, HASH_BASE, HASH_PRIME, LONGEST_NGRAM, NgramLayer
from tiltyard.targets.familiarity import is_blank

_NEWLINE = ord("\n")
# Every code point from here on counts as content, so that a blank text can be told by a small table.
_LAST_BLANK_CHARACTER = 0x20000


def write_ngram_graph(layer: NgramLayer, config: dict[str, Any], encoder: EncoderGraph | None, path: Path) -> None:
    """Write the graph of a layer and of any encoder that it is combined with. Each of its outputs has one row."""
    inputs = {"characters": torch.tensor(list(map(ord, " one text \n another ")))}
    axes = {"characters": {0: "character"}}
    if encoder:
        inputs |= {"input_ids": torch.full((1, 7), 5), "attention_mask": torch.ones((1, 7), dtype=torch.long)}
        axes |= {"input_ids": {1: "token"}, "attention_mask": {1: "token"}}
    graph = _Graph(layer, config, encoder)
    trace(graph, inputs, graph.outputs, axes, path)


class _Graph(nn.Module):
    """What `NgramModel.marked_logits` computes, for one text."""

    features: Tensor
    idf: Tensor
    weight: Tensor
    bias: Tensor
    has_content: Tensor
    is_none_label: Tensor

    def __init__(self, layer: NgramLayer, config: dict[str, Any], encoder: EncoderGraph | None) -> None:
        super().__init__()
        self._config = config
        self._encoder = encoder
        flags_unfamiliar = "unfamiliar" in encoder.outputs if encoder else config.get("least_known_share") is not None
        self.outputs = ["logits", "scores", "unfamiliar"] if flags_unfamiliar else ["logits", "scores"]

        # The buckets that are not kept share a last feature that is made up for them, whose IDF is 0.
        self._unknown = len(layer.buckets)
        self._last_bucket = int(layer.buckets.max(initial=0)) + 1
        features = np.full(self._last_bucket + 1, self._unknown, np.int32)
        features[layer.buckets] = np.arange(len(layer.buckets))
        self.register_buffer("features", torch.from_numpy(features))
        self.register_buffer("idf", torch.from_numpy(np.pad(layer.idf, (0, 1))))
        self.register_buffer("weight", torch.from_numpy(np.pad(layer.weight, ((0, 1), (0, 0)))))
        self.register_buffer("bias", torch.tensor(layer.bias))

        has_content = [not is_blank(chr(code)) for code in range(_LAST_BLANK_CHARACTER)]
        self.register_buffer("has_content", torch.tensor([*has_content, True]))
        is_none_label = [label == config.get("none_label") for label in config["id2label"].values()]
        self.register_buffer("is_none_label", torch.tensor(is_none_label))

    def forward(self, characters: Tensor, *tokens: Tensor) -> tuple[Tensor, ...]:
        buckets, counts = _count_ngrams(characters)
        features = self.features[buckets.clamp(max=self._last_bucket)].long()
        values = (1 + counts.clamp(min=1).log()) * (counts > 0).float() * self.idf[features]
        values = values / values.square().sum().sqrt().clamp(min=1e-12)
        logits = values[None] @ self.weight[features] + self.bias

        unfamiliar: list[Tensor] = []
        if self._encoder:
            of_encoder, _, *unfamiliar = self._encoder(*tokens)
            logits = logits + self._config["encoder_share"] * of_encoder
        elif "unfamiliar" in self.outputs:
            known_share = (counts * (features != self._unknown).float()).sum() / counts.sum()
            is_blank_text = self.has_content[characters.clamp(max=_LAST_BLANK_CHARACTER)].long().sum() == 0
            unfamiliar = [(is_blank_text | (known_share < self._config["least_known_share"]))[None]]
        if unfamiliar:
            logits = with_none_label(logits, unfamiliar[0], self.is_none_label)
        return logits, as_scores(logits, self._config["problem_type"]), *unfamiliar


def _count_ngrams(characters: Tensor) -> tuple[Tensor, Tensor]:
    """Return hash buckets and the count of n-grams in each, which may be 0, as `count_ngrams` does.

    The buckets are in three blocks: for n-grams that both texts of a pair have, only the first, and only the second. A
    single text counts as both.
    """
    # Newlines after the end keep every n-gram within the tensor, and none that has one is counted.
    length = characters.shape[0]
    padded = torch.cat([characters, characters.new_full([LONGEST_NGRAM], _NEWLINE)])
    is_second = (characters == _NEWLINE).long().cumsum(0) > 0
    hashes = torch.zeros_like(characters)
    is_whole = torch.ones_like(characters).float()
    all_hashes = []
    all_whole = []
    for start in range(LONGEST_NGRAM):
        last = padded[start : start + length]
        hashes = (hashes * HASH_BASE + last + 1) % HASH_PRIME
        is_whole = is_whole * (last != _NEWLINE).float()
        all_hashes.append(hashes % BUCKETS)
        all_whole.append(is_whole)

    buckets, places = torch.unique(torch.cat(all_hashes), return_inverse=True)
    zeros = torch.zeros_like(buckets).float()
    both = zeros.scatter_add(0, places, torch.cat(all_whole))
    second = zeros.scatter_add(0, places, torch.cat([whole * is_second.float() for whole in all_whole]))
    first = both - second
    second = torch.where(is_second[-1], second, first)
    shared = torch.minimum(first, second)
    counts = torch.cat([shared, first - shared, second - shared])
    return torch.cat([buckets, buckets + BUCKETS, buckets + 2 * BUCKETS]), counts
