"""Flow matching and diffusion: how actions are noised in training, and how noise is turned back into actions.

Time runs from 0, a clean action, to 1, pure noise. The network always estimates the clean action, since a flow's
velocity and a diffusion's noise both follow from that.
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

# The flows differ only in the distribution of their training times.
_FLOW_TIMES: dict[str, Callable[[np.random.Generator, int], NDArray[np.float64]]] = {
    "rectified_flow": lambda rng, count: expit(rng.normal(0, 1.5, count)),
    "unit": lambda rng, count: expit(rng.normal(0, 1, count)),
    "pi0": lambda rng, count: rng.beta(1.5, 1, count).clip(max=0.999),
    "flow_uniform": lambda rng, count: rng.random(count),
}


def draw_times(settings: ModelSettings, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    """Return (count, 3): random training times, and the weights of the clean action and of the noise at each."""
    if settings.denoise_model in _FLOW_TIMES:
        times = _FLOW_TIMES[settings.denoise_model](rng, count)
        return np.column_stack([times, 1 - times, times])
    levels = rng.integers(settings.denoise_timesteps, size=count)
    times = (levels + 1) / settings.denoise_timesteps
    alphas = _alphas_cumprod(settings.denoise_timesteps)[levels]
    return np.column_stack([times, alphas**0.5, (1 - alphas) ** 0.5])


def denoise(
    estimate: Callable[[Tensor, float], Tensor],
    shape: Sequence[int],
    generators: list[torch.Generator],
    settings: ModelSettings,
    steps: int,
    device: torch.device,
) -> Tensor:
    """Start from noise (B, *shape), take `steps` sampling steps, and return the network's last estimate.

    `estimate(noisy, time)` returns the clean action, which further channels may follow. Each row has its own
    generator, so its result does not depend on its batch.
    """
    noisy = torch.stack([torch.randn(*shape, generator=generator) for generator in generators]).to(device)
    action_width = shape[-1]

    if settings.denoise_model in _FLOW_TIMES:
        for steps_left in range(steps, 0, -1):
            estimated = estimate(noisy, steps_left / steps)
            # An Euler step along the velocity (noisy - clean) / time.
            noisy = noisy + (estimated[..., :action_width] - noisy) / steps_left
        return estimated

    if steps > settings.denoise_timesteps:
        raise TiltyardError(
            f"This policy knows {settings.denoise_timesteps} noise levels, so cannot take {steps} steps."
        )
    scheduler = _scheduler(settings.denoise_model, settings.denoise_timesteps)
    scheduler.set_timesteps(steps)
    for level in scheduler.timesteps.tolist():
        estimated = estimate(noisy, (level + 1) / settings.denoise_timesteps)
        noisy = scheduler.step(estimated[..., :action_width], level, noisy, generator=generators).prev_sample
    return estimated


def _scheduler(kind: str, levels: int) -> Any:
    diffusers = require("diffusers", "robot")
    scheduler_class = diffusers.DDPMScheduler if kind == "ddpm" else diffusers.DDIMScheduler
    # The cosine schedule ends in pure noise however few its levels are. The linear ones need about a thousand.
    return scheduler_class(
        levels, beta_schedule="squaredcos_cap_v2", prediction_type="sample", timestep_spacing="trailing"
    )


@cache
def _alphas_cumprod(levels: int) -> NDArray[np.float64]:
    """Return the clean action's share of the variance at each noise level."""
    return _scheduler("ddpm", levels).alphas_cumprod.double().numpy()
