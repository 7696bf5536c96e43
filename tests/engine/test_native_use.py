"""Apart from test_native.py, whose last build of the kernels stays in place until that file ends."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from tiltyard.engine.kernels import int8, products
from tiltyard.engine.kernels.native import build, calls
from tiltyard.engine.probe import in_int8
from tiltyard.engine.sampling import c_step
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.tree import build_tree

pytestmark = pytest.mark.skipif(not build.compiles(), reason="needs a C compiler")


def test_nan_is_passed_on_so_that_the_loop_sees_it():
    x, segments = torch.arange(640.0).sin().view(1, 2, 40, 8), build_tree([np.arange(40, dtype=np.int32)]).segments
    broken = x.clone()
    broken[0, 0, 3, 0] = torch.nan
    assert calls.tree(x, broken, x, segments, 1.0)[0][0, 0, 3:].isnan().all()
    assert calls.swiglu(broken, x).isnan().sum() == calls.quantise(broken[0, 0])[1].isnan().sum() == 1


def test_a_kernel_is_used_only_if_it_agrees(capsys):
    def doubled(x):
        return 2 * x

    x = torch.arange(5.0)
    assert build.with_c_kernel(lambda x: 2.000001 * x)(doubled)(x).equal(2.000001 * x)
    wrong = build.with_c_kernel(lambda x: 2.1 * x)(doubled)
    assert wrong(0 * x).equal(0 * x) and wrong(x).equal(2 * x)
    assert capsys.readouterr().err.count("The C kernel for doubled is not used") == 1


def test_training_and_sampling_go_through_every_kernel(llama, monkeypatch):
    def use():
        model = tiny.make_model(llama)
        tiny.gradients(model, torch.cat(model(tiny.forest()).logprobs).sum())
        tiny.sampled(model, [[5, 6, 7]] * 2, [0, 1], Sampling(3, [], temperature=1.0))

    use()  # The first calls only put the kernels on trial.
    used = set()
    monkeypatch.setattr(calls, "call", lambda kernel, *given: used.add(kernel.__name__) or build.call(kernel, *given))
    use()
    rows = {"normalise", "normalise_back", "gated", "gated_back"}
    assert used == rows | {"forward", "backward", "attend", "thin"} | (
        {"product"} if products._WIDE_REGISTERS else set()
    )


def steps_compared(model, monkeypatch):
    """Sample, and return each decode step's logits from C and from torch. Some rows are equal, and leave in turn."""
    compared, real = [], c_step.CStep.logits

    def both(step, inputs, cache, in_torch):
        compared.append((step._in_c(inputs, cache), in_torch()))
        return real(step, inputs, cache, in_torch)

    monkeypatch.setattr(c_step.CStep, "logits", both)
    prompts = [list(range(5, 45))] * 4 + [[7, 8]]
    tiny.sampled(model, prompts, [0, 0, 1, 2, 3], Sampling(12, range(100, 125), temperature=1.0))
    assert len(compared) > 3
    return compared


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_every_decode_step_in_one_c_call_equals_torchs(models, architecture, monkeypatch, capsys):
    model = tiny.make_model(models(architecture))
    with torch.no_grad():
        for weight in model.parameters():  # New biases are zero, and new norms are all alike.
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.3)
    for in_c, in_torch in steps_compared(model, monkeypatch):
        torch.testing.assert_close(in_c, in_torch, rtol=1e-4, atol=1e-4)
    assert "not used" not in capsys.readouterr().err


def test_the_decode_step_hands_int8_weights_to_their_product(llama, monkeypatch):
    """The product is torch's here, so that this runs on a processor without VNNI too."""

    def at(address, kind, *shape):
        return torch.from_numpy(np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(kind)), shape))

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6, *[ctypes.c_long] * 3)
    def product(out, x, smoothing, integers, scales, row_sums, rows, outputs, inputs):
        real = ctypes.c_float
        weight = at(integers, ctypes.c_int8, outputs, inputs)
        factors = at(x, real, rows, inputs), at(smoothing, real, inputs), weight, at(scales, real, outputs)
        result = int8.thin_int8.__wrapped__(*factors, None)
        at(out, real, rows, outputs)[:] = result + at(row_sums, real, outputs) - weight.sum(1)

    monkeypatch.setattr(c_step.CStep, "_int8_product", ctypes.cast(product, ctypes.c_void_p).value)
    monkeypatch.setattr("tiltyard.engine.probe.int8_is_fast", lambda: True)
    monkeypatch.setattr("tiltyard.engine.probe._INT8_TOLERANCE", 1)
    for in_c, in_torch in steps_compared(in_int8(tiny.make_model(llama)), monkeypatch):
        assert (in_c - in_torch).norm() < 0.02 * in_torch.norm()


def test_a_decode_step_that_differs_is_left_to_torch(llama, monkeypatch, capsys):
    model, job = tiny.make_model(llama), ([[5, 6, 7]], [0], Sampling(6, []))
    expected = tiny.sampled(model, *job)
    real = c_step.CStep._in_c
    monkeypatch.setattr(c_step.CStep, "_in_c", lambda *args: -real(*args))
    assert tiny.sampled(model, *job) == expected
    assert "whole decode step is not used" in capsys.readouterr().err


def test_attention_of_an_unexpected_shape_never_reaches_c():
    q, segments = torch.ones(1, 2, 5, 8), build_tree([np.arange(5, dtype=np.int32)]).segments
    with pytest.raises(ValueError, match="unusual shape"):
        calls.tree(q, q[:, :, :4], q[:, :, :4], segments, 1.0)


def test_the_engine_passes_its_equality_tests_without_a_compiler():
    chosen = "(separate_rows or generates or dense_mask or near_the_exact) and (qwen or dense_mask)"
    command = [sys.executable, "-m", "pytest", "-qs", "tests/engine", "-k", chosen]
    done = subprocess.run(command, env=os.environ | {"CC": "no-such-compiler"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert (done.stdout + done.stderr).count("The C kernels could not be built") == 1
