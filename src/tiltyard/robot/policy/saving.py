"""A policy's folder: its settings and layout, its weights with both encoders, and its tokenizer."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from tokenizers import Tokenizer

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.migrations.records import robot_model_settings
from tiltyard.core.storage import read_record, write_bytes, write_record, write_text
from tiltyard.robot.policy.encoders import Encoders, encoders_from_config
from tiltyard.robot.policy.joints import JointNetwork
from tiltyard.robot.policy.network import Denoiser, Layout, PoseNetwork
from tiltyard.robot.settings import ModelSettings

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_TOKENIZER = "tokenizer.json"


def new_network(settings: ModelSettings, layout: Layout, encoders: Encoders) -> Denoiser:
    """Return an untrained network of the kind that the data's layout needs."""
    network_class = JointNetwork if layout.joints else PoseNetwork
    return network_class(settings, layout, encoders)


def save_network(network: Denoiser, folder: Path) -> None:
    """Write a policy's folder.

    Each file is replaced whole, and only the weights differ between a run's saves, so the folder always loads.
    """
    config = {
        "kind": "robot",
        "settings": network.settings.model_dump(),
        "layout": network.layout.model_dump(),
        "encoders": network.encoders.config(),
    }
    write_record(folder / _CONFIG, config)
    if network.text.tokenizer:
        write_text(folder / _TOKENIZER, network.text.tokenizer.to_str())
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in network.state_dict().items()}
    write_bytes(folder / _WEIGHTS, save(weights))


def load_network(folder: Path, settings: ModelSettings | None = None) -> Denoiser:
    """Load the network in a policy's folder. `settings` replace the stored ones."""
    folder = folder.expanduser()
    config = _read_config(folder)
    try:
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER)) if config["encoders"]["text"] else None
    except Exception as error:  # The library raises nothing narrower.
        raise TiltyardError(f"{folder / _TOKENIZER} cannot be read: {first_line(error)}. Restore it.") from error
    settings = settings or ModelSettings.parse(robot_model_settings(config["settings"]), str(folder / _CONFIG))
    layout = Layout.parse(config["layout"], str(folder / _CONFIG))
    network = new_network(settings, layout, encoders_from_config(config["encoders"], tokenizer))
    try:
        network.load_state_dict(load_file(folder / _WEIGHTS))
    except (SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(". ")
        raise TiltyardError(f"{folder / _WEIGHTS} is damaged or is another policy's: {reason}. Restore it.") from error
    return network


def stored_settings(folder: Path) -> dict[str, Any]:
    """Return a saved policy's model settings, without loading its weights."""
    return robot_model_settings(_read_config(folder)["settings"])


def stored_layout(folder: Path) -> Layout:
    """Return a saved policy's layout, without loading its weights."""
    return Layout.parse(_read_config(folder)["layout"], str(folder / _CONFIG))


def policy_hash(folder: Path) -> str:
    """Return a hash of a saved policy's configuration and weights."""
    folder = folder.expanduser()
    return digest(_read_config(folder), file_hash(folder / _WEIGHTS))


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).is_file() or not (folder / _WEIGHTS).is_file():
        is_run = (folder / "run.json").exists()
        hint = "Its run has not saved one yet." if is_run else "Give the folder of a `robot train` run."
        raise TiltyardError(f"{folder} holds no robot policy. {hint}")
    config = read_record(folder / _CONFIG)
    if config.get("kind") != "robot" or not {"settings", "layout", "encoders"} <= config.keys():
        raise TiltyardError(f"{folder / _CONFIG} is not a robot policy's. Give the folder of a `robot train` run.")
    return config
