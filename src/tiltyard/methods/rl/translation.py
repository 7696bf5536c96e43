"""GRPO's config is in TRL's dialect. Here, and only here, it becomes the settings that each part of Tiltyard reads."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from netrc import NetrcParseError, netrc
from unittest.mock import patch

from pydantic import SecretStr

from tiltyard.arena.settings import ClosingSettings
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import ranks
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import began_in_bf16
from tiltyard.methods.rl.config import AuthSection, GrpoConfig, GrpoSection, TrainerSection
from tiltyard.methods.rl.objective import DrawShape
from tiltyard.models.settings import TrainableSettings
from tiltyard.training.settings import LoopSettings

_ALL_CHECKPOINTS = 2**31
_FLAG = re.compile(r"(?<!\S)--[a-z0-9-]+")


@dataclass
class Translation:
    """A config as Tiltyard's own settings."""

    model: TrainableSettings
    loop: LoopSettings
    shape: DrawShape
    rollouts: AnswerSettings
    duel: ClosingSettings


def translate(config: GrpoConfig) -> Translation:
    """Return the settings that a config stands for. Keys that contradict each other are an error."""
    trainer = config.trainer
    generation = config.generation
    _check_combinations(config)
    prompts_per_draw, parts = _draw_size(trainer, config.grpo, generation.num_generations)

    model = TrainableSettings.parse(
        trainer.part(TrainableSettings)
        | config.model.part(TrainableSettings)
        | {"full": not config.model.use_lora_adapters, "precision": _precision(trainer)}
    )
    loop = _loop_settings(trainer, prompts_per_draw)
    # Rollouts and the duel load the model and render prompts alike, but each samples in its own way.
    shared = model.part(AnswerSettings) | config.data.part(AnswerSettings)
    shared |= {"seed": trainer.seed, "max_new_tokens": generation.max_completion_length}
    return Translation(
        model=model,
        loop=loop,
        shape=DrawShape(
            group_size=generation.num_generations,
            parts=parts,
            device_batch=trainer.per_device_train_batch_size,
            inner_kl_weight=config.thinking_kl.inner_kl_weight,
        ),
        rollouts=AnswerSettings.parse(shared | generation.part(AnswerSettings) | {"top_k": config.grpo.top_k or 0}),
        duel=ClosingSettings.parse(shared | config.duel.model_dump(exclude={"metric"})),
    )


@contextmanager
def signed_in(auth: AuthSection) -> Iterator[None]:
    """Hand the API keys to the Hub's and wandb's clients through the environment, which is never written down."""
    api_keys = {
        "HF_TOKEN": _api_key(auth.hf_api_key, auth.hf_api_key_env),
        "WANDB_API_KEY": _api_key(auth.wandb_api_key, auth.wandb_api_key_env),
    }
    with patch.dict(os.environ, {variable: key for variable, key in api_keys.items() if key}):
        yield


@contextmanager
def config_keys_in_errors() -> Iterator[None]:
    """Replace each flag in an error's message with the config's key for it.

    The code that GRPO shares with other commands names flags, and GRPO's user has none of them.
    """
    try:
        yield
    except TiltyardError as error:
        keys = _keys_by_flag()
        error.args = (_FLAG.sub(lambda flag: keys.get(flag[0], flag[0]), str(error)),)
        raise


def _keys_by_flag() -> dict[str, str]:
    keys = {}
    for section in ("environment", "duel", "data", "model", "trainer"):
        for key in getattr(GrpoConfig.model_fields[section].annotation, "model_fields", ()):
            if key not in ("overwrite", "push_to_hub", "public"):  # These are flags of `grpo` too.
                keys[f"--{key.replace('_', '-')}"] = f"{section}.{key}"
    return keys | {
        "--out": "trainer.output_dir",
        "--environment": "environment.class_path",
        "--environment-kwargs": "environment.kwargs",
        "--full": "model.use_lora_adapters: false",
        "--max-new-tokens": "generation.max_completion_length",
    }


def _api_key(written: SecretStr | None, variable: str) -> str | None:
    """Return the key that is written in the config, or else the one in the variable that the config names."""
    return written.get_secret_value() if written else os.environ.get(variable)


