"""The race of `auto`, with a tiny encoder in place of every pretrained one."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
import tiny
import torch
from scipy.special import softmax
from serving.conftest import served  # noqa: F401
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.arena.task import Outcome
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rendering.character_renderer import CharacterRenderer
from tiltyard.methods.ngram_fit import fit_ngrams
from tiltyard.models.ngrams import NgramLayer, count_ngrams
from tiltyard.scoring.resolve import find_scorer
from tiltyard.search import ngram_candidates, pretrained_candidates
from tiltyard.search.comparison import Measurement, choose_winner, score_with_interval
from tiltyard.search.model_files import copy_model
from tiltyard.targets.label import LabelHead
from tiltyard.training.learner import Learner

WORDS = {"fruit": ["apple", "pear", "plum", "fig"], "tool": ["saw", "drill", "vice", "file"], "bird": ["owl", "wren"]}
FILLER = ["one", "two", "yes", "no", "sum", "word", "say", "the", "what", "is"]


def rows(count, noise=0.0, seed=0):
    draw = random.Random(seed)
    made = []
    for _ in range(count):
        label = draw.choice(list(WORDS))
        text = " ".join([*draw.sample(FILLER, 3), draw.choice(WORDS[label]), *draw.sample(FILLER, 2)])
        made.append({"text": text, "label": draw.choice(list(WORDS)) if draw.random() < noise else label})
    return made


def counts_of(texts):
    return count_ngrams([CharacterRenderer().prompt([{"role": "user", "content": text}]) for text in texts])


def predicted(model, data, folder):
    tiltyard.predict(model, data, folder / "answers.jsonl", overwrite=True)
    return read_log(folder / "answers.jsonl")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("tiltyard.search.lineup.SMALL_ENCODER", "./no-such-encoder")
    for chart in ("curves", "coverage", "interval", "quality_against_cost"):
        monkeypatch.setattr(f"tiltyard.report.charts.{chart}", lambda *_, **__: "")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


def test_hashed_ngrams_give_the_margins_of_scikit_learns_own_pipeline():
    train = rows(60, noise=0.2)
    texts = [row["text"] for row in train]
    unseen = ["  An OWL\tand a saw ", "naïve 梨 plum", "x"]
    truths = np.array([list(WORDS).index(row["label"]) for row in train])
    layer = fit_ngrams(LabelHead(tuple(WORDS)), counts_of(texts), truths)

    tf_idf = TfidfVectorizer(analyzer="char", ngram_range=(1, 5), sublinear_tf=True, min_df=2)
    features = tf_idf.fit_transform([f" {text} " for text in texts])
    svm = LinearSVC(class_weight="balanced", dual=True, tol=0.1, random_state=0).fit(features, truths)
    expected = svm.decision_function(tf_idf.transform([f" {' '.join(text.split())} " for text in unseen]))
    assert layer.logits(counts_of(unseen)) == pytest.approx(expected, abs=0.02)


TASKS = {
    "label": lambda row: row,
    "tags": lambda row: {"text": row["text"], "tags": [row["label"]] + ["counted"] * ("two" in row["text"])},
    "score": lambda row: {"text": row["text"], "score": 1000.5 + 100 * list(WORDS).index(row["label"])},
    "pair": lambda row: {"text": row["text"], "text_pair": "plum saw", "label": row["label"]},
}


@pytest.mark.parametrize("task", TASKS)
def test_with_nothing_to_download_the_ngrams_stand_and_answer_as_they_were_duelled(task, tmp_path, capsys):
    data = list(map(TASKS[task], rows(110)))
    result = tiltyard.auto(data[:90], tmp_path / "run", eval_data=data[90:])
    assert "so n-grams stands" in capsys.readouterr().err
    assert (result.winner, result.verdict) == ("n-grams", None) and "giving every text the same" in result.summary
    assert result.score == pytest.approx(result.duel.challenger) and result.interval[0] <= result.score
    if task == "score":
        assert result.score < 0.75 * result.duel.king < 75
    else:
        assert result.score > max(0.85, result.duel.king)

    duelled = [outcome["output"] for outcome in read_log(result.out / "duel/challenger.jsonl")]
    answers = [answer["prediction"] for answer in predicted(result.out, data[90:], tmp_path)]
    assert answers == (duelled if task in ("label", "pair") else list(map(json.loads, duelled)))


def test_many_rows_get_a_quick_model_first_and_deleted_candidates_are_trained_again(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.search.validation._QUICK_CHARACTERS", 600)
    monkeypatch.setattr("tiltyard.search.validation._MAX_VALIDATION_ROWS", 50)
    data = rows(200, noise=0.1)
    first = tiltyard.auto(data, tmp_path, holdout=0)
    sample, whole = first.candidates
    assert (sample["name"], first.winner) == ("n-grams-of-a-sample", "n-grams") and sample["bytes"] < whole["bytes"]
    shutil.rmtree(tmp_path / "candidates")
    again = tiltyard.auto(data, tmp_path, holdout=0)
    assert [trial["score"] for trial in again.candidates] == [sample["score"], whole["score"]]


def test_ngrams_say_none_of_these_and_meet_a_recall(tmp_path):
    result = tiltyard.auto(rows(150), tmp_path / "none", holdout=0, none_label="other", none_share=0.2)
    texts = [{"text": text} for text in ("?!", "Où est la gare, s'il vous plaît", "one two yes no sum word")]
    assert {answer["prediction"] for answer in predicted(result.out, texts, tmp_path)} == {"other"}
    answers = [answer["prediction"] for answer in predicted(result.out, rows(200, seed=1), tmp_path)]
    assert 0.05 < answers.count("other") / 200 < 0.3

    unseen = [row for row in rows(600, noise=0.4, seed=1) if row["label"] == "bird"]
    result = tiltyard.auto(rows(300, noise=0.4), tmp_path / "recall", holdout=0, recall="bird=0.95")
    answers = [answer["prediction"] for answer in predicted(result.out, unseen, tmp_path)]
    assert answers.count("bird") / len(unseen) > 0.88


def test_a_combined_model_adds_its_parts_logits_wherever_it_is_used(encoder, tmp_path, monkeypatch, served):  # noqa: F811
    monkeypatch.setattr(ngram_candidates, "_LEAST_GAIN", -1)
    data = rows(120, noise=0.2)
    tiltyard.auto(data, tmp_path / "run", model=encoder, frozen=True, holdout=0)
    combined = tmp_path / "run/candidates/frozen-with-n-grams"
    texts = [row["text"] for row in rows(3, seed=1)]

    inputs = AutoTokenizer.from_pretrained(combined / "encoder")(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        of_encoder = AutoModelForSequenceClassification.from_pretrained(combined / "encoder")(**inputs).logits
    share = read_record(combined / "config.json")["encoder_share"]
    expected = softmax(share * of_encoder.numpy() + NgramLayer.load(combined).logits(counts_of(texts)), axis=1)

    exported = tiltyard.export(combined, tmp_path / "export").out
    answers = predicted(exported, [{"text": text} for text in texts], tmp_path)
    assert [answer["confidence"] for answer in answers] == pytest.approx(expected.max(axis=1), abs=2e-3)
    reply = served(combined).chat.completions.create(model="any", messages=[{"role": "user", "content": texts[0]}])
    assert reply.choices[0].message.content == sorted(WORDS)[expected[0].argmax()]
    with pytest.raises(ValueError, match="tiltyard-ngrams"):
        AutoModelForSequenceClassification.from_pretrained(combined)
    with pytest.raises(TiltyardError, match="is a model of n-grams"):
        tiltyard.sft(combined, data, tmp_path / "further")
    with pytest.raises(TiltyardError, match="holds a model that the export needs"):
        tiltyard.export(exported, exported / "encoder", overwrite=True)
    tiltyard.export(combined.with_name("frozen"), exported, overwrite=True)
    assert not (exported / "encoder").exists()


def test_a_bi_encoder_is_copied_and_uploaded_with_its_code_and_no_script_of_the_users(encoder, tmp_path, hub):
    pairs = [row | {"text_pair": row["label"]} for row in rows(20)]
    tiltyard.sft(encoder, pairs, tmp_path / "frozen", frozen=True, holdout=0)
    copy_model(tmp_path / "frozen", tmp_path / "run")
    (tmp_path / "run/secrets.py").write_text("mine")
    tiltyard.publish(tmp_path / "run", "me/model")
    assert [name for name in hub.files if name.endswith(".py")] == ["modeling_bi_encoder.py"]


def test_an_interrupted_race_keeps_its_best_and_then_trains_the_model_that_sft_does(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.methods.defaults._MAX_ENCODER_EPOCHS", 1)
    data = [row | {"old": "fruit"} for row in rows(260, noise=0.3)]
    options = {"model": encoder, "holdout": 40, "king": "column:old", "frozen": False}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "step", interrupt)
        tiltyard.auto(data, tmp_path / "run", **options)
    assert predicted(tmp_path / "run", [{"text": "the plum"}], tmp_path)[0]["prediction"] == "fruit"
    assert "best so far" in (tmp_path / "run/report.html").read_text() and not (tmp_path / "run/duel").exists()

    monkeypatch.setattr(ngram_candidates, "train_ngrams", interrupt)
    result = tiltyard.auto(data, tmp_path / "run", **options)
    assert (result.verdict, result.duel.n) == ("go", 40) and result.winner.endswith("n-grams")
    assert not any(check for check in result.duel.checks if not check.passed) and not result.duel.warnings
    plain = tiltyard.sft(data=data, out=tmp_path / "sft", **options)
    weights = [folder / "model.safetensors" for folder in (plain.out, result.out / "candidates/fine-tuned")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert (plain.out / "holdout.jsonl").read_text() == (result.out / "holdout.jsonl").read_text()
    with pytest.raises(TiltyardError, match="the data changed"):
        tiltyard.auto(data[1:], tmp_path / "run", **options)


def test_spans_get_a_fine_tuned_tagger_beside_a_list_of_names(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.methods.defaults._TAGGER_TOKENS_SEEN", 1)
    data = [
        {"text": row["text"], "spans": [{"start": 0, "end": row["text"].index(" "), "label": "X"}]} for row in rows(20)
    ]
    result = tiltyard.auto(data, tmp_path / "run", model=encoder, holdout=4)
    assert [trial["name"] for trial in result.candidates] == ["frozen", "fine-tuned"]
    assert "training names" in result.summary
    for folder in (result.out, result.out / "candidates/frozen"):
        assert isinstance(predicted(folder, [{"text": "one owl"}], tmp_path)[0]["prediction"], list)


def test_free_text_gets_a_model_that_survives_an_interrupt_and_ends_with_the_time(llama, tmp_path, monkeypatch):
    clock = type("Clock", (), {"now": 0, "perf_counter": lambda self: self.now})()
    step = Learner.step

    def ticking(learner):
        clock.now += 3
        return step(learner) | {"seconds": 3}

    def interrupted(learner):
        metrics = step(learner)
        if learner.done == 3:
            assert (learner.settings.out.parents[1] / "adapter_model.safetensors").exists()
            kept.update({name: weight.clone() for name, weight in learner.weights().items()})
            signal.raise_signal(signal.SIGINT)
        return metrics

    kept, options = {}, {"holdout": 4, "task": "text", "max_new_tokens": 4, "cpu": True}
    monkeypatch.setattr("tiltyard.search.lineup.LANGUAGE_MODEL", str(llama))
    monkeypatch.setattr(Learner, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiltyard.auto(tiny.sums(84), tmp_path / "stopped", **options)
    draft = tiltyard.load(tmp_path / "stopped", cpu=True).state_dict()
    torch.testing.assert_close({name: draft[name] for name in kept}, kept)
    with pytest.raises(TiltyardError, match="--overwrite"):
        tiltyard.auto(tiny.sums(83), tmp_path / "stopped", **options)

    monkeypatch.setattr(Learner, "step", ticking)
    monkeypatch.setattr(pretrained_candidates, "time", clock)
    result = tiltyard.auto(tiny.sums(84), tmp_path, minutes=0.4, **options)
    rates = tiny.column(tmp_path / "candidates/fine-tuned", "lr")
    assert clock.now == 24 and rates[-1] < 0.1 * max(rates)
    assert result.candidates[0]["share_of_steps"] == 8 / 20 and (tmp_path / "adapter_config.json").exists()

    # No draft replaces a winner.
    winner = (tmp_path / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "candidates")
    monkeypatch.setattr(Learner, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiltyard.auto(tiny.sums(84), tmp_path, **options)
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == winner


def measured(wrong, size, count=400, loss=0.3):
    outcomes = {row: Outcome(str(row), float(row not in wrong)) for row in range(count)}
    return Measurement(outcomes, dict.fromkeys(outcomes, loss), size)


def in_ten_groups(wrong, size):
    measurement = measured(wrong, size)
    measurement.groups = {row: str(row % 10) for row in measurement.outcomes}
    return measurement


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [
        pytest.param([measured(range(40), 0), measured(range(20, 58), 1)], 0, id="cheap and level"),
        pytest.param([measured(range(40), 0), measured(range(20, 40), 1)], 1, id="cheap and behind"),
        pytest.param([measured(range(40), 0), measured(range(20, 58), 1, loss=0.2)], 1, id="the loss decides a tie"),
        pytest.param([measured((), 0), measured((), 1, loss=0.2)], 0, id="the same answers"),
        pytest.param([measured(range(40), 1), measured(range(20, 61), 1)], 1, id="saves nothing"),
        pytest.param([measured(range(20), 1), measured(range(60), 1)], 0, id="well ahead"),
        pytest.param([measured(range(4), 0, 30), measured(range(2, 6), 1, 30)], 1, id="too few rows"),
        pytest.param([in_ten_groups(range(40), 0), in_ten_groups(range(20, 58), 1)], 1, id="too few groups"),
        pytest.param([measured(range(9), 0), measured(range(30), 1), measured({0}, 1, 20)], 2, id="ahead on few"),
        pytest.param([measured(range(9), 0), measured(range(30), 1), measured(range(9), 1, 20)], 0, id="unproven"),
        pytest.param(
            [measured(range(9), 1), measured({0}, 1, 20), measured(range(9), 2)], 1, id="level with a cheaper"
        ),
    ],
)
def test_the_cheapest_that_is_not_clearly_behind_wins(candidates, winner):
    assert choose_winner(candidates, find_scorer("label", 1)) == winner


def test_an_interval_counts_a_cluster_once_and_has_a_width_with_no_mistake():
    outcomes = [Outcome(str(number), float(number >= 50)) for number in range(150)]
    scorer = find_scorer("label", 1)
    assert score_with_interval(outcomes, scorer)[1] == pytest.approx((0.588, 0.737), abs=0.01)  # Wilson's.
    clusters = ["same"] * 50 + [str(number) for number in range(100)]
    assert score_with_interval(outcomes, scorer, clusters)[0] == pytest.approx(100 / 101)
    assert score_with_interval(outcomes[50:], scorer)[1] == pytest.approx((0.963, 1), abs=1e-3)
