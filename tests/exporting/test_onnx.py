"""An exported encoder gives Tiltyard's answers under transformers' pipeline, and under the manual's lines."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification, pipeline

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import write_record
from tiltyard.exporting.onnx_int8 import write_int8
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.load import load_tokenizer
from tiltyard.models.locate import locate
from tiltyard.models.ngrams import NgramLayer, count_ngrams
from tiltyard.models.onnx_encoder import OnnxEncoder
from tiltyard.models.tagger import Tagger
from tiltyard.targets.familiarity import Familiarity

PAGE = (Path(__file__).parents[2] / "docs/deploy.md").read_text()
SETUP, *ENDINGS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
# Some take several of a tiny model's windows.
TEXTS = [
    "yes",
    "",
    "Say [SEP] the word",
    "What is the sum of one and two? " * 40,
    "no, é " * 33,
    "The answer is three.",
]
PAIRS = [("What is the sum?", "three"), ("yes", "Say the word yes or no.")]
HEADS = {
    "label": (("a", "b", "c"), "single_label_classification"),
    "tags": (("a", "b", "c"), "multi_label_classification"),
    "score": (("score",), "regression"),
}
# Any import of these fails, as it would where only onnxruntime and tokenizers are installed.
WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'tiltyard', 'onnx']))\n"


def with_head(folder, task, kind="bert"):
    """Save a model as training does, with an averaging layer where its family has one."""
    start = locate(tiny.save_encoder(folder / "start", kind))
    encoder = Encoder(start, choose_hardware(cpu=True), False, *HEADS[task])
    torch.nn.init.normal_(encoder.head.weight)
    encoder.save(load_tokenizer(start, False), 1.0, folder / "model")
    return folder / "model"


def predicted(model, texts, out):
    rows = [{"text": text} if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts]
    tiltyard.predict(model, rows, out, precision="fp32")
    return [json.loads(line) for line in out.read_text().splitlines()]


def manuals_lines(folder, ending, texts, start=SETUP):
    code = re.sub(r"texts = .*", lambda _: f"texts = {texts!a}", start) + ending
    return code.replace("models/intents", str(folder))


@pytest.mark.parametrize(
    ("task", "kind", "texts"),
    [("label", "bert", PAIRS), ("tags", "roberta", TEXTS), ("score", "mpnet", TEXTS), ("label", "distilbert", TEXTS)],
)
def test_the_manuals_lines_give_tiltyards_answers(tmp_path, task, kind, texts):
    model = with_head(tmp_path, task, kind)
    result = tiltyard.export(model=model, out=tmp_path / "out", onnx=True)
    assert not result.onnx.int8
    texts = [text for text in texts if text]
    exec(manuals_lines(result.out, ENDINGS[list(HEADS).index(task)], texts), scope := {})
    expected = predicted(model, texts, tmp_path / "expected.jsonl")
    answers = [row["prediction"] for row in expected]
    assert scope["answers"] == (pytest.approx(answers, rel=1e-3, abs=1e-3) if task == "score" else answers)
    if task == "label":
        assert scope["scores"].max(1) == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


def test_the_manuals_lines_find_a_taggers_spans_with_torch_out_of_reach(tmp_path):
    start = locate(tiny.save_encoder(tmp_path / "start"))
    tagger = Tagger(start, choose_hardware(cpu=True), False, ("O", "B-A", "I-A", "B-B", "I-B"))
    (tmp_path / "model").mkdir()
    tagger.save(load_tokenizer(start, False), 1.0, tmp_path / "model")
    out = tiltyard.export(tmp_path / "model", tmp_path / "out", onnx=True).out
    texts = ["What,is,the,sum?", "one,and,two;" * 40]
    code = WITHOUT_TORCH + manuals_lines(out, ENDINGS[3], texts) + "print(json.dumps(answers))"
    printed = subprocess.run([sys.executable, "-Bc", code], cwd=out, capture_output=True, check=True).stdout
    expected = [row["prediction"] for row in predicted(tmp_path / "model", texts, tmp_path / "expected.jsonl")]
    assert all(expected)
    keys = ("start", "end", "label")
    assert json.loads(printed) == [[{key: span[key] for key in keys} for span in spans] for spans in expected]


def test_the_graph_tells_unfamiliar_texts_and_gives_them_the_none_label(tmp_path):
    model = with_head(tmp_path, "label")
    contestant = open_contestant(model, "model", AnswerSettings(precision="fp32"))
    texts = [*TEXTS[2:], "yes", "Say one", "two words", "?!"]
    with torch.no_grad():
        features = contestant.encoder.head_inputs([contestant.renderer.tokenizer.encode(text) for text in texts])
    familiarity = Familiarity.fit(features, torch.arange(len(texts)) % 2)
    threshold = familiarity.distances(features).sort().values[3:5].mean()
    replace(familiarity, threshold=float(threshold), none_label="b").save(model)

    out = tiltyard.export(model, tmp_path / "out", onnx=True).out
    exec(manuals_lines(out, ENDINGS[0], texts), scope := {})
    expected = predicted(model, texts, tmp_path / "a.jsonl")
    marks = [row["unfamiliar"] for row in expected]
    assert marks[-1] and not all(marks)
    assert scope["answers"] == [row["prediction"] for row in expected]
    assert scope["session"].run(["unfamiliar"], scope["inputs"])[0].tolist() == marks
    assert [row["unfamiliar"] for row in predicted(out / "model.onnx", texts, tmp_path / "b.jsonl")] == marks


@pytest.mark.parametrize("encoder_share", [0, 0.5])
def test_an_ngram_models_graph_gives_its_answers(tmp_path, encoder_share):
    model = tmp_path / "ngrams"
    model.mkdir()
    known = [list(map(ord, f" {text} ")) for text in ("what is the sum", "no, é \n yes")]
    buckets = np.unique(count_ngrams(known).indices).astype(np.int64)
    draw = np.random.default_rng(0)
    idf, *weight = draw.random((4, len(buckets)), np.float32)
    NgramLayer(buckets, idf + 1, np.stack(weight, axis=1), np.zeros(3, np.float32)).save(model)
    config = {"model_type": "tiltyard-ngrams", "id2label": dict(enumerate("abc")), "encoder_share": encoder_share}
    config |= {"least_known_share": 0.2, "none_label": "c"}
    write_record(model / "config.json", config | {"problem_type": "single_label_classification"})
    if encoder_share:
        with_head(tmp_path, "label").rename(model / "encoder")
        Familiarity(torch.eye(32), torch.zeros(1, 32), threshold=1e9).save(model / "encoder")

    out = tiltyard.export(model, tmp_path / "out", onnx=True).out
    texts = [*TEXTS[2:], "?!", "zzz qqq", ("no, é", "yes no")]
    of_model = predicted(model, texts, tmp_path / "a.jsonl")
    assert {row["unfamiliar"] for row in of_model} == {True, False}
    assert predicted(out / "model.onnx", texts, tmp_path / "b.jsonl") == [
        pytest.approx(row, abs=1e-4) for row in of_model
    ]
    expected = [row["confidence"] for row in of_model]
    exec(manuals_lines(out, "", texts[:-1], start=ENDINGS[4]), scope := {})
    assert [row.max() for row in scope["scores"]] == pytest.approx(expected[:-1], abs=1e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model, its export, and rows that have the model's own answers."""
    folder = tmp_path_factory.mktemp("export")
    model = with_head(folder, "label")
    (model / "holdout.jsonl").write_text("{}\n")
    texts = [f"{word} {number} is the sum" for number in range(20) for word in ("Say", "What", "no")]
    rows = [{"text": row["text"], "label": row["prediction"]} for row in predicted(model, texts, folder / "own.jsonl")]
    return model, tiltyard.export(model, folder / "out", onnx=True, data=rows, tolerance="30%"), rows


