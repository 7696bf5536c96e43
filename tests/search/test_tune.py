"""A clock that each training step advances stands in for time, so that a search is the same on any machine."""

import json
import random
import shlex
from dataclasses import replace

import numpy as np
import pytest
import tiny
from generation.test_labels import encoder, tickets
from transformers import AutoModelForCausalLM

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.search.record import Search
from tiltyard.search.trials import TrialRunner
from tiltyard.search.tuning import _winner
from tiltyard.training.learner import Learner


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    class Clock:
        now, stop = 0, None

        def perf_counter(self):
            return self.now

    def ticking(learner):
        own.now += 1
        if own.now == own.stop:
            raise KeyboardInterrupt
        return step(learner)

    own, step = Clock(), Learner.step
    monkeypatch.setattr(Learner, "step", ticking)
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    for module in ("record", "trials"):
        monkeypatch.setattr(f"tiltyard.search.{module}.time", own)
    return own


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.search.tuning._FEWEST_VALIDATION_ROWS", 4)
    return tiny.write_rows(tmp_path / "my rows.jsonl", tiny.sums(50))


def test_the_winner_is_chosen_without_the_holdout_and_its_command_reproduces_it(
    llama, data, tmp_path, cli, monkeypatch
):
    loads, load, seen, run = [], AutoModelForCausalLM.from_pretrained, set(), TrialRunner.run
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loads.append(1) or load(*a, **k))

    def watched(own, *given):
        seen.update(one.row.fields["prompt"] for one in [*own.data.train, *own.data.curve])
        assert len(loads) <= 1
        return run(own, *given)

    monkeypatch.setattr(TrialRunner, "run", watched)
    result = tiltyard.tune(llama, data, tmp_path / "run", minutes=1.5, holdout=8, system="Don't guess.")
    finished = [one for one in result.trials if one.ending == "finished"]
    assert result.trials[0].settings == {"lr": 1.6e-3, "epochs": 2, "lora_r": 16}
    assert result.best == min(finished, key=lambda one: one.losses[-1]).settings and result.duel.n == 8
    assert f"the best of {len(finished)} finished trials" in result.summary
    assert "pruned" in {one.ending for one in result.trials} and sum(one.seconds for one in result.trials) <= 91
    assert len(seen) == 42 and not seen & {row["prompt"] for row in read_log(result.out / "holdout.jsonl")}
    assert cli(*shlex.split(result.command)[1:])[0] == 0
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("run", "run-again")}) == 1
    assert (result.out / "report.html").read_text().count("finished</td>") == len(finished)


def test_a_stopped_search_goes_on_as_an_unbroken_one_and_a_finished_one_is_closed(llama, data, tmp_path, clock, capsys):
    whole = tiltyard.tune(llama, data, tmp_path / "whole", minutes=1, lora_r=4)
    clock.stop = clock.now + 25
    with pytest.raises(KeyboardInterrupt):
        tiltyard.tune(llama, data, tmp_path / "broken", minutes=1, lora_r=4)
    assert tiltyard.tune(llama, data, tmp_path / "broken", minutes=1, lora_r=4).trials == whole.trials
    assert "Resuming after" in capsys.readouterr().err and "lora_r" not in whole.best
    assert tiltyard.tune(llama, data, tmp_path / "broken", minutes=9, lora_r=4).trials == whole.trials
    with pytest.raises(TiltyardError, match="a different search: lora_r was 4"):
        tiltyard.tune(llama, data, tmp_path / "broken", minutes=1, lora_r=8)


@pytest.mark.parametrize("kind", ["adapter", "full", "encoder"])
def test_a_trial_owes_nothing_to_the_one_before(llama, tmp_path, kind):
    given = {"model": encoder(tmp_path / "start") if kind == "encoder" else llama, "data": tickets(40), "out": tmp_path}
    settings = FinetuneSettings.parse(given | {"full": kind == "full", "batch_size": 8, "epochs": 1})
    chosen, data = {"lr": 1e-2} | ({"lora_r": 4} if kind == "adapter" else {}), prepare(settings, encode_answer_row)
    (used := TrialRunner(data)).run(chosen | {"lr": 0.1}, 99, lambda *_: False)
    first, later = (trials.run(chosen, 99, lambda *_: False) for trials in (TrialRunner(data), used))
    assert first == later and len(first.losses) == 4


def test_too_little_time_is_an_error_that_loses_nothing(llama, data, tmp_path):
    with pytest.raises(TiltyardError, match="Raise --minutes"):
        tiltyard.tune(llama, data, tmp_path / "run", minutes=0.05)
    assert read_record(tmp_path / "run/tune.json")["trials"][0]["ending"] == "out of time"
    assert tiltyard.tune(llama, data, tmp_path / "run", minutes=0.6).duel


