"""The commands that make plain weights, check them, and upload them."""

from json import dumps
from pathlib import Path
from typing import Annotated, Any

import tiltyard
from tiltyard.cli.output import FLAGS, Json, show
from tiltyard.exporting.settings import ExportSettings

_MAX_PROBLEMS_SHOWN = 5


def export(*, settings: Annotated[ExportSettings, FLAGS], json: Json = False) -> None:
    """Write a model as plain weights, as GGUF or as ONNX."""
    show_export(tiltyard.export(**settings.given()), json)


def show_export(result: Any, json: bool) -> None:
    """Print what an export wrote, and how far its log-probabilities are from those of the model it came from."""
    if result.applied:
        lines = [f"Exported to {result.out}, with all {result.applied} adapter tensors applied."]
    else:
        lines = [f"Exported to {result.out}"]
    drift = result.drift
    if drift:
        lines.append(
            f"Drift in log-probability: {drift.mean:.2g} nats a token on average, {drift.largest:.2g} at most."
        )
    if result.gguf:
        lines.append(f"Wrote {result.gguf} for llama.cpp, and {result.out / 'Modelfile'} for Ollama.")
    if onnx := result.onnx:
        megabytes = onnx.path.stat().st_size / 1e6
        lines.append(f"Wrote {onnx.path} in {'int8' if onnx.int8 else 'fp32'} ({megabytes:,.0f} MB). {onnx.reason}")
    show(result, json, lines)


def check(*, path: Path, genesis: str, json: Json = False) -> int:
    """Compare an export with the model it came from.

    Parameters
    ----------
    path
        The exported model's folder.
    genesis
        The model that it must match in all but its numbers.
    """
    return show_check(tiltyard.check(path, genesis), json)


def show_check(result: Any, json: bool) -> int:
    """Print each check with its first few problems, and return the exit code."""
    lines = []
    for name, problems in result.problems.items():
        status = "FAIL" if problems else "ok"
        lines.append(f"{status:5}{name}")
        lines += [f"       {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN]]
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            lines.append(f"       and {len(problems) - _MAX_PROBLEMS_SHOWN} more")
    show(result, json, lines + result.notes)
    return 0 if result.ok else 1


def publish(
    folder: Path, *, repo: str, public: bool = False, made_from: Path | None = None, json: Json = False
) -> None:
    """Upload a model to the Hugging Face Hub, and print its address.

    Parameters
    ----------
    folder
        The folder of a finished run or of an export.
    repo
        The Hub repository, as NAME or OWNER/NAME.
    public
        Make a new repository public, or upload to one that is.
    made_from
        The run behind an export, whose settings and verdict go on the card.
    """
    url = tiltyard.publish(folder, repo, public=public, made_from=made_from)
    print(dumps({"url": url}) if json else url)
