import functools
import platform
import shutil

import emulated
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tiltyard.engine import attention
from tiltyard.engine.kernels import int8, packed
from tiltyard.engine.kernels import layers as kernels
from tiltyard.engine.kernels.native import build, calls
from tiltyard.engine.sampling import kv_cache
from tiltyard.engine.tree import build_tree

pytestmark = pytest.mark.skipif(not build.compiles(), reason="needs a C compiler")
assert_close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4)
# (heads, key heads, head size): a size under one register, one that no register divides, and a real model's.
SHAPES = st.sampled_from([(4, 2, 8), (3, 3, 40), (9, 3, 64)])
# Each row leaves an earlier one after so many tokens, and adds so many.
FORKS = st.lists(st.tuples(st.integers(0, 90), st.integers(1, 90)), min_size=1, max_size=6)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# The last has AVX-512's tiles in whatever registers there are, so that any processor checks them.
WIDTHS = {"native": [], "avx2": ["-mno-avx512f"], "sse": ["-mno-avx"], "widest": ["-mno-avx512f", "-D__AVX512F__"]}


@pytest.fixture(scope="module", params=[*WIDTHS, "neon"])
def builds(request, tmp_path_factory):
    """Each width of register, on three threads so that work is split unevenly."""
    if request.param != "native" and platform.machine() != "x86_64":
        pytest.skip("these are for x86")
    if request.param == "neon" and not all(map(shutil.which, emulated.PROGRAMS)):
        pytest.skip(f"needs {', '.join(emulated.PROGRAMS)}")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "neon":
            patch.setattr(calls, "library", functools.partial(emulated.Library, tmp_path_factory.mktemp("arm")))
            patch.setattr(calls, "call", lambda kernel, *given: kernel(*given))
        else:
            patch.setattr(build, "_FLAGS", build._FLAGS + WIDTHS[request.param])
            patch.setattr(calls, "library", functools.cache(build.library.__wrapped__))
        patch.setattr(packed, "library", calls.library)
        patch.setattr(packed, "call", calls.call)
        torch.set_num_threads(3)
        yield request.param
        torch.set_num_threads(1)


@given(FORKS, SHAPES, st.sampled_from([0.1, 1.0]))
def test_tree_attention_and_its_gradients_equal_torchs_in_double_precision(builds, forks, shape, scale):
    rows = [np.empty(0, np.int32)]
    for name, (kept, added) in enumerate(forks):
        rows.append(np.concatenate([rows[-1][:kept], np.full(added, name, np.int32)]))
    tree, (heads, key_heads, size) = build_tree(rows[1:]), shape
    (q, pull), (k, v) = (
        noise(2, 1, heads, len(tree.tokens), size),
        noise(2, 1, key_heads, len(tree.tokens), size, seed=1),
    )
    exact = [part.double().requires_grad_() for part in (q, k, v)]
    expected = attention.gathered_attention(*exact, tree.segments, scale)
    out, lse = calls.tree(q, k, v, tree.segments, scale)
    found = out, *calls.tree_backward(pull, q, k, v, out, lse, tree.segments, scale)
    assert all(map(torch.equal, found[1:], calls.tree_backward(pull, q, k, v, out, lse, tree.segments, scale)))
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, exact, pull.double())), strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * (1 + scale * theirs.abs().max())


@given(
    st.integers(1, 80),
    st.lists(st.integers(0, 40), min_size=1, max_size=20),
    st.integers(1, 3),
    SHAPES,
    st.sampled_from([0, 0, 5, 70]),
)
def test_decoding_equals_torchs_when_rows_share_prompts(builds, prompt, written, prompts, shape, window):
    (heads, key_heads, size), rows = shape, len(written)
    q, (k, v) = noise(1, heads, rows, size), noise(2, 1, key_heads, rows, size, seed=1)
    stored, twins = noise(2, rows + 1, key_heads, 121, size, seed=2), [row % prompts for row in range(rows)]
    shared = [prompt - prompt // 4 * twin for twin in twins]
    for row, twin in enumerate(twins):
        stored[:, row, :, : shared[row]] = stored[:, twin, :, : shared[row]].clone()
    places = torch.tensor([[prompt + count for count in written], twins, shared])
    distance = places[0, :, None, None, None] - torch.arange(121)
    rest = places, torch.where((distance < 0) | (distance >= (window or 121)), -torch.inf, 0), window, 0.3
    copy = stored.clone()
    assert_close(calls.decode(q, k, v, *copy, *rest), kv_cache.decode(q, k, v, *stored, *rest))
    assert copy.equal(stored)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70))
def test_a_thin_product_equals_torchs(builds, rows, outputs, inputs):
    x, weight = noise(rows, inputs), noise(inputs, outputs, seed=1).T
    assert_close(calls.thin(x, weight), x @ weight.T)


# Sizes on both sides of a tile, a block and a pass, and ones that fit them exactly.
SIZES = st.integers(1, 110) | st.sampled_from([16, 32, 96, 192, 768, 801])
LAYOUTS = st.sampled_from(["rows", "columns", "gaps"])


