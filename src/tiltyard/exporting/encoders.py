"""Export an encoder: its own files without the rest of its run and, on request, an ONNX graph of it.

The graph is compared with the model before it is kept. It is rounded to int8 only if a duel proves that no worse.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import pstdev

import torch

from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.sides import build_setup
from tiltyard.arena.text import choose_task
from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.reward_model import is_reward_model
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.contestants.tagger import TaggerModel
from tiltyard.core import safe_files
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.core.filenames import ENCODER_PART, ONNX
from tiltyard.core.storage import read_record
from tiltyard.data.answers.scores import read_score
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer
from tiltyard.data.settings import ReadSettings
from tiltyard.exporting.onnx_graph import write_graph
from tiltyard.exporting.settings import ExportSettings
from tiltyard.models.locate import METADATA_FILES, ModelRef, encoder_part, locate, matching
from tiltyard.models.onnx_encoder import OnnxEncoder
from tiltyard.models.tagger import saved_tags
from tiltyard.targets.choose import encoder_target

_MODEL_FILES = (*METADATA_FILES, "model*.safetensors*", "pytorch_model*.bin*", "LICENSE*")
# The loss that int8 must be proven to stay within: of a share such as accuracy, or of the true scores' deviation.
_TOLERANCE = 0.01
_TOLERANCE_OF_DEVIATION = 0.02
# How far the fp32 graph's logits may lie from the model's, as a share of the largest.
_LARGEST_ERROR = 1e-3
_PROBE_TEXT = "The ferry left the harbour at 7:45 with 212 passengers. "


@dataclass
class OnnxExport:
    """The graph that was written."""

    path: Path
    int8: bool
    reason: str
    """Why it is in int8, or why not."""


def copy_model(model: ModelRef, folder: Path, trust_remote_code: bool) -> None:
    """Copy the files that make a trained encoder into `folder`. Its thresholds and calibration are in the weights."""
    if model.base:
        raise TiltyardError(f"{model.name} is an adapter on an encoder. Merge it with PEFT first.")
    if not encoder_target(model, trust_remote_code):
        raise TiltyardError(f"{model.name} is an encoder with no head. Train it with `tiltyard sft` first.")
    for file in matching(model.folder, _MODEL_FILES):
        shutil.copyfile(file, folder / file.name)
    if part := encoder_part(model):
        (folder / ENCODER_PART).mkdir()
        copy_model(part, folder / ENCODER_PART, trust_remote_code)


def write_onnx(model: ModelRef, folder: Path, settings: ExportSettings) -> OnnxExport:
    """Add the graph to `folder`, which holds a copy of the model."""
    require("onnx", "onnx")
    require("onnxruntime", "onnx")
    from tiltyard.exporting.onnx_int8 import write_int8  # It needs the `onnx` extra.

    path = folder / ONNX
    _write_checked_graph(model, folder, settings)
    holdout = model.folder / "holdout.jsonl"
    if not settings.int8:
        return OnnxExport(settings.out / ONNX, int8=False, reason="--no-int8 asks for it.")
    if is_reward_model(model, settings.trust_remote_code):
        return OnnxExport(settings.out / ONNX, int8=False, reason="A reward model is not rounded.")
    if settings.data is None and not holdout.is_file():
        return OnnxExport(settings.out / ONNX, int8=False, reason="int8 needs a duel, on rows that --data names.")

    rounded = folder / "int8.onnx"
    write_int8(path, rounded)
    say("Duelling the int8 graph against the model.")
    result = _duel(rounded, model, holdout if settings.data is None else settings.data, settings)
    reason = f"The int8 graph challenged the model, and the verdict was {result.summary}"
    if result.verdict == "go":
        rounded.replace(path)
        return OnnxExport(settings.out / ONNX, int8=True, reason=reason)
    rounded.unlink()
    advice = " More rows as --data, or a wider --tolerance, may allow int8." * (result.verdict != "no-go")
    return OnnxExport(settings.out / ONNX, int8=False, reason=reason + advice)


def _write_checked_graph(model: ModelRef, folder: Path, settings: ExportSettings) -> None:
    """Write the fp32 graph and its tokenizer. Raises unless it gives the model's logits for texts of every shape."""
    loading = AnswerSettings(cpu=True, precision="fp32", trust_remote_code=settings.trust_remote_code)
    contestant_class = TaggerModel if saved_tags(model, settings.trust_remote_code) else EncoderModel
    contestant = contestant_class(model, loading, requested=None)
    renderer = contestant.renderer
    encoder = contestant.encoder
    texts = _probe_texts(renderer, encoder.windows.length)
    with torch.no_grad():
        expected = encoder(texts)
    try:
        write_graph(encoder, contestant.head.per_token, folder / ONNX)
        actual = torch.cat(OnnxEncoder(folder / ONNX).padded(texts))
    except Exception as error:  # The tracer and the runtime each have errors of their own.
        raise TiltyardError(
            f"{model.name} cannot be written as ONNX: {first_line(error)}. Leave out --onnx."
        ) from error
    if actual.shape != expected.shape or not (actual - expected).abs().max() <= _LARGEST_ERROR * expected.abs().max():
        raise TiltyardError(f"The ONNX graph of {model.name} does not give the model's answers. Leave out --onnx.")
    _write_tokenizer(renderer, folder)


def _probe_texts(renderer: EncoderRenderer, window: int) -> list[list[int]]:
    """Return the tokens of a pair, of a short text, and of one that takes two windows."""
    tokenizer = renderer.tokenizer
    first, *body, last = tokenizer.encode(_PROBE_TEXT)
    long = [first, *(body * window)[:window], last]
    return [tokenizer.encode("It left.", "Did it?"), tokenizer.encode("Yes."), long]


def _write_tokenizer(renderer: EncoderRenderer, folder: Path) -> None:
    """Write tokenizer.json so that `tokenizers` alone pads as the graph expects, and cuts only what Tiltyard cuts."""
    tokenizer = renderer.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TiltyardError("This encoder's tokenizer cannot be written as tokenizer.json. Leave out --onnx.")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    if text_limit := tokenizer.init_kwargs.get("max_text_tokens"):
        backend.enable_truncation(text_limit, direction=tokenizer.truncation_side)
    backend.enable_padding(pad_id=tokenizer.pad_token_id or 0, pad_token=tokenizer.pad_token or "[PAD]")
    backend.save(str(folder / "tokenizer.json"))


def _duel(graph: Path, model: ModelRef, rows: object, settings: ExportSettings) -> DuelResult:
    """Return the duel of a graph against its model. The rows are read as the model's run read its own."""
    run = model.folder / "run.json"
    stored = read_record(run)["settings"] if run.is_file() else {}
    reading = {name: stored[name] for name in ReadSettings.model_fields if stored.get(name) and name != "split"}
    with safe_files.scratch(settings.out) as out:
        sides = {"challenger": graph, "king": model.name, "data": rows, "out": out}
        loading = {"cpu": True, "precision": "fp32", "trust_remote_code": settings.trust_remote_code}
        setup, report = build_setup(DuelSettings.parse(sides | reading | loading))
        report.report()
        tolerance = settings.tolerance
        if tolerance is None and setup.scorer.bounds == (0, 1):
            tolerance = _TOLERANCE
        elif tolerance is None:
            tolerance = _TOLERANCE_OF_DEVIATION * pstdev(read_score(row.answer) or 0.0 for row in setup.rows)
        setup.settings = setup.settings.changed(tolerance=tolerance)
        challenger = setup.open_side("challenger", locate(graph))
        return choose_task(setup, [challenger], setup.open_side("king", model)).run(out)
