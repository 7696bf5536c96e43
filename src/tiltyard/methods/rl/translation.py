"""GRPO's config is in TRL's dialect. Here, and only here, it becomes the settings that each part reads."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from netrc import NetrcParseError, netrc
from typing import NamedTuple
from unittest.mock import patch

from tiltyard.arena.settings import ClosingSettings
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks
from tiltyard.core.console import say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.methods.rl.config import AuthSection, GrpoConfig
from tiltyard.methods.rl.objective import DrawShape
from tiltyard.models.hardware import bf16_is_fast
from tiltyard.models.settings import TrainableSettings
from tiltyard.training.settings import LoopSettings

_KEYS = {
    f"--{key.replace('_', '-')}": f"{name}.{key}"
    for name in ("environment", "duel", "data", "model", "trainer")
    for key in getattr(GrpoConfig.model_fields[name].annotation, "model_fields", ())
    if key not in ("overwrite", "push_to_hub", "public")  # These are flags of `grpo` too.
} | {
    "--out": "trainer.output_dir",
    "--environment": "environment.class_path",
    "--environment-kwargs": "environment.kwargs",
    "--full": "model.use_lora_adapters: false",
    "--max-new-tokens": "generation.max_completion_length",
}


class Plan(NamedTuple):
    model: TrainableSettings
    loop: LoopSettings
    shape: DrawShape
    rollouts: AnswerSettings
    duel: ClosingSettings


def plan(config: GrpoConfig) -> Plan:
    model, trainer, generation, thinking = config.model, config.trainer, config.generation, config.thinking_kl
    _review(config)
    prompts, parts = _draw_size(config)
    loading = trainer.part(TrainableSettings) | model.part(TrainableSettings) | {"full": not model.use_lora_adapters}
    trainable = TrainableSettings.parse(loading | {"precision": _precision(config)})
    loop = trainer.part(LoopSettings) | {"batch_size": prompts, "shuffle": trainer.shuffle_dataset}
    loop |= {"epochs": trainer.num_train_epochs, "max_steps": trainer.max_steps if trainer.max_steps > 0 else None}
    loop |= {"lr": trainer.learning_rate, "schedule": trainer.lr_scheduler_type}
    loop |= {"warmup": 0 if trainer.lr_scheduler_type == "constant" else trainer.warmup_steps}  # As in transformers.
    loop |= {"schedule_options": trainer.lr_scheduler_kwargs, "keep_checkpoints": trainer.save_total_limit or 2**31}
    loop |= {"report_to": [name for name in trainer.report_to if name != "wandb" or _wandb_ready()]}
    asking = trainable.part(AnswerSettings) | config.data.part(AnswerSettings)
    asking |= {"seed": trainer.seed, "max_new_tokens": generation.max_completion_length}
    rollouts = AnswerSettings.parse(asking | generation.part(AnswerSettings) | {"top_k": config.grpo.top_k or 0})
    duel = ClosingSettings.parse(asking | config.duel.model_dump(exclude={"metric"}))
    shape = DrawShape(generation.num_generations, parts, trainer.per_device_train_batch_size, thinking.inner_kl_weight)
    return Plan(trainable, LoopSettings.parse(loop), shape, rollouts, duel)


@contextmanager
def signed_in(auth: AuthSection) -> Iterator[None]:
    """Hand the keys to the Hub's and wandb's clients through the environment, which is never written down."""
    given = {"HF_TOKEN": (auth.hf_api_key, auth.hf_api_key_env)}
    given["WANDB_API_KEY"] = auth.wandb_api_key, auth.wandb_api_key_env
    keys = {name: key.get_secret_value() if key else os.environ.get(other) for name, (key, other) in given.items()}
    with patch.dict(os.environ, {name: key for name, key in keys.items() if key}):
        yield


@contextmanager
def keys_for_flags() -> Iterator[None]:
    """The parts that GRPO shares name flags in their errors, and its user has keys instead."""
    try:
        yield
    except TiltyardError as error:
        error.args = (re.sub(r"(?<!\S)--[a-z0-9-]+", lambda flag: _KEYS.get(flag[0], flag[0]), str(error)),)
        raise


def _review(config: GrpoConfig) -> None:
    model, own = config.model, config.grpo
    if model.load_in_4bit and not model.use_lora_adapters:
        raise TiltyardError("model.load_in_4bit needs model.use_lora_adapters: 4-bit weights cannot be trained.")
    if own.sync_ref_model and (model.use_lora_adapters or not own.beta):
        raise TiltyardError("grpo.sync_ref_model needs full weights and a grpo.beta above 0. Change one, or remove it.")
    if config.trainer.fsdp and config.environment.as_flags().plays:
        raise TiltyardError("trainer.fsdp cannot sample episodes of unequal length. Leave it out; DDP can.")
    if model.lora_dropout:
        warn("model.lora_dropout is ignored: with dropout, training would score another policy than the one sampled.")
    if config.thinking_kl.inner_kl_weight != 1 and not own.beta:
        warn("thinking_kl.inner_kl_weight does nothing while grpo.beta is 0.")
    if not config.trainer.optim.startswith("adamw_torch"):
        warn(f"trainer.optim {config.trainer.optim} runs as plain AdamW, with its state in fp32.")


def _draw_size(config: GrpoConfig) -> tuple[int, int]:
    """(prompts in a draw, steps that it is divided among). Batch sizes count completions, as in TRL."""
    trainer, own, group = config.trainer, config.grpo, config.generation.num_generations
    if own.generation_batch_size and own.steps_per_generation:
        raise TiltyardError("Give grpo.generation_batch_size or grpo.steps_per_generation, not both.")
    at_once = trainer.per_device_train_batch_size * ranks.size()
    step = at_once * trainer.gradient_accumulation_steps
    draw = own.generation_batch_size or at_once * (own.steps_per_generation or trainer.gradient_accumulation_steps)
    if step % draw == 0 and own.num_iterations == 1:  # Several draws from the same weights are one larger draw.
        draw = step
    if draw % step:
        raise TiltyardError(
            f"A draw of {draw} completions does not divide into steps of {step}. "
            "Make grpo.steps_per_generation a multiple of trainer.gradient_accumulation_steps."
        )
    if draw % group:
        raise TiltyardError(
            f"A draw of {draw} completions does not divide into groups of {group}. Make per_device_train_batch_size "
            "times gradient_accumulation_steps a multiple of generation.num_generations."
        )
    return draw // group, draw // step


def _precision(config: GrpoConfig) -> str:
    if not config.trainer.bf16:
        return "fp32"
    if bf16_is_fast(config.trainer.cpu):
        return "bf16"
    say("trainer.bf16 is set, but this hardware is slower in bf16. Using fp32, or fp16 on an older GPU.")
    return "auto"


def _wandb_ready() -> bool:
    key = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE") in ("offline", "disabled")
    with suppress(OSError, NetrcParseError):
        key = key or "api.wandb.ai" in netrc().hosts
    if missing := "is not installed" if not find_spec("wandb") else "" if key else "has no key":
        warn(f"trainer.report_to names wandb, which {missing}. Figures go to metrics.jsonl and report.html.")
    return not missing
