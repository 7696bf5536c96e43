"""Check a whole recipe, its data included, before any stage runs, and give each stage its folder.

A stage's folder is named after a hash of all that decides its result: its settings, the contents of its data, and the
hash of the stage that made its model. So a finished stage is found again and skipped, while any change gives that
stage and those after it new folders, and overwrites nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiltyard.arena.default_metric import why_only_progress
from tiltyard.arena.settings import DuelSettings, ScoreSettings
from tiltyard.arena.sides import build_setup, find_metric, read_system_prompt
from tiltyard.arena.verdict import check_tolerance
from tiltyard.contestants.resolve import kind_of, open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.inputs import input_files
from tiltyard.core.migrations.hashes import stage_settings, without_former_defaults
from tiltyard.core.plugins import find_beside
from tiltyard.core.settings import Settings
from tiltyard.core.storage import read_record
from tiltyard.core.yaml_files import read_yaml
from tiltyard.data.files.sources import find_files, for_eval
from tiltyard.data.rendering.examples import require_pair
from tiltyard.data.rendering.template import read_override
from tiltyard.data.rows.feedback import require_mark
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.exporting.settings import ExportSettings
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher_data import read_prompts
from tiltyard.methods.preference.settings import DpoSettings, KtoSettings
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.grpo import check_config
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models.locate import is_image_text_model, locate
from tiltyard.recipes.settings import CheckSettings, Guard, PublishSettings, Recipe
from tiltyard.scoring.scorer import usable_rows
from tiltyard.training.settings import RESUMABLE

TRAINING_KINDS = ("pretrain", "sft", "dpo", "kto", "distill", "grpo")
# The stages that leave a new model for the next one.
MODEL_KINDS = (*TRAINING_KINDS, "export")

# The options that say how the sides of a duel are prompted. Each may name a file.
_PROMPTING_OPTIONS = ("labels", "schema", "shots_data", "king_system", "challenger_system")
# The options whose paths are looked for beside the recipe too.
_PATH_OPTIONS = (
    "data",
    "eval_data",
    "config",
    "tokenizer",
    "chat_template",
    "genesis",
    "king",
    "teacher",
    "labels",
    "schema",
    "shots_data",
)
_FILLED_IN_OPTIONS = ("model", "out", "adapter", "challenger", "path", "overwrite")
# The settings that are not hashed. Inputs count by their contents instead. Of the settings that may change when a run
# resumes, only these four change what a stage leaves.
_UNHASHED = {*RESUMABLE, "data", "eval_data", "chat_template"} - {"epochs", "max_steps", "push_to_hub", "public"}


@dataclass
class Stage:
    """One step of a recipe. Planning fills in the fields that have defaults."""

    kind: str
    options: dict[str, Any]
    beside: Path
    """The folder in which its files are looked for, after the working folder."""
    accepts_images: bool = False
    """Whether its model takes images."""
    name: str = ""
    """The name of its folder: its kind and its hash."""
    code_hash: str = ""
    """A hash of the user's code that it trains or scores with, beyond what its name is made of."""
    items_hash: str = ""
    """For a duel, a hash of its rows."""
    crowns: bool = False
    """For `distill`, whether a proven threshold makes its student the king."""
    cannot_give_go: bool = False
    """For a duel, whether its metric only shows progress, as a likelihood on free text does."""
    guards: list[tuple[float, dict[str, Any]]] = field(default_factory=list)
    """For a duel, each guard's tolerance, and the options of the duel that measures it."""

    def finished_file(self, out: Path) -> Path:
        """Return the path of the record that is written once the stage has finished.

        It is inside the stage's folder, so that it is deleted with it. It is hidden, since an export may hold only a
        model's files.
        """
        return out / "stages" / self.name / ".finished.json"


