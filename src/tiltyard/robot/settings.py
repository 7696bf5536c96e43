"""The settings of the robot commands. Those of `train` keep the names of 3D FlowMatch Actor's (3DFA's) flags."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tiltyard.core.settings import Settings
from tiltyard.exporting.settings import HubSettings
from tiltyard.models.settings import DeviceSettings

RotationFormat = Literal["quat_xyzw", "quat_wxyz", "euler"]
DenoiseModel = Literal["rectified_flow", "unit", "pi0", "flow_uniform", "ddpm", "ddim"]
SCRATCH = "scratch"
"""The name of the small built-in encoders, which have no pretrained weights."""
FIXED_FOR_JOINTS = {"model_type": "denoise2d", "keypose_only": False, "bimanual": False}
"""The settings that LeRobot data fixes, since it has no depth, keyposes or arms to choose."""
_SMALL_PRESET: dict[str, Any] = {
    "backbone": SCRATCH,
    "embedding_dim": 64,
    "num_attn_heads": 4,
    "fps_subsampling_factor": 18,
    "dropout": 0.0,
    "num_vis_instr_attn_layers": 0,
    "num_proprio_attn_layers": 2,
    "num_shared_attn_layers": 1,
    "num_branch_attn_layers": 0,
    "num_history": 2,
    "denoise_timesteps": 5,
    "keypose_only": False,
    "relative_action": True,
    "augment": False,
    "workspace_normalizer_buffer": 0.005,
    "batch_size": 32,
    "lv2_batch_size": 2,
    "num_workers": 0,
    "train_iters": 3000,
    "val_freq": 1000,
    "optimizer": "muon",
    "lr": 4e-3,
    "lr_scheduler": "cosine",
    "warmup": 30,
}
_LEROBOT_DEFAULTS: dict[str, Any] = {
    "tasks": ["aloha-turn", "aloha-handover"],
    "episodes": 50,
    "val_episodes": 0,
    "cameras": ["side", "left_hand", "right_hand"],
    "size": 64,
    "waypoints": 1,
    "stride": 2,
    "jitter": 0,
}
_NOT_FOR_LEROBOT = {
    "val_episodes": "`robot train` holds episodes out by itself",
    "waypoints": "a frame has one action, and `robot train --action_steps` sets the length of a plan",
    "dense": "every frame is recorded, and --stride sets how far apart they are",
}


def _split_names(value: Any) -> Any:
    """Return the distinct names in a string or a list of strings, which commas or spaces separate."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        return value
    names = " ".join(map(str, parts)).replace(",", " ").split()
    return list(dict.fromkeys(names))


Names = Annotated[list[str], BeforeValidator(_split_names)]


class ModelSettings(Settings):
    """What decides the network. These are stored with the weights."""

    model_type: Literal["denoise3d", "denoise2d"] = "denoise3d"
    """denoise2d uses no depth and no calibration."""
    bimanual: bool = False
    """Two arms instead of one. It must agree with the data."""
    keypose_only: bool = True
    """Predict only a row's last action step, not its whole trajectory."""
    custom_img_size: int | None = Field(None, ge=32, le=2048)
    """Resize the images to this square side."""
    backbone: str = "clip"
    """The image encoder: clip, scratch (small, built in, always trained), or a Hub id or folder."""
    text_encoder: str | None = None
    """clip, scratch, or a Hub id or folder. Default: CLIP's own with a CLIP backbone, else all-MiniLM-L6-v2."""
    fps_subsampling_factor: int = Field(5, ge=1)
    """Self-attention sees one in this many scene tokens."""
    embedding_dim: int = Field(120, ge=6, le=4096)
    """The width of a token."""
    num_attn_heads: int = Field(8, ge=1)
    """Attention heads. They must divide the width."""
    num_vis_instr_attn_layers: int = Field(3, ge=0, le=100)
    """Layers in which the scene attends to the sentence."""
    num_proprio_attn_layers: int = Field(3, ge=0, le=100)
    """Layers in which the gripper's poses attend to the scene."""
    num_shared_attn_layers: int = Field(4, ge=0, le=100)
    """Self-attention layers over the actions and the subsampled scene."""
    num_branch_attn_layers: int = Field(2, ge=0, le=100)
    """Further such layers for position, and as many for rotation."""
    num_history: int = Field(1, ge=1)
    """How many of the newest gripper poses the policy is given."""
    last_actions: bool = True
    """For LeRobot data: also give the policy its last two actions."""
    keypoints: int = Field(16, ge=0, le=1024)
    """For LeRobot data: how many points the policy learns to locate in each camera's image."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout on the output of every attention and feed-forward block."""
    relative_action: bool = False
    """Learn each step as a change from the one before. The policy still returns world poses."""
    rotation_format: RotationFormat = "quat_xyzw"
    """How the policy's poses, and those of a store that does not say, spell a rotation."""
    denoise_timesteps: int = Field(10, ge=1, le=1000)
    """Sampling steps; for ddpm and ddim, also the noise levels of training."""
    denoise_model: DenoiseModel = "rectified_flow"
    """ddpm, ddim, or a kind of flow matching. The flows differ in how their training times are drawn."""

    @model_validator(mode="after")
    def _check_head_width(self) -> Self:
        if self.embedding_dim % self.num_attn_heads or self.embedding_dim < 6 * self.num_attn_heads:
            raise ValueError("embedding_dim must be a multiple of num_attn_heads, with at least 6 channels a head")
        return self

    @property
    def arms(self) -> int:
        """The number of arms."""
        return 2 if self.bimanual else 1


