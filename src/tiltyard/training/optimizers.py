"""AdamW, and the learning-rate schedules that transformers names."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from transformers.optimization import get_scheduler

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.sharded import is_sharded
from tiltyard.training.settings import LoopSettings

RANDOM_HEAD_FACTOR = 30
"""The learning rate of a head that starts at random, as a multiple of the body's."""


def adamw(
    parameters: Iterable[Tensor], settings: LoopSettings, betas: tuple[float, float] = (0.9, 0.999)
) -> torch.optim.Optimizer:
    """Return AdamW over those of the parameters that train. Matrices are decayed, and biases and norms are not."""
    assert settings.lr is not None
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trainable if parameter.ndim > 1]
    vectors = [parameter for parameter in trainable if parameter.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    # The fused kernel cannot take sharded and whole tensors together.
    fused = not any(is_sharded(parameter) for parameter in trainable)
    return torch.optim.AdamW(groups, lr=settings.lr, betas=betas, fused=fused, foreach=False)


def with_quick_head(
    module: nn.Module, head: nn.Module, settings: LoopSettings, factor: float = RANDOM_HEAD_FACTOR
) -> list[torch.optim.Optimizer]:
    """Return one AdamW for a pretrained body, and one with `factor` times its learning rate for its `head`.

    A new head has far to go, while the pretrained layers should move little.
    """
    head_ids = {id(parameter) for parameter in head.parameters()}
    body = [parameter for parameter in module.parameters() if id(parameter) not in head_ids]
    head_settings = settings.changed(lr=factor * (settings.lr or 0))
    return [adamw(body, settings), adamw(head.parameters(), head_settings)]


def standard_schedule(settings: LoopSettings, steps: int) -> Callable[[int], float]:
    """Return the schedule that the settings name, as a function from a step's number to a factor on the peak rate."""
    is_fraction = settings.warmup < 1
    warmup_steps = int(settings.warmup * steps if is_fraction else settings.warmup)
    # Tiltyard's "constant" honours warm-up like every other schedule.
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule

    # transformers has no defaults for these options.
    options = dict(settings.schedule_options)
    if name == "warmup_stable_decay":
        options.setdefault("num_decay_steps", max(1, steps // 5))
        decay = options["num_decay_steps"]
        if isinstance(decay, float) and 0 < decay < 1:  # As with warm-up, this may be a fraction of the steps.
            options["num_decay_steps"] = max(1, int(decay * steps))
    if name == "cosine_with_min_lr" and not options:
        options["min_lr_rate"] = 0.1

    # transformers builds a schedule only around an optimiser, but the function inside it is all that is needed.
    dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.lr or 1.0)
    try:
        scheduler = get_scheduler(name, dummy_optimizer, warmup_steps, steps, options)
    except (TypeError, ValueError) as error:
        raise TiltyardError(f"The {settings.schedule} schedule refuses its options: {first_line(error)}.") from error
    lr_factor: Callable[[int], float] = scheduler.lr_lambdas[0]
    return lr_factor