def plan(recipe: Recipe, beside: Path, where: str) -> tuple[str | None, list[Stage]]:
    """Return the name of the starting model, if there is one, and the stages. `where` names the recipe in errors."""
    start = locate(find_beside(str(recipe.model), beside)) if recipe.model else None
    model_hash = start.fingerprint if start else ""
    stages: list[Stage] = []
    for number, entry in enumerate(recipe.stages, start=1):
        ((kind, options),) = entry.items()
        stage = Stage(kind, _with_paths(options, beside), beside)
        stage.accepts_images = bool(start and is_image_text_model(start))
        try:
            _check_position(stage, [earlier.kind for earlier in stages], has_start=start is not None)
            stage_hash = digest(model_hash, kind, STAGE_INPUTS[kind](stage))
        except TiltyardError as error:
            raise TiltyardError(f"{where}, stage {number} ({kind}): {error}") from error
        stage_hash = _name_stage(stage, stage_hash, recipe.out)
        if stage.cannot_give_go and not any((recipe.out / "stages").glob(f"{stage.name}-*")):
            raise TiltyardError(
                f"{where}, stage {number} (duel): the answers are free text, on which no default metric gives a `go`. "
                "Name a `metric`. With `metric: loss`, the likelihood decides."
            )
        if kind in MODEL_KINDS:
            model_hash = stage_hash
        stages.append(stage)

    # A student is crowned on its proof only where no duel is left to decide.
    deciding = [stage for stage in stages if stage.kind in (*TRAINING_KINDS, "duel")]
    if deciding and deciding[-1].kind == "distill":
        deciding[-1].crowns = deciding[-1].options.get("tolerance") is not None
    return start.name if start else None, stages


def _name_stage(stage: Stage, stage_hash: str, out: Path) -> str:
    """Set the stage's name, and return the hash that it is made of.

    The user's code is no part of a stage's first name, so that it can be mended while the stage is unfinished. But a
    stage that finished with other code gives way to a new one, whose name includes the code.
    """
    stage.name = f"{stage.kind}-{stage_hash[:8]}"
    finished_file = stage.finished_file(out)
    code_changed = finished_file.exists() and read_record(finished_file)["code"] not in (None, stage.code_hash)
    hash_with_code = digest(stage_hash, stage.code_hash)
    name_with_code = f"{stage.kind}-{hash_with_code[:8]}"
    if code_changed or (out / "stages" / name_with_code).exists():
        stage.name = name_with_code
        return hash_with_code
    return stage_hash


def _check_position(stage: Stage, earlier_kinds: list[str], has_start: bool) -> None:
    """Fail unless the stage's kind exists, and can follow the earlier ones."""
    if stage.kind not in STAGE_INPUTS:
        raise TiltyardError(f"there is no such stage. {suggest(stage.kind, STAGE_INPUTS)}")
    if stage.kind != "grpo":  # Its `model` is a section of its config.
        for name in _FILLED_IN_OPTIONS:
            if name in stage.options:
                raise TiltyardError(f"the recipe fills in {name!r}. Remove it.")

    has_model = has_start or bool(earlier_kinds)
    if stage.kind == "pretrain" and has_model:
        raise TiltyardError("pretrain starts from nothing. Put it first, in a recipe with no `model`.")
    if stage.kind != "pretrain" and not has_model:
        raise TiltyardError("there is no model to start from. Give `model` at the top of the recipe.")

    model_makers = [kind for kind in earlier_kinds if kind in MODEL_KINDS]
    if stage.kind == "check" and model_makers[-1:] != ["export"]:
        raise TiltyardError("check reads an export. Put an export stage before it.")
    # With no starting model, the first training makes the king, and only the second a challenger.
    trainings = sum(kind in TRAINING_KINDS for kind in earlier_kinds)
    trainings_needed = 1 if has_start else 2
    if stage.kind == "duel" and "king" not in stage.options and trainings < trainings_needed:
        raise TiltyardError("the model would duel itself. Train it in an earlier stage, or name a `king`.")


# Each function below checks one kind of stage, and returns the values that its name is hashed from. Where the options
# lack what the recipe fills in later, such as `model` and `out`, a placeholder lets them be parsed.


