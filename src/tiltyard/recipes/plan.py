"""Check a whole recipe, its data included, and give each stage a folder named after all that decides its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiltyard.arena.settings import DuelSettings, ScoreSettings
from tiltyard.arena.sides import find_metric
from tiltyard.arena.text import build_setup
from tiltyard.contestants.resolve import kind_of
from tiltyard.core.errors import TiltyardError, require, suggest
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.inputs import input_files
from tiltyard.core.migrations.hashes import stage_settings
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
from tiltyard.environments.factory import Environments
from tiltyard.exporting.settings import ExportSettings
from tiltyard.methods.preference.settings import DpoSettings, KtoSettings
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.grpo import check_config
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models.locate import is_image_text_model, locate
from tiltyard.recipes.settings import CheckSettings, Guard, PublishSettings, Recipe
from tiltyard.scoring.scorer import usable_rows
from tiltyard.training.settings import RESUMABLE

TRAINING = ("pretrain", "sft", "dpo", "kto", "grpo")
_OF_SIDES = ("labels", "schema", "shots_data", "king_system", "challenger_system")
_PATHS = ("data", "eval_data", "config", "tokenizer", "chat_template", "genesis", "king", *_OF_SIDES[:3])
_FILLED_IN = ("model", "out", "adapter", "challenger", "path", "overwrite")
# Inputs count by their contents, and these by nothing.
_NO_EFFECT = {*RESUMABLE, "data", "eval_data", "chat_template"} - {"epochs", "max_steps", "push_to_hub", "public"}


@dataclass
class Stage:
    kind: str
    options: dict[str, Any]
    beside: Path
    guards: list[tuple[float, dict[str, Any]]] = field(default_factory=list)
    """A duel's: each tolerance, with the settings of the duel that measures it."""
    name: str = ""
    items: str = ""
    """A hash of a duel's rows."""
    code: str = ""
    """A hash of the user's code that it trains or scores with, beyond what its name is made of."""
    accepts_images: bool = False
    """Whether its model takes images."""

    def mark(self, out: Path) -> Path:
        """Hidden, since an export may hold only a model's files. Inside the stage's folder, so that it goes with it."""
        return out / "stages" / self.name / ".finished.json"


def plan(recipe: Recipe, beside: Path, where: str) -> tuple[str | None, list[Stage]]:
    """(the starting model, the stages)."""
    start = locate(find_beside(str(recipe.model), beside)) if recipe.model else None
    key, stages = start.fingerprint if start else "", list[Stage]()
    for number, ((kind, given),) in enumerate((entry.items() for entry in recipe.stages), 1):
        stage = Stage(
            kind, _with_paths(given, beside), beside, accepts_images=bool(start and is_image_text_model(start))
        )
        try:
            _check_place(stage, [before.kind for before in stages], start is not None)
            own = digest(key, kind, _CHECKS[kind](stage))
        except TiltyardError as error:
            raise TiltyardError(f"{where}, stage {number} ({kind}): {error}") from error
        stage.name = f"{kind}-{own[:8]}"
        # Code is no part of the first name, so that it may be mended while the stage is unfinished. A stage that
        # finished with other code gives way to a new one.
        mark, coded = stage.mark(recipe.out), digest(own, stage.code)
        edited = mark.exists() and read_record(mark)["code"] not in (None, stage.code)
        if edited or (recipe.out / "stages" / f"{kind}-{coded[:8]}").exists():
            own, stage.name = coded, f"{kind}-{coded[:8]}"
        key = own if kind in (*TRAINING, "export") else key
        stages.append(stage)
    return start.name if start else None, stages


def _check_place(stage: Stage, before: list[str], has_model: bool) -> None:
    if stage.kind not in _CHECKS:
        raise TiltyardError(f"there is no such stage. {suggest(stage.kind, _CHECKS)}")
    for name in _FILLED_IN if stage.kind != "grpo" else ():
        if name in stage.options:
            raise TiltyardError(f"the recipe fills in {name!r}. Remove it.")
    if stage.kind == "pretrain" and (before or has_model):
        raise TiltyardError("pretrain starts from nothing. Put it first, in a recipe with no `model`.")
    if stage.kind != "pretrain" and not (before or has_model):
        raise TiltyardError("there is no model to start from. Give `model` at the top of the recipe.")
    made = [kind for kind in before if kind in (*TRAINING, "export")]
    if stage.kind == "check" and made[-1:] != ["export"]:
        raise TiltyardError("check reads an export. Put an export stage before it.")
    if stage.kind == "duel" and "king" not in stage.options and sum(kind in TRAINING for kind in made) < 2 - has_model:
        raise TiltyardError("the model would duel itself. Train it in an earlier stage, or name a `king`.")


def _pretrain(stage: Stage) -> Any:
    settings = PretrainSettings.parse(stage.options | {"out": "."})
    sources = [str(source) for source in (settings.data, settings.eval_data, settings.config) if source]
    return _effective(settings), [[file_hash(file) for file in find_files(source)] or source for source in sources]


