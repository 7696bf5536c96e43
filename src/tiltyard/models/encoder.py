"""An encoder such as BERT with a classification head, which plain transformers loads as it is.

Mean pooling classifies better than the first token, which is all that BERT's stock head reads. So training puts the
mean of a text's states in the first token's place, and the saved model gets one more layer, the *averaging layer*,
whose uniform attention computes that mean. Loading a saved model for more training takes that layer off again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tiltyard.core import ranks, safe_files
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.storage import read_record
from tiltyard.models import averaging_layer
from tiltyard.models.hardware import Hardware, is_out_of_memory
from tiltyard.models.load import explained, load_config
from tiltyard.models.locate import ModelRef, is_ngram_model, read_json
from tiltyard.models.stock import load_pretrained
from tiltyard.models.windows import Texts, Windows, window_length

# The families whose layers are built as BERT's are, and so can be given an averaging layer.
_BERT_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")
# A new head scales the normalised mean by this, to where its tanh is nearly linear.
_POOLER_GAIN = 0.3
# Products in 16-bit integers move a logit by some thousandths. A label that is decided by less is computed exactly.
_CLOSE_CALL = 0.02
_CLASSIFIER = "ForSequenceClassification"


def is_encoder(model: ModelRef) -> bool:
    """Return whether a model is an encoder alone, such as BERT, or answers as one. It reads only config.json."""
    if is_ngram_model(model):
        return True
    config = read_json(model.weights.folder / "config.json")
    has_decoder = config.get("is_decoder") or config.get("is_encoder_decoder")
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder


def head_labels(model: ModelRef, trust_remote_code: bool = False, architecture: str = _CLASSIFIER) -> tuple[str, ...]:
    """Return the labels of a model's classification head, in the order of its logits. Empty if it has no such head."""
    if is_ngram_model(model):
        labels = read_record(model.folder / "config.json").get("id2label", {}).values()
        return tuple(labels) if architecture == _CLASSIFIER else ()
    config = load_config(model, trust_remote_code)
    if not any(name.endswith(architecture) for name in config.architectures or ()):
        return ()
    return tuple(str(config.id2label[index]) for index in range(config.num_labels))


