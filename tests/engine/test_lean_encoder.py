"""An encoder's fast path gives what transformers' own code gives."""

import json

import pytest
import tiny
import torch
from generation.test_labels import encoder as save_encoder
from generation.test_labels import tickets
from transformers import AutoModel, AutoModelForSequenceClassification

import tiltyard
from tiltyard.contestants.frozen_encoder import FrozenEncoder
from tiltyard.data.rows.row import as_prompt
from tiltyard.engine.encoder import layers, lean
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.engine.kernels import linears, packed
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate

pytestmark = pytest.mark.skipif(not compiles(), reason="needs a C compiler")
TEXTS = [list(range(5, 5 + length)) for length in (1, 16, 50, 7, 33)]


def opened(folder, labels=("a", "b", "c"), precision="fp32"):
    return Encoder(locate(folder), choose_hardware(cpu=True, precision=precision), False, labels)


def logits_and_gradients(encoder):
    encoder.zero_grad(set_to_none=False)
    logits = encoder(TEXTS)
    logits.square().sum().backward()
    return logits.detach(), torch.cat(
        [weight.grad.flatten() for weight in encoder.parameters() if weight.requires_grad]
    )


@pytest.mark.parametrize("kind", lean.FAMILIES)
def test_logits_and_gradients_are_the_stock_models(tmp_path, kind):
    encoder = opened(save_encoder(tmp_path, kind))
    with torch.no_grad():
        for weight in encoder.parameters():  # New biases are zero, and new attention is nearly uniform.
            weight.add_(torch.randn_like(weight), alpha=0.2)
    expected = logits_and_gradients(encoder)
    assert with_fast_path(encoder, training=True).fast_path
    torch.testing.assert_close(logits_and_gradients(encoder), expected, rtol=1e-3, atol=1e-4)

    for arithmetic, error in [("bf16", 0.05), ("int16", 0.002)]:
        encoder.fast_path = lean.LeanEncoder(encoder.network, arithmetic)
        for rounded, exact in zip(logits_and_gradients(encoder), expected, strict=True):
            assert 0 < (rounded - exact).norm() < error * exact.norm()


def test_gelu_and_its_gradient_are_torchs():
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e4, 1e4])]).requires_grad_()
    ours, theirs = layers.gelu(x, head_size=8), torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), atol=1e-6, rtol=1e-6)
    assert layers.gelu(torch.tensor([torch.nan]), head_size=8).isnan()


@pytest.mark.parametrize("retrained", [False, True])
@torch.no_grad()
def test_the_averaging_layer_is_skipped_only_while_it_averages(tmp_path, monkeypatch, retrained):
    opened(save_encoder(tmp_path / "start")).save(tiny.make_tokenizer(None), 1.0, tmp_path / "saved")
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    if retrained:
        stock.bert.encoder.layer[-1].output.dense.bias.normal_()
        stock.save_pretrained(tmp_path / "saved")
    encoder = with_fast_path(opened(tmp_path / "saved", labels=None))
    calls = []
    monkeypatch.setattr(lean, "attention", lambda *args: calls.append(args) or layers.attention(*args))
    expected = torch.cat([stock(torch.tensor([text])).logits for text in TEXTS])
    torch.testing.assert_close(encoder(TEXTS), expected)
    assert len(calls) == stock.config.num_hidden_layers - (not retrained)


@pytest.mark.parametrize("kind", ["bert", "mpnet", "distilbert"])
def test_frozen_layers_are_computed_once_for_each_text(tmp_path, monkeypatch, kind):
    encoder = opened(save_encoder(tmp_path, kind))
    encoder.freeze_layers(1)
    expected = logits_and_gradients(encoder)
    assert with_fast_path(encoder, training=True).fast_path
    encoder.train()(TEXTS[1:3])
    tokens = []
    monkeypatch.setattr(lean, "attention", lambda q, *args: tokens.append(len(q)) or layers.attention(q, *args))
    for _ in range(2):
        torch.testing.assert_close(logits_and_gradients(encoder.eval()), expected, rtol=1e-3, atol=1e-4)
    assert tokens == [1 + 7 + 33, 107, 107]


def test_a_wrong_gradient_leaves_the_stock_model_and_one_line(tmp_path, monkeypatch, capsys):
    def halved_gradient(*args):
        out = layers.attention(*args)
        return (out + out.detach()) / 2

    monkeypatch.setattr(lean, "attention", halved_gradient)
    encoder = opened(save_encoder(tmp_path))
    assert with_fast_path(encoder).fast_path
    capsys.readouterr()
    assert not with_fast_path(encoder, training=True).fast_path
    assert capsys.readouterr().err.count("without the fast path: it differs from transformers in the gradient") == 1


