"""`agent sft`, `dpo` and `rl`: the three stages of training.

Nothing here trains. Each stage reads a pack, fits its prefixes to the model's context window, and hands the rows to
the common job for its method.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.packs import PackRow, newest_pack, read_pack
from tiltyard.agent.reward import turn_reward
from tiltyard.agent.settings import DpoSettings, RlSettings, SftSettings, StageSettings
from tiltyard.agent.turns.context_window import ContextWindow, opens_reasoning
from tiltyard.agent.workspace import Stage
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import read_record
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.holdout import holdout_size, split_groups
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.settings import RenderSettings
from tiltyard.engine.load import open_renderer, training_limit
from tiltyard.methods.preference import settings as preference
from tiltyard.methods.preference.dpo import dpo_job
from tiltyard.methods.rl.config import GrpoConfig
from tiltyard.methods.rl.grpo import grpo_job
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.sft import sft_job
from tiltyard.models.locate import locate
from tiltyard.training.job import Job, TrainResult, fit
from tiltyard.training.run import Run

_SMOKE_ROWS = 8
_SMOKE_STEPS = 2
# An empty file that marks a run's folder as a smoke test's.
_SMOKE_FILE = "smoke-test"
# Room for what a template puts around an answer, and for tokens that split differently in their place.
_SPARE_TOKENS = 8


def sft(**options: Any) -> TrainResult:
    """Fine-tune on a pack's completions. Options are `tiltyard agent sft`'s flags."""
    settings = SftSettings.parse(options)
    pack = settings.pack or newest_pack(settings.workspace / "packs", "sft-*.jsonl", command="pack")
    model = settings.model or settings.genesis_model("--model")
    return _train_on_pack("sft", settings, model, pack, answer_columns=["completion"])


def dpo(**options: Any) -> TrainResult:
    """Train on a pack's pairs. Options are `tiltyard agent dpo`'s flags."""
    settings = DpoSettings.parse(options)
    pack = settings.pack or newest_pack(settings.workspace / "packs", "dpo-*.jsonl", command="dpo-pack")
    previous_stage: Stage = "rl" if (settings.export_folder("rl") / "config.json").exists() else "sft"
    model = settings.model or settings.exported(previous_stage, "--model")
    return _train_on_pack("dpo", settings, model, pack, answer_columns=["chosen", "rejected"])


def rl(**options: Any) -> TrainResult:
    """Run GRPO on a pack's turns, or on episodes of repair `tasks`. Options are `tiltyard agent rl`'s flags."""
    settings = RlSettings.parse(options)
    model = settings.model or settings.exported("sft", "--model")
    renderer, max_tokens = _renderer_and_limit(model, settings)
    completion_tokens = min(settings.max_new_tokens, max_tokens // 2)
    prompt_tokens = max_tokens - completion_tokens
    if settings.tasks:
        task_sections = _repair_sections(settings, max_tokens)
    else:
        task_sections = _single_turn_sections(settings, renderer, prompt_tokens)
    task_sections["data"]["holdout"] = 0 if settings.smoke else settings.holdout
    out, overwrite = ranks.on_main(lambda: _run_folder("rl", settings))

    # Stored runs record their settings in this form, and resuming compares it.
    config = {
        "model": {
            "name": str(model),
            "trust_remote_code": settings.trust_remote_code,
            "load_in_4bit": settings.load_in_4bit,
            "use_lora_adapters": True,
            "lora_r": settings.lora_r,
            "lora_alpha": 2 * settings.lora_r,
        },
        "trainer": {
            "output_dir": str(out),
            "max_steps": _SMOKE_STEPS if settings.smoke else settings.max_steps,
            "seed": settings.seed,
            "learning_rate": settings.lr,
            "warmup_steps": 0,
            "shuffle_dataset": True,
            "overwrite": overwrite,
            "per_device_train_batch_size": settings.generations,
            "gradient_accumulation_steps": settings.prompts,
            "bf16": settings.precision in ("auto", "bf16"),
            "cpu": settings.cpu,
            "fsdp": settings.fsdp,
            "report_to": settings.report_to,
            "push_to_hub": settings.push_to_hub,
            "public": settings.public,
        },
        "generation": {
            "num_generations": settings.generations,
            "temperature": settings.temperature,
            "max_prompt_length": prompt_tokens,
            "max_completion_length": completion_tokens,
        },
        **task_sections,
    }
    return _run_job(grpo_job(GrpoConfig.parse(config), Path()), settings.smoke)


def _repair_sections(settings: RlSettings, max_tokens: int) -> dict[str, dict[str, Any]]:
    """Return the sections of GRPO's configuration for whole episodes, which their tests reward."""
    if settings.pack:
        raise TiltyardError("--pack is for single turns, and --tasks for whole episodes. Give one of the two.")
    return {
        "data": {"provider": str(settings.tasks), "max_seq_len": max_tokens},
        "environment": {"class_path": "tiltyard.agent:Repair", "max_turns": settings.turns},
    }


