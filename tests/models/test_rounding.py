"""Saved encoders and reward models give their own numbers in 16 bits too."""

import pytest
import tiny
import torch
from generation.test_labels import encoder
from transformers import AutoModelForSequenceClassification

import tiltyard
from tiltyard.contestants.reward_model import RewardModel
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.data.rows.row import Row
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate

TEXTS = [[5, 6, 7, 8], [90, 91, 92, 93], [200, 7, 150, 31]]


def layer_norm_in_fp16(norm, x):
    """LayerNorm as a runtime computes it that has no fused kernel, and no wider type for the squares or their sum."""
    centred = x - x.mean(-1, keepdim=True)
    variance = (centred * centred).sum(-1, keepdim=True) / x.shape[-1]
    return centred / (variance + norm.eps).sqrt() * norm.weight + norm.bias


@pytest.mark.parametrize("gain", [0.3, 10])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
@torch.no_grad()
def test_a_saved_encoder_is_safe_in_fp16_and_trains_on_from_the_same_weights(tmp_path, monkeypatch, kind, gain):
    cpu = choose_hardware(cpu=True)
    trained = Encoder(locate(encoder(tmp_path / "start", kind)), cpu, False, ["a", "b"])
    last_norm = trained.network.base_model.encoder.layer[-1].output.LayerNorm
    last_norm.weight.normal_(gain, gain / 4)
    last_norm.bias.normal_(0, gain / 4)
    expected = trained(TEXTS)
    trained.save(tiny.make_tokenizer(None), 1.0, tmp_path / "saved")

    reopened = Encoder(locate(tmp_path / "saved"), cpu, False, ["a", "b"])
    torch.testing.assert_close(reopened.state_dict(), trained.state_dict(), rtol=0, atol=0)

    half = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved", dtype=torch.float16)
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", layer_norm_in_fp16)
    torch.testing.assert_close(half(torch.tensor(TEXTS)).logits.float(), expected, rtol=0, atol=3e-3)
    assert expected.std(0).min() > 0.01


def test_a_reward_model_keeps_a_light_adapter_where_the_device_computes_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums(4)]
    run = tiltyard.reward(base, pairs, tmp_path / "run", holdout=0, max_steps=3, lr=1e-4).out
    cases = [(Row(messages=[{"role": "user", "content": "One?"}]), [{"role": "assistant", "content": "Two"}])]
    exact, rounded = (RewardModel(locate(run), AnswerSettings(precision=name))(cases) for name in ("fp32", "bf16"))
    assert rounded == exact != [0]
