"""Export a trained model as plain weights, and measure what the rounding cost.

An export has the tensor names, dtypes and metadata files of its genesis, the original model, so any program that loads
the genesis loads the export. It is built in a scratch folder and moved into place last, so a failure loses nothing.
"""

import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tiltyard.core import safe_files
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import ENCODER_PART, GGUF, MODEL, ONNX, TARGET_FILE, present
from tiltyard.core.hashing import digest
from tiltyard.core.storage import locked
from tiltyard.data.settings import RenderSettings
from tiltyard.engine.load import open_renderer
from tiltyard.exporting.encoders import OnnxExport, copy_model, write_onnx
from tiltyard.exporting.gguf import require_convertible, served_context, write_gguf
from tiltyard.exporting.gguf_vocabulary import PromptFormat
from tiltyard.exporting.modelfile import modelfile
from tiltyard.exporting.settings import ExportSettings
from tiltyard.exporting.weights import write_export
from tiltyard.models.encoder import is_encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import context_length, explained, load_config, load_model, load_tokenizer, stop_ids
from tiltyard.models.locate import METADATA_FILES, ModelRef, encoder_part, locate, matching, read_json, weights_sample
from tiltyard.models.settings import LoadSettings

# Drift is measured on this text, which mixes prose, numbers, code and JSON.
_DRIFT_TEXT = (
    "The ferry left the harbour at 7:45 with 212 passengers. How many seats were empty, if it has 300?\n"
    'def empty(seats, taken):\n    return seats - taken  # 88\n{"boat": "ferry", "late": false}'
)
_LARGE_DRIFT = 0.25
_EXPORT_FILES = (*METADATA_FILES, "model*.safetensors*", "lineage.json", TARGET_FILE, ONNX, "LICENSE*")


@dataclass
class Drift:
    """How far the export's log-probabilities of a short text lie from the adapter's, in nats a token."""

    mean: float
    largest: float


@dataclass
class ExportResult:
    """What `export` wrote, and how closely that matches the adapter."""

    out: Path
    applied: int
    """The adapter's tensors, every one of which was applied."""
    drift: Drift | None
    gguf: Path | None = None
    onnx: OnnxExport | None = None

    @property
    def drifted(self) -> bool:
        """Whether the export lies so far from the adapter that the adapter's verdict says nothing of it."""
        return self.drift is not None and self.drift.mean > _LARGE_DRIFT


def export(adapter: str | Path | None = None, out: str | Path | None = None, **options: Any) -> ExportResult:
    """Write a model as plain weights, with any adapter merged. Options are `tiltyard export`'s flags."""
    settings = ExportSettings.parse({"adapter": adapter, "out": out, **options})
    folder = settings.out
    model = locate(settings.source, settings.base)
    genesis = locate(settings.genesis).weights if settings.genesis else model.weights
    input_folders = (model.folder, (encoder_part(model) or model).folder, model.weights.folder, genesis.folder)
    if folder.resolve() in input_folders or (folder / "run.json").exists():
        raise TiltyardError(f"--out {folder} holds a model that the export needs, or a run. Give it its own folder.")

    result = _export_encoder(model, settings) if is_encoder(model) else _export_language_model(model, genesis, settings)
    if result.drifted:
        warn("the export lies far from the adapter. Duel the export itself before you use it.")
    if settings.push_to_hub:
        from tiltyard.exporting.hub import push_if_asked

        push_if_asked(folder, settings, made_from=model.folder, drifted=result.drifted)
    return result


def _export_encoder(model: ModelRef, settings: ExportSettings) -> ExportResult:
    if settings.gguf or settings.gguf_type or settings.genesis or settings.base:
        raise TiltyardError(f"{model.name} is an encoder. Leave out --gguf, --genesis and --base, or try --onnx.")
    folder = settings.out
    with locked(folder, settings):
        old_files = _files_to_replace(settings, model.fingerprint, gguf_type=None)
        with safe_files.scratch(folder) as scratch:
            copy_model(model, scratch, settings.trust_remote_code)
            replace(Lineage.of(model), source=model.fingerprint).write(scratch)
            onnx = write_onnx(model, scratch, settings) if settings.onnx else None
            safe_files.install(scratch, folder, old_files)
    return ExportResult(folder, applied=0, drift=None, onnx=onnx)


def _export_language_model(model: ModelRef, genesis: ModelRef, settings: ExportSettings) -> ExportResult:
    """Merge an adapter into a model with genesis's names, dtypes and metadata."""
    if settings.onnx:
        raise TiltyardError(f"--onnx is for encoders, and {model.name} is a language model. --gguf needs no torch.")
    folder = settings.out
    source_hash = digest(model.fingerprint, genesis.fingerprint)
    gguf_type = settings.gguf_type or ("F16" if settings.gguf else None)
    if gguf_type:
        require_convertible(load_config(genesis, settings.trust_remote_code).get_text_config())

    with locked(folder, settings):
        old_files = _files_to_replace(settings, source_hash, gguf_type)
        with safe_files.scratch(folder) as scratch:
            with _dequantised(model, genesis, settings) as (plain_model, plain_genesis):
                applied, lineage = write_export(plain_model, plain_genesis, scratch, settings.trust_remote_code)
            lineage.source = source_hash
            lineage.base = weights_sample(genesis.folder)
            lineage.write(scratch)
            drift = _measure_drift(model, locate(scratch), settings) if settings.drift else None
            gguf_file = None
            if gguf_type:
                gguf_file = folder / _write_gguf_and_modelfile(locate(scratch), gguf_type, settings)
            safe_files.install(scratch, folder, old_files)
    return ExportResult(folder, applied, drift, gguf_file)


