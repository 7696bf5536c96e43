"""`agent judge`: the competition's checklist score for a finished duel, and the paired test of it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.gates.duel import ERROR_KEYS, SIDE_NAMES
from tiltyard.agent.judges.checklist_judge import ChecklistJudge, JudgeCase
from tiltyard.agent.profile import EPSILON, Profile
from tiltyard.agent.results import competition_transcript
from tiltyard.agent.settings import JudgeSettings, TerminalSettings
from tiltyard.arena.duel import run_duel
from tiltyard.arena.prescored import PrescoredTask
from tiltyard.arena.task import SIDES, Item, Outcome
from tiltyard.contestants.endpoints.judge_client import EndpointUnavailable, JudgeClient, Plan
from tiltyard.core import safe_files
from tiltyard.core.console import progress, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import json_lines, read_log, read_record, write_record, write_text


@dataclass
class JudgeResult:
    """The competition's summary of a judged duel, with the competition's names for its fields.

    `valid_turns` and `total_turns` count samples. A result whose `state` is "failed" has no scores.
    """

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
        """Return this result in the failed state, with the competition's code and class for the fault."""
        summary = f"failed ({code}): {message}"
        if retryable:
            summary += " Repeat the command: only what failed is asked again."
        return replace(
            self,
            state="failed",
            summary=summary,
            fault_class=fault,
            fault_code=code,
            fault_message=message,
            retryable=retryable,
        )


def judge(**options: Any) -> JudgeResult | Plan:
    """Judge a duel's rollouts; with `dry_run`, list the calls instead. Options are `tiltyard agent judge`'s flags."""
    settings = JudgeSettings.parse(options)
    profile = settings.load_profile()
    run = settings.run or _newest_duel(settings.workspace / "eval-runs")
    request, valid_cases = _read_duel(run)
    duel_record = read_record(run / "duel.json") if (run / "duel.json").exists() else {}
    if not settings.environment:
        # The reference meets the terminal that the two sides met, unless a flag says otherwise.
        terminal = {name: value for name, value in request["settings"].items() if name in TerminalSettings.model_fields}
        settings = JudgeSettings.parse(terminal | settings.given())
    cases = valid_cases[: settings.limit]
    client = JudgeClient(settings, settings.workspace / "cache")
    checklist_judge = ChecklistJudge(settings, profile, client)
    if settings.dry_run:
        return Plan.of(settings.judge_model, [planned for case in cases for planned in checklist_judge.plan(case)])

    total = len(request["samples"])
    result = JudgeResult(
        state="succeeded",
        required_win_margin=profile.duel.margin,
        valid_turns=len(valid_cases),
        total_turns=total,
        scored_sample_count=0,
        judge_errors=0,
        out=run / "judge",
    )
    records = []
    if not valid_cases or len(valid_cases) < profile.duel.valid_share * total - EPSILON:
        message = f"only {len(valid_cases)} of {total} samples were played without error."
        result = result.failed("insufficient_valid_samples", message, fault="MINER_FAULT", retryable=False)
    else:
        try:
            with progress("judge", len(cases)) as advance:
                records = list(client.each(checklist_judge.score, cases, advance))
            result = _compare_sides(result, cases, records, duel_record | request, settings, profile)
        except EndpointUnavailable as error:
            result = result.failed("judge_provider_exhausted", str(error))
        say(client.spent())

    if result.state == "failed":  # An earlier verdict must not stand beside this failure.
        safe_files.remove(result.out / "duel.json", result.out / "report.html")
    write_text(result.out / "scoring-results.jsonl", json_lines(records))
    write_record(result.out / "verdict.json", asdict(result))
    return result


def _newest_duel(folder: Path) -> Path:
    verdict = max(folder.glob("*/verdict.json"), key=lambda path: path.stat().st_mtime_ns, default=None)
    if not verdict:
        raise TiltyardError(f"{folder} holds no finished duel. Run `tiltyard agent duel`, or give --run.")
    say(f"Judging the newest duel, {verdict.parent}.")
    return verdict.parent


def _read_duel(run: Path) -> tuple[dict[str, Any], list[JudgeCase]]:
    """Return a duel's `request.json`, and the samples that both sides played without an error."""
    if not all((run / name).exists() for name in ("request.json", "generated-samples.jsonl", "verdict.json")):
        raise TiltyardError(f"{run} holds no finished duel. Give the folder that `tiltyard agent duel` wrote.")
    request = read_record(run / "request.json")
    cases = []
    try:
        if request["settings"]["skip_king"]:
            raise TiltyardError(f"The duel in {run} has no king to compare with. Play it without --skip-king.")
        rows = {row["sample_id"]: row for row in read_log(run / "generated-samples.jsonl")}
        for sample in map(Sample.restore, request["samples"]):
            row = rows[sample.id]
            if not any(row[key] for key in ERROR_KEYS.values()):
                rollouts = {side: row[f"{name}_turns"][len(sample.messages) :] for side, name in SIDE_NAMES.items()}
                cases.append(JudgeCase(sample, request["settings"]["turns"], rollouts))
    except (KeyError, TypeError) as error:
        raise TiltyardError(f"The duel in {run} is damaged: it lacks {error}. Play it again.") from error
    return request, cases


def _compare_sides(
    result: JudgeResult,
    cases: list[JudgeCase],
    records: list[dict[str, Any]],
    duel_record: dict[str, Any],
    settings: JudgeSettings,
    profile: Profile,
) -> JudgeResult:
    """Return the result with both sides' scores and the paired test, or failed if too few samples were scored."""
    errors = [record["error"] for record in records if not record["scored"]]
    result = replace(result, scored_sample_count=len(cases) - len(errors), judge_errors=len(errors))
    if result.scored_sample_count < max(1, profile.judge.scored_share * len(cases) - EPSILON):
        message = f"{len(errors)} of {len(cases)} samples could not be scored (first: {errors[0]})."
        return result.failed("scoring_invalid", message)

    items = [Item(case.sample.id, case.sample.instance_id, case.sample.task) for case in cases]
    outcomes = {}
    for side in SIDES:
        outcomes[side] = [
            Outcome(case.sample.id, record[f"{side}_score"], competition_transcript(case.rollouts[side]))
            for case, record in zip(cases, records, strict=True)
        ]
    task = PrescoredTask("checklist score", duel_record, items, outcomes)
    paired = run_duel(task, result.out, settings, profile.duel.margin, refresh=True)
    won = paired.difference >= profile.duel.margin - EPSILON and all(check.passed for check in paired.checks)
    headline = f"By the competition's rule the challenger {'wins' if won else 'loses'}."
    return replace(
        result,
        summary=f"{headline}\nThe paired test says {paired.summary}",
        score_challenger=paired.challenger,
        score_king=paired.king,
        challenger_won=won,
        interval=paired.interval,
        by_judge={settings.judge_model: {"challenger": paired.challenger, "previous_king": paired.king}},
    )
