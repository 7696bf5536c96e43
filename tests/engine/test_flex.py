import functools

import pytest
import tiny
import torch

from tiltyard.engine.attention import gathered_attention
from tiltyard.engine.gpu import flex
from tiltyard.engine.tree import Segment, build_tree


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_gpus_mask_is_the_tree_and_skips_only_empty_blocks(monkeypatch):
    tree = build_tree([branch.ids for seed in range(3) for branch in tiny.forest(seed, 200)])
    mask, size = flex.block_mask(tree.segments, torch.device("cpu")), len(tree.tokens)
    accepts_images = torch.eye(mask.shape[-1])
    for path in map(torch.tensor, tree.paths):
        accepts_images[path[:, None], path] = torch.ones(len(path), len(path)).tril()
    blocks = torch.nn.functional.max_pool2d(accepts_images[None, None], flex.BLOCK)
    assert mask.to_dense().tolist() == blocks.tolist() and blocks.mean() < 0.5
    monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention)  # Not compiled, which takes a minute.
    q, k, v = (torch.randn(1, heads, size, 16) for heads in (4, 2, 2))
    torch.testing.assert_close(flex.flex(q, k, v, mask, 0.3), gathered_attention(q, k, v, tree.segments, 0.3))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_trees_of_every_size_need_one_form_with_gradients_and_one_without(monkeypatch):
    """The backend stands in for Triton. It counts the forms, and gives a result of the right shape."""
    forms = []

    def backend(graph, _):
        forms.append(graph)
        return lambda *given: [next(part for part in given if getattr(part, "ndim", 0) == 4 and part.shape[1] == 4)]

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile_(*given, **options | {"backend": backend}))
    monkeypatch.setattr(flex, "_kernel", functools.cache(flex._kernel.__wrapped__))
    torch.compiler.reset()
    for size in (900, 5, 128, 129, 256, 640, 1000):
        for learning in (True, False):
            mask = flex.block_mask([Segment(0, 2, size), Segment(2, size, size)], torch.device("cpu"))
            q, k, v = (torch.randn(1, size, heads, 16).transpose(1, 2) for heads in (4, 2, 2))
            with torch.set_grad_enabled(learning):
                assert flex.flex(q, k, v, mask, 0.3).shape == q.shape
    assert len(forms) == 2