def _check_combinations(config: GrpoConfig) -> None:
    """Refuse keys that cannot work together, and warn of those that will have no effect."""
    model = config.model
    grpo = config.grpo
    if model.load_in_4bit and not model.use_lora_adapters:
        raise TiltyardError("model.load_in_4bit needs model.use_lora_adapters: 4-bit weights cannot be trained.")
    if grpo.sync_ref_model and (model.use_lora_adapters or not grpo.beta):
        raise TiltyardError("grpo.sync_ref_model needs full weights and a grpo.beta above 0. Change one, or remove it.")
    if config.trainer.fsdp and config.environment.as_flags().has_environment:
        raise TiltyardError("trainer.fsdp cannot sample episodes of unequal length. Leave it out; DDP can.")
    if model.lora_dropout:
        warn("model.lora_dropout is ignored: with dropout, training would score another policy than the one sampled.")
    if config.thinking_kl.inner_kl_weight != 1 and not grpo.beta:
        warn("thinking_kl.inner_kl_weight does nothing while grpo.beta is 0.")
    if not config.trainer.optim.startswith("adamw_torch"):
        warn(f"trainer.optim {config.trainer.optim} runs as plain AdamW, with its state in fp32.")


def _draw_size(trainer: TrainerSection, grpo: GrpoSection, group_size: int) -> tuple[int, int]:
    """Return the number of prompts in a draw, and of the steps that it is divided among.

    Every size below counts completions, as TRL's batch sizes do.
    """
    if grpo.generation_batch_size and grpo.steps_per_generation:
        raise TiltyardError("Give grpo.generation_batch_size or grpo.steps_per_generation, not both.")
    batch_size = trainer.per_device_train_batch_size * ranks.size()
    step_size = batch_size * trainer.gradient_accumulation_steps
    batches_per_draw = grpo.steps_per_generation or trainer.gradient_accumulation_steps
    draw_size = grpo.generation_batch_size or batch_size * batches_per_draw
    if step_size % draw_size == 0 and grpo.num_iterations == 1:
        draw_size = step_size  # Several draws from the same weights are one larger draw.
    if draw_size % step_size:
        raise TiltyardError(
            f"A draw of {draw_size} completions does not divide into steps of {step_size}. "
            "Make grpo.steps_per_generation a multiple of trainer.gradient_accumulation_steps."
        )
    if draw_size % group_size:
        raise TiltyardError(
            f"A draw of {draw_size} completions does not divide into groups of {group_size}. "
            "Make per_device_train_batch_size times gradient_accumulation_steps a multiple of "
            "generation.num_generations."
        )
    return draw_size // group_size, draw_size // step_size


def _precision(trainer: TrainerSection) -> str:
    """Return the precision that `trainer.bf16` stands for. It is taken as leave to use the hardware's fastest."""
    if not trainer.bf16:
        return "fp32"
    return "bf16" if began_in_bf16(trainer.output_dir, trainer.overwrite) else "auto"


def _loop_settings(trainer: TrainerSection, prompts_per_draw: int) -> LoopSettings:
    renamed = {
        "batch_size": prompts_per_draw,
        "shuffle": trainer.shuffle_dataset,
        "epochs": trainer.num_train_epochs,
        "max_steps": trainer.max_steps if trainer.max_steps > 0 else None,
        "lr": trainer.learning_rate,
        "schedule": trainer.lr_scheduler_type,
        "warmup": 0 if trainer.lr_scheduler_type == "constant" else trainer.warmup_steps,  # As in transformers.
        "schedule_options": trainer.lr_scheduler_kwargs,
        "keep_checkpoints": trainer.save_total_limit or _ALL_CHECKPOINTS,
        "report_to": [name for name in trainer.report_to if name != "wandb" or _wandb_ready()],
    }
    return LoopSettings.parse(trainer.part(LoopSettings) | renamed)


def _wandb_ready() -> bool:
    """Return whether wandb can be used, with a warning if not. It is a config's default, so it must not be an error."""
    if not find_spec("wandb"):
        problem = "is not installed"
    elif not _wandb_signed_in():
        problem = "has no key"
    else:
        return True
    warn(f"trainer.report_to names wandb, which {problem}. Figures go to metrics.jsonl and report.html.")
    return False


def _wandb_signed_in() -> bool:
    """Return whether wandb has a key, or is in a mode that needs none."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return True
    try:
        return "api.wandb.ai" in netrc().hosts
    except (OSError, NetrcParseError):
        return False
