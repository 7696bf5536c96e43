"""An encoder such as BERT with a classification head, which plain transformers loads as it is.

The mean of a text's tokens classifies better than its first token, which is all that BERT's stock head reads. So
training puts the mean there, and the saved model gets one more layer, whose uniform attention computes that mean.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tiltyard.core import ranks, safe_files
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.models.hardware import Hardware, is_out_of_memory
from tiltyard.models.load import explained, load_config
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.stock import load_pretrained

_BERT_SHAPED = ("bert", "roberta", "xlm-roberta", "camembert")
# In the added layer the mean outweighs the token's own state by this much.
_LOUDER = 1000.0
# No input of the added layer's LayerNorm is longer than this. Some runtimes square it in fp16, which ends at 256 ** 2.
_LONGEST_STATE = 200.0
# Normalised states are scaled by this, to where the head's tanh is nearly straight.
_QUIETER = 0.3


def is_encoder(model: ModelRef) -> bool:
    config = read_json(model.weights.folder / "config.json")
    decodes = config.get("is_decoder") or config.get("is_encoder_decoder")
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes


def head_labels(model: ModelRef, trust_remote_code: bool = False) -> tuple[str, ...]:
    """Empty for an encoder with no classification head."""
    config = load_config(model, trust_remote_code)
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return tuple(str(config.id2label[at]) for at in range(config.num_labels)) if classifies else ()


class Encoder(nn.Module):
    def __init__(
        self,
        model: ModelRef,
        hardware: Hardware,
        trust_remote_code: bool,
        labels: Sequence[str] | None = None,
        problem_type: str = "single_label_classification",
    ) -> None:
        """With `labels` it is for training, and gets a new head unless it has one for just those.

        `problem_type` is saved with a trained head, and tells transformers how to read its logits.
        """
        super().__init__()
        self.separator: int | None = None
        if model.base:
            raise TiltyardError(f"{model.name} is an adapter on an encoder. Merge it with PEFT first.")
        config, fresh = (
            load_config(model, trust_remote_code),
            tuple(labels or ()) != head_labels(model, trust_remote_code),
        )
        self.hardware, self.averages = hardware, bool(labels) and config.model_type in _BERT_SHAPED
        if labels and fresh:
            config.id2label, config.label2id = dict(enumerate(labels)), {name: at for at, name in enumerate(labels)}
            config.update({"classifier_pooling": "mean"} if hasattr(config, "classifier_pooling") else {})
        if labels:
            config.problem_type = problem_type
        averaged = getattr(config, "last_layer_averages", False)
        self.averages &= fresh or averaged
        if self.averages and averaged:
            config.num_hidden_layers -= 1
        with explained(model, "an encoder"):
            options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code, "ignore_mismatched_sizes": True}
            self.network, loading = load_pretrained(
                AutoModelForSequenceClassification, model.folder, config=config, **options
            )
        prefix = self.network.base_model_prefix
        # Either kind would be left random, which only a new head may be.
        for name in sorted({*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}):
            if (name.startswith(prefix) and "pooler" not in name) or not (labels and fresh):
                raise TiltyardError(f"{model.name} has no weights that fit {name}. Fetch or save it again.")
        if self.averages and averaged:
            # A model that was saved without this key was not scaled.
            scale = getattr(config, "averaged_input_scale", 1.0)
            _scale_output(self.network.base_model.encoder.layer[-1], 1 / scale)
        if labels and fresh:
            self._start_head()
        self.to(hardware.device).eval()
        if hardware.dtype != torch.float32 and (fault := self._mixed_precision_fault()):
            say(f"{model.name} runs in fp32, because it fails in {hardware.precision}: {fault}.")
            self.hardware = replace(hardware, dtype=torch.float32)

    @property
    def head(self) -> nn.Linear:
        return [part for part in self.network.modules() if isinstance(part, nn.Linear)][-1]

    def forward(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Logits, shaped [text, label]."""
        ids, mask = self._padded(texts)
        with self.hardware.autocast(), self._averaging(mask) if self.averages else nullcontext():
            if self.separator is None:
                return self.network(input_ids=ids, attention_mask=mask).logits.float()
            second = (ids == self.separator).cumsum(1).clamp(max=1).roll(1, 1).index_fill(1, ids.new_zeros(1), 0)
            return self.network(input_ids=ids, attention_mask=mask, token_type_ids=second * mask).logits.float()

    def reading_pairs(self, tokenizer: Any) -> "Encoder":
        """BERT is told which of two texts each token belongs to."""
        self.separator = tokenizer.sep_token_id if any(tokenizer("a", "b").get("token_type_ids", ())) else None
        return self

    def means(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Each text's mean state, shaped [text, width]."""
        ids, mask = self._padded(texts)
        with self.hardware.autocast():
            return _mean(self.network.base_model(input_ids=ids, attention_mask=mask)[0], mask).float()

    @torch.no_grad()
    def save(self, tokenizer: Any, temperature: float, out: Path) -> None:
        """The temperature goes into the head, so that any program reads calibrated probabilities."""

        def write() -> None:
            saved = deepcopy(self)
            for part in saved.head.parameters():
                part.div_(temperature)
            if self.averages:
                layers = saved.network.base_model.encoder.layer
                scale = _scale_for_fp16(layers[-1])
                _scale_output(layers[-1], scale)
                layers.append(_averaging_layer(layers[-1]))
                saved.network.config.update(
                    {"num_hidden_layers": len(layers), "last_layer_averages": True, "averaged_input_scale": scale}
                )
            with safe_files.scratch(out) as scratch:
                saved.network.save_pretrained(scratch)
                tokenizer.save_pretrained(scratch)
                safe_files.install(scratch, out)

        ranks.on_main(write)

    @torch.no_grad()
    def _mixed_precision_fault(self) -> str | None:
        """Return why a small padded batch fails under autocast, as it does in DeBERTa v1, or None if it runs."""
        try:
            finite = bool(self([[5, 6, 7, 8], [5, 6]]).isfinite().all())
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return first_line(error)
        return None if finite else "its logits are not finite"

    @torch.no_grad()
    def _start_head(self) -> None:
        self.head.reset_parameters()
        if self.averages:
            dense = (self.network.base_model.pooler or self.network.classifier).dense
            nn.init.eye_(dense.weight).mul_(_QUIETER)
            dense.bias.zero_()

    def _padded(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        rows, device = [torch.as_tensor(text, dtype=torch.long) for text in texts], self.hardware.device
        ids = nn.utils.rnn.pad_sequence(rows, True, self.network.config.pad_token_id or 0)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
        return ids.to(device), mask.long().to(device)

    @contextmanager
    def _averaging(self, mask: Tensor) -> Iterator[None]:
        def average(_: Any, __: Any, hidden: Tensor) -> Tensor:
            return nn.functional.layer_norm(_mean(hidden, mask), hidden.shape[-1:], eps=1e-12)[:, None]

        with self.network.base_model.encoder.layer[-1].register_forward_hook(average):
            yield


def _mean(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _scale_for_fp16(layer: Any) -> float:
    """Return the factor for `layer`'s output that keeps the averaging layer after it within fp16, for any text.

    LayerNorm undoes the factor. It is a power of two, so that training can take it out again exactly.
    """
    norm = layer.output.LayerNorm
    # A normalised state is as long as the root of its width.
    longest = math.sqrt(len(norm.weight)) * float(norm.weight.abs().max()) + float(norm.bias.norm())
    return 2.0 ** math.floor(math.log2(_LONGEST_STATE / (longest * (_LOUDER + 1))))


@torch.no_grad()
def _scale_output(layer: Any, factor: float) -> None:
    for part in layer.output.LayerNorm.parameters():
        part.mul_(factor)


def _averaging_layer(model: Any) -> Any:
    """Queries of zero attend to every token alike, and a feed-forward part of zero adds nothing."""
    layer = deepcopy(model)
    for name, part in layer.named_parameters():
        part.fill_(1 if name.endswith("LayerNorm.weight") else 0)
    nn.init.eye_(layer.attention.self.value.weight)
    nn.init.eye_(layer.attention.output.dense.weight).mul_(_LOUDER)
    return layer
