"""The files that a trajectory showed, rebuilt from the commands that printed them.

A recording comes without its repository, so these lines are all that a terminal or a requester knows of it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from tiltyard.agent.turns.commands import written_paths
from tiltyard.agent.turns.protocol import collapse_whitespace, command_of, output_of
from tiltyard.data.rows.row import Message

# The known lines of a file, by line number from 1.
Lines = dict[int, str]
_PATH = r"(?P<path>[\w./][\w./-]*)"
_RANGE = r"sed -n ['\"]?(?P<first>\d{1,6}),(?P<last>\d{1,6})p['\"]?"
_VIEW_COMMANDS = (
    re.compile(rf"(?P<numbered>nl -ba|cat -n) {_PATH}(?: \| {_RANGE})?"),
    re.compile(rf"cat {_PATH}(?: \| {_RANGE})?"),
    re.compile(rf"{_RANGE} {_PATH}"),
    re.compile(rf"head -(?:n ?)?(?P<last>\d{{1,6}}) {_PATH}"),
)
_NUMBERED_LINE = re.compile(r"^ *(\d{1,6})[\t:](.*)$", re.MULTILINE)
_END_OF_FILE = 10**6


@dataclass(frozen=True)
class FileView:
    """A command that does nothing but print a range of lines from one file."""

    path: str
    first: int
    last: int
    numbered: bool

    @classmethod
    def parse(cls, command: str) -> "FileView | None":
        """Return the view that a command is, or None if it does anything else."""
        command = collapse_whitespace(command)
        for pattern in _VIEW_COMMANDS:
            if match := pattern.fullmatch(command):
                groups = match.groupdict()
                return cls(
                    path=groups["path"],
                    first=int(groups.get("first") or 1),
                    last=int(groups["last"] or _END_OF_FILE),
                    numbered=bool(groups.get("numbered")),
                )
        return None

    def read(self, output: str) -> Lines:
        """Return the lines of the file that the command's output shows."""
        if self.numbered:
            return {int(number): text for number, text in _NUMBERED_LINE.findall(output)}
        if not output:
            return {}
        return dict(enumerate(output.removesuffix("\n").split("\n"), start=self.first))

    def render(self, lines: Lines) -> str:
        """Return what the command would print for a file with these lines."""
        in_range = [(number, text) for number, text in sorted(lines.items()) if self.first <= number <= self.last]
        return "\n".join(f"{number:6}\t{text}" if self.numbered else text for number, text in in_range)


def exchanges(messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    """Yield the command of each of the agent's turns with its observation, which is empty if there is none."""
    end = {"role": "assistant", "content": ""}
    for message, following in pairwise([*messages, end]):
        if message["role"] == "assistant":
            observation = following["content"] if following["role"] == "user" else ""
            yield command_of(message["content"]), observation


def shown_files(messages: Sequence[Message], workdir: str) -> dict[str, Lines]:
    """Return the known lines of each file as it stood before the agent wrote to it, by path within the repository."""
    files: dict[str, Lines] = {}
    written = set()
    for command, observation in exchanges(messages):
        written |= {repository_path(path, workdir) for path in written_paths(command)}
        view = FileView.parse(command)
        output = output_of(observation)
        if not view or not output:
            continue
        path = repository_path(view.path, workdir)
        if path and path not in written:
            files[path] = view.read(output) | files.get(path, {})
    return {path: lines for path, lines in files.items() if lines}


def repository_path(path: str, workdir: str) -> str | None:
    """Return a path relative to the repository, or None if it leads elsewhere."""
    absolute = PurePosixPath(workdir, path)
    if ".." in absolute.parts or ".git" in absolute.parts or PurePosixPath(workdir) not in absolute.parents:
        return None
    return str(absolute.relative_to(workdir))
