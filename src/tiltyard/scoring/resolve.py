"""Resolve what a user gives as a metric or a reward into a `Scorer`.

It may be a built-in's name, `reward:MODEL`, `file.py:name` or a function. The built-in names are in four tables, by
what they read: `METRICS` (an answer and its reference), `ROW_METRICS` (more of the row or episode), `REWARDS` (an
answer's tokens, or options) and `LIKELIHOODS` (a model's probabilities). `set_metrics.py` has the metrics of a whole
set, such as macro-F1.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import call_plugin, find_beside, is_import_path
from tiltyard.core.settings import explain
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.feedback import is_good
from tiltyard.data.rows.row import Row, as_prompt
from tiltyard.data.spans.references import are_spans
from tiltyard.environments.episodes import Episode
from tiltyard.models.locate import locate, weights_sample
from tiltyard.scoring import programs, sql
from tiltyard.scoring.json_metrics import field_subscores
from tiltyard.scoring.label_scorers import knowing_labels, label_scorer
from tiltyard.scoring.metrics import METRICS, Metric, best_of
from tiltyard.scoring.references import alternatives
from tiltyard.scoring.rewards import REWARDS, TOKEN_REWARDS, reward_bounds
from tiltyard.scoring.score_metric import MAE, mae_scorer, scale_of
from tiltyard.scoring.scorer import ScoreEpisodes, Scorer, Scores, by_last_answer
from tiltyard.scoring.set_metrics import SET_METRICS, SetMetric
from tiltyard.scoring.span_scorer import SPAN_F1, knowing_types, span_scorer
from tiltyard.scoring.tool_calls import call_subscores, calls_match, expected_calls
from tiltyard.scoring.user_scorers import user_scorer
from tiltyard.targets.spans import Spans
from tiltyard.targets.target import FREE_TEXT, Target

# These read the model's probabilities, and sample nothing. Each function says whether a row is usable.
LIKELIHOODS: dict[str, Callable[[Row], bool]] = {
    "loss": lambda row: bool(row.has_answer or (row.text or "").strip()),
    "preference": lambda row: row.rejected is not None,
    "feedback": lambda row: is_good(row) is not None,
}

# These read more of a row or an episode than the answer and its reference. Each entry holds fields of a `Scorer`.
ROW_METRICS: dict[str, dict[str, Any]] = {
    "tool-calls": {
        "score": by_last_answer(calls_match),
        "usable": lambda row: expected_calls(row) is not None,
        "bounds": (0, 1),
        "subscores": call_subscores,
    },
    "sql": {"score": by_last_answer(sql.same_result), "usable": sql.has_result, "bounds": (0, 1)},
    "tests": {"score": by_last_answer(programs.passes_row_tests), "usable": programs.has_tests, "bounds": (0, 1)},
    "reward": {"score": lambda episodes: [episode.reward for episode in episodes], "usable": lambda row: True},
}

# For these, a reference that is a list is one answer, and not a choice of answers.
_WHOLE_LIST_METRICS = ("json", "fields", "set-f1")
# These also report each field of a JSON answer as a subscore.
_FIELD_METRICS = ("json", "fields")


def find_scorer(
    metric: Any,
    max_answer_tokens: int,
    beside: Path = Path(),
    options: Mapping[str, Any] | None = None,
    trainer: Any = None,
    loading: Mapping[str, Any] | None = None,
) -> Scorer:
    """Return the scorer for a metric or a reward.

    Args:
        metric: A built-in's name, `reward:MODEL`, `file.py:name` or a function.
        max_answer_tokens: The limit on an answer's length, from which the `length` reward works.
        beside: The folder in which a relative path is looked for.
        options: The user's keyword arguments for it, from `rewards.kwargs`.
        trainer: TRL's `trainer_state` when the scorer is for training, and None for a duel.
        loading: The settings with which a reward model is loaded, unless `options` says otherwise.
    """
    options = dict(options or {})
    # In training a term of None is left out, which would spare an answer that cannot be read any penalty.
    if_unreadable = 0.0 if trainer else None

    if isinstance(metric, str) and metric.lower().startswith("reward:"):
        model_name = find_beside(metric.partition(":")[2].strip(), beside)
        # A bare word that is no folder names a function in the user's reward.py.
        if not model_name.isidentifier() or Path(model_name).is_dir():
            return _reward_model_scorer(model_name, {**(loading or {}), **options})
    if isinstance(metric, str) and (set_metric := SetMetric.named(metric)):
        if trainer:
            raise TiltyardError(f"{metric} scores a whole set, and a reward scores one answer. Use label or set-f1.")
        return label_scorer(set_metric)
    if not isinstance(metric, str) or is_import_path(metric):
        return user_scorer(metric, beside, options, trainer, if_unreadable)

    name = _built_in_name(metric, training=bool(trainer))
    if name in ("math", "correctness"):
        require("math_verify", "math")
    if name in REWARDS:
        return _reward_scorer(name, options, max_answer_tokens)
    if options:
        raise TiltyardError(f"rewards.kwargs.{name}: this takes no options. Remove them.")
    if name in LIKELIHOODS:
        usable = LIKELIHOODS[name]
        return Scorer(
            name, identity=name, score=None, usable=usable, needs_local_model=True, lower_is_better=name == "loss"
        )
    if name in ROW_METRICS:
        return Scorer(name, identity=name, **ROW_METRICS[name])
    if name == MAE:
        return mae_scorer()
    if name == SPAN_F1:
        return span_scorer()
    if name == "label":
        return label_scorer()
    return _metric_scorer(name, if_unreadable)


def for_rows(scorer: Scorer, rows: Sequence[Row], target: Target = FREE_TEXT) -> Scorer:
    """Return the scorer for a duel on these rows. It learns their labels or their scale, and the target's."""
    if scorer.scale:
        return mae_scorer(scale_of(rows, target))
    # Any metric of a whole set counts spans where the answers are spans, so `recall:PER` is that of one type.
    has_spans = isinstance(target, Spans) or are_spans(row.answer for row in rows)
    if scorer.name == SPAN_F1 or (scorer.set_metric and has_spans):
        return knowing_types(scorer, rows, target.labels if isinstance(target, Spans) else ())
    return knowing_labels(scorer, rows, target.choices) if scorer.label_reader else scorer


