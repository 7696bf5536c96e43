"""`agent sft`, `dpo` and `rl`: a pack's rows, fitted to the model's window and handed to the common jobs."""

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
from tiltyard.core import owned, ranks
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import read_record
from tiltyard.data.holdout import holdout_size, split_groups
from tiltyard.data.layouts import Dropped
from tiltyard.data.render import Renderer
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

_SMOKE_ROWS, _SMOKE_STEPS, _SMOKE_FILE = 8, 2, "smoke-test"
# Room for what a template puts around an answer, and for tokens that split differently in their place.
_SLACK = 8
_AS_IS = ("cpu", "fsdp", "report_to", "push_to_hub", "public")


def sft(**options: Any) -> TrainResult:
    """Fine-tune on a pack's completions. Options are `tiltyard agent sft`'s flags."""
    settings = SftSettings.parse(options)
    pack = settings.pack or newest_pack(settings.workspace / "packs", "sft-*.jsonl", "pack")
    return _tune("sft", settings, settings.model or settings.genesis_model("--model"), pack, ["completion"])


def dpo(**options: Any) -> TrainResult:
    """Train on a pack's pairs. Options are `tiltyard agent dpo`'s flags."""
    settings = DpoSettings.parse(options)
    pack = settings.pack or newest_pack(settings.workspace / "packs", "dpo-*.jsonl", "dpo-pack")
    latest: Stage = "rl" if (settings.export_folder("rl") / "config.json").exists() else "sft"
    return _tune("dpo", settings, settings.model or settings.exported(latest, "--model"), pack, ["chosen", "rejected"])


