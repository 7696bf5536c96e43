"""How images enter a model: as features in place of their tokens' embeddings or, failing that, the stock way."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.image_ref import ImageRef, any_images
from tiltyard.data.images.image_tokens import ImageTokens
from tiltyard.engine.kernels.products import FastProducts
from tiltyard.engine.tree import build_tree
from tiltyard.engine.windows import windowed_attention
from tiltyard.models.vision import tower

if TYPE_CHECKING:
    from tiltyard.engine.model import LanguageModel

_KEPT_BYTES = 2**30


class _Embedded(Exception):
    """Stops a forward pass where the decoder would begin."""


class Vision:
    def __init__(self, model: "LanguageModel") -> None:
        self.model, self._features, self._bytes = model, dict[str, Tensor](), 0
        self._in_tree: bool | None = None

    @property
    def tokens(self) -> ImageTokens:
        return self.model.renderer.pictures

    def allows_tree(self, ids: Any) -> bool:
        """The first image that a model meets decides this for all."""
        if not any_images() or (least := int(np.min(ids, initial=0))) >= 0:
            return True
        if self._in_tree is None:
            self._in_tree = self._agrees(ImageRef.of(least))
        return self._in_tree

    def embedded(self, ids: Tensor) -> Tensor | None:
        """None where there is no image. A tree holds an image's tokens in order, once or several times over."""
        if not any_images() or not (shown := ids[ids < 0].unique().tolist()):
            return None
        embedded = self.model.transformer.get_input_embeddings()(ids.clamp(min=0))
        for token in shown:
            features, places = self._features_of(ImageRef.of(token)), (ids == token).nonzero()[:, 0]
            embedded = embedded.index_copy(0, places, features.to(embedded).repeat(len(places) // len(features), 1))
        return embedded

    def stock_inputs(self, ids: Tensor) -> dict[str, Any]:
        """For a batch whose rows have the same images, if any."""
        if not any_images() or not (ids < 0).any():
            return {"input_ids": ids}
        if not hasattr(self.model.transformer.config, "vision_config") or self.model.route.lockstep:
            raise TiltyardError(
                "Images need the whole model on each device. Leave out --fsdp and, if this is an adapter that was "
                "trained on text alone, export it first."
            )
        made = self.tokens.processed([self.tokens.found(ids[0].tolist())] * len(ids))
        kinds = {key: (ids < 0).long() for key in made if key.endswith("token_type_ids")}
        pixels = {key: part.to(ids.device) for key, part in made.items() if key != "attention_mask"}
        return pixels | kinds | {"input_ids": ids.where(ids >= 0, self.tokens.soft)}

    def _own_ids(self, picture: ImageRef) -> list[int]:
        ids = self.tokens.processor.tokenizer.encode(self.tokens.spelt(picture)[0], add_special_tokens=False)
        return self.tokens.numbered(ids, [{"images": [picture]}])

    @torch.no_grad()
    def _features_of(self, picture: ImageRef) -> Tensor:
        """The tower is frozen, so they are kept. Those that were used longest ago give way."""
        if picture not in self._features:
            ids, stock = self.model.tensor([self._own_ids(picture)]), self.model.transformer

            def catch(_: Any, __: Any, given: dict[str, Any]) -> None:
                self._features[str(picture)] = given["inputs_embeds"][ids < 0].cpu()
                raise _Embedded

            caught = stock.get_decoder().register_forward_pre_hook(catch, with_kwargs=True)
            with caught, FastProducts(), suppress(_Embedded):
                stock(**self.stock_inputs(ids), use_cache=False)
            self._bytes += self._features[picture].nbytes
        features = self._features[str(picture)] = self._features.pop(picture)
        while self._bytes > _KEPT_BYTES:
            self._bytes -= self._features.pop(next(iter(self._features))).nbytes
        return features

    @torch.no_grad()
    def _agrees(self, picture: ImageRef) -> bool:
        model, words = self.model, self.model.renderer.tokenizer.encode("What is this?", add_special_tokens=False)
        tree, reason = build_tree([np.array(words + self._own_ids(picture) + words, np.int32)]), ""
        if model.route.path == "plain":
            return False
        ids, positions = model.tensor(tree.tokens), model.tensor(tree.positions)
        with model.hardware.autocast():
            expected, exact = model.stock(ids).float(), model.hardware.dtype == torch.float32 and not model.route.int8
            try:
                found = model.hidden(ids, positions, windowed_attention(tree, model.route.windows), positions)
                if not (found - expected).norm() <= (1e-3 if exact else 5e-2) * expected.norm():
                    reason = "it has its own positions or attention for them"
            except Exception:  # A model may reject embeddings in any way at all.
                reason = "it takes no embeddings in their place"
        if model.transformer.config.model_type.startswith(("gemma", "paligemma", "qwen")):  # Rounding could hide it.
            reason = "it has its own positions or attention for them"
        if any(part.requires_grad for part in tower(model.transformer)):
            reason = "its adapter reaches into the image tower"
        if reason:
            say(f"Rows with images take the plain path, one at a time: {reason}.")
        return not reason