def laid_out(matrix, layout):
    if layout == "gaps":
        return torch.nn.functional.pad(matrix, (1, 2), value=torch.nan)[:, 1:-2]
    return matrix.T.contiguous().T if layout == "columns" else matrix


@given(st.integers(8, 250), SIZES, st.lists(st.tuples(SIZES, LAYOUTS, LAYOUTS), min_size=1, max_size=3))
def test_a_sum_of_products_equals_torchs_in_any_layout(builds, rows, outputs, terms):
    factors = []
    for depth, first, second in terms:
        factors += [laid_out(noise(rows, depth), first), laid_out(noise(outputs, depth, seed=1), second)]
    expected = sum(x.double() @ weight.double().T for x, weight in zip(factors[::2], factors[1::2], strict=True))
    assert_close(calls.product(*factors), expected.float(), atol=1e-3)


def test_a_long_product_keeps_the_mass_of_unlikely_tokens(builds):
    odds = torch.full((9, 50_000), 2e-8)
    odds[:, 0] = 1
    assert_close(calls.product(odds, torch.ones(32, 50_000)), torch.full((9, 32), 1.001), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("x", "weight"),
    [
        (noise(7, 4), noise(3, 4)),
        (noise(8, 4), noise(0, 4)),
        (noise(8, 4), noise(3, 5)),
        (noise(8, 4), noise(3, 4).char()),
    ],
)
def test_factors_that_do_not_fit_never_reach_c(x, weight):
    with pytest.raises(ValueError, match="cannot multiply"):
        calls.product(x, weight)


def rounded_to_8_bits(weight):
    pieces = weight.split(384, dim=1)
    steps = [piece.abs().amax(1, keepdim=True) / 127 for piece in pieces]
    return torch.cat([(piece * (1 / step)).round() * step for piece, step in zip(pieces, steps, strict=True)], dim=1)


@given(
    st.integers(1, 140),
    st.integers(1, 70),
    SIZES | st.just(385),
    LAYOUTS,
    LAYOUTS,
    st.sampled_from(packed.ARITHMETICS[1:]),
)
@example(80, 32, 801, "columns", "rows", "int16")
@example(7, 33, 385, "rows", "columns", "int8")
def test_a_packed_product_is_that_of_the_rounded_factors(builds, rows, outputs, depth, first, second, kind):
    x, weight = noise(rows, depth) * torch.logspace(-12, 6, rows)[:, None], noise(outputs, depth, seed=1)
    weight[0] = x[0] * 1e12  # Parallel rows give the largest sum that there can be.
    x, matrix = laid_out(x, first), packed.pack(laid_out(weight, second), kind)
    expected = x @ (rounded_to_8_bits(weight) if kind == "int8" else weight).T
    if kind == "bf16":
        expected = x.bfloat16().float() @ weight.bfloat16().float().T
    allowed = (1e-5 if kind == "bf16" else 2e-4) * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    found = packed.packed_product(x, matrix)
    assert ((found - expected).abs() < allowed).all()
    assert torch.equal(packed.packed_product(x[-1:], matrix), found[-1:])
    start = noise(outputs) if rows % 2 else noise(rows, outputs)
    assert ((packed.packed_product(x, matrix, start.clone()) - found - start).abs() < allowed + 1e-6).all()


def test_a_packed_product_over_no_inputs_is_its_start():
    empty = packed.pack(noise(3, 0), "int16")
    assert packed.packed_product(noise(5, 0), empty).equal(torch.zeros(5, 3))
    assert packed.packed_product(noise(5, 0), empty, noise(3)).equal(noise(3).expand(5, 3))


@pytest.mark.parametrize("kind", packed.ARITHMETICS[1:])
def test_nan_in_either_factor_reaches_a_packed_product(builds, kind):
    x, weight = noise(5, 400), noise(20, 400)
    x[1, -1] = weight[2, 0] = torch.nan
    assert packed.packed_product(x, packed.pack(weight, kind)).isnan().equal((x @ weight.T).isnan())


@given(st.sampled_from([1, 3, 400]), st.integers(1, 40), st.booleans())
def test_row_kernels_equal_torchs(builds, rows, half, is_gelu):
    (x, grad, up), weight = noise(3, rows, 2, 2 * half), noise(2 * half)
    cases = {
        "rms_norm": (x, weight, 1e-5),
        "rms_norm_backward": (grad, x + 1, weight, 1e-2),
        "glu": (10 * x**3, up, is_gelu),
        "glu_backward": (grad, 10 * x**3, up, is_gelu),
    }
    for name, parts in cases.items():
        assert_close(getattr(calls, name)(*parts), getattr(kernels, name).__wrapped__(*parts), atol=1e-4)
    for balance in (None, weight.exp()):
        ours, theirs = calls.quantise(x[:, 0], balance), int8.quantise.__wrapped__(x[:, 0], balance)
        assert_close(ours[1], theirs[1])
        assert (ours[0].int() - theirs[0].int()).abs().max() <= 1
