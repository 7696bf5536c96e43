"""Write a merged model that differs from its genesis in its numbers alone.

Genesis gives the layout: which tensors there are, their dtypes and their shards. The base gives the values, and the
adapter changes them. Metadata files are genesis's too, but for the few that training changed. The export's lineage
records those with their hashes, which is how `check.py` tells them from damage.
"""

import json
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from tiltyard.core.console import progress, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import TARGET_FILE
from tiltyard.core.hashing import file_hash
from tiltyard.exporting.merge import MergePlan, TensorChange, plan_merge
from tiltyard.exporting.shards import INDEX, StoredTensor, bare_name, by_bare_name, stored_tensors
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import load_tokenizer, stop_ids
from tiltyard.models.locate import METADATA_FILES, PROCESSOR_FILES, TOKENIZER_FILES, ModelRef, matching, read_json

# Old checkpoints also store attention masks and rotary tables, which are not weights.
_BUFFER_SUFFIXES = (".attn.bias", ".masked_bias", ".inv_freq")


def write_export(model: ModelRef, genesis: ModelRef, out: Path, trust_remote_code: bool) -> tuple[int, Lineage]:
    """Fill the empty folder `out`. Return how many adapter tensors were applied, and the export's lineage."""
    layout = stored_tensors(genesis.folder)
    base_tensors = by_bare_name(stored_tensors(model.weights.folder))
    _require_same_shapes(base_tensors, layout, model.weights, genesis)
    # What the base lacks, such as a vision tower, is read from genesis.
    sources = by_bare_name(layout) | base_tensors

    plan = plan_merge(model, sources, trust_remote_code) if model.base else MergePlan(changes={})
    if plan.untied:
        _add_untied_weight(plan.untied, sources, layout)
    total_bytes = _write_shards(layout, sources, plan, out)

    for file in matching(genesis.folder, (*METADATA_FILES, INDEX, "LICENSE*")):
        shutil.copyfile(file, out / file.name)
    for file in matching(model.folder, (TARGET_FILE,)):
        shutil.copyfile(file, out / file.name)

    replaced = _copy_trained_tokenizer(model, genesis, out, trust_remote_code)
    replaced |= _copy_trained_processor(model, out)
    rewritten = [
        *_changed_chat_files(model, genesis, trust_remote_code),
        *_changed_config_files(genesis, plan, layout, total_bytes),
    ]
    for name, text in rewritten:
        (out / name).write_bytes(text.encode())
        replaced[name] = file_hash(out / name)
    return plan.applied, Lineage(Lineage.of(model).prompts, replaced)


def _require_same_shapes(
    base_tensors: dict[str, StoredTensor], layout: dict[str, StoredTensor], base: ModelRef, genesis: ModelRef
) -> None:
    """Fail unless the base and genesis have the same tensors, in name and shape.

    The base may lack a whole tower that a text model never loads, but no part of the text model.
    """
    genesis_shapes = {bare_name(name): tensor.shape for name, tensor in layout.items()}
    mismatched = [name for name, tensor in base_tensors.items() if genesis_shapes.get(name) != tensor.shape]
    base_modules = {name.split(".")[0] for name in base_tensors}
    for name in genesis_shapes.keys() - base_tensors.keys():
        if name.split(".")[0] in base_modules and not name.endswith(_BUFFER_SUFFIXES):
            mismatched.append(name)
    if mismatched:
        raise TiltyardError(
            f"{base.name} and {genesis.name} differ in the name or shape of {min(mismatched)}. "
            "--genesis must be a model of the same architecture."
        )


def _add_untied_weight(
    pair: tuple[str, str], sources: dict[str, StoredTensor], layout: dict[str, StoredTensor]
) -> None:
    """Add the member of a tied pair that is not stored to `sources` and `layout`, as a copy of the other."""
    shared_source = next(sources[bare_name(name)] for name in pair if bare_name(name) in sources)
    shared_slot = next(slot for name, slot in layout.items() if bare_name(name) == bare_name(shared_source.name))
    for name in pair:
        if bare_name(name) not in sources:
            sources[bare_name(name)] = shared_source
            layout[name] = shared_slot


def _write_shards(layout: dict[str, StoredTensor], sources: dict[str, StoredTensor], plan: MergePlan, out: Path) -> int:
    """Write the merged tensors, holding one shard in memory at a time. Return their size in bytes."""

    def file_of(name: str) -> Path:
        return layout[name].file

    total_bytes = 0
    with progress("merge", len(layout)) as advance:
        for file, names in groupby(sorted(layout, key=file_of), key=file_of):
            shard = {}
            for name in names:
                change = plan.changes.get(bare_name(name))
                shard[name] = _merged_tensor(name, sources[bare_name(name)], layout[name], change)
                total_bytes += shard[name].nbytes
                advance()
            save_file(shard, out / file.name, metadata={"format": "pt"})
    return total_bytes