class TrainSettings(HubSettings, DeviceSettings, ModelSettings):
    """The settings of `robot train`."""

    train_data_dir: Path | None = None
    """What to train on: a zarr store, or LeRobot data as a folder or a Hub id."""
    eval_data_dir: Path | None = None
    """What to validate on, of the same kind."""
    preset: Literal["3dfa", "small"] = "3dfa"
    """The defaults shown here are 3DFA's, for GPUs. small has its own, and trains in minutes on a processor."""
    holdout: float | None = Field(None, ge=0)
    """LeRobot episodes, or a fraction of them, to set aside for the duel. Default: a fifth, at most 50."""
    cameras: Names | None = None
    """The LeRobot cameras to use, with commas between, or none. Default: all."""
    action_steps: int = Field(16, ge=1, le=1000)
    """How many frames of LeRobot actions the policy predicts at once."""
    train_instructions: Path | None = None
    """The sentences of each task, as JSON. Default: instructions.json beside the store."""
    val_instructions: Path | None = None
    """The sentences to validate with. Default: the training ones."""
    dataset: str | None = None
    """The named data set whose tasks and cameras the stores have. Default: their attributes, or else Peract."""
    num_workers: int = Field(4, ge=0, le=256)
    """Threads that read ahead; 0 reads in the training thread."""
    batch_size: int = Field(64, ge=1)
    """Rows in a step, on each rank."""
    batch_size_val: int = Field(64, ge=1)
    """Rows in a validation batch."""
    chunk_size: int = Field(1, ge=1)
    """Consecutive rows that are shuffled and read as one."""
    memory_limit: float = Field(8, ge=0)
    """GiB on each rank for decoded images and frozen features."""
    augment: bool = True
    """Zoom and crop the views at random. Without it, a frozen backbone sees each row only once."""
    shake: float = Field(0, ge=0, le=0.1)
    """Metres of noise on the grippers' recorded positions, so that a policy learns to steer back to the path."""
    shift: float = Field(0, ge=0, le=0.2)
    """Slide each row's whole scene along x and y by up to so many metres, so that no place is learned by rote."""
    base_log_dir: Path = Path("train_logs")
    """The run's folder is base_log_dir/exp_log_dir/run_log_dir."""
    exp_log_dir: Path = Path("exp")
    """The middle part of the run's folder."""
    run_log_dir: Path = Path("run")
    """The last part of the run's folder."""
    out: Path | None = None
    """The run's folder, in place of those three."""
    checkpoint: Path | None = None
    """A run to continue, or a policy to start from or to validate. A run's own folder resumes without it."""
    val_freq: int = Field(4000, ge=1)
    """Steps between rounds of validating and saving."""
    interm_ckpt_freq: int = Field(1_000_000, ge=1)
    """Steps between policies that are kept for good."""
    eval_only: bool = False
    """Print the validation metrics of the checkpoint, and train nothing."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon serves the policy's own matrices, and leaves the rest to AdamW. It needs fewer steps."""
    lr: float = Field(1e-4, ge=0)
    """The peak learning rate."""
    backbone_lr: float = Field(1e-4, ge=0)
    """The peak learning rate of a fine-tuned backbone."""
    lr_scheduler: Literal["constant", "cosine", "tristage_flower"] = "constant"
    """tristage_flower has rates of its own, and overrides the others."""
    warmup: int = Field(0, ge=0)
    """Steps of linear warm-up, for constant and cosine."""
    wd: float = Field(5e-3, ge=0)
    """AdamW's decay, for matrices only."""
    train_iters: int = Field(600_000, ge=1)
    """Optimiser steps in all."""
    use_compile: bool = False
    """Compile the loss as one graph."""
    use_ema: bool = False
    """Validate and save a moving average of the weights."""
    lv2_batch_size: int = Field(1, ge=1, le=1024)
    """Draws of noise and time for each encoded row."""
    pre_tokenize: bool = True
    """Tokenise each sentence once, not in every batch."""
    workspace_normalizer_buffer: float = Field(0.04, ge=0)
    """Metres added on each side of the training actions' bounds."""
    finetune_backbone: bool = False
    """Train the pretrained image encoder too."""
    finetune_text_encoder: bool = False
    """Train the pretrained text encoder too."""
    seed: int = Field(0, ge=0)
    """Seeds the weights, the order of the rows and every random draw."""
    seeds: int = Field(1, ge=1, le=100)
    """Train this many policies, the further ones into seeds/2 and so on, so that a duel can cover training's luck."""
    report_to: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Also send metrics here."""
    overwrite: bool = False
    """Discard the run in the folder and start again."""

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _read_no_checkpoint(cls, path: Any) -> Any:
        return None if str(path).strip().lower() in ("", "none", "null", "nil") else path

    @field_validator("cameras")
    @classmethod
    def _read_no_cameras(cls, names: list[str] | None) -> list[str] | None:
        return [] if names and [name.lower() for name in names] == ["none"] else names

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, options: Any) -> Any:
        if isinstance(options, dict) and options.get("preset") == "small":
            return _SMALL_PRESET | options
        return options

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        needed = "eval_data_dir" if self.eval_only else "train_data_dir"
        if getattr(self, needed) is None:
            raise ValueError(f"{needed} is required")
        if self.eval_only and self.seeds > 1:
            raise ValueError("eval_only validates one policy. For another seed, give its folder, such as seeds/2")
        if self.shift and self.model_type != "denoise3d":
            raise ValueError("shift moves the scene's points, and denoise2d sees none")
        if self.chunk_size > self.batch_size:
            raise ValueError("chunk_size cannot exceed batch_size")
        return self

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return (self.out or self.base_log_dir / self.exp_log_dir / self.run_log_dir).expanduser()


class Rig(Settings):
    """How the simulator is seen and driven. Collected data carries this, and passes it on to its policy."""

    format: Literal["zarr", "lerobot"] = "zarr"
    """zarr has gripper poses, colour and depth. lerobot has joint angles and colour, and other defaults than these."""
    cameras: Names = Field(["side"], min_length=1)
    """side, Meta-World's high, lerobot's left_hand and right_hand, or a simulator's own; with commas between."""
    size: int = Field(96, ge=32, le=480)
    """The side of an image, in pixels."""
    waypoints: int = Field(4, ge=1, le=1000)
    """Action steps in a row of a store."""
    stride: int = Field(4, ge=1, le=50)
    """Simulator steps from one waypoint to the next."""

    @property
    def drives_joints(self) -> bool:
        """Whether an action is the angles of the joints, and not the grippers' poses."""
        return self.format == "lerobot"


