"""The job of fine-tuning: load a model, train it on prepared rows, save it, and duel it against the king.

A method supplies only its objective. DPO, for example, is in essence

    fit(finetuning_job("dpo", settings, build_objective, pairs=True))

Each function here adds one layer, and calls the next:

- `finetuning_job` reads and splits the rows, with `prepare`. That gives a `Prepared`: the tokenised rows, the holdout,
  the target and the metric.
- `language_job` says how a language model is loaded and saved.
- `build_job` adds what an encoder's job has too: the hashes of the inputs, the closing duel and further seeds.

`sft` (`supervised/sft.py`) calls `prepare` itself, and then `language_job` or, for an encoder, `build_job`. No weights
are loaded for training, and the run's folder is not written, until `training.job.fit` runs the job.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.arena.settings import ClosingSettings
from tiltyard.contestants.label_scoring import LabelScoringModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import may_round, trains_terminator
from tiltyard.data.cache.stored_examples import Examples
from tiltyard.data.images.image_ref import any_images
from tiltyard.data.rendering.examples import encode_answer_row, encode_pair
from tiltyard.data.rows.dedup import image_groups, trained_keys
from tiltyard.data.rows.groups import trained_group_keys
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_trainable
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.tree import tree_size
from tiltyard.methods.closing_duel import ClosingDuel
from tiltyard.methods.defaults import has_begun, with_defaults
from tiltyard.methods.head_options import operating_point
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import ModelRef, weights_sample
from tiltyard.models.saving import save_model
from tiltyard.targets.choose import save_target
from tiltyard.training.job import Job, with_seeds
from tiltyard.training.objective import LanguageObjective, Objective
from tiltyard.training.run import Run
from tiltyard.training.settings import RESUMABLE

# What a method supplies: from the loaded model and the prepared rows to its objective.
ObjectiveBuilder = Callable[[LanguageModel, Prepared], Objective]

# The settings that may differ when a run is resumed.
RESUMABLE_KEYS = (
    *RESUMABLE,
    # Inputs are compared by the hashes of their contents, so they may move.
    *("model", "data", "eval_data", "reviewed", "chat_template", "task"),
    # The rest affect only the closing duel.
    *("max_new_tokens", "temperature", "top_k", "top_p"),
    *(ClosingSettings.model_fields.keys() - AnswerSettings.model_fields.keys() - {"group"}),
)


def finetuning_job(kind: str, settings: FinetuneSettings, build_objective: ObjectiveBuilder, pairs: bool) -> Job:
    """Return the job of a method with a loss of its own, on single rows or on preference `pairs`.

    `kind` is the method's name in run.json.
    """
    data = prepare(settings, encode_pair if pairs else encode_answer_row, custom_loss=True)
    return language_job(kind, data, build_objective, pairs)


def language_job(kind: str, data: Prepared, build_objective: ObjectiveBuilder, pairs: bool = False) -> Job:
    """Return the job that trains a language model on prepared rows. `pairs` chooses a preference loss's defaults."""
    data = with_defaults(data, kind, pairs)
    settings = data.settings
    if data.head:
        raise TiltyardError(f"{data.start.name} is an encoder, which picks labels. Train it with `sft`.")

    # SFT may divide a row's branches among forward passes. Any other loss sees each row whole.
    largest_pass = data.train.longest if kind == "sft" else _largest_row(data.train)
    # Whether the embedding of the token that ends an answer may be trained. A run that has begun keeps its choice.
    train_terminator = trains_terminator(settings.out, has_begun(settings))
    rounds = may_round(settings.out, settings.overwrite)

    def load_objective(seed: int) -> Objective:
        model = open_trainable(
            data.start, data.renderer, settings, seed, largest_pass, ends_answers=train_terminator, may_round=rounds
        )
        objective = build_objective(model, data)
        if any_images() and objective.size == len(data.train):
            # Rows about one image share a step, where the image is computed once.
            objective.groups = image_groups(data.train.rows)
        return objective

    def save(run: Run, objective: LanguageObjective) -> None:
        target = data.target
        if data.calibration:
            classifier = LabelScoringModel(objective.model, settings, data.tools, target)
            target = classifier.calibrated(
                [example.row for example in data.calibration], operating_point(target, settings)
            )
        save_target(target, run.path)
        save_trained(data.start, data.train.rows, run, objective)

    job = build_job(kind, data, load_objective, save)
    job.facts["frees_terminator"] = train_terminator
    return job


