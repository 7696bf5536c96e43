"""Serving models that give a number."""

import json

import pytest
from loopback import serving
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import tiltyard


@pytest.mark.parametrize("output", ["score", "reward"])
def test_a_served_score_is_the_pipelines(served, ticket_encoder, tmp_path, output):
    config = AutoConfig.from_pretrained(ticket_encoder)
    config.update({"id2label": {0: output}, "label2id": {output: 0}, "problem_type": "regression"})
    config.update({"initializer_range": 0.5, "last_layer_averages": False})
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(ticket_encoder).save_pretrained(tmp_path)
    expected = pipeline("text-classification", str(tmp_path))({"text": "My card", "text_pair": "is late"})["score"]

    create = served(tmp_path).chat.completions.create
    pair = [{"role": "user", "content": "Text 1: My card\nText 2: is late"}]
    choice = create(model="any", messages=pair, logprobs=True).choices[0]
    assert (float(choice.message.content), choice.confidence) == (pytest.approx(expected, abs=1e-3), None)
    wrapped = create(model="any", messages=pair, response_format={"type": "json_object"}).choices[0]
    assert list(json.loads(wrapped.message.content).values()) == [float(choice.message.content)]
    if output == "reward":
        chat = [{"role": "user", "content": "My card"}, {"role": "assistant", "content": "is late"}]
        assert create(model="any", messages=chat).choices[0].message.content == choice.message.content
    with serving(lambda request: "3") as paid, pytest.raises(tiltyard.TiltyardError, match="no confidence"):
        served(tmp_path, fallback=f"{paid.url}#rater", min_confidence=0.5)
