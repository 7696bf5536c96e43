"""The settings of each agent command. Nothing here imports torch, so help and usage errors are quick."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tiltyard.agent.profile import EPSILON
from tiltyard.agent.workspace import Stage, Workspace
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.settings import Settings
from tiltyard.exporting.settings import HubSettings, MergeSettings
from tiltyard.methods.preference.settings import PreferenceSettings
from tiltyard.models.settings import AdapterSettings, LoadSettings, MemorySettings
from tiltyard.training.settings import LoopSettings

# Text that is safe as part of a file's name.
Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$", coerce_numbers_to_str=True)]


class DataSettings(Workspace):
    """The settings of a command that reads or writes trajectories."""

    dataset_root: Path | None = None
    """The trajectories, in the official layout. Default: data in the workspace."""

    @property
    def dataset(self) -> Path:
        """The folder of the trajectories."""
        return self.dataset_root or self.workspace / "data"


class ImportSettings(DataSettings):
    """The settings of `tiltyard agent import`."""

    data: str | Path
    """mini-swe-agent files, SWE-agent files or tool-call logs: a file, a folder or a quoted glob."""
    source: Name | None = None
    """What to call them in the data set. Default: the name of the file or folder."""
    brief: bool = False
    """Keep each task, and replace the harness's instructions around it with a few lines."""
    skip_bad_rows: bool = False
    """Count broken trajectories and go on, instead of stopping at the first."""
    overwrite: bool = False
    """Replace a source of the same name."""


class _PackOutputSettings(Workspace):
    """The settings of a command that writes a pack."""

    out_dir: Path | None = None
    """The folder for the pack. Default: packs in the workspace."""
    overwrite: bool = False
    """Replace a different pack of the same name."""

    @property
    def packs(self) -> Path:
        """The folder that the pack is written to."""
        return self.out_dir or self.workspace / "packs"


class PackSettings(_PackOutputSettings, DataSettings):
    """The settings of `tiltyard agent pack`."""

    max_examples: int = Field(20_000, ge=1)
    """Rows in the pack."""
    seed: Name = "sft-pack"
    """Decides the rows, their order and their markers."""
    n_salts: int = Field(2, ge=1, le=1000)
    """How many draws of marker and tail there are for a row to take one from."""
    submit_frac: float = Field(0.20, ge=0)
    """The share of rows that submit."""
    edit_frac: float = Field(0.35, ge=0)
    """The share of rows that edit. The rest explore."""
    expand_submit_salts: bool = False
    """Write each recorded submit once for every salt."""
    smoke: bool = False
    """Pack 64 rows with the seed `smoke`."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.submit_frac + self.edit_frac > 1 + EPSILON:
            raise ValueError("--submit-frac and --edit-frac add up to more than 1")
        return self


class GroupSettings(_PackOutputSettings, DataSettings):
    """The settings that `chain-pack` and `chain-gold` share."""

    max_groups: int
    seed: Name
    n_salts: int = Field(3, ge=1, le=1000)
    """Conversations in a group, each with its own marker, tail and requests."""
    mix_pack: Path | None = None
    """A pack to mix rows in from. Default: sft-4000-sft-pack.jsonl beside the output, if it is there."""
    mix_edit_n: int
    mix_submit_n: int = Field(0, ge=0)
    """Rows that submit after an edit to mix in."""
    smoke: bool = False
    """Pack a few groups with the seed `smoke`, and mix nothing in."""


class ChainPackSettings(GroupSettings):
    """The settings of `tiltyard agent chain-pack`."""

    max_groups: int = Field(200, ge=1)
    """Openings to build conversations on."""
    seed: Name = "chain-pack"
    """Decides the openings, the requests and the markers."""
    mix_n: int = Field(2000, ge=0)
    """Rows of any kind to mix in, unless --mix-edit-n or --mix-submit-n is set."""
    mix_edit_n: int = Field(0, ge=0)
    """Rows that edit to mix in."""


class ChainGoldSettings(GroupSettings):
    """The settings of `tiltyard agent chain-gold`."""

    max_groups: int = Field(150, ge=1)
    """Openings to build conversations on."""
    seed: Name = "chain-gold"
    """Decides the openings, the requests and the markers."""
    mix_edit_n: int = Field(800, ge=0)
    """Rows that edit to mix in."""


class DpoPackSettings(_PackOutputSettings):
    """The settings of `tiltyard agent dpo-pack`."""

    seed: Name = "dpo-live-fault-v16"
    """Decides the files, the requests and the markers."""
    narrow: bool = False
    """Keep only the pairs that follow a submit and concern a configuration file."""


class InspectSettings(Workspace):
    """The settings of `tiltyard agent inspect`."""

    pack: Path
    """The pack to show."""
    n: int = Field(8, ge=0)
    """How many rows to print."""


class StageSettings(Workspace):
    """The settings that `sft`, `rl` and `dpo` share."""

    pack: Path | None = None
    """The rows to train on. Default: the newest that `pack` (for dpo, `dpo-pack`) wrote in the workspace."""
    model: str | Path | None = None
    """The model to start from. Default: genesis for sft, the SFT export for rl, the RL or else SFT export for dpo."""
    out_dir: Path | None = None
    """The run's folder. Repeat the command to resume. Default: under adapters in the workspace."""
    max_seq_len: int = Field(16384, ge=2)
    """The most tokens in a row. A longer prefix loses its middle."""
    holdout: float | None = Field(None, ge=0)
    """Rows, or a fraction, set aside by instance for the closing duel; 0 for none. Default: a tenth, at most 200."""
    smoke: bool = False
    """Train two steps on a few rows. The next run in the folder replaces this one."""


