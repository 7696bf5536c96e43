import pytest
import tiny
import torch

import tiltyard
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log
from tiltyard.engine.kernels.int8 import Int8Matrix, int8_is_fast, quantise, smoothing_factors
from tiltyard.engine.kernels.native.build import compiles
from tiltyard.engine.rounding import in_int8

pytestmark = pytest.mark.skipif(not compiles(), reason="needs a C compiler")
needs_vnni = pytest.mark.skipif(not int8_is_fast(), reason="needs a processor with VNNI")


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@needs_vnni
def test_balancing_keeps_a_huge_channel_from_drowning_the_rest():
    torch.manual_seed(0)
    x, weight = torch.randn(64, 96), torch.randn(40, 96)
    x[:, 5], weight[:, 5] = 300 * x[:, 5], weight[:, 5] / 300
    balance = smoothing_factors(x, [weight])
    assert error(Int8Matrix(weight, balance)(quantise(x, balance)), x @ weight.T) < 0.02
    assert error(Int8Matrix(weight)(quantise(x)), x @ weight.T) > 0.2


@needs_vnni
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


def test_a_model_that_int8_moves_too_far_stays_exact(llama, monkeypatch, capsys):
    monkeypatch.setattr("tiltyard.engine.rounding._INT8_TOLERANCE", 1e-5)
    assert in_int8(tiny.make_model(llama)).route.sampling == "fp32"
    assert "int8 is not used" in capsys.readouterr().err


@pytest.mark.usefixtures("no_charts")
def test_a_model_is_used_in_int8_only_if_it_was_duelled_in_it_and_a_king_never_is(llama, tmp_path):
    def arithmetic(folder, role="model", **options):
        return open_contestant(tmp_path / folder, role, AnswerSettings(cpu=True, **options)).model.route.sampling

    for out, holdout, int8 in (("duelled", 8, True), ("not duelled", 0, True), ("exact", 8, False)):
        tiltyard.sft(llama, tiny.sums(), tmp_path / out, holdout=holdout, int8=int8, max_steps=1, metric="loss")
    assert arithmetic("duelled") == "int8"
    assert arithmetic("duelled", int8=False) == arithmetic("duelled", precision="fp32") == "fp32"
    assert arithmetic("not duelled") == arithmetic("exact") == "fp32"

    def losses(run, side):
        return [outcome["score"] for outcome in read_log(tmp_path / run / f"duel/{side}.jsonl")]

    assert losses("duelled", "king") == losses("exact", "king")
    assert losses("duelled", "challenger") != losses("exact", "challenger")
    held_out = tmp_path / "duelled/holdout.jsonl"
    tiltyard.duel(tmp_path / "duelled", tmp_path / "duelled", held_out, tmp_path / "again/duel", metric="loss")
    assert losses("again", "challenger") == losses("duelled", "challenger") != losses("again", "king")


def test_grpo_learns_from_int8_rollouts(llama, tmp_path):
    changes = [
        "trainer.max_steps=20",
        "trainer.gradient_accumulation_steps=32",
        "data.holdout=10",
        "duel={temperature: 0.9, samples: 16, strict_length: true}",
        "trainer.int8=true",
    ]
    assert tiltyard.grpo(tiny.grpo_config(llama, tmp_path), changes).verdict == "go"
