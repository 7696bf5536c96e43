"""The format of an agent's conversation, and how to read and write it.

A conversation opens with the system prompt and the task. Each of the agent's turns is then reasoning in think tags,
some prose, and one bash block. The command's output comes back as an observation, in one of three harnesses' formats.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from tiltyard.agent.profile import Loop
from tiltyard.agent.turns.competition_parser import action_blocks, judge_view, outside_blocks, shell_blocks
from tiltyard.data.rows.row import Message

Format = Literal["returncode", "swe_agent", "openhands"]
FORMATS: tuple[Format, ...] = ("returncode", "swe_agent", "openhands")
TRUNCATED = "[MODEL_RESPONSE_TOKEN_LIMIT_EXCEEDED: this reply ran past its token limit and was discarded]"
NO_COMMAND = "Nothing ran: the reply held no bash block."
NO_COMMAND_EXIT_CODE = 2
_CODE_BLOCK = re.compile(r"```([\w+-]*)[ \t]*\r?\n(.*?)```", re.DOTALL)
_RETURNCODE = re.compile(r"<returncode>(-?\d{1,9})</returncode>\n<output>\n(.*)</output>", re.DOTALL)
_TRAILER = re.compile(r"^\[(?:The command completed|Command finished) with exit code (-?\d{1,9})\.?\]\n?", re.MULTILINE)


@dataclass(frozen=True)
class Turn:
    """One of the agent's messages, split into its reasoning and the rest."""

    reasoning: str | None
    """None where there is no closed think block."""
    visible: str

    @classmethod
    def parse(cls, text: str) -> "Turn":
        """Split a message. The opening think tag may be missing, since some chat templates write it themselves."""
        before, closing_tag, after = text.partition("</think>")
        opened = text.lstrip().startswith("<think>")
        if closing_tag and (opened or closing_tag in outside_blocks(text)):
            reasoning = before.strip().removeprefix("<think>").strip()
            return cls(reasoning, visible=judge_view(closing_tag + after))
        return cls(reasoning=None, visible="" if opened else judge_view(text))

    @property
    def command(self) -> str:
        """The command that runs, or an empty string."""
        return first_bash_block(self.visible)


def code_blocks(text: str) -> list[tuple[str, str]]:
    """Return the language tag and the body of each fenced code block."""
    return [(tag.lower(), body.strip()) for tag, body in _CODE_BLOCK.findall(text)]


def first_bash_block(text: str) -> str:
    """Return the body of the first block tagged bash or sh, else of the first with no tag, else an empty string."""
    blocks = code_blocks(text)
    tagged = [body for tag, body in blocks if tag in ("bash", "sh")]
    candidates = tagged or [body for tag, body in blocks if not tag]
    return candidates[0] if candidates else ""


def command_of(text: str) -> str:
    """Return the command that a turn runs. A block inside the reasoning never runs."""
    return Turn.parse(text).command


def is_submission(text: str, command: str) -> bool:
    """Return whether a turn ends a duel's rollout or a repair. The gates apply `submits` to `gate_view` instead.

    It must submit both as we read it and as the judge does, whether the prompt or the model wrote `<think>`.
    """
    readings = (Turn.parse(text).visible, judge_view(text.lstrip().removeprefix("<think>")), judge_view(text))
    return all(submits(visible, command) for visible in readings)


def submits(visible: str, command: str) -> bool:
    """Return whether the first shell block is the submit command, whitespace aside."""
    return bool(command) and shell_blocks(visible)[:1] == [collapse_whitespace(command)]


def collapse_whitespace(text: str) -> str:
    """Return the text with single spaces between its words, which is how commands are compared."""
    return " ".join(text.split())


def bash(command: str) -> str:
    """Return a command as a bash block."""
    return f"```bash\n{command}\n```"


def completion(reasoning: str, prose: str, command: str) -> str:
    """Return a whole turn, in the form that a model is trained to write."""
    return f"<think>\n{reasoning}\n</think>\n\n{prose}\n\n{bash(command)}"


def assistant_texts(messages: Sequence[Message]) -> list[str]:
    """Return the text of each of the agent's turns."""
    return [message["content"] for message in messages if message["role"] == "assistant"]


def assistant_indices(messages: Sequence[Message]) -> list[int]:
    """Return the position of each of the agent's turns among the messages."""
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def opening_length(messages: Sequence[Message]) -> int:
    """Return how many messages stand before the agent's first."""
    return next((index for index, message in enumerate(messages) if message["role"] == "assistant"), len(messages))


def observation_format(messages: Sequence[Message], sample_id: str) -> Format:
    """Return the format of a trajectory's first observation. If it has none, the sample's source decides."""
    for message in messages[opening_length(messages) :]:
        if message["role"] not in ("user", "tool"):
            continue
        text = message["content"].lstrip()
        if text.startswith("<returncode>"):
            return "returncode"
        if text.startswith("OBSERVATION:"):
            return "swe_agent"
        if text:
            return "openhands"
    return "returncode" if "mini-coder" in sample_id else "openhands"


def observation(format: Format, body: str, code: int = 0, trailer: bool = True) -> str:
    """Return a command's output and exit code as a harness would show them.

    The trailer is OpenHands' two lines about the exit code, which it omits after viewing or creating a file.
    """
    lines = [body.rstrip("\n")] if body.strip() else []
    if format == "returncode":
        return "\n".join([f"<returncode>{code}</returncode>", "<output>", *lines, "</output>"])
    if format == "swe_agent":
        return "\n".join(["OBSERVATION:", *lines])
    if trailer or not lines:
        lines += [f"[The command completed with exit code {code}.]", f"[Command finished with exit code {code}]"]
    return "\n".join(lines)


def output_of(text: str) -> str | None:
    """Return what an observation says that the command printed, or None where it failed or its output was withheld."""
    if text.startswith("<returncode>"):
        match = _RETURNCODE.match(text)
        return match[2] if match and int(match[1]) == 0 else None
    if any(int(code) != 0 for code in _TRAILER.findall(text)):
        return None
    return _TRAILER.sub("", text.removeprefix("OBSERVATION:").removeprefix("\n"))


def lacks_reasoning(turns: Sequence[str]) -> bool:
    """Return whether most turns have an empty think block. The competition calls this amputated thinking."""
    empty = sum(Turn.parse(text).reasoning == "" for text in turns)
    return 2 * empty > len(turns)


def first_loop_turn(turns: Sequence[str], rule: Loop) -> int | None:
    """Return the turn, from 1, by which the agent repeats its commands too much, or None if it never does."""
    return first_loop_in_commands([commands_in(Turn.parse(text).visible) for text in turns], rule)


def commands_in(visible: str) -> list[str]:
    """Return a turn's commands. Code that it only quotes is left out, or that would hide repeated commands."""
    if commands := action_blocks(visible):
        return commands
    return [collapse_whitespace(body) for tag, body in code_blocks(visible) if tag in ("bash", "sh", "")]


def first_loop_in_commands(commands_by_turn: Sequence[list[str]], rule: Loop) -> int | None:
    """Return the turn, from 1, by which these commands repeat too much, or None if they never do."""
    history = []
    for turn, commands in enumerate(commands_by_turn, start=1):
        history += [(turn, command) for command in commands]
    for _, equal_commands in groupby(history, key=lambda entry: entry[1]):
        turns = [turn for turn, _ in equal_commands]
        if len(turns) >= rule.in_a_row:
            return turns[rule.in_a_row - 1]
    repeats = len(history) - len({command for _, command in history})
    if repeats and repeats >= rule.repeated_share * len(history):
        last_turn, _ = history[-1]
        return last_turn
    return None
