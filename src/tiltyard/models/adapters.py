"""Put an adapter on its base, whichever tool made it. Every tensor is applied, or it is an error."""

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
_TOKEN_WEIGHTS = re.compile(r"\.token_adapter\.base_layer\.")


class Adapter:
    def __init__(self, model: ModelRef) -> None:
        self.model, self.config = model, PeftConfig.from_pretrained(model.folder)
        if self.config.is_prompt_learning or getattr(self.config, "alora_invocation_tokens", None):
            raise TiltyardError(
                f"{model.name} changes the model's input or only some tokens, so it cannot be merged into weights. "
                "Serve it with PEFT, and name that endpoint."
            )
        self.tensors: dict[str, torch.Tensor] = load_peft_weights(str(model.folder), device="cpu")

    @property
    def leaves_base_alone(self) -> bool:
        """PiSSA and its like take their share out of the base, and some adapters replace its biases or embeddings."""
        plain = getattr(self.config, "init_lora_weights", None) in (True, False, "gaussian")
        return plain and all(re.search(r"\.lora_[AB]\.", name) for name in self.tensors)

    def rows(self, of_base: int) -> int:
        """How many tokens the model had when the adapter was trained."""
        for name, tensor in self.tensors.items():
            if EMBEDDINGS.search(_TOKEN_WEIGHTS.sub(".", name)):
                return len(tensor)
        own = getattr(self.config, "trainable_token_indices", None) or getattr(self.config, "token_indices", None) or []
        return max([of_base, *(max(ids) + 1 for ids in (own.values() if isinstance(own, dict) else [own]) if ids)])

    def attach(self, network: Any) -> Any:
        import_bitsandbytes()
        resize(network, self.rows(network.config.get_text_config().vocab_size))
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)  # PiSSA's fast form takes its share out of the base by a randomised SVD.
            # PEFT would read the file onto a GPU wherever there is one, even for a model on the CPU.
            options = {"is_trainable": True, "torch_device": "cpu"}
            worn = PeftModel.from_pretrained(network, self.model.folder, **options)
            found = worn.load_adapter(self.model.folder, "default", **options)  # It tells what did not fit.
        # After resizing, PEFT saves a second copy of a whole module, under a name that it never reads.
        twins = {name: re.sub(r"\.modules_to_save(\.default)?\.", ".", name) for name in found.unexpected_keys}
        unused = [name for name, twin in twins.items() if twin == name or twin not in self.tensors]
        self.require_applied(unused, found.missing_keys)
        own = (part for name, part in worn.named_parameters() if name in self.tensors and not part.requires_grad)
        worn.keeps_embeddings = next(own, None) is not None or any(map(_TOKEN_WEIGHTS.search, self.tensors))
        return worn

    def require_applied(self, unused: list[str], absent: list[str]) -> None:
        if unused:
            raise TiltyardError(
                f"{len(unused)} of the adapter's {len(self.tensors)} tensors cannot be applied, such as {min(unused)}. "
                f"Check that {self.model.weights.name} is the base of {self.model.name}."
            )
        if absent:
            raise TiltyardError(f"{self.model.name} lacks the tensor {min(absent)}. Check that the base is right.")


def model_class(config: Any, adapter: Adapter | None = None, images: bool = False) -> Any:
    """An image-text model loads as its text alone where it can, unless `images` or the adapter's names need it all."""
    wrapped = any(".language_model." in name for name in adapter.tensors) if adapter else images
    whole = type(config) in AutoModelForImageTextToText._model_mapping
    alone = type(config) in AutoModelForCausalLM._model_mapping
    return AutoModelForImageTextToText if whole and (wrapped or not alone) else AutoModelForCausalLM


@torch.no_grad()
def resize(network: Any, rows: int) -> None:
    """A new row is the mean of the others, and so the same at every load."""
    if (before := network.config.get_text_config().vocab_size) != rows:
        with torch.random.fork_rng([]):
            network.resize_token_embeddings(rows, mean_resizing=False)
        for end in (network.get_input_embeddings(), network.get_output_embeddings()):
            for part in end.parameters():
                part[before:] = part[:before].float().mean(0)


def fold_whole_modules(network: Any) -> None:
    """For answering. PEFT would rebuild the embeddings from their trained rows for every token."""
    wrappers = [pair for pair in network.named_modules() if isinstance(pair[1], AuxiliaryTrainingWrapper)]
    for name, wrapper in wrappers:
        network.set_submodule(name, wrapper.unload_and_optionally_merge_module(True, False, None))


@torch.no_grad()
def merged(network: Any) -> Any:
    """PEFT's own merge. An update to one of two tied matrices must not reach the other, so they are parted first."""
    holders, tied = dict[torch.Tensor, Any](), network.config.get_text_config().tie_word_embeddings
    for module in network.modules():
        weight = module._parameters.get("weight")
        if weight is not None and holders.setdefault(weight, module) is not module:
            module.weight = torch.nn.Parameter(weight.clone(), False)
    with warnings.catch_warnings():  # They are tied again below, where they can be.
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        plain = network.merge_and_unload()
    embedding, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    if tied := tied and embedding.weight.equal(head.weight):
        head.weight = embedding.weight
    plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = tied
    return plain
