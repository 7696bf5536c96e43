"""An encoder is not trained on texts that its tokenizer cannot read."""

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.data.rows.row import as_prompt
from tiltyard.methods.readability import MULTILINGUAL_ENCODER, readability

ENGLISH = "although the card was cheaper yesterday i am afraid throughout"
INDONESIAN = "meskipun kartu itu lebih murah kemarin saya takut"


def wordpiece(words):
    letters = [prefix + letter for letter in "abcdefghijklmnopqrstuvwxyz" for prefix in ("", "##")]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *words.split()])
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def asked(texts):
    return [as_prompt([{"role": "user", "content": text}]) for text in texts]


@pytest.mark.parametrize(
    ("vocabulary", "text", "expected", "is_read"),
    [
        (ENGLISH, ENGLISH, (0, 0), True),
        (ENGLISH, "the card was lost", (0, 0.25), True),
        (ENGLISH, INDONESIAN, (0, 1), False),
        ("kartu", INDONESIAN, (0, 0), True),  # A language's own vocabulary may well split most of its words.
        (ENGLISH, "the card กขคงจฉชซญ", (9 / 16, 1 / 3), False),
        (ENGLISH, "the card was 😀", (1 / 11, 0), True),
    ],
)
def test_unknown_characters_and_split_words_are_counted(vocabulary, text, expected, is_read):
    found = readability(wordpiece(vocabulary), asked([text] * 50))
    assert found == pytest.approx(expected)
    assert (found.fault is None) == is_read


def test_a_run_stops_before_it_trains_or_asks_a_teacher(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    tokenizer = wordpiece(ENGLISH)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    (tmp_path / "teacher.py").write_text("def answer(messages):\n    raise AssertionError\n")
    rows = [
        {"text": text, "label": label} for text, label in zip("😀👍😡👎", ["good", "good", "bad", "bad"], strict=True)
    ]
    job = (tmp_path / "start", rows, tmp_path / "run")

    refusal = f"100% of their characters are unknown.*--model {MULTILINGUAL_ENCODER}"
    with pytest.raises(TiltyardError, match=refusal):
        tiltyard.sft(*job, holdout=0)
    with pytest.raises(TiltyardError, match=refusal):
        tiltyard.distill(f"{tmp_path}/teacher.py:answer", *job)
    assert not (tmp_path / "run").exists()
    assert (tiltyard.sft(*job, holdout=0, max_steps=1, skip_tokenizer_check=True).out / "model.safetensors").exists()
