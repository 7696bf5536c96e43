"""Read a turn as the competition's checks do: by patterns in its text, prose included, and not as a shell would.

Their quirks are kept, since a closer reading would pass turns that the competition fails. The competition strips
reasoning in two ways: `judge_view` is that of its duel's judge, and `gate_view` that of its sanity chain.
"""

import re
from collections.abc import Iterator

_FENCE = "```"
_CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
_THINK_TAG = re.compile(r"<\s*+(/?)\s*+think\s*+>", re.IGNORECASE)
_BLOCK_OR_TAG = re.compile(rf"({_CODE_BLOCK.pattern}|<\s*+/?\s*+think\s*+>)", re.DOTALL | re.IGNORECASE)
_SHELL_START = re.compile(r"```(?:sh|shell|bash)[ \t]*\n", re.IGNORECASE)
_ACTION_START = re.compile(r"```(?:sh|shell|bash)\s*\n", re.IGNORECASE)
_LOOP_RULE_START = re.compile(r"```(?:sh|bash|)\s*\n")
_EDIT_WORDS = ("sed -i", "cat >", "tee ", "git apply", "applypatch", "str_replace")
_EDIT_HEREDOC = r"<<\s*+'?(?:PATCH|(?:PY)?EOF)"
_EDIT = re.compile("|".join([*(rf"\b{word}" for word in _EDIT_WORDS), _EDIT_HEREDOC]), re.IGNORECASE)
_SED = re.compile("sed -i", re.IGNORECASE)
_PATH_OR_END = re.compile(r"""\s["']?(?P<path>[\w-]++(?:/[\w-]++(?=/))*+/[\w.-]+\.\w+)|[\n|;&]""")


def outside_blocks(text: str) -> str:
    """Return the text with a space in place of each code block."""
    return _CODE_BLOCK.sub(" ", text)


def judge_view(text: str) -> str:
    """Return a turn without its reasoning, as the competition's judge reads it.

    A think tag inside a code block is text, and reasoning that holds `THOUGHT:` stays.
    """
    kept: list[str] = []
    reasoning_start = None
    seen_unpaired_close = False
    for piece in _BLOCK_OR_TAG.split(text):
        tag = _THINK_TAG.fullmatch(piece)
        if not tag:
            kept.append(piece)
        elif tag[1] != "/":
            if reasoning_start is None:
                reasoning_start = len(kept)
        elif reasoning_start is not None:
            del kept[reasoning_start:]
            reasoning_start = None
        elif not seen_unpaired_close:
            # The prompt wrote the opening tag, so all the text so far is reasoning.
            seen_unpaired_close = True
            if "THOUGHT:" not in outside_blocks("".join(kept)):
                kept = []
    # Reasoning that is never closed stays only if it holds a command.
    if reasoning_start is not None and not _SHELL_START.search("".join(kept[reasoning_start:])):
        del kept[reasoning_start:]
    return "".join(kept).strip()


def gate_view(text: str) -> str | None:
    """Return a turn as the competition's gate reads it: all that follows the last `</think>`.

    The result is None if a `<think>` remains there, which fails the turn. A think tag inside a code block is text.
    """
    kept: list[str] = []
    unclosed = False
    for piece in _BLOCK_OR_TAG.split(text):
        tag = _THINK_TAG.fullmatch(piece)
        if not tag:
            kept.append(piece)
        elif tag[1] == "/":
            kept = []
            unclosed = False
        else:
            unclosed = True
    return None if unclosed else "".join(kept).strip()


def shell_blocks(visible: str) -> list[str]:
    """Return the blocks tagged bash, sh or shell. Only the first of them can submit."""
    return list(_blocks(visible, _SHELL_START))


def action_blocks(visible: str) -> list[str]:
    """Return the shell blocks with any line end. The gate takes these for commands, as does the duel's loop rule."""
    return list(_blocks(visible, _ACTION_START))


def loop_rule_blocks(visible: str) -> list[str]:
    """Return what the chain's loop rule counts. It takes the end of a block in another language for a block's start."""
    return list(_blocks(visible, _LOOP_RULE_START))


def mentions_edit(visible: str) -> bool:
    """Return whether the text holds any of the words that the competition counts as an edit."""
    return bool(_EDIT.search(visible))


def sed_mentions(visible: str) -> Iterator[str]:
    """Yield the first word like `folder/name.ext` after each `sed -i`, even one in its script or in prose."""
    position = 0
    while sed := _SED.search(visible, position):
        following = _PATH_OR_END.search(visible, sed.end())
        if not following:
            return
        position = following.end()
        if following["path"]:
            yield following["path"]


def _blocks(text: str, start_pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield the text from each match of the pattern to the next fence, with its whitespace collapsed."""
    position = 0
    while start := start_pattern.search(text, position):
        end = text.find(_FENCE, start.end())
        if end < 0:
            return
        position = end + len(_FENCE)
        yield " ".join(text[start.end() : end].split())
