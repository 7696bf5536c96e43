"""An encoder with a head on every token, which plain transformers loads for token classification."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES

from tiltyard.core import ranks
from tiltyard.core.filenames import TAGGER_CODE
from tiltyard.core.storage import write_text
from tiltyard.models.encoder import Encoder, head_labels
from tiltyard.models.hardware import Hardware
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.windows import Texts

_ARCHITECTURE = "ForTokenClassification"
# The end of the saved code, which puts `ValidTags` on the model's own class. The pipeline knows that by its name.
_SAVED_CLASS = """

try:
    import transformers
except ImportError:  # A program that runs an ONNX graph needs only `best_tags`.
    pass
else:

    class {stock}(ValidTags, transformers.{stock}):
        pass
"""


def saved_tags(model: ModelRef, trust_remote_code: bool = False) -> tuple[str, ...]:
    """Return the tags of a model's head, in the order of its logits. Empty unless it is a token classifier."""
    return head_labels(model, trust_remote_code, _ARCHITECTURE)


def tags_every_token(model: ModelRef) -> bool:
    """Return whether Tiltyard trained this tagger. Other programs train only the first token of each word."""
    return bool(read_json(model.weights.folder / "config.json").get("tags_every_token"))


class Tagger(Encoder):
    """An encoder from lists of token ids to logits for each token. Its `labels` are the tags."""

    auto_class = transformers.AutoModelForTokenClassification
    architecture = _ARCHITECTURE

    def __init__(
        self, model: ModelRef, hardware: Hardware, trust_remote_code: bool, labels: Sequence[str] | None = None
    ) -> None:
        """With `labels` it is for training. A model that is a tagger already keeps what it knows of any of them."""
        saved = saved_tags(model, trust_remote_code)
        super().__init__(model, hardware, trust_remote_code, saved if labels and saved else labels)
        if labels and saved:
            self._change_tags(saved, labels)
        # If the model was a classifier, its averaging layer has been taken off, and a tagger is saved without one.
        self._pools_mean = False
        if getattr(self.network.config, "last_layer_averages", False):
            self.network.config.last_layer_averages = False

    def forward(self, texts: Texts) -> Tensor:
        """Return the fp32 logits of every token, one text after another, shaped [token, tag]."""
        return self.head(self.head_inputs(texts))

    def head_inputs(self, texts: Texts) -> Tensor:
        """Return what `head` turns into each token's logits, shaped [token, width]."""
        states = self.states(texts)
        # ModernBERT alone has a layer between the two.
        return self.network.head(states) if self.network.config.model_type == "modernbert" else states

    def save(self, tokenizer: Any, temperature: float, out: Path, *arguments: Any, **options: Any) -> None:
        """Write the model, and beside it the code with which transformers decodes its tags as Tiltyard does."""
        config = self.network.config
        config.tags_every_token = True
        code = Path(__file__).with_name(TAGGER_CODE).read_text(encoding="utf-8")
        # A model that transformers does not know keeps its own code.
        if stock := MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
            code += _SAVED_CLASS.format(stock=stock)
            config.auto_map = {self.auto_class.__name__: f"{Path(TAGGER_CODE).stem}.{stock}"}
        ranks.on_main(lambda: write_text(out / TAGGER_CODE, code))
        super().save(tokenizer, temperature, out, *arguments, **options)

    @torch.no_grad()
    def _change_tags(self, saved: Sequence[str], tags: Sequence[str]) -> None:
        """Replace the head by one for these tags, with the old weights of those that it has too."""
        old = self.head
        self.network.classifier = torch.nn.Linear(old.in_features, len(tags), device=self.hardware.device)
        self._initialise_head()
        for number, tag in enumerate(tags):
            if tag in saved:
                self.head.weight[number] = old.weight[saved.index(tag)]
                self.head.bias[number] = old.bias[saved.index(tag)]
        self.network.num_labels = len(tags)
        self.network.config.id2label = dict(enumerate(tags))
        self.network.config.label2id = {tag: number for number, tag in enumerate(tags)}

    @torch.no_grad()
    def _initialise_head(self) -> None:
        self.head.weight.normal_(std=0.02)
        self.head.bias.zero_()
