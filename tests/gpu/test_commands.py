"""The jobs of `pretend/jobs.py` and a few more, on a GPU in fp16 and bf16, held to the CPU in fp32."""

from contextlib import contextmanager
from functools import partial

import pytest
import tiny
import torch
from pretend import jobs
from pretend.comparing import (
    TOLERANCES,
    ask_twice,
    assert_follows,
    inputs,  # noqa: F401
    last_checkpoint,
    near,
    train_twice,
)
from search.test_auto import rows as labelled_rows
from serving.conftest import served  # noqa: F401

import tiltyard
from tiltyard.core.storage import read_record

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
# A GPU draws other dropout masks. And at the jobs' rate the tiny encoder diverges, which magnifies rounding.
OPTIONS = {"robot train": {"dropout": 0}, "robot train, joints": {"dropout": 0}, "sft, encoder": {"lr": 1e-5}}


@contextmanager
def on_cpu():
    """Within this, the machine has no GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@contextmanager
def on_gpu(precision):
    """Within this, `precision` is the GPU's best. Something must be computed there."""
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: precision == "bf16")
        yield
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", jobs.TRAINING)
def test_training_follows_the_cpu_and_resumes(name, precision, tmp_path, monkeypatch):
    train = partial(jobs.TRAINING[name], **OPTIONS.get(name, {}))
    with on_cpu():
        train(tmp_path / "cpu")
    resumed = tmp_path / "gpu" / "run"
    with on_gpu(precision):
        unbroken = train_twice(train, resumed, monkeypatch)
    assert read_record(unbroken / "run.json")["precision"] == precision
    assert_follows(unbroken, tmp_path / "cpu", name, precision)

    # A GPU adds some gradients in no fixed order, so two runs differ by rounding.
    assert tiny.column(resumed, "loss") == near(tiny.column(unbroken, "loss"), 1e-3)
    found = last_checkpoint(resumed)
    for key, expected in last_checkpoint(unbroken).items():
        if not torch.equal(found[key], expected):
            assert (found[key] - expected).norm() <= TOLERANCES[precision] * expected.norm(), key


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", jobs.ANSWERING)
def test_answers_are_the_cpus(name, precision, tmp_path):
    if (name, precision) == ("predict, images", "bf16"):
        pytest.skip("this random model's two likeliest tokens are closer than bf16 can tell")
    answer = jobs.ANSWERING[name]
    with on_cpu():
        expected = answer(tmp_path / "cpu")
    with on_gpu(precision):
        found = answer(tmp_path / "gpu")
    assert expected
    assert found == [near(x, TOLERANCES[precision]) if isinstance(x, float) else x for x in expected]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("model", ["model", "hybrid", "encoder"])
def test_a_server_answers_as_on_the_cpu(model, precision, served):  # noqa: F811
    with on_cpu():
        expected = ask_twice(served(model))
    with on_gpu(precision):
        assert ask_twice(served(model)) == expected


@pytest.mark.parametrize("precision", TOLERANCES)
def test_an_adapter_on_4_bit_weights_follows_the_cpu(precision, tmp_path):
    pytest.importorskip("bitsandbytes")
    wide = tiny.save_model(tmp_path / "wide", hidden_size=64, intermediate_size=64, head_dim=16)
    options = jobs.ADAPTED | {"load_in_4bit": True}
    with on_cpu():
        tiltyard.sft(wide, "rows.jsonl", tmp_path / "cpu", **options)
    with on_gpu(precision):
        tiltyard.sft(wide, "rows.jsonl", tmp_path / "gpu", **options)
    assert_follows(tmp_path / "gpu", tmp_path / "cpu", "sft", precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_auto_trains_an_encoder_and_beats_a_constant_answer(precision, tmp_path):
    rows = [row | {"old": "fruit"} for row in labelled_rows(260, noise=0.3)]
    options = {"model": tiny.save_encoder(tmp_path / "encoder"), "holdout": 40, "king": "column:old", "frozen": False}
    with on_gpu(precision):
        result = tiltyard.auto(rows, tmp_path / "run", **options)
    assert result.verdict == "go"
    assert read_record(result.out / "candidates/fine-tuned/run.json")["precision"] == precision
