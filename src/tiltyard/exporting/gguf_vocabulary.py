"""Write a tokenizer, its chat template and its stop tokens as GGUF metadata.

llama.cpp does not read a tokenizer's rules for splitting text into words (its pre-tokenizer). It has its own, by name,
and a wrong name gives other tokens with no error. So the rules are matched exactly, and any others are refused.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, require

# The regular expressions by which known tokenizers split text. They are compared as text, and never run.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4O_SPLIT = [
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    _WHITESPACE,
]
_LLAMA3_SPLIT = [_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE]
_QWEN2_SPLIT = [_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE]
_QWEN35_SPLIT = [
    _CONTRACTION,
    _BEFORE_WORD + r"[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _WHITESPACE,
]
# llama.cpp's name for each pre-tokenizer, by the steps that `_splitting_steps` finds.
_PRE_TOKENIZERS = {
    ("|".join(_GPT4O_SPLIT),): "gpt-4o",
    ("gpt-2",): "gpt-2",
    ("each digit", "gpt-2"): "smollm",
    ("|".join(_LLAMA3_SPLIT),): "llama-bpe",
    ("|".join(_QWEN2_SPLIT),): "qwen2",
    ("|".join(_QWEN35_SPLIT),): "qwen35",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "\u2581"


@dataclass
class PromptFormat:
    """How a model was prompted and stopped in training, which a server must repeat."""

    tokenizer: Any
    template: str | None
    """The chat template, or None for a model that only continues text."""
    stop_ids: list[int]
    example_ids: list[int]
    """The tokens of a short prompt, which show how a prompt begins."""
    generation_config: dict[str, Any]

    @property
    def adds_bos(self) -> bool:
        """Whether a server should put BOS before a prompt.

        Servers add it by a flag of their own, which must be off if the template never wrote one.
        """
        bos_id = self.tokenizer.bos_token_id
        if bos_id is None:
            return False
        return bool(self.example_ids[0] == bos_id and self.tokenizer.encode("a")[0] == bos_id)

    @property
    def sampling(self) -> dict[str, float]:
        """The settings that the model's generation config recommends, if it samples."""
        config = self.generation_config
        if not config.get("do_sample"):
            return {}
        return {name: config[name] for name in ("temperature", "top_k", "top_p") if config.get(name) is not None}


def add_vocabulary(writer: Any, prompt_format: PromptFormat, vocab_size: int) -> None:
    """Add the tokenizer to a GGUF writer. `vocab_size` is the number of rows in the model's embeddings."""
    tokenizer = prompt_format.tokenizer
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    is_sentencepiece = bool(definition["model"].get("byte_fallback"))
    pre_tokenizer = "default" if is_sentencepiece else _PRE_TOKENIZERS.get(_splitting_steps(definition))
    if definition["model"]["type"] != "BPE" or not pre_tokenizer:
        raise TiltyardError(
            "--gguf knows SentencePiece BPE, and the byte-level tokenizers of GPT-2, SmolLM, Llama 3, Phi-4 and "
            "Qwen. This one splits text in another way. Export without --gguf."
        )
    if pre_tokenizer == "gpt-4o":
        warn("llama.cpp may split words with combining marks, as in Hindi, otherwise than this tokenizer does.")

    token_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    # An embedding is often padded past the last token.
    tokens = [token_by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(vocab_size)]
    added_tokens = tokenizer.added_tokens_decoder
    types = require("gguf", "gguf").TokenType

    def token_type(token_id: int) -> Any:
        if token_id in added_tokens:
            is_control = added_tokens[token_id].special or token_id in prompt_format.stop_ids
            return types.CONTROL if is_control else types.USER_DEFINED
        if token_id not in token_by_id:
            return types.UNUSED
        if is_sentencepiece and _BYTE_TOKEN.fullmatch(token_by_id[token_id]):
            return types.BYTE
        return types.NORMAL

    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([token_type(token_id) for token_id in range(vocab_size)])
    merges = definition["model"]["merges"]
    if is_sentencepiece:
        writer.add_token_scores(_scores_from_merges(tokens, merges))
        writer.add_add_space_prefix(_adds_space_prefix(prompt_format))
    else:
        writer.add_token_merges([f"{left} {right}" for left, right in merges])

    _add_special_tokens(writer, prompt_format)
    if prompt_format.template:
        writer.add_chat_template(prompt_format.template)
    for name, value in prompt_format.sampling.items():
        gguf_name = "temp" if name == "temperature" else name
        getattr(writer, f"add_sampling_{gguf_name}")(value)


def _splitting_steps(definition: dict[str, Any]) -> tuple[str, ...]:
    """Return the steps by which a tokenizer.json cuts text into words.

    Normalising is a step too, unless it is to NFC, which most text is in.
    """
    normalizer = definition["normalizer"] or {"type": "NFC"}
    normalizers = normalizer.get("normalizers", [normalizer])
    steps = [step["type"] for step in normalizers if step["type"] != "NFC"]

    pre_tokenizer = definition["pre_tokenizer"] or {"type": ""}
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step["use_regex"]:
                steps.append("gpt-2")
        elif step["type"] == "Split":
            steps.append(step["pattern"].get("Regex"))
        elif step.get("individual_digits"):
            steps.append("each digit")
        else:
            steps.append(step["type"])
    return tuple(steps)


def _scores_from_merges(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return a SentencePiece score for each token: minus the rank of the first merge that makes it.

    llama.cpp joins the pair that makes the highest-scoring piece, so it then follows the order of the merges.
    """
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space_prefix(prompt_format: PromptFormat) -> bool:
    """Return whether llama.cpp should put a space before text.

    It puts one both at the start and after every special token, or at neither. Where the tokenizer treats the two
    differently, the way that a prompt begins decides.
    """
    tokenizer = prompt_format.tokenizer

    def gets_space(text: str) -> bool:
        return _SENTENCEPIECE_SPACE in "".join(tokenizer.tokenize(text))

    at_start = gets_space("a")
    after_special = gets_space(tokenizer.eos_token + "a")
    if at_start != after_special:
        warn("llama.cpp cannot space text as this tokenizer does, so one token at a turn's edge may differ.")
    begins_with_special = prompt_format.template and prompt_format.example_ids[0] in tokenizer.added_tokens_decoder
    return after_special if begins_with_special else at_start


def _add_special_tokens(writer: Any, prompt_format: PromptFormat) -> None:
    """Add BOS, and as many stop tokens as GGUF has keys for: the end of a sequence, of a turn and of a message."""
    tokenizer = prompt_format.tokenizer
    eos_id = tokenizer.eos_token_id
    # A token that is left unnamed gets llama.cpp's default id, which means something else here.
    writer.add_bos_token_id(eos_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(eos_id)
    writer.add_add_bos_token(prompt_format.adds_bos)

    other_stops = [token_id for token_id in prompt_format.stop_ids if token_id != eos_id]
    if len(other_stops) > 0:
        writer.add_eot_token_id(other_stops[0])
    if len(other_stops) > 1:
        writer.add_eom_token_id(other_stops[1])
    if len(other_stops) > 2:
        left_out = tokenizer.convert_ids_to_tokens(other_stops[2:])
        warn(f"GGUF holds three stop tokens, so pass {left_out} to llama.cpp.")
