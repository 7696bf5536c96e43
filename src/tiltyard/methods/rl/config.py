"""A GRPO config: its sections, their defaults, and the names that stand for others.

Keys are named as in TRL and transformers, so that their configs carry over. docs/grpo.md explains them.
"""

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
from tiltyard.data.settings import ReadSettings, RenderSettings, SplitSettings
from tiltyard.exporting.settings import HubSettings
from tiltyard.methods.rl.settings import PolicyLossSettings
from tiltyard.training.settings import Schedule

# Each published variant, as the settings that it changes. `objective.kwargs`, then the `grpo` section, go on top.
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
_OPTIMIZER_ALIASES = {"adamw": "adamw_torch", "adamw_fused": "adamw_torch_fused"}
# An unknown section whose name is at least this like a missing one's is taken for a misspelling of it.
_MISSPELLING_SIMILARITY = 0.72
_SCIENTIFIC_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


class ModelSection(Settings):
    """The model to start from, and its adapter."""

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
    """The loop, the optimiser, logging and checkpoints, under the names that transformers' trainer uses."""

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
    def _resolve_aliases(cls, section: Any, validate: Any) -> Any:
        """Accept the other spellings of the optimiser and of the schedule."""
        if not isinstance(section, Mapping):
            return validate(section)
        values = dict(section)
        if values.get("lr_scheduler_kwargs") is None:
            values.pop("lr_scheduler_kwargs", None)
        alias = values.pop("optimizer", None)
        optim = str(values.pop("optim", None) or alias or "adamw_torch").lower()
        values["optim"] = _OPTIMIZER_ALIASES.get(optim, optim)
        if values["optim"] not in _ADAMW:
            raise ValueError(f"optim {optim!r} is not supported. {suggest(optim, _ADAMW)}")
        if values.get("lr_scheduler_type") == "cosine_decay":
            values["lr_scheduler_type"] = "cosine"
        return validate(values)

    @field_validator("report_to", mode="before")
    @classmethod
    def _list_services(cls, services: Any) -> list[str]:
        """Accept one name in place of a list, and the words `all` and `none`."""
        if not isinstance(services, list):
            services = [services or "none"]
        names = [str(name).lower() for name in services]
        if names == ["all"]:
            return ["wandb", "tensorboard"]
        return [name for name in names if name != "none"]

    @field_validator("lr_scheduler_kwargs")
    @classmethod
    def _parse_numbers(cls, options: dict[str, Any]) -> dict[str, Any]:
        return numbers_from_text(options)


class DataSection(SplitSettings, ReadSettings, RenderSettings):
    """Where the prompts come from, and how many are used and held out."""

    provider: Any = "gsm8k_math_curriculum"
    split: str | None = "train"
    max_samples: int | None = Field(None, ge=1)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    holdout: float | None = Field(None, ge=0)

    @field_serializer("provider")
    def _name_provider(self, provider: Any) -> str | None:
        return self._name_source(provider)


class GenerationSection(Settings):
    """How the completions of a group are sampled."""

    max_prompt_length: int | None = Field(512, ge=1)
    max_completion_length: int = Field(256, ge=1)
    num_generations: int = Field(4, ge=2)
    temperature: float = Field(0.9, gt=0)
    top_p: float = Field(0.95, gt=0, le=1)


class ObjectiveSection(Settings):
    """Which of `METHODS` is used, or else a user's subclass of `PolicyLoss`."""

    name: str = "token_grpo"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    class_path: str | None = None


class RewardsSection(Settings):
    """The terms of the reward, with their weights and options."""

    kwargs: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    weights: dict[str, float] = Field(default_factory=dict)
    functions: list[str | Callable[..., Any]] = Field(default_factory=list)

    @field_serializer("functions")
    def _name_functions(self, functions: list[Any]) -> list[str]:
        return [name_of(function) for function in functions]


