"""Run a recipe's stages in turn, each on the model that the one before left."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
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
from tiltyard.recipes.gate import gate
from tiltyard.recipes.ledger import Ledger, full_name
from tiltyard.recipes.plan import TRAINING, Stage, plan
from tiltyard.recipes.settings import Recipe


@dataclass
class StageResult:
    name: str
    summary: str
    passed: bool = True


@dataclass
class RecipeResult:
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
        given, where, beside = dict(recipe), "The recipe", Path()
    else:
        given, where, beside = read_yaml(recipe), str(recipe), Path(recipe).expanduser().parent
    parsed = Recipe.parse(with_changes(given, changes), where)
    (start, stages), out = plan(parsed, beside, where), parsed.out.expanduser().resolve()
    result = RecipeResult(out, start)
    if plan_only:
        result.stages = [StageResult(one.name, "finished" if one.mark(out).exists() else "valid") for one in stages]
        return result
    with locked(out):
        ranks.on_main(lambda: safe_files.require_free(out / "ledger.json", out / "stages" / "any"))
        Ledger.read(out).link(out)
        chain = _Chain(out, start or "", start or "")
        for stage in stages:
            result.stages.append(chain.run(stage))
            if not result.stages[-1].passed:
                result.passed = False
                break
        result.model = chain.model
        result.king = next((full_name(name, out) for name in Ledger.read(out).kings[-1:]), None)
    return result


@dataclass
class _Chain:
    out: Path
    start: str
    model: str
    source: str = ""
    """What the last export was made from."""
    genesis: str = ""

    def run(self, stage: Stage) -> StageResult:
        say(f"Stage {stage.name}")
        if stage.kind == "duel":
            event = gate(stage, self.model, self.start, self.out)
            lines = [event["summary"], *(guard["summary"] for guard in event["guards"])]
            return StageResult(stage.name, " ".join(lines), event["won"])
        folder, mark = self.out / "stages" / stage.name, stage.mark(self.out)
        if ranks.on_main(mark.exists):
            say("It is finished, and is skipped.")
            found = StageResult(stage.name, (record := read_record(mark))["summary"])
            if stage.code and record["code"] is None:  # From here on, an edit is seen.
                write_record(mark, record | {"code": stage.code})
        else:
            work = partial(self._work, stage, folder)
            found = work() if stage.kind in TRAINING else ranks.on_main(work)
            if found.passed:
                ranks.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
                write_record(mark, {"summary": found.summary, "code": stage.code})
        if stage.kind == "export":
            self.source, self.genesis = self.model, stage.options.get("genesis") or locate(self.model).weights.name
        if stage.kind in (*TRAINING, "export"):
            self.model, self.start = str(folder), self.start or str(folder)
        return found

    def _work(self, stage: Stage, folder: Path) -> StageResult:
        options = stage.options
        if stage.kind == "export":
            return StageResult(stage.name, f"wrote {tiltyard.export(self.model, folder, **options).out}")
        if stage.kind == "check":
            checked = tiltyard.check(self.model, options.get("genesis") or self.genesis)
            faults = [problems[0] for problems in checked.problems.values() if problems]
            return StageResult(stage.name, "; ".join(faults) or "the export matches its genesis", checked.ok)
        if stage.kind == "publish":
            made_from = (
                self.source if Path(self.model).name.startswith("export-") and Path(self.source).is_dir() else None
            )
            return StageResult(stage.name, tiltyard.publish(self.model, made_from=made_from, **options))
        if stage.kind == "grpo":
            places: dict[str, Any] = {"model": {"name": self.model}, "trainer": {"output_dir": folder}}
            sections = options | {name: (options.get(name) or {}) | place for name, place in places.items()}
            trained = fit_config(load_config(sections), stage.beside)
        else:
            start = {} if stage.kind == "pretrain" else {"model": self.model}
            trained = getattr(tiltyard, stage.kind)(out=folder, **start, **options)
        verdict = f" Against its starting model, {trained.duel.summary}" if trained.duel else ""
        return StageResult(stage.name, f"trained {trained.steps:,} steps, to a loss of {trained.loss:.4f}.{verdict}")
