"""A turn as the competition's checks read it: by patterns in its text, prose included, and not as a shell would.

Their quirks are kept, since a closer reading would pass turns that the competition fails. The competition strips
reasoning in two ways: `screened` is that of its duel's judge, and `gate_view` that of its sanity chain.
"""

import re
from collections.abc import Iterator

_SPAN = re.compile(r"```.*?```", re.DOTALL)
_TAG = re.compile(r"<\s*+(/?)\s*+think\s*+>", re.IGNORECASE)
_PIECES = re.compile(rf"({_SPAN.pattern}|<\s*+/?\s*+think\s*+>)", re.DOTALL | re.IGNORECASE)
_SHELL_OPENS = re.compile(r"```(?:sh|shell|bash)[ \t]*\n", re.IGNORECASE)
_ACTION_OPENS = re.compile(r"```(?:sh|shell|bash)\s*\n", re.IGNORECASE)
_COUNTED_OPENS = re.compile(r"```(?:sh|bash|)\s*\n")
_EDIT_WORDS = ("sed -i", "cat >", "tee ", "git apply", "applypatch", "str_replace")
_EDIT = re.compile("|".join([*(rf"\b{word}" for word in _EDIT_WORDS), r"<<\s*+'?(?:PATCH|(?:PY)?EOF)"]), re.IGNORECASE)
_SED = re.compile("sed -i", re.IGNORECASE)
_PATH_OR_END = re.compile(r"""\s["']?(?P<path>[\w-]++(?:/[\w-]++(?=/))*+/[\w.-]+\.\w+)|[\n|;&]""")


def outside_blocks(text: str) -> str:
    return _SPAN.sub(" ", text)


def judge_view(text: str) -> str:
    """Return a turn without its reasoning, as the competition's judge reads it.

    A think tag inside a code block is text, and reasoning that holds `THOUGHT:` stays.
    """
    kept: list[str] = []
    opened, thinking = None, True
    for piece in _PIECES.split(text):
        if not (tag := _TAG.fullmatch(piece)):
            kept.append(piece)
        elif not tag[1]:
            opened = len(kept) if opened is None else opened
        elif opened is not None:
            del kept[opened:]
            opened = None
        elif thinking:
            kept, thinking = kept if "THOUGHT:" in outside_blocks("".join(kept)) else [], False
    if opened is not None and not _SHELL_OPENS.search("".join(kept[opened:])):
        del kept[opened:]
    return "".join(kept).strip()


def gate_view(text: str) -> str | None:
    """Return a turn as the competition's gate reads it: all that follows the last `</think>`.

    The result is None if a `<think>` remains there, which fails the turn. A think tag inside a code block is text.
    """
    kept: list[str] = []
    unclosed = False
    for piece in _PIECES.split(text):
        tag = _TAG.fullmatch(piece)
        if not tag:
            kept.append(piece)
        elif tag[1] == "/":
            kept = []
            unclosed = False
        else:
            unclosed = True
    return None if unclosed else "".join(kept).strip()


def shell_blocks(visible: str) -> list[str]:
    """Those tagged bash, sh or shell. Only the first of them can submit."""
    return list(_blocks(visible, _SHELL_OPENS))


def action_blocks(visible: str) -> list[str]:
    """The same with any line end. The gate takes any of these for a command, and the duel's loop rule counts them."""
    return list(_blocks(visible, _ACTION_OPENS))


def counted_blocks(visible: str) -> list[str]:
    """What the chain's loop rule counts. It takes the end of a block in another language for the start of a command."""
    return list(_blocks(visible, _COUNTED_OPENS))


def mentions_edit(visible: str) -> bool:
    return bool(_EDIT.search(visible))


def sed_mentions(visible: str) -> Iterator[str]:
    """After each `sed -i`, the command's first word like `folder/name.ext`, even one in its script or in prose."""
    at = 0
    while (sed := _SED.search(visible, at)) and (word := _PATH_OR_END.search(visible, sed.end())):
        at = word.end()
        if word["path"]:
            yield word["path"]


def _blocks(text: str, opens: re.Pattern[str]) -> Iterator[str]:
    at = 0
    while (opening := opens.search(text, at)) and (end := text.find("```", opening.end())) >= 0:
        at = end + 3
        yield " ".join(text[opening.end() : end].split())
