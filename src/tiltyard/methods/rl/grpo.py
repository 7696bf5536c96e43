"""`grpo`: group relative policy optimisation. A config names prompts and rewards, and the run ends with a verdict.

This file builds the job. `config.py` reads the config, `translation.py` turns it into settings, `providers.py` gives
the prompts, `rewards.py` scores completions, and `objective.py` samples them and computes the loss.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import counted, progress, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.keys import hidden
from tiltyard.core.migrations.runs import may_round, redraws_by_default
from tiltyard.core.plugins import call_plugin, imports_hash, load_plugin, source_hash
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size, set_aside
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_renderer, open_trainable, training_limit
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.methods.closing_duel import ClosingDuel
from tiltyard.methods.finetune import require_own_folder, save_trained, save_weights
from tiltyard.methods.holdout_plan import DuelQuestion, plan_split, say_if_too_few
from tiltyard.methods.rl.config import (
    DataSection,
    GrpoConfig,
    ObjectiveSection,
    TrainerSection,
    load_config,
    numbers_from_text,
)
from tiltyard.methods.rl.logs import SanityLog, say_figures
from tiltyard.methods.rl.objective import Grpo
from tiltyard.methods.rl.policy_loss import PolicyLoss
from tiltyard.methods.rl.providers import load_prompts
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.methods.rl.settings import PolicyLossSettings
from tiltyard.methods.rl.translation import config_keys_in_errors, signed_in, translate
from tiltyard.models.locate import locate
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.training.checkpoints import save_checkpoint
from tiltyard.training.job import Job, TrainResult, fit, with_seeds
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

# The keys that may differ when a run is resumed.
_RESUMABLE_TRAINER_KEYS = (
    *("output_dir", "run_name", "overwrite", "push_to_hub", "public"),
    *("max_steps", "num_train_epochs"),
    *("logging_steps", "report_to", "sanity_log_examples", "sanity_log_max_chars"),
    *("save_steps", "save_total_limit", "permanent_checkpoint_steps", "permanent_checkpoint_dir"),
    *("cpu", "fsdp", "gradient_checkpointing", "micro_batch_tokens"),
    "gradient_accumulation_steps",  # What must stay is the size of a draw, which another world size may make up.
)
_RESUMABLE_KEYS = (
    *(f"trainer.{key}" for key in _RESUMABLE_TRAINER_KEYS),
    *("model.name", "model.trust_remote_code", "data.provider", "data.kwargs", "data.chat_template"),
    *("grpo.log_completions", "storage", "duel"),
)
_NO_TOKEN_LIMIT = 2**31


@dataclass
class _Prompts:
    """The rows after the split."""

    train: list[Row]
    held_out: list[Row]
    split: Split
    longest: int
    """The tokens of the longest training prompt."""


def grpo(config: str | Path | Mapping[str, Any], changes: Iterable[str] = ()) -> TrainResult:
    """Train as a YAML file or a dict of its sections says. Each of `changes` is `section.key=value`."""
    config_folder = Path() if isinstance(config, Mapping) else Path(config).expanduser().parent
    return fit_config(load_config(config, changes), config_folder)


def fit_config(config: GrpoConfig, config_folder: Path) -> TrainResult:
    """Train as a loaded config says. Files that it names may lie in `config_folder`."""
    with signed_in(config.auth), config_keys_in_errors():
        return fit(grpo_job(config, config_folder))


def check_config(config: GrpoConfig, config_folder: Path) -> tuple[list[Row], str]:
    """Return a config's rows, and a hash of the code that will train. It raises any error that needs no model."""
    with signed_in(config.auth), config_keys_in_errors():
        rewards = Rewards(config, config_folder)
        loss_class = type(_policy_loss(config.objective, config.grpo, config_folder))
        translate(config)
        scorers = [*rewards.terms.values(), _duel_scorer(config, rewards, config_folder)]
        scorer_hashes = [(scorer.identity, scorer.code) for scorer in scorers]
        loss_hashes = config.objective.class_path and (source_hash(loss_class), imports_hash(loss_class))
        code_hash = digest(scorer_hashes, loss_hashes, *rewards.environments.identity)
        return _read_tasks(config, rewards.environments, config_folder, ReadReport()), code_hash


