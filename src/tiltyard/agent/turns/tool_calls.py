"""Translate other harnesses' tool calls and editor commands into the shell commands that do the same.

The agent that we train has one tool, a bash block. Recorded agents had many, so importing rewrites each call.
"""

import json
import re
import shlex
from shlex import quote
from typing import Any

from tiltyard.agent.turns.commands import SEARCH_REPLACE
from tiltyard.agent.turns.protocol import bash

_SHELL_TOOLS = ("bash", "sh", "shell", "execute_bash", "run_command", "run_shell_command", "terminal", "exec_command")
_EDITOR_TOOLS = ("str_replace_editor", "str_replace_based_edit_tool", "file_editor")
# How many lines SWE-agent's file viewer shows at once.
_PAGE_LINES = 100


class ToolCallTranslator:
    """Translates the calls of one trajectory, in order, since SWE-agent's editor remembers a file and a place in it."""

    def __init__(self, submit_command: str) -> None:
        self.submit_command = submit_command
        self.open_path = ""
        self.top_line = 1
        self.cursors = (1, 1)

    def call(self, name: str, arguments: Any) -> str:
        """Return a tool call as a code block. One that no shell could run is left untagged, and is never trained."""
        parameters = arguments if isinstance(arguments, dict) else {}
        command = parameters.get("command", parameters.get("cmd"))
        if name.lower() in _SHELL_TOOLS and command:
            return bash(shlex.join(map(str, command)) if isinstance(command, list) else str(command))
        if name in ("finish", "submit"):
            return bash(self.submit_command)
        try:
            block = _editor_call(str(command), parameters) if name in _EDITOR_TOOLS else None
        except (KeyError, TypeError, ValueError):
            block = None
        return block or f"```\n{name} {json.dumps(arguments, ensure_ascii=False)}\n```"

    def action(self, text: str) -> str:
        """Return an action in SWE-agent's command language as a code block. An unknown one is taken for shell."""
        text = text.strip()
        name = text.split(maxsplit=1)[0] if text else ""
        try:
            if name == "edit" and text.endswith("end_of_edit"):
                header, *lines, _ = text.split("\n")
                first, last = map(int, re.findall(r"\d+", header) or self.cursors)
                replace_range = f"sed -i -e '{last}r /dev/stdin' -e '{first},{last}d' {quote(self.open_path)}"
                return bash(_with_heredoc(replace_range, "\n".join(lines)))
            return self._one_line_action(name, shlex.split(text)[1:]) or bash(text)
        except (ValueError, KeyError, IndexError):
            return bash(text)

    def _one_line_action(self, name: str, arguments: list[str]) -> str | None:
        match name, arguments:
            case "submit", _:
                return bash(self.submit_command)
            case "open", [path, *line]:
                self.open_path = path
                return self._scroll_to(int(line[0]) - _PAGE_LINES // 2 if line else 1)
            case "goto", [line]:
                return self._scroll_to(int(line) - _PAGE_LINES // 2)
            case "scroll_down", _:
                return self._scroll_to(self.top_line + _PAGE_LINES)
            case "scroll_up", _:
                return self._scroll_to(self.top_line - _PAGE_LINES)
            case "set_cursors", [first, last]:
                self.cursors = (int(first), int(last))
                return _print_lines(self.open_path, *self.cursors)
            case "create", [path]:
                self.open_path = path
                self.cursors = (1, 1)
                return bash(f"echo > {quote(path)}")
            case "insert", [text, *line]:
                address = int(line[0]) if line else "$"
                return bash(_with_heredoc(f"sed -i '{address}r /dev/stdin' {quote(self.open_path)}", text))
            case "edit", [old, new, *_]:
                return _search_replace_block(self.open_path, old, new)
            case "find_file", [pattern, *folders]:
                return bash(shlex.join(["find", *(folders or ["."]), "-name", pattern]))
            case "search_dir", [term, *folders]:
                return bash(shlex.join(["grep", "-rn", term, *(folders or ["."])]))
            case "search_file", [term, *paths]:
                return bash(shlex.join(["grep", "-rn", term, *(paths or [self.open_path])]))
            case _, [command, path, *flags] if name in _EDITOR_TOOLS:
                return _editor_call(command, _parse_flags(flags) | {"path": path})
        return None

    def _scroll_to(self, line: int) -> str:
        self.top_line = max(1, line)
        return _print_lines(self.open_path, self.top_line, self.top_line + _PAGE_LINES - 1)


def _parse_flags(words: list[str]) -> dict[str, Any]:
    """Return `--name value` pairs as a dictionary. Only `--view_range` takes two values."""
    values: dict[str, Any] = {word[2:]: words[index + 1] for index, word in enumerate(words) if word.startswith("--")}
    if "view_range" in values:
        start = words.index("--view_range") + 1
        values["view_range"] = words[start : start + 2]
    return values


def _editor_call(command: str, parameters: dict[str, Any]) -> str | None:
    """Return a call of `str_replace_editor` as a code block, or None for a command that has no equivalent."""
    path = str(parameters["path"])
    if command == "view":
        if parameters.get("view_range"):
            return _print_lines(path, *map(int, parameters["view_range"]))
        return bash(f"cat -n {quote(path)}")
    if command == "create":
        return bash(_with_heredoc(f"cat > {quote(path)}", str(parameters["file_text"]).removesuffix("\n")))
    if command == "insert":
        line = int(parameters["insert_line"])
        text = str(parameters.get("new_str") or parameters["insert_text"])
        script = f"'{line}r /dev/stdin'" if line else "'1e cat'"
        return bash(_with_heredoc(f"sed -i {script} {quote(path)}", text.removesuffix("\n")))
    if command == "str_replace":
        return _search_replace_block(path, parameters["old_str"], parameters.get("new_str") or "")
    return None


def _print_lines(path: str, first: int, last: int) -> str:
    end = last if last > 0 else "$"
    return bash(f"cat -n {quote(path)} | sed -n '{first},{end}p'")


def _with_heredoc(command: str, text: str) -> str:
    label = "EOF"
    while label in text.split("\n"):
        label += "_"
    return f"{command} <<'{label}'\n{text}\n{label}"


def _search_replace_block(path: str, old: str, new: str) -> str:
    return f"```\n{path}\n{SEARCH_REPLACE}\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"
