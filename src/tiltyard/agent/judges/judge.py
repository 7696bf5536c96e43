"""`agent judge`: the competition's checklist score for a finished duel, and the paired test of it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.gates.duel import task_of
from tiltyard.agent.judges.checklist_judge import SIDE_NAMES, ChecklistJudge, JudgeCase
from tiltyard.agent.profile import Profile
from tiltyard.agent.results import transcript
from tiltyard.agent.settings import JudgeSettings, TerminalSettings
from tiltyard.arena.duel import run_duel
from tiltyard.arena.scored import Scored
from tiltyard.arena.task import SIDES, Item, Outcome
from tiltyard.core import owned
from tiltyard.core.console import progress, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import json_lines, read_log, read_record, write_record, write_text
from tiltyard.generation.client import Client, Plan, Refused


@dataclass
class JudgeResult:
    """The competition's summary. Its two `turns` count samples, and a failed state has no scores."""

    state: str
    required_win_margin: float
    valid_turns: int
    total_turns: int
    scored_sample_count: int
    judge_errors: int
    out: Path
    summary: str = ""
    score_challenger: float | None = None
    score_king: float | None = None
    challenger_won: bool | None = None
    interval: tuple[float | None, float | None] = (None, None)
    by_judge: dict[str, dict[str, float]] | None = None
    fault_class: str | None = None
    fault_code: str | None = None
    fault_message: str | None = None
    retryable: bool | None = None

    def failed(self, code: str, message: str, fault: str = "PROVIDER_FAULT", retryable: bool = True) -> "JudgeResult":
        summary = f"failed ({code}): {message}" + " Repeat the command: only what failed is asked again." * retryable
        failed = replace(self, state="failed", summary=summary, retryable=retryable)
        return replace(failed, fault_class=fault, fault_code=code, fault_message=message)


def judge(**options: Any) -> JudgeResult | Plan:
    """Judge a duel's rollouts; with `dry_run`, list the calls instead. Options are `tiltyard agent judge`'s flags."""
    settings = JudgeSettings.parse(options)
    profile, run = settings.rules(), settings.run or _newest_run(settings.workspace / "eval-runs")
    request, valid = _read_run(run)
    played_duel = read_record(run / "duel.json") if (run / "duel.json").exists() else {}
    # The reference meets the terminal that the two sides met, unless a flag says otherwise.
    played = {name: value for name, value in request["settings"].items() if name in TerminalSettings.model_fields}
    settings = settings if settings.environment else JudgeSettings.parse(played | settings.given())
    cases, client = valid[: settings.limit], Client(settings, settings.workspace / "cache")
    examiner = ChecklistJudge(settings, profile, client)
    if settings.dry_run:
        return Plan.of(settings.judge_model, [planned for case in cases for planned in examiner.plan(case)])

    total, records = len(request["samples"]), []
    result = JudgeResult("succeeded", profile.duel.margin, len(valid), total, 0, 0, run / "judge")
    if not valid or len(valid) < profile.duel.valid_share * total - 1e-9:
        message = f"only {len(valid)} of {total} samples were played without error."
        result = result.failed("insufficient_valid_samples", message, "MINER_FAULT", retryable=False)
    else:
        try:
            with progress("judge", len(cases)) as advance:
                records = list(client.each(examiner.examine, cases, advance))
            result = _conclude(result, cases, records, played_duel | request, settings, profile)
        except Refused as error:
            result = result.failed("judge_provider_exhausted", str(error))
        say(client.spent())
    if result.state == "failed":  # An earlier verdict must not stand beside this failure.
        owned.remove(result.out / "duel.json", result.out / "report.html")
    write_text(result.out / "scoring-results.jsonl", json_lines(records))
    write_record(result.out / "verdict.json", asdict(result))
    return result


def _newest_run(folder: Path) -> Path:
    found = max(folder.glob("*/verdict.json"), key=lambda path: path.stat().st_mtime_ns, default=None)
    if not found:
        raise TiltyardError(f"{folder} holds no finished duel. Run `tiltyard agent duel`, or give --run.")
    say(f"Judging the newest duel, {found.parent}.")
    return found.parent


def _read_run(run: Path) -> tuple[dict[str, Any], list[JudgeCase]]:
    """The duel's request, and the samples that both sides played without an error."""
    if not all((run / name).exists() for name in ("request.json", "generated-samples.jsonl", "verdict.json")):
        raise TiltyardError(f"{run} holds no finished duel. Give the folder that `tiltyard agent duel` wrote.")
    request, cases = read_record(run / "request.json"), []
    try:
        if request["settings"]["skip_king"]:
            raise TiltyardError(f"The duel in {run} has no king to compare with. Play it without --skip-king.")
        rows = {row["sample_id"]: row for row in read_log(run / "generated-samples.jsonl")}
        for sample in map(Sample.restore, request["samples"]):
            if not (row := rows[sample.id])["king_error"] and not row["chal_error"]:
                turns = {side: row[f"{name}_turns"][len(sample.messages) :] for side, name in SIDE_NAMES.items()}
                cases.append(JudgeCase(sample, request["settings"]["turns"], turns))
    except (KeyError, TypeError) as error:
        raise TiltyardError(f"The duel in {run} is damaged: it lacks {error}. Play it again.") from error
    return request, cases


def _conclude(
    result: JudgeResult,
    cases: list[JudgeCase],
    records: list[dict[str, Any]],
    played: dict[str, Any],
    settings: JudgeSettings,
    profile: Profile,
) -> JudgeResult:
    errors = [record["error"] for record in records if not record["scored"]]
    result = replace(result, scored_sample_count=len(cases) - len(errors), judge_errors=len(errors))
    if result.scored_sample_count < max(1, profile.judge.scored_share * len(cases) - 1e-9):
        message = f"{len(errors)} of {len(cases)} samples could not be scored (first: {errors[0]})."
        return result.failed("scoring_invalid", message)
    items = [Item(case.sample.id, case.sample.instance_id, task_of(case.sample)) for case in cases]
    outcomes = {
        side: [
            Outcome(case.sample.id, record[f"{side}_score"], transcript(case.turns[side]))
            for case, record in zip(cases, records, strict=True)
        ]
        for side in SIDES
    }
    task, margin = Scored("checklist score", played, items, outcomes), profile.duel.margin
    paired = run_duel(task, result.out, settings, margin, refresh=True)
    won, scores = paired.difference >= margin - 1e-9, {"challenger": paired.challenger, "previous_king": paired.king}
    summary = (
        f"By the competition's rule the challenger {'wins' if won else 'loses'}.\nThe paired test says {paired.summary}"
    )
    result = replace(result, score_challenger=paired.challenger, score_king=paired.king, challenger_won=won)
    return replace(result, interval=paired.interval, by_judge={settings.judge_model: scores}, summary=summary)