def grpo_job(config: GrpoConfig, config_folder: Path) -> Job:
    """Return the job of `grpo`, with its prompts read and its plug-ins loaded."""
    config = _with_default_redraws(config)
    trainer = config.trainer
    generation = config.generation

    # 1. Load all that the config names.
    settings = translate(config)
    rewards = Rewards(config, config_folder)
    policy_loss = _policy_loss(config.objective, config.grpo, config_folder)
    scorer = _duel_scorer(config, rewards, config_folder)
    dropped = ReadReport()
    rows = _read_tasks(config, rewards.environments, config_folder, dropped)
    tools = uses_tools(rows)
    start = locate(config.model.name, cache=config.storage.cache_dir)
    require_own_folder(trainer.output_dir, start)
    renderer = open_renderer(start, config.data, config.model.trust_remote_code, tools)

    # 2. Keep the prompts that every reward can score and that leave room for an answer, and split them.
    for term in rewards.terms.values():
        rows = usable_rows(rows, term, dropped)
    context = training_limit(start, config.data.max_seq_len or _NO_TOKEN_LIMIT, config.model.trust_remote_code)
    prompt_limit = min(generation.max_prompt_length or context, context - 1)
    question = DuelQuestion.of(scorer, settings.duel.tolerance, target=None, rows=rows)
    prompts = _split_prompts(rows, renderer, prompt_limit, config, question, dropped)
    held_out = usable_rows(prompts.held_out, scorer, dropped) if prompts.held_out else []
    dropped.report()
    say(f"Training on {counted(len(prompts.train), 'prompt')}; {len(held_out):,} held out.")
    say_if_too_few(held_out, prompts.train, prompts.split, question)

    # 3. Say how the model is loaded. One forward pass must hold a prompt with its group, or a whole episode.
    rounds = may_round(trainer.output_dir, trainer.overwrite)

    def load_objective(seed: int) -> Grpo:
        turns = config.environment.max_turns if rewards.environments else 1
        largest_pass = prompts.longest + max(generation.num_generations, turns) * generation.max_completion_length
        model = open_trainable(start, renderer, settings.model, seed, largest_pass, may_round=rounds)
        policy = LocalModel(
            model,
            settings.rollouts,
            tools,
            min_p=config.grpo.min_p or 0,
            repetition_penalty=config.grpo.repetition_penalty,
            measure=True,
        )
        log = SanityLog(trainer, store_all=config.grpo.log_completions)
        return Grpo(policy, prompts.train, rewards, policy_loss, settings.shape, log)

    duel_group = prompts.split.duel_group(config.data.group)
    duel_settings = settings.duel.changed(metric=scorer.name, group=duel_group, **rewards.environments.loaded)
    job = Job(
        kind="grpo",
        out=trainer.output_dir,
        settings=config,
        hashes={
            "data": digest([digest(row.content, row.fields) for row in prompts.train]),
            "model": start.fingerprint,
            "chat template": digest(renderer.template),
            "size of a draw": digest(settings.loop.batch_size, settings.shape.parts),
        },
        resumable_keys=_RESUMABLE_KEYS,
        facts={
            "name": hidden(trainer.run_name),
            "rows": len(prompts.train),
            "held_out": len(held_out),
            "dropped": dropped.lines(),
            **prompts.split.facts(),
            "commit": start.weights.commit,
            "reward_models": rewards.total().reward_models,
        },
        loop=settings.loop,
        hub=trainer,
        objective=partial(load_objective, trainer.seed),
        save=partial(save_trained, start, prompts.train),
        duel=ClosingDuel(start, prompts.train, held_out, scorer, duel_settings, tools, imitates=False),
        on_step=partial(_after_step, trainer),
    )
    return with_seeds(job, duel_settings.seeds, load_objective)


def _with_default_redraws(config: GrpoConfig) -> GrpoConfig:
    """Return a config that redraws tied groups once if it has an environment, where most groups tie."""
    trainer = config.trainer
    if config.environment.as_flags().has_environment and redraws_by_default(trainer.output_dir, trainer.overwrite):
        return config.changed(grpo=config.grpo.with_defaults(redraws=1))
    return config