def test_int8_runs_with_torch_out_of_reach_and_answers_as_it_was_duelled(exported, tmp_path):
    model, result, _ = exported
    assert result.onnx.int8
    code = WITHOUT_TORCH + manuals_lines(result.out, ENDINGS[0], TEXTS[2:]) + "print(scores.max(1).tolist())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    of_graph = [row["confidence"] for row in predicted(result.onnx.path, TEXTS[2:], tmp_path / "a.jsonl")]
    of_model = [row["confidence"] for row in predicted(model, TEXTS[2:], tmp_path / "b.jsonl")]
    assert json.loads(printed) == pytest.approx(of_graph, abs=1e-5)
    assert of_graph != pytest.approx(of_model, abs=1e-5)
    assert of_graph == pytest.approx(of_model, abs=0.1)


def test_an_int8_answer_does_not_depend_on_its_batch(exported):
    encoder = OnnxEncoder(exported[1].onnx.path)
    texts = [[4, 50, 60, 5], [4, *range(10, 200), 5], [4, 99, 5]]
    torch.testing.assert_close(
        torch.cat([logits for logits, _ in encoder.run(texts)]), encoder(texts), atol=1e-4, rtol=0
    )


def test_a_large_table_of_embeddings_is_rounded_too(tmp_path):
    model = tiny.save_encoder(tmp_path / "model", auto_class=AutoModelForSequenceClassification, vocab_size=9000)
    path = tiltyard.export(model, tmp_path / "out", onnx=True).onnx.path
    write_int8(path, rounded := tmp_path / "int8.onnx")
    assert rounded.stat().st_size < 0.4 * path.stat().st_size
    texts = [[4, 8000, 60, 5]]
    torch.testing.assert_close(OnnxEncoder(rounded)(texts), OnnxEncoder(path)(texts), atol=0.05, rtol=0)


