import json
import re
import shutil

import pytest
import tiny
import yaml

import tiltyard
from tiltyard.core.storage import read_record

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def kitchen(llama, tmp_path):
    """Writes a recipe beside its data, away from the working folder."""
    rows = tiny.sums(70)
    tiny.write_rows(tmp_path / "train.jsonl", rows[:48])
    tiny.write_rows(tmp_path / "test.jsonl", rows[48:])

    def write(*stages, model=str(llama)):
        recipe = {"out": str(tmp_path / "out"), "model": model, "stages": list(stages)}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return tmp_path / "recipe.yaml"

    return write


def sft(**options):
    return {"sft": {"data": "train.jsonl", "lr": "5e-3", "holdout": 0} | options}


LOSS = {"data": "test.jsonl", "metric": "loss"}
DUEL = {"duel": LOSS}


def test_kings_are_crowned_kept_and_restored(kitchen, cli, tmp_path, llama):
    out = tmp_path / "out"
    first = tiltyard.run(kitchen(sft(), "export", "check", DUEL))
    assert first.passed and (out / "king").resolve() == out / "stages" / first.stages[1].name

    def written():  # A duel's answers are scored again, to the same bytes.
        files = out.rglob("*.json*")
        return {one: one.read_bytes() if "duel-" in one.parent.name else one.stat().st_mtime_ns for one in files}

    before = written()
    assert tiltyard.run(kitchen(sft(save_steps=3), "export", "check", DUEL)) == first
    assert written() == before

    code, printed, _ = cli(
        "run", kitchen(sft(), "export", DUEL, {"publish": {"repo": "a/b"}}), "--set", "stages.0.sft.lr=1e-5", "--json"
    )
    lost = json.loads(printed)
    assert (code, len(lost["stages"]), lost["king"]) == (2, 3, first.king)
    second = tiltyard.run(kitchen(sft(), sft(epochs=3), DUEL))
    assert second.stages[0] == first.stages[0] and second.king == second.model != first.king

    assert cli("king", out, "--restore")[0] == 0
    ledger = tiltyard.king(out)
    assert [event.get("verdict") for event in ledger.events] == ["go", "no-go", "go", None]
    assert (ledger.kings[0], str((out / "king").resolve())) == (str(llama), first.king)
    assert tiltyard.run(kitchen(sft(), sft(epochs=3), DUEL)).king == first.king


def test_changed_data_redoes_its_stage_and_those_after(kitchen, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sums(9))
    recipe = kitchen(sft(), sft(data="other.jsonl"), "export")
    before = tiltyard.run(recipe, plan_only=True).stages
    tiny.write_rows(other, tiny.sums(10))
    after = tiltyard.run(recipe, plan_only=True).stages
    assert [one == other for one, other in zip(before, after, strict=True)] == [True, False, False]


def test_a_guard_catches_forgetting(kitchen, tmp_path, llama):
    old = [{"prompt": f"Say {at}", "answer": "yes or no"} for at in range(24)]
    tiny.write_rows(tmp_path / "old.jsonl", old)
    start = str(tiltyard.sft(llama, old, tmp_path / "start", lr=1e-2, epochs=8, holdout=0).out)
    for tolerance, passed in ((0.01, False), (50, True)):
        duel = {"duel": LOSS | {"guards": [{"data": "old.jsonl", "metric": "loss", "tolerance": tolerance}]}}
        result = tiltyard.run(kitchen(sft(epochs=2), duel, model=start))
        assert (result.passed, (tmp_path / "out/king").exists()) == (passed, passed)
        assert result.stages[-1].summary.startswith("go:")


def test_each_further_try_on_the_same_items_must_show_more(kitchen, tmp_path):
    """Seven wins and no loss come by luck once in 128 duels. That is enough for a first try, and not for a second."""
    tiny.write_rows(tmp_path / "test.jsonl", [row | {"old": "no"} for row in tiny.sums(55)[48:]])
    (tmp_path / "m.py").write_text("def f(answer, reference):\n    return float(answer != 'no')\n\nf.bounds = (0, 1)\n")
    duel = {"duel": {"data": "test.jsonl", "king": "column:old", "metric": f"{tmp_path}/m.py:f", "max_new_tokens": 2}}
    results = [tiltyard.run(kitchen(sft(max_steps=1, seed=seed), duel)) for seed in (0, 1, 0)]
    assert [result.passed for result in results] == [True, False, True]
    assert "This is try 2 on these items" in results[1].stages[-1].summary
    assert [event["try"] for event in tiltyard.king(tmp_path / "out").events] == [1, 2]


def test_an_export_is_not_crowned_on_the_rows_that_it_was_trained_on(kitchen):
    result = tiltyard.run(kitchen(sft(), "export", {"duel": LOSS | {"data": "train.jsonl"}}))
    assert result.king is None and "trained on all 48 items" in result.stages[-1].summary


