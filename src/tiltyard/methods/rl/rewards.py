"""A run's reward: the weighted sum of the scorers that its config chooses. Each of those is called a term."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest
from tiltyard.core.plugins import name_of
from tiltyard.environments.episodes import Episode
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.rl.config import GrpoConfig, RewardsSection, numbers_from_text
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.scorer import PartialSum, Scorer

_DEFAULT_TERMS = ("correctness", "think_format", "length")
# The name of the scorer that asks the environment's `get_reward`.
_ENVIRONMENT_TERM = "reward"


class Rewards:
    """The terms of a run's reward and their weights, both under the labels that the logs use."""

    def __init__(self, config: GrpoConfig, config_folder: Path) -> None:
        section = config.rewards
        self.environments = EnvironmentFactory(config.environment.as_flags(), config_folder)
        functions = _chosen_functions(section, has_environment=bool(self.environments))

        # TRL gives weights by position, and the `rewards` section by name.
        listed_weights = config.grpo.reward_weights
        if listed_weights is not None and (section.weights or len(listed_weights) != len(functions)):
            raise TiltyardError(
                f"grpo.reward_weights needs one weight for each of {', '.join(functions)}, and no rewards.weights."
            )
        if self.environments.gives_reward:  # As in TRL, it is one more term, with a weight of 1.
            functions[_ENVIRONMENT_TERM] = _ENVIRONMENT_TERM
            if listed_weights:
                listed_weights = [*listed_weights, 1.0]
        elif functions.get(_ENVIRONMENT_TERM) == _ENVIRONMENT_TERM or not functions:
            raise TiltyardError("No environment has a get_reward method. Name a reward in rewards.weights, such as f1.")

        # What a reward function that was written for TRL may read of the run's progress.
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        self.terms: dict[str, Scorer] = {}
        self.weights: dict[str, float] = {}
        labels = _labels(list(functions))
        max_length = config.generation.max_completion_length
        for index, (name, function) in enumerate(functions.items()):
            label = self.environments.name if function == _ENVIRONMENT_TERM else labels[index]
            options = numbers_from_text(section.kwargs.get(name) or {})
            self.weights[label] = listed_weights[index] if listed_weights else section.weights.get(name, 1.0)
            self.terms[label] = find_scorer(function, max_length, config_folder, options, self.trainer_state)
        self.checks_correctness = "correctness" in functions.values()
        self.identity = digest(self.weights, [term.identity for term in self.terms.values()])

    def __call__(self, episodes: Sequence[Episode], step: int) -> NDArray[np.float64]:
        """Return the rewards, shaped [episode, term], with NaN where a term gave None."""
        self.trainer_state.global_step = step
        columns = []
        for name, term in self.terms.items():
            try:
                columns.append(_finite_scores(term, episodes))
            except TiltyardError as error:
                raise TiltyardError(
                    f"At step {step + 1} the reward {name} failed ({error}). Nothing was trained on it. "
                    "Fix it, and repeat the command."
                ) from error
        return np.array(columns, np.float64).T

    def total(self) -> Scorer:
        """Return the weighted sum as the metric of the closing duel. Terms score as they do at the end of training."""

        def score(episodes: Sequence[Episode]) -> list[float | None]:
            return [self._weighted_sum(terms) for terms in self(episodes, self.trainer_state.max_steps)]

        terms = self.terms.values()
        return Scorer(
            name="reward",
            identity=self.identity,
            score=score,
            needs_local_model=any(term.needs_local_model for term in terms),
            code=digest([term.code for term in terms]) if self.environments else "",
            reward_models=tuple(key for term in terms for key in term.reward_models),
        )

    def _weighted_sum(self, terms: NDArray[np.float64]) -> float | None:
        """Return one episode's total, which names the terms that gave None. It is None if they all did."""
        total = PartialSum(np.nansum(terms * list(self.weights.values())))
        total.missing = [name for name, value in zip(self.terms, terms, strict=True) if np.isnan(value)]
        return total if len(total.missing) < len(terms) else None


def _chosen_functions(section: RewardsSection, has_environment: bool) -> dict[str, Any]:
    """Return each term's function, or the text that names it, under the key that the section's other entries use."""
    functions: dict[str, Any] = {}
    for function in section.functions:
        name = name_of(function)
        if name in functions:
            name = f"{name}_{len(functions)}"
        functions[name] = function

    uses_defaults = not (section.weights or functions or has_environment)
    names = [*_DEFAULT_TERMS, *section.kwargs] if uses_defaults else list(section.weights)
    for name in names:
        functions.setdefault(name, name)

    for name in section.kwargs:
        if name not in functions:
            raise TiltyardError(f"rewards.kwargs: {name!r} is not among the rewards in use. {suggest(name, functions)}")
    return functions


def _labels(names: list[str]) -> list[str]:
    """Return what the logs call each term: a short form of its name, unless another term has the same."""
    short_names = [_short_name(name) for name in names]
    return [short if short_names.count(short) == 1 else name for name, short in zip(names, short_names, strict=True)]


def _short_name(name: str) -> str:
    """Return `reward_model` for the path of one, and otherwise the name without its file or module."""
    if re.match("reward:.*/", name):
        return "reward_model"
    return re.split("[:.]", name)[-1]


def _finite_scores(term: Scorer, episodes: Sequence[Episode]) -> Sequence[float | None]:
    """Return a term's scores. One that is infinite or NaN stops the run."""
    assert term.score
    scores = term.score(episodes)
    for episode, score in zip(episodes, scores, strict=True):
        if score is not None and not math.isfinite(score):
            raise TiltyardError(f"it gave {score} for {episode.row.where}, where None would leave the term out")
    return scores
