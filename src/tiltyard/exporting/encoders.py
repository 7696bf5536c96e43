"""Export an encoder: its own files without the rest of its run and, on request, an ONNX graph of it.

The graph is compared with the model before it is kept. It is rounded to int8 only if a duel shows it no worse.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import pstdev

import torch

from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.sides import build_setup
from tiltyard.arena.text import choose_task
from tiltyard.contestants.encoder import EncoderModel
from tiltyard.contestants.ngram_model import NgramModel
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
from tiltyard.data.rows.row import Row, as_prompt
from tiltyard.data.rows.text_pairs import join_pair
from tiltyard.data.settings import ReadSettings
from tiltyard.exporting.onnx_familiarity import FamiliarityGraph
from tiltyard.exporting.onnx_graph import EncoderGraph, write_graph
from tiltyard.exporting.onnx_ngrams import write_ngram_graph
from tiltyard.exporting.settings import ExportSettings
from tiltyard.models.locate import METADATA_FILES, ModelRef, encoder_part, is_ngram_model, locate, matching, read_json
from tiltyard.models.onnx_encoder import EXACT_COPY_OF
from tiltyard.models.tagger import saved_tags
from tiltyard.targets.choose import encoder_target
from tiltyard.targets.familiarity import Familiarity

_MODEL_FILES = (*METADATA_FILES, "model*.safetensors*", "pytorch_model*.bin*", "LICENSE*")
# How much worse int8 may be: so much of a metric from 0 to 1, or so many of the true scores' standard deviations.
_TOLERANCE = 0.01
_TOLERANCE_OF_DEVIATION = 0.02
# How far the fp32 graph's logits may lie from the model's, as a share of the largest.
_LARGEST_ERROR = 1e-3
_PROBE_TEXT = "The ferry left the harbour at 7:45 with 212 passengers."
_MOST_PROBE_WORDS = 2048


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
    onnx = require("onnx", "onnx")
    require("onnxruntime", "onnx")
    _write_checked_graph(model, folder, settings)
    written = _round_if_no_worse(model, folder, settings)
    if not written.int8:
        graph = onnx.load(folder / ONNX)
        onnx.helper.set_model_props(graph, {EXACT_COPY_OF: locate(folder).fingerprint})
        onnx.save(graph, folder / ONNX)
    return written


def _round_if_no_worse(model: ModelRef, folder: Path, settings: ExportSettings) -> OnnxExport:
    """Replace the graph in `folder` with one in int8, if that is wanted and wins its duel."""
    from tiltyard.exporting.onnx_int8 import write_int8  # It needs the `onnx` extra.

    path = folder / ONNX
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
    contestant = _open(model, loading)
    with_tokens = contestant.encoder_part if isinstance(contestant, NgramModel) else contestant
    rows = _probe_rows(model, with_tokens.renderer.limit if with_tokens else 1)
    expected = _logits(contestant, rows)
    try:
        _write_graph(contestant, folder / ONNX)
        actual = _logits(_open(replace(model, graph=folder / ONNX), loading), rows)
    except Exception as error:  # The tracer and the runtime each have errors of their own.
        message = f"{model.name} cannot be written as ONNX: {first_line(error)}. Leave out --onnx."
        raise TiltyardError(message) from error
    if actual.shape != expected.shape or not (actual - expected).abs().max() <= _LARGEST_ERROR * expected.abs().max():
        raise TiltyardError(f"The ONNX graph of {model.name} does not give the model's answers. Leave out --onnx.")
    if with_tokens:
        _write_tokenizer(with_tokens.renderer, folder)


def _open(model: ModelRef, settings: AnswerSettings) -> EncoderModel:
    """Return a model as a contestant that reads plain texts, as a reward model's own contestant does not."""
    if is_ngram_model(model):
        return NgramModel(model, settings, requested=None)
    contestant_class = TaggerModel if saved_tags(model, settings.trust_remote_code) else EncoderModel
    return contestant_class(model, settings, requested=None)


def _write_graph(contestant: EncoderModel, path: Path) -> None:
    if not isinstance(contestant, NgramModel):
        write_graph(_encoder_graph(contestant), path)
        return
    encoder = _encoder_graph(contestant.encoder_part) if contestant.encoder_part else None
    write_ngram_graph(contestant.layer, contestant.config, encoder, path)


def _encoder_graph(contestant: EncoderModel) -> EncoderGraph:
    familiarity = Familiarity.load(contestant.source.folder)
    head = contestant.head
    graph = FamiliarityGraph(familiarity, head.outputs, contestant.renderer.tokenizer) if familiarity else None
    return EncoderGraph(contestant.encoder, head.per_token, graph)


def _probe_rows(model: ModelRef, window: int) -> list[Row]:
    """Return a pair and, unless the model reads only pairs, a blank text, some of a batch, and a long one."""
    texts = [join_pair("It left.", "Did it?")]
    if not read_json(model.folder / "config.json").get("text_pairs"):
        words = _PROBE_TEXT.split() * window
        texts += ["?!"] + [" ".join(words[:count]) for count in (20, 21, 22, min(window, _MOST_PROBE_WORDS) + 1)]
    return [as_prompt([{"role": "user", "content": text}]) for text in texts]


def _logits(contestant: EncoderModel, rows: list[Row]) -> torch.Tensor:
    return torch.cat([logits.flatten() for logits, _ in filter(None, contestant.marked_logits(rows)[0])])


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
