"""The settings of the policy-gradient loss."""

from typing import Literal

from pydantic import Field, field_validator

from tiltyard.core.settings import Settings


class PolicyLossSettings(Settings):
    """The choices and constants of the loss, named as TRL's GRPOConfig names them. docs/grpo.md explains each."""

    loss_type: Literal["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", "rloo"] = "dapo"
    beta: float = Field(0, ge=0)
    epsilon: float = Field(0.2, ge=0)
    epsilon_high: float | None = Field(None, ge=0)
    delta: float | None = Field(None, gt=0)
    importance_sampling_level: Literal["token", "sequence"] = "token"
    mask_truncated_completions: bool = False
    top_entropy_quantile: float = Field(1, gt=0, le=1)
    entropy_coef: float = 0
    use_bias_correction_kl: bool = False
    scale_rewards: Literal["group", "batch", "none"] = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    num_iterations: int = Field(1, ge=1)
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = Field(0.6, ge=0, le=1)
    ref_model_sync_steps: int = Field(512, ge=1)
    sapo_temperature_pos: float = Field(1, gt=0)
    sapo_temperature_neg: float = Field(1.05, gt=0)
    vespo_k_pos: float = 2
    vespo_lambda_pos: float = 3
    vespo_k_neg: float = 3
    vespo_lambda_neg: float = 2
    # TRL's GRPOConfig lacks these two.
    leave_one_out: bool = False
    """Measure a completion against the mean of the others in its group, as RLOO does."""
    redraws: int = Field(0, ge=0, le=100)
    """Dynamic sampling: how many times a draw may replace its tied groups. With an environment the default is 1."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _from_boolean(cls, scale: object) -> object:
        """Accept true and false too, as TRL does."""
        if scale is True:
            return "group"
        if scale is False or scale is None:
            return "none"
        return scale
