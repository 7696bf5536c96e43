"""How images enter a model.

An image's tokens all carry one negative id, which is made from its pixels. On a tree, the image tower's features are
put in place of those tokens' embeddings, so attention and the caches need know nothing of images. A model for which
that gives other results is handed the pixels, on the plain path.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.image_ref import ImageRef, any_images
from tiltyard.data.images.image_tokens import ImageTokens
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.engine.kernels.products import FastProducts
from tiltyard.engine.route import Route
from tiltyard.engine.tree import Tree, build_tree
from tiltyard.models.hardware import Hardware
from tiltyard.models.vision import vision_parameters

_MAX_CACHED_BYTES = 2**30
# How far hidden states on a tree may be from the stock model's, as a share of their size.
_FP32_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 5e-2
# These families give images their own positions or attention, which rounding could hide from a comparison.
_PLAIN_FAMILIES = ("gemma", "paligemma", "qwen")


class Vision:
    """Turns the image tokens in a model's input into features, or into the stock model's pixel inputs.

    `stock_hidden` and `tree_hidden` are the model's two forward passes. The first takes a row's token ids, the second a
    tree and the nodes to keep, and both return final hidden states. They are compared on the first image.
    """

    def __init__(
        self,
        transformer: Any,
        hardware: Hardware,
        route: Route,
        renderer: Renderer,
        stock_hidden: Callable[[Tensor], Tensor],
        tree_hidden: Callable[[Tree, Tensor], Tensor],
    ) -> None:
        self._transformer = transformer
        self._hardware = hardware
        self._route = route
        self._renderer = renderer
        self._stock_hidden = stock_hidden
        self._tree_hidden = tree_hidden
        self._cached_features: dict[str, Tensor] = {}  # By image, the least recently used first.
        self._cached_bytes = 0
        self._tree_allowed: bool | None = None

    @property
    def _image_tokens(self) -> ImageTokens:
        return self._renderer.image_tokens

    def allows_tree(self, ids: Any) -> bool:
        """Return whether a row's images, if any, may go in a tree. The model's first image decides this for all."""
        if not any_images():
            return True
        lowest_id = int(np.min(ids, initial=0))
        if lowest_id >= 0:
            return True
        if self._tree_allowed is None:
            self._tree_allowed = self._probe_tree(ImageRef.of(lowest_id))
        return self._tree_allowed

    def embeddings_with_images(self, ids: Tensor) -> Tensor | None:
        """Return the input embeddings of `ids` with images' features in place, or None if there is no image."""
        if not any_images():
            return None
        image_ids = ids[ids < 0].unique().tolist()
        if not image_ids:
            return None
        embeddings = self._transformer.get_input_embeddings()(ids.clamp(min=0))
        for image_id in image_ids:
            features = self._features(ImageRef.of(image_id))
            nodes = (ids == image_id).nonzero()[:, 0]
            copies = len(nodes) // len(features)  # A tree holds an image's tokens in order, once or several times.
            embeddings = embeddings.index_copy(0, nodes, features.to(embeddings).repeat(copies, 1))
        return embeddings

    def stock_inputs(self, ids: Tensor) -> dict[str, Any]:
        """Return the stock model's inputs for `ids`, shaped [row, token]. All rows have the same images, if any."""
        if not any_images() or not (ids < 0).any():
            return {"input_ids": ids}
        if not hasattr(self._transformer.config, "vision_config") or self._route.lockstep:
            raise TiltyardError(
                "Images need the whole model on each device. Leave out --fsdp and, if this is an adapter that was "
                "trained on text alone, export it first."
            )
        images = self._image_tokens.images_of(ids[0].tolist())
        processed = self._image_tokens.run_processor([images] * len(ids))
        # The processor saw the images alone, so whatever it gave for each token is made again for the whole rows.
        token_types = {name: (ids < 0).long() for name in processed if name.endswith("token_type_ids")}
        pixels = {name: tensor.to(ids.device) for name, tensor in processed.items() if name != "attention_mask"}
        return pixels | token_types | {"input_ids": ids.where(ids >= 0, self._image_tokens.soft_token_id)}

    def _token_ids(self, image: ImageRef) -> list[int]:
        """Return the ids that stand for an image in a row, with the markers that the processor puts around them."""
        text, _ = self._image_tokens.expansion(image)
        ids = self._image_tokens.processor.tokenizer.encode(text, add_special_tokens=False)
        return self._image_tokens.with_image_ids(ids, [{"images": [image]}])

    def _features(self, image: ImageRef) -> Tensor:
        """Return an image's features, shaped [image token, width]. The tower is frozen, so they are cached."""
        features = self._cached_features.pop(image, None)
        if features is None:
            features = self._run_tower(image)
            self._cached_bytes += features.nbytes
        self._cached_features[str(image)] = features
        while self._cached_bytes > _MAX_CACHED_BYTES:
            least_recent = next(iter(self._cached_features))
            self._cached_bytes -= self._cached_features.pop(least_recent).nbytes
        return features

    @torch.no_grad()
    def _run_tower(self, image: ImageRef) -> Tensor:
        """Run the stock model on an image as far as its decoder, and return the features that it would read."""
        ids = torch.as_tensor([self._token_ids(image)], dtype=torch.long, device=self._hardware.device)
        captured = []

        def capture(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
            captured.append(kwargs["inputs_embeds"][ids < 0].cpu())
            raise _ReachedDecoder

        hook = self._transformer.get_decoder().register_forward_pre_hook(capture, with_kwargs=True)
        with hook, FastProducts(), suppress(_ReachedDecoder):
            self._transformer(**self.stock_inputs(ids), use_cache=False)
        return captured[0]

    def _probe_tree(self, image: ImageRef) -> bool:
        """Return whether images may go in a tree. If not, the user is told why."""
        if self._route.path == "plain":
            return False
        reason = self._tree_fault(image)
        if self._transformer.config.model_type.startswith(_PLAIN_FAMILIES):
            reason = "it has its own positions or attention for them"
        if any(parameter.requires_grad for parameter in vision_parameters(self._transformer)):
            reason = "its adapter reaches into the image tower"
        if reason:
            say(f"Rows with images take the plain path, one at a time: {reason}.")
        return not reason

    @torch.no_grad()
    def _tree_fault(self, image: ImageRef) -> str | None:
        """Return why a short row with this image comes out differently on a tree, or None if it does not."""
        text_ids = self._renderer.tokenizer.encode("What is this?", add_special_tokens=False)
        tree = build_tree([np.array(text_ids + self._token_ids(image) + text_ids, np.int32)])
        ids = torch.as_tensor(tree.tokens, device=self._hardware.device)
        every_node = torch.as_tensor(tree.paths[0], device=self._hardware.device)
        in_fp32 = self._hardware.dtype == torch.float32 and not (self._route.int8 or self._route.linears)
        tolerance = _FP32_TOLERANCE if in_fp32 else _ROUNDED_TOLERANCE
        with self._hardware.autocast():
            expected = self._stock_hidden(ids).float()
            try:
                actual = self._tree_hidden(tree, every_node)
                if (actual - expected).norm() <= tolerance * expected.norm():
                    return None
            except Exception:  # A model may reject embeddings in any way at all.
                return "it takes no embeddings in their place"
        return "it has its own positions or attention for them"


class _ReachedDecoder(Exception):
    """Stops a stock forward pass where the decoder would begin."""