def test_every_kind_of_training_feeds_the_next(kitchen, tmp_path, llama):
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums()]
    tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    (tmp_path / "lab.yaml").write_text(yaml.safe_dump(tiny.grpo_config("replaced", "replaced")))
    pretrain = {"data": "train.jsonl", "config": str(llama), "max_steps": 2, "cache_dir": str(tmp_path / "cache")}
    stages = [{"pretrain": pretrain}, sft(), {"dpo": {"data": "pairs.jsonl", "holdout": 0}}]
    stages += [
        {"grpo": {"config": "lab.yaml", "trainer": {"max_steps": 1, "learning_rate": 1e-5}}},
        "export",
        "check",
        DUEL,
    ]
    result = tiltyard.run(kitchen(*stages, model=None))
    folders = [str(result.out / "stages" / stage.name) for stage in result.stages]
    starts = [read_record(result.out / folder / "run.json")["settings"]["model"] for folder in folders[1:4]]
    assert [*starts[:2], starts[2]["name"]] == folders[:3]
    assert result.passed and tiltyard.king(result.out).kings == [f"stages/{result.stages[at].name}" for at in (0, 4)]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("exprot", "stage 2 .exprot.*Did you mean 'export'"),
        ("check", "Put an export stage before it"),
        ({"duel": {"data": "test.jsonl", "metrik": "f1"}}, "Did you mean 'metric'"),
        ({"duel": {"data": "test.jsonl"}}, "no default metric gives a `go`"),
        ({"duel": {"data": "absent.jsonl"}}, "absent.jsonl does not exist"),
        ({"duel": LOSS | {"guards": [{"data": "test.jsonl"}]}}, "guard 1: tolerance"),
        ({"dpo": {"data": "train.jsonl"}}, "line 1: this is not a preference pair"),
        ({"grpo": {"data": {"provider": "train.jsonl"}, "rewards": {"weights": {"lenght": 1}}}}, "'length'"),
        ({"export": {"out": "x"}}, "the recipe fills in 'out'"),
        ("publish", "repo: this key is required"),
    ],
)
def test_a_fault_in_the_last_stage_stops_the_first(kitchen, cli, tmp_path, last, message):
    code, _, err = cli("run", kitchen(sft(), last))
    assert code == 1 and re.search(message, err) and not (tmp_path / "out").exists()


def test_whatever_decides_a_stage_is_in_its_name(kitchen, tmp_path):
    def name(stage):
        return tiltyard.run(kitchen(stage), plan_only=True).stages[0].name

    def grpo(**data):
        return {"grpo": {"data": {"provider": "train.jsonl"} | data, "rewards": {"functions": ["tiny:low_tokens"]}}}

    assert len({name(grpo()), name(grpo(max_samples=4)), name(grpo(system="Be brief."))}) == 3
    # That folder was the default of format version 1, so its stages' names left it out.
    assert name({"grpo": grpo()["grpo"] | {"storage": {"cache_dir": "cache"}}}) == name(grpo())
    assert name({"publish": {"repo": "a/b"}}) != name({"publish": {"repo": "a/b", "public": True}})
    duel = {"duel": LOSS | {"king": str(tmp_path / "king")}}
    with pytest.raises(tiltyard.TiltyardError, match="stage 1"):
        name(duel)
    tiny.save_model(tmp_path / "king")
    before = name(duel)
    tiny.save_model(tmp_path / "king", "experts")
    assert name(duel) != before


def test_an_edited_reward_trains_its_stage_again_and_keeps_the_old_model(kitchen, tmp_path):
    sections = tiny.grpo_config("replaced", "replaced") | {"rewards": {"functions": ["own.py:reward"]}}
    recipe = kitchen(
        {"grpo": sections | {"data": {"provider": "train.jsonl", "max_samples": 2, "holdout": 0}}}, "export"
    )

    def run(sign, **options):
        source = f"def reward(completion_ids):\n    return [{sign}sum(ids) for ids in completion_ids]\n"
        (tmp_path / "own.py").write_text(source)
        return tiltyard.run(recipe, **options).stages

    first, edited = run(""), run("-")
    assert all(one.name != other.name for one, other in zip(first, edited, strict=True))
    rewards = [tiny.column(tmp_path / "out/stages" / stages[0].name, "reward")[0] for stages in (first, edited)]
    assert rewards[0] == -rewards[1] > 0
    assert [(one.name, one.summary) for one in run("", plan_only=True)] == [(one.name, "finished") for one in first]
    shutil.rmtree(tmp_path / "out/stages" / first[0].name)
    assert run("-") == edited


def test_other_weights_under_an_old_stages_name_do_not_inherit_its_win(kitchen, tmp_path, llama):
    won = tiltyard.run(recipe := kitchen(sft(), DUEL))
    stage = tmp_path / "out/stages" / won.stages[0].name
    worse = tiltyard.sft(llama, [{"prompt": "q", "answer": "zzzz"}], tmp_path / "worse", lr=0.1, max_steps=5, holdout=0)
    shutil.copy(worse.out / "adapter_model.safetensors", stage)
    assert (won.passed, tiltyard.run(recipe).passed) == (True, False)


def test_a_guard_on_a_few_ties_does_not_hold(kitchen, tmp_path):
    guard = {"data": "test.jsonl", "limit": 8, "metric": "answered", "max_new_tokens": 2, "strict_length": True}
    for tolerance, passed in ((0.1, False), (0.5, True)):
        duel = {"duel": LOSS | {"guards": [guard | {"tolerance": tolerance}]}}
        assert tiltyard.run(kitchen(sft(), duel)).passed == passed


def test_a_crown_does_not_outlive_the_scores_that_won_it(kitchen, tmp_path, monkeypatch, llama):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rule.py").write_text("def nothing(messages):\n    return ''\n")
    source = "from pathlib import Path\ndef size(a, r):\n    return int(Path('sign').read_text()) * len(a)\n"
    (tmp_path / "sized.py").write_text(source)
    duel = {"data": "test.jsonl", "metric": "sized.py:size", "king": "rule.py:nothing", "max_new_tokens": 2}
    recipe, found = kitchen(sft(), {"duel": duel}), []
    for sign in ("1", "-1", "-1", "1"):
        (tmp_path / "sign").write_text(sign)
        found.append((tiltyard.run(recipe).passed, (tmp_path / "out/king").exists()))
    assert found == [(True, True), (False, False), (False, False), (True, True)]
    assert len(tiltyard.king(tmp_path / "out").events) == 3
