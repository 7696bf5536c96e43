"""What a shell command would do to files, read from its text. Nothing here runs it."""

import re
import shlex
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

from tiltyard.agent.turns.protocol import command_of

PATCH_FILE = "patch.txt"
SEARCH_REPLACE = "<<<<<<< SEARCH"
_REPLACEMENT = re.compile(rf"([^\n]+)\n{SEARCH_REPLACE}\n(.*?)\n=======\n(.*)\n>>>>>>> REPLACE", re.DOTALL)
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*['\"]?([A-Za-z_]\w*)")
_WORD = re.compile(
    r"""#[^\n]*|\d?[<>]+&?|[|&;\n()]+|(?:[^\s'"\\|&;<>()]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")++""", re.DOTALL
)
_IN_PLACE = re.compile(r"-[nErsuz]*i.*|--in-place.*")
_SCRIPT_WRITES = re.compile(r"\.write_text\(|open\([^()\n]{1,200},\s*['\"][wa]")
_OPENERS = ("do", "then", "else", "xargs")
_SCRATCH = ("/tmp/", "/dev/")


def edits(command: str) -> bool:
    """Whether the command changes the repository."""
    if SEARCH_REPLACE in command or written_paths(command):
        return True
    sed_files_come_from_xargs = not sed_paths(command)
    script_writes = bool(_SCRIPT_WRITES.search(command))
    return any(
        words[0] in ("patch", "applypatch", "apply_patch")
        or words[:2] == ["git", "apply"]
        or (words[0] == "sed" and any(map(_IN_PLACE.fullmatch, words)) and sed_files_come_from_xargs)
        or (words[0].startswith("python") and script_writes)
        for words in simple_commands(command)
    )


def turn_edits(text: str) -> bool:
    return edits(command_of(text))


def written_paths(command: str) -> list[str]:
    paths = sed_paths(command)
    for words in simple_commands(command):
        paths += [path for sign, path in pairwise(words) if sign in (">", ">>")]
        paths += [word for word in _arguments(words) if not word.startswith("-")] if words[0] == "tee" else []
    return [path for path in paths if not path.startswith(_SCRATCH) and base_name(path) != PATCH_FILE]


def sed_paths(command: str) -> list[str]:
    """The files that `sed -i` would change."""
    paths = []
    for words in simple_commands(command):
        arguments = _arguments(words)
        if words[0] == "sed" and any(_IN_PLACE.fullmatch(word) for word in arguments):
            flags = ("-e", "-f", "--expression")
            plain = [word for before, word in pairwise(["", *arguments]) if before not in flags and word[:1] != "-"]
            plain = [word for word in plain if word]
            paths += plain if any(word.partition("=")[0] in flags for word in arguments) else plain[1:]
    return paths


def named_paths(command: str) -> list[str]:
    return [
        word
        for words in simple_commands(command)
        for word in words[1:]
        if re.fullmatch(r"[\w./-]*[./][\w-]+/?", word[:300])
    ]


def base_name(path: str) -> str:
    return PurePosixPath(path).name


def simple_commands(command: str) -> list[list[str]]:
    """The words of each simple command, unquoted, without comments, here-documents or what leads up to the program."""
    found: list[list[str]] = [[]]
    for word in _WORD.findall("\n".join(_outside_heredocs(command)[0])):
        leading = not found[-1] and (word in _OPENERS or re.match(r"\w+=|-", word))
        if word[0] in "|&;\n()":
            found.append([])
        elif word != "\\\n" and word[0] != "#" and not leading:
            with suppress(ValueError):
                found[-1] += shlex.split(word) if re.search(r"['\"\\]", word) else [word]
    return [words for words in found if words]


def is_cut_off(command: str) -> bool:
    """A code fence inside a here-document ends the turn's block before the document does."""
    return _outside_heredocs(command)[1] is not None


def as_shell(command: str) -> str:
    """A search-and-replace block, as a command that does the same."""
    # Without its last line, the pattern would try every `=======` against all the rest.
    if not command.endswith("\n>>>>>>> REPLACE") or not (found := _REPLACEMENT.fullmatch(command)):
        return command
    path, old, new = map(shlex.quote, found.groups())
    read = f"old={old}; new={new}; text=$(cat {path} && echo .) && text=${{text%.}}"
    return f'{read} && printf %s "${{text/"$old"/"$new"}}" >{path}'


def _arguments(words: list[str]) -> list[str]:
    """Without the program, and without redirections."""
    signs = [bool(re.fullmatch(r"\d?[<>]+&?", word)) for word in words]
    return [word for at, word in enumerate(words) if at and not signs[at] and not signs[at - 1]]


def _outside_heredocs(command: str) -> tuple[list[str], str | None]:
    """(the other lines, the label of a here-document that never ends)."""
    lines, label = [], None
    for line in command.split("\n"):
        if label:
            label = None if line.strip() == label else label
        else:
            lines.append(line)
            label = opened[1] if (opened := _HEREDOC.search(line)) else None
    return lines, label
