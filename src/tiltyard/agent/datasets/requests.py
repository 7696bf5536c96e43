"""The templated requester: small edits to a file that the agent can see, each with the command that makes it."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tiltyard.agent.datasets.dataset import Trajectory
from tiltyard.agent.turns.file_views import FileView, Lines, exchanges
from tiltyard.agent.turns.protocol import output_of
from tiltyard.agent.turns.templates import NOTES, SUFFIXES

_DEFINED = re.compile(r"\b(?:def|class|fn|func|function|struct|const) ([A-Za-z]\w{2,30})\b|^([A-Za-z]\w{2,30}) ?[=:] ")
_SLASH_COMMENTS = (".rs", ".go", ".js", ".ts", ".java", ".c", ".h", ".cpp")


@dataclass(frozen=True)
class TargetFile:
    path: str
    lines: Lines

    @property
    def symbols(self) -> dict[str, int]:
        """The names that the known lines define, each with its line."""
        return {found[1] or found[2]: at for at, text in self.lines.items() if (found := _DEFINED.search(text))}


@dataclass(frozen=True)
class Request:
    symbol: str
    ask: str
    command: str
    message: str


class Requester:
    """For a pack, `held_out` is false, and the wordings kept for gates are left out."""

    def __init__(self, target: TargetFile, submit: str, seed: str, held_out: bool) -> None:
        self.target, self.submit, self.held_out = target, submit, held_out
        self.draw, self.symbols = random.Random(seed), list(target.symbols)
        self.made: set[str] = set()

    def request(self, wordings: Sequence[str]) -> Request:
        symbol = self.draw.choice(self.symbols)
        ask, script = self.draw.choice(self._edits(symbol))
        if ask.startswith("rename"):
            self.symbols.remove(symbol)
        self.made.add(script)
        wording = self.draw.choice(wordings if self.held_out else wordings[:-1])
        message = wording.format(path=self.target.path, ask=ask, submit=self.submit)
        return Request(symbol, ask, f"sed -i '{script}' {self.target.path}", message)

    def _edits(self, symbol: str) -> list[tuple[str, str]]:
        """(what is asked, the sed script) of edits that have not been asked for yet."""
        mark = "//" if PurePosixPath(self.target.path).suffix in _SLASH_COMMENTS else "#"
        note, new = f"{mark} {self.draw.choice(NOTES)}", f"{symbol}_{self.draw.choice(SUFFIXES)}"
        line = self.target.lines[self.target.symbols[symbol]]
        found = _DEFINED.search(line)
        assert found
        anchor = found[0] if found[1] else f"^{symbol}"
        note += f" ({len(self.made)})" * (f"/{anchor}/i {note}" in self.made)
        options = [(f"add the comment `{note}` above `{symbol}`", f"/{anchor}/i {note}")]
        if len(self.symbols) > 1:  # A renamed symbol is never asked about again, so one must remain.
            options.append((f"rename `{symbol}` to `{new}`", f"s/\\b{symbol}\\b/{new}/g"))
        if setting := re.fullmatch(rf"({symbol} ?[=:] )\d+", line):
            value = self.draw.randrange(100, 1000)
            options.append((f"set `{symbol}` to {value}", f"s/^{setting[1]}.*/{setting[1]}{value}/"))
        return [option for option in options if option[1] not in self.made]


def viewed_targets(trajectory: Trajectory) -> Iterator[tuple[int, TargetFile]]:
    """Each turn that first shows a file, where what it shows defines a name and a recorded turn follows."""
    seen = set()
    for turn, (command, reply) in enumerate(list(exchanges(trajectory.messages))[:-1]):
        view, output = FileView.of(command), output_of(reply)
        if view and output and view.path not in seen:
            seen.add(view.path)
            if (target := TargetFile(view.path, view.read(output))).symbols:
                yield turn, target
