"""What a GPU runs, as far as a CPU can show it."""

from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine import attention, probe
from tiltyard.engine.gpu import varlen
from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.kernels import products
from tiltyard.engine.kernels.native import build
from tiltyard.engine.sampling import cuda_graphs
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.request import Request
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.engine.tree import build_tree
from tiltyard.models.settings import MemorySettings

CPU = torch.device("cpu")
TREE = build_tree([branch.ids for seed in range(3) for branch in tiny.forest(seed, 40)])


def flash(q, k, v, query_starts, key_starts, most_queries, most_keys, scale, window_size):
    """What FlashAttention's documentation says that it computes."""
    assert window_size == (-1, 0) and (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    outputs = []
    for asks, seen in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        parts = [part[slice(*span)].transpose(0, 1)[None] for part, span in ((q, asks), (k, seen), (v, seen))]
        mask = causal_lower_right(parts[0].shape[2], parts[1].shape[2])
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


def test_a_tree_as_sequences_of_varying_length_equals_separate_rows(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", flash)
    parts = [torch.randn(1, heads, len(TREE.tokens), 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    out = varlen.varlen(*parts, varlen.layout(TREE.segments, CPU), 0.3)
    ours = torch.cat([out[:, :, path] for path in TREE.paths], 2)
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": True}
    rows = ([part[:, :, path] for part in parts] for path in TREE.paths)
    theirs = torch.cat([torch.nn.functional.scaled_dot_product_attention(*row, **options) for row in rows], 2)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(side.sin().sum(), parts) for side in (ours, theirs)))


def test_torchs_own_kernel_takes_those_shapes_on_a_fake_card():
    laid = varlen.layout(TREE.segments, CPU)
    with FakeTensorMode():
        fakes = [torch.empty(part.shape, dtype=part.dtype, device="cuda") for part in laid[:3]]
        q, k = (torch.empty(1, heads, len(TREE.tokens), 64, dtype=torch.bfloat16, device="cuda") for heads in (8, 2))
        out = varlen.varlen(q, k, k, varlen.VarlenLayout(*fakes, *laid[3:]), None)
    assert (out.shape, out.dtype, out.device.type) == (q.shape, q.dtype, "cuda")


@pytest.mark.parametrize(("prefix", "first"), [(60, "FlashAttention"), (2000, "FlexAttention")])
def test_flex_attention_is_kept_for_a_long_shared_prefix(prefix, first):
    tree = build_tree([np.array([5] * prefix + [6 + row] * 200, np.int32) for row in range(32)])
    assert attention.gpu_kernels(tree.segments, torch.bfloat16)[0] == first
    assert attention.gpu_kernels(tree.segments, torch.float32) == ["FlexAttention"]


@pytest.mark.parametrize(("capability", "offered"), [((7, 5), []), ((8, 0), ["FlashAttention", "FlexAttention"])])
def test_a_gpu_older_than_ampere_is_offered_neither_kernel(monkeypatch, capability, offered):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert attention.gpu_kernels(TREE.segments, torch.float16) == offered


def test_a_kernel_is_not_given_up_for_want_of_memory(monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(varlen, "varlen_attn", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        attention.kernel_agrees.__wrapped__("FlashAttention", 4, 2, 16, torch.float32, CPU)


def test_an_attention_kernel_is_used_only_if_it_runs_and_agrees(monkeypatch, capsys):
    def kernel_agrees():
        return attention.kernel_agrees.__wrapped__("FlashAttention", 4, 2, 16, torch.float32, CPU)

    assert not kernel_agrees()
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **own: flash(*given, **own | {"scale": 0.3}))
    assert not kernel_agrees()
    monkeypatch.setattr(varlen, "varlen_attn", flash)
    assert kernel_agrees()
    assert capsys.readouterr().err.count("FlashAttention is not used") == 2


def gradient(model, branches):
    return torch.cat(
        [part.flatten() for part in tiny.gradients(model, torch.cat(model(branches).logprobs).mean()).values()]
    )


@pytest.mark.parametrize(("architecture", "full", "precision"), [("qwen3", False, "bf16"), ("qwen2", True, "fp32")])
def test_training_compiles_whole_and_seldom_and_keeps_its_gradient(models, architecture, full, precision, capsys):
    torch.compiler.reset()
    eager, counter = tiny.make_model(models(architecture), full, precision), CompileCounterWithBackend("aot_eager")
    eager, exact = eager.rerouted(linears=None), tiny.make_model(models(architecture), full)  # A GPU uses autocast.
    model, forms = probe.compiled(eager, compiler := Compiler(counter)), []
    for seed, length in enumerate((30, 61, 12, 200)):
        if seed == 3:
            model.memory.plan(200, MemorySettings(gradient_checkpointing=True))
        ours, uncompiled, truth = (gradient(one, tiny.forest(seed, length)) for one in (model, eager, exact))
        assert (ours - truth).norm() <= 1.5 * (uncompiled - truth).norm() + 1e-5 * truth.norm()
        forms.append(counter.frame_count)
    assert model.route.compiler is compiler and not compiler.failed, capsys.readouterr().err
    assert 3 <= forms[0] == forms[-1] <= 6


def test_training_goes_on_with_one_line_where_nothing_compiles(llama, capsys):
    def broken(*_):
        raise RuntimeError("no Triton")

    torch.compiler.reset()
    assert probe.compiled(tiny.make_model(llama), Compiler(broken)).route.compiler is None
    assert capsys.readouterr().err.count("Training is not compiled") == 1


def test_a_compiler_that_fails_in_mid_pass_leaves_checkpointing_whole(llama):
    forms = []

    def tiring(graph, inputs):
        forms.append(graph)
        assert len(forms) < 3
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    eager = tiny.make_model(llama)
    (model := eager.rerouted(compiler=Compiler(tiring))).memory.plan(30, MemorySettings(gradient_checkpointing=True))
    torch.testing.assert_close(*(gradient(one, tiny.forest()) for one in (model, eager)))
    assert model.route.compiler.failed


@pytest.fixture
def torch_alone(monkeypatch, without_c_step):
    """A GPU has no C kernels, and no oneDNN."""
    monkeypatch.setattr(build, "compiles", lambda: False)
    monkeypatch.setattr(products, "compiles", lambda: False)
    monkeypatch.setattr(products, "_ONEDNN", False)


def traced(step):
    """Like a CUDA graph, a trace keeps its tensors' addresses and every Python value that it met."""
    return make_fx(step)()


def test_a_recorded_step_says_what_an_ordinary_one_does(models, torch_alone, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MIN_ROWS", 2)
    monkeypatch.setattr(cuda_graphs, "_MIN_LENGTH", 16)
    model, recordings = tiny.make_model(models("sliding")), []
    recorder = cuda_graphs.GraphRecorder(lambda step: recordings.append(step) or traced(step))

    def said(one):
        sampler, found = Sampler(one, rows=5), defaultdict(list)
        for at in range(9):  # The cache grows while rows are under way, and they end at different steps.
            sampler.add(Request([5, 6, 7 + at % 4][: 1 + at % 3] * (1 + at), at, Sampling(22 - 2 * at, [], 1.0)))
            for token in sampler.step() + sampler.step():
                found[token.request].append(token.id)
        for token in (token for tokens in iter(sampler.step, []) for token in tokens):
            found[token.request].append(token.id)
        return found

    assert said(model.rerouted(recorder=recorder)) == said(model)
    assert not recorder.failed and 2 < len(recordings) < 16


def test_an_idle_sampler_keeps_its_recordings(llama, torch_alone):
    model = tiny.make_model(llama)
    recordings = []
    recorder = cuda_graphs.GraphRecorder(lambda step: recordings.append(step) or traced(step))
    sampler = Sampler(model.rerouted(recorder=recorder), remember=True)
    for size in (3, 9, 4, 20, 30):
        prompt = list(range(5 + size, 5 + 2 * size))
        sampler.add(Request(prompt, size, Sampling(size, [], 1.0)))
        said = [token.id for tokens in iter(sampler.step, []) for token in tokens]
        assert [said] == tiny.sampled(model, [prompt], [size], Sampling(size, [], 1.0))
        # What a row that overflowed leaves in the cache must not reach the next, which a mask alone would allow.
        abandoned = sampler.add(Request(prompt, size, Sampling(size, [], 1.0)))
        sampler.step()
        sampler._cache._layers[0][0][:, :, 200] = torch.nan
        sampler.cancel(abandoned)
        assert sampler.step() == []
    assert len(recordings) == 1


def test_sampling_goes_on_with_one_line_where_a_recording_is_wrong(llama, capsys):
    model, sampling = tiny.make_model(llama), Sampling(8, [], 1.0)
    wrong = model.rerouted(recorder=cuda_graphs.GraphRecorder(lambda step: lambda: step().flip(-1)))
    assert tiny.sampled(wrong, [[5, 6]] * 3, range(3), sampling) == tiny.sampled(
        model, [[5, 6]] * 3, range(3), sampling
    )
    assert capsys.readouterr().err.count("Sampling uses no CUDA graph") == 1


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, given=(), options=None):
        self.count += not function.is_view
        return function(*given, **options or {})


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = frozenset({"tolist", "item", "nonzero", "unique", "cpu", "numpy", "__int__", "__float__", "__bool__"})

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, given=(), options=None):
        self.calls.update({getattr(function, "__name__", "")} & self.NAMES)
        return function(*given, **options or {})


def test_a_sampled_token_costs_one_wait_and_few_operators_outside_its_graph(llama, torch_alone):
    inside, waits = Operators(), Waits()

    def record(step):
        with inside, waits:
            logits = step()
        return lambda: logits

    model = tiny.make_model(llama, precision="bf16")
    sampler = Sampler(model.rerouted(recorder=cuda_graphs.GraphRecorder(record)))
    for seed in range(64):
        sampler.add(Request([5, 6, seed], seed, Sampling(9, [], 0.9)))
    sampler.step(), sampler.step()
    assert not waits.calls and inside.count < 60 * model.config.num_hidden_layers + 40
    with Operators() as outside, waits:
        assert len(sampler.step()) == 64
    assert waits.calls == {"tolist": 1} and outside.count <= 12


def test_a_training_pass_never_waits_for_the_device(llama, torch_alone):
    model = tiny.make_model(llama, precision="bf16")
    with Waits() as waits:
        torch.cat(model([Branch.of([5, 6], [7, 8 + row]) for row in range(9)]).logprobs).sum().backward()
    assert not waits.calls
