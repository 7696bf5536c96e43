import pytest
import tiny
import torch

import tiltyard
from tiltyard.engine.kernels.int8 import Int8Matrix, int8_is_fast, quantise, smoothing_factors
from tiltyard.engine.probe import in_int8

pytestmark = pytest.mark.skipif(not int8_is_fast(), reason="needs a processor with VNNI")


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


def test_balancing_keeps_a_huge_channel_from_drowning_the_rest():
    torch.manual_seed(0)
    x, weight = torch.randn(64, 96), torch.randn(40, 96)
    x[:, 5], weight[:, 5] = 300 * x[:, 5], weight[:, 5] / 300
    balance = smoothing_factors(x, [weight])
    assert error(Int8Matrix(weight, balance)(quantise(x, balance)), x @ weight.T) < 0.02
    assert error(Int8Matrix(weight)(quantise(x)), x @ weight.T) > 0.2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("architecture", "layers"), [("llama", None), ("qwen2", None), ("qwen2", 1)])
def test_scores_and_gradients_stay_near_the_exact_ones(models, architecture, layers, precision):
    model, branches = tiny.make_model(models(architecture), precision=precision, lora_layers=layers), tiny.forest()

    def computed():
        logprobs = torch.cat(list(model(branches).logprobs))
        return logprobs.detach(), torch.cat([part.flatten() for part in tiny.gradients(model, logprobs.sum()).values()])

    exact = computed()
    model = in_int8(model)
    scores, gradients = map(error, computed(), exact)
    assert 0 < scores < 0.02 and 0 < gradients < 0.15


def test_other_models_stay_exact(models, capsys):
    model = tiny.make_model(models("gpt2"))
    model = in_int8(model)
    assert model.route.int8 is None and "int8 is not used" in capsys.readouterr().err


def test_grpo_learns_from_int8_rollouts(llama, tmp_path):
    changes = [
        "trainer.max_steps=20",
        "trainer.gradient_accumulation_steps=32",
        "data.holdout=10",
        "duel={temperature: 0.9, samples: 16, strict_length: true}",
        "trainer.int8=true",
    ]
    assert tiltyard.grpo(tiny.grpo_config(llama, tmp_path), changes).verdict == "go"
