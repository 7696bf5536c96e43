"""The probe must catch a layer whose forward pass is right, and whose backward pass is missing or wrong."""

import pytest
import tiny
import torch
from transformers.models.granite import modeling_granite
from transformers.models.qwen3_5 import modeling_qwen3_5

import tiltyard
from tiltyard import TiltyardError
from tiltyard.engine import attention, logprobs, probe
from tiltyard.engine.kernels import layers
from tiltyard.models.hardware import choose_hardware


def with_gradient(value, source):
    """Return `value`, whose gradient goes to `source` in its place."""
    return value.detach() + (source - source.detach()).to(value.dtype)


def rotary_unseen_by_autograd(monkeypatch):
    """As a kernel that writes its result over a copy of its input."""
    rotate = modeling_granite.apply_rotary_pos_emb

    def unseen(q, k, *codes):
        return tuple(map(with_gradient, rotate(q, k, *codes), (q, k)))

    monkeypatch.setattr(modeling_granite, "apply_rotary_pos_emb", unseen)


def norm_without_backward(monkeypatch):
    norm = modeling_granite.GraniteRMSNorm.forward
    monkeypatch.setattr(modeling_granite.GraniteRMSNorm, "forward", lambda module, x: norm(module, x).detach())


def mlp_with_half_its_gradient(monkeypatch):
    mlp = modeling_granite.GraniteMLP.forward

    def halved(module, x):
        return with_gradient(out := mlp(module, x), out / 2)

    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", halved)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("damage", [rotary_unseen_by_autograd, norm_without_backward, mlp_with_half_its_gradient])
def test_a_stock_layer_with_a_wrong_backward_pass_stops_training(models, monkeypatch, damage, precision):
    """Every path runs these layers, so they would all agree with the stock model."""
    folder = models("scaled")
    expected = tiny.make_model(folder, precision=precision)(tiny.forest()).logprobs
    answer = tiltyard.chat(folder, max_new_tokens=3, temperature=0).ask("Hi")
    damage(monkeypatch)
    with pytest.raises(TiltyardError, match="granite would train on wrong gradients"):
        tiny.make_model(folder, precision=precision)
    assert tiltyard.chat(folder, max_new_tokens=3, temperature=0).ask("Hi") == answer
    monkeypatch.setattr(probe, "trains", lambda _: False)
    torch.testing.assert_close(tiny.make_model(folder, precision=precision)(tiny.forest()).logprobs, expected)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_the_plain_path_is_checked_too(models, monkeypatch, full):
    mixer = modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward
    monkeypatch.setattr(modeling_qwen3_5.Qwen3_5GatedDeltaNet, "forward", lambda *a, **k: mixer(*a, **k).detach())
    with pytest.raises(TiltyardError, match=r"disagrees with its forward pass after linear_attn\."):
        tiny.make_model(models("hybrid"), full)


def damage_backward(monkeypatch, function, place, factor):
    """Multiply one of the gradients that a hand-written backward pass returns."""
    backward = function.backward

    def damaged(context, *gradients):
        results = list(backward(context, *gradients))
        results[place] = None if results[place] is None else results[place] * factor
        return tuple(results)

    monkeypatch.setattr(function, "backward", staticmethod(damaged))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("function", "place", "factor", "route"),
    [
        (layers.Rope, 0, 0.0, ("tree", True)),
        (layers.Glu, 0, 0.5, ("tree", True)),
        (layers.LoraProducts, 2, 0.0, ("tree", False)),  # The A matrices', which a new adapter hides.
        (attention._MergedAttention, 1, -1.0, ("plain", True)),
    ],
    ids=["rotary", "gate", "adapter", "attention"],
)
def test_a_fast_path_with_a_wrong_backward_pass_is_not_taken(
    llama, monkeypatch, function, place, factor, route, precision
):
    damage_backward(monkeypatch, function, place, factor)
    model = tiny.make_model(llama, precision=precision)
    assert (model.route.path, model.route.fast_linears) == route
    with model.hardware.autocast():
        stock = torch.cat([tiny.plain_logprobs(model.transformer, branch) for branch in tiny.forest()])
    ours, theirs = (tiny.gradients(model, side.sum()) for side in (torch.cat(model(tiny.forest()).logprobs), stock))
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() < (1e-3 if precision == "fp32" else 0.1) * expected.norm()


def test_a_new_adapter_is_checked_in_both_its_matrices_and_left_as_it_was(llama, monkeypatch):
    damage_backward(monkeypatch, layers.LoraProducts, 2, 0.0)
    model = tiltyard.load(llama)
    assert (model.route.path, model.route.fast_linears, model.tokens_given) == ("tree", False, 0)
    assert not any(part.any() for name, part in model.named_parameters() if "lora_B" in name)
    assert all(part.grad is None for part in model.parameters())


def test_a_wrong_backward_pass_that_no_path_avoids_stops_training(llama, monkeypatch):
    damage_backward(monkeypatch, logprobs._LogSumExp, 0, 0.0)
    with pytest.raises(TiltyardError, match=r"its gradient for \S+ differs"):
        tiny.make_model(llama)


def test_a_model_that_only_answers_makes_no_backward_pass(llama, monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", None)
    monkeypatch.setattr(torch.autograd, "grad", None)
    frozen = tiny.AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    assert probe.probed(frozen, choose_hardware(cpu=True)).route.path == "lean"
