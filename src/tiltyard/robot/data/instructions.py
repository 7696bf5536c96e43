"""Instruction files: {task: {variation: [sentence, ...]}}, or the shorter forms that people write by hand."""

import json
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError, first_line, suggest
from tiltyard.data.files.records import WHOLE_FILE_BYTES, column_key, open_text

_FORM = 'Write it as {"task": {"0": ["a sentence", ...]}}.'
_ANY = -1


class Instructions:
    """A task may give its sentences with no variations, and then they serve all of them."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        if not path.is_file():
            raise TiltyardError(f"There is no instruction file {path}. Name one. {_FORM}")
        if path.stat().st_size >= WHOLE_FILE_BYTES:
            raise TiltyardError(f"{path} is over {WHOLE_FILE_BYTES:,} bytes, too large for instructions. {_FORM}")
        try:
            text = open_text(path).read().lstrip("\ufeff")
            tasks = json.loads(text, strict=False, object_pairs_hook=self._unique)
        except json.JSONDecodeError as error:
            raise TiltyardError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). {_FORM}") from error
        except (RecursionError, ValueError, EOFError) as error:
            raise TiltyardError(f"{path} cannot be read as JSON ({first_line(error)}). {_FORM}") from error
        if not isinstance(tasks, dict) or not tasks:
            raise TiltyardError(f"{path} names no tasks. {_FORM}")
        self.tasks = [task.strip() for task in tasks]
        self._said = {column_key(task): self._variations(task, given) for task, given in tasks.items()}

    def sentences(self, task: str, variation: int | None = None) -> list[str]:
        """Those of one variation, or of all."""
        if column_key(task) not in self._said:
            raise TiltyardError(f"{self.path} has no sentences for the task {task!r}. {suggest(task, self.tasks)}")
        said = self._said[column_key(task)]
        if variation is None or _ANY in said:
            return list(dict.fromkeys(sentence for sentences in said.values() for sentence in sentences))
        if variation not in said:
            raise TiltyardError(f"{self.path} has no sentences for variation {variation} of {task!r}. Add some.")
        return said[variation]

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen = set()
        for key, _ in pairs:
            if column_key(key) in seen:
                raise TiltyardError(f"{self.path} has the key {key!r} twice. Join the two.")
            seen.add(column_key(key))
        return dict(pairs)

    def _variations(self, task: str, given: Any) -> dict[int, list[str]]:
        if not isinstance(given, dict) or not given:
            return {_ANY: self._checked(given, repr(task))}
        for key in given:
            if not (key.strip().isdecimal() and len(key) < 10):
                raise TiltyardError(f"{self.path}: the variation {key!r} of {task!r} is not a whole number. {_FORM}")
        said = {int(key): self._checked(value, f"variation {key} of {task!r}") for key, value in given.items()}
        if len(said) < len(given):
            raise TiltyardError(f"{self.path} numbers two variations of {task!r} alike. Join them.")
        return said

    def _checked(self, given: Any, where: str) -> list[str]:
        sentences = given if isinstance(given, list) and given else [given]
        for number, sentence in enumerate(sentences, 1):
            if not isinstance(sentence, str) or not sentence.strip():
                raise TiltyardError(f"{self.path}: sentence {number} of {where} is empty or is not text. {_FORM}")
        return [" ".join(sentence.split()) for sentence in sentences]