def _read_tasks(
    config: GrpoConfig, environments: EnvironmentFactory, config_folder: Path, dropped: ReadReport
) -> list[Row]:
    rows = load_prompts(config.data, config_folder, config.storage.cache_dir, dropped, environments.factory)
    return [environments.task(row) for row in rows]


def _duel_scorer(config: GrpoConfig, rewards: Rewards, config_folder: Path) -> Scorer:
    """Return the closing duel's metric. The default is `math` if correctness is a reward, and else the total reward."""
    name = config.duel.metric or ("math" if rewards.checks_correctness else "reward")
    if name == "reward":
        return rewards.total()
    return find_scorer(name, config.generation.max_completion_length, config_folder)


def _policy_loss(objective: ObjectiveSection, settings: PolicyLossSettings, config_folder: Path) -> PolicyLoss:
    """Return the built-in loss, or the user's subclass of it."""
    path = objective.class_path
    if path:
        loss_class = load_plugin(path, config_folder)
        if not (isinstance(loss_class, type) and issubclass(loss_class, PolicyLoss)):
            raise TiltyardError(f"objective.class_path: {path} must be a subclass of tiltyard.PolicyLoss.")
        loss: PolicyLoss = call_plugin(loss_class, f"objective.kwargs of {path}", numbers_from_text(objective.kwargs))
    else:
        loss = PolicyLoss()
    loss.settings = settings
    return loss


def _split_prompts(
    rows: list[Row], renderer: Renderer, limit: int, config: GrpoConfig, question: DuelQuestion, dropped: ReadReport
) -> _Prompts:
    """Split the first rows whose prompts fit the `limit`. Held-out rows come on top of `max_samples`."""
    data = config.data
    trainer = config.trainer
    wanted = (data.max_samples or len(rows)) + _holdout_size(data, len(rows))
    prompt_lengths: dict[int, int] = {}  # By the id of each row that is kept.
    with progress("tokenise", min(wanted, len(rows))) as advance:
        for row in rows:
            if len(prompt_lengths) == wanted:
                break
            length = len(renderer.prompt(row.prompt, row.tools, row.where)) if row.prompt else 0
            if length == 0:
                dropped.add("with no prompt", row.where)
            elif length > limit:
                dropped.add(f"with a prompt longer than {limit:,} tokens", row.where)
            else:
                prompt_lengths[id(row)] = length
            advance()
    if not prompt_lengths:
        raise TiltyardError(f"No prompts are left: {'; '.join(dropped.lines())}. Raise generation.max_prompt_length.")

    rows = [row for row in rows if id(row) in prompt_lengths]
    include_system = data.system is None
    holdout = _holdout_size(data, len(rows)) if data.max_samples else data.holdout
    split = plan_split(rows, holdout, data, question, run_folder=None if trainer.overwrite else trainer.output_dir)
    train, held_out = set_aside(rows, split.size, trainer.seed, split, include_system)
    train = train[: data.max_samples]
    held_out = duel_rows(held_out, train, split, include_system, dropped)
    return _Prompts(train, held_out, split, longest=max(prompt_lengths[id(row)] for row in train))


def _holdout_size(data: DataSection, rows: int) -> int:
    """Return how many of so many rows are held out. A fraction is one of the rows that `max_samples` lets in."""
    is_count = data.holdout is not None and data.holdout >= 1
    if data.max_samples and not is_count:
        rows = min(data.max_samples, rows)
    return holdout_size(data.holdout, rows)


def _after_step(trainer: TrainerSection, run: Run, learner: Learner, metrics: dict[str, Any]) -> None:
    """Print the step's figures, and save a permanent checkpoint, when each is due."""
    if trainer.logging_steps and learner.done % trainer.logging_steps == 0:
        say_figures(metrics)
    if trainer.permanent_checkpoint_steps and learner.done % trainer.permanent_checkpoint_steps == 0:
        assert isinstance(learner.objective, Grpo)
        folder = save_checkpoint(learner, run.path / trainer.permanent_checkpoint_dir, keep=None)
        # It holds the model too, so that it can be duelled or exported as it is.
        save_weights(learner.objective.model, folder)
