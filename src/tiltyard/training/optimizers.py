"""AdamW, and the learning-rate schedules that transformers names."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers.optimization import get_scheduler

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.sharded import is_sharded
from tiltyard.training.settings import LoopSettings


def adamw(
    parameters: Iterable[Tensor], settings: LoopSettings, betas: tuple[float, float] = (0.9, 0.999)
) -> torch.optim.Optimizer:
    assert settings.lr is not None
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [part for part in trainable if part.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [part for part in trainable if part.ndim <= 1], "weight_decay": 0.0},
    ]
    fused = not any(map(is_sharded, trainable))  # One kernel cannot take split and whole tensors together.
    return torch.optim.AdamW(groups, lr=settings.lr, betas=betas, fused=fused, foreach=False)


def standard_schedule(settings: LoopSettings, steps: int) -> Callable[[int], float]:
    warmup = int(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    # Tiltyard's "constant" honours warm-up like every other schedule.
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    options = dict(settings.schedule_options)
    if name == "warmup_stable_decay":
        options.setdefault("num_decay_steps", max(1, steps // 5))
    if name == "cosine_with_min_lr" and not options:
        options["min_lr_rate"] = 0.1
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=settings.lr or 1.0)
    try:
        factor: Callable[[int], float] = get_scheduler(name, stand_in, warmup, steps, options).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        raise TiltyardError(f"The {settings.schedule} schedule refuses its options: {first_line(error)}.") from error
    return factor


def with_quick_head(module: torch.nn.Module, head: torch.nn.Module, own: LoopSettings) -> list[torch.optim.Optimizer]:
    """A new head has far to go, and the pretrained layers should move little."""
    quick = list(head.parameters())
    body = [part for part in module.parameters() if all(part is not one for one in quick)]
    return [adamw(body, own), adamw(quick, own.model_copy(update={"lr": 30 * (own.lr or 0)}))]
