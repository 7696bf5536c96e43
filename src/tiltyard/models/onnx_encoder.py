"""An exported encoder under ONNX Runtime, so that the very file that is deployed can be duelled."""

import math
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.models.windows import Texts

_LENGTH_RATIO = 1.3


class OnnxEncoder:
    """From lists of token ids to logits, as an `Encoder` is. `exporting/onnx_graph.py` describes the graph."""

    def __init__(self, path: Path) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise TiltyardError(f"{path} cannot be loaded: {first_line(error)}. Export it again.") from error
        if [one.name for one in self._session.get_inputs()] != ["input_ids", "attention_mask"]:
            raise TiltyardError(f"{path} is no encoder that `tiltyard export --onnx` wrote. Name its folder instead.")

    def __call__(self, texts: Texts) -> Tensor:
        """Return the logits, shaped [text, label] or, for a tagger, [token, tag] with one text after another."""
        # The graph computes padding too, so texts go together only if their lengths are near each other.
        groups = defaultdict(list)
        for index, text in enumerate(texts):
            groups[int(math.log(len(text) + 1, _LENGTH_RATIO))].append(index)
        logits: dict[int, Tensor] = {}
        for group in groups.values():
            logits.update(zip(group, self.padded([texts[index] for index in group]), strict=True))
        return torch.cat([logits[index] for index in range(len(texts))])

    def padded(self, texts: Texts) -> list[Tensor]:
        """Return each text's logits from one padded batch: a row, or a row for each of its tokens."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(text).long() for text in texts], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(text)] for text in texts])
        inputs = {"input_ids": ids.numpy(), "attention_mask": mask.long().numpy()}
        logits = torch.from_numpy(self._session.run(["logits"], inputs)[0])
        return [own[: len(text)] if own.ndim == 2 else own[None] for own, text in zip(logits, texts, strict=True)]
