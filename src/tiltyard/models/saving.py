"""Save a trained language model or adapter, with all that it needs to be prompted as it was in training."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig

from tiltyard.core import ranks, safe_files
from tiltyard.models.adapters import EMBEDDINGS
from tiltyard.models.sharded import gathered, is_sharded


def save_model(
    network: Any, tokenizer: Any, template: str | None, stops: list[int], out: Path, processor: Any = None
) -> None:
    """Write the weights with the chat template and the stop tokens that they were trained with.

    Every rank must call this, and the main one writes.
    """
    state_dict = _gathered_state(network) if any(map(is_sharded, network.parameters())) else None

    def write() -> None:
        with safe_files.scratch(out) as scratch:
            _write_weights(network, state_dict, scratch)
            generation_config = getattr(network, "generation_config", None) or GenerationConfig()
            generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
            generation_config.to_json_file(scratch / "generation_config.json")
            if processor:
                processor.chat_template = template
                processor.tokenizer = tokenizer
                processor.save_pretrained(scratch)
            tokenizer.chat_template = template
            tokenizer.save_pretrained(scratch)
            (scratch / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
            safe_files.install(scratch, out)

    ranks.on_main(write)


def _gathered_state(network: Any) -> dict[str, Tensor]:
    """Return the tensors to save of a sharded model, whole and in main memory. It is empty but on the main rank."""
    state = network.state_dict()
    if isinstance(network, PeftModel):
        wanted = {name for name, parameter in network.named_parameters() if parameter.requires_grad}
        if _keeps_embeddings(network):
            wanted.update(filter(EMBEDDINGS.search, state))
        state = {name: tensor for name, tensor in state.items() if name in wanted}

    tied = network.config.get_text_config().tie_word_embeddings
    whole_state = {}
    for name, shard in state.items():
        tensor = gathered(shard)  # Every rank takes part in this, whether or not it keeps the result.
        is_tied_head = tied and "lm_head" in name
        if ranks.is_main() and not is_tied_head:
            whole_state[name] = tensor.cpu()
    return whole_state


def _write_weights(network: Any, state_dict: dict[str, Tensor] | None, folder: Path) -> None:
    """Write the weights and their config. With no `state_dict`, they are the network's own."""
    if not isinstance(network, PeftModel):
        network.save_pretrained(folder, state_dict=state_dict)
        return
    config = network.active_peft_config
    if isinstance(config.target_modules, set):  # A set is saved in another order every time.
        config.target_modules = sorted(config.target_modules)
    network.save_pretrained(folder, save_embedding_layers=_keeps_embeddings(network), state_dict=state_dict)


def _keeps_embeddings(network: Any) -> bool:
    """Return whether the adapter came with frozen embeddings of its own, which the base cannot supply."""
    return bool(getattr(network, "keeps_embeddings", False))
