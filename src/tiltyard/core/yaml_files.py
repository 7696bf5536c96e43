"""Read a YAML file of settings, and apply `--set a.b=c` to it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tiltyard.core.errors import TiltyardError
from tiltyard.core.text import read_small

MAX_DEPTH = 32
# Counted with every alias written out, since a few lines of them can stand for billions.
MAX_VALUES = 100_000
# YAML reads a bare value that begins with * or ! as a name, which PyYAML's message then quotes. It may be a password.
_QUOTES_A_VALUE = re.compile(r"(found undefined (alias|tag handle)|could not determine a constructor for the tag) .*")


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Return the mapping in a YAML file. An error in the file is reported with its line and a remedy."""
    path = Path(path).expanduser()
    loaded = _parse(read_small(path, "Give the path of a YAML file."), str(path))
    if not isinstance(loaded, dict):
        raise TiltyardError(f"{path} holds no settings. Write them as `key: value` lines.")
    return loaded


def with_changes(settings: dict[str, Any], changes: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `settings` with these changes.

    Each change is `dotted.key=value`, with the value in YAML. A number in the key picks an entry of a list.
    """
    settings = _copy_without_aliases(settings)
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise TiltyardError("--set takes key=value, such as trainer.max_steps=10.")
        *parents, last = key.strip().split(".")
        where = f"--set {key.partition(':')[0]}"  # A colon may have been typed for the equals sign, before a password.
        section: Any = settings
        try:
            for name in parents:
                if isinstance(section, dict) and section.get(name) is None:
                    section[name] = {}
                section = section[int(name) if isinstance(section, list) else name]
            section[int(last) if isinstance(section, list) else last] = _parse(value, where)
        except (TypeError, ValueError, IndexError) as error:
            raise TiltyardError(f"{where}: there is no such section to put it in. Check the key.") from error
    return settings


def _copy_without_aliases(value: Any) -> Any:
    """Return a deep copy in which a section that an alias repeats can change in one place alone."""
    if isinstance(value, dict):
        return {key: _copy_without_aliases(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_copy_without_aliases(entry) for entry in value]
    return value


def _parse(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        return yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a key. So it is neither shown nor chained.
        raise TiltyardError(_error_message(error, text, where)) from None


def _error_message(error: Exception, text: str, where: str) -> str:
    """Return where a YAML text is wrong, what is wrong there, and the likeliest remedy."""
    mark = getattr(error, "problem_mark", None)
    line = f", line {mark.line + 1}" if mark else ""
    problem = getattr(error, "problem", None) or "this is not YAML text"

    quotes_a_value = _QUOTES_A_VALUE.match(problem)
    if quotes_a_value:
        problem = quotes_a_value[1]
        remedy = "Put quotes around a value that begins with * or !"
    elif "\u00a0" in text:
        remedy = "Retype its no-break spaces as plain ones"
    elif "'\\t'" in problem:
        remedy = "Indent with spaces, not tabs"
    else:
        remedy = "Check the indentation and the quotes"
    return f"{where}{line}: {problem}. {remedy}."


def _check_size(text: str, where: str) -> None:
    """Raise if a YAML text nests too deeply or holds too many values. It reads events alone, and builds no value."""
    value_count = 0
    size_by_anchor: dict[str | None, int] = {}
    # Each list or mapping that has begun and not ended, as its anchor and the count before it.
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            size_by_anchor[event.anchor] = MAX_VALUES  # An alias to a collection that holds it never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before = open_collections.pop()
            size_by_anchor[anchor] = value_count - count_before
        value_count += size_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if value_count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            assert event.start_mark
            raise TiltyardError(
                f"{where}, line {event.start_mark.line + 1}: settings may nest {MAX_DEPTH} deep and hold "
                f"{MAX_VALUES:,} values, with aliases written out. Simplify the file."
            )


class _UniqueKeyLoader(yaml.SafeLoader):
    """A safe loader that refuses a repeated key. PyYAML would keep the last of the two, and say nothing."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node
