"""What a training run that an earlier release began needs in order to go on."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tiltyard.core.console import warn
from tiltyard.core.filenames import STEP
from tiltyard.core.keys import HIDDEN
from tiltyard.core.migrations.records import HAS_RELEASED_DEFAULTS, RELEASED_ROBOT_INPUTS, WRITTEN_BY, Record
from tiltyard.core.storage import read_record

Row = TypeVar("Row")

# The hashes that depend on how files are read and rendered, and not only on their bytes.
_HASHES_OF_READING = ("data", "held-out data", "feedback", "chat template")
# The settings that name those inputs.
_SOURCES = ("data", "eval_data", "chat_template")


def stored_split(out: Path) -> dict[str, Any] | None:
    """Return the fields of the `Split` of the run in `out`, or None if it has not trained yet.

    Both releases held out a tenth, at most 200, whatever the groups, dates and labels. They stored only a rule.
    """
    if not (out / "run.json").exists():
        return None
    record = read_record(out / "run.json")
    if not _has_trained(record, out):
        return None
    if record.get("split") == "related":
        return {"rule": "related", **record["holdout"]}
    # `reward` always kept near-duplicates together, but did not record it.
    return {"rule": "exact" if record.get("split") == "exact" and record["kind"] != "reward" else "alike"}


def leaves_out_eval_prompts(out: Path, overwrite: bool) -> bool:
    """Return whether the run in `out` keeps --eval-data's prompts out of training. Both releases trained on them."""
    if overwrite or not (out / "run.json").exists():
        return True
    record = read_record(out / "run.json")
    return bool(record.get("leaves_out_eval_prompts") or not _has_trained(record, out))


def stored_task(out: Path, overwrite: bool) -> Any:
    """Return the --task that the run in `out` has trained for, or None if it has none or has not trained.

    No release had the setting. They took every answer for text, unless they had labels or a schema.
    """
    if overwrite or not (out / "run.json").is_file():
        return None
    record = read_record(out / "run.json")
    settings = record.get("settings")
    if not _has_trained(record, out) or not isinstance(settings, dict):
        return None
    if "task" in settings or settings.get("schema") is not None:
        return settings.get("task")
    return "text" if settings.get("labels") in (None, "none") else "label"


def rows_fit_for_duel(
    split: str,
    held_out: list[Row],
    trained: Iterable[Row],
    near_duplicate_key: Callable[[Row], str],
    drop: Callable[[str, Row], None],
) -> list[Row]:
    """Return the held-out rows that may decide a duel. 0c775cb's split let near-duplicates of trained rows through.

    `drop` is told of each other row, with the reason.
    """
    if split != "exact":
        return held_out
    trained_keys = {near_duplicate_key(row) for row in trained}
    kept = []
    for row in held_out:
        if near_duplicate_key(row) in trained_keys:
            drop("from the duel, since an earlier release trained on nearly the same prompt", row)
        else:
            kept.append(row)
    return kept


def trains_terminator(out: Path, has_begun: bool) -> bool:
    """Return whether the run in `out` may train the terminator's embedding, which 0c775cb's checkpoints lack."""
    return not has_begun or bool(read_record(out / "run.json").get("frees_terminator", True))


def weighs_rare_labels(out: Path, has_begun: bool) -> bool:
    """Return whether the encoder's run in `out` weighs rare labels up. The releases gave every row one weight."""
    return not has_begun or bool(read_record(out / "run.json").get("weighs_rare_labels"))


def learns_one_logged_job(out: Path, overwrite: bool) -> bool:
    """Tell whether an encoder's run in `out` takes one job of a log, with bare labels. The releases took every row."""
    if overwrite or not (out / "run.json").is_file():
        return True
    record = read_record(out / "run.json")
    was_possible_then = record.get("kind") == "sft" and stored_task(out, overwrite) in ("label", "text")
    return not was_possible_then or bool(record.get("weighs_rare_labels"))


def may_freeze(out: Path, overwrite: bool) -> bool:
    """Return whether the run in `out` may keep its encoder frozen. One that has begun to fine-tune goes on with it."""
    record = _resumed_record(out, overwrite)
    return record is None or bool(record.get("settings", {}).get("frozen"))


def may_round(out: Path, overwrite: bool) -> bool:
    """Return whether the run in `out` may round its products. One that began in fp32, as a release's did, may not."""
    record = _resumed_record(out, overwrite)
    return record is None or record.get("arithmetic", "fp32") != "fp32"


def began_in_bf16(out: Path, overwrite: bool) -> bool:
    """Return whether the run in `out` has trained in bf16, which the releases' GRPO chose on some processors."""
    record = _resumed_record(out, overwrite)
    return record is not None and record.get("precision") == "bf16"


