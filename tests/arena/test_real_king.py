"""The king as people run it: prompted, logged or paid. And what a verdict says beside its lead."""

import json
import time

import numpy as np
import pytest
import tiny
from loopback import serving
from scipy import stats

import tiltyard
from tiltyard import TiltyardError
from tiltyard.arena.statistics.paired import Comparison, compare
from tiltyard.arena.statistics.seeds import across_seeds
from tiltyard.arena.statistics.slices import by_slice
from tiltyard.core.storage import read_log, read_record
from tiltyard.methods.defaults import tuned_defaults

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = {"max_steps": 2, "holdout": 8, "metric": "f1", "max_new_tokens": 3}


def outputs(folder, side):
    return {row["id"]: row["output"] for row in read_log(folder / f"{side}.jsonl")}


def logged(count=40):
    """`response` would be taken for the reference, if it were not named as a side."""
    return [
        {"prompt": f"Q{at}", "answer": "yes", "response": "yes" if at % 4 else "no", "new": "yes", "team": "AB"[at % 2]}
        for at in range(count)
    ]


def test_a_logged_column_is_a_side_and_never_the_reference(tmp_path):
    result = tiltyard.duel("column:new", "COLUMN: Response", logged(), tmp_path, metric="exact")
    assert (result.verdict, result.challenger, result.king, result.usage) == ("go", 1, 0.75, {})
    with pytest.raises(TiltyardError, match="no column 'old'"):
        tiltyard.duel("column:new", "column:old", logged(), tmp_path / "other", metric="exact", answer_column="answer")


def test_gaps_in_the_kings_column_are_no_wins_for_the_challenger(tmp_path):
    rows = [row | {"response": "yes" * (at % 4 > 0)} for at, row in enumerate(logged())]
    for _ in range(2):
        result = tiltyard.duel("column:new", "column:response", rows, tmp_path, metric="exact")
        assert (result.n, result.difference, result.flags["king"]) == (30, 0, {"no logged answer": 10})


def test_a_sides_prompt_and_examples_are_what_writing_them_into_the_rows_gives(llama, tmp_path):
    rows, shots = tiny.sums(4), [{"prompt": "what is 0 and 0", "answer": "leak"}, {"prompt": "One?", "answer": "two"}]
    (tmp_path / "p.txt").write_text("Be brief.\r\n", encoding="utf-8-sig")
    options = {"metric": "f1", "max_new_tokens": 5}
    own = {"king_system": f"@{tmp_path / 'p.txt'}", "king_shots": 1, "shots_data": shots}
    told = tiltyard.duel(llama, llama, rows, tmp_path / "told", **options, **own).out
    opening = [
        {"role": role, "content": text}
        for role, text in (("system", "Be brief."), ("user", "One?"), ("assistant", "two"))
    ]
    written = [row | {"prompt": [*opening, {"role": "user", "content": row["prompt"]}]} for row in rows]
    assert outputs(told, "king") == outputs(tiltyard.duel(llama, llama, written, tmp_path / "a", **options).out, "king")
    plain = tiltyard.duel(llama, llama, rows, tmp_path / "b", **options).out
    assert outputs(told, "challenger") == outputs(plain, "king") != outputs(told, "king")
    losses = [
        tiltyard.duel(llama, llama, data, tmp_path / name, **more).king
        for name, data, more in (("c", rows, own), ("d", written, {}))
    ]
    assert losses[0] == pytest.approx(losses[1])
    with pytest.raises(TiltyardError, match="not among the items, and found 1"):
        tiltyard.duel(llama, llama, rows, tmp_path / "e", **options, **own | {"king_shots": 2})
    (tmp_path / "p.txt").write_text("Be long.")
    with pytest.raises(TiltyardError, match="another king"):
        tiltyard.duel(llama, llama, rows, told, **options, **own)


