"""Choose how a model that is put to use is run: in the fastest way that gives the answers with which it was duelled."""

from dataclasses import replace
from importlib.util import find_spec

from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.console import say
from tiltyard.core.filenames import ONNX
from tiltyard.core.storage import read_record
from tiltyard.engine.encoder.lean import FAMILIES
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import ModelRef, read_json
from tiltyard.models.onnx_encoder import OnnxEncoder


def as_duelled(model: ModelRef, settings: AnswerSettings) -> AnswerSettings:
    """Return a language model's settings, with `int8` if its closing duel was in that and no precision is asked for."""
    path = model.folder / "run.json"
    if settings.precision == "auto" and path.is_file() and read_record(path).get("duelled_in_int8"):
        return settings.changed(int8=True)
    return settings


def with_faster_graph(encoder: ModelRef, settings: AnswerSettings) -> ModelRef:
    """Return an exported encoder with its ONNX graph, if that is exact and would beat its weights here.

    The C kernels are faster than ONNX Runtime, and that is faster than transformers' own code.
    """
    graph = encoder.folder / ONNX
    if encoder.graph or settings.precision != "auto" or not (graph.is_file() and find_spec("onnxruntime")):
        return encoder
    has_kernels = read_json(encoder.folder / "config.json").get("model_type") in FAMILIES and compiles()
    if has_kernels or choose_hardware(settings.cpu).device.type != "cpu":
        return encoder
    if OnnxEncoder(graph).exact_copy_of != encoder.fingerprint:
        return encoder
    say(f"Running {ONNX}, which gives the same answers and is faster here.")
    return replace(encoder, graph=graph)
