"""Instruction files: {task: {variation: [sentence, ...]}}, or the shorter forms that people write by hand."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError, first_line, suggest
from tiltyard.data.files.records import WHOLE_FILE_BYTES, column_key, open_text

_REMEDY = 'Write it as {"task": {"0": ["a sentence", ...]}}.'
_ANY_VARIATION = -1
_MAX_VARIATION_DIGITS = 9


class Instructions:
    """The sentences of each task and variation. A task that lists no variations has the same sentences for all."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        tasks = self._read()
        self.tasks = [task.strip() for task in tasks]
        self._by_task = {column_key(task): self._parse_variations(task, value) for task, value in tasks.items()}

    def sentences(self, task: str, variation: int | None = None) -> list[str]:
        """Return the sentences of one variation of a task, or of all its variations."""
        if column_key(task) not in self._by_task:
            raise TiltyardError(f"{self.path} has no sentences for the task {task!r}. {suggest(task, self.tasks)}")
        by_variation = self._by_task[column_key(task)]
        if variation is None or _ANY_VARIATION in by_variation:
            return list(dict.fromkeys(chain.from_iterable(by_variation.values())))
        if variation not in by_variation:
            raise TiltyardError(f"{self.path} has no sentences for variation {variation} of {task!r}. Add some.")
        return by_variation[variation]

    def _read(self) -> dict[str, Any]:
        path = self.path
        if not path.is_file():
            raise TiltyardError(f"There is no instruction file {path}. Name one. {_REMEDY}")
        if path.stat().st_size >= WHOLE_FILE_BYTES:
            raise TiltyardError(f"{path} is over {WHOLE_FILE_BYTES:,} bytes, too large for instructions. {_REMEDY}")
        try:
            text = open_text(path).read().lstrip("\ufeff")
            tasks = json.loads(text, strict=False, object_pairs_hook=self._refuse_duplicate_keys)
        except json.JSONDecodeError as error:
            raise TiltyardError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). {_REMEDY}") from error
        except (RecursionError, ValueError, EOFError) as error:
            raise TiltyardError(f"{path} cannot be read as JSON ({first_line(error)}). {_REMEDY}") from error
        if not isinstance(tasks, dict) or not tasks:
            raise TiltyardError(f"{path} names no tasks. {_REMEDY}")
        return tasks

    def _refuse_duplicate_keys(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen = set()
        for key, _ in pairs:
            if column_key(key) in seen:
                raise TiltyardError(f"{self.path} has the key {key!r} twice. Join the two.")
            seen.add(column_key(key))
        return dict(pairs)

    def _parse_variations(self, task: str, value: Any) -> dict[int, list[str]]:
        if not isinstance(value, dict) or not value:
            return {_ANY_VARIATION: self._parse_sentences(value, repr(task))}
        for key in value:
            if not key.strip().isdecimal() or len(key) > _MAX_VARIATION_DIGITS:
                raise TiltyardError(f"{self.path}: the variation {key!r} of {task!r} is not a whole number. {_REMEDY}")
        by_variation = {
            int(key): self._parse_sentences(sentences, f"variation {key} of {task!r}")
            for key, sentences in value.items()
        }
        if len(by_variation) < len(value):
            raise TiltyardError(f"{self.path} numbers two variations of {task!r} alike. Join them.")
        return by_variation

    def _parse_sentences(self, value: Any, where: str) -> list[str]:
        """Return a sentence or a list of them as a list, with single spaces between words."""
        sentences = value if isinstance(value, list) and value else [value]
        for number, sentence in enumerate(sentences, start=1):
            if not isinstance(sentence, str) or not sentence.strip():
                raise TiltyardError(f"{self.path}: sentence {number} of {where} is empty or is not text. {_REMEDY}")
        return [" ".join(sentence.split()) for sentence in sentences]