def test_a_closing_duel_asks_an_endpoint_once_with_training_rows_as_examples_and_prices_it(llama, tmp_path):
    with serving(lambda _: time.sleep(0.05) or "3") as server:
        own = {"king": f"{server.url}#big", "king_shots": 2, "king_system": "Add.", "king_price": "2,10", "seeds": 2}
        results = [tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, **own).duel for _ in range(2)]
    held = {row["prompt"] for row in read_log(tmp_path / "holdout.jsonl")}
    asked = [[message["content"] for message in request["messages"]] for request in server.requests]
    assert sorted(one[-1] for one in asked) == sorted(held) and len({tuple(one[:-1]) for one in asked}) == 1
    assert (len(asked[0]), asked[0][0], held & {*asked[0][:-1]}) == (6, "Add.", set())
    for result in results:
        king, challenger = result.usage["king"], result.usage["challenger"]
        assert (king.tokens_in, king.tokens_out, king.cost) == (7, 3, pytest.approx(44e-6)) and king.seconds >= 0.05
        assert (challenger.cost, challenger.tokens_out, "weakest" in result.summary) == (None, 3, False)


def test_a_king_that_cannot_play_is_found_before_training(llama, tmp_path):
    for own in (
        {"king": "missing.py:rules"},
        {"by": "team"},
        {"king_shots": 99},
        {"king": "column:x", "metric": "loss"},
    ):
        with pytest.raises(TiltyardError):
            tiltyard.sft(llama, tiny.sums(), tmp_path / "run", **QUICK | own)
    assert not (tmp_path / "run").exists()


def test_only_an_unprompted_starting_model_is_called_the_weakest_king(llama, models, tmp_path):
    run = tiltyard.sft(llama, tiny.sums(), tmp_path / "run", **QUICK, king_shots=0)
    assert "weakest comparison" in run.duel.summary and "--king" in run.duel.summary
    assert "weakest" not in tiltyard.sft(llama, tiny.sums(), run.out, **QUICK, king_shots=1).duel.summary
    said = [
        tiltyard.duel(run.out, king, tiny.sums(2), tmp_path / king.name, metric="loss").summary
        for king in (llama, models("qwen2"))
    ]
    assert ["weakest" in one for one in said] == [True, False]


def test_seeds_share_a_holdout_and_the_saved_model_is_the_first(llama, tmp_path):
    options = {"max_steps": 4, "holdout": 8, "lr": 1e-2}
    one, three = (tiltyard.sft(llama, tiny.sums(), tmp_path / str(n), seeds=n, **options) for n in (1, 3))
    for name in ("adapter_model.safetensors", "holdout.jsonl"):
        assert (one.out / name).read_bytes() == (three.out / name).read_bytes()
    alone = [
        tiltyard.duel(three.out / f"seeds/{n}", llama, one.out / "holdout.jsonl", tmp_path / f"d{n}") for n in (2, 3)
    ]
    scores = [duel.challenger for duel in (one.duel, *alone)]
    assert three.duel.seeds == pytest.approx(scores) and len(set(scores)) == 3 and not any(x.warnings for x in alone)
    assert three.duel.challenger == pytest.approx(np.mean(scores)) and "covers 3 training seeds" in three.duel.summary
    assert three.duel.interval[0] < three.duel.difference - 4.3 * np.std(scores, ddof=1)
    assert tiltyard.sft(llama, tiny.sums(), one.out, seeds=3, **options).duel.interval == pytest.approx(
        three.duel.interval
    )


def test_every_seeds_flags_are_counted(llama, tmp_path):
    options = {"max_steps": 1, "holdout": 4, "metric": "f1", "max_new_tokens": 1}
    duel = tiltyard.sft(llama, tiny.sums(), tmp_path, seeds=2, **options).duel
    assert duel.flags == {"challenger": {"cut short": 8}, "king": {"cut short": 4}}
    assert "8 of the challenger's 8 outcomes" in duel.warnings[0]


def test_grpo_takes_a_king_and_seeds(llama, models, tmp_path):
    changes = ["trainer.max_steps=2", "data.holdout=6", f"duel.king={models('qwen2')}", "duel.seeds=2"]
    result = tiltyard.grpo(tiny.grpo_config(llama, tmp_path), changes)
    assert (len(result.duel.seeds), read_record(tmp_path / "duel/duel.json")["names"]["king"]) == (
        2,
        str(models("qwen2")),
    )
    assert tiny.column(tmp_path, "reward") != tiny.column(tmp_path / "seeds/2", "reward")


def test_equal_recipes_with_seed_noise_get_go_rarely_only_when_seeds_are_covered():
    draw, single, several = np.random.default_rng(0), 0, 0
    for _ in range(400):
        scores = draw.normal(0, 1, (4, 1)) + draw.normal(0, 1, (4, 12))  # Three trainings, and the king's one.
        single += compare(scores[0] - scores[3]).verdict == "go"
        several += across_seeds(compare(scores[:3].mean(0) - scores[3]), scores[:3].mean(1), 0, None).verdict == "go"
    assert single > 80 and several <= 10


