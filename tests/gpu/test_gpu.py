"""What only a GPU can show. `.ci/gpu` runs these; they need no network and no test data."""

import numpy as np
import pytest
import tiny
import torch

import tiltyard
from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine import attention
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler, complete
from tiltyard.engine.tree import build_tree
from tiltyard.models.hardware import gpu_predates_ampere

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_ampere = pytest.mark.skipif(gpu_predates_ampere(), reason="needs compute capability 8")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Fused attention kernels take no head narrower than 16."""
    return tiny.save_model(tmp_path_factory.mktemp("wide"), hidden_size=128, head_dim=32, initializer_range=0.05)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_tree_equals_separate_rows(tmp_path, architecture):
    policy, branches = tiny.make_model(tiny.save_model(tmp_path, architecture), cpu=False), tiny.forest()
    assert not policy.transformer.train().eval().use_kernels
    ours = torch.cat(list(policy(branches).logprobs))
    theirs = torch.cat([tiny.plain_logprobs(policy.network, branch) for branch in branches])
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    gradients = (tiny.gradients(policy, side.sum()) for side in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


@needs_ampere
@pytest.mark.parametrize(("kernel", "prefix"), [("FlashAttention", 0), ("FlexAttention", 1200)])
def test_each_attention_kernel_is_chosen_and_equals_separate_rows(model, kernel, prefix):
    policy = tiny.make_model(model, precision="bf16", cpu=False)
    assert attention.kernel_agrees(kernel, 4, 2, 32, torch.bfloat16, policy.hardware.device)
    for length in (90, 300, 700):
        branches = [Branch.of([7] * prefix, one.ids) for seed in range(4) for one in tiny.forest(seed, length)]
        assert attention.gpu_kernels(build_tree([one.ids for one in branches]).segments, torch.bfloat16)[0] == kernel
        with policy.hardware.autocast():
            theirs = torch.cat([tiny.plain_logprobs(policy.network, branch) for branch in branches])
        torch.testing.assert_close(torch.cat(list(policy(branches).logprobs)), theirs, atol=0.1, rtol=0.02)


@needs_ampere
def test_training_is_compiled_and_errs_no_more_than_the_stock_model(tmp_path):
    wide = tiny.save_model(tmp_path, hidden_size=512, head_dim=64, initializer_range=0.03)
    exact, policy = (tiny.make_model(wide, precision="fp32"), tiny.make_model(wide, precision="bf16", cpu=False))
    policy.load_state_dict(exact.state_dict())

    def gradient(model, logprobs):
        return torch.cat([part.flatten().cpu() for part in tiny.gradients(model, torch.cat(logprobs).mean()).values()])

    for length in (90, 301):
        branches = tiny.forest(length=length)
        with policy.hardware.autocast():
            stock = [tiny.plain_logprobs(policy.network, branch) for branch in branches]
        truth, ours = (gradient(one, one(branches).logprobs) for one in (exact, policy))
        assert (ours - truth).norm() < 1.5 * (gradient(policy, stock) - truth).norm()
    assert policy.route.compiler and not policy.route.compiler.failed


def test_greedy_sampling_equals_generate(model):
    policy = tiny.make_model(model, cpu=False)
    prompts = [np.random.default_rng(size).integers(4, 256, size).tolist() for size in (3, 9, 9, 20)]
    for prompt, done in zip(prompts, tiny.sampled(policy, prompts, range(4), Sampling(12, [2])), strict=True):
        ids = policy.tensor([prompt])
        expected = policy.transformer.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert done == expected[0, ids.shape[1] :].tolist()
    assert policy.route.recorder and not policy.route.recorder.failed


def test_an_idle_sampler_keeps_its_graph(model):
    policy = tiny.make_model(model, cpu=False)
    recorder = policy.route.recorder
    record = recorder.record
    recordings = []
    recorder.record = lambda step: recordings.append(step) or record(step)
    sampler = Sampler(policy, remember=True)
    for size in (3, 9, 20):
        list(complete(sampler, [Request([5] * size, size, Sampling(8, []))]))
    assert len(recordings) == 1 and not recorder.failed


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_probe_takes_the_cpus_path(tmp_path, architecture, precision):
    folder = tiny.save_model(tmp_path, architecture)
    assert tiny.make_model(folder, precision=precision, cpu=False).route.path == tiny.make_model(folder).route.path


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_follows_the_cpu_and_resumes(model, tmp_path, precision, full):
    options = {"full": full, "lr": 1e-3, "schedule": "constant", "warmup": 0, "holdout": 0}
    tiltyard.sft(model, tiny.sums(), tmp_path / "cpu", max_steps=6, cpu=True, **options)
    for steps in (3, 6):
        tiltyard.sft(model, tiny.sums(), tmp_path / "gpu", max_steps=steps, precision=precision, **options)
    assert {part.dtype for part in tiny.weights(tmp_path / "gpu").values()} == {torch.float32}
    tolerance = 1e-3 if precision == "fp32" else 0.05
    assert tiny.column(tmp_path / "gpu", "loss") == pytest.approx(tiny.column(tmp_path / "cpu", "loss"), rel=tolerance)


def test_dpo_and_grpo_win_their_duels(model, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no no"} for row in tiny.sums(90)]
    assert tiltyard.dpo(model, pairs, tmp_path / "dpo", holdout=30, lr=5e-3, epochs=2).duel.interval[0] > 0
    changes = [
        "trainer.cpu=false",
        "trainer.bf16=true",
        "trainer.max_steps=20",
        "trainer.gradient_accumulation_steps=32",
        "data.holdout=10",
        "grpo.beta=0.01",
        "duel={temperature: 0.9, samples: 16, strict_length: true}",
    ]
    assert tiltyard.grpo(tiny.grpo_config(model, tmp_path / "grpo"), changes).verdict == "go"
