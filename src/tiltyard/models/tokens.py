"""Tokens whose rows in the embeddings and the head must train, though LoRA leaves those matrices frozen.

They are the tokens that the user adds, and a terminator that the base model never learnt.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tiltyard.core.errors import TiltyardError
from tiltyard.models.adapters import resize_embeddings

# Reserved tokens' rows differ by no more than this share of a usual row's norm. Learnt ones differ by far more.
_UNTRAINED_DISTANCE = 0.05
# The head is compared a block of rows at a time, so that no fp32 copy of all of it is made.
_BLOCK_ROWS = 4096


def add_tokens(tokenizer: Any, listed: str) -> dict[int, list[int]]:
    """Add the words of `--add-tokens` to a tokenizer. Returns each one's id, with the ids that encoded it before."""
    words = list(dict.fromkeys(listed.replace(",", " ").split()))
    pieces = [tokenizer.encode(word, add_special_tokens=False) for word in words]
    already_added = tokenizer.get_added_vocab()
    ordinary_tokens = tokenizer.get_vocab().keys() - already_added.keys()
    # An added token is cut out of any text before the rest is encoded, so an ordinary one would split longer words.
    if clashes := ordinary_tokens.intersection(words):
        raise TiltyardError(f"--add-tokens: the model already has the token {min(clashes)!r}. Leave it out.")
    tokenizer.add_tokens([word for word in words if word not in already_added])
    return dict(zip(tokenizer.convert_tokens_to_ids(words), pieces, strict=True))


@torch.no_grad()
def initialise_rows(network: Any, added: dict[int, list[int]]) -> None:
    """Give each token that `add_tokens` returned a row, which starts as the mean of the rows of its former pieces."""
    rows = max([network.config.get_text_config().vocab_size, *(token + 1 for token in added)])
    resize_embeddings(network, rows)
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        for token, pieces in added.items():
            module.weight[token] = module.weight[pieces].float().mean(0)


@torch.no_grad()
def is_untrained(network: Any, token: int) -> bool:
    """Return whether a token's row in the head is nearly another's, so that no layer below can learn to prefer it."""
    head = network.get_output_embeddings().weight
    distances = torch.cat([(block.float() - head[token]).norm(dim=1) for block in head.split(_BLOCK_ROWS)])
    is_near = distances <= _UNTRAINED_DISTANCE * head.norm(dim=1).median()
    return int(is_near.sum()) > 1  # One of them is the token itself.


def trainable_token_indices(network: Any, tokens: Sequence[int]) -> list[int] | dict[str, list[int]]:
    """Return PEFT's setting of that name. Where the head is tied to the embeddings, PEFT ties their rows by itself."""
    embedding = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if embedding.weight is head.weight:
        return sorted(tokens)
    return {name: sorted(tokens) for name, module in network.named_modules() if module in (embedding, head)}
