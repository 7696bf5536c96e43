"""Apart from test_native.py, whose last build of the kernels stays in place until that file ends."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from families import save_family
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.engine.kernels import products
from tiltyard.engine.kernels.native import build, calls
from tiltyard.engine.sampling import c_draw, c_step
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import ActiveRequest, Request, draw_tokens
from tiltyard.engine.tree import build_tree

pytestmark = pytest.mark.skipif(not build.compiles(), reason="needs a C compiler")


def test_nan_is_passed_on_so_that_the_loop_sees_it():
    x, segments = torch.arange(640.0).sin().view(1, 2, 40, 8), build_tree([np.arange(40, dtype=np.int32)]).segments
    broken = x.clone()
    broken[0, 0, 3, 0] = torch.nan
    assert calls.tree(x, broken, x, segments, 1.0)[0][0, 0, 3:].isnan().all()
    assert calls.glu(broken, x, False).isnan().sum() == calls.quantise(broken[0, 0])[1].isnan().sum() == 1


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


LEAN = ["llama", "qwen2", "qwen3", "sliding", "Gemma 3", "SmolLM3", "Phi-3 and 4"]


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [*((name, "fp32") for name in LEAN), ("qwen2", "int16"), ("qwen2", "int8"), ("qwen2", "bf16")],
)
def test_every_decode_step_in_one_c_call_equals_torchs(models, tmp_path, name, arithmetic, monkeypatch, capsys):
    """Some rows are equal, they leave in turn, and one grows past any window."""
    if name not in tiny.ARCHITECTURES:
        save_family(name, tmp_path)
    model = tiny.make_model(models(name) if name in tiny.ARCHITECTURES else tmp_path).rerouted(sampling=arithmetic)
    with torch.no_grad():
        for weight in model.parameters():  # New biases are zero, and new norms are all alike.
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.3)
    gaps, real = [], c_step.CStep.tokens

    def compared(self, running, step, cache):
        in_c, in_torch = self.logits(step, cache), step.logits(model, self._project, cache)
        gaps.append(float((in_c - in_torch).norm() / in_torch.norm()))
        return real(self, running, step, cache)

    job = (
        [list(range(5, 45))] * 4 + [[7, 8]],
        [0, 0, 1, 2, 3],
        Sampling(14, range(100, 115), temperature=1.0, top_p=0.9),
    )
    monkeypatch.setattr(c_step.CStep, "tokens", compared)
    torch.set_num_threads(3)
    try:
        sampled = tiny.sampled(model, *job)
    finally:
        torch.set_num_threads(1)
    assert len(gaps) > 3 and max(gaps) < (1e-5 if arithmetic == "fp32" else 1e-2)
    assert "not used" not in capsys.readouterr().err
    if arithmetic == "fp32":
        monkeypatch.setattr(c_step.CStep, "suits", lambda _: False)
        assert tiny.sampled(model, *job) == sampled


SAMPLINGS = st.builds(
    Sampling,
    max_new_tokens=st.just(1),
    stop_ids=st.just([]),
    temperature=st.sampled_from([0, 1e-30, 0.5, 1, 1e30]),
    top_k=st.sampled_from([0, 1, 7, 400, 10**6]),
    top_p=st.sampled_from([1, 0.9, 0.33, 0]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 0.5, 3]),
    measure=st.just(True),
)


@given(st.lists(SAMPLINGS, min_size=1, max_size=8), st.sampled_from([5, 512, 1300]), st.booleans(), st.integers(0, 99))
def test_c_draws_the_tokens_that_torch_does_and_takes_as_many_random_numbers(samplings, vocabulary, masked, seed):
    logits = (8 * torch.randn(len(samplings), vocabulary, generator=torch.Generator().manual_seed(seed))).round() / 2
    mask = (lambda _: torch.arange(vocabulary) % 3 == 1) if masked else None
    prompt = [-1, 1, 1, *logits.argmax(1).tolist()]
    ours, theirs = (
        [ActiveRequest(at, Request(prompt, seed + at, one, mask), 99) for at, one in enumerate(samplings)] for _ in "ab"
    )
    for in_c, in_torch in zip(c_draw.draw_in_c(ours, logits, 8), draw_tokens(theirs, logits), strict=True):
        assert in_c[:4] == pytest.approx(in_torch[:4], abs=1e-4)
    assert [row.generator.random() for row in ours] == [row.generator.random() for row in theirs]


def test_a_decode_step_that_differs_is_left_to_torch(llama, monkeypatch, capsys):
    model, job = tiny.make_model(llama), ([[5, 6, 7]], [0], Sampling(6, []))
    expected = tiny.sampled(model, *job)
    real = c_step.CStep.logits
    monkeypatch.setattr(c_step.CStep, "logits", lambda *args: -real(*args))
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
