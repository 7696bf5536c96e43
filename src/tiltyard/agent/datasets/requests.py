"""The requester, who stands in for a user: it asks, from templates, for small edits to a file that the agent can see.

Each request comes with the command that fulfils it, so that packs can show the right answer.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tiltyard.agent.datasets.dataset import Trajectory
from tiltyard.agent.turns.file_views import FileView, Lines, exchanges
from tiltyard.agent.turns.protocol import output_of
from tiltyard.agent.turns.templates import COMMENTS, SUFFIXES

# Group 1 is a name after a keyword such as `def`, and group 2 a name that is assigned at the start of a line.
_DEFINITION = re.compile(
    r"\b(?:def|class|fn|func|function|struct|const) ([A-Za-z]\w{2,30})\b|^([A-Za-z]\w{2,30}) ?[=:] "
)
_SLASH_COMMENT_SUFFIXES = (".rs", ".go", ".js", ".ts", ".java", ".c", ".h", ".cpp")


@dataclass(frozen=True)
class TargetFile:
    """The file that requests are about, as far as it is known."""

    path: str
    lines: Lines

    @property
    def symbols(self) -> dict[str, int]:
        """The names that the known lines define, each with its line number."""
        symbols = {}
        for number, text in self.lines.items():
            if definition := _DEFINITION.search(text):
                symbols[definition[1] or definition[2]] = number
        return symbols


@dataclass(frozen=True)
class EditRequest:
    """A request to edit one symbol."""

    symbol: str
    ask: str
    """The edit in words, such as "rename `a` to `b`"."""
    command: str
    """The command that makes the edit."""
    message: str
    """All that the agent is told."""


class Requester:
    """Makes the requests of one conversation, and never the same edit twice.

    For a pack, `held_out` is false, and the templates that are kept for the gates are left out.
    """

    def __init__(self, target: TargetFile, submit_command: str, seed: str, held_out: bool) -> None:
        self.target = target
        self.submit_command = submit_command
        self.held_out = held_out
        self._rng = random.Random(seed)
        self._symbols = list(target.symbols)
        self._used_scripts: set[str] = set()

    def request(self, templates: Sequence[str]) -> EditRequest:
        """Draw an edit, and word it by one of the templates."""
        symbol = self._rng.choice(self._symbols)
        ask, sed_script = self._rng.choice(self._possible_edits(symbol))
        if ask.startswith("rename"):
            self._symbols.remove(symbol)
        self._used_scripts.add(sed_script)
        template = self._rng.choice(templates if self.held_out else templates[:-1])
        message = template.format(path=self.target.path, ask=ask, submit=self.submit_command)
        return EditRequest(symbol, ask, f"sed -i '{sed_script}' {self.target.path}", message)

    def _possible_edits(self, symbol: str) -> list[tuple[str, str]]:
        """Return the edits that have not been asked for yet, each in words and as a sed script."""
        comment_sign = "//" if PurePosixPath(self.target.path).suffix in _SLASH_COMMENT_SUFFIXES else "#"
        comment = f"{comment_sign} {self._rng.choice(COMMENTS)}"
        new_name = f"{symbol}_{self._rng.choice(SUFFIXES)}"
        line = self.target.lines[self.target.symbols[symbol]]
        definition = _DEFINITION.search(line)
        assert definition
        anchor = definition[0] if definition[1] else f"^{symbol}"
        if f"/{anchor}/i {comment}" in self._used_scripts:
            comment += f" ({len(self._used_scripts)})"

        edits = [(f"add the comment `{comment}` above `{symbol}`", f"/{anchor}/i {comment}")]
        if len(self._symbols) > 1:  # A renamed symbol is never asked about again, so one must remain.
            edits.append((f"rename `{symbol}` to `{new_name}`", f"s/\\b{symbol}\\b/{new_name}/g"))
        if assignment := re.fullmatch(rf"({symbol} ?[=:] )\d+", line):
            value = self._rng.randrange(100, 1000)
            edits.append((f"set `{symbol}` to {value}", f"s/^{assignment[1]}.*/{assignment[1]}{value}/"))
        return [(ask, script) for ask, script in edits if script not in self._used_scripts]


def viewed_targets(trajectory: Trajectory) -> Iterator[tuple[int, TargetFile]]:
    """Yield each turn that first shows a file, with that file, if it defines a name and a recorded turn follows."""
    seen_paths = set()
    for turn, (command, observation) in enumerate(list(exchanges(trajectory.messages))[:-1]):
        view = FileView.parse(command)
        output = output_of(observation)
        if view and output and view.path not in seen_paths:
            seen_paths.add(view.path)
            target = TargetFile(view.path, view.read(output))
            if target.symbols:
                yield turn, target
