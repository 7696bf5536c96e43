"""Save what was trained, with all that it needs to be asked as it was in training."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from tiltyard.core import ranks, safe_files
from tiltyard.models.adapters import EMBEDDINGS
from tiltyard.models.sharded import is_sharded, whole


def save_model(
    network: Any, tokenizer: Any, template: str | None, stops: list[int], out: Path, processor: Any = None
) -> None:
    """Write the weights with the template and stop tokens that they were trained with."""
    weights = None
    if any(map(is_sharded, network.parameters())):
        trained = {name for name, part in network.named_parameters() if part.requires_grad}
        trained |= {*filter(EMBEDDINGS.search, network.state_dict() if _keeps_embeddings(network) else ())}
        wanted = (
            pair for pair in network.state_dict().items() if pair[0] in trained or not isinstance(network, PeftModel)
        )
        joined = ((name, whole(part)) for name, part in wanted)
        tied = network.config.get_text_config().tie_word_embeddings
        weights = {name: part.cpu() for name, part in joined if ranks.is_main() and not (tied and "lm_head" in name)}
    ranks.on_main(lambda: _write_model(network, weights, tokenizer, template, stops, out, processor))


def _keeps_embeddings(network: Any) -> bool:
    """Whether the adapter came with frozen embeddings of its own, which the base cannot supply."""
    return bool(getattr(network, "keeps_embeddings", False))


def _write_model(
    network: Any, weights: Any, tokenizer: Any, template: str | None, stops: list[int], out: Path, processor: Any
) -> None:
    with safe_files.scratch(out) as scratch:
        if isinstance(network, PeftModel):
            config = network.active_peft_config
            if isinstance(config.target_modules, set):  # A set is saved in another order every time.
                config.target_modules = sorted(config.target_modules)
            network.save_pretrained(scratch, save_embedding_layers=_keeps_embeddings(network), state_dict=weights)
        else:
            network.save_pretrained(scratch, state_dict=weights)
        generation = getattr(network, "generation_config", None) or GenerationConfig()
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
        generation.to_json_file(scratch / "generation_config.json")
        if processor:
            processor.chat_template, processor.tokenizer = template, tokenizer
            processor.save_pretrained(scratch)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(scratch)
        (scratch / "README.md").unlink(missing_ok=True)
        safe_files.install(scratch, out)
