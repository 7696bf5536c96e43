"""Initial weights with which a new Qwen3 learns quickly, and can copy from its context from the first step.

A transformer copies with two attention heads. The first writes each token's predecessor into its hidden state. The
second, an *induction head*, attends to the places whose predecessor is the present token, and predicts what stood
there. A small model does not find that pair within minutes, so it starts with it. They are ordinary weights, and train
as the others do. For that, the hidden state starts out in three parts:

    [ a constant | the token's code | ... | the previous token's code ]
"""

from typing import Any

import torch

# Large embeddings keep each token's code readable beside what the layers add.
_EMBEDDING_STD = 0.3
# The constant's size, as a share of an embedding's length.
_CONSTANT_SHARE = 0.4
# The final norm starts at this gain over the root of the width, so that the first logits are small.
_FINAL_GAIN = 4.5
# The previous token is found by this many of the fastest rotary frequencies.
_FAST_FREQUENCIES = 5
_QUERY_KEY_WEIGHT = 1.5
_VALUE_WEIGHT = 0.5
# Queries and keys are normalised, so it is their norms' gains that make attention sharp.
_PREVIOUS_TOKEN_GAIN = 2.2
_INDUCTION_GAIN = 1.5


@torch.no_grad()
def initialise(network: Any) -> None:
    """Set the weights of a new Qwen3. Every block adds nothing at first, but for the two heads that copy."""
    decoder = network.get_decoder()
    width = network.config.hidden_size
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    decoder.norm.weight.fill_(_FINAL_GAIN / width**0.5)

    code_size = min(network.config.head_dim, width // 2 - 1)
    token_code = torch.arange(1, 1 + code_size)
    previous_code = torch.arange(width - code_size, width)
    embeddings = decoder.embed_tokens.weight
    embeddings.mul_(_EMBEDDING_STD / network.config.initializer_range)
    embeddings[:, 0] = _CONSTANT_SHARE * _EMBEDDING_STD * width**0.5
    embeddings[:, previous_code] = 0

    first, second = (layer.self_attn for layer in decoder.layers[:2])
    _attend_to_previous_token(first, decoder.rotary_emb.inv_freq)
    _copy(first, source=token_code, target=previous_code, strength=1)
    _attend_by_match(second, query=token_code, key=previous_code)
    _copy(second, source=token_code, target=token_code, strength=0.5)


def _attend_to_previous_token(attention: Any, frequencies: torch.Tensor) -> None:
    """Give the first head a constant key, and the same query turned back by one position."""
    # Rotary embeddings turn each dimension of a head's first half together with its partner in the second.
    real = torch.arange(_FAST_FREQUENCIES)
    imaginary = real + attention.head_dim // 2
    angles = frequencies[:_FAST_FREQUENCIES]
    _clear_queries_and_keys(attention)
    attention.k_proj.weight[real, 0] = _QUERY_KEY_WEIGHT
    attention.q_proj.weight[real, 0] = _QUERY_KEY_WEIGHT * angles.cos()
    attention.q_proj.weight[imaginary, 0] = -_QUERY_KEY_WEIGHT * angles.sin()
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[torch.cat([real, imaginary])] = _PREVIOUS_TOKEN_GAIN


def _attend_by_match(attention: Any, query: torch.Tensor, key: torch.Tensor) -> None:
    """Make the first head attend to the states whose dimensions `key` equal the present state's dimensions `query`."""
    # The slower half of the rotary frequencies hardly turn within a row, so the match holds at any distance.
    half = attention.head_dim // 2
    real = torch.arange(half // 2, half)
    slow = torch.cat([real, real + half])[: len(query)]
    _clear_queries_and_keys(attention)
    attention.q_proj.weight[slow, query[: len(slow)]] = _QUERY_KEY_WEIGHT
    attention.k_proj.weight[slow, key[: len(slow)]] = _QUERY_KEY_WEIGHT
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[slow] = _INDUCTION_GAIN


def _clear_queries_and_keys(attention: Any) -> None:
    attention.q_proj.weight[: attention.head_dim] = 0
    attention.k_proj.weight[: attention.head_dim] = 0


def _copy(attention: Any, source: torch.Tensor, target: torch.Tensor, strength: float) -> None:
    """Make the first head add the attended state's dimensions `source` to the present state's dimensions `target`."""
    in_head = torch.arange(len(source))
    attention.v_proj.weight[: attention.head_dim] = 0
    attention.v_proj.weight[in_head, source] = _VALUE_WEIGHT
    attention.o_proj.weight[target, in_head] = strength * _EMBEDDING_STD / _VALUE_WEIGHT