class CollectSettings(Rig):
    """The settings of `robot collect`."""

    out: Path
    """The folder for train.zarr, val.zarr and instructions.json, or for LeRobot's data and meta."""
    tasks: Names = Field(["pick-place-v3", "drawer-open-v3", "button-press-v3"], min_length=1)
    """Meta-World's tasks, aloha-turn, aloha-handover or your own file.py:name, with commas between."""
    episodes: int = Field(200, ge=1)
    """Training episodes of each task. One in which the expert fails is replaced."""
    val_episodes: int = Field(10, ge=0)
    """Validation episodes of each task."""
    jitter: float = Field(0.01, ge=0, le=0.1)
    """Metres of noise on the path that the arm follows, so that the rows show how the expert recovers."""
    dense: bool = False
    """Record a row at every simulator step, and not at every few waypoints. It suits a few episodes."""
    seed: int = Field(0, ge=0)
    """Seeds the starts. No seed gives the starts of `eval` and `duel`."""
    overwrite: bool = False
    """Replace the data in the folder."""

    @model_validator(mode="before")
    @classmethod
    def _apply_format(cls, options: Any) -> Any:
        if not isinstance(options, dict) or options.get("format") != "lerobot":
            return options
        for name, reason in _NOT_FOR_LEROBOT.items():
            if options.get(name) and options[name] != _LEROBOT_DEFAULTS.get(name):
                raise ValueError(f"{name} does not apply to LeRobot data: {reason}")
        return _LEROBOT_DEFAULTS | options


class RolloutSettings(DeviceSettings):
    """How a policy is run in the simulator, by `robot eval` and `robot duel` alike."""

    tasks: Names = Field(default_factory=list)
    """Tasks as for `collect`. Default: those trained on."""
    episodes: int = Field(50, ge=1)
    """Starts of each task."""
    max_steps: int = Field(500, ge=1, le=500)
    """Simulator steps before an episode counts as failed."""
    denoise_timesteps: int | None = Field(None, ge=1, le=1000)
    """Sampling steps. Default: as in training."""
    instructions: Path | None = None
    """The sentences to give, as JSON. Default: those trained on."""
    blank_images: bool = False
    """Give black images with no depth, to see whether a policy uses its cameras."""
    seed: int = Field(0, ge=0)
    """Seeds the starts, the sentences and the noise."""


class EvalSettings(RolloutSettings):
    """The settings of `robot eval`."""

    policy: Path
    """A policy's folder."""
    out: Path | None = None
    """The folder for the GIFs and eval.json. Default: eval, in the policy's folder."""


class DuelSettings(RolloutSettings):
    """The settings of `robot duel`."""

    challenger: Path
    """The new policy's folder."""
    king: Path
    """The folder of the policy to beat."""
    out: Path
    """The folder for outcomes and the report."""
    seeds: int = Field(1, ge=1, le=100)
    """Play this many trainings of each side, which `robot train --seeds` has made."""
    king_timesteps: int | None = Field(None, ge=1, le=1000)
    """The king's sampling steps, where they differ from the challenger's."""
    margin: float = Field(0, ge=0)
    """The least lead in success rate that counts as a win."""
    overwrite: bool = False
    """Discard a different duel in the folder."""
