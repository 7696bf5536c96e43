"""A group is one prompt's episodes, each with its reward terms. Here is what a draw of groups measures."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tiltyard.environments.episodes import Episode
from tiltyard.training.objective import Tally

Group = list[tuple[Episode, NDArray[np.float64]]]


def terms_of(groups: Sequence[Group]) -> NDArray[np.float64]:
    """[prompt, episode, term], with NaN where a term gave None."""
    return np.array([[terms for _, terms in group] for group in groups])


def tied(groups: Sequence[Group], weights: Mapping[str, float]) -> NDArray[np.bool_]:
    totals = _totals(groups, weights)
    return np.asarray((totals.max(1) - totals.min(1) <= 1e-9 * abs(totals).max(1)).filled(True))


def figures(groups: Sequence[Group], weights: Mapping[str, float], turns: bool) -> Tally:
    episodes, terms = [one for group in groups for one, _ in group], terms_of(groups)
    found = {"reward": _totals(groups, weights).filled(np.nan)}
    found |= {f"reward_{name}": terms[..., at] for at, name in enumerate(weights)} | {"tied": tied(groups, weights)}
    found["length"] = np.array([sum(len(said.ids) for said in one.answers) for one in episodes])
    found["truncated"] = np.array([bool(one.error) or one.answers[-1].cut_short for one in episodes])
    for name in episodes[0].figures if turns else ():
        found[name.replace(" ", "_")] = np.array([one.figures[name] for one in episodes])
    tally: Tally = {name: (float(np.nansum(part)), int(np.isfinite(part).sum())) for name, part in found.items()}
    return tally | {"entropy": (sum(said.entropy for one in episodes for said in one.answers), tally["length"][0])}


def _totals(groups: Sequence[Group], weights: Mapping[str, float]) -> np.ma.MaskedArray:
    return np.ma.asarray((np.ma.masked_invalid(terms_of(groups)) * [*weights.values()]).sum(-1))