def _built_in_name(text: str, training: bool) -> str:
    """Return the name as the tables spell it, or fail with a suggestion. A likelihood or an error is no reward."""
    name = text.strip().lower().replace("tool_calls", "tool-calls").replace("span_f1", SPAN_F1)
    known = [*METRICS, *ROW_METRICS, *REWARDS, SPAN_F1]
    if not training:
        known += [*LIKELIHOODS, *SET_METRICS, MAE]
    if name not in known:
        noun = "reward" if training else "metric"
        raise TiltyardError(f"There is no {noun} {name!r}. {suggest(name, known)} Name your own as file.py:name.")
    return name


def _metric_scorer(name: str, if_unreadable: float | None) -> Scorer:
    """Return the scorer for an entry of `METRICS`."""
    metric, _ = METRICS[name]

    def usable(row: Row) -> bool:
        return bool(row.prompt) and _has_reference(name, row)

    return Scorer(
        name,
        identity=name,
        score=_best_score(name, metric, if_unreadable),
        usable=usable,
        bounds=(0, 1),
        subscores=field_subscores if name in _FIELD_METRICS else None,
    )


def _best_score(name: str, metric: Metric, if_unreadable: float | None = None) -> ScoreEpisodes:
    """Return a function that gives each answer its best score over the row's references."""

    def score_answer(answer: Answer, row: Row) -> float | None:
        return best_of(metric, answer.full_text, row.answer, _usable_alternatives(name, row))

    return by_last_answer(score_answer, if_unreadable)


def _usable_alternatives(metric_name: str, row: Row) -> list[str]:
    """Return the row's alternative references, as far as this metric can use them."""
    if metric_name in _WHOLE_LIST_METRICS:
        return []
    _, parse_reference = METRICS[metric_name]
    references = alternatives(row, numeric=metric_name == "number")
    return [reference for reference in references if parse_reference(reference) is not None]


def _has_reference(metric_name: str, row: Row) -> bool:
    _, parse_reference = METRICS[metric_name]
    return bool(_usable_alternatives(metric_name, row)) or parse_reference(row.answer) is not None


def _reward_scorer(name: str, options: dict[str, Any], max_answer_tokens: int) -> Scorer:
    """Return the scorer for an entry of `REWARDS`, having checked the options against the function's annotations."""
    validated = validate_call(config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))
    reward = validated(REWARDS[name])

    def score_answer(answer: Answer, row: Row) -> float:
        # A reward is passed those of these arguments that it names.
        arguments = {
            "answer": answer,
            "reference": row.answer,
            "max_completion_len": max_answer_tokens,
            "alternatives": _usable_alternatives("math", row) if name == "correctness" else [],
        }
        return float(call_plugin(reward, f"rewards.kwargs.{name}", options, arguments))

    # An empty answer is scored now, so that a wrong option does not wait for the model to load.
    empty_answer = Answer(0, "", branch=Branch.of([0], [0]))
    try:
        score_answer(empty_answer, Row())
    except TiltyardError as error:
        if isinstance(error.__cause__, ValidationError):
            raise TiltyardError(f"rewards.kwargs.{name}.{explain(error.__cause__)}.") from error
        raise

    scorer = Scorer(
        name,
        identity=digest(name, options, max_answer_tokens),
        score=by_last_answer(score_answer),
        needs_local_model=name in TOKEN_REWARDS,
        bounds=reward_bounds(name, options),
    )
    if name == "correctness":
        return replace(scorer, usable=partial(_has_reference, "math"))
    return scorer


def _reward_model_scorer(model_name: str, options: dict[str, Any]) -> Scorer:
    """Return a scorer that shows each episode to a reward model."""
    from tiltyard.contestants.reward_model import RewardModel  # Imported late, because it imports torch.

    settings = AnswerSettings.parse(options, f"rewards.kwargs.reward:{model_name}")
    source = locate(model_name)
    reward_model = RewardModel(source, settings)

    def score_episodes(episodes: Sequence[Episode]) -> Scores:
        conversations = []
        for episode in episodes:
            prompt = replace(as_prompt(episode.row.prompt), tools=episode.row.tools, where=episode.row.where)
            last_message = {"role": "assistant", "content": episode.answers[-1].full_text}
            conversations.append((prompt, [*episode.messages[:-1], last_message]))
        return reward_model(conversations)

    adapter_hash = source.fingerprint if source.base else None
    model_hash = digest("reward model", weights_sample(source.weights.folder), adapter_hash)
    return Scorer(
        f"reward:{model_name}",
        identity=digest(source.fingerprint, settings.identity()),
        score=score_episodes,
        reward_models=(model_hash,),
    )
