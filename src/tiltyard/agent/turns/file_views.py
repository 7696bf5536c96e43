"""The files that a trajectory showed, rebuilt from the commands that printed them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from tiltyard.agent.turns.commands import written_paths
from tiltyard.agent.turns.protocol import collapse_whitespace, command_of, output_of
from tiltyard.data.rows import Message

Lines = dict[int, str]
_PATH = r"(?P<path>[\w./][\w./-]*)"
_RANGE = r"sed -n ['\"]?(?P<first>\d{1,6}),(?P<last>\d{1,6})p['\"]?"
_VIEWS = (
    re.compile(rf"(?P<numbered>nl -ba|cat -n) {_PATH}(?: \| {_RANGE})?"),
    re.compile(rf"cat {_PATH}(?: \| {_RANGE})?"),
    re.compile(rf"{_RANGE} {_PATH}"),
    re.compile(rf"head -(?:n ?)?(?P<last>\d{{1,6}}) {_PATH}"),
)
_NUMBERED = re.compile(r"^ *(\d{1,6})[\t:](.*)$", re.MULTILINE)


@dataclass(frozen=True)
class FileView:
    """A command that does nothing but print a stretch of one file."""

    path: str
    first: int
    last: int
    numbered: bool

    @classmethod
    def of(cls, command: str) -> "FileView | None":
        found = next(filter(None, (pattern.fullmatch(collapse_whitespace(command)) for pattern in _VIEWS)), None)
        if not found:
            return None
        parts = found.groupdict()
        return cls(
            parts["path"], int(parts.get("first") or 1), int(parts["last"] or 10**6), bool(parts.get("numbered"))
        )

    def read(self, output: str) -> Lines:
        if self.numbered:
            return {int(number): text for number, text in _NUMBERED.findall(output)}
        return dict(enumerate(output.removesuffix("\n").split("\n"), self.first)) if output else {}

    def show(self, lines: Lines) -> str:
        wanted = [(number, text) for number, text in sorted(lines.items()) if self.first <= number <= self.last]
        return "\n".join(f"{number:6}\t{text}" if self.numbered else text for number, text in wanted)


def exchanges(messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    """(command, observation) for each of the agent's turns."""
    for message, reply in pairwise([*messages, {"role": "assistant", "content": ""}]):
        if message["role"] == "assistant":
            yield command_of(message["content"]), reply["content"] if reply["role"] == "user" else ""


def shown_files(messages: Sequence[Message], workdir: str) -> dict[str, Lines]:
    """The known lines of each file as it stood before the agent wrote to it, by path within the repository."""
    files: dict[str, Lines] = {}
    written = set()
    for command, reply in exchanges(messages):
        written |= {repository_path(path, workdir) for path in written_paths(command)}
        view, output = FileView.of(command), output_of(reply)
        if view and output and (path := repository_path(view.path, workdir)) and path not in written:
            files[path] = view.read(output) | files.get(path, {})
    return {path: lines for path, lines in files.items() if lines}


def repository_path(path: str, workdir: str) -> str | None:
    """A path relative to the repository, or None if it leads elsewhere."""
    full = PurePosixPath(workdir, path)
    if ".." in full.parts or ".git" in full.parts or PurePosixPath(workdir) not in full.parents:
        return None
    return str(full.relative_to(workdir))
