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


def runs_in_int8(model: ModelRef, settings: AnswerSettings) -> bool:
    """Return whether a model is rounded: as the user says or, failing that, as it was when its run measured it."""
    path = model.folder / "run.json"
    if "int8" in settings.model_fields_set or settings.precision != "auto" or not path.is_file():
        return settings.int8
    record = read_record(path)
    was_measured = any(record.get(result) for result in ("verdict", "agreement", "cascade"))
    return bool(record.get("in_int8") and was_measured)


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
