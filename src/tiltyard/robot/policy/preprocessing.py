"""From rows and sentences to the network's inputs. Training and inference share this, so the two cannot drift apart."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tiltyard.robot.policy.encoders import pad_with_mask
from tiltyard.robot.policy.network import Denoiser, Inputs
from tiltyard.robot.policy.views import prepare_images, sample_points, token_grid

_CACHED_SENTENCES = 8192


class Preprocessor:
    """Builds `Inputs` on the network's device, and caches the work of frozen encoders.

    Sentences are cached if `pre_tokenize` is set. The feature maps of rows are cached up to `cache_bytes`.
    """

    def __init__(self, network: Denoiser, cache_bytes: float = 0, pre_tokenize: bool = True) -> None:
        self.network = network
        self.free_cache_bytes = cache_bytes
        self._cached_maps: dict[int, list[Tensor]] = {}
        self._cached_words = lru_cache(_CACHED_SENTENCES if pre_tokenize else 0)(self._words)

    def __call__(
        self,
        rows: Mapping[str, Tensor],
        sentences: Sequence[str],
        warps: Tensor | None = None,
        row_ids: Sequence[int] | None = None,
    ) -> Inputs:
        """Preprocess a batch. Feature maps are cached only for rows that have `row_ids` and no `warps`."""
        settings = self.network.settings
        rows = {name: array.to(self.network.device, non_blocking=True) for name, array in rows.items()}
        if warps is not None:
            warps = warps.to(self.network.device)
        words, word_mask = pad_with_mask([self._cached_words(sentence) for sentence in sentences])

        # The newest poses. At the start of an episode, the first stands in for those before it.
        newest = (torch.arange(-settings.num_history, 0) + rows["proprioception"].shape[1]).clamp_min(0)
        history = rows["proprioception"][:, newest]

        images: Tensor | list[Tensor] = []
        grid = (0, 0)
        points = None
        if "rgb" in rows:
            if row_ids is not None and warps is None and _is_frozen(self.network.image):
                images = self._feature_maps(rows["rgb"], row_ids)
            else:
                images = prepare_images(rows["rgb"], settings, warps)
            if settings.model_type == "denoise3d":
                points = sample_points(rows, settings, warps)
            grid = token_grid(rows["rgb"].shape[-2], rows["rgb"].shape[-1], settings)
        return Inputs(images, grid, points, words, word_mask, history, rows.get("last_actions"))

    @torch.no_grad()
    def _words(self, sentence: str) -> Tensor:
        """Return a sentence's token ids or, if the text encoder is frozen, their features."""
        encoder = self.network.text
        ids = encoder.tokenize(sentence).to(self.network.device)
        if not _is_frozen(encoder):
            return ids
        return encoder(ids[None], torch.ones_like(ids, dtype=torch.bool)[None])[0].float()

    @torch.no_grad()
    def _feature_maps(self, rgb: Tensor, row_ids: Sequence[int]) -> list[Tensor]:
        """Return the frozen backbone's maps of `rgb` (B, V, 3, H, W), running it only on rows that are not cached."""
        maps_by_row = {row_id: self._cached_maps[row_id] for row_id in row_ids if row_id in self._cached_maps}
        missing = [index for index, row_id in enumerate(row_ids) if row_id not in maps_by_row]
        # A batch's size changes its rounding. One row at a time, a resumed run on a CPU repeats every bit.
        batch_size = 1 if rgb.is_cpu else len(row_ids)
        batches = [missing[start : start + batch_size] for start in range(0, len(missing), batch_size)]

        views = rgb.shape[1]
        for batch in batches:
            maps = self.network.image(prepare_images(rgb[batch], self.network.settings))
            for offset, index in enumerate(batch):
                row_maps = [scale[offset * views : (offset + 1) * views].cpu() for scale in maps]
                maps_by_row[row_ids[index]] = row_maps
                size = sum(scale.nbytes for scale in row_maps)
                if size <= self.free_cache_bytes:
                    self._cached_maps[row_ids[index]] = row_maps
                    self.free_cache_bytes -= size
        by_scale = zip(*(maps_by_row[row_id] for row_id in row_ids), strict=True)
        return [torch.cat(scale).to(rgb.device) for scale in by_scale]


def _is_frozen(module: torch.nn.Module) -> bool:
    return not next(module.parameters()).requires_grad
