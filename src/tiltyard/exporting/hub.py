"""Upload a model to the Hugging Face Hub, with a card that says how it was made and how it did."""

import shlex
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from tiltyard.core.console import counted, say, warn
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.filenames import ENCODER_PART, MODEL_CODE, ONNX, TARGET_FILE
from tiltyard.core.safe_files import require_real_run
from tiltyard.core.storage import read_record
from tiltyard.exporting.card import model_card
from tiltyard.exporting.settings import HubSettings
from tiltyard.models.locate import METADATA_FILES, ModelRef, encoder_part, matching, read_json

_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.safetensors", "*.gguf", ONNX)
# Named one by one, because a run's folder also holds rows of the data, and whatever its owner keeps there.
_MODEL_FILES = (
    *_WEIGHT_FILES,
    *sorted(set(METADATA_FILES) - {"*.py"}),
    "adapter_config.json",
    "lineage.json",
    "Modelfile",
    TARGET_FILE,
)
_UPLOAD_ADVICE = "Check the name, your connection, and that HF_TOKEN (or `hf auth login`) may write there."
_MAX_REASON_CHARS = 300


def push_if_asked(folder: Path, hub: HubSettings, made_from: Path | None = None, drifted: bool = False) -> None:
    """Do what --push-to-hub asks, unless the model's verdict is no-go or it is an export that has `drifted` far.

    Such a model must not replace the one in a repository unseen, so this prints the command that uploads it.
    """
    if not hub.push_to_hub:
        return
    if drifted:
        reason = "the export lies far from the adapter"
    elif _read_record_if_present((made_from or folder) / "run.json").get("verdict") == "no-go":
        reason = "the model's verdict is no-go"
    else:
        publish(folder, hub.push_to_hub, public=hub.public, made_from=made_from)
        return
    command = _publish_command(folder, hub.push_to_hub, hub.public, made_from)
    warn(f"nothing was uploaded, since {reason}. To upload it all the same: {command}")


def publish(folder: str | Path, repo: str, *, public: bool = False, made_from: str | Path | None = None) -> str:
    """Upload the model in `folder` as one commit, and return its address. `made_from` is the run behind an export."""
    require_real_run()
    folder = Path(folder).expanduser()
    run_folder = Path(made_from).expanduser() if made_from else folder
    if not matching(folder, _WEIGHT_FILES):
        raise TiltyardError(f"{folder} holds no weights. Give the --out of a finished run or of an export.")
    if not run_folder.is_dir():
        raise TiltyardError(f"--made-from {run_folder} is not a folder. Give the --out of the run that was exported.")

    files = matching(folder, (*_MODEL_FILES, "LICENSE*", *_code_files(folder)))
    if encoder_part(ModelRef(str(folder), folder)):
        files += matching(folder / ENCODER_PART, (*_MODEL_FILES, *_code_files(folder / ENCODER_PART)))
    run_record = _read_record_if_present(run_folder / "run.json")
    duel_record = _read_record_if_present(run_folder / "duel" / "duel.json")
    card = model_card(folder, repo, run_record, duel_record.get("result"), _base_model_id(folder))
    uploads: dict[str, Path | bytes] = {file.relative_to(folder).as_posix(): file for file in files}

    say(f"Uploading {counted(len(files), 'file')} and a model card to {repo}.")
    try:
        uploads["README.md"] = card.encode()
        address = _commit(repo, public, uploads)
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        retry_command = _publish_command(folder, repo, public, run_folder if made_from else None)
        raise TiltyardError(
            f"The upload to {repo} failed: {_explain_failure(error)} The model is safe in {folder}. "
            f"To try again: {retry_command}"
        ) from error
    say(f"Published {address}")
    return address


def _publish_command(folder: Path, repo: str, public: bool, made_from: Path | None) -> str:
    words = ["tiltyard", "publish", str(folder), "--repo", repo]
    if public:
        words.append("--public")
    if made_from:
        words += ["--made-from", str(made_from)]
    return shlex.join(words)


def _commit(repo: str, public: bool, uploads: dict[str, Path | bytes]) -> str:
    """Create the repository if need be, replace the model in it with `uploads`, and return its address."""
    api = HfApi()
    address = api.create_repo(repo, private=not public, exist_ok=True)
    repo_info = api.model_info(address.repo_id)
    if not repo_info.private and not public:
        raise TiltyardError("it exists and is public. Add --public if anyone may have this model.")
    if repo_info.private and public:
        warn(f"{repo} exists and is private, and stays so. Its settings page can make it public.")

    # An older model's shard, template or adapter would be loaded along with the new files.
    remote_names = [file.rfilename for file in repo_info.siblings or ()]
    deletions = [CommitOperationDelete(name) for name in remote_names if name not in uploads and _is_model_file(name)]
    additions = [CommitOperationAdd(name, source) for name, source in uploads.items()]
    api.create_commit(address.repo_id, [*deletions, *additions], commit_message="Upload with Tiltyard")
    return str(address)


def _is_model_file(path_in_repo: str) -> bool:
    return "/" not in path_in_repo and any(fnmatch(path_in_repo, pattern) for pattern in _MODEL_FILES)


def _explain_failure(error: Exception) -> str:
    """Return why an upload failed and what to do about it, on one line."""
    if isinstance(error, TiltyardError):
        return str(error)
    message = getattr(error, "server_message", None) or first_line(error)
    one_line = " ".join(message.split())
    reason = one_line[:_MAX_REASON_CHARS].rstrip(".")
    return f"{reason}. {_UPLOAD_ADVICE}"


def _read_record_if_present(path: Path) -> dict[str, Any]:
    return read_record(path) if path.exists() else {}


def _code_files(folder: Path) -> tuple[str, ...]:
    """Return the names or patterns of the Python files in a folder that define its model or its tokenizer."""
    configs = matching(folder, ("config.json", "tokenizer_config.json"))
    auto_maps = [read_json(file).get("auto_map") or {} for file in configs]
    # An old tokenizer's is a list of its classes.
    classes = [name for one in auto_maps for name in (one.values() if isinstance(one, dict) else one)]
    files = {f"{str(name).partition('.')[0]}.py" for name in classes}
    # Tiltyard's own files import no others, so the owner's scripts beside them are not uploaded.
    return tuple(files) if files <= set(MODEL_CODE) else ("*.py",)


def _base_model_id(folder: Path) -> str | None:
    """Return the Hub id of an adapter's base, or None for a whole model or a base that is a local folder."""
    path = folder / "adapter_config.json"
    base = read_json(path).get("base_model_name_or_path") if path.exists() else None
    if base and Path(base).is_absolute():
        warn(f"this adapter's base is the folder {base}, which other machines lack. Publish an export to share it.")
        return None
    return base