def _single_turn_sections(settings: RlSettings, renderer: Renderer, prompt_tokens: int) -> dict[str, dict[str, Any]]:
    """Return the sections of GRPO's configuration for single turns on a pack, which `turn_reward` rewards."""
    pack = settings.pack or newest_pack(settings.workspace / "packs", "sft-*.jsonl", command="pack")
    profile = settings.load_profile()
    rows = _read_fitted_rows(pack, ["completion", "kind"], settings, renderer, prompt_limit=lambda _: prompt_tokens)
    opening = "<think>\n" if opens_reasoning(renderer) else ""
    stops = renderer.stop_ids

    # Stored duels hold a hash of this function's text, so it must not change. `row` is the prompts' column below.
    def turn_rules(completions: list[Any], completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        texts = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
        turns = zip(texts, completion_ids, row, strict=True)
        return [turn_reward(opening + text, ids[-1] not in stops, rows[at], profile) for text, ids, at in turns]

    prompts = [{"prompt": row["prompt"], "row": index} for index, row in enumerate(rows)]
    return {"data": {"provider": prompts}, "rewards": {"functions": [turn_rules]}}


def _train_on_pack(
    stage: Stage, settings: SftSettings, model: str | Path, pack: Path, answer_columns: list[str]
) -> TrainResult:
    """Run the common SFT or DPO job on a pack."""
    renderer, max_tokens = _renderer_and_limit(model, settings)

    def prompt_limit(row: PackRow) -> int:
        longest_answer = max(len(renderer.document(row[column])) for column in answer_columns)
        return max_tokens - longest_answer - _SPARE_TOKENS

    def for_training(row: PackRow) -> dict[str, Any]:
        return {column: row[column] for column in ("prompt", *answer_columns)}

    rows = _read_fitted_rows(pack, answer_columns, settings, renderer, prompt_limit)
    holdout_rows = 0 if settings.smoke else holdout_size(settings.holdout, len(rows))
    train, held_out = _split_by_instance(rows, holdout_rows, settings.seed)
    out, overwrite = ranks.on_main(lambda: _run_folder(stage, settings))

    options = {name: value for name, value in settings if name not in StageSettings.model_fields}
    options.update(model=model, out=out, overwrite=overwrite, max_seq_len=max_tokens)
    options["data"] = [for_training(row) for row in train]
    if held_out:
        options["eval_data"] = [for_training(row) for row in held_out]
    else:
        options["holdout"] = 0
    if settings.smoke:
        options.update(max_steps=_SMOKE_STEPS, batch_size=_SMOKE_ROWS // _SMOKE_STEPS)
    job = sft_job(FinetuneSettings.parse(options)) if stage == "sft" else dpo_job(preference.DpoSettings.parse(options))
    return _run_job(job, settings.smoke)


def _run_job(job: Job, smoke: bool) -> TrainResult:
    """Train, and record in the run's folder whether this is a smoke test."""

    def mark_folder(run: Run) -> None:
        if smoke:
            safe_files.put(run.path / _SMOKE_FILE, b"")
        else:
            safe_files.remove(run.path / _SMOKE_FILE)

    return fit(replace(job, on_open=mark_folder))


def _renderer_and_limit(model: str | Path, settings: SftSettings | RlSettings) -> tuple[Renderer, int]:
    """Return the model's renderer, and the most tokens that a row may have."""
    located = locate(model)
    renderer = open_renderer(located, RenderSettings.parse({}), settings.trust_remote_code)
    return renderer, training_limit(located, settings.max_seq_len, settings.trust_remote_code)


def _read_fitted_rows(
    pack: Path,
    columns: Sequence[str],
    settings: StageSettings,
    renderer: Renderer,
    prompt_limit: Callable[[PackRow], int],
) -> list[PackRow]:
    """Return the pack's rows, each with a `prompt` that is its prefix in at most `prompt_limit(row)` tokens."""
    window = ContextWindow(renderer, settings.load_profile())
    dropped = ReadReport()
    rows = []
    for record in islice(read_pack(pack, "messages", *columns), _SMOKE_ROWS if settings.smoke else None):
        if prompt := window.fit(record.fields["messages"], prompt_limit(record.fields)):
            rows.append(record.fields | {"prompt": prompt})
        else:
            dropped.add("whose task and answer alone are too long", record.where)
    if not rows:
        remedy = f"Dropped: {'; '.join(dropped.lines())}. Raise --max-seq-len." if dropped.counts else "Pack again."
        raise TiltyardError(f"{pack} has no rows to train on. {remedy}")
    dropped.report()
    say(f"Read {counted(len(rows), 'row')} from {pack}; {window.shortened:,} were shortened in the middle.")
    return rows


def _split_by_instance(rows: list[PackRow], holdout_rows: int, seed: int) -> tuple[list[PackRow], list[PackRow]]:
    """Return the rows to train on and those held out.

    Whole instances are held out: as many as fit in `holdout_rows`, or else the smallest.
    """
    instances = [str(row.get("instance_id") or row.get("sample_id") or index) for index, row in enumerate(rows)]
    if holdout_rows:
        holdout_rows = max(holdout_rows, min(Counter(instances).values()))
    return split_groups(rows, instances, holdout_rows, seed, "of one instance")


def _run_folder(stage: Stage, settings: SftSettings | RlSettings) -> tuple[Path, bool]:
    """Return where to train, and whether to start afresh. A smoke test gives way to the next run, never the reverse."""
    out = settings.out_dir or settings.adapter_folder(stage)
    record = out / "run.json"
    holds_run = record.exists()
    holds_smoke_test = holds_run and (out / _SMOKE_FILE).exists() and read_record(record).get("step", 0) <= _SMOKE_STEPS
    overwrite = holds_smoke_test or settings.overwrite
    if settings.smoke and holds_run and not overwrite:
        raise TiltyardError(f"{out} holds a real run, which --smoke would replace. Use another --out-dir.")
    return out, overwrite
