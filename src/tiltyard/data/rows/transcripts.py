"""Conversations that were already written out as text, in a common chat template or as `Human:` and `Assistant:`."""

import re

from tiltyard.data.rows.messages import ROLES
from tiltyard.data.rows.row import Message

_BOS = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)*\s*")
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "</s>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# What opens a turn in ChatML, Llama 3, Gemma, Phi and Zephyr, DeepSeek, and Mistral and Llama 2.
_OPENERS = [
    re.compile(pattern)
    for pattern in (
        r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\s*$)",
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}",
        r"<start_of_turn>(\w+)(?:\n|\s*$)",
        r"<\|(system|user|assistant)\|>\n?",
        r"<\uff5c(User|Assistant)\uff5c>",
        r"(?:<s> ?)?\[(/?INST)\] ?",
    )
]
_SPEAKERS = ROLES | {"inst": "user", "/inst": "assistant"}
_LLAMA_SYSTEM = re.compile(r"<<SYS>>\n(.*?)\n<</SYS>>\s*(.*)", re.DOTALL)
_FIRST_SPEAKER = re.compile(r"\s*(### ?|)(?:Human|User|System):", re.IGNORECASE)


def untemplated(text: str) -> list[Message] | None:
    """The messages of a text that starts with a template's own marker. An answer that is only asked for is none."""
    text = _BOS.sub("", text, count=1)
    opener = next((opener for opener in _OPENERS if opener.match(text)), None)
    messages = _turns(opener, text) if opener else None
    if not messages or (len(messages) == 1 and without_terminator(text) == text):  # A marker alone is only a word.
        return None
    for message in messages:
        said = without_terminator(message["content"])
        message["content"] = said.rstrip() if opener is _OPENERS[-1] else said
    if both := _LLAMA_SYSTEM.fullmatch(messages[0]["content"]):
        messages[:1] = [{"role": "system", "content": both[1]}, {"role": "user", "content": both[2]}]
    asking = len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1]["content"].strip()
    return messages[:-1] if asking else messages


def from_transcript(text: str) -> list[Message] | None:
    """The messages of a text such as "\\n\\nHuman: ...\\n\\nAssistant: ...", if it has both speakers."""
    if not (first := _FIRST_SPEAKER.match(text)):
        return None
    # A line inside a message may start with a speaker's name too, so only the transcript's own spelling counts.
    mark, lower = first[1], text.lower()
    gap, asker = "\n\n" if f"\n\n{mark}assistant:" in lower else "\n", "human" if f"{mark}human:" in lower else "user"
    opener = re.compile(rf"(?:\A|{gap}){mark}({asker}|assistant|(?<![\s\S]{{{len(mark) + 1}}})system):[ \n]?", re.I)
    messages = _turns(opener, text.lstrip()) if opener.match(text.lstrip()) else None
    return messages if messages and any(message["role"] == "assistant" for message in messages) else None


def without_terminator(text: str) -> str:
    """The renderer ends every turn itself. `</s>` after `<s>` is HTML."""
    while (end := next((end for end in _ENDS if text.rstrip().endswith(end)), None)) and not (
        end == "</s>" and "<s>" in text
    ):
        text = text.rstrip().removesuffix(end)
    return text


def _turns(opener: re.Pattern[str], text: str) -> list[Message] | None:
    _, *pieces = opener.split(text)
    speakers = [speaker.lower() for speaker in pieces[::2]]
    if not set(speakers) <= _SPEAKERS.keys():
        return None
    return [{"role": _SPEAKERS[who], "content": said} for who, said in zip(speakers, pieces[1::2], strict=True)]
