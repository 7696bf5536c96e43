"""The race of `auto`: train each candidate that is worth its time, and keep the best so far in the run's folder."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tiltyard.contestants.frozen_encoder import FrozenEncoder
from tiltyard.contestants.ngram_model import NgramModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import safe_files
from tiltyard.core.console import say, silenced, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CANDIDATES, DOUBTED_LABELS, present
from tiltyard.core.storage import write_bytes
from tiltyard.methods.prepare import Prepared
from tiltyard.models.locate import is_ngram_model, locate
from tiltyard.report.wording import milliseconds, score_words
from tiltyard.search import ngram_candidates, pretrained_candidates
from tiltyard.search.comparison import Measurement, choose_winner, is_behind, score_with_interval
from tiltyard.search.lineup import NGRAMS, NGRAMS_OF_A_SAMPLE, Candidate, pretrained_lineup, small_encoder_for
from tiltyard.search.model_files import copy_model, model_bytes
from tiltyard.search.record import Search
from tiltyard.search.skipping import why_hopeless, why_too_slow
from tiltyard.search.timing import seconds_per_row
from tiltyard.search.validation import Predictions, Validation
from tiltyard.training.learner import Diverged
from tiltyard.training.run import Run

# A large encoder has no head start on the small one, so it does not compete after a smaller share of its steps.
_LEAST_SHARE_OF_LARGE = 0.5


class Race:
    """A race in a run's folder. A candidate that has ended is a trial of `search`, and is never trained again."""

    def __init__(self, data: Prepared, named_model: str | None, run: Run, search: Search) -> None:
        self.data = data
        self.named_model = named_model
        self.run = run
        self.search = search
        self.validation = Validation(data)
        self.skipped: list[dict[str, str]] = []
        self._measurements: dict[str, Measurement] = {}
        self._seconds_per_row: dict[str, float] = {}
        self._features: dict[str, Tensor | None] = {}

    def folder_of(self, name: str) -> Path:
        """Return a candidate's folder."""
        return self.run.path / CANDIDATES / name

    @property
    def ngrams(self) -> dict[str, Any]:
        """The trial of the n-grams that were fitted to the most rows."""
        return [trial for trial in self.search.finished if trial["kind"] == "n-grams"][-1]

    def run_candidates(self) -> None:
        """Try each candidate in turn."""
        if any(not Predictions.are_in(self.folder_of(trial["name"])) for trial in self.search.finished):
            say(f"Some of the folders in {self.run.path / CANDIDATES} are gone, so the race starts again.")
            safe_files.remove(self.run.path / CANDIDATES)
            self.search.update(trials=[])
            self.run.update(winner=None)
        say(f"Racing for up to {self.search.minutes:g} minutes. Scores are on validation rows.")
        for candidate in self._lineup():
            trial = next((trial for trial in self.search.trials if trial["name"] == candidate.name), None)
            trial = trial or self._try(candidate)
            if trial:
                self._keep_best(including=trial)
                say(self._line(trial))
        self.run.update(skipped=self.skipped)
        # A frozen encoder has judged every training row without learning from it, whichever candidate wins.
        if doubted := present(self.folder_of("frozen"), [DOUBTED_LABELS]):
            write_bytes(self.run.path / DOUBTED_LABELS, doubted[0].read_bytes())

    def _lineup(self) -> Iterator[Candidate]:
        """Yield the candidates. Nothing is downloaded before the n-grams have been saved."""
        model = self.named_model or self.data.start.name
        if is_ngram_model(self.data.start):
            if self.validation.quick_share < 1:
                yield NGRAMS_OF_A_SAMPLE
            yield NGRAMS
            if reason := why_hopeless(None, self.search, self.validation):
                self._skip("pretrained encoders", reason)
                return
            try:
                model = self.named_model or small_encoder_for(self.validation.rows)
            except TiltyardError as error:
                self._skip_download("pretrained encoders", error)
                return
        self.search.update(starting_model=model)
        yield from pretrained_lineup(model, self.data.head, may_grow=not self.named_model)

    def _try(self, candidate: Candidate) -> dict[str, Any] | None:
        """Train a candidate and return its trial, or return None if it is passed over."""
        finished = {trial["name"] for trial in self.search.finished}
        # A mean of two models would give an untrained none label at a rate that no row has set.
        can_combine = candidate.part in finished and self.validation.untrained_none_column is None
        if candidate.kind == "combined" and not can_combine:
            return None
        if finished and candidate.kind != "combined" and not self._is_worth_trying(candidate):
            return None
        return self.search.run_trial(partial(self._trial, candidate))

    def _trial(self, candidate: Candidate) -> dict[str, Any]:
        """Train, save and measure a candidate, and return its trial."""
        try:
            predictions, facts = self._train(candidate)
        except Diverged:
            if not self.search.finished:
                raise
            predictions = None
            facts = {"ending": "diverged"}
        trial = asdict(candidate) | {"ending": "finished"} | facts
        if predictions:
            predictions.save(self.folder_of(candidate.name))
            trial |= self._figures(candidate, predictions)
        return trial

    def _is_worth_trying(self, candidate: Candidate) -> bool:
        """Return whether a candidate may win, can be had, and fits the time. If not, say why."""
        reason = why_hopeless(candidate, self.search, self.validation)
        follows_small = candidate.kind == "fine-tuned" and candidate.size > 1 and "fine-tuned" in self._measurements
        if follows_small and not self._gains_by_fine_tuning():
            reason = "fine-tuning the small encoder showed no gain"
        if not reason and candidate.kind == "n-grams":
            row_seconds = self.ngrams["seconds"] / self.validation.quick_share / len(self.validation.rows)
            reason = why_too_slow(candidate, row_seconds, self.search, self.validation)
        elif not reason:
            try:
                row_seconds = self._time_of_encoder(candidate.model)
            except TiltyardError as error:
                self._skip_download(candidate.title, error)
                return False
            reason = why_too_slow(candidate, row_seconds, self.search, self.validation)
        if reason:
            self._skip(candidate.title, reason)
        return not reason

    def _gains_by_fine_tuning(self) -> bool:
        """Return whether the small frozen encoder is clearly behind the fine-tuned one, as it always is for spans."""
        frozen = self._measurements.get("frozen")
        if not frozen or self.validation.finds_spans:
            return True
        fine_tuned = self._measurements["fine-tuned"]
        return is_behind(frozen, fine_tuned, self.validation.scorer, standard_errors=1)

    def _train(self, candidate: Candidate) -> tuple[Predictions | None, dict[str, Any]]:
        """Train and save a candidate. Return its answers to the validation rows, and what else its trial records."""
        validation = self.validation
        folder = self.folder_of(candidate.name)
        if candidate.kind == "n-grams":
            share_of_rows = validation.quick_share if candidate == NGRAMS_OF_A_SAMPLE else 1
            return ngram_candidates.train_ngrams(validation, folder, share_of_rows), {}
        if candidate.kind == "combined":
            parts = (self.folder_of(self.ngrams["name"]), self.folder_of(candidate.part))
            predictions = ngram_candidates.combine(validation, *parts, folder)
            return predictions, {} if predictions else {"ending": "no better than one of its parts"}

        data = self.data
        seconds_to_finish = 0.0
        if data.head:
            rendered = pretrained_candidates.with_encoder(validation, locate(candidate.model))
            if candidate.kind == "frozen" and validation.finds_spans:
                with silenced():
                    return pretrained_candidates.train_frozen_tagger(validation, rendered, folder), {}
            if candidate.kind == "frozen":
                with silenced():
                    predictions, features = pretrained_candidates.train_frozen(validation, rendered, folder)
                self._features[candidate.model] = features
                return predictions, {}
            data = validation.data_for(rendered, keeps_calibration=True)
            data = replace(data, start_features=self._features.get(candidate.model))
            seconds_to_finish = self._time_of_encoder(candidate.model) * pretrained_candidates.rows_to_finish(data)
        # A language model is its race's only candidate, so the run's folder holds it as far as it has come.
        holds_winner = self.run.record.get("step") and not self.run.record.get("holds_draft")
        drafts_to = None if data.head or holds_winner else self.run
        share = pretrained_candidates.fine_tune(data, folder, self.search.seconds_left - seconds_to_finish, drafts_to)
        if candidate.size > 1 and share < _LEAST_SHARE_OF_LARGE:
            return None, {"ending": f"had time for only {share:.0%} of its steps"}
        return pretrained_candidates.answer_calibration_rows(validation, data, folder), {"share_of_steps": share}

    def _figures(self, candidate: Candidate, predictions: Predictions) -> dict[str, Any]:
        """Return a saved candidate's score on its validation rows, its time for an item, and its size."""
        measurement = self._measurements[candidate.name] = self.validation.measure(predictions, candidate.size)
        outcomes = list(measurement.outcomes.values())
        score, interval = score_with_interval(outcomes, self.validation.scorer) if outcomes else (None, None)
        return {
            "score": score,
            "interval": interval,
            "rows": len(outcomes),
            "seconds_per_item": self._time_per_item(candidate),
            "bytes": model_bytes(self.folder_of(candidate.name)),
        }

    def _keep_best(self, including: dict[str, Any]) -> None:
        """Put the winner among the trials up to this one in the run's folder, unless a later trial has been judged."""
        if including != self.search.trials[-1]:
            return
        finished = self.search.finished
        for trial in finished:
            if trial["name"] not in self._measurements:
                predictions = Predictions.load(self.folder_of(trial["name"]))
                self._measurements[trial["name"]] = self.validation.measure(predictions, trial["size"])
        winner = finished[
            choose_winner([self._measurements[trial["name"]] for trial in finished], self.validation.scorer)
        ]
        if winner["name"] != self.run.record.get("winner"):
            self.run.update(winner=None)  # If the copy is cut short, the next command makes it again.
            copy_model(self.folder_of(winner["name"]), self.run.path)
        # Other code takes a run that has a step for one that has trained. A race's steps are its candidates.
        self.run.update(winner=winner["name"], candidates=self.search.trials, step=len(finished), holds_draft=False)

    # Timing

    def _time_per_item(self, candidate: Candidate) -> float | None:
        if not self.data.head:
            return None
        if candidate.kind == "n-grams":
            settings = self.data.settings.only(AnswerSettings)
            model = NgramModel(locate(self.folder_of(candidate.name)), settings, requested=None)
            model.load()
            return seconds_per_row(model.row_logits, self.validation.rows)
        of_ngrams = self.ngrams["seconds_per_item"] if candidate.kind == "combined" else 0
        return float(self._time_of_encoder(candidate.model) + of_ngrams)

    def _time_of_encoder(self, model: str) -> float:
        """Return the seconds that an encoder takes for a row. The first call for a model may download it."""
        if model not in self._seconds_per_row:
            encoder = FrozenEncoder(locate(model), self.data.settings.only(AnswerSettings))
            self._seconds_per_row[model] = seconds_per_row(encoder.features, self.validation.rows)
        return self._seconds_per_row[model]

    # The terminal

    def _line(self, trial: dict[str, Any]) -> str:
        if trial["ending"] != "finished":
            return f"  {trial['title']:<38} {trial['ending']}"
        parts = []
        if trial["rows"]:
            parts.append(f"{score_words(self.validation.scorer.name, trial['score'])} on {trial['rows']:,} rows")
        if trial["seconds_per_item"]:
            parts.append(f"{milliseconds(trial['seconds_per_item'])} ms an item")
        parts += [f"{trial['bytes'] / 1e6:,.1f} MB", f"took {trial['seconds']:.0f} s"]
        if trial.get("share_of_steps", 1) < 1:
            parts.append(f"had time for {trial['share_of_steps']:.0%} of its steps")
        mark = "  <- best so far" if trial["name"] == self.run.record.get("winner") else ""
        return f"  {trial['title']:<38} {', '.join(parts)}{mark}"

    def _skip(self, title: str, reason: str) -> None:
        self.skipped.append({"title": title, "reason": reason})
        say(f"  {title:<38} skipped: {reason}")

    def _skip_download(self, title: str, error: TiltyardError) -> None:
        self.skipped.append({"title": title, "reason": "it could not be downloaded"})
        best = next(trial for trial in self.search.finished if trial["name"] == self.run.record["winner"])
        warn(f"the race goes on without {title}, so {best['title']} stands. {error}")
