"""The shape of a turn: the agent's reasoning, prose and one bash block, then an observation in one of three formats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from tiltyard.agent.profile import Loop
from tiltyard.agent.turns.competition_parser import action_blocks, judge_view, outside_blocks, shell_blocks
from tiltyard.data.rows import Message

Format = Literal["returncode", "swe_agent", "openhands"]
FORMATS: tuple[Format, ...] = ("returncode", "swe_agent", "openhands")
TRUNCATED = "[MODEL_RESPONSE_TOKEN_LIMIT_EXCEEDED: this reply ran past its token limit and was discarded]"
NO_COMMAND = "Nothing ran: the reply held no bash block."
_FENCE = re.compile(r"```([\w+-]*)[ \t]*\r?\n(.*?)```", re.DOTALL)
_RETURNCODE = re.compile(r"<returncode>(-?\d{1,9})</returncode>\n<output>\n(.*)</output>", re.DOTALL)
_TRAILER = re.compile(r"^\[(?:The command completed|Command finished) with exit code (-?\d{1,9})\.?\]\n?", re.MULTILINE)


@dataclass(frozen=True)
class Turn:
    """An assistant's message. `reasoning` is None where there is no closed think block."""

    reasoning: str | None
    visible: str

    @classmethod
    def of(cls, text: str) -> "Turn":
        before, closed, after = text.partition("</think>")
        opened = text.lstrip().startswith("<think>")
        if closed and (opened or closed in outside_blocks(text)):
            return cls(before.strip().removeprefix("<think>").strip(), judge_view(closed + after))
        return cls(None, "" if opened else judge_view(text))

    @property
    def command(self) -> str:
        return first_bash_block(self.visible)


def code_blocks(text: str) -> list[tuple[str, str]]:
    """(tag, body) of each code block."""
    return [(tag.lower(), body.strip()) for tag, body in _FENCE.findall(text)]


def first_bash_block(text: str) -> str:
    blocks = code_blocks(text)
    return next((body for tags in (("bash", "sh"), ("",)) for tag, body in blocks if tag in tags), "")


def command_of(text: str) -> str:
    """What runs. A block inside the reasoning never does."""
    return Turn.of(text).command


def is_submission(text: str, command: str) -> bool:
    """Return whether a turn ends a duel's rollout or a repair. The gates apply `submits` to `gate_view` instead.

    It must submit both as we read it and as the judge does, whether the prompt or the model wrote `<think>`.
    """
    readings = (Turn.of(text).visible, judge_view(text.lstrip().removeprefix("<think>")), judge_view(text))
    return all(submits(visible, command) for visible in readings)


def submits(visible: str, command: str) -> bool:
    return bool(command) and shell_blocks(visible)[:1] == [collapse_whitespace(command)]


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def bash(command: str) -> str:
    return f"```bash\n{command}\n```"


def completion(reasoning: str, prose: str, command: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n{prose}\n\n{bash(command)}"


def assistant_texts(messages: Sequence[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "assistant"]


def opening_length(messages: Sequence[Message]) -> int:
    """How many messages stand before the agent's first."""
    return next((at for at, message in enumerate(messages) if message["role"] == "assistant"), len(messages))


def observation_format(messages: Sequence[Message], sample_id: str) -> Format:
    for message in messages[opening_length(messages) :]:
        if message["role"] in ("user", "tool") and (text := message["content"].lstrip()):
            if text.startswith("<returncode>"):
                return "returncode"
            return "swe_agent" if text.startswith("OBSERVATION:") else "openhands"
    return "returncode" if "mini-coder" in sample_id else "openhands"


def observation(format: Format, body: str, code: int = 0, trailer: bool = True) -> str:
    """OpenHands prints no trailer after viewing or creating a file."""
    lines = [body.rstrip("\n")] if body.strip() else []
    if format == "returncode":
        return "\n".join([f"<returncode>{code}</returncode>", "<output>", *lines, "</output>"])
    if format == "swe_agent":
        return "\n".join(["OBSERVATION:", *lines])
    ending = [f"[The command completed with exit code {code}.]", f"[Command finished with exit code {code}]"]
    return "\n".join(lines + ending if trailer or not lines else lines)


def output_of(text: str) -> str | None:
    """What a command printed, or None where it failed or its output was withheld."""
    if text.startswith("<returncode>"):
        found = _RETURNCODE.match(text)
        return found[2] if found and not int(found[1]) else None
    if any(int(code) for code in _TRAILER.findall(text)):
        return None
    return _TRAILER.sub("", text.removeprefix("OBSERVATION:").removeprefix("\n"))


def lacks_reasoning(turns: Sequence[str]) -> bool:
    """More than half of the turns close their reasoning without having any."""
    return 2 * sum(Turn.of(text).reasoning == "" for text in turns) > len(turns)


def loop_turn(turns: Sequence[str], rule: Loop) -> int | None:
    """The turn, from 1, by which the agent is going round in circles."""
    return loop_among([commands_in(Turn.of(text).visible) for text in turns], rule)


def commands_in(visible: str) -> list[str]:
    """Code that a turn only quotes is left out, or it would hide repeated commands."""
    return action_blocks(visible) or [
        collapse_whitespace(body) for tag, body in code_blocks(visible) if tag in ("bash", "sh", "")
    ]


def loop_among(turns: Sequence[list[str]], rule: Loop) -> int | None:
    """The same, given each turn's commands."""
    numbered = [(at, command) for at, commands in enumerate(turns, 1) for command in commands]
    for _, same in groupby(numbered, key=lambda pair: pair[1]):
        if len(run := list(same)) >= rule.in_a_row:
            return run[rule.in_a_row - 1][0]
    repeats = len(numbered) - len({command for _, command in numbered})
    return numbered[-1][0] if repeats and repeats >= rule.repeated_share * len(numbered) else None
