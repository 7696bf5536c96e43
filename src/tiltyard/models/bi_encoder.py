"""An encoder that reads the two texts of a pair apart, as a model that was trained for similarity expects.

`Encoder` reads them together, as a cross-encoder. That can learn more, but starts from nothing. A bi-encoder starts
from the cosine of the two embeddings. `modeling_bi_encoder.py` defines it, and this class runs it on the fast path.
"""

import torch
from torch import Tensor

from tiltyard.models.encoder import Encoder
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.modeling_bi_encoder import BiEncoderForSequenceClassification, pair_features, split_pairs
from tiltyard.models.windows import Texts


def is_bi_encoder(model: ModelRef) -> bool:
    """Return whether a model was saved as a bi-encoder. It reads only config.json."""
    return BiEncoder.architecture in (read_json(model.weights.folder / "config.json").get("architectures") or ())


class BiEncoder(Encoder):
    """From pairs, each as the one list of token ids that a tokenizer makes of two texts, to logits."""

    auto_class = BiEncoderForSequenceClassification
    architecture = BiEncoderForSequenceClassification.__name__

    def frozen_features(self, texts: Texts) -> Tensor:
        return pair_features(*self.embeddings(texts).unbind(1))

    def embeddings(self, pairs: Texts) -> Tensor:
        """Return the embeddings of each pair's two texts, shaped [pair, 2, width]."""
        ids, mask = self._padded(pairs)
        first_mask, second_ids, second_mask = split_pairs(ids, mask)
        firsts = [text[real.bool()].tolist() for text, real in zip(ids, first_mask, strict=True)]
        seconds = [text[real.bool()].tolist() for text, real in zip(second_ids, second_mask, strict=True)]
        return torch.stack(self.means(firsts + seconds).chunk(2), dim=1)

    def _window_logits(self, texts: Texts) -> Tensor:
        logits: Tensor = self.head(self.frozen_features(texts))
        return logits

    def _initialise_head(self) -> None:
        """Randomise the head. The model pools by itself, so it needs no averaging layer."""
        self.head.reset_parameters()
        self._pools_mean = False
        self.network.config.last_layer_averages = False