def _files_to_replace(settings: ExportSettings, source_hash: str, gguf_type: str | None) -> list[Path]:
    """Return the files of an earlier export that this one replaces.

    Fails if a file that Tiltyard did not write is in the way, or if another model is there and --overwrite is not set.
    """
    folder = settings.out
    gguf_files = ("Modelfile", f"model-{gguf_type}.gguf") if gguf_type else ()
    safe_files.require_free(*present(folder, (*MODEL, *gguf_files, *[ONNX] * settings.onnx)))

    same_model = Lineage.read(folder).source == source_hash
    # A GGUF file of this same model stays, so that both types can lie side by side.
    patterns = _EXPORT_FILES if same_model else _EXPORT_FILES + GGUF
    candidates = [*matching(folder, patterns), *present(folder, [ENCODER_PART])]
    old_files = [file for file in candidates if safe_files.is_ours(file)]
    if old_files and not settings.overwrite and not same_model:
        raise TiltyardError(f"{folder} already holds {old_files[0].name}. Use another --out, or pass --overwrite.")
    return old_files


@contextmanager
def _dequantised(model: ModelRef, genesis: ModelRef, settings: ExportSettings) -> Iterator[tuple[ModelRef, ModelRef]]:
    """Yield the model and its genesis, with a bitsandbytes base replaced by a temporary dequantised copy.

    An update would round away in 4 bits, so it is added to the values that the base's bits stand for.
    """
    base = model.weights
    quantization = read_json(base.folder / "config.json").get("quantization_config") or {}
    if not model.base or quantization.get("quant_method") != "bitsandbytes":
        yield model, genesis
        return
    say(f"{base.name} is quantised, so the export holds its weights unpacked, with the adapter added.")
    with safe_files.scratch(settings.out) as folder, explained(base):
        load_settings = LoadSettings(trust_remote_code=settings.trust_remote_code)
        dtype = load_config(base, settings.trust_remote_code).dtype
        # The network gets no name, so that it is freed before the merge begins.
        load_model(base, load_settings, choose_hardware(settings.cpu), dtype).dequantize().save_pretrained(folder)
        for file in matching(base.folder, (*METADATA_FILES, "lineage.json", "LICENSE*")):
            if file.name != "config.json":
                shutil.copyfile(file, folder / file.name)
        plain_base = ModelRef(base.name, folder)
        plain_genesis = plain_base if genesis.folder == base.folder else genesis
        yield replace(model, base=plain_base), plain_genesis


def _write_gguf_and_modelfile(model: ModelRef, gguf_type: str, settings: ExportSettings) -> str:
    """Write both files into the model's folder, and return the GGUF file's name."""
    config = load_config(model, settings.trust_remote_code).get_text_config()
    prompt_format = _prompt_format(model, settings.trust_remote_code)
    model_name = settings.out.resolve().name
    gguf_file = write_gguf(model.folder, config, prompt_format, gguf_type, model_name)
    modelfile_text = modelfile(gguf_file.name, prompt_format, served_context(config))
    (model.folder / "Modelfile").write_text(modelfile_text, encoding="utf-8")
    return gguf_file.name


def _prompt_format(model: ModelRef, trust_remote_code: bool) -> PromptFormat:
    """Return how the model was prompted in training. One with no chat template gets none, and continues text."""
    tokenizer = load_tokenizer(model, trust_remote_code)
    if tokenizer.chat_template or tokenizer.eos_token is None:
        renderer = open_renderer(model, RenderSettings(), trust_remote_code)
        template = renderer.template
        stops = renderer.stop_ids
        prompt_ids = renderer.prompt([{"role": "user", "content": "a"}])
    else:
        template = None
        stops = [tokenizer.eos_token_id, *stop_ids(model)]
        prompt_ids = tokenizer.encode("a")
    distinct_stops = list(dict.fromkeys(stops))
    path = model.folder / "generation_config.json"
    generation_config = read_json(path) if path.exists() else {}
    return PromptFormat(tokenizer, template, distinct_stops, prompt_ids, generation_config)


def _measure_drift(model: ModelRef, exported: ModelRef, settings: ExportSettings) -> Drift:
    """Compare the two models' log-probabilities of one text, loading one model at a time."""
    say("Reloading the export to compare it with the adapter.")
    hardware = choose_hardware(settings.cpu)
    ids = load_tokenizer(model, settings.trust_remote_code).encode(_DRIFT_TEXT)

    @torch.no_grad()
    def token_logprobs(source: ModelRef) -> torch.Tensor:
        """Return the log-probability of each token after the first, with shape (tokens - 1, 1)."""
        gc.collect()  # Frees the model that was loaded before.
        network = load_model(source, LoadSettings(trust_remote_code=settings.trust_remote_code), hardware)
        tokens = torch.tensor([ids[: context_length(network.config)]], device=hardware.device)
        logits = network(input_ids=tokens).logits[0, :-1]
        next_tokens = tokens[0, 1:, None]
        return logits.float().log_softmax(dim=-1).gather(dim=-1, index=next_tokens)

    differences = (token_logprobs(model) - token_logprobs(exported)).abs()
    if not differences.isfinite().all():
        raise TiltyardError(f"{model.name} gives NaN, so nothing was exported. Train again at a lower learning rate.")
    return Drift(mean=differences.mean().item(), largest=differences.max().item())
