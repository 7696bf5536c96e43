"""Load a base model once for all the models that use it, as in a duel between an adapter and its own base."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

# The base that was loaded last, by its key. It is None outside `sharing_bases`.
_CACHE = ContextVar[dict[Hashable, Any] | None]("base_cache", default=None)


@contextmanager
def sharing_bases() -> Iterator[None]:
    """Let the models that are loaded in this context share their base's weights, which must then never be changed.

    Only the last base is kept, so sharing takes no further memory.
    """
    token = _CACHE.set({})
    try:
        yield
    finally:
        _CACHE.reset(token)


def shared(key: Hashable | None, load: Callable[[], Any]) -> Any:
    """Return the model that `load` gives, as new modules around weights that other models with this `key` may hold too.

    With no `key`, or outside `sharing_bases`, nothing is shared.
    """
    cache = _CACHE.get()
    if cache is None:
        return load()
    if key not in cache:
        cache.clear()
        gc.collect()  # The previous model is in a cycle of references, and must be freed before the next is loaded.
        if key is None:
            return load()
        cache[key] = load().requires_grad_(False)
    base = cache[key]
    # `deepcopy` takes whatever is in its memo as already copied.
    return deepcopy(base, memo={id(parameter): parameter for parameter in base.parameters()})
