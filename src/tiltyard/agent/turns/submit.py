"""How a sample is told to submit: the draw of a marker and a tail, and the rewriting of its instructions."""

import hashlib
import random
import re
from dataclasses import dataclass
from typing import Literal

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import PATCH_FILE
from tiltyard.agent.turns.protocol import bash, collapse_whitespace, opening_length
from tiltyard.data.rows import Message

Mode = Literal["replaced", "replaced_command_only", "added", "failed", "original"]
_TITLE = re.compile(r"#{1,6}[ \t]*(submission|submitting|submit your work|final submission)\b", re.IGNORECASE)
_CODE = re.compile(r"(```\w*\n)(.*?)(\n?```)|(`)([^`\n]+)(`)", re.DOTALL)


@dataclass(frozen=True)
class Contract:
    """`command` is empty where a prompt that was left alone states no single one."""

    marker: str
    command: str
    mode: Mode = "added"

    @property
    def needs_patch(self) -> bool:
        return PATCH_FILE in self.command


def draw_contract(profile: Profile, salt: str, sample_id: str) -> Contract:
    """The competition makes this very draw, so neither its seed nor its order may change."""
    key = f"{salt}:{sample_id}"
    draw = random.Random(key)
    name, tail = draw.choice(sorted(profile.markers)), draw.choice(sorted(profile.tails))
    marker = profile.markers[name].replace("{hash}", hashlib.sha256(key.encode()).hexdigest()[:8].upper())
    return Contract(marker, f"echo {marker}{profile.tails[tail]}")


def usual_contract(profile: Profile, mode: Mode = "added") -> Contract:
    marker = profile.markers["canonical"]
    return Contract(marker, f"echo {marker}{profile.tails.get('gitdiff', '')}", mode)


def instructions(contract: Contract) -> str:
    first = f"write `git diff > {PATCH_FILE}` and read that file, as two commands. Then " * contract.needs_patch
    return f"## Submission\nOnce your edits are made, {first}run exactly:\n\n{bash(contract.command)}"


def rewrite_instructions(messages: list[Message], wanted: Contract, profile: Profile) -> tuple[list[Message], Contract]:
    """Only the messages before the agent's first are touched."""
    canonical, size = profile.markers["canonical"], opening_length(messages)
    texts = [message["content"] for message in messages[:size]]
    swapped = [_swap_section(text, instructions(wanted)) for text in texts]
    mode: Mode = "added"
    if any(swapped):
        mode, texts = "replaced", [new or old for new, old in zip(swapped, texts, strict=True)]
    elif any(canonical in text for text in texts):
        mode, texts = "replaced_command_only", [_swap_command(text, canonical, wanted) for text in texts]
    elif users := [at for at in range(size) if messages[at]["role"] == "user"]:
        texts[users[-1]] += f"\n\n{instructions(wanted)}"
    head = "\n".join(texts)
    if wanted.command not in head or (wanted.marker != canonical and canonical in head):
        return messages, as_stated(messages, profile, "failed")
    rewritten = [message | {"content": text} for message, text in zip(messages, texts, strict=False)]
    return rewritten + messages[size:], Contract(wanted.marker, wanted.command, mode)


def as_stated(messages: list[Message], profile: Profile, mode: Mode) -> Contract:
    marker = profile.markers["canonical"]
    head = "\n".join(message["content"] for message in messages[: opening_length(messages)])
    stated = {collapse_whitespace(command) for command in re.findall(rf"echo {marker}\b(?: *&&[^\n`]*)?", head)}
    return Contract(marker, stated.pop() if len(stated) == 1 else "", mode)


def _swap_section(text: str, section: str) -> str | None:
    """The last such heading is the harness's; an earlier one may belong to the issue."""
    lines, headings, fenced = text.split("\n"), [], False
    for at, line in enumerate(lines):
        fenced ^= line.lstrip().startswith("```")
        if _TITLE.match(line):
            fenced = False  # An issue's text may leave a block open.
        if _TITLE.match(line) or (not fenced and re.match(r"#{1,6}\s", line)):
            headings.append(at)
    start = next((at for at in reversed(headings) if _TITLE.match(lines[at])), None)
    if start is None:
        return None
    end = next((at for at in headings if at > start), len(lines))
    while re.fullmatch(r"(</[\w-]+>)*", lines[end - 1].strip()):
        end -= 1
    return "\n".join([*lines[:start], section, *lines[end:]])


def _swap_command(text: str, canonical: str, wanted: Contract) -> str:
    def swap(found: re.Match[str]) -> str:
        opening, code, closing = found.groups()[:3] if found[1] else found.groups()[3:]
        return f"{opening}{wanted.command}{closing}" if canonical in code else found[0]

    return _CODE.sub(swap, text).replace(canonical, wanted.marker)