def _tune(stage: Stage) -> Any:
    kind = {"sft": FinetuneSettings, "dpo": DpoSettings, "kto": KtoSettings}[stage.kind]
    settings = kind.parse(stage.options | {"model": "", "out": "."})
    sets = [read_rows(settings.data, settings, ReadReport(), accepts_images=stage.accepts_images)]
    sets += (
        [read_rows(settings.eval_data, for_eval(settings), ReadReport(), accepts_images=stage.accepts_images)]
        if settings.eval_data
        else []
    )
    for row in (row for rows in sets for row in rows if stage.kind != "sft"):
        (require_pair if stage.kind == "dpo" else require_mark)(row)
    metric = find_metric(settings)
    played = Environments(settings).identity
    named, unnamed = stage_settings(stage.kind, _effective(settings))
    stage.code = metric.code + unnamed + "".join(played)
    if settings.holdout != 0 and not played:
        usable_rows(sets[-1], metric, ReadReport())
    template = read_override(settings.chat_template)
    return named, list(map(_contents, sets)), template, metric.identity, *_files_of_sides(settings)


def _grpo(stage: Stage) -> Any:
    """Sections given in the recipe go on top of those in its `config` file."""
    sections: dict[str, Any] = {}
    if path := stage.options.pop("config", None):
        sections, stage.beside = read_yaml(path), Path(path).parent
    for name, section in stage.options.items():
        sections[name] = (sections.get(name) or {}) | section if isinstance(section, dict) else section
    stage.options = sections
    config = load_config(sections, ["model.name=start", "trainer.output_dir=."])
    data = config.data.model_dump(mode="json", exclude={"provider", "chat_template"}, exclude_defaults=True)
    rows, stage.code = check_config(config, stage.beside)
    return _effective(config), data, _contents(rows), read_override(config.data.chat_template)


def _export(stage: Stage) -> Any:
    settings = ExportSettings.parse(stage.options | {"adapter": "", "out": "."})
    if settings.gguf or settings.gguf_type:
        require("gguf", "gguf")
    return _effective(settings), settings.genesis and locate(settings.genesis).fingerprint


def _check(stage: Stage) -> Any:
    genesis = CheckSettings.parse(stage.options).genesis
    return genesis and locate(genesis).fingerprint


def _duel(stage: Stage) -> Any:
    guards = stage.options.pop("guards", None) or []
    if not isinstance(guards, list) or not all(isinstance(guard, dict) for guard in guards):
        raise TiltyardError("guards must be a list, each with `data` and `tolerance`.")
    for number, given in enumerate(guards, 1):
        options = _with_paths(given, stage.beside)
        limit = Guard.parse({key: options.pop(key) for key in ["tolerance"] if key in options}, f"guard {number}")
        stage.guards.append((limit.tolerance, options))
    found = []
    for tolerance, options in [(0.0, stage.options), *stage.guards]:
        settings = DuelSettings.parse({"challenger": "", "king": "", "out": "."} | options)
        table = build_setup(settings.model_copy(update={"limit": None}), stage.accepts_images)[0]
        metric, rows = table.scorer, _contents(table.rows)
        stage.items = stage.items or rows
        named = settings.king and kind_of(settings.king) != "endpoint"
        king = named and table.open_side("king", settings.king).contestant.identity
        template = read_override(settings.chat_template)
        found.append(
            (
                tolerance,
                _effective(settings),
                metric.identity,
                king,
                template,
                *_files_of_sides(settings),
                *table.environments.identity,
                rows,
            )
        )
    return found


_CHECKS: dict[str, Callable[[Stage], Any]] = {
    "pretrain": _pretrain,
    "sft": _tune,
    "dpo": _tune,
    "kto": _tune,
    "grpo": _grpo,
    "export": _export,
    "check": _check,
    "duel": _duel,
    "publish": lambda stage: _effective(PublishSettings.parse(stage.options)),
}


def _effective(settings: Settings) -> dict[str, Any]:
    """Defaults are left out, so that a release with a new setting still finds the stages that are finished."""
    unset = {name for name, value in settings if value is None and type(settings).model_fields[name].default is None}
    # `exclude_defaults` passes over a field that has a serializer.
    unset |= {name for name in ("tools", "environment_kwargs") if not getattr(settings, name, None)}
    return settings.model_dump(mode="json", exclude=_NO_EFFECT | unset, exclude_defaults=True)


def _files_of_sides(settings: ScoreSettings) -> list[str]:
    """Hashes of the labels, the schema, the examples and the prompts that are given as files."""
    return [file_hash(file) for file in input_files({key: getattr(settings, key) for key in _OF_SIDES})]


def _contents(rows: list[Row]) -> str:
    return digest([digest(row.content, row.fields) for row in rows])


def _with_paths(options: dict[str, Any], beside: Path) -> dict[str, Any]:
    return options | {key: find_beside(options[key], beside) for key in _PATHS if isinstance(options.get(key), str)}
