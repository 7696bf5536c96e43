"""Run a recipe's stages in turn, each on the model that the one before left."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tiltyard
from tiltyard.core import ranks, safe_files
from tiltyard.core.console import say
from tiltyard.core.storage import locked, read_record, write_record
from tiltyard.core.yaml_files import read_yaml, with_changes
from tiltyard.methods.rl.config import load_config
from tiltyard.methods.rl.grpo import fit_config
from tiltyard.models.locate import locate
from tiltyard.recipes.gate import crown_if_proven, play_duel_stage
from tiltyard.recipes.ledger import Ledger, full_name
from tiltyard.recipes.plan import MODEL_KINDS, TRAINING_KINDS, Stage, plan
from tiltyard.recipes.settings import Recipe


@dataclass
class StageResult:
    """How one stage went. A check or a duel that has not `passed` stops the recipe."""

    name: str
    summary: str
    passed: bool = True


@dataclass
class RecipeResult:
    """How a recipe went, with a result for each stage that was reached."""

    out: Path
    model: str | None
    """What the last stage that ran left."""
    king: str | None = None
    passed: bool = True
    """False when a check or a duel stopped the recipe."""
    stages: list[StageResult] = field(default_factory=list)


def run(recipe: str | Path | Mapping[str, Any], changes: Iterable[str] = (), plan_only: bool = False) -> RecipeResult:
    """Run a YAML file or a dict of the same shape. Each of `changes` is `key=value`, as in `stages.0.sft.lr=1e-3`."""
    if isinstance(recipe, Mapping):
        contents = dict(recipe)
        where = "The recipe"
        beside = Path()
    else:
        contents = read_yaml(recipe)
        where = str(recipe)
        beside = Path(recipe).expanduser().parent
    parsed = Recipe.parse(with_changes(contents, changes), where)
    start, stages = plan(parsed, beside, where)
    out = parsed.out.expanduser().resolve()

    result = RecipeResult(out, start)
    if plan_only:
        for stage in stages:
            state = "finished" if stage.finished_file(out).exists() else "valid"
            result.stages.append(StageResult(stage.name, state))
        return result

    with locked(out):
        ranks.on_main(lambda: safe_files.require_free(out / "ledger.json", out / "stages" / "any"))
        Ledger.read(out).link(out)
        runner = _StageRunner(out, start=start or "", model=start or "")
        for stage in stages:
            stage_result = runner.run(stage)
            result.stages.append(stage_result)
            if not stage_result.passed:
                result.passed = False
                break
        result.model = runner.model
        if kings := Ledger.read(out).kings:
            result.king = full_name(kings[-1], out)
    return result


@dataclass
class _StageRunner:
    """Runs stages in order, and carries the model from each to the next."""

    out: Path
    start: str
    """The recipe's first model, which is the king until another wins. With `pretrain`, it is what that stage leaves."""
    model: str
    """The latest model."""
    exported_from: str = ""
    """What the last export was made from."""
    genesis: str = ""
    """The genesis of the last export."""

    def run(self, stage: Stage) -> StageResult:
        say(f"Stage {stage.name}")
        if stage.kind == "duel":  # It is never skipped, since its stored answers are scored again.
            event = play_duel_stage(stage, self.model, self.start, self.out)
            summaries = [event["summary"], *(guard["summary"] for guard in event["guards"])]
            return StageResult(stage.name, " ".join(summaries), passed=event["won"])

        folder = self.out / "stages" / stage.name
        finished_file = stage.finished_file(self.out)
        if ranks.on_main(finished_file.exists):
            say("It is finished, and is skipped.")
            record = read_record(finished_file)
            result = StageResult(stage.name, record["summary"])
            if stage.code_hash and record["code"] is None:  # Its code was not recorded. From here on, an edit is seen.
                write_record(finished_file, record | {"code": stage.code_hash})
        else:
            if stage.kind in TRAINING_KINDS:
                result = self._train(stage, folder)
            else:
                result = ranks.on_main(lambda: self._export_check_or_publish(stage, folder))
            if result.passed:
                ranks.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
                write_record(finished_file, {"summary": result.summary, "code": stage.code_hash})

        if stage.kind == "export":
            self.exported_from = self.model
            self.genesis = stage.options.get("genesis") or locate(self.model).weights.name
        if stage.kind in MODEL_KINDS:
            self.model = str(folder)
            self.start = self.start or self.model
        return result

    def _train(self, stage: Stage, folder: Path) -> StageResult:
        """Run a training stage. Every rank takes part."""
        if stage.kind == "grpo":
            sections = dict(stage.options)
            sections["model"] = (sections.get("model") or {}) | {"name": self.model}
            sections["trainer"] = (sections.get("trainer") or {}) | {"output_dir": folder}
            trained = fit_config(load_config(sections), stage.beside)
        elif stage.kind == "pretrain":
            trained = tiltyard.pretrain(out=folder, **stage.options)
        else:
            trained = getattr(tiltyard, stage.kind)(out=folder, model=self.model, **stage.options)
        summary = f"trained {trained.steps:,} steps, to a loss of {trained.loss:.4f}."
        if trained.duel:
            summary += f" In its closing duel, {trained.duel.summary}"
        if stage.crowns:
            event = crown_if_proven(stage, getattr(trained, "cascade", None), folder, self.out)
            return StageResult(stage.name, f"{summary} {event['summary']}", passed=event["won"])
        return StageResult(stage.name, summary)

    def _export_check_or_publish(self, stage: Stage, folder: Path) -> StageResult:
        """Run an `export`, `check` or `publish` stage. Only the main rank does."""
        if stage.kind == "export":
            exported = tiltyard.export(self.model, folder, **stage.options)
            return StageResult(stage.name, f"wrote {exported.out}")
        if stage.kind == "check":
            checked = tiltyard.check(self.model, stage.options.get("genesis") or self.genesis)
            first_problems = [problems[0] for problems in checked.problems.values() if problems]
            return StageResult(stage.name, "; ".join(first_problems) or "the export matches its genesis", checked.ok)
        is_export_of_folder = Path(self.model).name.startswith("export-") and Path(self.exported_from).is_dir()
        made_from = self.exported_from if is_export_of_folder else None
        return StageResult(stage.name, tiltyard.publish(self.model, made_from=made_from, **stage.options))