def finds_near_duplicate_passages(out: Path, overwrite: bool) -> bool:
    """Return whether the pretraining run in `out` looks for near-duplicate passages. The releases found equal ones."""
    record = _resumed_record(out, overwrite)
    return record is None or bool(record.get("finds_near_duplicates"))


def released_record(out: Path, overwrite: bool) -> Record:
    """Return the record of the run in `out` if a release began it and the command goes on with it, or else {}."""
    record = _resumed_record(out, overwrite) or {}
    return record if record.get(HAS_RELEASED_DEFAULTS) and isinstance(record.get("settings"), dict) else {}


def redraws_by_default(out: Path, overwrite: bool) -> bool:
    """Return whether GRPO's run in `out` redraws tied groups of an environment unasked. The releases did not."""
    return not released_record(out, overwrite)


def robot_inputs(out: Path, overwrite: bool) -> dict[str, Any]:
    """Return what the policy of the run in `out` reads, if a release began it. Those read other things."""
    stored = released_record(out, overwrite).get("settings", {})
    return {name: stored[name] for name in RELEASED_ROBOT_INPUTS if name in stored}


def uses_lean_encoder(record: Record) -> bool:
    """Return whether a run may take an encoder's fast path. The releases had none, and it draws other dropout masks."""
    return bool(record.get("lean_encoder", not record.get("step")))


def answer_without_prompt(sample: Mapping[str, Any]) -> Any:
    """Return the token ids of a GRPO sample in a checkpoint of 0c775cb, which held no prompt. None for any other."""
    return sample.get("ids")


def comparable_settings(record: Record, current: Mapping[str, Any]) -> Any:
    """Return a run's stored settings, with the current value for each that an earlier release stored as HIDDEN."""
    return _fill_hidden(record["settings"], current) if WRITTEN_BY in record else record["settings"]


def changed_by_upgrade(record: Record, changed: list[str], current: Mapping[str, Any]) -> list[str]:
    """Return those of a run's `changed` hashes that may differ only because this release reads data otherwise.

    That cannot be told from an edit of the data. So it is believed only while the settings name the same inputs.
    """
    if WRITTEN_BY not in record or record["kind"] == "chess":  # Games are read as they always were.
        return []
    if _sources(record["settings"]) != _sources(current):
        return []
    return [name for name in changed if name in _HASHES_OF_READING]


def resume(record: Record, out: Path, changed: list[str]) -> list[Path]:
    """Make a record that of a current run, and return the files in `out` that no longer hold.

    `changed` is what `changed_by_upgrade` returned.
    """
    release = record.pop(WRITTEN_BY, None)
    if changed:
        warn(
            f"an earlier release began {out}, and its data has changed or is now read differently. "
            "The run goes on with the data as it is read now."
        )
        record["rows_changed"] = True
    # 0c775cb gave some rows other tokens even where no hash differs, so the reference model scores them again.
    return [out / "reference.safetensors"] if changed or release == "0c775cb" else []


def began_from_base(run: Record, base_folder: Path, base_fingerprint: Callable[[], str]) -> bool:
    """Return whether an adapter of 0c775cb, whose lineage has no sample of its base's weights, may belong to this base.

    Its run hashed the starting model, which tells only if that was the base itself.
    """
    start = run.get("settings", {}).get("model")
    if isinstance(start, dict):
        start = start.get("name")
    if not start or Path(start).resolve() != base_folder:
        return True
    return bool(run["hashes"]["model"] == base_fingerprint())


def _resumed_record(out: Path, overwrite: bool) -> Record | None:
    """Return the record of the run in `out`, if it has trained and the command goes on with it."""
    if overwrite or not (out / "run.json").is_file():
        return None
    record = read_record(out / "run.json")
    return record if _has_trained(record, out) else None


def _has_trained(record: Record, out: Path) -> bool:
    return bool(record.get("step") or any(out.glob(f"checkpoints/{STEP}")))


def _fill_hidden(stored: Any, current: Any) -> Any:
    if isinstance(stored, dict) and isinstance(current, dict):
        return {name: _fill_hidden(value, current.get(name, value)) for name, value in stored.items()}
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(_fill_hidden, stored, current))
    return current if stored == HIDDEN else stored


def _sources(settings: Mapping[str, Any]) -> list[Any]:
    section = settings.get("data")
    if isinstance(section, dict):  # GRPO has its settings in sections.
        return [section.get("provider"), section.get("chat_template")]
    return [settings.get(name) for name in _SOURCES]
