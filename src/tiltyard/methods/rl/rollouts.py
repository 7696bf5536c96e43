"""What GRPO keeps of its rollouts.

- A group is one prompt's episodes, each with its reward terms.
- A draw is all the groups that were sampled at once, with the same weights. One or more steps learn from it.
- A `TrainingSample` is an episode as training sees it: the very tokens that were sampled, each after what the model
  had read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiltyard.data.rendering.renderer import Branch
from tiltyard.environments.episodes import Episode
from tiltyard.methods.rl.policy_loss import TIE_TOLERANCE
from tiltyard.training.objective import Tally

Group = list[tuple[Episode, NDArray[np.float64]]]


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    """Return every episode, group by group."""
    return [episode for group in groups for episode, _ in group]


def reward_terms(groups: Sequence[Group]) -> NDArray[np.float64]:
    """Return the rewards, shaped [prompt, episode, term], with NaN where a term gave None."""
    return np.array([[terms for _, terms in group] for group in groups])


def tied(groups: Sequence[Group], weights: Mapping[str, float]) -> NDArray[np.bool_]:
    """Return for each group whether all of its episodes have the same total reward, so that it teaches nothing."""
    totals = _total_rewards(groups, weights)
    spread = totals.max(axis=1) - totals.min(axis=1)
    is_tied = spread <= TIE_TOLERANCE * abs(totals).max(axis=1)
    return np.asarray(is_tied.filled(True))  # A group with no reward at all is tied too.


def draw_figures(groups: Sequence[Group], weights: Mapping[str, float], has_environment: bool) -> Tally:
    """Return the figures that a draw logs, each as a sum and a count."""
    episodes = episodes_of(groups)
    terms = reward_terms(groups)
    columns = {"reward": _total_rewards(groups, weights).filled(np.nan)}
    for index, name in enumerate(weights):
        columns[f"reward_{name}"] = terms[..., index]
    columns["tied"] = tied(groups, weights)
    columns["length"] = np.array([sum(len(answer.ids) for answer in episode.answers) for episode in episodes])
    columns["truncated"] = np.array([bool(episode.error) or episode.answers[-1].cut_short for episode in episodes])
    if has_environment:
        for name in episodes[0].figures:
            columns[name.replace(" ", "_")] = np.array([episode.figures[name] for episode in episodes])

    tally: Tally = {}
    for name, values in columns.items():
        tally[name] = (float(np.nansum(values)), int(np.isfinite(values).sum()))
    # Entropy is a mean over tokens, and not over episodes.
    tokens, _ = tally["length"]
    tally["entropy"] = (sum(answer.entropy for episode in episodes for answer in episode.answers), tokens)
    return tally


def _total_rewards(groups: Sequence[Group], weights: Mapping[str, float]) -> np.ma.MaskedArray:
    """Return the weighted sums, shaped [prompt, episode]. One is masked where no term gave a number."""
    weighted = np.ma.masked_invalid(reward_terms(groups)) * list(weights.values())
    return np.ma.asarray(weighted.sum(axis=-1))


@dataclass
class TrainingSample:
    """One episode, ready for the loss. Each tensor is shaped [sampled token]."""

    row: int
    branches: list[Branch]
    """Empty for an episode that is masked out of the loss."""
    advantage: float
    old_logprobs: Tensor | None = None
    """Under the weights that sampled it. None if only one step uses the draw, since those are then the current ones."""
    reference_logprobs: Tensor | None = None
    """Under the reference policy, if there is a KL penalty."""
    kl_scale: Tensor | None = None
    """Each token's factor on that penalty."""
    sampler_logprobs: Tensor | None = None
    """As the sampler computed them. They are kept if its arithmetic is not quite that of training."""

    # Each step sets the rest again.
    weight: float = 0.0
    """The factor on the sum of its tokens' losses."""
    entropy_weight: float = 0.0
    """The factor on the sum of its tokens' entropies."""
    high_entropy: Tensor | None = None
    """A mask of the tokens that `top_entropy_quantile` keeps. None keeps all."""

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return sum(branch.count for branch in self.branches)

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds."""
        tensors = {
            "old": self.old_logprobs,
            "reference": self.reference_logprobs,
            "kl_scale": self.kl_scale,
            "sampled": self.sampler_logprobs,
            "facts": torch.tensor([self.row, self.advantage], dtype=torch.float64),
        }
        for index, branch in enumerate(self.branches):
            tensors[f"branch{index}"] = torch.tensor(np.stack([branch.ids, branch.trained]))
        return {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "TrainingSample":
        """Return the sample whose `state` this is."""
        row, advantage = state["facts"].tolist()
        branches: list[Branch] = []
        while f"branch{len(branches)}" in state:
            ids, trained = state[f"branch{len(branches)}"]
            branches.append(Branch(ids.int().numpy(), trained.bool().numpy()))
        return cls(
            row=int(row),
            branches=branches,
            advantage=advantage,
            old_logprobs=state.get("old"),
            reference_logprobs=state.get("reference"),
            kl_scale=state.get("kl_scale"),
            sampler_logprobs=state.get("sampled"),
        )


def join_turns(turns: Sequence[Branch]) -> list[Branch]:
    """Return an episode's turns in as few branches as possible.

    A turn that read all of the one before continues its branch. One whose history was rewritten starts a new one.
    """
    branches: list[Branch] = []
    for turn in turns:
        if branches and _continues(turn, branches[-1]):
            earlier = branches.pop()
            trained = np.concatenate([earlier.trained, turn.trained[len(earlier) :]])
            branches.append(Branch(turn.ids, trained))
        else:
            branches.append(turn)
    return branches


def _continues(turn: Branch, earlier: Branch) -> bool:
    """Return whether the turn's prompt begins with all the tokens of the `earlier` branch."""
    size = len(earlier)
    return size > 0 and not turn.trained[:size].any() and np.array_equal(turn.ids[:size], earlier.ids)


def branches_of(samples: Sequence[TrainingSample]) -> list[Branch]:
    """Return every branch, sample by sample."""
    return [branch for sample in samples for branch in sample.branches]


def by_sample(samples: Sequence[TrainingSample], per_branch: Sequence[Tensor]) -> list[Tensor]:
    """Join a tensor for each of `branches_of(samples)` into one for each sample."""
    remaining = iter(per_branch)
    return [torch.cat([next(remaining) for _ in sample.branches]) for sample in samples]
