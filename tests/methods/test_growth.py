import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tiltyard.data.rendering.renderer import Branch

TOKENS, VOCABULARY = 2000, 4000


class Largest(TorchDispatchMode):
    """The most numbers in any tensor that an operation makes, forwards or backwards."""

    size = 0

    def __torch_dispatch__(self, operation, types, given=(), options=None):
        made = operation(*given, **options or {})
        stored = [
            part.untyped_storage().nbytes() // part.itemsize for part in tree_leaves(made) if torch.is_tensor(part)
        ]
        self.size = max([self.size, *stored])
        return made


@pytest.mark.parametrize("forked", [False, True])
def test_a_step_holds_no_matrix_of_tokens_by_tokens_or_by_vocabulary(forked, tmp_path):
    model = tiny.make_model(tiny.save_model(tmp_path, vocab_size=VOCABULARY), full=True)
    ids = torch.randint(4, VOCABULARY, (TOKENS,), generator=torch.Generator().manual_seed(0)).numpy()
    branches = [Branch.of([], ids), *[Branch.of(ids[:10], ids[::-1][10:])] * forked]
    with Largest() as ours:
        torch.cat(list(model(branches).logprobs)).sum().backward()
    with Largest() as stock, torch.no_grad():
        tiny.plain_logprobs(model.transformer, branches[0])
    assert ours.size < TOKENS * TOKENS / 2
    assert stock.size >= TOKENS * VOCABULARY
