"""What `pretrain --minutes` chooses, as plain functions of the corpus's size and the machine's speed.

Time fixes the product of parameters and tokens, and a ratio between the two settles each. The corpus then says how many
passes those tokens are, and so how much regularisation they need.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiltyard.core.filenames import STEP
from tiltyard.core.storage import read_record
from tiltyard.data.corpus.bpe import MIN_VOCABULARY, vocabulary_for
from tiltyard.methods.defaults import rounded
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models import scratch
from tiltyard.training.order import Order

# The smallest model has this width, and this many parameters besides its embeddings.
_MIN_WIDTH = 64
_MIN_LAYER_PARAMETERS = 120_000
# Embeddings cost less time than layers, and more of them put more text into each token.
_EMBEDDING_SHARE = 0.5
_MIN_STEPS = 10
# A model of a million parameters sees this many new tokens for each. Larger ones see up to three times as many.
_TOKENS_PER_PARAMETER = 3.3
# A batch has this many tokens for each unit of the root of the run's tokens.
_BATCH_FACTOR = 1.15
# Further passes over a corpus teach nothing, so a run that could make more ends early.
_MAX_PASSES = 12
# The size is chosen before there is a tokenizer to count with.
_BYTES_PER_TOKEN = 2.7

# The first model that is timed, and the most models. Each may be this many times as large as the one before.
_FIRST_TRIAL = 300_000
_MAX_TRIALS = 5
_MAX_GROWTH = 16
# The speed of a model that is within this factor of the chosen size is extrapolated, as a power of the size.
_NEAR_ENOUGH = 3
_SPEED_EXPONENT = -0.8

# The learning rate rises and is held. It then falls over this share of the steps, to this share of its peak.
_FALLING_SHARE = 0.7
_FINAL_RATE = 0.1
_WARMUP = 0.015
# Weight decay forgets an update after about 1 / (rate * decay) steps. That is at most these shares of a pass and a run.
_MEMORY_IN_PASSES = 0.6
_MEMORY_IN_RUNS = 0.6
_WEIGHT_DECAY_RANGE = (0.1, 0.5)
# Nonce words cost more than they give while the text is still new. These are their rates at some numbers of passes.
_NONCE_PASSES = (0.75, 3, 10)
_NONCE_RATES = (0, 0.1, 0.2)
# The saved weights are an average over about this share of the steps.
_AVERAGED_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    """The choices for one run. They are stored in its run.json, and a resumed run takes them from there."""

    settings: dict[str, Any]
    """Values for the flags that the user leaves out."""
    tokens_per_second: float
    """The measured speed."""
    seconds: float = 0
    """The time for the training steps."""
    steps: int | None = None
    """How many steps are expected to take that time."""
    nonce_rate: float = 0
    """The share of recurring tokens that become nonce words."""
    averaged_steps: int = 1
    """About how many of the last steps the saved weights are an average of."""

    def fill(self, settings: PretrainSettings) -> PretrainSettings:
        """Return the settings with these choices wherever the user made none."""
        length = {} if sets_length(settings) else {"max_steps": self.steps}
        return settings.with_defaults(**self.settings, **length)


def stored_plan(settings: PretrainSettings) -> Plan | None:
    """Return the plan of the run that these settings resume, or None if there is none."""
    path = settings.out / "run.json"
    if settings.overwrite or not path.is_file() or not any(settings.out.glob(f"checkpoints/{STEP}")):
        return None
    record = read_record(path)
    if record["kind"] != "pretrain" or not record.get("plan"):
        return None
    return replace(Plan(**record["plan"]), steps=record["steps"])  # The clock has corrected the steps.


def plan_size(
    settings: PretrainSettings, corpus_bytes: int, vocab_size: int | None, measure: Callable[[PretrainSettings], float]
) -> Plan:
    """Return a plan with the model's size, its vocabulary and the batch size.

    `vocab_size` is given if the user has fixed it. `measure` returns the tokens a second that some settings reach.
    """
    assert settings.minutes is not None and settings.max_seq_len is not None
    row_tokens = settings.max_seq_len
    seconds = 60 * settings.minutes
    corpus_tokens = corpus_bytes / _BYTES_PER_TOKEN
    smallest = _MIN_LAYER_PARAMETERS + _MIN_WIDTH * (vocab_size or MIN_VOCABULARY)

    def choices(parameters: float, tokens: float) -> dict[str, Any]:
        chosen = {"batch_size": max(2, round(_BATCH_FACTOR * math.sqrt(tokens) / row_tokens))}
        if settings.config:
            return chosen
        chosen["params"] = int(rounded(parameters))
        if not vocab_size:
            fitting = max(MIN_VOCABULARY, scratch.vocabulary_within(chosen["params"], scratch.qwen3, _EMBEDDING_SHARE))
            # A corpus that is read many times does better with fewer tokens than one that is read once.
            chosen["vocab_size"] = min(vocabulary_for(corpus_bytes // 2), fitting)
        return chosen

    timed = float(settings.params or max(smallest, _FIRST_TRIAL))
    tokens = timed * _TOKENS_PER_PARAMETER
    for _ in range(_MAX_TRIALS):
        speed = measure(settings.with_defaults(**choices(timed, tokens)))
        parameters = timed
        if not settings.params and not settings.config:
            parameters = max(smallest, _best_size(timed, speed * seconds, corpus_tokens))
        speed *= (parameters / timed) ** _SPEED_EXPONENT
        tokens = min(speed * seconds, _MAX_PASSES * corpus_tokens)
        if parameters < _NEAR_ENOUGH * timed:
            break
        timed = parameters
    return Plan(choices(parameters, tokens), speed)


def _best_size(timed: float, affordable_tokens: float, corpus_tokens: float) -> float:
    """Return the size that would see enough tokens, given how many a model of the size `timed` has time for."""
    ratio = _TOKENS_PER_PARAMETER * float(np.clip((timed / 1e6) ** 0.25, 1, 3))
    # A repeated token is worth less than a new one, so with several passes the time is better spent on size.
    ratio /= float(np.clip(affordable_tokens / corpus_tokens, 1, 4)) ** 0.25
    by_text = _MAX_PASSES * corpus_tokens / ratio
    by_time = timed * (affordable_tokens / (ratio * timed)) ** (1 / (1 - _SPEED_EXPONENT))
    return min(by_time, by_text, _MAX_GROWTH * timed)


def plan_training(plan: Plan, settings: PretrainSettings, rows: int, seconds: float) -> Plan:
    """Return the plan with its steps, schedule and regularisation, for `seconds` of training on so many rows.

    `settings` has the plan's earlier choices, and the learning rate.
    """
    assert settings.max_seq_len is not None and settings.lr is not None
    steps_per_pass = math.ceil(rows / settings.batch_size)
    affordable = seconds * plan.tokens_per_second / (settings.batch_size * settings.max_seq_len)
    steps = max(_MIN_STEPS, min(round(affordable), most_steps(steps_per_pass)))
    if sets_length(settings):
        steps = settings.max_steps or math.ceil(settings.epochs * steps_per_pass)

    memory = min(_MEMORY_IN_PASSES * steps_per_pass, _MEMORY_IN_RUNS * steps)
    chosen: dict[str, Any] = {
        "optimizer": settings.optimizer,
        "lr": settings.lr,
        "weight_decay": rounded(float(np.clip(1 / (memory * settings.lr), *_WEIGHT_DECAY_RANGE))) if settings.lr else 0,
        "warmup": _WARMUP,
    }
    if "schedule" not in settings.given():
        chosen["schedule"] = "warmup_stable_decay"
        options = {"num_decay_steps": _FALLING_SHARE, "decay_type": "linear", "min_lr_ratio": _FINAL_RATE}
        chosen["schedule_options"] = options
    nonce_rate = float(np.interp(steps / steps_per_pass, _NONCE_PASSES, _NONCE_RATES))
    return replace(
        plan,
        settings=plan.settings | chosen,
        seconds=seconds,
        steps=steps,
        # Nonce words are no help to a model that cannot copy.
        nonce_rate=nonce_rate if settings.has_planned_shape else 0,
        averaged_steps=max(1, round(_AVERAGED_SHARE * steps)),
    )


def describe(plan: Plan, settings: PretrainSettings, rows: int) -> str:
    """Return a plan in words. `settings` have been filled from it."""
    order = Order(rows, settings)
    text = (
        f"At {plan.tokens_per_second:,.0f} tokens a second, the plan is about {order.steps:,} steps of "
        f"{settings.batch_size} rows, or {order.steps / order.steps_per_epoch:.2g} passes, "
        f"with --lr {settings.lr:g} and --weight-decay {settings.weight_decay:g}."
    )
    if order.steps == most_steps(order.steps_per_epoch) and not sets_length(settings):
        text += " More passes over so little text would not help, so the run may end early."
    return text


def sets_length(settings: PretrainSettings) -> bool:
    """Return whether the user has said how long to train, which then counts for more than the clock."""
    return any(settings.given().get(name) for name in ("epochs", "max_steps"))


def most_steps(steps_per_pass: int) -> int:
    """Return the most steps that a corpus is worth."""
    return max(_MIN_STEPS, _MAX_PASSES * steps_per_pass)