class EnvironmentSection(Settings):
    """The environment or the tools, for episodes of several turns."""

    class_path: str | Callable[..., Any] | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[str | Callable[..., Any]] = Field(default_factory=list)
    max_turns: int = Field(10, ge=1)
    tool_seconds: float = Field(30, gt=0, le=10**6)
    tool_chars: int = Field(10_000, ge=100)

    @field_serializer("class_path", "kwargs", "tools")
    def _name_callables(self, value: Any) -> Any:
        return to_jsonable_python(value, fallback=name_of)

    def as_flags(self) -> EnvironmentSettings:
        """Return the section as the settings that other commands take as flags."""
        renamed = {"environment": self.class_path, "environment_kwargs": numbers_from_text(self.kwargs)}
        return EnvironmentSettings.parse(self.part(EnvironmentSettings) | renamed)


class AuthSection(Settings):
    """API keys, or the variables that hold them. This section is never stored."""

    hf_api_key: SecretStr | None = None
    wandb_api_key: SecretStr | None = None
    hf_api_key_env: str = "HF_TOKEN"
    wandb_api_key_env: str = "WANDB_API_KEY"


class StorageSection(Settings):
    """Where downloads are kept."""

    cache_dir: Path | None = None
    """By default, the Hugging Face cache that every other command uses."""


class ThinkingSection(Settings):
    """The factor on the KL penalty of tokens inside a thinking block."""

    inner_kl_weight: float = Field(1, ge=0)


class GrpoSection(PolicyLossSettings):
    """The loss's settings, and the other keys of TRL's GRPOConfig that are understood."""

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
    def _refuse_vllm(cls, wanted: bool) -> bool:
        if wanted:
            raise ValueError("vLLM is not supported; rollouts use Tiltyard's sampler. Set it to false.")
        return wanted


class DuelSection(Settings):
    """The closing duel. Its keys mean what the flags of `tiltyard duel` do."""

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
    """A whole config, with a field for each section."""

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
        """Fill in the `grpo` section from the method that `objective.name` names. The user's own keys win."""
        name = self.objective.name.lower().replace("-", "_")
        users_keys = self.grpo.given()
        if self.objective.class_path:  # Then `objective.kwargs` are for that class, and the name may be anything.
            grpo = GrpoSection(**METHODS.get(name, {}) | users_keys)
        elif name in METHODS:
            grpo = GrpoSection.parse(METHODS[name] | self.objective.kwargs | users_keys, "objective.kwargs")
        else:
            raise ValueError(f"objective.name: there is no objective {name!r}. {suggest(name, METHODS)}")
        self._fill_in(grpo=grpo)
        return self


def load_config(config: str | Path | Mapping[str, Any], changes: Iterable[str] = ()) -> GrpoConfig:
    """Return the config in a YAML file or a dict of sections. Each of `changes` is `section.key=value`."""
    where = "The config" if isinstance(config, Mapping) else str(config)
    sections = dict(config) if isinstance(config, Mapping) else read_yaml(config)
    sections = with_changes(sections, changes)

    # Other sections may hold notes or anchors, but a misspelt one would leave its defaults in force.
    known_names = GrpoConfig.model_fields.keys()
    absent_names = [name for name in known_names if sections.get(name) is None]
    for name in sorted(sections.keys() - known_names, key=str):
        hint = suggest(str(name), known_names)
        looks_misspelt = get_close_matches(str(name).lower(), absent_names, n=1, cutoff=_MISSPELLING_SIMILARITY)
        if isinstance(sections[name], Mapping) and looks_misspelt:
            raise TiltyardError(f"{where}: there is no section {name!r}. {hint}")
        warn(f"{where}: the section {name!r} is ignored. {hint}")

    present = {name: section for name, section in sections.items() if name in known_names and section is not None}
    return GrpoConfig.parse(present, where)


def numbers_from_text(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with texts such as "1e-6" as numbers.

    YAML reads those as text, and no declared type converts the free-form options of a plug-in.
    """
    converted = dict(options)
    for key, value in options.items():
        if isinstance(value, str) and _SCIENTIFIC_NUMBER.fullmatch(value):
            converted[key] = float(value)
    return converted
