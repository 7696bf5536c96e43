"""Apart from test_native.py, whose last build of the kernels stays in place until that file ends."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from tiltyard.engine.kernels import products
from tiltyard.engine.kernels.native import build, calls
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
