"""`auto`: from a file to the cheapest model that is not clearly behind, and then to that model's one duel.

`lineup.py` says which candidates there are, `race.py` trains them, and `comparison.py` chooses among them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltyard.arena.proof import Proof
from tiltyard.arena.result import DuelResult
from tiltyard.arena.statistics.paired import FEWEST_ITEMS, Verdict
from tiltyard.arena.task import Outcome
from tiltyard.core.console import counted, say
from tiltyard.core.filenames import AGREEMENT, CANDIDATES, CASCADE, CASCADE_ITEMS, DOUBTED_LABELS, ENCODER_PART, RACE
from tiltyard.core.storage import read_log
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.methods.finetune import RESUMABLE_KEYS, closing_duel, run_facts
from tiltyard.methods.prepare import Prepared, prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.models.locate import is_ngram_model, locate
from tiltyard.report.page import write_report
from tiltyard.report.wording import metric_words, score_words
from tiltyard.search.comparison import score_with_interval
from tiltyard.search.lineup import first_model
from tiltyard.search.ngram_candidates import save_constant
from tiltyard.search.race import Race
from tiltyard.search.record import Search, require_one_real_process
from tiltyard.search.settings import AutoSettings
from tiltyard.search.winners_threshold import prove_winner
from tiltyard.training.job import HELD_OUT_FILES
from tiltyard.training.run import open_run

_CONSTANT = "constant"
_FILES = (
    RACE,
    AGREEMENT,
    CASCADE,
    CASCADE_ITEMS,
    DOUBTED_LABELS,
    ENCODER_PART,
    f"{CANDIDATES}/*/config.json",
    *HELD_OUT_FILES,
)


@dataclass
class AutoResult:
    """The winner of a race, and how it did on the held-out rows."""

    out: Path
    """The run's folder, which holds the winner as an ordinary model."""
    winner: str
    """The winner's name, which is that of its folder in `candidates`."""
    model: str
    """What kind of model it is, in words."""
    candidates: list[dict[str, Any]]
    """Each candidate that was tried, with its `score` on validation rows, its `seconds_per_item` and its `bytes`."""
    metric: str
    score: float | None = None
    """On the held-out rows, if there were any."""
    interval: tuple[float, float] | None = None
    """The 95% interval of that score."""
    summary: str = ""
    """A sentence that says how good the winner is."""
    verdict: Verdict | None = None
    """Only a duel against the user's own king gives one."""
    duel: DuelResult | None = None
    """The duel against that king or, with none, against the cheapest candidate."""
    cascade: Proof | None = None
    """With --tolerance, the confidence from which the winner can answer in place of the king, or of a logged model."""


def auto(data: Any, out: str | Path, **options: Any) -> AutoResult:
    """Race models on `data` from the cheapest up, and keep the winner. Options are `tiltyard auto`'s flags."""
    data = list(data) if isinstance(data, Iterator) else data  # The rows are read twice.
    settings = AutoSettings.parse({"data": data, "out": out, **options})
    require_one_real_process("auto")
    named_model = str(settings.model) if settings.model else None
    prepared = _prepare(settings, named_model)
    if settings.king:
        closing_duel(prepared)  # A fault in the king shows before any time is spent.

    hashes = prepared.hashes | ({"model": locate(named_model).fingerprint} if named_model else {})
    recorded = settings.changed(task=prepared.settings.task, frozen=prepared.settings.frozen)
    may_change = [*RESUMABLE_KEYS, "minutes"]
    with open_run(settings.out, "auto", recorded, hashes, may_change, settings.overwrite, _FILES) as run:
        facts = run_facts(prepared) | {"rows": len(prepared.train) + len(prepared.calibration)}
        run.update(**facts, metric=prepared.scorer.name, racing=True, skipped=[])
        run.update(verdict=None, agreement=None, cascade=None)  # They may be about an earlier winner.
        search = Search.open(run.path / RACE, settings.minutes, recorded, hashes, may_change, overwrite=False)
        race = Race(prepared, named_model, run, search)
        try:
            race.run_candidates()
        except KeyboardInterrupt:
            if run.record.get("winner"):
                flags = ", without --overwrite," if settings.overwrite else ""
                say(f"{run.path} holds the best so far, {_winner(race)['title']}. Repeat the command{flags} to go on.")
                write_report(run.path)
            raise
        result = _meet_holdout(race)
        run.update(racing=False, verdict=result.verdict, summary=result.summary)
        write_report(run.path)
        return result


def _prepare(settings: AutoSettings, named_model: str | None) -> Prepared:
    """Read and split the rows as `sft` would, so that the fine-tuned candidate is the model that `sft` trains."""
    given = {name: value for name, value in settings.given().items() if name != "minutes"}
    sft_settings = FinetuneSettings.parse(given | {"model": ""})
    sft_settings = sft_settings.changed(model=first_model(sft_settings, named_model))
    return prepare(sft_settings, encode_answer_row, may_freeze=True)


def _winner(race: Race) -> dict[str, Any]:
    return next(trial for trial in race.search.finished if trial["name"] == race.run.record["winner"])


def _meet_holdout(race: Race) -> AutoResult:
    """Duel the winner on the held-out rows, which no other candidate has met and on which nothing was chosen."""
    data = race.data
    winner = _winner(race)
    result = AutoResult(race.run.path, winner["name"], winner["title"], race.search.trials, data.scorer.name)
    king, king_title = _king(race)
    race.run.update(king_title=king_title)
    # A race that goes on with more time may find another winner, and that is another chance of a lucky `go`.
    duelled = list(dict.fromkeys([*race.search.record.get("duelled", ()), winner["name"]]))
    race.search.update(duelled=duelled)
    tries = duelled.index(winner["name"]) + 1
    duel_with_king = closing_duel(replace(data, settings=data.settings.changed(king=king)))
    duel = duel_with_king(race.run, tries if tries > 1 else None)
    if duel is None:
        return result

    clusters = {item["id"]: item["cluster"] for item in read_log(duel.out / "items.jsonl")}
    outcomes = [Outcome(**outcome) for outcome in read_log(duel.out / "challenger.jsonl")]
    score, (low, high) = score_with_interval(outcomes, race.validation.scorer, [clusters[one.id] for one in outcomes])

    def words(value: float) -> str:
        return score_words(duel.metric, value)

    has_interval = duel.n >= FEWEST_ITEMS
    spread = f"95% interval {words(low)} to {words(high)}" if has_interval else "too few items for an interval"
    summary = (
        f"On {counted(duel.n, 'held-out item')}, {metric_words(duel.metric)} is {words(score)} "
        f"({spread}), against {words(duel.king)} for {king_title}."
    )
    result = replace(result, score=score, interval=(low, high) if has_interval else None, summary=summary, duel=duel)
    verdict = duel.verdict if data.settings.king else None
    return replace(result, verdict=verdict, cascade=prove_winner(data, race.run, duel))


def _king(race: Race) -> tuple[str | Path | None, str]:
    """Return the king, and what to call it. Unless the user named one, it is the cheapest model that there is.

    None leaves the choice to the closing duel, which takes the starting model.
    """
    data = race.data
    if data.settings.king or not data.held_out:
        return data.settings.king, "the king"
    if not is_ngram_model(data.start):
        return None, "a list of the training names" if data.head else "the untrained model with worked examples"
    if _winner(race)["kind"] != "n-grams":
        return race.folder_of(race.ngrams["name"]), race.ngrams["title"]
    save_constant(race.validation, race.folder_of(_CONSTANT))
    return race.folder_of(_CONSTANT), "giving every text the same answer"
