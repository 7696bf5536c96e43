"""An exported model under ONNX Runtime, so that the very file that is deployed can be duelled.

`exporting/onnx_graph.py` and `exporting/onnx_ngrams.py` describe the graphs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.models.windows import Texts

EXACT_COPY_OF = "tiltyard_exact_copy_of"
"""The key, in the metadata of a graph that is not rounded, of the fingerprint of the model whose logits it gives."""
_INPUTS = {"input_ids", "attention_mask", "characters"}
# A graph computes padding too, so texts go together only if their lengths are within this factor.
_LENGTH_RATIO = 1.3
_BATCH_TOKENS = 2048


class OnnxEncoder:
    """From lists of token ids to logits, as an `Encoder` is."""

    def __init__(self, path: Path) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise TiltyardError(f"{path} cannot be loaded: {first_line(error)}. Export it again.") from error
        self._outputs = [one.name for one in self._session.get_outputs() if one.name != "scores"]
        if self._outputs[:1] != ["logits"] or not {one.name for one in self._session.get_inputs()} <= _INPUTS:
            raise TiltyardError(f"{path} is no graph that `tiltyard export --onnx` wrote. Name its folder instead.")

    @property
    def exact_copy_of(self) -> str | None:
        """The fingerprint of the model whose logits it gives, or None if it is rounded."""
        return self._session.get_modelmeta().custom_metadata_map.get(EXACT_COPY_OF)

    def __call__(self, texts: Texts) -> Tensor:
        """Return the logits, shaped [text, label] or, for a tagger, [token, tag] with one text after another."""
        return self.marked_logits(texts)[0]

    def marked_logits(self, texts: Texts) -> tuple[Tensor, list[bool]]:
        """Return the logits, and whether each text is unfamiliar."""
        groups = defaultdict(list)
        for index, text in enumerate(texts):
            groups[int(math.log(len(text) + 1, _LENGTH_RATIO))].append(index)
        results: dict[int, tuple[Tensor, bool]] = {}
        for group in groups.values():
            size = max(1, _BATCH_TOKENS // (len(texts[group[0]]) + 1))
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                results.update(zip(batch, self.run([texts[index] for index in batch]), strict=True))
        logits, unfamiliar = zip(*(results[index] for index in range(len(texts))), strict=True)
        return torch.cat(logits), list(unfamiliar)

    def run(self, texts: Texts, characters: Sequence[int] | None = None) -> list[tuple[Tensor, bool]]:
        """Return for each text of one padded batch its rows of logits, and whether it is unfamiliar.

        The graph of an n-gram model takes one text's `characters`, and its tokens only if it has an encoder too.
        """
        inputs = {} if characters is None else {"characters": torch.as_tensor(characters).long()}
        if texts:
            ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(text).long() for text in texts], batch_first=True)
            mask = torch.arange(ids.shape[1]) < torch.tensor([[len(text)] for text in texts])
            inputs |= {"input_ids": ids, "attention_mask": mask.long()}
        arrays = self._session.run(self._outputs, {name: tensor.numpy() for name, tensor in inputs.items()})
        logits = torch.from_numpy(arrays[0])
        unfamiliar = arrays[1].tolist() if len(arrays) > 1 else [False] * len(logits)
        if logits.ndim == 3:
            return [(own[: len(text)], False) for own, text in zip(logits, texts, strict=True)]
        return list(zip(logits.split(1), unfamiliar, strict=True))
