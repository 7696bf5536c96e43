"""Tokens whose own rows must train: those that the user adds, and a terminator that the model never learnt."""

from collections.abc import Sequence
from typing import Any

import torch

from tiltyard.core.errors import TiltyardError
from tiltyard.models.adapters import resize

# Reserved tokens' rows differ by no more than this share of a usual row's length. Learnt ones differ by far more.
_ALIKE = 0.05


def add_tokens(tokenizer: Any, listed: str) -> dict[int, list[int]]:
    """Returns each token's id, with the ids that spelt it before."""
    words = list(dict.fromkeys(listed.replace(",", " ").split()))
    pieces = [tokenizer.encode(word, add_special_tokens=False) for word in words]
    # An added token is cut out of any text before the rest is encoded, so a known one would split longer words.
    if known := sorted({*words} & tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()):
        raise TiltyardError(f"--add-tokens: the model already has the token {known[0]!r}. Leave it out.")
    tokenizer.add_tokens([word for word in words if word not in tokenizer.get_added_vocab()])
    return dict(zip(tokenizer.convert_tokens_to_ids(words), pieces, strict=True))


@torch.no_grad()
def start_rows(network: Any, tokens: dict[int, list[int]]) -> None:
    """A token begins as the mean of the pieces that spelt it."""
    resize(network, max([network.config.get_text_config().vocab_size, *(token + 1 for token in tokens)]))
    for end in (network.get_input_embeddings(), network.get_output_embeddings()):
        for token, pieces in tokens.items():
            end.weight[token] = end.weight[pieces].float().mean(0)


@torch.no_grad()
def has_twin(network: Any, token: int) -> bool:
    """Whether the head cannot tell this token from another, whatever the layers below it learn."""
    head = network.get_output_embeddings().weight
    gaps = torch.cat([(block.float() - head[token]).norm(dim=1) for block in head.split(4096)])
    return int((gaps <= _ALIKE * head.norm(dim=1).median()).sum()) > 1


def trainable_rows(network: Any, tokens: Sequence[int]) -> list[int] | dict[str, list[int]]:
    """As PEFT takes them. It ties the head's rows to the embeddings' itself, where the model does."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if ends[0].weight is ends[1].weight:
        return sorted(tokens)
    return {name: sorted(tokens) for name, module in network.named_modules() if module in ends}