class SftSettings(HubSettings, LoadSettings, MemorySettings, AdapterSettings, LoopSettings, StageSettings):
    """The settings of `tiltyard agent sft`."""

    lr: float | None = Field(1e-4, ge=0)
    """The peak learning rate."""


class DpoSettings(PreferenceSettings, SftSettings):
    """The settings of `tiltyard agent dpo`."""

    max_steps: int | None = Field(30, ge=1)
    """Optimiser steps."""
    max_seq_len: int = Field(4096, ge=2)
    """The most tokens in a row. A longer prefix loses its middle."""
    lr: float | None = Field(5e-6, ge=0)
    """The peak learning rate."""


class RlSettings(HubSettings, LoadSettings, StageSettings):
    """The settings of `tiltyard agent rl`."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type to compute in. Default: 16 bits where that is faster."""
    tasks: Path | None = None
    """Play whole episodes on these repair tasks, rewarded by their tests, in place of single turns on a pack."""
    turns: int = Field(12, ge=1)
    """With --tasks, the most turns in an episode."""
    max_steps: int = Field(40, ge=1)
    """Optimiser steps."""
    prompts: int = Field(2, ge=1)
    """Prefixes in a step, on each device."""
    generations: int = Field(4, ge=2)
    """Turns sampled for each prefix."""
    max_new_tokens: int = Field(1024, ge=1)
    """The most tokens in a turn. One that is cut off gets the lowest reward."""
    temperature: float = Field(0.9, gt=0)
    """The sampling temperature."""
    lr: float = Field(5e-6, ge=0)
    """The peak learning rate."""
    lora_r: int = Field(16, ge=1, le=4096)
    """The adapter's rank."""
    holdout: float | None = Field(16, ge=0)
    """Prefixes, or a fraction, set aside for the closing duel by reward; 0 for none."""
    seed: int = Field(0, ge=0)
    """Seeds the order of the rows and every random draw."""
    report_to: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Also send metrics here."""
    overwrite: bool = False
    """Discard the run in the folder and start again."""


class ExportSettings(MergeSettings, Workspace):
    """The settings of `tiltyard agent export`."""

    stage: Stage = "sft"
    """The stage whose adapter and export folders are the defaults."""
    adapter: str | Path | None = None
    """The adapter to merge. Default: the stage's."""
    genesis: str | Path | None = None
    """The model whose tensor names, dtypes and metadata files the export keeps. Default: the profile's."""
    out_dir: Path | None = None
    """The folder to write. Default: under exports in the workspace."""


