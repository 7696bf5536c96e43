"""What a shell command would do to files, read from its text. Nothing here runs it."""

import re
import shlex
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

from tiltyard.agent.turns.protocol import command_of

PATCH_FILE = "patch.txt"
SEARCH_REPLACE = "<<<<<<< SEARCH"
_SEARCH_REPLACE_BLOCK = re.compile(rf"([^\n]+)\n{SEARCH_REPLACE}\n(.*?)\n=======\n(.*)\n>>>>>>> REPLACE", re.DOTALL)
_HEREDOC_START = re.compile(r"(?<!<)<<-?[ \t]*['\"]?([A-Za-z_]\w*)")
# A comment, a redirection, a separator of commands, or a word with its quotes.
_SHELL_TOKEN = re.compile(
    r"""#[^\n]*|\d?[<>]+&?|[|&;\n()]+|(?:[^\s'"\\|&;<>()]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")++""", re.DOTALL
)
_REDIRECTION = re.compile(r"\d?[<>]+&?")
_SED_IN_PLACE = re.compile(r"-[nErsuz]*i.*|--in-place.*")
_SED_SCRIPT_FLAGS = ("-e", "-f", "--expression")
_PYTHON_WRITE = re.compile(r"\.write_text\(|open\([^()\n]{1,200},\s*['\"][wa]")
_PATH_LIKE = re.compile(r"[\w./-]*[./][\w-]+/?")
_MAX_PATH_CHARS = 300
_WORDS_BEFORE_PROGRAM = ("do", "then", "else", "xargs")
_SCRATCH_FOLDERS = ("/tmp/", "/dev/")


def edits(command: str) -> bool:
    """Return whether the command changes the repository."""
    if SEARCH_REPLACE in command or written_paths(command):
        return True
    sed_files_come_from_xargs = not sed_paths(command)
    script_writes = bool(_PYTHON_WRITE.search(command))
    for words in simple_commands(command):
        program = words[0]
        if program in ("patch", "applypatch", "apply_patch") or words[:2] == ["git", "apply"]:
            return True
        if program == "sed" and any(map(_SED_IN_PLACE.fullmatch, words)) and sed_files_come_from_xargs:
            return True
        if program.startswith("python") and script_writes:
            return True
    return False


def turn_edits(text: str) -> bool:
    """Return whether the command in a turn changes the repository."""
    return edits(command_of(text))


def written_paths(command: str) -> list[str]:
    """Return the files that `sed -i`, a redirection or `tee` would write, except scratch files and the patch."""
    paths = sed_paths(command)
    for words in simple_commands(command):
        paths += [path for operator, path in pairwise(words) if operator in (">", ">>")]
        if words[0] == "tee":
            paths += [word for word in _arguments(words) if not word.startswith("-")]
    return [path for path in paths if not path.startswith(_SCRATCH_FOLDERS) and base_name(path) != PATCH_FILE]


def sed_paths(command: str) -> list[str]:
    """Return the files that `sed -i` would change."""
    paths = []
    for words in simple_commands(command):
        arguments = _arguments(words)
        if words[0] != "sed" or not any(map(_SED_IN_PLACE.fullmatch, arguments)):
            continue
        operands = [
            word
            for previous, word in pairwise(["", *arguments])
            if word and not word.startswith("-") and previous not in _SED_SCRIPT_FLAGS
        ]
        # Unless a flag gives the script, the first operand is the script.
        script_has_flag = any(word.partition("=")[0] in _SED_SCRIPT_FLAGS for word in arguments)
        paths += operands if script_has_flag else operands[1:]
    return paths


def named_paths(command: str) -> list[str]:
    """Return the arguments that look like paths."""
    paths = []
    for words in simple_commands(command):
        paths += [word for word in words[1:] if _PATH_LIKE.fullmatch(word[:_MAX_PATH_CHARS])]
    return paths


def base_name(path: str) -> str:
    """Return a path's last component."""
    return PurePosixPath(path).name


def simple_commands(command: str) -> list[list[str]]:
    """Return the unquoted words of each simple command, from its program on, without comments or here-documents."""
    lines, _ = _strip_heredocs(command)
    commands: list[list[str]] = [[]]
    for token in _SHELL_TOKEN.findall("\n".join(lines)):
        precedes_program = not commands[-1] and (token in _WORDS_BEFORE_PROGRAM or re.match(r"\w+=|-", token))
        if token[0] in "|&;\n()":
            commands.append([])
        elif token != "\\\n" and token[0] != "#" and not precedes_program:
            with suppress(ValueError):
                commands[-1] += shlex.split(token) if re.search(r"['\"\\]", token) else [token]
    return [words for words in commands if words]


def is_cut_off(command: str) -> bool:
    """Return whether a here-document never ends, as when a code fence inside it closed the turn's block early."""
    _, open_label = _strip_heredocs(command)
    return open_label is not None


def as_shell(command: str) -> str:
    """Return a search-and-replace block as a command that does the same, and any other command as it is."""
    # Without its last line, the pattern would try every `=======` against all the rest.
    if not command.endswith("\n>>>>>>> REPLACE"):
        return command
    block = _SEARCH_REPLACE_BLOCK.fullmatch(command)
    if not block:
        return command
    path, old, new = map(shlex.quote, block.groups())
    read_file = f"old={old}; new={new}; text=$(cat {path} && echo .) && text=${{text%.}}"
    return f'{read_file} && printf %s "${{text/"$old"/"$new"}}" >{path}'


def _arguments(words: list[str]) -> list[str]:
    """Return a simple command's words without the program and without redirections."""
    return [
        word
        for previous, word in pairwise(words)
        if not _REDIRECTION.fullmatch(word) and not _REDIRECTION.fullmatch(previous)
    ]


def _strip_heredocs(command: str) -> tuple[list[str], str | None]:
    """Return the lines outside here-documents, and the label of a here-document that never ends."""
    lines = []
    open_label = None
    for line in command.split("\n"):
        if not open_label:
            lines.append(line)
            start = _HEREDOC_START.search(line)
            open_label = start[1] if start else None
        elif line.strip() == open_label:
            open_label = None
    return lines, open_label