class FastPath(Protocol):
    """A faster way to compute what the stock model does. `engine/encoder` supplies it."""

    in_fp32: "FastPath | None"
    """The same path with exact products, if this one rounds them though the user did not ask for that."""

    def states(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        """Return the last hidden state of each real token of a padded batch, shaped [token, width]."""

    def classify(self, pooled: Tensor) -> Tensor:
        """Return the head's logits for one state a text."""


class Encoder(nn.Module):
    """An encoder and its classification head, from lists of token ids to logits. A text may be of any length.

    With `labels` it is for training, and gets a new head unless it has one for just those labels. `problem_type` is
    saved with a trained head, and tells transformers how to read its logits.
    """

    auto_class: Any = AutoModelForSequenceClassification
    """The class of transformers that loads the model with its head."""
    architecture = _CLASSIFIER
    """How the name of that class ends in a saved config."""
    fast_path: FastPath | None = None
    """What computes the model in place of the stock code. `with_fast_path` sets it, once the two have agreed."""
    frozen_layers = 0
    """How many of the lowest layers `freeze_layers` has frozen."""

    def __init__(
        self,
        model: ModelRef,
        hardware: Hardware,
        trust_remote_code: bool,
        labels: Sequence[str] | None = None,
        problem_type: str = "single_label_classification",
    ) -> None:
        super().__init__()
        if model.base:
            raise TiltyardError(f"{model.name} is an adapter on an encoder. Merge it with PEFT first.")
        self.hardware = hardware
        self._only_answers = not labels
        self.separator_id: int | None = None

        config = load_config(model, trust_remote_code)
        self.windows = Windows(window_length(config), hardware.device)
        saved_labels = head_labels(model, trust_remote_code, self.architecture)
        kept_rows = _saved_positions(labels or (), saved_labels)
        new_head = bool(labels) and not kept_rows
        self.has_new_head = new_head
        if labels:
            config.problem_type = problem_type
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: index for index, label in enumerate(labels)}
        if new_head and hasattr(config, "classifier_pooling"):  # ModernBERT can pool the mean by itself.
            config.classifier_pooling = "mean"

        # A head that was trained on the first token goes on reading that.
        has_averaging_layer = getattr(config, "last_layer_averages", False)
        self._pools_mean = bool(labels) and config.model_type in _BERT_FAMILIES and (new_head or has_averaging_layer)
        drops_averaging_layer = self._pools_mean and has_averaging_layer
        if drops_averaging_layer:
            config.num_hidden_layers -= 1

        self.network = _load_network(self.auto_class, model, config, trust_remote_code, new_head)
        if drops_averaging_layer:
            scale = getattr(config, "averaged_input_scale", 1.0)  # A model that was saved without it was not scaled.
            averaging_layer.scale_output(self._layers[-1], 1 / scale)
        if new_head:
            self._initialise_head()
        elif kept_rows:
            self.head.load_state_dict({name: weight[kept_rows] for name, weight in self.head.state_dict().items()})

        self.to(hardware.device).eval()
        if hardware.dtype != torch.float32 and (fault := self._mixed_precision_fault()):
            say(f"{model.name} runs in fp32, because it fails in {hardware.precision}: {fault}.")
            self.hardware = replace(hardware, dtype=torch.float32)

    @property
    def head(self) -> nn.Linear:
        """The last linear layer, which gives the logits."""
        linear_layers = [module for module in self.network.modules() if isinstance(module, nn.Linear)]
        return linear_layers[-1]

    def forward(self, texts: Texts) -> Tensor:
        """Return the fp32 logits, shaped [text, label]. Those of a long text are the mean of its windows'."""
        return self.windows.mean(self._window_logits, texts)

    def head_inputs(self, texts: Texts) -> Tensor:
        """Return what `head` turns into each text's logits, shaped [text, width]."""

        def of_windows(windows: Texts) -> Tensor:
            inputs = []
            with self.head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
                self._window_logits(windows)
            return inputs[-1].float()

        return self.windows.mean(of_windows, texts)

    def states(self, texts: Texts) -> Tensor:
        """Return the fp32 last hidden states of every token, one text after another, shaped [token, width]."""
        return self.windows.joined(self._window_states, texts)

    def _window_logits(self, texts: Texts) -> Tensor:
        inputs = self._inputs(texts)
        if self.fast_path:
            pooled = self._pooled(self.fast_path, inputs)
            logits = self.fast_path.classify(pooled)
            if self._only_answers and self.fast_path.in_fp32 and (close := self._close_calls(logits)).any():
                close_inputs = {name: values[close] for name, values in inputs.items()}
                pooled[close] = self._pooled(self.fast_path.in_fp32, close_inputs)
                return self.fast_path.classify(pooled)
            return logits
        pooling = self._mean_pooling(inputs["attention_mask"]) if self._pools_mean else nullcontext()
        with self.hardware.autocast(), pooling:
            return self.network(**inputs).logits.float()

    def _pooled(self, path: FastPath, inputs: dict[str, Tensor]) -> Tensor:
        """Return the state that the head reads of each text, shaped [text, width]."""
        states = path.states(**inputs)
        lengths = inputs["attention_mask"].sum(1)
        return _normalised(packed_mean(states, lengths)) if self._pools_mean else states[lengths.cumsum(0) - lengths]

    def _close_calls(self, logits: Tensor) -> Tensor:
        """Return which texts have logits whose rounding could change their labels."""
        if self.network.config.problem_type == "multi_label_classification":
            return logits.abs().amin(1) < _CLOSE_CALL
        near_best = logits > logits.amax(1, keepdim=True) - _CLOSE_CALL
        return near_best.sum(1) > 1

    def _window_states(self, texts: Texts) -> Tensor:
        inputs = self._inputs(texts)
        if self.fast_path:
            return self.fast_path.states(**inputs)
        with self.hardware.autocast():
            hidden = self.network.base_model(**inputs)[0]
        return hidden[inputs["attention_mask"].bool()].float()

    def freeze_layers(self, count: int) -> None:
        """Freeze the embeddings and the lowest layers, and turn off their dropout, so that their output is fixed."""
        total = self.network.config.num_hidden_layers
        base = self.network.base_model
        stacks = [module for module in base.modules() if isinstance(module, nn.ModuleList) and len(module) == total]
        if not stacks or count >= total:
            raise TiltyardError(f"--frozen-layers must be under {total if stacks else 1} for this model.")
        # Everything outside the layers lies below them, but for the pooler.
        trained = [*stacks[0][count:], *(module for name, module in base.named_children() if name == "pooler")]
        trained_modules = {part for module in trained for part in module.modules()}
        for module in set(base.modules()) - trained_modules:
            for weight in module.parameters(recurse=False):
                weight.requires_grad_(False)
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        self.frozen_layers = count

    def reading_pairs(self, tokenizer: Any) -> "Encoder":
        """Return this encoder, set to read pairs of texts. BERT must be told which of the two each token belongs to."""
        uses_segments = any(tokenizer("a", "b").get("token_type_ids", ()))
        self.separator_id = tokenizer.sep_token_id if uses_segments else None
        return self

    def means(self, texts: Texts) -> Tensor:
        """Return the mean of each text's last hidden states, shaped [text, width]."""
        lengths = torch.tensor([len(text) for text in texts], device=self.hardware.device)
        return packed_mean(self.states(texts), lengths)

    def frozen_features(self, texts: Texts) -> Tensor:
        """Return what a linear head should read of an encoder that is not trained, shaped [text, width]."""
        return _normalised(self.means(texts))

    @torch.no_grad()
    def rescale_head(self, unit: float, origin: float) -> None:
        """Make each logit `origin + unit * logit`."""
        self.head.weight.mul_(unit)
        self.head.bias.mul_(unit).add_(origin)

    @torch.no_grad()
    def save(self, tokenizer: Any, temperature: float, out: Path, unit: float = 1.0, origin: float = 0.0) -> None:
        """Write a folder that plain transformers loads.

        The temperature is divided into the head, so that any program reads calibrated probabilities. A score's `unit`
        and `origin` are folded into it too.
        """

        def write() -> None:
            saved = deepcopy(self, memo={id(self.fast_path): None})  # That may hold a gigabyte of states.
            for parameter in saved.head.parameters():
                parameter.div_(temperature)
            saved.rescale_head(unit, origin)
            if saved._pools_mean:
                averaging_layer.append_to(saved.network)
            with safe_files.scratch(out) as scratch:
                saved.network.save_pretrained(scratch)
                tokenizer.save_pretrained(scratch)
                safe_files.install(scratch, out)

        ranks.on_main(write)

    @property
    def _layers(self) -> Any:
        """The transformer layers of a model in one of BERT's families."""
        return self.network.base_model.encoder.layer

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
    def _initialise_head(self) -> None:
        """Randomise the head. The dense layer before it starts by passing the mean through."""
        self.head.reset_parameters()
        if self._pools_mean:
            # BERT keeps that layer in its pooler, and RoBERTa in its classifier.
            dense = (self.network.base_model.pooler or self.network.classifier).dense
            nn.init.eye_(dense.weight).mul_(_POOLER_GAIN)
            dense.bias.zero_()

    def _inputs(self, texts: Texts) -> dict[str, Tensor]:
        """Return the stock model's arguments for these texts."""
        ids, mask = self._padded(texts)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.separator_id is not None:
            inputs["token_type_ids"] = _segment_ids(ids, self.separator_id) * mask
        return inputs

    def _padded(self, texts: Texts) -> tuple[Tensor, Tensor]:
        """Return the ids and the attention mask on the device, both shaped [text, token]."""
        rows = [torch.as_tensor(text, dtype=torch.long) for text in texts]
        pad_id = self.network.config.pad_token_id or 0
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)
        lengths = torch.tensor([[len(row)] for row in rows])
        mask = torch.arange(ids.shape[1]) < lengths
        return ids.to(self.hardware.device), mask.long().to(self.hardware.device)

    @contextmanager
    def _mean_pooling(self, mask: Tensor) -> Iterator[None]:
        """Make the last layer return what an averaging layer would: the normalised mean, shaped [text, 1, width]."""

        def pool(_module: Any, _inputs: Any, hidden: Tensor) -> Tensor:
            return _normalised(_masked_mean(hidden, mask))[:, None]

        with self._layers[-1].register_forward_hook(pool):
            yield