def test_paired_trainings_widen_the_interval_as_a_paired_t_test_does():
    challenger, king = [0.93, 0.61, 0.78, 0.85], [0.84, 0.5, 0.68, 0.77]
    reference = stats.ttest_rel(challenger, king).confidence_interval()
    lead = (reference.low + reference.high) / 2
    no_luck_of_items = Comparison("go", lead, (lead, lead), 0, None)
    paired = across_seeds(no_luck_of_items, challenger, 0, None, king, paired=True)
    # One more training varies sqrt(n + 1) times as much as the mean of n does.
    assert np.subtract(paired.interval, lead) == pytest.approx(np.subtract(reference, lead) * 5**0.5)
    assert (paired.verdict, across_seeds(no_luck_of_items, challenger, 0, None, king).verdict) == ("go", "inconclusive")


def test_a_change_that_helps_some_trainings_and_harms_others_rarely_gets_go_when_they_are_paired():
    draw, goes = np.random.default_rng(0), 0
    for _ in range(200):
        king = draw.normal(0, 3, (3, 1)) + draw.normal(0, 1, (3, 12))
        challenger = king + draw.normal(0, 1, (3, 1)) + draw.normal(0, 1, (3, 12))
        over_items = compare(challenger.mean(0) - king.mean(0))
        goes += across_seeds(over_items, challenger.mean(1), 0, None, king.mean(1), paired=True).verdict == "go"
    assert goes <= 5


@pytest.mark.parametrize(("apart", "needed"), [(0, 100), (0.01, 140), (0.03, None)])
def test_no_number_of_items_is_promised_to_outweigh_the_seeds(apart, needed):
    # Seeds 0.01 apart reach 4.303 * 0.01 * sqrt(4 / 3), or half of the lead, and leave three quarters of its square.
    items = Comparison("inconclusive", 0.1, (-0.05, 0.25), 0.2, 100)
    assert across_seeds(items, [0.5 - apart, 0.5, 0.5 + apart], 0, None).items_needed == needed


def test_a_slice_that_got_worse_withholds_the_go_though_the_whole_is_won(tmp_path):
    rows = [
        {
            "prompt": f"Q{at}",
            "answer": "a",
            "new": "ab"[at < 10],
            "old": "ba"[at < 10],
            "Team ": "fr" if at < 10 else "en",
        }
        for at in range(60)
    ]
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path, metric="exact", by="team")
    assert [(one.value, one.n, one.difference, one.worse) for one in result.slices] == [
        ("fr", 10, -1, True),
        ("en", 50, 1, False),
    ]
    assert result.verdict == "inconclusive" and "worse on 1 slice: fr" in result.summary


def test_among_many_equal_slices_one_is_seldom_flagged():
    draw, flagged, unadjusted = np.random.default_rng(0), 0, 0
    for _ in range(200):
        slices = by_slice({str(at): (0, 0, draw.normal(size=10)) for at in range(12)})
        flagged += any(one.worse for one in slices)
        unadjusted += any(one.interval[1] < 0 for one in slices)
    assert flagged <= 9 < 30 < unadjusted


def test_defaults_follow_the_sizes_and_a_stored_run_keeps_its_own(llama, tmp_path, monkeypatch, capsys):
    assert (
        tuned_defaults(4096, 500)["lr"] < tuned_defaults(576, 500)["lr"]
        and tuned_defaults(576, 10**5)["epochs"] < tuned_defaults(576, 500)["epochs"]
    )
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "tiltyard.methods.defaults.tuned_defaults", lambda *_, **__: {"lr": 2e-4, "epochs": 1, "batch_size": 8}
        )
        tiltyard.sft(llama, tiny.sums(), tmp_path, holdout=0)
    assert tiltyard.sft(llama, tiny.sums(), tmp_path, holdout=0).steps == 3
    assert "All 3 steps are already done" in capsys.readouterr().err
    tiltyard.sft(llama, tiny.sums(), tmp_path, holdout=0, overwrite=True)
    assert json.loads((tmp_path / "run.json").read_text())["settings"].items() >= tuned_defaults(32, 24).items()
