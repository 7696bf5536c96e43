"""How both releases told that two prompts are nearly the same. They ignored emoji, and most operators."""

import unicodedata

import regex

HAS_RELEASED_KEYS = "released-keys"
"""Among a lineage's prompts, this says that some of their hashes were made with `normalise_as_released`."""

_SIGNIFICANT_CHARACTERS = regex.compile(
    r"[\p{L}\p{M}\p{N}\p{Sm}\p{Sc}^]+|(?<=[\d)] ?)[-*/%](?= ?[\d(])|(?<=\d)[.,: ](?=\d)|(?<![\p{L}\d])-(?=\d)"
)


def normalise_as_released(text: str) -> str:
    """Return the form of a text from which their holdouts and lineages were made."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "".join(_SIGNIFICANT_CHARACTERS.findall(folded)).replace("\ufe0f", "") or folded