def test_dropout_keeps_its_share_and_its_backward_pass_drops_the_same():
    x = torch.ones(500, 64, requires_grad=True)
    out = layers.add_dropped(x, torch.zeros(500, 64), 0.25, head_size=8)
    out.sum().backward()
    kept = (out > 0).float()
    torch.testing.assert_close(out, kept / 0.75)
    assert torch.equal(x.grad, out)
    assert (kept.mean(0) - 0.75).abs().max() < 0.08
    assert (kept.mean(1) - 0.75).abs().max() < 0.25
    assert not torch.equal(out, layers.add_dropped(x, torch.zeros(500, 64), 0.25, head_size=8))


def test_attention_with_dropout_has_the_gradients_of_its_own_mask():
    size = 8
    packing = layers.Packing(torch.tensor([0, size]), size)
    q, k, v = inputs = [torch.randn(size, size, requires_grad=True) for _ in "qkv"]
    torch.manual_seed(0)
    # Values that are the identity show the probabilities.
    mask = layers.attention(q, k, torch.eye(size), None, packing, 1, 0.5) > 0
    torch.manual_seed(0)
    actual = layers.attention(q, k, v, None, packing, 1, 0.5)
    expected = ((q @ k.T / size**0.5).softmax(1) * mask * 2) @ v
    assert 16 < mask.sum() < 48
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected)))


@pytest.mark.skipif(not packed.INT16_IS_FAST, reason="needs AVX2")
def test_only_an_open_precision_gets_int16_and_only_while_it_is_close(tmp_path, monkeypatch):
    def arithmetic(precision):
        return with_fast_path(opened(tmp_path, precision=precision)).fast_path.linears.arithmetic

    save_encoder(tmp_path)
    monkeypatch.setattr("tiltyard.engine.encoder.probe.NARROWEST_FOR_INT16", 0)
    assert arithmetic("auto") == "int16"
    assert arithmetic("fp32") == "fp32"
    monkeypatch.setattr(linears, "pack", lambda weight, kind: packed.pack(weight * 3, kind))
    assert arithmetic("auto") == "fp32"


@torch.no_grad()
def test_a_close_call_in_int16_is_decided_exactly(tmp_path, monkeypatch):
    trained = opened(save_encoder(tmp_path / "start"), labels=("a", "b"))
    trained.head.weight.mul_(30)
    trained.head.bias.sub_(trained(TEXTS)[2])  # That text is a tie.
    trained.save(tiny.make_tokenizer(None), 1.0, tmp_path / "saved")
    encoder = opened(tmp_path / "saved", labels=None)
    encoder.fast_path = lean.LeanEncoder(encoder.network, "fp32")
    exact = encoder(TEXTS)
    encoder.fast_path = lean.LeanEncoder(encoder.network, "int16")
    monkeypatch.setattr(linears, "pack", lambda weight, kind: packed.pack(weight * 1.02, kind))  # So that it shows.
    is_exact = (encoder(TEXTS) - exact).abs().amax(1) < 1e-5
    assert is_exact.tolist() == [False, False, True, False, False]
    torch.testing.assert_close(encoder.head(encoder.head_inputs(TEXTS)), encoder(TEXTS))


def test_a_run_takes_bf16_where_it_is_fast_and_keeps_its_precision_when_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
    model = save_encoder(tmp_path / "start")

    def precision_of(out, steps, fast):
        monkeypatch.setattr("tiltyard.methods.encoder_objective.bf16_is_fast", lambda cpu: fast)
        tiltyard.sft(model, tickets(24), tmp_path / out, holdout=0, max_steps=steps, cpu=True)
        return json.loads((tmp_path / out / "run.json").read_text())["precision"]

    assert precision_of("resumed", steps=1, fast=False) == "fp32"
    assert precision_of("resumed", steps=2, fast=True) == "fp32"
    assert precision_of("new", steps=1, fast=True) == "bf16"


@torch.no_grad()
def test_frozen_features_are_the_stock_models_states_and_their_mean(tmp_path):
    frozen = FrozenEncoder(locate(save_encoder(tmp_path)))
    texts = ["my card was lost on the train", "hello", "a refund please"]
    rows = [as_prompt([{"role": "user", "content": text}]) for text in texts]
    stock = AutoModel.from_pretrained(tmp_path)
    expected = [stock(torch.tensor([frozen.renderer.tokenizer.encode(text)]))[0][0] for text in texts]
    torch.testing.assert_close(frozen.token_features(rows), expected)
    torch.testing.assert_close(frozen.features(rows), torch.stack([states.mean(0) for states in expected]))