def build_job(
    kind: str, data: Prepared, load_objective: Callable[[int], Objective], save: Callable[[Run, Any], None]
) -> Job:
    """Return the job that trains any kind of model on prepared rows, and ends with a duel on the held-out ones.

    `load_objective` takes a seed, and loads the model afresh. `save` takes the run and the trained objective.
    """
    settings = data.settings
    require_own_folder(settings.out, data.start)
    # The duel is set up now, so that a fault in it shows before any time is spent on training.
    duel = closing_duel(data)
    job = Job(
        kind=kind,
        out=settings.out,
        settings=settings,
        hashes=data.hashes,
        resumable_keys=RESUMABLE_KEYS,
        facts=run_facts(data),
        loop=settings,
        hub=settings,
        objective=partial(load_objective, settings.seed),
        save=save,
        duel=duel,
    )
    return with_seeds(job, settings.seeds, load_objective)


def closing_duel(data: Prepared) -> ClosingDuel:
    """Return the duel on the held-out rows, with its king opened and checked."""
    target = None if data.target.is_free_text else data.target
    settings = data.settings.changed(group=data.split.duel_group(data.settings.group))
    return ClosingDuel(data.start, data.train.rows, data.held_out, data.scorer, settings, data.tools, target)


def run_facts(data: Prepared) -> dict[str, Any]:
    """Return what run.json says of the rows and their split."""
    return {
        "rows": len(data.train),
        "held_out": len(data.held_out),
        "dropped": data.dropped.lines(),
        **data.split.facts(),
        "leaves_out_eval_prompts": data.leaves_out_eval_prompts,
        "commit": data.start.weights.commit,
    }


def require_own_folder(out: Path, start: ModelRef) -> None:
    """Refuse a run that would write over the model that it starts from."""
    if out.resolve() in (start.folder, start.weights.folder):
        raise TiltyardError(f"--out {out} is the starting model's own folder. Give the run a folder of its own.")


def save_trained(start: ModelRef, rows: Iterable[Row], run: Run, objective: LanguageObjective) -> None:
    """Save a language model in the run's folder, with a record of the `rows` that it was trained on."""
    write_lineage(start, rows, run)
    save_weights(objective.model, run.path)


def write_lineage(start: ModelRef, rows: Iterable[Row], run: Run) -> None:
    """Record the prompts and groups that the model has been trained on, so that a later duel can leave them out.

    They include those of the starting model, and those of any reward model that guided the run.
    """
    prompts = Lineage.of(start).prompts.union(run.record.get("reward_models", ()))
    group = run.record.get("holdout", {}).get("group")
    for row in rows:
        prompts |= trained_keys(row) | trained_group_keys(row, group)
    if run.record.get("rows_changed"):  # The run has also trained on rows that the data no longer gives.
        prompts |= Lineage.read(run.path).prompts
    Lineage(prompts, base=weights_sample(start.weights.folder)).write(run.path)


def save_weights(model: LanguageModel, folder: Path) -> None:
    """Save the weights with the tokenizer, chat template and stop tokens that they were trained with."""
    renderer = model.renderer
    processor = renderer.image_tokens.processor if renderer.image_tokens.used else None
    save_model(model.network, renderer.tokenizer, renderer.template, renderer.stop_ids, folder, processor)


def _largest_row(examples: Examples) -> int:
    """Return the most tokens in any row, with a prefix that its branches share counted once."""
    tree_sizes = [tree_size(example.branches) for example in examples.with_several_branches()]
    return max([examples.longest, *tree_sizes])
