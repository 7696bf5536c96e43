"""Write an encoder as an ONNX graph, by tracing transformers' own code for it.

The graph takes `input_ids` and `attention_mask`, shaped [text, token] and padded on the right. It does all that
Tiltyard does around the network, so that a program needs only a tokenizer beside it: it marks the second text of a
pair, reads a long text in windows, and gives `scores` beside `logits`. Thresholds and calibration are in the weights.
A model that can tell an unfamiliar text has the output `unfamiliar` too.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tiltyard.exporting.onnx_familiarity import FamiliarityGraph
from tiltyard.models.averaging_layer import MEAN_GAIN, is_averaging_layer
from tiltyard.models.encoder import Encoder
from tiltyard.models.windows import margin_of

_OPSET = 17


def write_graph(graph: "EncoderGraph", path: Path) -> None:
    """Write an encoder's graph, for batches of any shape."""
    ids = torch.full((2, 7), 5)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    by_token = {0: "text", 1: "token"}
    by_answer = by_token if graph.per_token else {0: "text"}
    axes = {"input_ids": by_token, "attention_mask": by_token} | dict.fromkeys(graph.outputs, by_answer)
    trace(graph, {"input_ids": ids, "attention_mask": mask}, graph.outputs, axes, path)


def trace(
    graph: nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    axes: dict[str, dict[int, str]],
    path: Path,
) -> None:
    """Write the operations by which a module turns these inputs into its `outputs`. `axes` may vary in size.

    Tracing takes a second and needs only onnx. The tracer warns of each branch that it meets, and the caller compares
    the graph with the model on other inputs instead.
    """
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            graph.eval(),
            tuple(inputs.values()),
            path,
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
        )


def as_scores(logits: Tensor, problem_type: str | None) -> Tensor:
    """Return each label's probability, or else the logits themselves if they are a score."""
    if problem_type == "multi_label_classification":
        return logits.sigmoid()
    if problem_type == "regression" or logits.shape[-1] == 1:
        return logits.clone()
    return logits.softmax(-1)


class EncoderGraph(nn.Module):
    """An encoder with `windows.split` written as operations on tensors, which a graph can hold."""

    def __init__(self, encoder: Encoder, per_token: bool, familiarity: FamiliarityGraph | None) -> None:
        """The encoder must be in fp32 on the CPU. It is changed, and must not be used again."""
        super().__init__()
        self.outputs = ["logits", "scores", "unfamiliar"] if familiarity else ["logits", "scores"]
        self._familiarity = familiarity
        self._features: list[Tensor] = []
        encoder.head.register_forward_pre_hook(lambda _, inputs: self._features.append(inputs[0]))
        self.network = encoder.network
        self.network.set_attn_implementation("eager")
        self.per_token = per_token
        self._separator_id = encoder.separator_id
        self._margin = margin_of(encoder.windows.length)
        self._step = encoder.windows.length - 2 - 2 * self._margin
        self._averaging = None
        if getattr(self.network.config, "last_layer_averages", False):
            layers = self.network.base_model.encoder.layer
            if is_averaging_layer(layers[-1]):
                self._averaging = layers[-1] = _Averaging(layers[-1])

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """Return the `outputs` for texts shaped [text, token]. A long text's logits are the mean over its windows."""
        # Each text's windows, shaped [text, window] with a mask of those that it has. `inner` counts its tokens without
        # the two markers and the margin at each end. Those are shared out evenly among `counts` windows.
        lengths = mask.sum(1, keepdim=True)
        inner = lengths - 2 - 2 * self._margin
        counts = (inner.clamp(min=1) + self._step - 1) // self._step
        numbers = _traced_arange(counts.max())
        has_window = numbers < counts
        starts = inner.clamp(min=0) * numbers // counts
        stops = torch.where(numbers == counts - 1, inner, inner.clamp(min=0) * (numbers + 1) // counts)

        # All the windows, shaped [window, token]. Each has its text's first and last token around it.
        text_of, number_of = has_window.nonzero().unbind(1)
        start = starts[text_of, number_of][:, None]
        size = stops[text_of, number_of][:, None] - start + 2 * self._margin + 2
        positions = _traced_arange(size.max())
        sources = torch.where(positions == size - 1, lengths[text_of] - 1, (start + positions) * (positions > 0))
        window_ids = ids[text_of].gather(1, torch.minimum(sources, mask.shape[1] - torch.ones_like(sources)))
        logits = self._window_logits(window_ids, (positions < size).long())

        problem_type = self.network.config.problem_type
        if self.per_token:
            logits = self._token_logits(logits, starts, has_window, mask)
            return logits, as_scores(logits, problem_type)
        shares = (torch.arange(ids.shape[0])[:, None] == text_of).float() / counts
        logits = shares @ logits
        if not self._familiarity:
            return logits, as_scores(logits, problem_type)
        logits, unfamiliar = self._familiarity(ids, mask, shares @ self._features.pop(), logits)
        return logits, as_scores(logits, problem_type), unfamiliar

    def _window_logits(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Run the network on windows. What follows the first separator is marked as the second text of a pair."""
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self._separator_id is not None:
            is_separator = (ids == self._separator_id).long()
            inputs["token_type_ids"] = (is_separator.cumsum(1) - is_separator > 0).long() * mask
        if self._averaging:
            self._averaging.mask = mask
        logits: Tensor = self.network(**inputs).logits
        return logits

    def _token_logits(self, logits: Tensor, starts: Tensor, has_window: Tensor, mask: Tensor) -> Tensor:
        """Return each token's logits in the window that owns it, shaped [text, token, tag]."""
        tokens = torch.arange(mask.shape[1]) * mask
        has_begun = (tokens[:, :, None] > starts[:, None] + self._margin) & has_window[:, None]
        number = (has_begun.long().sum(2) - 1).clamp(min=0)
        counts = has_window.long().sum(1, keepdim=True)
        return logits[counts.cumsum(0) - counts + number, tokens - starts.gather(1, number)]


def _traced_arange(end: Any) -> Tensor:
    """Return the numbers below a tensor's value. Turning that into an `int` first would fix it in the graph."""
    return torch.arange(end)


class _Averaging(nn.Module):
    """Stands in for a last layer that only mean-pools the tokens into the first, without its matrix products."""

    mask: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.norms = nn.Sequential(layer.attention.output.LayerNorm, layer.output.LayerNorm)

    def forward(self, hidden: Tensor, *_: Sequence[Any], **__: Any) -> Tensor:
        weights = self.mask[..., None].float()
        mean = (hidden * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        pooled: Tensor = self.norms(hidden[:, :1] + MEAN_GAIN * mean)
        return pooled