def rl(**options: Any) -> TrainResult:
    """GRPO on a pack's turns, or on episodes of repair `tasks`. Options are `tiltyard agent rl`'s flags."""
    own = RlSettings.parse(options)
    model = own.model or own.exported("sft", "--model")
    renderer, limit = _window_of(model, own)
    room = min(own.max_new_tokens, limit // 2)
    data, rewarding = _episodes(own, limit) if own.tasks else _single_turns(own, renderer, limit - room)
    out, overwrite = ranks.on_main(lambda: _folder("rl", own))
    trainer = {"output_dir": str(out), "max_steps": _SMOKE_STEPS if own.smoke else own.max_steps, "seed": own.seed}
    trainer |= {"learning_rate": own.lr, "warmup_steps": 0, "shuffle_dataset": True, "overwrite": overwrite}
    trainer |= {"per_device_train_batch_size": own.generations, "gradient_accumulation_steps": own.prompts}
    loading = {"name": str(model), "trust_remote_code": own.trust_remote_code, "load_in_4bit": own.load_in_4bit}
    sampling = {"num_generations": own.generations, "temperature": own.temperature}
    config = {
        "model": loading | {"use_lora_adapters": True, "lora_r": own.lora_r, "lora_alpha": 2 * own.lora_r},
        "trainer": trainer
        | {"bf16": own.precision in ("auto", "bf16")}
        | {name: getattr(own, name) for name in _AS_IS},
        "data": data | {"holdout": 0 if own.smoke else own.holdout},
        "generation": sampling | {"max_prompt_length": limit - room, "max_completion_length": room},
    }
    # Stored runs record this dialect, and resuming compares it.
    return _fit(grpo_job(GrpoConfig.parse(config | rewarding), Path()), own.smoke)


def _episodes(own: RlSettings, limit: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """(GRPO's data section, the sections that reward)."""
    if own.pack:
        raise TiltyardError("--pack is for single turns, and --tasks for whole episodes. Give one of the two.")
    environment = {"class_path": "tiltyard.agent:Repair", "max_turns": own.turns}
    return {"provider": str(own.tasks), "max_seq_len": limit}, {"environment": environment}


def _single_turns(own: RlSettings, renderer: Renderer, room: int) -> tuple[dict[str, Any], dict[str, Any]]:
    pack, profile = own.pack or newest_pack(own.workspace / "packs", "sft-*.jsonl", "pack"), own.rules()
    rows = _fitted(pack, ["completion", "kind"], own, renderer, lambda _: room)
    opening, stops = "<think>\n" * opens_reasoning(renderer), renderer.stop_ids

    def turn_rules(completions: list[Any], completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        texts = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
        turns = zip(texts, completion_ids, row, strict=True)
        return [turn_reward(opening + text, ids[-1] not in stops, rows[at], profile) for text, ids, at in turns]

    prompts = [{"prompt": one["prompt"], "row": at} for at, one in enumerate(rows)]
    return {"provider": prompts}, {"rewards": {"functions": [turn_rules]}}


def _tune(stage: Stage, settings: SftSettings, model: str | Path, pack: Path, answers: list[str]) -> TrainResult:
    renderer, limit = _window_of(model, settings)

    def room(row: PackRow) -> int:
        return limit - max(len(renderer.document(row[name])) for name in answers) - _SLACK

    rows = _fitted(pack, answers, settings, renderer, room)
    parts = _by_instance(rows, 0 if settings.smoke else holdout_size(settings.holdout, len(rows)), settings.seed)
    train, held = ([{name: row[name] for name in ("prompt", *answers)} for row in part] for part in parts)
    out, overwrite = ranks.on_main(lambda: _folder(stage, settings))
    passed = {name: value for name, value in settings if name not in StageSettings.model_fields}
    passed |= {"max_seq_len": limit, "overwrite": overwrite} | ({"eval_data": held} if held else {"holdout": 0})
    passed |= {"max_steps": _SMOKE_STEPS, "batch_size": _SMOKE_ROWS // _SMOKE_STEPS} if settings.smoke else {}
    passed |= {"model": model, "data": train, "out": out}
    job = sft_job(FinetuneSettings.parse(passed)) if stage == "sft" else dpo_job(preference.DpoSettings.parse(passed))
    return _fit(job, settings.smoke)


def _fit(job: Job, smoke: bool) -> TrainResult:
    def mark(run: Run) -> None:
        owned.put(run.path / _SMOKE_FILE, b"") if smoke else owned.remove(run.path / _SMOKE_FILE)

    return fit(replace(job, on_open=mark))


def _window_of(model: str | Path, settings: SftSettings | RlSettings) -> tuple[Renderer, int]:
    found, trusted = locate(model), settings.trust_remote_code
    return open_renderer(found, RenderSettings.parse({}), trusted), training_limit(found, settings.max_seq_len, trusted)


def _fitted(
    pack: Path, needed: Sequence[str], settings: StageSettings, renderer: Renderer, room: Callable[[PackRow], int]
) -> list[PackRow]:
    """The pack's rows, each with a `prompt` that is its prefix in at most `room(row)` tokens."""
    window, dropped, rows = ContextWindow(renderer, settings.rules()), Dropped(), []
    for record in islice(read_pack(pack, "messages", *needed), _SMOKE_ROWS if settings.smoke else None):
        if prompt := window.fit(record.fields["messages"], room(record.fields)):
            rows.append(record.fields | {"prompt": prompt})
        else:
            dropped.add("whose task and answer alone are too long", record.where)
    if not rows:
        why = f"Dropped: {'; '.join(dropped.lines())}. Raise --max-seq-len." if dropped.counts else "Pack again."
        raise TiltyardError(f"{pack} has no rows to train on. {why}")
    dropped.report()
    say(f"Read {counted(len(rows), 'row')} from {pack}; {window.shortened:,} were shortened in the middle.")
    return rows


def _by_instance(rows: list[PackRow], size: int, seed: int) -> tuple[list[PackRow], list[PackRow]]:
    """(to train on, held out). Whole instances are held out: as many as fit in `size` rows, or else the smallest."""
    names = [str(row.get("instance_id") or row.get("sample_id") or at) for at, row in enumerate(rows)]
    return split_groups(rows, names, size and max(size, min(Counter(names).values())), seed, "of one instance")


def _folder(stage: Stage, settings: SftSettings | RlSettings) -> tuple[Path, bool]:
    """Where to train, and whether to start afresh there. A smoke test gives way to the next run, never the reverse."""
    out = settings.out_dir or settings.adapter_folder(stage)
    note, record = out / _SMOKE_FILE, out / "run.json"
    smoked = note.exists() and record.exists() and read_record(record).get("step", 0) <= _SMOKE_STEPS
    if settings.smoke and record.exists() and not (smoked or settings.overwrite):
        raise TiltyardError(f"{out} holds a real run, which --smoke would replace. Use another --out-dir.")
    return out, smoked or settings.overwrite
