"""A GRPO config: its sections, their defaults, and the names that stand for others."""

import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, field_serializer, field_validator, model_validator
from pydantic_core import to_jsonable_python

from tiltyard.arena.settings import Price
from tiltyard.contestants.settings import EnvironmentSettings
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.plugins import name_of
from tiltyard.core.settings import Settings
from tiltyard.core.yaml_files import read_yaml, with_changes
from tiltyard.data.settings import ReadSettings, RenderSettings
from tiltyard.exporting.settings import HubSettings
from tiltyard.methods.rl.settings import PolicySettings
from tiltyard.training.settings import Schedule

# Each published recipe, as the settings that it changes. `objective.kwargs`, then the `grpo` section, go on top.
METHODS: dict[str, dict[str, Any]] = {
    "token_grpo": {},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "sapo": {"loss_type": "sapo"},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    "vespo": {"loss_type": "vespo"},
    "rloo": {"loss_type": "rloo", "leave_one_out": True, "scale_rewards": "none"},
}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")


class ModelSection(Settings):
    name: str | Path
    trust_remote_code: bool = False
    load_in_4bit: bool = False
    use_lora_adapters: bool = False
    lora_r: int = Field(16, ge=1, le=4096)
    lora_alpha: float = Field(16, gt=0)
    lora_dropout: float = Field(0, ge=0, lt=1)
    lora_targets: str | list[str] = "all-linear"
    lora_layers: int | None = Field(None, ge=1)


class TrainerSection(HubSettings):
    output_dir: Path
    run_name: str = Field("grpo-run", coerce_numbers_to_str=True)
    max_steps: int = -1
    num_train_epochs: float = Field(1, gt=0)
    per_device_train_batch_size: int = Field(1, ge=1)
    gradient_accumulation_steps: int = Field(8, ge=1)
    learning_rate: float = Field(1e-6, ge=0)
    logging_steps: int = Field(1, ge=0)
    save_steps: int = Field(25, ge=0)
    save_total_limit: int = Field(5, ge=0)
    bf16: bool = True
    seed: int = Field(42, ge=0)
    report_to: list[Literal["wandb", "tensorboard"]] = ["wandb"]  # noqa: RUF012
    optim: str = "adamw_torch"
    gradient_checkpointing: bool | None = None
    max_grad_norm: float = Field(1, ge=0)
    shuffle_dataset: bool = False
    lr_scheduler_type: Schedule = "cosine"
    lr_scheduler_kwargs: dict[str, Any] = Field(default_factory=dict)
    warmup_steps: int = Field(20, ge=0)
    sanity_log_examples: int = Field(8, ge=0)
    sanity_log_max_chars: int = Field(300, ge=1)
    permanent_checkpoint_steps: int = Field(300, ge=0)
    permanent_checkpoint_dir: Path = Path("checkpoints/permanent")
    weight_decay: float = Field(0, ge=0)
    micro_batch_tokens: int | None = Field(None, ge=1)
    cpu: bool = False
    fsdp: bool = False
    int8: bool = False
    overwrite: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _aliases(cls, given: Any, validate: Any) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        given = {key: value for key, value in given.items() if value is not None or key != "lr_scheduler_kwargs"}
        optim = str(given.pop("optim", None) or given.get("optimizer") or "adamw_torch").lower()
        given.pop("optimizer", None)
        given["optim"] = {"adamw": "adamw_torch", "adamw_fused": "adamw_torch_fused"}.get(optim, optim)
        if given["optim"] not in _ADAMW:
            raise ValueError(f"optim {optim!r} is not supported. {suggest(optim, _ADAMW)}")
        if given.get("lr_scheduler_type") == "cosine_decay":
            given["lr_scheduler_type"] = "cosine"
        return validate(given)

    @field_validator("report_to", mode="before")
    @classmethod
    def _services(cls, given: Any) -> list[str]:
        names = [str(name).lower() for name in (given if isinstance(given, list) else [given or "none"])]
        return ["wandb", "tensorboard"] if names == ["all"] else [name for name in names if name != "none"]

    @field_validator("lr_scheduler_kwargs")
    @classmethod
    def _numbers(cls, options: dict[str, Any]) -> dict[str, Any]:
        return numbers_from_text(options)


class DataSection(ReadSettings, RenderSettings):
    provider: Any = "gsm8k_math_curriculum"
    split: str | None = "train"
    max_samples: int | None = Field(None, ge=1)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    holdout: float | None = Field(None, ge=0)

    @field_serializer("provider")
    def _name_provider(self, provider: Any) -> str | None:
        return self._name_source(provider)


class GenerationSection(Settings):
    max_prompt_length: int | None = Field(512, ge=1)
    max_completion_length: int = Field(256, ge=1)
    num_generations: int = Field(4, ge=2)
    temperature: float = Field(0.9, gt=0)
    top_p: float = Field(0.95, gt=0, le=1)


class ObjectiveSection(Settings):
    name: str = "token_grpo"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    class_path: str | None = None


class RewardsSection(Settings):
    kwargs: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    weights: dict[str, float] = Field(default_factory=dict)
    functions: list[str | Callable[..., Any]] = Field(default_factory=list)

    @field_serializer("functions")
    def _name_functions(self, functions: list[Any]) -> list[str]:
        return [name_of(function) for function in functions]