def _pretrain_inputs(stage: Stage) -> Any:
    settings = PretrainSettings.parse(stage.options | {"out": "."})
    sources = [str(source) for source in (settings.data, settings.eval_data, settings.config) if source]
    # A source with no files here, such as one on the Hub, counts by its name.
    contents = [[file_hash(file) for file in find_files(source)] or source for source in sources]
    return _hashed_settings(settings), contents


def _finetune_inputs(stage: Stage) -> Any:
    settings_type = {"sft": FinetuneSettings, "dpo": DpoSettings, "kto": KtoSettings}[stage.kind]
    settings = settings_type.parse(stage.options | {"model": "", "out": "."})
    datasets = [read_rows(settings.data, settings, ReadReport(), accepts_images=stage.accepts_images)]
    if settings.eval_data:
        eval_rows = read_rows(settings.eval_data, for_eval(settings), ReadReport(), accepts_images=stage.accepts_images)
        datasets.append(eval_rows)
    for rows in datasets:
        for row in rows:
            if stage.kind == "dpo":
                require_pair(row)
            elif stage.kind == "kto":
                require_mark(row)

    scorer = find_metric(settings)
    environment_hashes = EnvironmentFactory(settings).identity
    in_name, outside_name = stage_settings(stage.kind, _hashed_settings(settings))
    stage.code_hash = scorer.code + outside_name + "".join(environment_hashes)
    if settings.holdout != 0 and not environment_hashes:
        usable_rows(datasets[-1], scorer, ReadReport())  # It fails if the closing duel could score no row.
    template = read_override(settings.chat_template)
    data_hashes = [_rows_hash(rows) for rows in datasets]
    return in_name, data_hashes, template, scorer.identity, *_prompting_file_hashes(settings)


def _distill_inputs(stage: Stage) -> Any:
    settings = DistillSettings.parse(stage.options | {"model": "", "out": "."})
    if settings.dry_run:
        raise TiltyardError("a stage cannot be a dry run. Use `tiltyard distill --dry-run`.")
    data_hashes = [_rows_hash(rows) for rows in read_prompts(settings, ReadReport())]
    scorer = find_metric(settings)
    stage.code_hash = scorer.code + "".join(EnvironmentFactory(settings).identity)
    # A teacher counts by its contents. An endpoint or a column counts only by its name, which is among the settings.
    is_local = kind_of(settings.teacher) in ("model", "function")
    teacher = is_local and open_contestant(settings.teacher, "teacher", settings.only(AnswerSettings)).identity
    prompts = read_system_prompt(settings.teacher_system, "teacher"), read_override(settings.chat_template)
    return _hashed_settings(settings), data_hashes, teacher, prompts, *_prompting_file_hashes(settings)


def _grpo_inputs(stage: Stage) -> Any:
    """The stage's options become the sections of its `config` file, with those of the recipe on top."""
    sections: dict[str, Any] = {}
    if config_path := stage.options.pop("config", None):
        sections = read_yaml(config_path)
        stage.beside = Path(config_path).parent
    for name, section in stage.options.items():
        if isinstance(section, dict):
            sections[name] = (sections.get(name) or {}) | section
        else:
            sections[name] = section
    stage.options = sections

    config = load_config(sections, ["model.name=start", "trainer.output_dir=."])
    data_settings = config.data.model_dump(mode="json", exclude={"provider", "chat_template"}, exclude_defaults=True)
    rows, stage.code_hash = check_config(config, stage.beside)
    settings = without_former_defaults(_hashed_settings(config))
    return settings, data_settings, _rows_hash(rows), read_override(config.data.chat_template)


def _export_inputs(stage: Stage) -> Any:
    settings = ExportSettings.parse(stage.options | {"adapter": "", "out": "."})
    if settings.gguf or settings.gguf_type:
        require("gguf", "gguf")
    return _hashed_settings(settings), settings.genesis and locate(settings.genesis).fingerprint


