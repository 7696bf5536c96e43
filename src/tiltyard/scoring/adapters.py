"""The two ways that users write a scorer: a function of (answer, reference), or a reward as TRL calls it."""

import asyncio
import inspect
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.keys import watch_for
from tiltyard.core.plugins import call_plugin, code_hash, imports_hash, load_plugin, name_of, source_hash
from tiltyard.data.files.records import column_key
from tiltyard.data.rows import Row
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import Episode
from tiltyard.scoring.scorer import Scorer, Values, each


def users_scorer(given: Any, beside: Path, options: dict[str, Any], trainer: Any, unreadable: float | None) -> Scorer:
    name, function = name_of(given), load_plugin(given, beside) if isinstance(given, str) else given
    if not callable(function):
        raise TiltyardError(f"{name} is not a function. Name one as file.py:name.")
    code = source_hash(function) if isinstance(given, str) else code_hash(function)
    identity, parameters = name + code + (digest(options) if options else ""), inspect.signature(function).parameters
    shape, imported = _shape(inspect.signature(function), options, training=bool(trainer)), imports_hash(function)
    if shape == "metric":
        watch_for(options)
        metric = partial(_as_metric, name, partial(function, **options), "row" in parameters)
        return Scorer(name, identity, each(metric, unreadable), code=imported)
    if shape is None:
        raise TiltyardError(f"The metric {name} must be a function of (answer, reference), or a reward as in TRL.")
    if shape == "factory" or inspect.isclass(function):
        function, options = call_plugin(function, f"The reward {name_of(function)}", options), {}
    if not callable(function):
        raise TiltyardError(f"{name} must take `completions`, or return a function that does.")
    score = partial(_as_trl, name, function, options, trainer or SimpleNamespace(global_step=0, max_steps=0))
    local = "completion_ids" in inspect.signature(function).parameters
    return Scorer(name, identity, score, lambda _: True, local, code=imported)


def _shape(signature: inspect.Signature, options: dict[str, Any], training: bool) -> str | None:
    """Where a signature can be read two ways, training takes it for TRL's, and a duel for a metric."""
    names = signature.parameters.keys()
    takes_any = any(part.kind is part.VAR_KEYWORD for part in signature.parameters.values())
    completions, factory = bool(names & {"completions", "completion_ids"}), _binds(signature, **options)
    trl = (completions or takes_any or factory) if training else completions and (takes_any or "reference" not in names)
    if not trl and _binds(signature, "", "", **options, **{"row": {}} if "row" in names else {}):
        return "metric"
    return "reward" if completions or takes_any else "factory" if factory or training else None


def _binds(signature: inspect.Signature, /, *given: Any, **options: Any) -> bool:
    with suppress(TypeError):
        return bool(signature.bind(*given, **options))
    return False


def _as_metric(name: str, function: Any, takes_row: bool, answer: Answer, row: Row) -> float | None:
    try:
        value = function(answer.whole, row.answer, **({"row": row.fields} if takes_row else {}))
        return None if value is None else float(value)
    except Exception as error:
        raise TiltyardError(f"{row.where}: the metric {name} failed: {type(error).__name__}: {error}") from error


def _as_trl(name: str, function: Any, options: dict[str, Any], trainer: Any, episodes: Sequence[Episode]) -> Values:
    rows, answers = [one.row for one in episodes], [one.answers[-1] for one in episodes]
    columns = {key: [row.fields.get(key) for row in rows] for key in {key for row in rows for key in row.fields}}
    plain = [any(column_key(k) == "prompt" and isinstance(v, str) for k, v in row.fields.items()) for row in rows]
    plain = [text and not one.environment for text, one in zip(plain, episodes, strict=True)]
    offered = {"answer": [row.answer for row in rows], "solution": [row.answer for row in rows], **columns}
    offered |= {
        "prompts": [row.prompt[-1]["content"] if text else row.prompt for row, text in zip(rows, plain, strict=True)],
        "completions": [
            one.messages if one.environment else said.text if text else [{"role": "assistant", "content": said.text}]
            for one, said, text in zip(episodes, answers, plain, strict=True)
        ],
        "completion_ids": [[token for said in one.answers for token in said.ids] for one in episodes]
        if answers[0].branch
        else None,
    }
    # Copied, so that a function which edits its arguments cannot edit what is trained on.
    offered = deepcopy(offered) | {"trainer_state": trainer, "log_extra": _unlogged, "log_metric": _unlogged}
    if episodes[0].environment:
        offered["environments"] = [getattr(one.environment, "instance", one.environment) for one in episodes]
    values = call_plugin(function, name, options, offered)
    try:
        values = asyncio.run(values) if inspect.iscoroutine(values) else values
        scores = [None if value is None else float(value) for value in values]
    except Exception as error:
        raise TiltyardError(f"{name}: {type(error).__name__}: {error}") from error
    if len(scores) != len(episodes):
        raise TiltyardError(f"{name} gave {len(scores)} values for {len(episodes)} completions")
    return scores


def _unlogged(name: str, value: Any) -> None:
    """TRL lets a reward log figures of its own. Here only the rewards themselves are logged."""