class EnvironmentSection(Settings):
    class_path: str | Callable[..., Any] | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[str | Callable[..., Any]] = Field(default_factory=list)
    max_turns: int = Field(10, ge=1)
    tool_seconds: float = Field(30, gt=0, le=10**6)
    tool_chars: int = Field(10_000, ge=100)

    @field_serializer("class_path", "kwargs", "tools")
    def _named(self, given: Any) -> Any:
        return to_jsonable_python(given, fallback=name_of)

    def as_flags(self) -> EnvironmentSettings:
        named = {"environment": self.class_path, "environment_kwargs": numbers_from_text(self.kwargs)}
        return EnvironmentSettings.parse(self.part(EnvironmentSettings) | named)


class AuthSection(Settings):
    hf_api_key: SecretStr | None = None
    wandb_api_key: SecretStr | None = None
    hf_api_key_env: str = "HF_TOKEN"
    wandb_api_key_env: str = "WANDB_API_KEY"


class StorageSection(Settings):
    cache_dir: Path = Path("cache")


class ThinkingSection(Settings):
    inner_kl_weight: float = Field(1, ge=0)


class GrpoSection(PolicySettings):
    reward_weights: list[float] | None = None
    steps_per_generation: int | None = Field(None, ge=1)
    generation_batch_size: int | None = Field(None, ge=1)
    top_k: int | None = Field(0, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    log_completions: bool = False
    use_vllm: bool = False

    @field_validator("use_vllm")
    @classmethod
    def _own_sampler(cls, wanted: bool) -> bool:
        if wanted:
            raise ValueError("vLLM is not supported; rollouts use Tiltyard's sampler. Set it to false.")
        return wanted


class DuelSection(Settings):
    metric: str | None = None
    margin: float = Field(0, ge=0)
    temperature: float = Field(0, ge=0)
    samples: int = Field(1, ge=1)
    stop_early: bool = False
    tolerance: float | None = Field(None, ge=0)
    strict_length: bool = False
    king: str | Path | None = None
    king_system: str | None = None
    challenger_system: str | None = None
    king_shots: int = Field(0, ge=0)
    challenger_shots: int = Field(0, ge=0)
    shots_data: str | Path | None = None
    by: str | None = None
    king_price: Price = None
    challenger_price: Price = None
    seeds: int = Field(1, ge=1, le=100)


class GrpoConfig(Settings):
    model: ModelSection
    trainer: TrainerSection
    data: DataSection = Field(default_factory=DataSection)
    generation: GenerationSection = Field(default_factory=GenerationSection)
    objective: ObjectiveSection = Field(default_factory=ObjectiveSection)
    rewards: RewardsSection = Field(default_factory=RewardsSection)
    environment: EnvironmentSection = Field(default_factory=EnvironmentSection)
    auth: AuthSection = Field(default_factory=AuthSection, exclude=True)
    storage: StorageSection = Field(default_factory=StorageSection)
    thinking_kl: ThinkingSection = Field(default_factory=ThinkingSection)
    grpo: GrpoSection = Field(default_factory=GrpoSection)
    duel: DuelSection = Field(default_factory=DuelSection)

    @model_validator(mode="after")
    def _apply_method(self) -> Self:
        name, given = self.objective.name.lower().replace("-", "_"), self.grpo.given()
        if self.objective.class_path:
            self._fill_in(grpo=GrpoSection(**METHODS.get(name, {}) | given))
        elif name in METHODS:
            self._fill_in(grpo=GrpoSection.parse(METHODS[name] | self.objective.kwargs | given, "objective.kwargs"))
        else:
            raise ValueError(f"objective.name: there is no objective {name!r}. {suggest(name, METHODS)}")
        return self


def load_config(config: str | Path | Mapping[str, Any], changes: Iterable[str] = ()) -> GrpoConfig:
    where = "The config" if isinstance(config, Mapping) else str(config)
    given = with_changes(dict(config) if isinstance(config, Mapping) else read_yaml(config), changes)
    absent = [name for name in GrpoConfig.model_fields if given.get(name) is None]
    for name in sorted(given.keys() - GrpoConfig.model_fields.keys(), key=str):
        hint = suggest(str(name), GrpoConfig.model_fields)
        # Other sections may hold notes or anchors, but a misspelt one would leave its defaults in force.
        if isinstance(given[name], Mapping) and get_close_matches(str(name).lower(), absent, 1, 0.72):
            raise TiltyardError(f"{where}: there is no section {name!r}. {hint}")
        warn(f"{where}: the section {name!r} is ignored. {hint}")
    known = {name: section for name, section in given.items() if name in GrpoConfig.model_fields}
    return GrpoConfig.parse({name: section for name, section in known.items() if section is not None}, where)


def numbers_from_text(options: Mapping[str, Any]) -> dict[str, Any]:
    """YAML reads 1e-6 as text. Where no type is declared, text of that shape is taken as the number."""
    shaped = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+").fullmatch
    return {key: float(value) if isinstance(value, str) and shaped(value) else value for key, value in options.items()}