def _check_inputs(stage: Stage) -> Any:
    genesis = CheckSettings.parse(stage.options).genesis
    return genesis and locate(genesis).fingerprint


def _duel_inputs(stage: Stage) -> Any:
    """The guards move from the stage's options to its `guards`. The duel and each guard are then checked alike."""
    guards = stage.options.pop("guards", None) or []
    if not isinstance(guards, list) or not all(isinstance(guard, dict) for guard in guards):
        raise TiltyardError("guards must be a list, each with `data` and `tolerance`.")
    for number, guard in enumerate(guards, start=1):
        options = _with_paths(guard, stage.beside)
        guard_options = {"tolerance": options.pop("tolerance")} if "tolerance" in options else {}
        stage.guards.append((Guard.parse(guard_options, f"guard {number}").tolerance, options))

    inputs = []
    for tolerance, options in [(0.0, stage.options), *stage.guards]:
        settings = DuelSettings.parse({"challenger": "", "king": "", "out": "."} | options)
        if "int8" in options:
            raise TiltyardError("a duel stage takes no int8, so that its winner is served as it played. Train with it.")
        setup, _ = build_setup(settings.changed(limit=None), stage.accepts_images)
        check_tolerance(tolerance, setup.scorer.name, setup.scorer.bounds, setup.scorer.span)
        rows_hash = _rows_hash(setup.rows)
        if not stage.items_hash:  # The first is the duel itself.
            stage.items_hash = rows_hash
            stage.cannot_give_go = bool(why_only_progress(setup.settings, setup.rows))
        elif setup.scorer.name == "loss":  # A guard only adds a condition, so its loss decides even if it is not named.
            options["metric"] = "loss"
        # A king counts by its contents. An endpoint counts only by its name, which is among the settings.
        has_local_king = settings.king and kind_of(settings.king) != "endpoint"
        king_identity = has_local_king and setup.open_side("king", settings.king).contestant.identity
        template = read_override(settings.chat_template)
        inputs.append(
            (
                tolerance,
                _hashed_settings(settings),
                setup.scorer.identity,
                king_identity,
                template,
                *_prompting_file_hashes(settings),
                *setup.environments.identity,
                rows_hash,
            )
        )
    return inputs


def _publish_inputs(stage: Stage) -> Any:
    return _hashed_settings(PublishSettings.parse(stage.options))


STAGE_INPUTS: dict[str, Callable[[Stage], Any]] = {
    "pretrain": _pretrain_inputs,
    "sft": _finetune_inputs,
    "dpo": _finetune_inputs,
    "kto": _finetune_inputs,
    "distill": _distill_inputs,
    "grpo": _grpo_inputs,
    "export": _export_inputs,
    "check": _check_inputs,
    "duel": _duel_inputs,
    "publish": _publish_inputs,
}


def _hashed_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that count in a stage's name.

    Defaults are left out, so that a release with a new setting still finds the stages that are finished.
    """
    # `exclude_defaults` misses a field that has a serializer, so those that are unset are named here.
    fields = type(settings).model_fields
    unset = {name for name, value in settings if value is None and fields[name].default is None}
    unset |= {name for name in ("tools", "environment_kwargs") if not getattr(settings, name, None)}
    return settings.model_dump(mode="json", exclude=_UNHASHED | unset, exclude_defaults=True)


def _prompting_file_hashes(settings: ScoreSettings) -> list[str]:
    """Return a hash of each file that gives the labels, the schema, the worked examples or a system prompt."""
    options = {name: getattr(settings, name) for name in _PROMPTING_OPTIONS}
    return [file_hash(file) for file in input_files(options)]


def _rows_hash(rows: list[Row]) -> str:
    return digest([digest(row.content, row.fields) for row in rows])


def _with_paths(options: dict[str, Any], beside: Path) -> dict[str, Any]:
    """Return a copy of the options in which a file that lies beside the recipe is named by its path there."""
    paths = {name: find_beside(options[name], beside) for name in _PATH_OPTIONS if isinstance(options.get(name), str)}
    return options | paths
