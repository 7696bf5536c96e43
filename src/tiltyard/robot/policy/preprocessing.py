"""Rows and sentences to the network's inputs. Training and acting share this, so the two cannot drift apart."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tiltyard.robot.policy.encoders import padded
from tiltyard.robot.policy.network import Denoiser, Inputs
from tiltyard.robot.policy.views import images_of, points_of, token_grid

_SENTENCES = 8192


class Preprocessor:
    """A frozen encoder's work is kept: for sentences always, and for the images of named rows up to `room` bytes."""

    def __init__(self, network: Denoiser, room: float = 0, pre_tokenize: bool = True) -> None:
        self.network, self.room = network, room
        self.maps: dict[int, list[Tensor]] = {}
        self.sentence = lru_cache(_SENTENCES if pre_tokenize else 0)(self._sentence)

    def __call__(
        self,
        rows: Mapping[str, Tensor],
        sentences: Sequence[str],
        warps: Tensor | None = None,
        names: Sequence[int] | None = None,
    ) -> Inputs:
        settings, device = self.network.settings, self.network.device
        rows = {name: array.to(device, non_blocking=True) for name, array in rows.items()}
        warps = None if warps is None else warps.to(device)
        # The newest poses. At the start of an episode, the first stands in for those before it.
        newest = (torch.arange(-settings.num_history, 0) + rows["proprioception"].shape[1]).clamp_min(0)
        rest = *padded([self.sentence(sentence) for sentence in sentences]), rows["proprioception"][:, newest]
        if "rgb" not in rows:
            return Inputs([], (0, 0), None, *rest, rows["commands"])
        images: Tensor | list[Tensor]
        if names is not None and warps is None and _frozen(self.network.image):
            images = self._maps(rows["rgb"], names)
        else:
            images = images_of(rows["rgb"], settings, warps)
        points = points_of(rows, settings, warps) if settings.model_type == "denoise3d" else None
        grid = token_grid(rows["rgb"].shape[-2], rows["rgb"].shape[-1], settings)
        return Inputs(images, grid, points, *rest, rows.get("commands"))

    @torch.no_grad()
    def _sentence(self, sentence: str) -> Tensor:
        text = self.network.text
        ids = text.tokenize(sentence).to(self.network.device)
        return text(ids[None], torch.ones_like(ids, dtype=torch.bool)[None])[0].float() if _frozen(text) else ids

    @torch.no_grad()
    def _maps(self, rgb: Tensor, names: Sequence[int]) -> list[Tensor]:
        found = {name: self.maps[name] for name in names if name in self.maps}
        missing = [at for at, name in enumerate(names) if name not in found]
        # A batch's size changes its rounding. One row at a time, a resumed run on a CPU repeats every bit.
        for group in [[at] for at in missing] if rgb.is_cpu else filter(None, [missing]):
            maps = self.network.image(images_of(rgb[group], self.network.settings))
            for at, *own in zip(group, *(one.split(rgb.shape[1]) for one in maps), strict=True):
                found[names[at]] = own = [one.cpu() for one in own]
                if (size := sum(one.nbytes for one in own)) <= self.room:
                    self.maps[names[at]], self.room = own, self.room - size
        return [torch.cat(scale).to(rgb.device) for scale in zip(*(found[name] for name in names), strict=True)]


def _frozen(module: torch.nn.Module) -> bool:
    return not next(module.parameters()).requires_grad