def test_a_graph_of_the_users_is_kept_with_overwrite_too(exported, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(TiltyardError, match=r"already holds model\.onnx"):
        tiltyard.export(exported[0], tmp_path, onnx=True, overwrite=True)
    tiltyard.export(exported[0], tmp_path, overwrite=True)
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_without_proof_the_graph_stays_in_fp32(exported, tmp_path):
    model, _, rows = exported
    result = tiltyard.export(model, tmp_path, onnx=True, data=rows)
    assert not result.onnx.int8
    assert "More rows as --data" in result.onnx.reason
    assert b"MatMulInteger" not in result.onnx.path.read_bytes()


def test_predict_runs_an_exact_graph_where_there_are_no_kernels_and_never_a_stale_one(tmp_path, monkeypatch, capsys):
    def runs_graph():
        tiltyard.predict(out, [{"text": "one two"}, {"text": "say yes"}], tmp_path / "answers.jsonl", overwrite=True)
        answers = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
        return "Running model.onnx" in capsys.readouterr().err, [answer["prediction"] for answer in answers]

    out = tiltyard.export(with_head(tmp_path / "model", "label"), tmp_path / "out", onnx=True).out
    with_kernels = runs_graph()
    monkeypatch.setattr("tiltyard.contestants.runtime.FAMILIES", {})
    assert runs_graph() == (True, with_kernels[1]) != with_kernels
    (out / "config.json").write_text((out / "config.json").read_text() + " ")
    assert runs_graph() == with_kernels


def test_the_folder_loads_in_the_pipeline_and_holds_no_rows(exported, tmp_path):
    model, result, rows = exported
    texts = [row["text"] for row in rows[:6]]
    expected = predicted(model, texts, tmp_path / "a.jsonl")
    answers = pipeline("text-classification", str(result.out))(texts)
    assert [answer["label"] for answer in answers] == [row["prediction"] for row in expected]
    assert [answer["score"] for answer in answers] == pytest.approx([row["confidence"] for row in expected], abs=1e-4)
    names = {path.name for path in result.out.iterdir() if not path.name.startswith(".")}
    assert names == {
        "config.json",
        "lineage.json",
        "model.onnx",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_what_cannot_be_exported_is_said(exported, llama, tmp_path):
    model = exported[0]
    (tmp_path / "model.onnx").write_text("mine")
    for source, options, message in [
        (llama, {"onnx": True}, "--onnx is for encoders"),
        (model, {"gguf": True}, "Leave out --gguf"),
        (model.parent / "start", {}, "no head"),
        (model, {"onnx": True}, r"model\.onnx"),
    ]:
        with pytest.raises(TiltyardError, match=message):
            tiltyard.export(source, tmp_path, **options)
    assert (tmp_path / "model.onnx").read_text() == "mine"
