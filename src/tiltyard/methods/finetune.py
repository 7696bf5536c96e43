"""The job that tunes a language model on rows: load it, save it, and duel it against the model that it began as."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.arena.settings import ClosingSettings
from tiltyard.contestants.label_scoring import LabelScoringModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.migrations.runs import trains_terminator
from tiltyard.data.images.image_ref import any_images
from tiltyard.data.rendering.examples import fit_pair, fit_row
from tiltyard.data.rows.dedup import by_image, trained_keys
from tiltyard.data.rows.row import Row
from tiltyard.engine.load import open_trainable
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.tree import tree_size
from tiltyard.methods.defaults import has_begun, with_defaults
from tiltyard.methods.final_duel import ClosingDuel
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

# Inputs are compared by content, so they may move. The rest only steer the closing duel.
_FREE = (
    *(*RESUMABLE, "model", "data", "eval_data", "chat_template", "task"),
    *("max_new_tokens", "temperature", "top_k", "top_p"),
    *ClosingSettings.model_fields.keys() - AnswerSettings.model_fields.keys(),
)


def finetuning(
    kind: str, settings: FinetuneSettings, build: Callable[[LanguageModel, Prepared], Objective], pairs: bool = False
) -> Job:
    data = prepare(settings, fit_pair if pairs else fit_row, custom_loss=True)
    return language_job(kind, data, build, pairs)


def language_job(
    kind: str,
    data: Prepared,
    build: Callable[[LanguageModel, Prepared], Objective],
    pairs: bool = False,
) -> Job:
    data = with_defaults(data, kind, pairs)
    settings = data.settings
    if data.head:
        raise TiltyardError(f"{data.start.name} is an encoder, which picks labels. Train it with `sft`.")
    # SFT may cut a row between its branches. Any other loss sees each row whole.
    largest = max(
        [data.train.longest, *(() if kind == "sft" else (tree_size(one.branches) for one in data.train.forked()))]
    )
    ends = trains_terminator(settings.out, has_begun(settings))
    load = partial(open_trainable, data.start, data.renderer, settings, largest=largest, ends_answers=ends)

    def save(run: Run, objective: LanguageObjective) -> None:
        target = data.target
        if rows := [example.row for example in data.calibration]:
            target = LabelScoringModel(objective.model, settings, data.tools, target).calibrated(rows)
        save_target(target, run.path)
        save_trained(data.start, data.train.rows, run, objective)

    def objective(seed: int) -> Objective:
        made = build(load(seed), data)
        made.groups = by_image(data.train.rows) if any_images() and made.size == len(data.train) else ()
        return made

    job = job_on(kind, data, objective, save)
    job.facts["frees_terminator"] = ends
    return job


def job_on(
    kind: str,
    data: Prepared,
    objective: Callable[[int], Objective],
    save: Callable[[Run, Any], None],
) -> Job:
    """`objective` takes the seed."""
    settings = data.settings
    require_own_folder(settings.out, data.start)
    target = None if data.target.is_free_text else data.target
    job = Job(
        kind=kind,
        out=settings.out,
        settings=settings,
        hashes=data.hashes,
        free=_FREE,
        facts={"rows": len(data.train), "held_out": len(data.held_out), "dropped": data.dropped.lines()}
        | {"split": data.split, "commit": data.start.weights.commit},
        loop=settings,
        hub=settings,
        objective=partial(objective, settings.seed),
        save=save,
        duel=ClosingDuel(data.start, data.train.rows, data.held_out, data.scorer, settings, data.tools, target),
    )
    return with_seeds(job, settings.seeds, objective)


def require_own_folder(out: Path, start: ModelRef) -> None:
    if out.resolve() in (start.folder, start.weights.folder):
        raise TiltyardError(f"--out {out} is the starting model's own folder. Give the run a folder of its own.")


def write_lineage(start: ModelRef, rows: Iterable[Row], run: Run) -> None:
    prompts = Lineage.of(start).prompts.union(*map(trained_keys, rows), run.record.get("reward_models", ()))
    if run.record.get("rows_changed"):  # The run has also trained on rows that the data no longer gives.
        prompts |= Lineage.read(run.path).prompts
    Lineage(prompts, base=weights_sample(start.weights.folder)).write(run.path)


def save_trained(start: ModelRef, rows: Iterable[Row], run: Run, objective: LanguageObjective) -> None:
    write_lineage(start, rows, run)
    save_weights(objective.model, run.path)


def save_weights(model: LanguageModel, folder: Path) -> None:
    own = model.renderer
    save_model(
        model.network, own.tokenizer, own.template, own.stop_ids, folder, own.pictures.used and own.pictures.processor
    )
