"""Export a trained model as plain weights, and measure what the rounding cost."""

import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tiltyard.core import owned
from tiltyard.core.console import say, warn
from tiltyard.core.contents import CONSTRAINT, GGUF, MODEL, present
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import locked
from tiltyard.data.settings import RenderSettings
from tiltyard.engine.load import open_renderer
from tiltyard.models.encoder import is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import context_length, explained, load_config, load_model, load_tokenizer, stop_ids
from tiltyard.models.locate import METADATA_FILES, Located, locate, matching, read_json, weights_sample
from tiltyard.models.settings import LoadSettings
from tiltyard.shipping.gguf import require_convertible, served_context, write_gguf
from tiltyard.shipping.gguf_vocabulary import Serving
from tiltyard.shipping.modelfile import modelfile
from tiltyard.shipping.settings import ExportSettings
from tiltyard.shipping.weights import write_export

_PROBE = (
    "The ferry left the harbour at 7:45 with 212 passengers. How many seats were empty, if it has 300?\n"
    'def empty(seats, taken):\n    return seats - taken  # 88\n{"boat": "ferry", "late": false}'
)
_LARGE_DRIFT = 0.25
_EXPORT_FILES = (*METADATA_FILES, "model*.safetensors*", "lineage.json", CONSTRAINT, "LICENSE*")


@dataclass
class Drift:
    """How far the export's log-probabilities of a short text lie from the adapter's, in nats a token."""

    mean: float
    largest: float


@dataclass
class ExportResult:
    out: Path
    applied: int
    """The adapter's tensors, every one of which was applied."""
    drift: Drift | None
    gguf: Path | None = None


def export(adapter: str | Path, out: str | Path, **options: Any) -> ExportResult:
    """Merge an adapter into a model with genesis's names, dtypes and metadata. Options are `tiltyard export`'s."""
    settings = ExportSettings.parse({"adapter": adapter, "out": out, **options})
    model = locate(settings.adapter, settings.base)
    if is_encoder(model):
        raise TiltyardError(
            f"{model.name} is an encoder in plain weights already. Use or publish that folder as it is."
        )
    genesis = locate(settings.genesis).weights if settings.genesis else model.weights
    folder, source = settings.out, digest(model.fingerprint, genesis.fingerprint)
    if folder.resolve() in (model.folder, model.weights.folder, genesis.folder) or (folder / "run.json").exists():
        raise TiltyardError(f"--out {folder} holds a model that the export needs, or a run. Give it its own folder.")
    kind = settings.gguf_type or ("F16" if settings.gguf else None)
    if kind:
        require_convertible(load_config(genesis, settings.trust_remote_code).get_text_config())
    with locked(folder, settings):
        owned.require_free(*present(folder, (*MODEL, *(("Modelfile", f"model-{kind}.gguf") if kind else ()))))
        # A GGUF file of this same model stays, so that both types can lie side by side.
        same = Lineage.read(folder).source == source
        old = [file for file in matching(folder, _EXPORT_FILES + (() if same else GGUF)) if owned.is_ours(file)]
        if old and not settings.overwrite and not same:
            raise TiltyardError(f"{folder} already holds {old[0].name}. Use another --out, or pass --overwrite.")
        with owned.scratch(folder) as scratch:
            with _unquantised(model, genesis, settings) as sides:
                applied, lineage = write_export(*sides, scratch, settings.trust_remote_code)
            lineage.source, lineage.base = source, weights_sample(genesis.folder)
            lineage.write(scratch)
            drift = _drift(model, locate(scratch), settings) if settings.drift else None
            gguf = folder / _write_gguf(locate(scratch), kind, settings) if kind else None
            owned.install(scratch, folder, old)
    if drift and drift.mean > _LARGE_DRIFT:
        warn("the export lies far from the adapter. Duel the export itself before you use it.")
    if settings.push_to_hub:
        from tiltyard.shipping.hub import publish

        publish(folder, settings.push_to_hub, public=settings.public, made_from=model.folder)
    return ExportResult(folder, applied, drift, gguf)


@contextmanager
def _unquantised(model: Located, genesis: Located, settings: ExportSettings) -> Iterator[tuple[Located, Located]]:
    """An update would round away in 4 bits. So it goes onto the values that the base's bits stand for."""
    base = model.weights
    method = (read_json(base.folder / "config.json").get("quantization_config") or {}).get("quant_method")
    if not model.base or method != "bitsandbytes":
        yield model, genesis
        return
    say(f"{base.name} is quantised, so the export holds its weights unpacked, with the adapter added.")
    with owned.scratch(settings.out) as folder, explained(base):
        loading = LoadSettings(trust_remote_code=settings.trust_remote_code)
        dtype = load_config(base, settings.trust_remote_code).dtype
        load_model(base, loading, choose_hardware(settings.cpu), dtype).dequantize().save_pretrained(folder)
        for file in matching(base.folder, (*METADATA_FILES, "lineage.json", "LICENSE*")):
            if file.name != "config.json":
                shutil.copyfile(file, folder / file.name)
        plain = Located(base.name, folder)
        yield replace(model, base=plain), plain if genesis.folder == base.folder else genesis


def _write_gguf(model: Located, kind: str, settings: ExportSettings) -> str:
    """Returns the file's name. A model with no chat template is served with none, and continues text."""
    trusted, path = settings.trust_remote_code, model.folder / "generation_config.json"
    config, tokenizer = load_config(model, trusted).get_text_config(), load_tokenizer(model, trusted)
    template, stops, opening = None, [tokenizer.eos_token_id, *stop_ids(model)], tokenizer.encode("a")
    if tokenizer.chat_template or tokenizer.eos_token is None:
        renderer = open_renderer(model, RenderSettings(), trusted)
        template, stops = renderer.template, renderer.stop_ids
        opening = renderer.prompt([{"role": "user", "content": "a"}])
    generation = read_json(path) if path.exists() else {}
    serving = Serving(tokenizer, template, list(dict.fromkeys(stops)), opening, generation)
    name = write_gguf(model.folder, config, serving, kind, settings.out.resolve().name).name
    (model.folder / "Modelfile").write_text(modelfile(name, serving, served_context(config)), encoding="utf-8")
    return name


def _drift(model: Located, exported: Located, settings: ExportSettings) -> Drift:
    say("Reloading the export to compare it with the adapter.")
    hardware = choose_hardware(settings.cpu)
    ids = load_tokenizer(model, settings.trust_remote_code).encode(_PROBE)

    @torch.no_grad()
    def logprobs(side: Located) -> torch.Tensor:
        gc.collect()
        network = load_model(side, LoadSettings(trust_remote_code=settings.trust_remote_code), hardware)
        tokens = torch.tensor([ids[: context_length(network.config)]], device=hardware.device)
        return network(input_ids=tokens).logits[0, :-1].float().log_softmax(-1).gather(-1, tokens[0, 1:, None])

    gaps = (logprobs(model) - logprobs(exported)).abs()
    if not gaps.isfinite().all():
        raise TiltyardError(f"{model.name} gives NaN, so nothing was exported. Train again at a lower learning rate.")
    return Drift(gaps.mean().item(), gaps.max().item())
