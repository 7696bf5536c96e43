"""The terminal that really runs an agent's commands, in the sandbox."""

import tempfile
from contextlib import suppress
from pathlib import Path

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.envs.terminals import Terminal
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import TerminalSettings
from tiltyard.agent.turns.commands import as_shell, edits
from tiltyard.agent.turns.file_views import exchanges, shown_files
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Message
from tiltyard.generation.sandbox import Sandbox


class SandboxTerminal(Terminal):
    def __init__(self, sample: Sample, profile: Profile, settings: TerminalSettings) -> None:
        super().__init__(sample, profile)
        if settings.repository and not settings.repository.is_dir():
            raise TiltyardError(f"--repository {settings.repository} is not a folder.")
        limits = settings.command_seconds, settings.memory_mb, settings.output_chars
        with tempfile.TemporaryDirectory() as shown:
            self.sandbox = Sandbox(settings.repository or self._write_shown(Path(shown)), self.rules.workdir, *limits)
        self.pending = [command for command, _ in exchanges(sample.messages) if edits(command)]

    def run(self, command: str, before: list[Message]) -> str:
        while self.pending:  # The edits in the prefix have happened, as far as the agent knows.
            self.sandbox.run(as_shell(self.pending.pop(0)))
        status, output = self.sandbox.run(command)
        return self.observe(command, output, status)

    def close(self) -> None:
        self.sandbox.close()

    def _write_shown(self, folder: Path) -> Path:
        """Lines that the trajectory never showed are blank, so that the rest keep their numbers."""
        for path, lines in shown_files(self.sample.messages + self.sample.recorded, self.rules.workdir).items():
            with suppress(OSError):  # One recording may use a name for both a file and a folder.
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                text = "".join(f"{lines.get(at, '')}\n" for at in range(1, max(lines) + 1))
                (folder / path).write_text(text, encoding="utf-8")
        return folder
