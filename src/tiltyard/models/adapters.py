"""Apply a PEFT adapter to its base model, whichever tool made it, and merge it into that model's weights.

PEFT only warns of a tensor that fits nowhere, and the model would then differ from the one that was trained.
Here every tensor is applied, or it is an error.
"""

import re
import warnings
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.utils import AuxiliaryTrainingWrapper
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tiltyard.core.errors import TiltyardError
from tiltyard.models.locate import ModelRef
from tiltyard.models.stock import import_bitsandbytes

# PEFT stores the embeddings and the head whole when they were resized, or trained under another name.
EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head|embed_out)(\.base_layer)?\.weight$")
# The frozen embeddings inside PEFT's wrapper for trainable tokens.
_TOKEN_WEIGHTS = re.compile(r"\.token_adapter\.base_layer\.")
_LORA_MATRIX = re.compile(r"\.lora_[AB]\.")
_SAVED_MODULE = re.compile(r"\.modules_to_save(\.default)?\.")


class Adapter:
    """The config and the tensors of a saved adapter, read into main memory."""

    def __init__(self, model: ModelRef) -> None:
        self.model = model
        self.config = PeftConfig.from_pretrained(model.folder)
        if self.config.is_prompt_learning or getattr(self.config, "alora_invocation_tokens", None):
            raise TiltyardError(
                f"{model.name} changes the model's input or only some tokens, so it cannot be merged into weights. "
                "Serve it with PEFT, and name that endpoint."
            )
        self.tensors: dict[str, torch.Tensor] = load_peft_weights(str(model.folder), device="cpu")

    @property
    def leaves_base_alone(self) -> bool:
        """Whether attaching the adapter changes no weight of the base, so that another model may share those.

        PiSSA and its like subtract their initial value from the base, and some adapters replace biases or embeddings.
        """
        plain_initialisation = getattr(self.config, "init_lora_weights", None) in (True, False, "gaussian")
        return plain_initialisation and all(_LORA_MATRIX.search(name) for name in self.tensors)

    def rows(self, base_rows: int) -> int:
        """Return the number of rows that the embeddings had when the adapter was trained, given the base's number."""
        for name, tensor in self.tensors.items():
            if EMBEDDINGS.search(_TOKEN_WEIGHTS.sub(".", name)):
                return len(tensor)
        return max([base_rows, *(token + 1 for token in self._trained_tokens())])

    def attach(self, network: Any) -> Any:
        """Return the base model `network` as a PEFT model with this adapter, which is trainable and not merged."""
        import_bitsandbytes()
        resize_embeddings(network, self.rows(network.config.get_text_config().vocab_size))
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)  # PiSSA's fast form finds what to subtract from the base by a randomised SVD.
            # PEFT would read the file onto a GPU wherever there is one, even for a model on the CPU.
            options = {"is_trainable": True, "torch_device": "cpu"}
            adapted = PeftModel.from_pretrained(network, self.model.folder, **options)
            # Only this second way of loading reports the tensors that did not fit.
            loading = adapted.load_adapter(self.model.folder, "default", **options)
        unused = [name for name in loading.unexpected_keys if not self._is_spare_copy(name)]
        self.require_applied(unused, loading.missing_keys)

        # `save_model` reads this, since the base cannot supply frozen weights that came with the adapter.
        has_frozen_weights = any(
            name in self.tensors and not parameter.requires_grad for name, parameter in adapted.named_parameters()
        )
        adapted.keeps_embeddings = has_frozen_weights or any(map(_TOKEN_WEIGHTS.search, self.tensors))
        return adapted

    def require_applied(self, unused: list[str], missing: list[str]) -> None:
        """Raise if the adapter has tensors that found no place in the model, or lacks some that it should have."""
        if unused:
            raise TiltyardError(
                f"{len(unused)} of the adapter's {len(self.tensors)} tensors cannot be applied, such as {min(unused)}. "
                f"Check that {self.model.weights.name} is the base of {self.model.name}."
            )
        if missing:
            raise TiltyardError(f"{self.model.name} lacks the tensor {min(missing)}. Check that the base is right.")

    def _trained_tokens(self) -> list[int]:
        """Return the ids of the tokens whose rows the adapter trains. A config has one list, or one for each module."""
        config = self.config
        tokens = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
        if isinstance(tokens, dict):
            return [token for module_tokens in tokens.values() for token in module_tokens or ()]
        return list(tokens)

    def _is_spare_copy(self, name: str) -> bool:
        """After resizing, PEFT saves a second copy of a whole module, under a name that it never reads."""
        original = _SAVED_MODULE.sub(".", name)
        return original != name and original in self.tensors


def model_class(config: Any, adapter: Adapter | None = None, images: bool = False) -> Any:
    """Return the Auto class that loads a model.

    An image-text model loads as its language model alone where it can, unless the adapter's names need all of it or,
    with no adapter, `images` asks for that.
    """
    wants_whole_model = any(".language_model." in name for name in adapter.tensors) if adapter else images
    is_image_text = type(config) in AutoModelForImageTextToText._model_mapping
    loads_as_text = type(config) in AutoModelForCausalLM._model_mapping
    if is_image_text and (wants_whole_model or not loads_as_text):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


@torch.no_grad()
def resize_embeddings(network: Any, rows: int) -> None:
    """Give the embeddings and the head `rows` rows. A new row is the mean of the others, so every load is the same."""
    old_rows = network.config.get_text_config().vocab_size
    if old_rows == rows:
        return
    with torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(rows, mean_resizing=False)
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[old_rows:] = parameter[:old_rows].float().mean(0)


def fold_whole_modules(network: Any) -> None:
    """Replace PEFT's wrappers for trained tokens and whole modules by plain modules, in a model that only answers.

    PEFT would otherwise rebuild the embeddings from their trained rows for every token.
    """
    for name, module in list(network.named_modules()):
        if isinstance(module, AuxiliaryTrainingWrapper):
            plain = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            network.set_submodule(name, plain)


@torch.no_grad()
def merged(network: Any) -> Any:
    """Return a PEFT model as a plain one, by PEFT's own merge.

    An update to one of two tied matrices must not reach the other. So they are untied first, and are tied again only if
    they are still equal.
    """
    was_tied = network.config.get_text_config().tie_word_embeddings
    _untie_weights(network)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        plain = network.merge_and_unload()

    embedding = plain.get_input_embeddings()
    head = plain.get_output_embeddings()
    tied = was_tied and embedding.weight.equal(head.weight)
    if tied:
        head.weight = embedding.weight
    plain.config.tie_word_embeddings = tied
    plain.config.get_text_config().tie_word_embeddings = tied
    return plain


def _untie_weights(network: Any) -> None:
    """Give a copy of its weight to each module that shares one with an earlier module."""
    seen: set[torch.Tensor] = set()
    for module in network.modules():
        weight = module._parameters.get("weight")
        if weight is None:
            continue
        if weight in seen:
            module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
        seen.add(weight)
