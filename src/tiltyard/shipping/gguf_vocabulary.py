"""A tokenizer, its chat template and its stop tokens, as GGUF metadata.

llama.cpp does not read a tokenizer's rules for splitting text. It has its own, by name, and a wrong name gives other
tokens with no error. So the rules are matched exactly, and any others are refused.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, require

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}%s| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = "".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{upper}{_LOWER}{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    for upper, lower in ("*+", "+*")
)
_SPLITTERS = {
    (_CASED + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",): "gpt-4o",
    ("gpt-2",): "gpt-2",
    ("each digit", "gpt-2"): "smollm",
    (_WORDS % (r"\p{L}", "{1,3}", r"\p{L}"),): "llama-bpe",
    (_WORDS % (r"\p{L}", "", r"\p{L}"),): "qwen2",
    (_WORDS % (r"[\p{L}\p{M}]", "", r"\p{L}\p{M}"),): "qwen35",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass
class Serving:
    """What training showed the model, and so what a server must show it."""

    tokenizer: Any
    template: str | None
    stop_ids: list[int]
    opening: list[int]
    """The tokens of a short prompt."""
    generation: dict[str, Any]

    @property
    def adds_bos(self) -> bool:
        """Servers add BOS by a flag of their own, which must be off if the template never wrote one."""
        bos = self.tokenizer.bos_token_id
        return bos is not None and self.opening[0] == bos == self.tokenizer.encode("a")[0]

    @property
    def sampling(self) -> dict[str, float]:
        """The settings that the model's generation config recommends, if it samples."""
        own = self.generation if self.generation.get("do_sample") else {}
        return {name: own[name] for name in ("temperature", "top_k", "top_p") if own.get(name) is not None}


def add_vocabulary(writer: Any, serving: Serving, size: int) -> None:
    tokenizer, kinds = serving.tokenizer, require("gguf", "gguf").TokenType
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    names, added = {at: name for name, at in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    # An embedding is often padded past the last token.
    tokens = [names.get(at, f"[PAD{at}]") for at in range(size)]
    pieces = bool(rules["model"].get("byte_fallback"))
    splitter = "default" if pieces else _SPLITTERS.get(_splitting(rules))
    if rules["model"]["type"] != "BPE" or not splitter:
        raise TiltyardError(
            "--gguf knows SentencePiece BPE, and the byte-level tokenizers of GPT-2, SmolLM, Llama 3, Phi-4 and "
            "Qwen. This one splits text in another way. Export without --gguf."
        )
    if splitter == "gpt-4o":
        warn("llama.cpp may split words with combining marks, as in Hindi, otherwise than this tokenizer does.")

    def kind(at: int) -> Any:
        if at in added:
            return kinds.CONTROL if added[at].special or at in serving.stop_ids else kinds.USER_DEFINED
        return (
            kinds.UNUSED if at not in names else kinds.BYTE if pieces and _BYTE.fullmatch(names[at]) else kinds.NORMAL
        )

    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([kind(at) for at in range(size)])
    merges = rules["model"]["merges"]
    if pieces:  # llama.cpp joins the pair that makes the highest-scoring piece.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_space_prefix(serving))
    else:
        writer.add_token_merges([f"{left} {right}" for left, right in merges])
    _add_markers(writer, serving)


def _splitting(rules: dict[str, Any]) -> tuple[str, ...]:
    """The steps that cut text into words. Normalising is a step too, unless it is NFC, which most text is in."""
    first, normalizer = rules["pre_tokenizer"] or {"type": ""}, rules["normalizer"] or {"type": "NFC"}
    steps = [step["type"] for step in normalizer.get("normalizers", [normalizer]) if step["type"] != "NFC"]
    for step in first.get("pretokenizers", [first]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            steps += ["gpt-2"] * step["use_regex"]
        elif step["type"] == "Split":
            steps.append(step["pattern"].get("Regex"))
        else:
            steps.append("each digit" if step.get("individual_digits") else step["type"])
    return tuple(steps)


def _space_prefix(serving: Serving) -> bool:
    """llama.cpp puts a space both at the start and after every special token, or at neither."""
    tokenizer = serving.tokenizer
    at_start, after_special = (
        "\u2581" in "".join(tokenizer.tokenize(before + "a")) for before in ("", tokenizer.eos_token)
    )
    if at_start != after_special:
        warn("llama.cpp cannot space text as this tokenizer does, so one token at a turn's edge may differ.")
    return after_special if serving.template and serving.opening[0] in tokenizer.added_tokens_decoder else at_start


def _add_markers(writer: Any, serving: Serving) -> None:
    tokenizer, end = serving.tokenizer, serving.tokenizer.eos_token_id
    # A token that is left unnamed gets llama.cpp's default id, which means something else here.
    writer.add_bos_token_id(end if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(serving.adds_bos)
    others = [at for at in serving.stop_ids if at != end]
    for add, at in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(at)
    if others[2:]:
        warn(f"GGUF holds three stop tokens, so pass {tokenizer.convert_ids_to_tokens(others[2:])} to llama.cpp.")
    if serving.template:
        writer.add_chat_template(serving.template)
    for name, value in serving.sampling.items():
        getattr(writer, f"add_sampling_{name.replace('temperature', 'temp')}")(value)
