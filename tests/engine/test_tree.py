import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.data.rendering.renderer import Branch
from tiltyard.engine.attention import gathered_attention, tree_attention
from tiltyard.engine.tree import build_tree, micro_batches, tree_size

SEQUENCES = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=7), min_size=1, max_size=8)


def grown(sequences):
    return build_tree([np.array(ids, np.int32) for ids in sequences])


@given(SEQUENCES)
def test_a_tree_holds_each_prefix_once_and_spells_every_sequence(sequences):
    tree = grown(sequences)
    assert len(tree.tokens) == len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == ids
        assert tree.positions[path].tolist() == list(range(len(ids)))


@given(SEQUENCES)
def test_both_kinds_of_tree_attention_equal_a_dense_mask_of_ancestors(sequences):
    tree = grown(sequences)
    size = len(tree.tokens)
    mask = torch.zeros(size, size, dtype=torch.bool)
    for path in tree.paths:
        for depth, node in enumerate(path):
            mask[node, path[: depth + 1]] = True
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, size, 8, requires_grad=True) for heads in (4, 2, 2))
    pull = torch.randn(1, 4, size, 8)

    def with_gradients(out):
        return out, *torch.autograd.grad(out, (q, k, v), pull)

    dense = with_gradients(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
    for out in (tree_attention(tree.segments)(0, q, k, v, None), gathered_attention(q, k, v, tree.segments, None)):
        torch.testing.assert_close(with_gradients(out), dense, atol=1e-5, rtol=1e-4)


@given(SEQUENCES, st.integers(1, 12))
def test_micro_batches_hold_every_row_once_and_only_a_lone_row_exceeds_the_budget(sequences, budget):
    units = [[Branch.of([9], ids)] for ids in sequences]
    batches = micro_batches(units, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(units)))
    assert all(len(batch) == 1 or tree_size([units[index][0] for index in batch]) <= budget for batch in batches)
