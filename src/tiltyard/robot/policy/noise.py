"""How actions are noised in training, and the way back. Time runs from 0, clean, to 1, pure noise.

The network always estimates the clean action. A flow's velocity and a diffusion's noise both follow from that.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from tiltyard.core.errors import TiltyardError, require
from tiltyard.robot.settings import ModelSettings

_LAWS: dict[str, Callable[[np.random.Generator, int], NDArray[np.float64]]] = {
    "rectified_flow": lambda draw, count: expit(draw.normal(0, 1.5, count)),
    "unit": lambda draw, count: expit(draw.normal(0, 1, count)),
    "pi0": lambda draw, count: draw.beta(1.5, 1, count).clip(max=0.999),
    "flow_uniform": lambda draw, count: draw.random(count),
}


def draw_times(settings: ModelSettings, draw: np.random.Generator, count: int) -> NDArray[np.float64]:
    """(count, 3): each time, and the weights that the clean action and the noise have at it."""
    if settings.denoise_model in _LAWS:
        times = _LAWS[settings.denoise_model](draw, count)
        return np.column_stack([times, 1 - times, times])
    levels = draw.integers(settings.denoise_timesteps, size=count)
    kept = _signal(settings.denoise_timesteps)[levels]
    return np.column_stack([(levels + 1) / settings.denoise_timesteps, kept**0.5, (1 - kept) ** 0.5])


def denoise(
    estimate: Callable[[Tensor, float], Tensor],
    shape: Sequence[int],
    generators: list[torch.Generator],
    settings: ModelSettings,
    steps: int,
    device: torch.device,
) -> Tensor:
    """The last of `estimate(noisy, time)`, which opens with the clean action. A row has its own generator."""
    noisy, width = torch.stack([torch.randn(*shape, generator=one) for one in generators]).to(device), shape[-1]
    if settings.denoise_model in _LAWS:
        for left in range(steps, 0, -1):
            found = estimate(noisy, left / steps)
            noisy = noisy + (found[..., :width] - noisy) / left  # An Euler step along (noisy - clean) / time.
        return found
    if steps > settings.denoise_timesteps:
        raise TiltyardError(
            f"This policy knows {settings.denoise_timesteps} noise levels, so cannot take {steps} steps."
        )
    scheduler = _scheduler(settings.denoise_model, settings.denoise_timesteps)
    scheduler.set_timesteps(steps)
    for level in scheduler.timesteps.tolist():
        found = estimate(noisy, (level + 1) / settings.denoise_timesteps)
        noisy = scheduler.step(found[..., :width], level, noisy, generator=generators).prev_sample
    return found


def _scheduler(kind: str, levels: int) -> Any:
    diffusers = require("diffusers", "robot")
    # The cosine schedule ends in pure noise however few its levels are. The linear ones need about a thousand.
    return (diffusers.DDPMScheduler if kind == "ddpm" else diffusers.DDIMScheduler)(
        levels, beta_schedule="squaredcos_cap_v2", prediction_type="sample", timestep_spacing="trailing"
    )


@cache
def _signal(levels: int) -> NDArray[np.float64]:
    return _scheduler("ddpm", levels).alphas_cumprod.double().numpy()
