"""From the name of a metric or a reward, or the user's own function, to a scorer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import call_plugin, find_beside, is_import_path
from tiltyard.core.settings import explain
from tiltyard.data.feedback import is_good
from tiltyard.data.render import Branch
from tiltyard.data.rows import Row, as_prompt
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import Episode
from tiltyard.generation.settings import AnswerSettings
from tiltyard.models.locate import locate, weights_sample
from tiltyard.scoring import programs, sql
from tiltyard.scoring.adapters import users_scorer
from tiltyard.scoring.calls import call_parts, right_calls
from tiltyard.scoring.metrics import METRICS, best_of
from tiltyard.scoring.records import field_parts
from tiltyard.scoring.references import alternatives
from tiltyard.scoring.rewards import REWARDS
from tiltyard.scoring.scorer import Scorer, Values, each

# These read the model's probabilities, and sample nothing.
LIKELIHOODS: dict[str, Callable[[Row], bool]] = {
    "loss": lambda row: bool(row.turns or (row.text or "").strip()),
    "preference": lambda row: row.rejected is not None,
    "feedback": lambda row: is_good(row) is not None,
}

# These read more of a row or an episode than the answer and its reference.
OF_ROWS: dict[str, dict[str, Any]] = {
    "tool-calls": {
        "score": each(lambda answer, row: min(call_parts(answer.whole, row).values())),
        "usable": lambda row: right_calls(row) is not None,
        "bounds": (0, 1),
        "parts": call_parts,
    },
    "sql": {"score": each(sql.same_result), "usable": sql.has_result, "bounds": (0, 1)},
    "tests": {"score": each(programs.passes_row), "usable": programs.has_tests, "bounds": (0, 1)},
    "reward": {"score": lambda episodes: [one.reward for one in episodes], "usable": lambda row: True},
}


def find_scorer(
    given: Any,
    longest: int,
    beside: Path = Path(),
    options: Mapping[str, Any] | None = None,
    trainer: Any = None,
    loading: Mapping[str, Any] | None = None,
) -> Scorer:
    """`longest` is the limit on an answer's tokens. `trainer` is TRL's `trainer_state`, when this is for training."""
    # In training a term of None is left out, which would spare an answer that cannot be read any penalty.
    options, unreadable = dict(options or {}), 0.0 if trainer else None
    if isinstance(given, str) and given.lower().startswith("reward:"):
        named = find_beside(given.partition(":")[2].strip(), beside)
        if not named.isidentifier() or Path(named).is_dir():  # Otherwise it is a function in the user's reward.py.
            return _reward_model(named, {**(loading or {}), **options})
    if not isinstance(given, str) or is_import_path(given):
        return users_scorer(given, beside, options, trainer, unreadable)
    name, known = (
        given.strip().lower().replace("tool_calls", "tool-calls"),
        [*METRICS, *OF_ROWS, *REWARDS, *(() if trainer else LIKELIHOODS)],
    )
    if name not in known:
        noun = "reward" if trainer else "metric"
        raise TiltyardError(f"There is no {noun} {name!r}. {suggest(name, known)} Name your own as file.py:name.")
    if name in ("math", "correctness"):
        require("math_verify", "math")
    if name in REWARDS:
        return _reward(name, options, longest)
    if options:
        raise TiltyardError(f"rewards.kwargs.{name}: this takes no options. Remove them.")
    if name in LIKELIHOODS:
        return Scorer(name, name, None, LIKELIHOODS[name], local=True, lower_is_better=name == "loss")
    if name in OF_ROWS:
        return Scorer(name, name, **OF_ROWS[name])
    metric = METRICS[name][0]
    parts = (lambda answer, row: field_parts(answer, row.answer)) if name in ("json", "fields") else None
    score = each(lambda answer, row: best_of(metric, answer.whole, row.answer, _acceptable(name, row)), unreadable)
    return Scorer(
        name, name, score, lambda row: bool(row.prompt) and _has_reference(name, row), bounds=(0, 1), parts=parts
    )


def _reward_model(name: str, options: dict[str, Any]) -> Scorer:
    from tiltyard.scoring.reward_model import RewardModel  # It brings torch.

    settings = AnswerSettings.parse(options, f"rewards.kwargs.reward:{name}")
    model = RewardModel(source := locate(name), settings)

    def score(episodes: Sequence[Episode]) -> Values:
        asked = (replace(as_prompt(one.row.prompt), tools=one.row.tools, where=one.row.where) for one in episodes)
        said = ([*one.messages[:-1], {"role": "assistant", "content": one.answers[-1].whole}] for one in episodes)
        return model(list(zip(asked, said, strict=True)))

    key = digest("reward model", weights_sample(source.weights.folder), source.base and source.fingerprint)
    return Scorer(f"reward:{name}", digest(source.fingerprint, settings.identity()), score, reward_models=(key,))


def _acceptable(name: str, row: Row) -> list[str]:
    """The row's alternative answers, as far as this metric can use them."""
    listed = [] if name in ("json", "fields") else alternatives(row, numeric=name == "number")
    return [one for one in listed if METRICS[name][1](one) is not None]


def _has_reference(name: str, row: Row) -> bool:
    return bool(_acceptable(name, row)) or METRICS[name][1](row.answer) is not None


def _reward(name: str, options: dict[str, Any], longest: int) -> Scorer:
    function = validate_call(config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))(REWARDS[name])

    def score(answer: Answer, row: Row) -> float:
        offered = {"answer": answer, "reference": row.answer, "max_completion_len": longest}
        offered["alternatives"] = _acceptable("math", row) if name == "correctness" else []
        return float(call_plugin(function, f"rewards.kwargs.{name}", options, offered))

    try:
        # A wrong argument should not wait for the model to load.
        score(Answer(0, "", branch=Branch.of([0], [0])), Row())
    except TiltyardError as error:
        if isinstance(error.__cause__, ValidationError):
            raise TiltyardError(f"rewards.kwargs.{name}.{explain(error.__cause__)}.") from error
        raise
    # Each reward runs from 0 to this value, which a penalty has below 0.
    extreme = {"length": -1.0, "repetition": float(options.get("max_penalty", -1))}.get(name, 1.0)
    local, bounds = name in ("length", "repetition"), (min(0, extreme), max(0, extreme))
    scorer = Scorer(name, digest(name, options, longest), each(score), local=local, bounds=bounds)
    return replace(scorer, usable=lambda row: _has_reference("math", row)) if name == "correctness" else scorer
