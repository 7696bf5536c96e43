"""Make a `Scorer` from a user's function.

The function's signature says which of three conventions it follows:

- a metric takes `(answer, reference)`, and perhaps `row`, and returns one score;
- a reward takes lists by keyword, such as `completions`, and returns a list of scores, as in TRL;
- a factory takes the user's options, and returns such a reward.
"""

import asyncio
import inspect
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from tiltyard.contestants.contestant import Answer
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.keys import watch_for
from tiltyard.core.plugins import call_plugin, code_hash, imports_hash, load_plugin, name_of, source_hash
from tiltyard.data.files.records import column_key
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import Episode
from tiltyard.scoring.scorer import Scorer, Scores, by_last_answer


def user_scorer(
    function_or_path: Any, beside: Path, options: dict[str, Any], trainer: Any, if_unreadable: float | None
) -> Scorer:
    """Return the scorer for a function, or for one that is named as `file.py:name`. See `find_scorer` for the rest."""
    name = name_of(function_or_path)
    is_path = isinstance(function_or_path, str)
    function = load_plugin(function_or_path, beside) if is_path else function_or_path
    if not callable(function):
        raise TiltyardError(f"{name} is not a function. Name one as file.py:name.")

    function_hash = source_hash(function) if is_path else code_hash(function)
    options_hash = digest(options) if options else ""
    identity = name + function_hash + options_hash
    signature = inspect.signature(function)
    convention = _calling_convention(signature, options, training=bool(trainer))
    modules_hash = imports_hash(function)
    if convention is None:
        raise TiltyardError(f"The metric {name} must be a function of (answer, reference), or a reward as in TRL.")

    if convention == "metric":
        watch_for(options)  # An option may hold a key, which must stay out of logs.
        takes_row = "row" in signature.parameters
        score_answer = partial(_call_metric, name, partial(function, **options), takes_row)
        return Scorer(name, identity, score=by_last_answer(score_answer, if_unreadable), code=modules_hash)

    if convention == "factory" or inspect.isclass(function):
        function = call_plugin(function, f"The reward {name_of(function)}", options)
        options = {}
    if not callable(function):
        raise TiltyardError(f"{name} must take `completions`, or return a function that does.")
    trainer_state = trainer or SimpleNamespace(global_step=0, max_steps=0)
    return Scorer(
        name,
        identity,
        score=partial(_call_trl_reward, name, function, options, trainer_state),
        usable=lambda row: True,
        needs_local_model="completion_ids" in inspect.signature(function).parameters,
        code=modules_hash,
    )


def _calling_convention(
    signature: inspect.Signature, options: dict[str, Any], training: bool
) -> Literal["metric", "reward", "factory"] | None:
    """Return how a function is to be called, or None if no convention fits it.

    Where a signature can be read two ways, training takes it for TRL's, and a duel for a metric.
    """
    parameters = signature.parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    takes_completions = "completions" in parameters or "completion_ids" in parameters
    needs_only_options = _accepts(signature, **options)
    if training:
        prefers_trl = takes_completions or takes_any_keyword or needs_only_options
    else:
        prefers_trl = takes_completions and (takes_any_keyword or "reference" not in parameters)

    row_argument: dict[str, Any] = {"row": {}} if "row" in parameters else {}
    if not prefers_trl and _accepts(signature, "answer", "reference", **options, **row_argument):
        return "metric"
    if takes_completions or takes_any_keyword:
        return "reward"
    if needs_only_options or training:
        return "factory"
    return None


def _accepts(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    """Return whether a function with this signature can be called with these arguments."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call_metric(name: str, function: Any, takes_row: bool, answer: Answer, row: Row) -> float | None:
    """Return what a user's metric gives one answer. A failure is reported with the row that caused it."""
    row_argument = {"row": row.fields} if takes_row else {}
    try:
        score = function(answer.full_text, row.answer, **row_argument)
        return None if score is None else float(score)
    except Exception as error:
        raise TiltyardError(f"{row.where}: the metric {name} failed: {type(error).__name__}: {error}") from error


def _call_trl_reward(
    name: str, function: Any, options: dict[str, Any], trainer_state: Any, episodes: Sequence[Episode]
) -> Scores:
    """Call a reward once for a batch of episodes, as TRL would, and return its scores. It may be async."""
    # Copied, so that a function which edits its arguments cannot edit what is trained on.
    arguments = deepcopy(_trl_columns(episodes))
    arguments |= {"trainer_state": trainer_state, "log_extra": _ignore_log, "log_metric": _ignore_log}
    if episodes[0].environment:
        environments = [episode.environment for episode in episodes]
        # The reward gets the user's own object, and not Tiltyard's wrapper around it.
        arguments["environments"] = [getattr(environment, "instance", environment) for environment in environments]

    values = call_plugin(function, name, options, arguments)
    try:
        if inspect.iscoroutine(values):
            values = asyncio.run(values)
        scores = [None if value is None else float(value) for value in values]
    except Exception as error:
        raise TiltyardError(f"{name}: {type(error).__name__}: {error}") from error
    if len(scores) != len(episodes):
        raise TiltyardError(f"{name} gave {len(scores)} values for {len(episodes)} completions")
    return scores


def _trl_columns(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return the lists that TRL passes to a reward, with one entry for each episode.

    They are the data's columns, the prompts and the completions. The reference is there as `answer` and `solution`,
    unless the data has columns of those names.
    """
    rows = [episode.row for episode in episodes]
    columns: dict[str, Any] = {"answer": [row.answer for row in rows], "solution": [row.answer for row in rows]}
    column_names = {name for row in rows for name in row.fields}
    for name in column_names:
        columns[name] = [row.fields.get(name) for row in rows]

    # As in TRL, a prompt that is plain text gets a completion that is plain text, and any other gets messages.
    prompts: list[Any] = []
    completions: list[Any] = []
    for episode in episodes:
        text = episode.answers[-1].text
        if episode.environment:
            prompts.append(episode.row.prompt)
            completions.append(episode.messages)
        elif _has_text_prompt(episode.row):
            prompts.append(episode.row.prompt[-1]["content"])
            completions.append(text)
        else:
            prompts.append(episode.row.prompt)
            completions.append([{"role": "assistant", "content": text}])
    columns["prompts"] = prompts
    columns["completions"] = completions

    has_tokens = episodes[0].answers[-1].branch  # Only a local model's answers do.
    columns["completion_ids"] = [_sampled_ids(episode) for episode in episodes] if has_tokens else None
    return columns


def _has_text_prompt(row: Row) -> bool:
    return any(column_key(name) == "prompt" and isinstance(cell, str) for name, cell in row.fields.items())


def _sampled_ids(episode: Episode) -> list[int]:
    return [token for answer in episode.answers for token in answer.ids]


def _ignore_log(name: str, value: Any) -> None:
    """Do nothing. TRL lets a reward log figures of its own, but here only the rewards themselves are logged."""
