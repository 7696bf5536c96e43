"""How a sample is told to submit.

The agent submits with `echo`, a marker and a tail, such as `echo DONE && cat patch.txt`. Each sample draws its marker
and tail, and its instructions are rewritten to match, so a model must read the command and cannot memorise it.
"""

import hashlib
import random
import re
from dataclasses import dataclass
from typing import Literal

from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import PATCH_FILE
from tiltyard.agent.turns.protocol import bash, collapse_whitespace, opening_length
from tiltyard.data.rows.row import Message

RewriteMode = Literal["replaced", "replaced_command_only", "added", "failed", "original"]
_SUBMISSION_HEADING = re.compile(
    r"#{1,6}[ \t]*(submission|submitting|submit your work|final submission)\b", re.IGNORECASE
)
# A fenced block or inline code, each as its opening, its code and its closing.
_CODE = re.compile(r"(```\w*\n)(.*?)(\n?```)|(`)([^`\n]+)(`)", re.DOTALL)


@dataclass(frozen=True)
class Contract:
    """The way that one sample must submit. Stored hashes hold the names of this class and its fields."""

    marker: str
    command: str
    """Empty where a prompt that was left alone states no single command."""
    mode: RewriteMode = "added"
    """How the prompt came to state it."""

    @property
    def needs_patch(self) -> bool:
        """Whether the command prints a patch file, which the agent must write first."""
        return PATCH_FILE in self.command


def draw_contract(profile: Profile, salt: str, sample_id: str) -> Contract:
    """Draw a sample's marker and tail. The competition makes this very draw, so its seed and order may not change."""
    key = f"{salt}:{sample_id}"
    rng = random.Random(key)
    marker_name = rng.choice(sorted(profile.markers))
    tail_name = rng.choice(sorted(profile.tails))
    nonce = hashlib.sha256(key.encode()).hexdigest()[:8].upper()
    marker = profile.markers[marker_name].replace("{hash}", nonce)
    return Contract(marker, f"echo {marker}{profile.tails[tail_name]}")


def usual_contract(profile: Profile, mode: RewriteMode = "added") -> Contract:
    """Return the contract that recorded prompts usually state: the canonical marker, then a diff."""
    marker = profile.markers["canonical"]
    return Contract(marker, f"echo {marker}{profile.tails.get('gitdiff', '')}", mode)


def stated_contract(messages: list[Message], profile: Profile, mode: RewriteMode) -> Contract:
    """Return the contract that a prompt states as it was recorded."""
    marker = profile.markers["canonical"]
    opening = "\n".join(message["content"] for message in messages[: opening_length(messages)])
    commands = {collapse_whitespace(command) for command in re.findall(rf"echo {marker}\b(?: *&&[^\n`]*)?", opening)}
    return Contract(marker, commands.pop() if len(commands) == 1 else "", mode)


def instructions(contract: Contract) -> str:
    """Return the section of a prompt that says how to submit."""
    patch_step = ""
    if contract.needs_patch:
        patch_step = f"write `git diff > {PATCH_FILE}` and read that file, as two commands. Then "
    return f"## Submission\nOnce your edits are made, {patch_step}run exactly:\n\n{bash(contract.command)}"


def rewrite_instructions(messages: list[Message], wanted: Contract, profile: Profile) -> tuple[list[Message], Contract]:
    """Return the messages rewritten to ask for `wanted`, and the contract that they then state.

    Only the messages before the agent's first are touched. If rewriting fails, they come back as they were.
    """
    canonical = profile.markers["canonical"]
    length = opening_length(messages)
    texts = [message["content"] for message in messages[:length]]
    with_new_section = [_replace_section(text, instructions(wanted)) for text in texts]
    mode: RewriteMode
    if any(with_new_section):
        mode = "replaced"
        texts = [new or old for new, old in zip(with_new_section, texts, strict=True)]
    elif any(canonical in text for text in texts):
        mode = "replaced_command_only"
        texts = [_replace_command(text, canonical, wanted) for text in texts]
    else:
        mode = "added"
        user_indices = [index for index in range(length) if messages[index]["role"] == "user"]
        if user_indices:
            texts[user_indices[-1]] += f"\n\n{instructions(wanted)}"

    opening = "\n".join(texts)
    old_marker_remains = wanted.marker != canonical and canonical in opening
    if wanted.command not in opening or old_marker_remains:
        return messages, stated_contract(messages, profile, mode="failed")
    rewritten = [message | {"content": text} for message, text in zip(messages, texts, strict=False)]
    return rewritten + messages[length:], Contract(wanted.marker, wanted.command, mode)


def _replace_section(text: str, section: str) -> str | None:
    """Return the text with `section` in place of its section on submitting, or None if it has none.

    The last such heading is the harness's; an earlier one may belong to the issue.
    """
    lines = text.split("\n")
    headings = []
    in_code_block = False
    for index, line in enumerate(lines):
        if line.lstrip().startswith("```"):
            in_code_block = not in_code_block
        if _SUBMISSION_HEADING.match(line):
            in_code_block = False  # An issue's text may leave a block open.
            headings.append(index)
        elif not in_code_block and re.match(r"#{1,6}\s", line):
            headings.append(index)
    start = next((index for index in reversed(headings) if _SUBMISSION_HEADING.match(lines[index])), None)
    if start is None:
        return None
    end = next((index for index in headings if index > start), len(lines))
    # Blank lines and closing tags at the section's end belong to what surrounds it.
    while re.fullmatch(r"(</[\w-]+>)*", lines[end - 1].strip()):
        end -= 1
    return "\n".join([*lines[:start], section, *lines[end:]])


def _replace_command(text: str, canonical: str, wanted: Contract) -> str:
    """Return the text with the wanted command in all code that holds the canonical marker, and its marker in prose."""

    def replace_code(match: re.Match[str]) -> str:
        opening, code, closing = match.groups()[:3] if match[1] else match.groups()[3:]
        return f"{opening}{wanted.command}{closing}" if canonical in code else match[0]

    return _CODE.sub(replace_code, text).replace(canonical, wanted.marker)
