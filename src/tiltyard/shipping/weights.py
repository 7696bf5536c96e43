"""Write a merged model that differs from genesis in its numbers alone."""

import json
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file

from tiltyard.core.console import progress, say
from tiltyard.core.contents import CONSTRAINT
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import load_tokenizer, stop_ids
from tiltyard.models.locate import METADATA_FILES, PROCESSOR_FILES, TOKENIZER_FILES, Located, matching, read_json
from tiltyard.shipping.merge import Merge, plan_merge
from tiltyard.shipping.shards import INDEX, Stored, bare_name, stored_tensors


def write_export(model: Located, genesis: Located, out: Path, trust_remote_code: bool) -> tuple[int, Lineage]:
    """Fill the empty folder `out`. Returns how many adapter tensors were applied, and the export's lineage."""
    layout = stored_tensors(genesis.folder)
    sources = {bare_name(name): tensor for name, tensor in stored_tensors(model.weights.folder).items()}
    _require_same_shapes(sources, layout, model.weights, genesis)
    sources = {bare_name(name): tensor for name, tensor in layout.items()} | sources
    merge = plan_merge(model, sources, trust_remote_code) if model.base else Merge({})
    if merge.untied:
        shared = next(sources[bare_name(name)] for name in merge.untied if bare_name(name) in sources)
        twin = next(tensor for name, tensor in layout.items() if bare_name(name) == bare_name(shared.name))
        for name in merge.untied:
            if bare_name(name) not in sources:
                sources[bare_name(name)], layout[name] = shared, twin

    size = 0
    with progress("merge", len(layout)) as advance:
        for file, names in groupby(sorted(layout, key=lambda name: layout[name].file), lambda name: layout[name].file):
            shard = {}
            for name in names:
                tensor, dtype = sources[bare_name(name)].load(), layout[name].load().dtype
                if change := merge.changes.get(bare_name(name)):
                    if not dtype.is_floating_point or min(dtype.itemsize, tensor.element_size()) < 2:
                        raise TiltyardError(
                            f"{name} is quantised. Pass the full-precision model as --base and --genesis."
                        )
                    tensor = change.apply(tensor)
                shard[name] = tensor.detach().to(dtype, copy=True).contiguous()
                size += shard[name].nbytes
                advance()
            save_file(shard, out / file.name, metadata={"format": "pt"})

    for file in matching(genesis.folder, (*METADATA_FILES, INDEX, "LICENSE*")):
        shutil.copyfile(file, out / file.name)
    for file in matching(model.folder, (CONSTRAINT,)):
        shutil.copyfile(file, out / file.name)
    replaced = _carry_tokenizer(model, genesis, out, trust_remote_code)
    for file in matching(model.folder, PROCESSOR_FILES):  # It says how images were sized in training.
        if not (out / file.name).exists() or file_hash(file) != file_hash(out / file.name):
            replaced[file.name] = file_hash(shutil.copyfile(file, out / file.name))
    for name, text in _trained_metadata(model, genesis, merge, layout, size, trust_remote_code):
        (out / name).write_bytes(text.encode())
        replaced[name] = file_hash(out / name)
    return merge.applied, Lineage(Lineage.of(model).prompts, replaced)


def _require_same_shapes(
    sources: dict[str, Stored], layout: dict[str, Stored], base: Located, genesis: Located
) -> None:
    """The base may lack a tower that a text model never loads, but no part of the text model."""
    shapes = {bare_name(name): tensor.shape for name, tensor in layout.items()}
    towers = {name.split(".")[0] for name in sources}
    wrong = [name for name, tensor in sources.items() if shapes.get(name) != tensor.shape]
    wrong += [
        name
        for name in shapes.keys() - sources.keys()
        # Old checkpoints also store attention masks and rotary tables, which are not weights.
        if name.split(".")[0] in towers and not name.endswith((".attn.bias", ".masked_bias", ".inv_freq"))
    ]
    if wrong:
        raise TiltyardError(
            f"{base.name} and {genesis.name} differ in the name or shape of {sorted(wrong)[0]}. "
            "--genesis must be a model of the same architecture."
        )


def _carry_tokenizer(model: Located, genesis: Located, out: Path, trust_remote_code: bool) -> dict[str, str]:
    """Returns the files that replaced genesis's, with their hashes."""
    trained, original = (load_tokenizer(side, trust_remote_code).get_vocab() for side in (model, genesis))
    if trained == original:
        return {}
    say("The model has other tokens than genesis, so the export carries its tokenizer.")
    for file in matching(out, TOKENIZER_FILES):
        file.unlink()
    files = matching(model.holder(*TOKENIZER_FILES), TOKENIZER_FILES)
    return {file.name: file_hash(shutil.copyfile(file, out / file.name)) for file in files}


def _trained_metadata(
    model: Located, genesis: Located, merge: Merge, layout: dict[str, Stored], size: int, trust_remote_code: bool
) -> Iterator[tuple[str, str]]:
    """The few files that cannot be genesis's, because the model would then be served wrongly."""
    trained, original = (load_tokenizer(side, trust_remote_code) for side in (model, genesis))
    own_tokens = trained.get_vocab() != original.get_vocab()
    if isinstance(trained.chat_template, str) and trained.chat_template != original.chat_template:
        say("The model was trained with another chat template than genesis's, so the export carries that one.")
        yield "chat_template.jinja", trained.chat_template
    elif own_tokens and isinstance(original.chat_template, str):  # It may have lain in a file that was replaced.
        yield "chat_template.jinja", original.chat_template
    if set(stop_ids(model)) - set(stop_ids(genesis) or [original.eos_token_id]):
        say("The model was trained to stop at a token that genesis does not stop at, so the export adds it.")
        path = genesis.folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        yield path.name, json.dumps(generation | {"eos_token_id": stop_ids(model)}, indent=2)
    config = read_json(genesis.folder / "config.json")
    text = config.get("text_config") or config
    if merge.untied:
        say("The adapter trained the embedding and the head apart, so the export stores both and unties them.")
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    if merge.rows:
        say(f"The adapter resized the embeddings, so the export has {merge.rows:,} rows.")
        text["vocab_size"] = merge.rows
    if merge.untied or merge.rows:
        yield "config.json", json.dumps(config, indent=2)
        if (genesis.folder / INDEX).exists():
            files = {name: tensor.file.name for name, tensor in layout.items()}
            yield INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
