"""A run's rewards: the scorers that its config chooses, each with a weight."""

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
from tiltyard.environments.factory import Environments
from tiltyard.methods.rl.config import GrpoConfig, numbers_from_text
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.scorer import PartialSum, Scorer

_DEFAULT = ("correctness", "think_format", "length")


class Rewards:
    def __init__(self, config: GrpoConfig, beside: Path) -> None:
        self.environments = environments = Environments(config.environment.as_flags(), beside)
        section, listed = config.rewards, config.grpo.reward_weights
        chosen: dict[str, Any] = {}
        for function in section.functions:
            name = name_of(function)
            chosen[f"{name}_{len(chosen)}" if name in chosen else name] = function
        picked = list(section.weights) if section.weights or chosen or environments else [*_DEFAULT, *section.kwargs]
        chosen |= {name: name for name in picked if name not in chosen}
        for name in section.kwargs.keys() - chosen.keys():
            raise TiltyardError(f"rewards.kwargs: {name!r} is not among the rewards in use. {suggest(name, chosen)}")
        if listed is not None and (section.weights or len(listed) != len(chosen)):
            raise TiltyardError(
                f"grpo.reward_weights needs one weight for each of {', '.join(chosen)}, and no rewards.weights."
            )
        if environments.rewarded:  # As in TRL, it is one more term, with a weight of 1.
            listed, chosen = listed and [*listed, 1.0], chosen | {"reward": "reward"}
        elif chosen.get("reward") == "reward" or not chosen:
            raise TiltyardError("No environment has a get_reward method. Name a reward in rewards.weights, such as f1.")
        self.terms: dict[str, Scorer] = {}
        self.weights: dict[str, float] = {}
        self.trainer, longest = SimpleNamespace(global_step=0, max_steps=0), config.generation.max_completion_length
        shorts = ["reward_model" if re.match("reward:.*/", name) else re.split("[:.]", name)[-1] for name in chosen]
        for at, (name, function) in enumerate(chosen.items()):
            options = numbers_from_text(section.kwargs.get(name) or {})
            label = shorts[at] if shorts.count(shorts[at]) == 1 else name
            label = environments.name if function == "reward" else label
            self.weights[label] = listed[at] if listed else section.weights.get(name, 1.0)
            self.terms[label] = find_scorer(function, longest, beside, options, self.trainer)
        self.needs_answers = any(function == "correctness" for function in chosen.values())
        self.identity = digest(self.weights, [term.identity for term in self.terms.values()])

    def __call__(self, episodes: Sequence[Episode], step: int) -> NDArray[np.float64]:
        """[episode, term], with NaN where a term gave None. Anything else that is not finite stops the run."""
        self.trainer.global_step, columns = step, []
        for name, term in self.terms.items():
            assert term.score
            try:
                columns.append(term.score(episodes))
                for one, value in zip(episodes, columns[-1], strict=True):
                    if value is not None and not math.isfinite(value):
                        raise TiltyardError(f"it gave {value} for {one.row.where}, where None would leave the term out")
            except TiltyardError as error:
                raise TiltyardError(
                    f"At step {step + 1} the reward {name} failed ({error}). Nothing was trained on it. "
                    "Fix it, and repeat the command."
                ) from error
        return np.array(columns, np.float64).T

    def total(self) -> Scorer:
        """The weighted sum, as it stands at the end of training."""

        def summed(terms: NDArray[np.float64]) -> float | None:
            total = PartialSum(np.nansum(terms * [*self.weights.values()]))
            total.missing = [name for name, value in zip(self.terms, terms, strict=True) if np.isnan(value)]
            return total if len(total.missing) < len(terms) else None

        local = any(term.local for term in self.terms.values())
        code = digest([term.code for term in self.terms.values()])
        return Scorer(
            "reward",
            self.identity,
            lambda some: [*map(summed, self(some, self.trainer.max_steps))],
            local=local,
            code=code if self.environments else "",
            reward_models=tuple(key for term in self.terms.values() for key in term.reward_models),
        )