def _saved_positions(labels: Sequence[str], saved_labels: Sequence[str]) -> list[int]:
    """Return where a saved head has each label, if its labels are these in any order or case. Otherwise empty."""
    for spelt in (str, str.casefold):
        wanted = [spelt(label) for label in labels]
        saved = [spelt(label) for label in saved_labels]
        if sorted(wanted) == sorted(set(saved)) == sorted(saved):
            return [saved.index(label) for label in wanted]
    return []


def _load_network(auto_class: Any, model: ModelRef, config: Any, trust_remote_code: bool, new_head: bool) -> Any:
    """Return the fp32 model. A weight that is missing or misshapen would stay random, which only a new head may."""
    with explained(model, "an encoder"):
        network, loading = load_pretrained(
            auto_class,
            model.folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,
        )
    misshapen = [name for name, *_ in loading["mismatched_keys"]]
    for name in sorted({*loading["missing_keys"], *misshapen}):
        in_head = not name.startswith(network.base_model_prefix) or "pooler" in name
        if not (new_head and in_head):
            raise TiltyardError(f"{model.name} has no weights that fit {name}. Fetch or save it again.")
    return network


def _segment_ids(ids: Tensor, separator_id: int) -> Tensor:
    """Return 0 for each token up to and with the first separator, and 1 after it, shaped [text, token]."""
    from_separator = (ids == separator_id).cumsum(dim=1).clamp(max=1)
    after_separator = from_separator.roll(1, dims=1)
    return after_separator.index_fill(dim=1, index=ids.new_zeros(1), value=0)


def _masked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over real tokens, from [text, token, width] to [text, width]."""
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def packed_mean(states: Tensor, lengths: Tensor) -> Tensor:
    """Return the mean of each text's states, from [token, width] to [text, width]."""
    if not states.is_cpu:  # A GPU adds into an index in no fixed order.
        return torch.stack([text.mean(0) for text in states.split(lengths.tolist())])
    sums = states.new_zeros(len(lengths), states.shape[1]).index_add(0, torch.repeat_interleave(lengths), states)
    return sums / lengths[:, None]


def _normalised(states: Tensor) -> Tensor:
    return nn.functional.layer_norm(states, [int(states.shape[-1])], eps=1e-12)
