"""Other harnesses' tool calls and editor commands, as the shell commands that do the same."""

import json
import re
import shlex
from shlex import quote
from typing import Any

from tiltyard.agent.turns.commands import SEARCH_REPLACE
from tiltyard.agent.turns.protocol import bash

_SHELLS = ("bash", "sh", "shell", "execute_bash", "run_command", "run_shell_command", "terminal", "exec_command")
_EDITORS = ("str_replace_editor", "str_replace_based_edit_tool", "file_editor")
_WINDOW = 100


class ToolCallTranslator:
    """Follows one trajectory, since SWE-agent's editor remembers a file and a place in it."""

    def __init__(self, submit: str) -> None:
        self.submit, self.path, self.line, self.cursors = submit, "", 1, (1, 1)

    def call(self, name: str, arguments: Any) -> str:
        """A code block. One that no shell could run is left untagged, and is never trained."""
        given = arguments if isinstance(arguments, dict) else {}
        command = given.get("command", given.get("cmd"))
        if name.lower() in _SHELLS and command:
            return bash(shlex.join(map(str, command)) if isinstance(command, list) else str(command))
        if name in ("finish", "submit"):
            return bash(self.submit)
        try:
            block = self._editor(str(command), given) if name in _EDITORS else None
        except (KeyError, TypeError, ValueError):
            block = None
        return block or f"```\n{name} {json.dumps(arguments, ensure_ascii=False)}\n```"

    def action(self, text: str) -> str:
        """A line of SWE-agent's own command language."""
        text = text.strip()
        name = (text.split(maxsplit=1) or [""])[0]
        try:
            if name == "edit" and text.endswith("end_of_edit"):
                opening, *lines, _ = text.split("\n")
                first, last = map(int, re.findall(r"\d+", opening) or self.cursors)
                return bash(_fed(f"sed -i -e '{last}r /dev/stdin' -e '{first},{last}d' {quote(self.path)}", lines))
            return self._command(name, shlex.split(text)[1:]) or bash(text)
        except (ValueError, KeyError, IndexError):
            return bash(text)

    def _command(self, name: str, words: list[str]) -> str | None:
        match name, words:
            case "submit", _:
                return bash(self.submit)
            case "open", [path, *line]:
                self.path = path
                return self._window(int(line[0]) - _WINDOW // 2 if line else 1)
            case "goto", [line]:
                return self._window(int(line) - _WINDOW // 2)
            case "scroll_down" | "scroll_up", _:
                return self._window(self.line + (_WINDOW if name == "scroll_down" else -_WINDOW))
            case "set_cursors", [first, last]:
                self.cursors = int(first), int(last)
                return _view(self.path, *self.cursors)
            case "create", [path]:
                self.path, self.cursors = path, (1, 1)
                return bash(f"echo > {quote(path)}")
            case "insert", [text, *line]:
                return bash(_fed(f"sed -i '{int(line[0]) if line else '$'}r /dev/stdin' {quote(self.path)}", [text]))
            case "edit", [old, new, *_]:
                return _replacement(self.path, old, new)
            case "find_file", [pattern, *folder]:
                return bash(shlex.join(["find", *(folder or ["."]), "-name", pattern]))
            case "search_dir" | "search_file", [term, *place]:
                return bash(shlex.join(["grep", "-rn", term, *(place or ["." if name == "search_dir" else self.path])]))
            case _, [command, path, *flags] if name in _EDITORS:
                given: dict[str, Any] = {key[2:]: flags[at + 1] for at, key in enumerate(flags) if key[:2] == "--"}
                if "view_range" in given:
                    given["view_range"] = flags[flags.index("--view_range") + 1 :][:2]
                return self._editor(command, given | {"path": path})
        return None

    def _editor(self, command: str, given: dict[str, Any]) -> str | None:
        path = str(given["path"])
        if command == "view":
            return (
                _view(path, *map(int, given["view_range"]))
                if given.get("view_range")
                else bash(f"cat -n {quote(path)}")
            )
        if command == "create":
            return bash(_fed(f"cat > {quote(path)}", [str(given["file_text"]).removesuffix("\n")]))
        if command == "insert":
            line, text = int(given["insert_line"]), str(given.get("new_str") or given["insert_text"])
            script = f"'{line}r /dev/stdin'" if line else "'1e cat'"
            return bash(_fed(f"sed -i {script} {quote(path)}", [text.removesuffix("\n")]))
        return _replacement(path, given["old_str"], given.get("new_str") or "") if command == "str_replace" else None

    def _window(self, line: int) -> str:
        self.line = max(1, line)
        return _view(self.path, self.line, self.line + _WINDOW - 1)


def _view(path: str, first: int, last: int) -> str:
    return bash(f"cat -n {quote(path)} | sed -n '{first},{last if last > 0 else '$'}p'")


def _fed(command: str, lines: list[str]) -> str:
    text, label = "\n".join(lines), "EOF"
    while label in text.split("\n"):
        label += "_"
    return f"{command} <<'{label}'\n{text}\n{label}"


def _replacement(path: str, old: str, new: str) -> str:
    return f"```\n{path}\n{SEARCH_REPLACE}\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"
