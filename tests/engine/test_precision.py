"""Each reduced-precision path is held to the stock model's own error in that precision."""

import numpy as np
import pytest
import tiny
import torch

import tiltyard
from tiltyard.core.storage import read_record
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine import logprobs, windows
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.engine.kernels.packed import INT16_IS_FAST
from tiltyard.engine.rounding import in_int16
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.merged_lora import MergedProjector
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete


def test_a_confident_token_is_never_above_zero_and_as_exact_as_the_stock_heads(monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_PER_BLOCK", {"cpu": 1})
    draw, at = torch.Generator().manual_seed(0), torch.arange(300)
    weight, targets = torch.randn(1000, 64, generator=draw).bfloat16(), torch.randint(1000, (300,), generator=draw)
    hidden = 0.4 * weight[targets].float() + 0.1 * torch.randn(300, 64, generator=draw)
    exact = (hidden @ weight.float().T).log_softmax(-1)[at, targets]
    with torch.autocast("cpu", torch.bfloat16):
        ours, _ = logprobs.linear_logprobs(hidden, weight, at, targets)
        stock = (hidden @ weight.T).float().log_softmax(-1)[at, targets]
    assert ours.max() <= 0 and exact.median() > -0.01
    assert (ours - exact).abs().mean() <= (stock - exact).abs().mean() + 2e-6


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "scaled", "hybrid"])
def test_scoring_and_sampling_in_bf16_err_no_more_than_the_stock_model(models, architecture, monkeypatch):
    monkeypatch.setattr("tiltyard.engine.rounding.FOR_BF16", "bf16")
    exact, model = (tiny.make_model(models(architecture), precision=name) for name in ("fp32", "bf16"))
    requests = [Request([5, 6 + seed], seed, Sampling(30, [], 1.0, measure=True)) for seed in range(12)]
    said = [tokens for _, tokens in sorted(complete(Sampler(model), requests))]
    branches = [Branch.of(one.prompt, [token.id for token in own]) for one, own in zip(requests, said, strict=True)]
    with torch.no_grad():
        truth = torch.cat([tiny.plain_logprobs(exact.transformer, branch) for branch in branches])
        scored = torch.cat(model(branches).logprobs)
        with model.hardware.autocast():
            stock = torch.cat([tiny.plain_logprobs(model.transformer, branch) for branch in branches])
    sampled = torch.tensor([token.logprob for own in said for token in own])
    errors = [float((side - truth).square().mean().sqrt()) for side in (stock, scored, sampled)]
    assert 0 < max(errors[1:]) < 1.25 * errors[0]
    assert (model.route.sampling == "bf16") == (model.route.path == "lean" and compiles())


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_leak_between_rows_is_caught_though_it_is_within_bf16s_rounding(models, architecture, monkeypatch, capsys):
    right = windows.tree_attention

    def leaky(segments):
        def attend(layer, q, k, v, scale):
            out = right(segments)(layer, q, k, v, scale)
            causal = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return out.lerp(causal.to(out), 0.1) if layer else out

        return attend

    monkeypatch.setattr(windows, "tree_attention", leaky)
    assert tiny.make_model(models(architecture), precision="bf16").route.path == "plain"
    assert "its rows affect one another" in capsys.readouterr().err


def test_a_mixture_keeps_its_tree_in_bf16(models):
    model = tiny.make_model(models("experts"), precision="bf16")
    assert model.route.path == "tree" and np.isfinite(model(tiny.forest()).logprobs[0].sum().item())


def test_sampling_in_bf16_keeps_an_update_that_is_below_the_weights_rounding(llama):
    """Each weight's update is a quarter of its rounding step, and their sum is the whole result."""
    layer = tiny.make_model(llama, precision="bf16").transformer.model.layers[0].mlp.down_proj
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        layer.weight.fill_(1)[:, ::2] *= -1
        layer.lora_A["default"].weight.fill_(1 / layer.scaling["default"]), layer.lora_B["default"].weight.fill_(2**-12)
        x = torch.ones(3, layer.in_features, dtype=torch.bfloat16)
        assert MergedProjector()(x, layer)[0].unique().tolist() == layer(x).unique().tolist() == [48 * 2**-10]
    if compiles():
        with torch.no_grad():
            assert MergedProjector("bf16")(x.float(), layer)[0].mean() == pytest.approx(48 * 2**-10, rel=0.1)


@pytest.mark.skipif(not (INT16_IS_FAST and compiles()), reason="needs AVX2 and a C compiler")
@pytest.mark.parametrize(("architecture", "full"), [("qwen2", False), ("llama", True), ("hybrid", False)])
def test_int16_stays_near_the_exact_scores_and_gradients(models, monkeypatch, architecture, full):
    monkeypatch.setattr("tiltyard.engine.rounding.NARROWEST_FOR_INT16", 0)
    exact = tiny.make_model(models(architecture), full, precision="auto")

    def computed(model):
        logprobs = torch.cat(list(model(tiny.forest()).logprobs))
        return logprobs.detach(), torch.cat([part.flatten() for part in tiny.gradients(model, logprobs.sum()).values()])

    for rounded, expected in zip(computed(in_int16(exact)), computed(exact), strict=True):
        assert 0 < (rounded - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.skipif(not (INT16_IS_FAST and compiles()), reason="needs AVX2 and a C compiler")
@pytest.mark.usefixtures("no_charts")
def test_a_run_rounds_by_default_and_keeps_its_arithmetic_when_resumed(llama, tmp_path, monkeypatch):
    def arithmetic(out, steps, is_faster, **options):
        monkeypatch.setattr("tiltyard.engine.rounding.NARROWEST_FOR_INT16", 0 if is_faster else 999)
        tiltyard.sft(llama, tiny.sums(8), tmp_path / out, holdout=0, max_steps=steps, cpu=True, **options)
        return read_record(tmp_path / out / "run.json")["arithmetic"]

    assert [arithmetic("rounded", steps, True) for steps in (1, 2)] == ["int16", "int16"]
    assert [arithmetic("begun", 1, False), arithmetic("begun", 2, True)] == ["fp32", "fp32"]
    assert arithmetic("exact", 1, True, precision="fp32") == "fp32"