def _merged_tensor(name: str, source: StoredTensor, slot: StoredTensor, change: TensorChange | None) -> Tensor:
    """Return the source tensor with its change applied, rounded once to the dtype of its slot in genesis."""
    tensor = source.load()
    dtype = slot.load().dtype
    if change:
        narrowest_bytes = min(dtype.itemsize, tensor.element_size())
        if not dtype.is_floating_point or narrowest_bytes < 2:
            raise TiltyardError(f"{name} is quantised. Pass the full-precision model as --base and --genesis.")
        tensor = change.apply(tensor)
    return tensor.detach().to(dtype, copy=True).contiguous()


def _copy_trained_tokenizer(model: ModelRef, genesis: ModelRef, out: Path, trust_remote_code: bool) -> dict[str, str]:
    """Replace genesis's tokenizer if the model has other tokens. Return the copied files' hashes, by name."""
    trained_vocab = load_tokenizer(model, trust_remote_code).get_vocab()
    genesis_vocab = load_tokenizer(genesis, trust_remote_code).get_vocab()
    if trained_vocab == genesis_vocab:
        return {}
    say("The model has other tokens than genesis, so the export carries its tokenizer.")
    for file in matching(out, TOKENIZER_FILES):
        file.unlink()
    hashes = {}
    for file in matching(model.folder_with(*TOKENIZER_FILES), TOKENIZER_FILES):
        copy = shutil.copyfile(file, out / file.name)
        hashes[file.name] = file_hash(copy)
    return hashes


def _copy_trained_processor(model: ModelRef, out: Path) -> dict[str, str]:
    """Copy the files that say how images were sized in training, if they differ. Return their hashes, by name."""
    hashes = {}
    for file in matching(model.folder, PROCESSOR_FILES):
        copy = out / file.name
        if not copy.exists() or file_hash(file) != file_hash(copy):
            shutil.copyfile(file, copy)
            hashes[file.name] = file_hash(copy)
    return hashes


def _changed_chat_files(model: ModelRef, genesis: ModelRef, trust_remote_code: bool) -> Iterator[tuple[str, str]]:
    """Yield (file name, text) for the chat template and the stop tokens, where genesis's would serve it wrongly."""
    trained = load_tokenizer(model, trust_remote_code)
    original = load_tokenizer(genesis, trust_remote_code)
    tokenizer_replaced = trained.get_vocab() != original.get_vocab()
    if isinstance(trained.chat_template, str) and trained.chat_template != original.chat_template:
        say("The model was trained with another chat template than genesis's, so the export carries that one.")
        yield "chat_template.jinja", trained.chat_template
    elif tokenizer_replaced and isinstance(original.chat_template, str):
        # Genesis may have kept its template in one of the tokenizer files that were replaced.
        yield "chat_template.jinja", original.chat_template

    trained_stops = stop_ids(model)
    genesis_stops = stop_ids(genesis) or [original.eos_token_id]
    if set(trained_stops) - set(genesis_stops):
        say("The model was trained to stop at a token that genesis does not stop at, so the export adds it.")
        path = genesis.folder / "generation_config.json"
        generation_config = read_json(path) if path.exists() else {}
        yield path.name, json.dumps(generation_config | {"eos_token_id": trained_stops}, indent=2)


def _changed_config_files(
    genesis: ModelRef, plan: MergePlan, layout: dict[str, StoredTensor], total_bytes: int
) -> Iterator[tuple[str, str]]:
    """Yield (file name, text) for the config and the index of shards, if the embeddings were untied or resized."""
    config = read_json(genesis.folder / "config.json")
    if not plan.untied and not plan.resized_vocab:
        return
    text_config = config.get("text_config") or config
    if plan.untied:
        say("The adapter trained the embedding and the head apart, so the export stores both and unties them.")
        config["tie_word_embeddings"] = False
        text_config["tie_word_embeddings"] = False
    if plan.resized_vocab:
        say(f"The adapter resized the embeddings, so the export has {plan.resized_vocab:,} rows.")
        text_config["vocab_size"] = plan.resized_vocab
    yield "config.json", json.dumps(config, indent=2)

    if (genesis.folder / INDEX).exists():
        weight_map = {name: tensor.file.name for name, tensor in layout.items()}
        yield INDEX, json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