class CheckSettings(Workspace):
    """The settings of `tiltyard agent check`."""

    path: Path
    """The exported model's folder."""
    genesis: str | Path | None = None
    """The model that it must match in all but its numbers. Default: the profile's."""


class PlaySettings(LoadSettings):
    """Which challenger a gate plays, how its turns are sampled, and where the results go."""

    challenger: str | Path | None = None
    """A model, `URL#MODEL` or `file.py:function`. Default: the SFT (duel), RL (chain) or DPO (policy) export."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The most tokens in a turn. Default: the profile's."""
    max_seq_len: int | None = Field(None, ge=2)
    """The most tokens in a prefix and its turn. A longer prefix loses its middle. Default: the model's context."""
    temperature: float | None = Field(None, ge=0)
    """The sampling temperature. Default: the profile's."""
    out: Path | None = None
    """The folder for the results. Default: a new one in the workspace."""


class TerminalSettings(Settings):
    """What answers an agent's commands, and within which limits."""

    environment: Literal["replay", "llm", "sandbox"] | None = None
    """What answers a command: the recording, a language model, or a real shell in bubblewrap. Default: replay."""
    repository: Path | None = None
    """The folder that the sandbox gets a copy of. Default: the files that the trajectory showed."""
    command_seconds: float = Field(30, gt=0)
    """How long a command may run in the sandbox."""
    memory_mb: int = Field(2048, ge=32)
    """The memory that the sandbox's processes and files may use together, its copy of the repository included."""
    output_chars: int = Field(10_000, ge=100, le=10**6)
    """The most of a command's output that the agent is shown."""
    terminal_model: str | None = None
    """The model that plays the terminal. Default: the profile's, in turn."""


class DuelSettings(EndpointSettings, TerminalSettings, PlaySettings, DataSettings):
    """The settings of `tiltyard agent duel`."""

    king: str | Path | None = None
    """The model to beat. Default: genesis."""
    samples: int = Field(8, ge=1)
    """Held-out prefixes that both sides continue."""
    turns: int = Field(12, ge=1)
    """The most turns in a rollout."""
    seed: Name = "local-eval"
    """Decides the samples, their markers and every random draw."""
    tasks: Path | None = None
    """Also play these repair tasks in the sandbox, and report the share that each side solves."""
    skip_king: bool = False
    """Play the challenger alone, and judge only its health."""
    overwrite: bool = False
    """Discard the duel in --out and start again."""

    @model_validator(mode="after")
    def _two_sides(self) -> Self:
        if self.tasks and self.skip_king:
            raise ValueError("--tasks compares two sides. Leave out --skip-king")
        return self


class ChainSettings(EndpointSettings, TerminalSettings, PlaySettings, DataSettings):
    """The settings of `tiltyard agent chain`."""

    samples: int = Field(6, ge=1)
    """Conversations: the profile's gate files first, then held-out trajectories."""
    turns: int = Field(32, ge=1)
    """Turns in each."""
    seed: Name = "chain-eval"
    """Decides the samples, their markers and every random draw."""
    live_gate: bool = True
    """Begin with the gate files, which `chain-pack` trains on."""


class PolicySettings(PlaySettings, Workspace):
    """The settings of `tiltyard agent policy`."""

    seed: Name = "policy"
    """Decides the requests and the markers."""


class JudgeSettings(EndpointSettings, TerminalSettings, Workspace):
    """The settings of `tiltyard agent judge`."""

    run: Path | None = None
    """The folder of a finished duel. Default: the newest in the workspace."""
    limit: int = Field(2, ge=1)
    """How many samples to judge."""
    reference: Literal["model", "recorded"] = "model"
    """What the checklist is drawn from: a rollout by the judge's model, or the recorded trajectory."""
    dry_run: bool = False
    """List the calls and their tokens, and make none."""
