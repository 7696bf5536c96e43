"""An episode as training sees it: the very tokens that were sampled, each behind what the model had really read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltyard.data.rendering.renderer import Branch

_KEPT = ("old", "reference", "kl_scale", "sampled")


@dataclass
class Sample:
    """Its tensors have a value for each sampled token, in order. One that is masked has no branches."""

    row: int
    branches: list[Branch]
    advantage: float
    old: Tensor | None = None
    """None when it is used once, and so by the weights that sampled it."""
    reference: Tensor | None = None
    kl_scale: Tensor | None = None
    sampled: Tensor | None = None
    """Set when the sampler's probabilities are not quite those that training computes."""
    # Set again for each step:
    weight: float = 0.0
    entropy_weight: float = 0.0
    uncertain: Tensor | None = None

    @property
    def length(self) -> int:
        return sum(branch.count for branch in self.branches)

    def state(self) -> dict[str, Tensor]:
        parts = {name: getattr(self, name) for name in _KEPT}
        parts["facts"] = torch.tensor([self.row, self.advantage], dtype=torch.float64)
        parts |= {f"branch{at}": torch.tensor(np.stack([one.ids, one.trained])) for at, one in enumerate(self.branches)}
        return {name: part.clone() for name, part in parts.items() if part is not None}

    @classmethod
    def restored(cls, state: dict[str, Tensor]) -> "Sample":
        (row, advantage), branches = state["facts"].tolist(), list[Branch]()
        while (stored := state.get(f"branch{len(branches)}")) is not None:
            branches.append(Branch(stored[0].int().numpy(), stored[1].bool().numpy()))
        return cls(int(row), branches, advantage, **{name: state.get(name) for name in _KEPT})  # type: ignore[arg-type]


def chained(turns: Sequence[Branch]) -> list[Branch]:
    """A turn that read all of the one before continues its branch. One whose history was rewritten starts anew."""
    branches: list[Branch] = []
    for turn in turns:
        size = len(branches[-1]) if branches else 0
        if size and not turn.trained[:size].any() and np.array_equal(turn.ids[:size], branches[-1].ids):
            turn = Branch(turn.ids, np.concatenate([branches.pop().trained, turn.trained[size:]]))
        branches.append(turn)
    return branches


def branches_of(samples: Sequence[Sample]) -> list[Branch]:
    return [branch for one in samples for branch in one.branches]


def by_sample(samples: Sequence[Sample], parts: Sequence[Tensor]) -> list[Tensor]:
    """From a tensor for each branch to one for each sample."""
    each = iter(parts)
    return [torch.cat([next(each) for _ in one.branches]) for one in samples]
