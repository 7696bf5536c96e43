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
    path = Path(path).expanduser()
    loaded = _parse(read_small(path, "Give the path of a YAML file."), str(path))
    if not isinstance(loaded, dict):
        raise TiltyardError(f"{path} holds no settings. Write them as `key: value` lines.")
    return loaded


def with_changes(settings: dict[str, Any], changes: Iterable[str]) -> dict[str, Any]:
    """Each change is `dotted.key=value`, with the value in YAML. A number in the key picks an entry of a list."""
    settings = _unshared(settings)
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise TiltyardError("--set takes key=value, such as trainer.max_steps=10.")
        *parents, last = key.strip().split(".")
        where = f"--set {key.partition(':')[0]}"  # A colon may have been typed for the equals sign, before a password.
        holder: Any = settings
        try:
            for name in parents:
                if isinstance(holder, dict) and holder.get(name) is None:
                    holder[name] = {}
                holder = holder[int(name) if isinstance(holder, list) else name]
            holder[int(last) if isinstance(holder, list) else last] = _parse(value, where)
        except (TypeError, ValueError, IndexError) as error:
            raise TiltyardError(f"{where}: there is no such section to put it in. Check the key.") from error
    return settings


def _unshared(value: Any) -> Any:
    """A copy in which a section that an alias repeats can change in one place alone."""
    if isinstance(value, dict):
        return {key: _unshared(part) for key, part in value.items()}
    return [_unshared(part) for part in value] if isinstance(value, list) else value


def _parse(text: str, where: str) -> Any:
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, which may hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f", line {mark.line + 1}" if mark else ""
        remedy = "Indent with spaces, not tabs" if "'\\t'" in str(problem) else "Check the indentation and the quotes"
        remedy = "Retype its no-break spaces as plain ones" if "\u00a0" in text else remedy
        if found := _QUOTES_A_VALUE.match(str(problem)):
            problem = found[1]
            remedy = "Put quotes around a value that begins with * or !"
        raise TiltyardError(f"{where}{line}: {problem or 'this is not YAML text'}. {remedy}.") from None


def _check_size(text: str, where: str) -> None:
    total = 0
    sizes: dict[str | None, int] = {}
    inside: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            inside.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # An alias to a collection that holds it never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = inside.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MAX_VALUES or len(inside) > MAX_DEPTH:
            assert event.start_mark
            raise TiltyardError(
                f"{where}, line {event.start_mark.line + 1}: settings may nest {MAX_DEPTH} deep and hold "
                f"{MAX_VALUES:,} values, with aliases written out. Simplify the file."
            )


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys, and say nothing."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node
