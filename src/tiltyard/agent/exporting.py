"""`agent export`: the common export, then cut down to the files that the profile lets an upload hold."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tiltyard.agent.gates.submission import is_allowed
from tiltyard.agent.profile import Submission
from tiltyard.agent.settings import ExportSettings
from tiltyard.core import safe_files
from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import WRITTEN_FILES, is_record
from tiltyard.core.hashing import file_hash
from tiltyard.exporting import export as common
from tiltyard.exporting.hub import push_if_asked
from tiltyard.exporting.settings import MergeSettings
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import METADATA_FILES, locate, matching


def export(**options: Any) -> common.ExportResult:
    """Merge a stage's adapter. Options are `tiltyard agent export`'s flags."""
    settings = ExportSettings.parse(options)
    profile = settings.load_profile()
    out = settings.out_dir or settings.export_folder(settings.stage)
    adapter = settings.adapter or settings.adapter_folder(settings.stage)
    if not settings.adapter and not Path(adapter).is_dir():
        raise TiltyardError(f"{adapter} holds no adapter. Run `tiltyard agent {settings.stage}`, or give --adapter.")
    genesis = settings.genesis or (settings.genesis_model("--genesis") if profile.genesis else None)
    merge_options = settings.part(MergeSettings)
    if not profile.submission:
        return common.export(adapter, out, genesis=genesis, **merge_options)

    # The upload waits until the folder holds only what is allowed.
    merge_options["push_to_hub"] = None
    with _records_kept_outside(out):
        result = common.export(adapter, out, genesis=genesis, **merge_options)
        genesis_folder = locate(genesis or adapter, settings.base).weights.folder
        _apply_upload_rules(out, genesis_folder, profile.submission)
    push_if_asked(out, settings, made_from=locate(adapter, settings.base).folder, drifted=result.drifted)
    return result


@contextmanager
def _records_kept_outside(out: Path) -> Iterator[None]:
    """Move Tiltyard's records into the folder for an export, and out again after it, since no upload may hold them."""
    folder = out.resolve()
    lineage = folder.with_name(f"{folder.name}.lineage.json")
    outside_paths = {
        folder / "lineage.json": lineage,
        folder / WRITTEN_FILES: folder.with_name(f".{folder.name}{WRITTEN_FILES}"),
    }
    safe_files.require_real_run()
    if not is_record(lineage):
        safe_files.require_free(lineage)
    to_move_out = [
        inside
        for inside, outside in outside_paths.items()
        if folder.is_dir() and outside.exists() and not os.path.lexists(inside)
    ]
    for inside in to_move_out:
        outside_paths[inside].rename(inside)
    try:
        yield
        to_move_out = list(outside_paths)  # A finished export has written both.
    finally:
        for inside in to_move_out:
            inside.replace(outside_paths[inside])
        if to_move_out and safe_files.is_lock(folder / ".lock"):
            (folder / ".lock").unlink()


def _apply_upload_rules(out: Path, genesis: Path, rules: Submission) -> None:
    """Fail if the model needs its own version of a required file, and remove the copied files that are not allowed."""
    changed = [
        name
        for name, trained_hash in Lineage.read(out).replaced.items()
        if name in rules.required and (genesis / name).exists() and trained_hash != file_hash(genesis / name)
    ]
    if changed == ["generation_config.json"]:
        # With genesis's tokens and template, the model ends a turn as genesis does, so it needs no other stop token.
        say("The profile demands genesis's generation_config.json, so the export keeps genesis's stop tokens.")
        safe_files.put(out / changed[0], (genesis / changed[0]).read_bytes())
    elif changed:
        raise TiltyardError(
            f"Training changed {', '.join(changed)}. An upload must hold genesis's, which would serve this model "
            f"wrongly, so {out} keeps its own and cannot be submitted. Train with genesis's tokenizer and chat "
            "template or, to use the model elsewhere, export it with --profile open."
        )
    copied = [file.name for file in matching(genesis, (*METADATA_FILES, "LICENSE*"))]
    forbidden = [name for name in copied if not is_allowed(name, rules)]
    if forbidden:
        say(f"Leaving out {', '.join(forbidden)}, which the profile does not allow.")
    safe_files.remove(*(out / name for name in forbidden))
