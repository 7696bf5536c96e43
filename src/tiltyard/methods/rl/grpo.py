"""GRPO from a config: prompts and rewards in, a trained model and a verdict out."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import counted, progress, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.keys import hidden
from tiltyard.core.migrations.runs import holdout_split
from tiltyard.core.plugins import call_plugin, imports_hash, load_plugin, source_hash
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.holdout import Split, duel_rows, holdout_size, set_aside
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_renderer, open_trainable, training_limit
from tiltyard.environments.factory import Environments
from tiltyard.methods.final_duel import ClosingDuel
from tiltyard.methods.finetune import require_own_folder, save_trained, save_weights
from tiltyard.methods.rl.config import GrpoConfig, TrainerSection, load_config, numbers_from_text
from tiltyard.methods.rl.logs import SanityLog, say_figures
from tiltyard.methods.rl.objective import Grpo
from tiltyard.methods.rl.policy_loss import PolicyLoss
from tiltyard.methods.rl.providers import load_prompts
from tiltyard.methods.rl.rewards import Rewards
from tiltyard.methods.rl.translation import keys_for_flags, plan, signed_in
from tiltyard.models.locate import locate
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.scorer import Scorer, usable_rows
from tiltyard.training.checkpoints import save_checkpoint
from tiltyard.training.job import Job, TrainResult, fit, with_seeds
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

_TRAINER_FREE = (
    *("output_dir", "run_name", "max_steps", "num_train_epochs", "logging_steps", "save_steps", "save_total_limit"),
    *("report_to", "gradient_checkpointing", "sanity_log_examples", "sanity_log_max_chars", "micro_batch_tokens"),
    *("permanent_checkpoint_steps", "permanent_checkpoint_dir", "cpu", "fsdp", "overwrite", "push_to_hub", "public"),
    "gradient_accumulation_steps",  # What must stay is the size of a draw, which another world size may make up.
)
_FREE = (
    *(f"trainer.{key}" for key in _TRAINER_FREE),
    *("model.name", "model.trust_remote_code", "data.provider", "data.kwargs", "data.chat_template"),
    *("grpo.log_completions", "storage", "duel"),
)


def grpo(config: str | Path | Mapping[str, Any], changes: Iterable[str] = ()) -> TrainResult:
    """Train as a YAML file or a dict of its sections says. Each of `changes` is `section.key=value`."""
    beside = Path() if isinstance(config, Mapping) else Path(config).expanduser().parent
    return fit_config(load_config(config, changes), beside)


def fit_config(config: GrpoConfig, beside: Path) -> TrainResult:
    """Files that the config names may lie in the folder `beside`."""
    with signed_in(config.auth), keys_for_flags():
        return fit(grpo_job(config, beside))


def check_config(config: GrpoConfig, beside: Path) -> tuple[list[Row], str]:
    """Raise whatever can be known without the model. Returns the rows, and a hash of the code that will train."""
    with signed_in(config.auth), keys_for_flags():
        rewards, method = Rewards(config, beside), _method(config, beside)
        plan(config)
        scorers, kind = [*rewards.terms.values(), _closing_scorer(config, rewards, beside)], type(method)
        objective = config.objective.class_path and (source_hash(kind), imports_hash(kind))
        code = digest([(one.identity, one.code) for one in scorers], objective, *rewards.environments.identity)
        return _tasks(config, rewards.environments, beside, ReadReport()), code


def grpo_job(config: GrpoConfig, beside: Path) -> Job:
    settings, cache, trainer, generation = plan(config), config.storage.cache_dir, config.trainer, config.generation
    rewards, method, dropped = Rewards(config, beside), _method(config, beside), ReadReport()
    scorer, rows = _closing_scorer(config, rewards, beside), _tasks(config, rewards.environments, beside, dropped)
    start, tools, trusted = locate(config.model.name, cache=cache), uses_tools(rows), config.model.trust_remote_code
    require_own_folder(trainer.output_dir, start)
    renderer = open_renderer(start, config.data, trusted, tools)
    for term in rewards.terms.values():
        rows = usable_rows(rows, term, dropped)
    room = training_limit(start, config.data.max_seq_len or 2**31, trusted)
    limit = min(generation.max_prompt_length or room, room - 1)
    split = holdout_split(trainer.output_dir, trainer.overwrite)
    rows, longest, held_out = _split(rows, renderer, limit, config, split, dropped)
    held_out = usable_rows(held_out, scorer, dropped) if held_out else []
    dropped.report()
    say(f"Training on {counted(len(rows), 'prompt')}; {len(held_out):,} held out.")

    def objective(seed: int) -> Grpo:
        answers = max(generation.num_generations, config.environment.max_turns if rewards.environments else 1)
        largest = longest + answers * generation.max_completion_length
        model, own = open_trainable(start, renderer, settings.model, seed, largest), config.grpo
        extra: dict[str, Any] = {"min_p": own.min_p or 0, "repetition_penalty": own.repetition_penalty, "measure": True}
        made = Grpo(LocalModel(model, settings.rollouts, tools, **extra), rows, rewards, method, settings.shape)
        made.log = SanityLog(trainer, own.log_completions)
        return made

    hashes = {"data": digest([digest(row.content, row.fields) for row in rows]), "model": start.fingerprint}
    hashes["chat template"] = digest(renderer.template)
    hashes["size of a draw"] = digest(settings.loop.batch_size, settings.shape.parts)
    facts = {"name": hidden(trainer.run_name), "rows": len(rows), "held_out": len(held_out)}
    facts["dropped"] = dropped.lines()
    facts |= {"split": split, "commit": start.weights.commit, "reward_models": rewards.total().reward_models}
    duelling = settings.duel.model_copy(update={"metric": scorer.name, **rewards.environments.loaded})
    job = Job(
        *(
            "grpo",
            trainer.output_dir,
            config,
            hashes,
            _FREE,
            facts,
            settings.loop,
            trainer,
            partial(objective, trainer.seed),
        ),
        save=partial(save_trained, start, rows),
        duel=ClosingDuel(start, rows, held_out, scorer, duelling, tools),
        on_step=partial(_after_step, trainer),
    )
    return with_seeds(job, duelling.seeds, objective)


def _tasks(config: GrpoConfig, environments: Environments, beside: Path, dropped: ReadReport) -> list[Row]:
    rows = load_prompts(config.data, beside, config.storage.cache_dir, dropped, environments.factory)
    return list(map(environments.task, rows))


def _closing_scorer(config: GrpoConfig, rewards: Rewards, beside: Path) -> Scorer:
    name = config.duel.metric or ("math" if rewards.needs_answers else "reward")
    return rewards.total() if name == "reward" else find_scorer(name, config.generation.max_completion_length, beside)


def _method(config: GrpoConfig, beside: Path) -> PolicyLoss:
    method, path = PolicyLoss(), config.objective.class_path
    if path:
        kind = load_plugin(path, beside)
        if not (isinstance(kind, type) and issubclass(kind, PolicyLoss)):
            raise TiltyardError(f"objective.class_path: {path} must be a subclass of tiltyard.PolicyLoss.")
        method = call_plugin(kind, f"objective.kwargs of {path}", numbers_from_text(config.objective.kwargs))
    method.settings = config.grpo
    return method


def _split(
    rows: list[Row], renderer: Renderer, limit: int, config: GrpoConfig, split: Split, dropped: ReadReport
) -> tuple[list[Row], int, list[Row]]:
    """(rows to train on, the longest of their prompts, rows held out). Held-out rows come on top of `max_samples`."""
    data, prompts = config.data, dict[int, int]()

    def held(count: int) -> int:  # A share is one of the rows that are used.
        return holdout_size(data.holdout, count if (data.holdout or 0) >= 1 else min(data.max_samples or count, count))

    wanted = (data.max_samples or len(rows)) + held(len(rows))
    with progress("tokenise", min(wanted, len(rows))) as advance:
        for row in rows:
            if len(prompts) == wanted:
                break
            ids = renderer.prompt(row.prompt, row.tools, row.where) if row.prompt else []
            if 0 < len(ids) <= limit:
                prompts[id(row)] = len(ids)
            else:
                dropped.add(f"with a prompt longer than {limit:,} tokens" if ids else "with no prompt", row.where)
            advance()
    if not prompts:
        raise TiltyardError(f"No prompts are left: {'; '.join(dropped.lines())}. Raise generation.max_prompt_length.")
    rows = [row for row in rows if id(row) in prompts]
    rows, held_out = set_aside(rows, held(len(rows)), config.trainer.seed, split, data.system is None)
    rows = rows[: data.max_samples]
    held_out = duel_rows(held_out, rows, split, data.system is None, dropped)
    return rows, max(prompts[id(row)] for row in rows), held_out


def _after_step(trainer: TrainerSection, run: Run, learner: Learner, row: dict[str, Any]) -> None:
    if trainer.logging_steps and learner.done % trainer.logging_steps == 0:
        say_figures(row)
    if trainer.permanent_checkpoint_steps and learner.done % trainer.permanent_checkpoint_steps == 0:
        assert isinstance(learner.objective, Grpo)
        # It holds the model too, so that it can be duelled or exported as it is.
        folder = save_checkpoint(learner, run.path / trainer.permanent_checkpoint_dir, None)
        save_weights(learner.objective.model, folder)
