"""The commands that train a coding agent and put it through its gates."""

from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import App

from tiltyard import agent
from tiltyard.agent import settings as options
from tiltyard.cli.export import show_check, show_export
from tiltyard.cli.judge import show_plan
from tiltyard.cli.output import FLAGS, NOT_WON, Json, given, show, show_training
from tiltyard.core.console import counted

_SHOWN_FAILURES = 8
_SHOWN_CHARS = 140
app = App(name="agent", help="Train a coding agent on recorded trajectories, and put it through its gates.")


@app.command(name="import", sort_key=0)
def import_traces(*, settings: Annotated[options.ImportSettings, FLAGS], json: Json = False) -> None:
    """Convert mini-swe-agent files, SWE-agent files or tool-call logs to the data set's layout."""
    result = agent.import_traces(**given(settings))
    show(result, json, [f"Wrote {counted(result.rows, 'row')}, with {result.turns:,} turns, to {result.out}."])


@app.command(sort_key=1)
def pack(*, settings: Annotated[options.PackSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Pack recorded turns as rows for sft."""
    _show_pack(agent.pack(**given(settings)), json)


@app.command(sort_key=2)
def chain_pack(*, settings: Annotated[options.ChainPackSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Pack rows that edit, submit, are turned down, edit and submit again."""
    _show_pack(agent.chain_pack(**given(settings)), json)


@app.command(sort_key=3)
def chain_gold(*, settings: Annotated[options.ChainGoldSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Pack whole conversations that pass the chain's rules."""
    _show_pack(agent.chain_gold(**given(settings)), json)


@app.command(sort_key=4)
def dpo_pack(*, settings: Annotated[options.DpoPackSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Pack pairs that prefer an edit to an empty submit."""
    _show_pack(agent.dpo_pack(**given(settings)), json)


@app.command(sort_key=5)
def inspect(*, settings: Annotated[options.InspectSettings, FLAGS], json: Json = False) -> None:
    """Show a pack's first rows: their markers, reasoning and commands."""
    result = agent.inspect(**given(settings))
    lines = [f"n={result.rows} showing {len(result.shown)}"]
    for row in result.shown:
        labels = f"kind={row['kind']} phase={row['phase']} rewrite={row['rewrite_mode']}"
        lines += ["", f"{row['sample_id']} {labels} marker={row['submit_marker']!r}"]
        lines.append(f"  think_closed={row['think_closed']} bash={row['bash'][:_SHOWN_CHARS]!r}")
        if row["kind"] == "submit":
            lines.append(f"  submit={row['submit_command']!r} marker_in_bash={row['marker_in_bash']}")
    show(result, json, lines)


@app.command(sort_key=6)
def sft(*, settings: Annotated[options.SftSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Fine-tune genesis on a pack."""
    show_training(agent.sft(**given(settings)), json)


@app.command(sort_key=7)
def rl(*, settings: Annotated[options.RlSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train the SFT export by GRPO, on single turns rewarded by rules, or on --tasks rewarded by their tests."""
    show_training(agent.rl(**given(settings)), json)


@app.command(sort_key=8)
def dpo(*, settings: Annotated[options.DpoSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Train on the pairs of dpo-pack."""
    show_training(agent.dpo(**given(settings)), json)


@app.command(sort_key=9)
def export(*, settings: Annotated[options.ExportSettings | None, FLAGS] = None, json: Json = False) -> None:
    """Merge an adapter, keeping genesis's metadata byte for byte."""
    show_export(agent.export(**given(settings)), json)


@app.command(sort_key=10)
def check(*, settings: Annotated[options.CheckSettings, FLAGS], json: Json = False) -> int:
    """Check an export against genesis and the profile's upload rules. Exits 0 if it passes, else 1."""
    return show_check(agent.check(**given(settings)), json)


@app.command(sort_key=11)
def policy(*, settings: Annotated[options.PolicySettings | None, FLAGS] = None, json: Json = False) -> int:
    """Test that the next command is an edit where an empty submit tempts. Exits 0 for go, else 2."""
    result = agent.policy(**given(settings))
    lines = [
        f"FAIL {failure.sample_id}: {failure.rule} {failure.command[:_SHOWN_CHARS]!r}"
        for failure in result.failures[:_SHOWN_FAILURES]
    ]
    if len(result.failures) > _SHOWN_FAILURES:
        lines.append(f"and {len(result.failures) - _SHOWN_FAILURES} more.")
    verdict = "go" if result.go else "no-go"
    lines.append(
        f"{verdict}: it edits in {result.edits.passed} of {result.edits.total} prefixes that call for an edit "
        f"({result.on_the_file} on the file asked for), "
        f"and submits in {result.submits.passed} of {result.submits.total} that call for a submit."
    )
    return _show_gate(result, json, lines)


@app.command(sort_key=12)
def chain(*, settings: Annotated[options.ChainSettings | None, FLAGS] = None, json: Json = False) -> int:
    """Ask for an edit, reject the first submit, and apply the chain's rules. Exits 0 for go, else 2."""
    result = agent.chain(**given(settings))
    verdict = "go" if result.go else "no-go"
    summary = f"{verdict}: {result.passed} of {counted(len(result.samples), 'sample')} passed."
    return _show_gate(result, json, [*_chain_lines(result.samples), summary])


@app.command(sort_key=13)
def duel(*, settings: Annotated[options.DuelSettings | None, FLAGS] = None, json: Json = False) -> int:
    """Play a challenger against the king on held-out prefixes. Exits 0 for go, else 2."""
    result = agent.duel(**given(settings))
    return _show_gate(result, json, [result.summary])


@app.command(sort_key=14)
def judge(*, settings: Annotated[options.JudgeSettings | None, FLAGS] = None, json: Json = False) -> int:
    """Score a finished duel by checklist. Exits 0 if it could be scored, whoever won, else 2."""
    result = agent.judge(**given(settings))
    if settings and settings.dry_run:
        return show_plan(result, json)
    show(result, json, [result.summary, f"Results: {result.out}"])
    return 0 if result.state == "succeeded" else NOT_WON


def _show_pack(result: Any, as_json: bool) -> None:
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in result.kinds.items())
    show(result, as_json, [f"Wrote {counted(result.rows, 'row')} to {result.out}: {kinds}."])


def _show_gate(result: Any, as_json: bool, lines: list[str]) -> int:
    """Print a gate's result, and return its exit status."""
    show(result, as_json, [*lines, f"Results: {result.out}"])
    return 0 if result.go else NOT_WON


def _chain_lines(samples: list[Any]) -> Iterator[str]:
    for sample in samples:
        status = "ok" if sample.passed else "FAIL"
        yield f"{status:5}{sample.sample_id}"
        for failure in sample.failures:
            yield f"       {failure.rule}, turn {failure.turn}: {failure.reason}"