def test_nothing_is_chosen_on_a_handful_of_rows(llama, tmp_path, capsys):
    result = tiltyard.tune(llama, tiny.sums(30), tmp_path, max_steps=1, holdout=0)
    assert (result.best, result.trials) == ({}, []) and "leave 6 to compare trials on" in capsys.readouterr().err


def test_a_trial_that_is_worse_than_guessing_never_wins(tmp_path):
    labels = random.Random(0).choices("ab", k=150)
    rows = [{"text": f"word {number}", "label": label} for number, label in enumerate(labels)]
    options = {"holdout": 0, "lr": 0.3, "batch_size": 128, "frozen": False}
    with pytest.raises(TiltyardError, match=r"No trial did better than guessing.* against 0\.(68|69|7)"):
        tiltyard.tune(encoder(tmp_path / "start"), rows, tmp_path / "run", minutes=0.3, **options)
    assert "best" not in read_record(tmp_path / "run/tune.json")


@pytest.mark.parametrize("rows", [40, 140])
def test_the_defaults_stay_unless_a_trial_is_clearly_ahead(llama, tmp_path, rows):
    settings = FinetuneSettings.parse({"model": llama, "data": tiny.sums(rows + 10), "out": tmp_path, "holdout": 0})
    data = prepare(settings, encode_answer_row)
    runner = TrialRunner(replace(data, train=data.train.select(np.arange(10)), curve=list(data.train)[10:]))
    runner.guessing_loss = lambda: 9
    noise = np.resize([1, -1], rows)

    def winner(*row_losses):
        answers = {"positions": runner.validation.calibration.tolist(), "answers": []}
        trials = [
            {"ending": "finished", "losses": [losses.mean()], "predictions": answers | {"losses": list(losses)}}
            for losses in row_losses
        ]
        return trials.index(_winner(Search(tmp_path, {"trials": trials}, minutes=1), runner))

    defaults = np.full(rows, 3.0)
    assert winner(defaults, defaults + 0.05 + noise) == 0
    # The standard error is 0.085 on 140 rows. On 40, the lowest loss is all that there is to go by.
    assert winner(defaults, defaults - 0.05 + noise) == (rows == 40)
    assert winner(defaults, defaults - 0.05 + noise, defaults - 0.3 + noise, defaults - 0.2 + noise) == 2
    assert winner(defaults + 7, defaults + 1) == 1


def test_spans_are_tuned_as_a_tagger(tmp_path):
    names = ["ann", "bob", "cy", "di", "ed"]
    rows = [
        {"text": f"call {name} at {hour}", "spans": [{"start": 5, "end": 5 + len(name), "label": "person"}]}
        for name in names
        for hour in range(32)
    ]
    result = tiltyard.tune(
        encoder(tmp_path / "start"), rows, tmp_path / "run", minutes=0.7, holdout=0, epochs=2, batch_size=16
    )
    answers = read_record(result.out / "tune.json")["trials"][0]["predictions"]["answers"]
    assert len(answers) == 32 and "lr" in result.best and all(isinstance(json.loads(one), list) for one in answers)


def test_guessing_weighs_a_rare_label_as_a_trial_does(tmp_path):
    rows = [{"text": f"word {number}", "label": "rare" if number % 25 == 0 else "usual"} for number in range(100)]
    given = {"model": encoder(tmp_path / "start"), "data": rows, "out": tmp_path / "run", "holdout": 0}
    data = prepare(FinetuneSettings.parse(given), encode_answer_row)
    truths = data.head.encode(data.train.rows)
    shares = truths.bincount(data.head.for_training(truths).weights[truths]) / len(truths)
    guessing = TrialRunner(replace(data, curve=list(data.train))).guessing_loss()
    assert guessing == pytest.approx(-(shares * shares.log()).sum().item(), rel=0.01)


def test_an_encoder_is_tuned_for_several_seeds_and_with_few_rows_is_sfts_own(tmp_path):
    start = encoder(tmp_path / "start")
    result = tiltyard.tune(start, tickets(24), tmp_path / "few", holdout=0)
    assert result.best == {} and read_record(result.out / "run.json")["settings"]["frozen"]
    with pytest.raises(TiltyardError, match="With --frozen nothing"):
        tiltyard.tune(start, tickets(24), tmp_path / "frozen", frozen=True)
    settings = FinetuneSettings.parse({"model": start, "data": tickets(60), "out": tmp_path, "seeds": 3, "holdout": 9})
    runner = TrialRunner(prepare(settings, encode_answer_row))
    assert runner.run({"lr": 0.01, "epochs": 1, "batch_size": 16}, 99, lambda *_: False).ending == "finished"
