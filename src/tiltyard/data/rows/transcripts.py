"""Parse conversations that were already written out as text, in a chat template or as `Human:` and `Assistant:`.

They are read back as messages, so that the model's own chat template is applied once, and not on top of another.
"""

import re

from tiltyard.data.rows.messages import ROLES
from tiltyard.data.rows.row import Message

_START_TOKENS = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)*\s*")
_TERMINATORS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# The text that opens a turn in each template. Its one group is the speaker.
_INST_HEADER = re.compile(r"(?:<s> ?)?\[(/?INST)\] ?")  # Mistral and Llama 2.
_TURN_HEADERS = [
    re.compile(r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\s*$)"),  # ChatML.
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}"),  # Llama 3.
    re.compile(r"<start_of_turn>(\w+)(?:\n|\s*$)"),  # Gemma.
    re.compile(r"<\|(system|user|assistant)\|>\n?"),  # Phi and Zephyr.
    re.compile(r"<\uff5c(User|Assistant)\uff5c>"),  # DeepSeek.
    _INST_HEADER,
]
_ROLE_OF_SPEAKER = ROLES | {"inst": "user", "/inst": "assistant"}
# Llama 2 puts the system prompt inside the user's first turn.
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>\n(?P<system>.*?)\n<</SYS>>\s*(?P<user>.*)", re.DOTALL)
_FIRST_SPEAKER = re.compile(r"\s*(?P<prefix>### ?|)(?:Human|User|System):", re.IGNORECASE)


def parse_templated(text: str) -> list[Message] | None:
    """Return the messages of a text that starts with a chat template's turn header, or None for any other text."""
    text = _START_TOKENS.sub("", text, count=1)
    header = next((header for header in _TURN_HEADERS if header.match(text)), None)
    messages = _split_turns(text, header) if header else None
    if not messages:
        return None
    if len(messages) == 1 and without_terminator(text) == text:  # One header with no terminator is only a word.
        return None

    for message in messages:
        content = without_terminator(message["content"])
        # That template puts a space before its next header.
        message["content"] = content.rstrip() if header is _INST_HEADER else content
    if match := _LLAMA_2_SYSTEM.fullmatch(messages[0]["content"]):
        messages[:1] = [{"role": "system", "content": match["system"]}, {"role": "user", "content": match["user"]}]

    last = messages[-1]
    ends_in_generation_prompt = len(messages) > 1 and last["role"] == "assistant" and not last["content"].strip()
    return messages[:-1] if ends_in_generation_prompt else messages


def parse_transcript(text: str) -> list[Message] | None:
    r"""Return the messages of a text such as "\n\nHuman: ...\n\nAssistant: ...", or None unless both speak in it."""
    first_speaker = _FIRST_SPEAKER.match(text)
    if not first_speaker:
        return None

    # A line inside a message may start with a speaker's name too, so only the transcript's own spelling counts.
    prefix = first_speaker["prefix"]
    lower_text = text.lower()
    gap = "\n\n" if f"\n\n{prefix}assistant:" in lower_text else "\n"
    user = "human" if f"{prefix}human:" in lower_text else "user"
    opening_system = rf"(?<![\s\S]{{{len(prefix) + 1}}})system"  # Nothing but the prefix may come before it.
    header = re.compile(rf"(?:\A|{gap}){prefix}({user}|assistant|{opening_system}):[ \n]?", re.IGNORECASE)

    text = text.lstrip()
    messages = _split_turns(text, header) if header.match(text) else None
    if messages and any(message["role"] == "assistant" for message in messages):
        return messages
    return None


def without_terminator(text: str) -> str:
    """Return a text without the end-of-turn tokens at its end, since the renderer ends every turn itself."""
    while (stripped := text.rstrip()).endswith(_TERMINATORS):
        terminator = next(token for token in _TERMINATORS if stripped.endswith(token))
        if terminator == "</s>" and "<s>" in text:  # This is HTML's strikethrough.
            break
        text = stripped.removesuffix(terminator)
    return text


def _split_turns(text: str, header: re.Pattern[str]) -> list[Message] | None:
    """Return a message for each match of `header`, or None if one of them names an unknown speaker."""
    # Splitting gives the text before the first header, and then each speaker and its content in turn.
    pieces = header.split(text)
    speakers = [speaker.lower() for speaker in pieces[1::2]]
    contents = pieces[2::2]
    if not set(speakers) <= _ROLE_OF_SPEAKER.keys():
        return None
    return [
        {"role": _ROLE_OF_SPEAKER[speaker], "content": content}
        for speaker, content in zip(speakers, contents, strict=True)
    ]
